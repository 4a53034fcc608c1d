"""Splits a record batch into uncompressed chunks of bounded size.

Kafka limits only the compressed size of a batch, and zstd reaches ratios of 30,000 to 1.
"""

import contextlib
from collections.abc import Buffer, Iterator
from typing import Any

from aiokafka.record.default_records import DefaultRecordBatch

from stream_rater.events.raw_record import RawRecord, UnreadableRecord
from stream_rater.events.rejection import Reason
from stream_rater.kafka.client.records.batch_format import (
    BATCH_HEADER_BYTES,
    RecordData,
    build_uncompressed_batch,
    get_record_count,
    read_deltas,
    read_field,
    read_length,
    set_record_range,
)
from stream_rater.kafka.client.records.chunk_parser import (
    RETAINED_PREFIX_BYTES,
    Chunk,
    check_header_count,
    create_unreadable_remainder,
)
from stream_rater.kafka.client.records.decompression import (
    Block,
    DecompressionError,
    SnappyBlockTooLargeError,
    decompress_blocks,
    decompress_single_block,
)

MAX_SMALL_BATCH_BYTES = 4 << 20
"""A batch of up to this cost is one chunk, so only the compiled parser reads its records."""
MAX_CHUNK_BYTES, MAX_CHUNK_RECORDS = 1 << 20, 20_000
"""The limits of a larger batch's chunks. A single larger record gets its own chunk."""
MAX_UNCOMPRESSED_RECORD_BYTES = 16 << 20
"""The limit of a record's key, value and headers together."""
MAX_SNAPPY_BLOCK_BYTES = 256 << 20
"""Snappy's ratio is below 22 to 1, so no batch of up to 8 MiB reaches this."""

# A cost is the memory and time that reading takes, expressed in bytes of ordinary records.
_MIN_RECORD_COST = 100
_MIN_BLOCK_COST = 8 << 10  # An empty frame takes 9 bytes, but needs its own decompressor.
_MAX_TINY_BATCH_BYTES = 4 << 10  # A batch of this compressed size is usually a single block.


def read_small_batch(batch: Any, batch_data: memoryview) -> tuple[Chunk | None, int]:
    """Return `batch` as one chunk, and the cost. The chunk is None if it needs `split_batch`."""
    if type(batch) is not DefaultRecordBatch:
        # Only a topic whose `message.format.version` is below 0.11 has such batches.
        return list(batch), len(batch_data)
    # A broker checks that this is the record count, which only compaction lowers.
    if (record_cost := (batch.last_offset_delta + 1) * _MIN_RECORD_COST) > MAX_SMALL_BATCH_BYTES:
        return None, 0
    size = len(batch_data) - BATCH_HEADER_BYTES
    if not (codec := batch.compression_type):
        if size > MAX_SMALL_BATCH_BYTES:
            return None, 0
        return batch_data, size if size > record_cost else record_cost
    compressed = batch_data[BATCH_HEADER_BYTES:]
    if size <= _MAX_TINY_BATCH_BYTES and (block := decompress_single_block(codec, compressed)):
        return build_uncompressed_batch(batch_data, [block]), max(len(block), record_cost)
    stream = decompress_blocks(codec, compressed, MAX_SMALL_BATCH_BYTES)
    blocks: list[Buffer] = []
    with contextlib.suppress(DecompressionError):  # `split_batch` reports it.
        if (cost := _append_blocks(stream, blocks, MAX_SMALL_BATCH_BYTES)) <= MAX_SMALL_BATCH_BYTES:
            return build_uncompressed_batch(batch_data, blocks), max(cost, record_cost)
    return None, MAX_SMALL_BATCH_BYTES


def split_batch(batch: Any, batch_data: memoryview) -> Iterator[tuple[Chunk, int]]:
    """Yield the chunks of `batch`, each with the offset after it.

    Each step decompresses about `MAX_CHUNK_BYTES` at most, so a chunk may be empty. A record above
    a limit becomes an `UnreadableRecord`, and so does the remainder of a batch after an error.
    """
    stream = decompress_blocks(
        batch.compression_type, batch_data[BATCH_HEADER_BYTES:], MAX_SNAPPY_BLOCK_BYTES
    )
    splitter = _RecordSplitter(batch, batch_data)
    try:
        for data in _join_blocks(stream):
            splitter.append_data(data)
            yield splitter.take_chunk() or ([], batch.base_offset)
            while chunk_and_offset := splitter.take_chunk():
                yield chunk_and_offset
            if splitter.remaining_count <= 0:
                break  # Bytes after the last record do not make any record unreadable.
        if splitter.remaining_count > 0:
            raise ValueError("the data ends before the last record")
    except (IndexError, ValueError) as error:
        is_too_large = isinstance(error, SnappyBlockTooLargeError)
        reason = Reason.TOO_LARGE if is_too_large else Reason.MALFORMED
        remainder = create_unreadable_remainder(batch, splitter.remaining_count, reason, error)
        yield [remainder], batch.next_offset
    else:
        yield [], batch.next_offset


