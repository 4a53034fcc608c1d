"""Patches to aiokafka's connection, metadata requests and consumer, applied on import.

This module and `consumer` use private names of aiokafka. Tests fail if those change.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import count
from typing import Any

from aiokafka import TopicPartition, conn
from aiokafka.consumer import consumer, fetcher
from aiokafka.errors import KafkaError, KafkaTimeoutError
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.memory_records import MemoryRecords

from stream_rater.kafka.client.broker_connection import BrokerConnection
from stream_rater.kafka.client.cluster_client import ConsumerClient
from stream_rater.kafka.client.records.batch_format import create_crc_error, split_batches
from stream_rater.kafka.client.records.fetch_reader import FetchReader, PollState
from stream_rater.kafka.client.throttling import timeout_excluding_throttle

BATCH_ITERATOR_OPTIONS = {"value_deserializer": object()}
"""Options for a consumer that returns iterators of records instead of single records.

Records are then parsed only when read. The deserializer is a sentinel that
`_PatchedPartitionRecords` tests for, and is never called.
"""

_current_poll = ContextVar[PollState]("current_poll")
_rank_counter = count(1)

_build_metadata_request = MetadataRequest.build
_retrieve_offsets = fetcher.Fetcher._retrieve_offsets
_fetched_records = fetcher.Fetcher.fetched_records
_create_fetch_waiter = fetcher.Fetcher._create_fetch_waiter


def _build_metadata_request_without_auto_creation(request: Any, request_class: Any) -> Any:
    """Forbid auto-creation, which would recreate a deleted topic with the broker's defaults."""
    request._allow_auto_topic_creation = False
    return _build_metadata_request(request, request_class)


async def _retrieve_offsets_excluding_throttle(self: Any, timestamps: Any, timeout_ms: int) -> Any:
    try:
        async with timeout_excluding_throttle(timeout_ms / 1000):
            return await _retrieve_offsets(self, timestamps)
    except TimeoutError as error:
        raise KafkaTimeoutError(f"no response to ListOffsets within {timeout_ms} ms") from error


async def _poll_bounded_records(
    self: Any, partitions: Any, timeout: float = 0, max_records: int | None = None
) -> Any:
    """Return the records of one `getmany`, which are limited by a new `PollState`."""
    if self.last_poll.has_unread_batches:
        # This poll needs no I/O, so nothing else would let other tasks run.
        await asyncio.sleep(0)
        _sort_least_recently_read_first(self)
    partition = self.last_poll.splitting_partition
    is_polled = partition in self._records and (not partitions or partition in partitions)
    self.last_poll = PollState(partition if is_polled else None)
    try:
        with _current_poll.set(self.last_poll):
            return await _fetched_records(self, partitions, timeout, max_records)
    except _UnreadBatchesError:
        return {}


def _sort_least_recently_read_first(self: Any) -> None:
    """Sort the fetch results, which a poll reads in order, so that no partition is starved.

    aiokafka deletes an exhausted result, so the order of the results cannot hold this state.
    """
    ranks = vars(self).setdefault("read_ranks", defaultdict(int))
    read_partitions = self.last_poll.read_partitions
    # The last of several partitions keeps its rank, because it got only the poll's remainder.
    for partition in read_partitions[:-1] or read_partitions:
        ranks[partition] = next(_rank_counter)
    for partition in sorted(self._records, key=ranks.__getitem__):
        self._records.move_to_end(partition)


class _UnreadBatchesError(Exception):
    """Ends a poll that has no record yet, but needs no further fetch to get one."""


def _create_fetch_waiter_unless_unread(self: Any) -> Any:
    if (poll := _current_poll.get(None)) and poll.has_unread_batches:
        raise _UnreadBatchesError
    return _create_fetch_waiter(self)


class _PatchedMemoryRecords:
    """A `MemoryRecords` that exposes its bytes."""

    def __init__(self, data: bytes) -> None:
        self.data, batches = data, MemoryRecords(data)
        self.has_next, self.size_in_bytes = batches.has_next, batches.size_in_bytes


