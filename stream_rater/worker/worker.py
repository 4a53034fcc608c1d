"""A worker: one ingest consumer, and a processor for each assigned ledger partition.

"The group" is the consumer group that assigns ledger partitions. The ingest consumer has its own.
"""

import asyncio
import contextlib
import gc
import logging
import sys
import time
from collections.abc import Container

from stream_rater.engine.config.settings import Configuration
from stream_rater.engine.shard import Shard
from stream_rater.errors import RESOURCE_ERRORS, UserError
from stream_rater.events.topics import Topic
from stream_rater.kafka.acls import require_group_acls
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.errors import KAFKA_ERRORS, format_error, is_authorization_error
from stream_rater.kafka.producer.partitioner import compute_partition
from stream_rater.kafka.retry import Backoff
from stream_rater.kafka.topics import COPY_LEDGER_HINT, MetadataByTopic, ensure_topics
from stream_rater.ledger.kafka_storage import KafkaPartitionStorage
from stream_rater.ledger.records import LedgerError
from stream_rater.worker.group.membership import GroupMembership
from stream_rater.worker.ingest.assignor import InputAssignor
from stream_rater.worker.ingest.consumer import IngestConsumer
from stream_rater.worker.partition.processor import PartitionProcessor, PartitionState
from stream_rater.worker.rejections.cache import RejectionCache
from stream_rater.worker.rejections.follower import DeadLetterFollower
from stream_rater.worker.rejections.log import RejectionLog
from stream_rater.worker.stats import WorkerStats
from stream_rater.worker.warm_up import warm_up_kernels

logger = logging.getLogger(__name__)

INGEST_STOP_TIMEOUT_SECONDS = 2
"""How long a shutdown waits for the ingest consumer. Cancelling it only causes duplicate games in
the ledger, which pools drop."""
BUSY_SHARD_TIMEOUT_SECONDS = 2
"""How long a query waits for a thread to finish updating a shard."""
CLEANUP_SECONDS = 4
"""The part of the shutdown timeout that is reserved for leaving the group and exiting."""

type _Component = PartitionProcessor | IngestConsumer | DeadLetterFollower


