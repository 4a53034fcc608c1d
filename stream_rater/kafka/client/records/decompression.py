"""Streaming decompression of a record batch's records, for every codec of Kafka."""

import struct
from collections.abc import Callable, Iterator
from compression import zstd
from functools import partial
from typing import Any, cast

import cramjam
import lz4.frame
from aiokafka.record.default_records import DefaultRecordBatch
from isal import igzip_lib

BLOCK_BYTES = 64 << 10
"""The maximum size of a decompressor's input and output in one call."""

_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_MAGIC_BYTES = len(_XERIAL_MAGIC)
_XERIAL_HEADER_BYTES = 16  # the magic, and two version numbers
_XERIAL_BLOCK_LENGTH = struct.Struct(">I")
_DECOMPRESSOR_FACTORIES: dict[int, Callable[[], Any]] = {
    DefaultRecordBatch.CODEC_GZIP: partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP),
    DefaultRecordBatch.CODEC_LZ4: lz4.frame.LZ4FrameDecompressor,
    DefaultRecordBatch.CODEC_ZSTD: zstd.ZstdDecompressor,  # It limits the window to 128 MiB.
}
_CODEC_ERRORS: tuple[type[Exception], ...] = (
    cramjam.DecompressionError,
    cast(Any, igzip_lib.IsalError),  # Its stub declares an instance.
    RuntimeError,  # from lz4
    struct.error,
    zstd.ZstdError,
)

type Block = bytes | memoryview


class DecompressionError(ValueError):
    """The data of a record batch cannot be decompressed."""


class SnappyBlockTooLargeError(DecompressionError):
    """A Snappy block, which can only be decompressed as a whole, exceeds the limit."""


def decompress_blocks(codec: int, data: memoryview, max_snappy_block_bytes: int) -> Iterator[Block]:
    """Yield the uncompressed `data` in blocks of at most `BLOCK_BYTES`, which may be empty.

    `codec` is the id in the batch's attributes. Raises `DecompressionError`.
    """
    try:
        if codec == DefaultRecordBatch.CODEC_NONE:
            yield from _slice_into_blocks(data)
        elif codec == DefaultRecordBatch.CODEC_SNAPPY:
            yield from _decompress_snappy(data, max_snappy_block_bytes)
        elif codec in _DECOMPRESSOR_FACTORIES:
            yield from _decompress_frames(data, _DECOMPRESSOR_FACTORIES[codec])
        else:
            raise DecompressionError(f"the compression codec {codec} is unknown")
    except _CODEC_ERRORS as error:
        raise DecompressionError(f"decompression failed: {error}") from error


def decompress_single_block(codec: int, data: memoryview) -> bytes | None:
    """Return the uncompressed `data` if it is one valid frame of at most `BLOCK_BYTES`, or None.

    For a batch of a few records, the generators of `decompress_blocks` cost as much as the codec.
    """
    try:
        if codec in _DECOMPRESSOR_FACTORIES:
            decompressor = _DECOMPRESSOR_FACTORIES[codec]()
            block: bytes = decompressor.decompress(data, BLOCK_BYTES)
            return block if decompressor.eof and not decompressor.unused_data else None
        if codec == DefaultRecordBatch.CODEC_SNAPPY:
            if data[:_XERIAL_MAGIC_BYTES] == _XERIAL_MAGIC:  # A second block fails below.
                data = data[_XERIAL_HEADER_BYTES + _XERIAL_BLOCK_LENGTH.size :]
            if cramjam.snappy.decompress_raw_len(data) <= BLOCK_BYTES:
                return bytes(cramjam.snappy.decompress_raw(data))
    except _CODEC_ERRORS:
        return None
    return None


def _slice_into_blocks(data: memoryview) -> Iterator[Block]:
    """Yield at least one block, so that the caller can count the work on empty `data`."""
    for start_index in range(0, len(data) or 1, BLOCK_BYTES):
        yield data[start_index : start_index + BLOCK_BYTES]


def _decompress_frames(data: memoryview, create_decompressor: Callable[[], Any]) -> Iterator[Block]:
    """Decompress concatenated frames, with decompressors that have the interface of `bz2`'s."""
    position = 0
    while position < len(data):
        decompressor = create_decompressor()
        while not decompressor.eof:
            input_bytes = BLOCK_BYTES if decompressor.needs_input else 0
            compressed = data[position : position + input_bytes]
            position += len(compressed)
            block = decompressor.decompress(compressed, BLOCK_BYTES)
            if input_bytes and not (compressed or block or decompressor.eof):
                raise DecompressionError("the compressed data is truncated")
            yield block
        position -= len(decompressor.unused_data or b"")


def _decompress_snappy(data: memoryview, max_block_bytes: int) -> Iterator[Block]:
    """Decompress Java's xerial format, or one raw Snappy block as librdkafka writes it."""
    is_xerial = data[:_XERIAL_MAGIC_BYTES] == _XERIAL_MAGIC
    for compressed in _split_xerial_stream(data) if is_xerial else (data,):
        if (block_bytes := cramjam.snappy.decompress_raw_len(compressed)) > max_block_bytes:
            raise SnappyBlockTooLargeError(
                f"a Snappy block has {block_bytes:,} bytes, but the limit is {max_block_bytes:,}"
            )
        yield from _slice_into_blocks(memoryview(cramjam.snappy.decompress_raw(compressed)))


def _split_xerial_stream(data: memoryview) -> Iterator[memoryview]:
    position = _XERIAL_HEADER_BYTES
    while position < len(data):
        (length,) = _XERIAL_BLOCK_LENGTH.unpack_from(data, position)
        position += _XERIAL_BLOCK_LENGTH.size + length
        yield data[position - length : position]