def _append_blocks(stream: Iterator[Block], blocks: list[Buffer], max_cost: int) -> int:
    """Move blocks from `stream` to `blocks`, and return their cost.

    The cost exceeds `max_cost` unless `stream` has ended.
    """
    size = cost = 0
    for block in stream:
        size += len(block)
        cost = max(size, len(blocks) * _MIN_BLOCK_COST)
        blocks.append(block)
        if cost > max_cost:
            break
    return cost


def _join_blocks(stream: Iterator[Block]) -> Iterator[bytes]:
    """Yield `stream` in pieces of about `MAX_CHUNK_BYTES`, including the data before an error."""
    has_ended = False
    while not has_ended:
        blocks: list[Buffer] = []
        try:
            has_ended = _append_blocks(stream, blocks, MAX_CHUNK_BYTES) <= MAX_CHUNK_BYTES
        except DecompressionError:
            yield b"".join(blocks)
            raise
        yield b"".join(blocks)


class _RecordSplitter:
    """Finds the record boundaries in the uncompressed data of one batch."""

    def __init__(self, batch: Any, batch_data: memoryview) -> None:
        self.remaining_count = get_record_count(batch_data)
        self._batch, self._batch_data = batch, batch_data
        self._buffer = bytearray()
        self._skipped_bytes = 0
        """The number of bytes still to come of a record that is too large."""

    def append_data(self, data: bytes) -> None:
        self._buffer += data[self._skipped_bytes :]
        self._skipped_bytes = max(0, self._skipped_bytes - len(data))

    def take_chunk(self) -> tuple[Chunk, int] | None:
        """Return the next chunk and the offset after it, or None if that needs more data."""
        record_count, last_record_index, size = self._find_records()
        if not record_count:
            return None
        _, offset_delta, key_index = read_deltas(self._buffer, last_record_index)
        offset = self._batch.base_offset + offset_delta
        chunk: Chunk
        if size > MAX_CHUNK_BYTES and (message := self._check_limits(key_index, size)):
            prefix = _read_prefix(self._buffer[key_index : key_index + RETAINED_PREFIX_BYTES])
            chunk = [
                UnreadableRecord(
                    offset, self._batch.max_timestamp, Reason.TOO_LARGE, message, prefix
                )
            ]
        else:
            chunk = build_uncompressed_batch(self._batch_data, [self._buffer[:size]])
            set_record_range(chunk, record_count, offset_delta)
        self._skipped_bytes = max(0, size - len(self._buffer))
        del self._buffer[:size]
        self.remaining_count -= record_count
        return chunk, offset + 1

    def _find_records(self) -> tuple[int, int, int]:
        """Return the next chunk's record count, the index of its last record's body, and its size.

        A record above `MAX_UNCOMPRESSED_RECORD_BYTES` counts as soon as its start is buffered.
        """
        buffer, buffered_bytes = self._buffer, len(self._buffer)
        record_count = last_record_index = size = 0
        for _ in range(min(self.remaining_count, MAX_CHUNK_RECORDS)):
            try:
                length, record_index = read_length(buffer, size)
            except IndexError:
                break
            except ValueError:
                if record_count:
                    break  # The next call raises it, after these records.
                raise
            end_index = record_index + length
            is_skipped = end_index > MAX_UNCOMPRESSED_RECORD_BYTES
            if (record_count and end_index > MAX_CHUNK_BYTES) or buffered_bytes < (
                MAX_CHUNK_BYTES if is_skipped else end_index
            ):
                break
            record_count, last_record_index, size = record_count + 1, record_index, end_index
        return record_count, last_record_index, size

    def _check_limits(self, key_index: int, size: int) -> str | None:
        """Return a message if the first buffered record, of `size` bytes, exceeds a limit."""
        if size > MAX_UNCOMPRESSED_RECORD_BYTES:
            return (
                f"the record has {size:,} bytes with its key and headers, "
                f"but the limit is {MAX_UNCOMPRESSED_RECORD_BYTES:,}"
            )
        _, position = read_field(self._buffer, key_index)
        _, position = read_field(self._buffer, position)
        return check_header_count(read_length(self._buffer, position)[0])


def _read_prefix(data: RecordData) -> RawRecord:
    """Return as much of a record's key and value as `data`, which starts at the key, contains."""
    key, position = read_field(data, 0)
    try:
        return RawRecord(key, read_field(data, position)[0])
    except IndexError:
        return RawRecord(key, None)
