"""Reading the offsets and the record batches of many partitions, without a consumer.

A consumer does not report which producer wrote a record, and decompresses every batch.
"""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import Any

from aiokafka import TopicPartition
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.record.memory_records import MemoryRecords

from stream_rater.events.raw_record import OffsetRange
from stream_rater.kafka.client.broker_router import BrokerRouter, group_by_topic
from stream_rater.kafka.client.connections import MAX_PARTITION_FETCH_BYTES
from stream_rater.kafka.client.records.batch_format import create_crc_error
from stream_rater.kafka.client.throttling import timeout_excluding_throttle

_CONSUMER_REPLICA_ID, _READ_UNCOMMITTED = -1, 0
_LATEST_TIMESTAMP, _EARLIEST_TIMESTAMP = -1, -2
_MAX_FETCH_BYTES = 4 * MAX_PARTITION_FETCH_BYTES
_MAX_FETCH_WAIT_MS = 100


async def get_offset_ranges(
    router: BrokerRouter, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, OffsetRange]:
    """Return the log start offset and the high watermark of each of `partitions`."""
    async with timeout_excluding_throttle(router.timeouts.request_seconds):
        start_offsets = await _list_offsets(router, partitions, _EARLIEST_TIMESTAMP)
        end_offsets = await _list_offsets(router, partitions, _LATEST_TIMESTAMP)
    return {
        partition: OffsetRange(start_offsets[partition], end_offsets[partition])
        for partition in partitions
    }


async def read_batches(
    router: BrokerRouter,
    offset_ranges: Mapping[TopicPartition, OffsetRange],
    is_last_marker: Callable[[Any], bool] = lambda batch: False,
) -> AsyncIterator[tuple[TopicPartition, Any]]:
    """Yield each data batch that overlaps `offset_ranges`, in offset order within a partition.

    A partition ends early at a control batch for which `is_last_marker` returns True. That is the
    only control batch that is yielded. Iterating over a batch decompresses it without a limit, so
    do that only with this service's own batches. Raises `TimeoutError` if no partition advances
    within the request timeout.
    """
    positions = {
        partition: start for partition, (start, end) in offset_ranges.items() if start < end
    }
    while positions:
        for partition, batches in (await _fetch_batches(router, positions)).items():
            while partition in positions and batches.has_next():
                batch = batches.next_batch()
                if not batch.validate_crc():
                    raise create_crc_error(batch, partition)
                positions[partition] = batch.next_offset
                is_last = batch.is_control_batch and is_last_marker(batch)
                if is_last or batch.next_offset >= offset_ranges[partition].end:
                    del positions[partition]
                if is_last or not batch.is_control_batch:
                    yield partition, batch


async def _list_offsets(
    router: BrokerRouter, partitions: Collection[TopicPartition], timestamp: int
) -> dict[TopicPartition, int]:
    def create_request(leader_partitions: list[TopicPartition]) -> OffsetRequest:
        topics = group_by_topic(
            leader_partitions, lambda partition: (partition.partition, timestamp)
        )
        return OffsetRequest(_CONSUMER_REPLICA_ID, _READ_UNCOMMITTED, topics)

    responses = await router.send_to_leaders(partitions, create_request)
    return {partition: offset for partition, (_, offset, *_) in responses.items()}


async def _fetch_batches(
    router: BrokerRouter, positions: Mapping[TopicPartition, int]
) -> dict[TopicPartition, MemoryRecords]:
    """Fetch from `positions` until at least one partition returns a batch."""

    def create_request(leader_partitions: list[TopicPartition]) -> FetchRequest:
        topics = group_by_topic(
            leader_partitions,
            lambda partition: (
                partition.partition,
                positions[partition],
                MAX_PARTITION_FETCH_BYTES,
            ),
        )
        return FetchRequest(_MAX_FETCH_WAIT_MS, 1, _MAX_FETCH_BYTES, _READ_UNCOMMITTED, topics)

    async with timeout_excluding_throttle(router.timeouts.request_seconds):
        while True:  # A response is empty if a quota throttles it, or after a leader change.
            responses = await router.send_to_leaders(positions, create_request)
            batches_by_partition = {
                partition: batches
                for partition, (*_, data) in responses.items()
                if data and (batches := MemoryRecords(data)).has_next()
            }
            if batches_by_partition:
                return batches_by_partition
