"""The layout of Kafka's record batches (format v2), and of the records in them."""

import struct
from collections.abc import Buffer, Iterator
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.record.util import decode_varint_py

BATCH_HEADER_BYTES = 61

_FORMAT_VERSION = 2
_LOG_OVERHEAD_BYTES = 12  # the base offset and the length field, which the length excludes
_LENGTH_AND_VERSION = struct.Struct(">8xi4xb")
_INT32 = struct.Struct(">i")
_CODEC_INDEX, _LAST_OFFSET_DELTA_INDEX, _RECORD_COUNT_INDEX = 22, 23, 57

type RecordData = bytearray | memoryview


def split_batches(data: bytes) -> Iterator[tuple[Any, memoryview]]:
    """Yield each complete batch in the fetched `data`: aiokafka's object for it, and its bytes."""
    view, start_index, size = memoryview(data), 0, len(data)
    last_start_index = size - _LENGTH_AND_VERSION.size
    while start_index <= last_start_index:
        length, version = _LENGTH_AND_VERSION.unpack_from(data, start_index)
        if (end_index := start_index + _LOG_OVERHEAD_BYTES + length) > size:
            return  # A broker may end its response in the middle of a batch.
        batch_data = view[start_index:end_index]
        if version < _FORMAT_VERSION and length > 0:
            yield MemoryRecords(bytes(batch_data)).next_batch(), batch_data
        elif end_index - start_index >= BATCH_HEADER_BYTES:
            yield DefaultRecordBatch(batch_data), batch_data
        else:
            raise CorruptRecordException(f"a record batch has the invalid length {length}")
        start_index = end_index


def create_crc_error(batch: Any, partition: TopicPartition) -> Any:
    """Return the error for a `batch` that was damaged after the broker had validated it."""
    return CorruptRecordException(
        f"the record batch before offset {batch.next_offset} of "
        f"{partition.topic}[{partition.partition}] fails its CRC check"
    )


def get_record_count(batch_data: RecordData) -> int:
    record_count: int = _INT32.unpack_from(batch_data, _RECORD_COUNT_INDEX)[0]
    return record_count


def build_uncompressed_batch(batch_data: memoryview, blocks: list[Buffer]) -> bytearray:
    """Return the header of `batch_data` without its codec, followed by the records in `blocks`.

    The length and the CRC are not updated, because the parsers do not read them.
    """
    data = bytearray().join([batch_data[:BATCH_HEADER_BYTES], *blocks])
    data[_CODEC_INDEX] &= ~DefaultRecordBatch.CODEC_MASK
    return data


def set_record_range(batch_data: bytearray, record_count: int, last_offset_delta: int) -> None:
    _INT32.pack_into(batch_data, _RECORD_COUNT_INDEX, record_count)
    _INT32.pack_into(batch_data, _LAST_OFFSET_DELTA_INDEX, last_offset_delta)


# The functions below raise `IndexError` if `data` ends too early, and `ValueError` if it is
# invalid. They use the Python varint decoder, because the compiled one does not check bounds.


def read_length(data: RecordData, position: int) -> tuple[int, int]:
    """Return the non-negative varint at `position`, and the position after it."""
    length, position = decode_varint_py(data, position)
    if length < 0:
        raise ValueError(f"a length or count in a record is negative: {length}")
    return length, position


def read_deltas(data: RecordData, position: int) -> tuple[int, int, int]:
    """Return the timestamp delta, the offset delta, and the position of the record's key.

    `position` is that of the record's attributes byte, which follows its length.
    """
    timestamp_delta, position = decode_varint_py(data, position + 1)
    offset_delta, position = decode_varint_py(data, position)
    return timestamp_delta, offset_delta, position


def read_field(data: RecordData, position: int) -> tuple[bytes | None, int]:
    """Return the key or value at `position`, and the position after it.

    If `data` ends within the field, the field is truncated and the position is beyond that end.
    """
    length, position = decode_varint_py(data, position)
    if length < 0:
        return None, position
    return bytes(data[position : position + length]), position + length
