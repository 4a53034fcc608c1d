"""Encoding of Kafka record batches (format v2), from single records or from columns in one pass.

aiokafka's builder costs one call per record. A property test checks that both encodings agree.
"""

import struct
import time
from collections.abc import Sequence

import google_crc32c
import numpy as np
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import encode_varint

from stream_rater.columnar.string_array import StringArray, get_string_bytes, write_bytes
from stream_rater.events.raw_record import RawRecord
from stream_rater.jit.array_types import ByteArray, IntArray
from stream_rater.jit.decorators import inline_function, kernel
from stream_rater.kafka.config import Compression
from stream_rater.kafka.producer.compression import CODECS
from stream_rater.kafka.producer.producer_state import ProducerSequence

MAX_RECORD_OVERHEAD_BYTES = 24
"""An upper bound on the bytes that a record takes in addition to its key, value and headers."""

_MAGIC = 2  # the version of the record batch format
_BATCH_PREFIX = struct.Struct(">qiibI")  # base offset, length, leader epoch, magic, CRC
# The rest of the header, which the CRC covers: attributes, last offset delta, base timestamp,
# max timestamp, producer id, producer epoch, base sequence, record count.
_BATCH_HEADER = struct.Struct(">hiqqqhii")
_LOG_OVERHEAD_BYTES = 12  # the base offset and the length field, which the length excludes


def encode_record_batch(
    records: Sequence[RawRecord], compression: Compression, sequence: ProducerSequence
) -> bytes:
    """Encode `records` as one batch."""
    # Only the builder's records are used, because its codecs have slow, fixed levels. The last
    # argument disables its size limit: the caller has split the records.
    builder = DefaultRecordBatchBuilder(_MAGIC, 0, False, *sequence, 2**31 - 1)
    for offset_delta, (key, value, headers) in enumerate(records):
        builder.append(offset_delta, 0, key, value, list(headers))
    data = memoryview(builder.build())[_BATCH_PREFIX.size + _BATCH_HEADER.size :]
    return _build_batch(data, len(records), compression, sequence)


def encode_column_batch(
    keys: StringArray,
    values: StringArray,
    record_indices: IntArray,
    capacity_bytes: int,
    last_header: tuple[str, bytes] | None,
    compression: Compression,
    sequence: ProducerSequence,
) -> bytes:
    """Encode the keys and values at `record_indices` as one batch.

    Only the last record can have a header, `last_header`. `capacity_bytes` must be at least the
    records' size according to `compute_record_byte_offsets`.
    """
    last_headers = np.frombuffer(_encode_headers(last_header), np.uint8)
    buffer = np.empty(capacity_bytes + len(last_headers), np.uint8)
    data = buffer[: _write_records(keys, values, record_indices, last_headers, buffer)].data
    return _build_batch(data, len(record_indices), compression, sequence)


def _encode_headers(header: tuple[str, bytes] | None) -> bytearray:
    """Return the header count of a record, followed by its only `header`."""
    data = bytearray()
    encode_varint(1 if header else 0, data.append)
    for field in (header[0].encode(), header[1]) if header else ():
        encode_varint(len(field), data.append)
        data += field
    return data


def _build_batch(
    records: memoryview, record_count: int, compression: Compression, sequence: ProducerSequence
) -> bytes:
    """Compress the encoded `records`, and prepend a batch header with the current time."""
    codec, now_ms = CODECS[compression], time.time_ns() // 1_000_000
    data = memoryview(codec.compress(records))
    if len(data) >= len(records):  # Random bytes grow, and could then exceed the topic's limit.
        codec, data = CODECS[Compression.NONE], records
    header = _BATCH_HEADER.pack(
        codec.attribute, record_count - 1, now_ms, now_ms, *sequence, record_count
    )
    body = header + data
    length = _BATCH_PREFIX.size - _LOG_OVERHEAD_BYTES + len(body)
    # The broker overwrites the base offset (0) and the leader epoch (-1).
    return _BATCH_PREFIX.pack(0, length, -1, _MAGIC, google_crc32c.value(body)) + body


def compute_record_byte_offsets(
    keys: StringArray, values: StringArray, record_indices: IntArray
) -> IntArray:
    """Return 0, then the cumulative upper bounds of the encoded sizes at `record_indices`."""
    byte_offsets = np.empty(len(record_indices) + 1, np.int64)
    _accumulate_record_sizes(keys.offsets, values.offsets, record_indices, byte_offsets)
    return byte_offsets


@kernel
def _accumulate_record_sizes(
    key_offsets: IntArray, value_offsets: IntArray, record_indices: IntArray, byte_offsets: IntArray
) -> None:
    byte_offsets[0] = 0
    for position, index in enumerate(record_indices):
        key_bytes = key_offsets[index + 1] - key_offsets[index]
        value_bytes = value_offsets[index + 1] - value_offsets[index]
        byte_offsets[position + 1] = (
            byte_offsets[position] + MAX_RECORD_OVERHEAD_BYTES + key_bytes + value_bytes
        )


@kernel
def _write_records(
    keys: StringArray,
    values: StringArray,
    record_indices: IntArray,
    last_headers: ByteArray,
    buffer: ByteArray,
) -> int:
    """Write the records at `record_indices` to `buffer`, and return the number of bytes."""
    position = 0
    for offset_delta, record_index in enumerate(record_indices):
        key, value = get_string_bytes(keys, record_index), get_string_bytes(values, record_index)
        key_bytes = _get_varint_size(len(key)) + len(key)
        value_bytes = _get_varint_size(len(value)) + len(value)
        is_last = offset_delta == len(record_indices) - 1
        header_bytes = len(last_headers) if is_last else 1
        # The attributes and the timestamp delta take one byte each.
        record_bytes = 2 + _get_varint_size(offset_delta) + key_bytes + value_bytes + header_bytes
        position = _write_varint(buffer, position, record_bytes)
        position = _write_varint(buffer, position, 0)  # attributes
        position = _write_varint(buffer, position, 0)  # timestamp delta
        position = _write_varint(buffer, position, offset_delta)
        position = write_bytes(buffer, _write_varint(buffer, position, len(key)), key)
        position = write_bytes(buffer, _write_varint(buffer, position, len(value)), value)
        if is_last:
            position = write_bytes(buffer, position, last_headers)
        else:
            position = _write_varint(buffer, position, 0)  # header count
    return position


@inline_function
def _write_varint(buffer: ByteArray, position: int, value: int) -> int:
    """Write the non-negative `value` as a zigzag varint, and return the next position."""
    remaining_bits = value << 1
    while remaining_bits > 0x7F:
        buffer[position] = remaining_bits & 0x7F | 0x80
        position, remaining_bits = position + 1, remaining_bits >> 7
    buffer[position] = remaining_bits
    return position + 1


@inline_function
def _get_varint_size(value: int) -> int:
    """Return the bytes that `_write_varint` writes: each holds 7 bits, and the sign takes one."""
    return 1 + (value >= 1 << 6) + (value >= 1 << 13) + (value >= 1 << 20) + (value >= 1 << 27)
