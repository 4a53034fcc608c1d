"""The ingest consumer reads games and commands, with any key, and appends them to the ledger.

Delivery is at least once: an input offset is committed only after Kafka has acknowledged the
records written for it. A crash therefore causes duplicates in the ledger, which the pools drop.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from itertools import chain

from aiokafka import ConsumerRebalanceListener, TopicPartition, errors

from stream_rater.engine.config.settings import Configuration
from stream_rater.engine.entries import ConfigEntry
from stream_rater.errors import RESOURCE_ERRORS, TransientError
from stream_rater.events.timestamps import to_epoch_microseconds
from stream_rater.events.topics import Topic
from stream_rater.kafka.client.aiokafka_patches import BATCH_ITERATOR_OPTIONS
from stream_rater.kafka.client.broker_router import format_partitions
from stream_rater.kafka.client.connections import build_group_options, open_consumer
from stream_rater.kafka.client.consumer import Consumer
from stream_rater.kafka.client.partition_reader import get_offset_range
from stream_rater.kafka.client.throttling import timeout_excluding_throttle
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.errors import KAFKA_ERRORS, format_error
from stream_rater.kafka.producer.producer import open_producer
from stream_rater.kafka.producer.topic_writer import TopicWriter
from stream_rater.kafka.retry import Backoff
from stream_rater.kafka.topics import MetadataByTopic
from stream_rater.worker.ingest.assignor import InputAssignor
from stream_rater.worker.ingest.fetch_interval import FetchInterval
from stream_rater.worker.ingest.router import RoutedRecords, route_input
from stream_rater.worker.rejections.log import RejectionLog
from stream_rater.worker.stats import WorkerStats

logger = logging.getLogger(__name__)

OFFSET_COMMIT_INTERVAL_SECONDS = 0.5
MAX_UNCOMMITTED_RECORDS, MAX_SKIPPED_COMMITS = 500, 4
"""While records keep arriving, a commit is skipped within these limits. Its requests delay the
ratings on a busy machine, and a crash only makes the uncommitted records duplicates."""
MAX_LAG_FOR_FETCH_INTERVAL = 1000
"""If the consumer lag, in records, is higher, the next fetch is not delayed."""


class CommittedOffsetLostError(TransientError):
    """Kafka has dropped the group's committed offset, as it does when a topic is deleted."""


