"""Reading the records of one partition between two offsets."""

from collections.abc import AsyncGenerator
from typing import Any

from aiokafka import TopicPartition

from stream_rater.events.raw_record import OffsetRange
from stream_rater.kafka.client.consumer import Consumer
from stream_rater.kafka.client.throttling import timeout_excluding_throttle


async def get_offset_range(consumer: Consumer, partition: TopicPartition) -> OffsetRange:
    """Return the start offset, and the end offset (the last stable offset if `read_committed`)."""
    start_offsets = await consumer.beginning_offsets([partition])
    end_offsets = await consumer.end_offsets([partition])
    return OffsetRange(start_offsets[partition], end_offsets[partition])


async def read_offset_range(
    consumer: Consumer, partition: TopicPartition, start_offset: int, end_offset: int
) -> AsyncGenerator[list[Any]]:
    """Yield the records from `start_offset` up to `end_offset`, one poll at a time.

    Replaces the assignment of `consumer`. Raises `TimeoutError` if it makes no progress within the
    request timeout. The time for which the broker throttles `consumer` counts neither there nor in
    an enclosing `timeout_excluding_throttle`.
    """
    consumer.assign([partition])
    consumer.seek(partition, position := start_offset)
    try:
        while position < end_offset:
            async with timeout_excluding_throttle(consumer.request_timeout_seconds) as timeout:
                records: list[Any] = []
                # A fetch of only transaction markers advances the position without ending
                # `getmany`, so poll with a short timeout.
                while not records and consumer.get_positions()[partition] == position:
                    # The fetches run in a background task, which does not extend this timeout.
                    timeout.exclude_throttle(consumer.get_throttle_end_time(partition))
                    records = (await consumer.getmany(timeout_ms=20)).get(partition, [])
                    if consumer.has_unread_batches:
                        break  # Skipping through a large batch is progress too.
            position = consumer.get_positions()[partition]
            if records_in_range := [record for record in records if record.offset < end_offset]:
                yield records_in_range
    finally:
        if partition in consumer.assignment():
            consumer.pause(partition)


async def read_last_record(
    consumer: Consumer, partition: TopicPartition, offset_range: OffsetRange
) -> Any | None:
    """Return the last record in `offset_range`, or None.

    Any number of transaction markers and aborted records may follow it, so this searches backwards
    in windows that grow exponentially.
    """
    end_offset, window_size = offset_range.end, 16
    while end_offset > offset_range.start:
        start_offset = max(offset_range.start, end_offset - window_size)
        fetch_iterator = read_offset_range(consumer, partition, start_offset, end_offset)
        if fetches := [records async for records in fetch_iterator]:
            return fetches[-1][-1]
        end_offset, window_size = start_offset, window_size * 16
    return None
