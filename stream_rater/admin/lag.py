"""Measures the service's consumer lag from Kafka's offsets, and waits for it to reach zero."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from aiokafka import TopicPartition

from stream_rater.errors import UserError
from stream_rater.events.topics import Topic
from stream_rater.kafka.client.connections import open_admin_client, open_consumer
from stream_rater.kafka.client.consumer import Consumer
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.topics import MetadataByTopic
from stream_rater.ledger.halts import HaltLog
from stream_rater.ledger.kafka_storage import KafkaLedgerReader
from stream_rater.progress import ProgressCallback

LAG_POLL_INTERVAL_SECONDS = 0.1

PartitionOffsets = dict[TopicPartition, int]


class LagMonitor:
    """Measures the lag of both stages: from input to ledger, and from ledger to output."""

    def __init__(
        self, cluster: ClusterConfig, topics: MetadataByTopic, admin_client: Any, consumer: Consumer
    ) -> None:
        self._cluster = cluster
        self._topics = topics
        self._admin_client = admin_client
        self._consumer = consumer

    async def get_end_offsets(self, *topics: Topic) -> PartitionOffsets:
        """Return the high watermarks of `topics`, which include open transactions."""
        partitions = [
            partition for topic in topics for partition in self._topics[topic].topic_partitions
        ]
        return dict(await self._consumer.end_offsets(partitions))

    async def get_ingest_lag(self, end_offsets: PartitionOffsets) -> int:
        """Count the input offsets before `end_offsets` that the ingest group has not committed."""
        start_offsets = await self._consumer.beginning_offsets(list(end_offsets))
        commits = await self._admin_client.list_consumer_group_offsets(
            self._cluster.ingest_group_id
        )
        committed_offsets = {partition: commit.offset for partition, commit in commits.items()}
        return sum(
            max(0, end_offset - max(start_offsets[partition], committed_offsets.get(partition, 0)))
            for partition, end_offset in end_offsets.items()
        )

    async def get_ledger_lag(self, partition: int, end_offset: int) -> int:
        """Count the ledger records before `end_offset` whose output may not be published.

        This uses the stored checkpoint, which lags the output by about a second. Records that a
        halt defers count only after their pool is resumed.
        """
        reader = self.create_ledger_reader(partition)
        checkpoint = await reader.read_checkpoint()
        if not checkpoint:
            return end_offset
        if checkpoint.partial_publish:
            return max(0, end_offset - checkpoint.partial_publish.start_offset)
        lag = max(0, end_offset - checkpoint.position.offset)
        cursor = checkpoint.position.cursor
        pending = checkpoint.halts and HaltLog(checkpoint.halts).get_pending_range(cursor)
        return lag + len(pending[1]) if pending else lag

    def create_ledger_reader(self, partition: int) -> KafkaLedgerReader:
        return KafkaLedgerReader(self._cluster, self._consumer, partition)

    async def wait_until_published(
        self, partitions: Iterable[int], timeout_seconds: float, progress: ProgressCallback
    ) -> None:
        """Wait until the ledger `partitions` have published the output of all input sent so far.

        Raises `UserError` if the lag does not decrease for `timeout_seconds`.
        """
        input_end_offsets = await self.get_end_offsets(Topic.GAMES, Topic.COMMANDS)
        await _wait_for_zero_lag(
            "ingest", lambda: self.get_ingest_lag(input_end_offsets), timeout_seconds, progress
        )
        ledger_end_offsets = {
            partition: (await self.create_ledger_reader(partition).get_ledger_offsets()).end
            for partition in partitions
        }

        async def get_total_ledger_lag() -> int:
            lags = [
                await self.get_ledger_lag(partition, end_offset)
                for partition, end_offset in ledger_end_offsets.items()
            ]
            return sum(lags)

        await _wait_for_zero_lag("ledger", get_total_ledger_lag, timeout_seconds, progress)


@contextlib.asynccontextmanager
async def open_lag_monitor(
    cluster: ClusterConfig, topics: MetadataByTopic
) -> AsyncIterator[LagMonitor]:
    async with (
        open_admin_client(cluster) as admin_client,
        open_consumer(cluster, isolation_level="read_uncommitted") as consumer,
    ):
        yield LagMonitor(cluster, topics, admin_client, consumer)


async def _wait_for_zero_lag(
    stage: str,
    get_lag: Callable[[], Awaitable[int]],
    timeout_seconds: float,
    progress: ProgressCallback,
) -> None:
    """Poll `get_lag` until it returns 0. The timeout restarts whenever the lag decreases."""
    loop = asyncio.get_running_loop()
    initial_lag = min_lag = await get_lag()
    last_decrease_time = loop.time()
    while min_lag:
        progress(f"waiting for {stage} lag", initial_lag - min_lag, initial_lag)
        if loop.time() - last_decrease_time > timeout_seconds:
            raise UserError(
                f"{stage} lag stayed at {min_lag:,} records for {timeout_seconds:g} s (--timeout); "
                "check that a worker is running"
            )
        await asyncio.sleep(LAG_POLL_INTERVAL_SECONDS)
        if (lag := await get_lag()) < min_lag:
            min_lag, last_decrease_time = lag, loop.time()