class IngestConsumer(ConsumerRebalanceListener):  # type: ignore[misc]
    """Copies the input topics to the ledger, and invalid records to the dead letter topic."""

    def __init__(
        self,
        cluster: ClusterConfig,
        topics: MetadataByTopic,
        pool_configuration: Configuration,
        assignor: InputAssignor,
        stats: WorkerStats,
        rejection_log: RejectionLog,
    ) -> None:
        self._cluster, self._topics, self._stats = cluster, topics, stats
        self._timeouts = cluster.timeouts
        self._unsent_configuration: Configuration | None = pool_configuration
        self._assignor, self._rejection_log = assignor, rejection_log
        self._consumer: Consumer | None = None
        self._written_offsets: dict[TopicPartition, int] = {}
        """The input before these offsets is in the ledger or in the dead letter topic."""
        self._committed_offsets: dict[TopicPartition, int] = {}
        self._write_lock = asyncio.Lock()
        self._backoff = Backoff.from_timeouts(cluster.timeouts)
        self._is_stopping = False
        self._fetch_interval = FetchInterval()

    @property
    def is_running(self) -> bool:
        return self._consumer is not None

    def get_lag(self) -> int:
        """Return the number of input offsets below the last stable offset that await ingestion."""
        if not (consumer := self._consumer):
            return 0
        return sum(
            max(0, end_offset - self._written_offsets.get(partition, end_offset))
            for partition in consumer.get_positions()
            if (end_offset := consumer.last_stable_offset(partition))
        )

    def stop(self) -> None:
        self._is_stopping = True

    async def run(self) -> None:
        """Ingest until `stop` is called, reconnecting after Kafka errors and resource errors."""
        while not self._is_stopping:
            try:
                await self._connect_and_ingest()
            except (*KAFKA_ERRORS, *RESOURCE_ERRORS) as error:
                self._stats.ingest_error_count += 1
                logger.warning("the ingest consumer failed; retrying: %s", format_error(error))
                await self._backoff.wait()
            finally:
                self._consumer, self._written_offsets, self._committed_offsets = None, {}, {}

    async def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        async with self._write_lock:
            with contextlib.suppress(*KAFKA_ERRORS):
                if self._consumer:
                    await self._commit_offsets(self._consumer)

    async def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._written_offsets, self._committed_offsets = {}, {}

    async def _connect_and_ingest(self) -> None:
        group_options = build_group_options(
            self._cluster.ingest_group_id, self._timeouts, self._assignor
        )
        async with (
            open_producer(self._cluster) as producer,
            open_consumer(self._cluster, **group_options, **BATCH_ITERATOR_OPTIONS) as consumer,
        ):
            writer = TopicWriter(producer, self._topics, self._cluster.compression)
            topic_names = [self._topics[topic].name for topic in (Topic.GAMES, Topic.COMMANDS)]
            consumer.set_fetch_interval(lambda: self._compute_fetch_interval(consumer))
            consumer.subscribe(topic_names, listener=self)
            await self._append_configuration(consumer, writer)
            self._consumer = consumer
            commit_task = asyncio.create_task(self._run_commit_loop(consumer))
            try:
                while not (self._is_stopping or commit_task.done()):
                    await self._ingest_next_fetch(consumer, writer)
                if commit_task.done():
                    commit_task.result()
            finally:
                commit_task.cancel()
            await self._commit_offsets(consumer)

    def _compute_fetch_interval(self, consumer: Consumer) -> float:
        has_backlog = consumer.get_lag() > MAX_LAG_FOR_FETCH_INTERVAL
        return 0 if has_backlog else self._fetch_interval.seconds

    async def _run_commit_loop(self, consumer: Consumer) -> None:
        """Periodically commit the offsets, and rejoin the group if the member metadata is stale.

        The metadata lists this worker's ledger partitions, which the assignor takes into account.
        This is a separate task, so that ingestion does not wait for these round trips.
        """
        skipped_count = 0
        while True:
            earlier_offsets = dict(self._written_offsets)
            await asyncio.sleep(OFFSET_COMMIT_INTERVAL_SECONDS)
            if (
                self._written_offsets != earlier_offsets
                and skipped_count < MAX_SKIPPED_COMMITS
                and self._count_uncommitted_records() < MAX_UNCOMMITTED_RECORDS
            ):
                skipped_count += 1
            else:
                skipped_count = 0
                await self._commit_offsets(consumer)
            if self._assignor.is_metadata_stale:
                consumer.request_rejoin()

    def _count_uncommitted_records(self) -> int:
        """Count the written offsets since the last commit, or since offset 0 before the first."""
        return sum(
            offset - self._committed_offsets.get(partition, 0)
            for partition, offset in self._written_offsets.items()
        )

    async def _append_configuration(self, consumer: Consumer, writer: TopicWriter) -> None:
        """Append this worker's pool settings to each ledger partition, once, before any game."""
        if not self._unsent_configuration:
            return
        ledger = self._topics[Topic.LEDGER]
        partitions = range(ledger.partition_count)
        topic_partitions = [TopicPartition(ledger.name, partition) for partition in partitions]
        # Wait for each partition's first record, which its processor appends after the first
        # checkpoint. `validate_ledger` rejects a partition that has records but no checkpoint.
        while not all((await consumer.end_offsets(topic_partitions)).values()):
            await asyncio.sleep(self._timeouts.initial_backoff_seconds)
        routed_records = RoutedRecords(self._topics)
        for partition in partitions:
            timestamp = to_epoch_microseconds(datetime.now(UTC))
            entry = ConfigEntry(self._unsent_configuration, timestamp, keeps_fingerprints=True)
            routed_records.add_entry(partition, entry)
        await self._write_records(writer, routed_records)
        self._unsent_configuration = None

    async def _ingest_next_fetch(self, consumer: Consumer, writer: TopicWriter) -> None:
        """Fetch input records, route them, and wait until Kafka acknowledges the writes."""
        try:
            fetched_records = await consumer.getmany(
                timeout_ms=OFFSET_COMMIT_INTERVAL_SECONDS * 1000
            )
        except errors.NoOffsetForPartitionError as error:
            await self._reset_to_start_offsets(consumer, {error.args[0]: None})
            return
        except errors.OffsetOutOfRangeError as error:
            await self._reset_to_start_offsets(consumer, error.args[0])
            return
        async with self._write_lock:
            positions = consumer.get_positions()
            for routed_records in route_input(fetched_records, self._topics, datetime.now(UTC)):
                await self._write_records(writer, routed_records)
                self._stats.received_game_count += routed_records.received_game_count
                self._stats.ingest_rejection_counts += routed_records.rejection_counts
                self._stats.ignored_fields.record_fields(routed_records.ignored_field_counts)
            self._written_offsets |= positions
        self._backoff.reset()

    async def _write_records(self, writer: TopicWriter, routed_records: RoutedRecords) -> None:
        """Write and flush `routed_records`, and update the fetch interval."""
        start_time = time.monotonic()
        for partition, records in routed_records.ledger_records.items():
            writer.add_records(Topic.LEDGER, partition, records)
        for partition, dead_letters in routed_records.dead_letters.items():
            writer.add_records(Topic.DEAD_LETTERS, partition, dead_letters)
        async with timeout_excluding_throttle(self._timeouts.request_seconds):
            await writer.flush()
        if routed_records.dead_letters:
            self._rejection_log.log_dead_letters(
                chain(*routed_records.dead_letters.values()), routed_records.rejection_counts
            )
        if routed_records.ledger_records:
            self._fetch_interval.record_write(
                routed_records.received_game_count, start_time, time.monotonic() - start_time
            )

    async def _reset_to_start_offsets(
        self, consumer: Consumer, invalid_positions: Mapping[TopicPartition, int | None]
    ) -> None:
        """Seek each partition to its log start offset, which skips no retained record.

        `invalid_positions` has the offsets that are out of range, or None for a partition with no
        committed offset. The deleted offsets from that position (0 for None) up to the log start
        offset are added to `expired_input_count`.
        """
        for partition, position in invalid_positions.items():
            start_offset, _ = await get_offset_range(consumer, partition)
            if (
                partition not in consumer.assignment()
                or consumer.get_positions().get(partition) != position
            ):
                continue  # The error is stale: it predates a rebalance or a seek.
            if (expired_count := start_offset - (position or 0)) > 0:
                self._stats.expired_input_count += expired_count
                status = "expired unread" if position is not None else "expired, possibly unread"
                logger.error(
                    "%s[%d]: %d records before offset %d %s",
                    *partition,
                    expired_count,
                    start_offset,
                    status,
                )
            elif expired_count < 0:
                logger.warning(
                    "%s[%d] was truncated or recreated; consuming it again from offset %d",
                    *partition,
                    start_offset,
                )
            consumer.seek(partition, start_offset)

    async def _commit_offsets(self, consumer: Consumer) -> None:
        """Commit the written offsets that changed since the last commit.

        Raises `CommittedOffsetLostError` if Kafka no longer has an offset that was committed.
        """
        offsets = {
            partition: offset
            for partition, offset in self._written_offsets.items()
            if offset != self._committed_offsets.get(partition)
        }
        async with timeout_excluding_throttle(self._timeouts.request_seconds):
            # Kafka drops the offsets of a deleted topic. Committing one of them again would skip
            # the first records of the recreated topic.
            partitions = offsets.keys() & self._committed_offsets.keys()
            if lost_partitions := await consumer.find_uncommitted_partitions(partitions):
                self._written_offsets.clear()
                raise CommittedOffsetLostError(
                    f"the committed offset of {format_partitions(lost_partitions)} is missing; "
                    "the topic may have been recreated"
                )
            # These errors mean a rebalance. The next owner then ingests a few records again.
            with contextlib.suppress(errors.CommitFailedError, errors.IllegalStateError):
                if offsets:
                    await consumer.commit(offsets)
                    self._committed_offsets |= offsets