class _BatchFilter(fetcher.PartitionRecords):  # type: ignore[misc]
    """Finds the batches of a fetch that hold committed records, with aiokafka's bookkeeping."""

    def _unpack_records(self) -> None:
        """Create no generator: the base class stores it, which makes a reference cycle."""

    def filter_batches(self) -> Iterator[tuple[Any, memoryview | None]]:
        """Yield each batch with its bytes, or with None if it is a marker or was aborted."""
        for batch, data in split_batches(self._records.data):
            if self._check_crcs and not batch.validate_crc():
                raise create_crc_error(batch, self._tp)
            is_skipped = batch.is_transactional and self._is_marker_or_aborted(batch)
            yield batch, None if is_skipped else data

    def _is_marker_or_aborted(self, batch: Any) -> bool:
        self._consume_aborted_up_to(batch.base_offset)
        if batch.is_control_batch and self._contains_abort_marker(batch):
            self._aborted_producers.discard(batch.producer_id)
        return bool(batch.is_control_batch or batch.producer_id in self._aborted_producers)

    def _contains_abort_marker(self, batch: Any) -> bool:
        """Return False, instead of raising, for a control batch that compaction has emptied."""
        try:
            return bool(super()._contains_abort_marker(batch))
        except KafkaError:
            return False


class _PatchedPartitionRecords:
    """The records of one fetch from one partition, as the parser's own objects.

    Copying one to a `ConsumerRecord` would take 1 µs.
    """

    def __init__(self, partition: TopicPartition, *arguments: Any) -> None:
        batch_filter = _BatchFilter(partition, *arguments)
        self.next_fetch_offset: int = batch_filter.next_fetch_offset
        self._reader = FetchReader(partition, batch_filter.filter_batches(), self.next_fetch_offset)
        self._returns_iterators = batch_filter._value_deserializer is not None
        self._unreturned_records: list[Any] = []
        self.is_exhausted = False

    def read_records(self, poll: PollState, max_records: int | None) -> list[Any]:
        """Return the next records, or one iterator over them, and advance `next_fetch_offset`."""
        records = self._unreturned_records
        if not records and (iterator := self._reader.read_records(poll)):
            records = [iterator] if self._returns_iterators else list(iterator)
        if max_records is not None and len(records) > max_records:
            self._unreturned_records = records[max_records:]
            self.next_fetch_offset = records[max_records].offset
            return records[:max_records]
        self._unreturned_records, self.next_fetch_offset = [], self._reader.next_offset
        self.is_exhausted = self._reader.is_exhausted
        poll.has_unread_batches |= not self.is_exhausted
        return records


class _PatchedFetchResult(fetcher.FetchResult):  # type: ignore[misc]
    """Supports only `getmany`, not `getone` or iteration over the consumer."""

    _partition_records: Any

    def getall(self, max_records: int | None = None) -> list[Any]:
        if not (self._partition_records and self.check_assignment(self._topic_partition)):
            return []
        poll = _current_poll.get()
        initial_bytes = poll.remaining_bytes
        try:
            records: list[Any] = self._partition_records.read_records(poll, max_records)
        except BaseException:
            self._partition_records = None  # The next fetch starts at the unchanged position.
            raise
        if records or poll.remaining_bytes < initial_bytes:
            poll.read_partitions.append(self._topic_partition)
        self._update_position()
        if self._partition_records.is_exhausted:
            self._partition_records = None
        return records


conn.AIOKafkaConnection = BrokerConnection
consumer.AIOKafkaClient = ConsumerClient
MetadataRequest.build = _build_metadata_request_without_auto_creation
fetcher.Fetcher._retrieve_offsets = _retrieve_offsets_excluding_throttle
fetcher.Fetcher.fetched_records = _poll_bounded_records
fetcher.Fetcher._create_fetch_waiter = _create_fetch_waiter_unless_unread
fetcher.Fetcher.last_poll = PollState()  # Each poll replaces it on the instance.
fetcher.FetchResult = _PatchedFetchResult
fetcher.MemoryRecords = _PatchedMemoryRecords
fetcher.PartitionRecords = _PatchedPartitionRecords
