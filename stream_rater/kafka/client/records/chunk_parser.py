"""Parses chunks into records, and never raises an error for their content."""

from typing import Any

from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecord, DefaultRecordBatch

from stream_rater.events.raw_record import RawRecord, UnreadableRecord
from stream_rater.events.rejection import Reason
from stream_rater.kafka.client.records.batch_format import (
    BATCH_HEADER_BYTES,
    RecordData,
    get_record_count,
    read_deltas,
    read_field,
    read_length,
)

MAX_HEADER_COUNT = 1 << 19
RETAINED_PREFIX_BYTES = 64 << 10
"""How much of a record above a limit is kept for its dead letter."""
_MIN_BYTES_AT_HEADER_LIMIT = 2 * MAX_HEADER_COUNT  # A header takes at least 2 bytes.

type Chunk = RecordData | list[Any]
"""An uncompressed record batch of bounded size, or records that need no parsing."""


def parse_chunk(chunk: Chunk) -> list[Any]:
    """Return the records of `chunk`, with an `UnreadableRecord` for those that are malformed."""
    if isinstance(chunk, list):
        return chunk
    try:
        records = list(DefaultRecordBatch(chunk))
    except CorruptRecordException, OverflowError, ValueError:
        records = _parse_leniently(memoryview(chunk))
    if len(chunk) < _MIN_BYTES_AT_HEADER_LIMIT:
        return records
    return [_apply_header_limit(record) if record.headers else record for record in records]


def check_header_count(header_count: int) -> str | None:
    """Return a message if `header_count` exceeds `MAX_HEADER_COUNT`."""
    if header_count > MAX_HEADER_COUNT:
        return f"the record has {header_count:,} headers, but the limit is {MAX_HEADER_COUNT:,}"
    return None


def create_unreadable_remainder(
    batch: Any, record_count: int, reason: Reason, error: Exception
) -> UnreadableRecord:
    """Return one record, at the last offset of `batch`, for its last `record_count` records."""
    message = f"{record_count:,} records of a batch, up to this offset, are unreadable: {error}"
    return UnreadableRecord(batch.next_offset - 1, batch.max_timestamp, reason, message)


def _apply_header_limit(record: Any) -> Any:
    if not (message := check_header_count(len(record.headers))):
        return record
    key, value = (field and field[:RETAINED_PREFIX_BYTES] for field in (record.key, record.value))
    prefix = RawRecord(key, value)
    return UnreadableRecord(record.offset, record.timestamp, Reason.TOO_LARGE, message, prefix)


def _parse_leniently(data: memoryview) -> list[Any]:
    """Parse in Python, one record at a time, and replace invalid UTF-8 in header keys.

    The compiled parser rejects some records that a broker accepts: those with such a header key,
    or with the highest bit of the unused attributes byte set.
    """
    batch, position = DefaultRecordBatch(data), BATCH_HEADER_BYTES
    records: list[Any] = []
    for remaining_count in range(get_record_count(data), 0, -1):
        try:
            length, position = read_length(data, position)
            if position + length > len(data):
                raise ValueError("the data ends before the last record")
            records.append(_parse_record(batch, data[position : position + length]))
        except (IndexError, OverflowError, ValueError) as error:
            remainder = create_unreadable_remainder(batch, remaining_count, Reason.MALFORMED, error)
            return [*records, remainder]
        position += length
    return records


def _parse_record(batch: Any, data: memoryview) -> Any:
    """Parse a record's `data` after its length. Raises an error only if its offset is unknown."""
    timestamp_delta, offset_delta, position = read_deltas(data, 0)
    offset, has_append_time = batch.base_offset + offset_delta, batch.timestamp_type
    timestamp = batch.max_timestamp if has_append_time else batch.first_timestamp + timestamp_delta
    try:
        key, position = read_field(data, position)
        value, position = read_field(data, position)
        header_count, position = read_length(data, position)
        headers = []
        for _ in range(header_count):
            header_key, position = read_field(data, position)
            header_value, position = read_field(data, position)
            headers.append(((header_key or b"").decode(errors="replace"), header_value))
        if position != len(data):
            raise ValueError(f"its fields have {position} bytes, but its length is {len(data)}")
    except (IndexError, ValueError) as error:
        message = f"the Kafka record cannot be parsed: {error}"
        return UnreadableRecord(offset, timestamp, Reason.MALFORMED, message)
    return DefaultRecord(offset, timestamp, batch.timestamp_type, key, value, headers)