class Worker:
    """Starts, supervises and stops the components of one `stream-rater run` process."""

    def __init__(
        self, cluster: ClusterConfig, pool_configuration: Configuration, advertised_address: str
    ) -> None:
        self.cluster = cluster
        self.pool_configuration = pool_configuration
        self.advertised_address = advertised_address
        self.stats = WorkerStats()
        self.topics: MetadataByTopic = {}
        """Empty until the first successful connection to the cluster."""
        self.ingest_consumer: IngestConsumer | None = None
        self.membership: GroupMembership | None = None
        self.processors: dict[int, PartitionProcessor] = {}
        self.is_configuration_ignored = False
        """Set once a shard has different pool settings with an equal or higher revision."""
        self.rejection_cache = RejectionCache()
        self._dead_letter_follower = DeadLetterFollower(cluster, self.rejection_cache)
        self._rejection_log = RejectionLog(cluster)
        self.stats.publish_callbacks.append(self._rejection_log.log_result)
        self._tasks: dict[_Component, asyncio.Task[None]] = {}
        self._stop_requested = asyncio.Event()

    @property
    def partition_count(self) -> int:
        return self.topics[Topic.LEDGER].partition_count if self.topics else 0

    @property
    def is_ready(self) -> bool:
        """Whether the worker is a group member, ingests input, and has recovered its partitions."""
        has_joined = (
            self.membership
            and self.membership.is_assignment_confirmed
            and self.ingest_consumer
            and self.ingest_consumer.is_running
        )
        has_recovered = all(
            processor.state is PartitionState.RATING for processor in self.processors.values()
        )
        return bool(has_joined) and has_recovered and not self._stop_requested.is_set()

    def get_pool_partition(self, pool_name: str) -> int:
        return compute_partition(pool_name, self.partition_count)

    def get_shard(self, partition: int) -> Shard | None:
        """Return the shard of `partition`, or None if it is unassigned or not readable."""
        return self.processors[partition].readable_shard if partition in self.processors else None

    async def wait_for_busy_shards(self, partitions: Container[int]) -> None:
        """Wait until no thread is updating a shard of `partitions`.

        Returns after `BUSY_SHARD_TIMEOUT_SECONDS` even if one is still busy.
        """
        deadline = time.monotonic() + BUSY_SHARD_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if not any(
                processor.is_busy
                for partition, processor in self.processors.items()
                if partition in partitions
            ):
                return
            await asyncio.sleep(0.005)

    def stop(self) -> None:
        self._stop_requested.set()

    async def run(self) -> None:
        """Run until `stop` is called, and then shut down within the shutdown timeout."""
        main_task = asyncio.create_task(self._connect_and_run())
        stop_task = asyncio.create_task(self._stop_requested.wait())
        await asyncio.wait([main_task, stop_task], return_when=asyncio.FIRST_COMPLETED)
        stop_task.cancel()
        if self.processors:
            timeout_seconds = self.cluster.timeouts.shutdown_seconds - CLEANUP_SECONDS
            await asyncio.wait([main_task], timeout=timeout_seconds)
        main_task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await main_task
        self._rejection_log.close_window()

    async def _connect_and_run(self) -> None:
        """Check the cluster and run as a group member, retrying after transient errors.

        Raises `UserError` on an authorization error, which a retry cannot fix.
        """
        load_task = asyncio.create_task(_load_kernels())
        backoff = Backoff.from_timeouts(self.cluster.timeouts)
        while not self._stop_requested.is_set():
            try:
                self.topics = await ensure_topics(self.cluster)
                await self._validate_partition_count()
                await require_group_acls(self.cluster)
                await load_task
                await self._run_group_member()
            except (*KAFKA_ERRORS, *RESOURCE_ERRORS) as error:
                if load_task.done():
                    load_task.result()  # A failed load is not retried, so it ends the worker.
                if is_authorization_error(error):
                    raise UserError(format_error(error)) from error
                logger.warning("waiting for Kafka: %s", format_error(error))
                await backoff.wait()

    async def _validate_partition_count(self) -> None:
        """Raise `UserError` if the ledger's partition count differs from the checkpoint's.

        A different count would route pools to partitions that do not have their state.
        """
        checkpoint = None
        async with KafkaPartitionStorage(self.cluster, self.topics, 0).open_reader() as reader:
            with contextlib.suppress(LedgerError):  # The partition processor reports it.
                checkpoint = await reader.read_checkpoint(wait_for_transactions=False)
        if checkpoint and checkpoint.partition_count != self.partition_count:
            raise UserError(
                f"the ledger was created with {checkpoint.partition_count} partitions "
                f"but has {self.partition_count}; {COPY_LEDGER_HINT}"
            )

    async def _run_group_member(self) -> None:
        """Join the group, and run the ingest consumer and the processors until `stop` is called."""
        assignor = InputAssignor(lambda: self.processors, self.partition_count)
        self.ingest_consumer = IngestConsumer(
            self.cluster,
            self.topics,
            self.pool_configuration,
            assignor,
            self.stats,
            self._rejection_log,
        )
        self.membership = GroupMembership(
            self.cluster, self.advertised_address, self._apply_assignment
        )
        async with self.membership.join_group():
            try:
                self._start_component(self.ingest_consumer)
                self._start_component(self._dead_letter_follower)
                await self._supervise_components(self.membership)
                await self._shut_down()
            finally:
                for task in self._tasks.values():
                    task.cancel()
                self.processors, self._tasks = {}, {}

    async def _supervise_components(self, membership: GroupMembership) -> None:
        """Check the components once a second until `stop` is called.

        Re-raises any exception that ended a component's task: it is a bug, and ends the worker.
        Raises `GroupConsumerError` if the Faust app has crashed, so that the worker rejoins.
        """
        loop = asyncio.get_running_loop()
        last_confirmed_time = loop.time()
        while not self._stop_requested.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stop_requested.wait(), 1)
            membership.raise_if_crashed()
            self._rejection_log.close_window_if_due()
            for partition in self.processors:
                self._warn_if_configuration_ignored(partition)
            for task in self._tasks.values():
                if task.done():
                    task.result()
            unconfirmed_seconds = loop.time() - last_confirmed_time
            if membership.is_assignment_confirmed:
                last_confirmed_time = loop.time()
            elif unconfirmed_seconds > 2 * self.cluster.timeouts.session_seconds:
                logger.warning(
                    "waiting for Kafka: no successful group heartbeat for %.0f s",
                    unconfirmed_seconds,
                )

    async def _shut_down(self) -> None:
        """Stop the consumers, and then wait for the processors' final snapshots."""
        logger.info("shutting down")
        follower_task = self._tasks[self._dead_letter_follower]
        follower_task.cancel()
        if self.ingest_consumer and self.ingest_consumer.is_running:
            self.ingest_consumer.stop()
            await asyncio.wait(
                [self._tasks[self.ingest_consumer]], timeout=INGEST_STOP_TIMEOUT_SECONDS
            )
        active_processors = [
            processor
            for processor in self.processors.values()
            if processor.state is PartitionState.RATING
        ]
        for processor in active_processors:
            processor.stop()
        if active_processors and self.membership and self.membership.is_assignment_confirmed:
            await asyncio.wait([self._tasks[processor] for processor in active_processors])
        await asyncio.wait([follower_task])

    def _apply_assignment(self) -> None:
        """Cancel the processors of revoked partitions, and start one for each new partition."""
        assert self.membership
        membership = self.membership
        ledger_buffers = membership.ledger_buffers

        def is_lease_valid() -> bool:
            return membership.is_assignment_confirmed

        for partition in self.processors.keys() - ledger_buffers:
            logger.info("partition %d was revoked from this worker", partition)
            self._tasks.pop(self.processors.pop(partition)).cancel()
        for partition in ledger_buffers.keys() - self.processors:
            if partition >= self.partition_count:
                logger.error(
                    "partition %d was added to a ledger of %d partitions; %s",
                    partition,
                    self.partition_count,
                    COPY_LEDGER_HINT,
                )
            elif not self._stop_requested.is_set():
                logger.info("partition %d is assigned to this worker", partition)
                processor = PartitionProcessor(
                    partition,
                    KafkaPartitionStorage(self.cluster, self.topics, partition, is_lease_valid),
                    ledger_buffers[partition],
                    self.topics,
                    self.cluster.timeouts,
                    self.stats,
                )
                self.processors[partition] = processor
                self._start_component(processor)

    def _start_component(self, component: _Component) -> None:
        self._tasks[component] = asyncio.create_task(component.run())

    def _warn_if_configuration_ignored(self, partition: int) -> None:
        if self.is_configuration_ignored or not (shard := self.get_shard(partition)):
            return
        active_configuration = shard.configuration
        if (
            active_configuration != self.pool_configuration
            and active_configuration.revision >= self.pool_configuration.revision
        ):
            self.is_configuration_ignored = True
            logger.warning(
                "this worker's pool settings (revision %d) are ignored: the ledger has different "
                "settings with revision %d; to apply them, set `revision = %d` in the pools file",
                self.pool_configuration.revision,
                active_configuration.revision,
                active_configuration.revision + 1,
            )


async def _load_kernels() -> None:
    """Compile or load the kernels in a thread, and tune the interpreter for running them."""
    logger.info("loading the rating kernels; the first start compiles them")
    await asyncio.to_thread(warm_up_kernels)
    # Rating allocates many short-lived objects and no reference cycles, so collect garbage rarely.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
    # Every kernel releases the GIL. Reacquiring it from a busy thread takes 5 ms by default.
    sys.setswitchinterval(0.0005)
