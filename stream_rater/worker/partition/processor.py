"""The partition processor applies one ledger partition, and publishes each result exactly once.

Invariants:

- It fences earlier producers before it reads the checkpoint, so none of them can write afterwards.
- It fences and writes only while its assignment is confirmed, so a former owner and the current
  owner do not keep fencing each other.
- After any error it recovers the partition again, from the checkpoint and the output in Kafka.
- It discards a shard whose update raised or was cancelled. A partially updated shard would drop the
  same games as duplicates when they are applied again.
- It records a halt or its resumption in the checkpoint, and then recovers again. So all output of
  one writer follows the halts of that writer's first checkpoint.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import msgspec

from stream_rater.engine.entries import CommandEntry
from stream_rater.engine.shard import Shard
from stream_rater.errors import RESOURCE_ERRORS, TransientError
from stream_rater.events.commands import ResumePool
from stream_rater.events.topics import Topic
from stream_rater.kafka.config import Timeouts
from stream_rater.kafka.errors import KAFKA_ERRORS, format_error
from stream_rater.kafka.retry import Backoff
from stream_rater.kafka.topics import COPY_LEDGER_HINT, MetadataByTopic
from stream_rater.ledger.applier import EntryFailedError, LedgerApplier
from stream_rater.ledger.checkpoint import Checkpoint, Halt, LedgerCursor, Recalculation
from stream_rater.ledger.interfaces import (
    LedgerBuffer,
    LedgerReader,
    OutputWriter,
    PartitionStorage,
)
from stream_rater.ledger.records import (
    LedgerError,
    LedgerRecord,
    MissingRecordError,
    UnresolvedTransactionError,
    decode_entry,
)
from stream_rater.ledger.recovery import (
    is_position_in_ledger,
    read_validated_checkpoint,
    recover_shard,
)
from stream_rater.ledger.replay import iterate_in_apply_order
from stream_rater.worker.partition.failure_locator import locate_failure
from stream_rater.worker.partition.output_publisher import OutputPublisher
from stream_rater.worker.partition.output_splitter import OutputEncodingError, validate_output
from stream_rater.worker.partition.snapshot_scheduler import SnapshotScheduler
from stream_rater.worker.partition.tick_scheduler import TickScheduler
from stream_rater.worker.stats import WorkerStats

logger = logging.getLogger(__name__)

IDLE_POLL_SECONDS = 0.5
"""The poll timeout, after which an idle processor checks for periodic work."""
MAX_HALT_LOG_BYTES = 400_000
"""The size limit of a checkpoint's halts, which keeps it below Kafka's message size limit."""

# The ingest offsets must be restored too, so that games newer than the backup are read again.
_REPAIR_HINT = (
    f"restore the topics and the ingest consumer's offsets from a backup, or {COPY_LEDGER_HINT}"
)


class PartitionState(StrEnum):
    """The state of a processor. `REJECTED` means that its ledger partition failed validation.

    The values, "refused" included, are public as the `state` label of a metric.
    """

    RECOVERING = "recovering"
    RATING = "rating"
    REJECTED = "refused"


class _Failure(NamedTuple):
    """A micro-batch that failed at `cursor`, and that the next recovery must examine."""

    cursor: LedgerCursor
    records: Sequence[LedgerRecord]
    groups_games_by_pool: bool = False
    """The argument for `locate_failure`. True once applying single games has raised nothing."""


class PartitionProcessor:
    """Recovers and processes one ledger partition while it is assigned to this worker."""

    def __init__(
        self,
        partition: int,
        storage: PartitionStorage,
        ledger_buffer: LedgerBuffer,
        topics: MetadataByTopic,
        timeouts: Timeouts,
        stats: WorkerStats,
    ) -> None:
        self.partition, self.ledger_buffer = partition, ledger_buffer
        self.state = PartitionState.RECOVERING
        self._recovery_start_timestamp = time.time()
        self._storage, self._topics, self._timeouts, self._stats = storage, topics, timeouts, stats
        self._partition_count = topics[Topic.LEDGER].partition_count
        self._last_known_checkpoint = Checkpoint(partition_count=self._partition_count)
        """The value of `checkpoint` while there is no publisher."""
        self._applier: LedgerApplier | None = None
        self._publisher: OutputPublisher | None = None
        self._failure: _Failure | None = None
        self._validation_end: LedgerCursor | None = None
        """The end of a micro-batch that failed to encode. Up to it, output is validated first."""
        self._backoff = Backoff.from_timeouts(timeouts)
        self._is_stopping = False

    @property
    def checkpoint(self) -> Checkpoint:
        """Describes the output that is known to be published."""
        return self._publisher.checkpoint if self._publisher else self._last_known_checkpoint

    @property
    def readable_shard(self) -> Shard | None:
        """The shard, or None if it may be stale or a thread is updating it."""
        is_readable = (
            self.state is PartitionState.RATING
            and self.ledger_buffer.is_assignment_confirmed
            and not self.is_busy
        )
        return self._applier.shard if self._applier and is_readable else None

    @property
    def is_busy(self) -> bool:
        """Whether a thread is updating the shard."""
        return bool(self._applier and self._applier.is_busy)

    @property
    def recovering_since(self) -> float | None:
        """The timestamp of the assignment or of the last exit from `RATING`. None in `RATING`."""
        return None if self.state is PartitionState.RATING else self._recovery_start_timestamp

    @property
    def oldest_unpublished_timestamp(self) -> float | None:
        """The timestamp of the oldest ledger record that is applied but not yet published."""
        return self._publisher.oldest_unpublished_timestamp if self._publisher else None

    def stop(self) -> None:
        """Make `run` finish the current micro-batch, call `save_final_snapshot` and return."""
        self._is_stopping = True

    async def run(self) -> None:
        """Process the partition until `stop` is called, and recover it after each error.

        An exception propagates unless it comes from the shard or from encoding its output, or is a
        ledger, Kafka or resource error.
        """
        while not self._is_stopping:
            if not self.ledger_buffer.is_assignment_confirmed:
                await asyncio.sleep(self._timeouts.initial_backoff_seconds)
                continue
            try:
                await self._recover_and_process()
            except (EntryFailedError, OutputEncodingError) as error:
                await self._handle_entry_failure(error)
            except UnresolvedTransactionError as error:
                await self._reject_partition(str(error))
            except LedgerError as error:
                await self._reject_partition(f"{error}; {_REPAIR_HINT}")
            except (*KAFKA_ERRORS, *RESOURCE_ERRORS) as error:
                await self._handle_transient_error(error)

    async def _recover_and_process(self) -> None:
        """Recover the partition, then process it until `stop` is called or the halts change."""
        failure, self._failure = self._failure, None
        # 1. Fence the previous owner, so that the checkpoint and the output cannot change.
        async with self._storage.fence_and_open_writer() as writer:
            start_time = time.monotonic()
            async with self._storage.open_reader() as reader:
                # 2. Read the checkpoint and the output after it, and validate the ledger.
                checkpoint = await self._read_final_checkpoint(reader, writer)
                self._last_known_checkpoint = checkpoint
                # 3. Reuse the shard in memory, or load a snapshot and replay to the checkpoint.
                applier, publisher = await self._restore_shard(reader, checkpoint)
            # 4. Write a checkpoint, and finish the result that an error or a crash interrupted.
            await publisher.start_publishing(writer)
            # 5. Make the output match the shard. A position includes the ratings digest, which
            # differs after an algorithm change.
            if publisher.checkpoint.position != applier.position:
                await self._recalculate_ratings(writer, applier, publisher)
            self._record_recovery(checkpoint.position.offset, time.monotonic() - start_time)
            # 6. Halt the pool in which the next micro-batch has failed, or process new records.
            if failure and failure.cursor == applier.position.cursor:
                await self._halt_failing_pool(writer, applier, failure)
            else:
                await self._process_records(writer, applier, publisher)

    async def _read_final_checkpoint(
        self, reader: LedgerReader, writer: OutputWriter
    ) -> Checkpoint:
        """Return the checkpoint that covers everything that earlier owners have published."""
        checkpoint = await read_validated_checkpoint(reader, self._partition_count)
        if checkpoint.output and checkpoint.output.producer_id != writer.offsets.producer_id:
            # A higher epoch fences only the same producer id. The previous owner's lease has
            # expired, so it sends nothing more, but a request may still be in flight.
            logger.info("partition %d has a new producer id; waiting for writes", self.partition)
            await asyncio.sleep(self._timeouts.request_seconds)
            checkpoint = await read_validated_checkpoint(reader, self._partition_count)
        return checkpoint

    async def _restore_shard(
        self, reader: LedgerReader, checkpoint: Checkpoint
    ) -> tuple[LedgerApplier, OutputPublisher]:
        """Return the applier and the output publisher that continue from `checkpoint`."""
        if (
            self._applier
            and self._publisher
            and self._publisher.can_resume_from(checkpoint)
            and await is_position_in_ledger(reader, checkpoint, self._applier.position)
        ):
            self._publisher.update_progress(checkpoint)
        else:
            self._applier = self._publisher = None  # Free the old shard before loading another.
            applier, result, snapshot = await recover_shard(reader, checkpoint)
            publisher = OutputPublisher(
                self.partition, checkpoint, snapshot, self._topics, self._stats
            )
            publisher.stage_partial_publish(result, applier.position)
            self._applier, self._publisher = applier, publisher
        return self._applier, self._publisher

    async def _recalculate_ratings(
        self, writer: OutputWriter, applier: LedgerApplier, publisher: OutputPublisher
    ) -> None:
        """Republish the replayed ratings, whose digest differs from that of the checkpoint."""
        logger.warning(
            "partition %d was published by another algorithm version; "
            "publishing the ratings that changed since the last snapshot as recalculated",
            self.partition,
        )
        timestamp_microseconds = time.time_ns() // 1000
        recalculation = Recalculation(
            applier.position.offset,
            applier.base_sequence_number,
            timestamp_microseconds,
            applier.position.deferred_offset,
        )
        with self._discard_shard_on_error():
            result = await applier.recalculate_ratings_async(recalculation)
            publisher.stage_recalculation(result, applier.position, recalculation)
        await publisher.start_publishing(writer)

    def _record_recovery(self, offset: int, duration_seconds: float) -> None:
        self._stats.recovery_count += 1
        self._stats.recovery_seconds += duration_seconds
        logger.info(
            "partition %d recovered at offset %d (%.1f s)", self.partition, offset, duration_seconds
        )

    async def _process_records(
        self, writer: OutputWriter, applier: LedgerApplier, publisher: OutputPublisher
    ) -> None:
        """Publish micro-batches, with ticks, snapshots and checkpoints, until `stop` is called.

        Returns early after it has recorded a `resume` command, which requires a recovery.
        """
        tick_scheduler = TickScheduler(self._storage, self._timeouts, applier)
        snapshot_scheduler = SnapshotScheduler(
            applier, publisher, writer, self._storage, self._topics, self._stats
        )
        self.state = PartitionState.RATING
        self.ledger_buffer.seek(applier.position.offset)
        try:
            while not self._is_stopping:
                if applier.halt_log.halts and await self._publish_deferred_records(
                    writer, applier, publisher, tick_scheduler
                ):
                    continue
                tick_scheduler.run_if_due()
                await snapshot_scheduler.run_if_due()
                if records := await self.ledger_buffer.poll_records(
                    IDLE_POLL_SECONDS, applier.micro_batch_bytes
                ):
                    if halts := self._accept_resume_command(applier, records):
                        await self._write_halts(writer, halts)
                        return
                    await self._publish_records(writer, applier, publisher, records)
                    tick_scheduler.schedule_tick(records)
                await publisher.write_checkpoint_if_due(writer)
                self._backoff.reset()
            await publisher.write_checkpoint_if_changed(writer)
            await snapshot_scheduler.save_final_snapshot()
        finally:
            self.state, self._recovery_start_timestamp = PartitionState.RECOVERING, time.time()
            tick_scheduler.cancel()
            snapshot_scheduler.cancel()
            self.ledger_buffer.seek(None)

    async def _publish_deferred_records(
        self,
        writer: OutputWriter,
        applier: LedgerApplier,
        publisher: OutputPublisher,
        tick_scheduler: TickScheduler,
    ) -> bool:
        """Publish the entries that the last record has resumed. Return whether there were any."""
        start = applier.position.cursor
        if not (pending := applier.halt_log.get_pending_range(start)):
            return False
        end = LedgerCursor(start.offset, pending[1].stop)
        async with self._storage.open_reader() as reader:
            micro_batches = iterate_in_apply_order(
                reader, start, end, applier.halt_log, lambda: applier.micro_batch_bytes
            )
            async with contextlib.aclosing(micro_batches):
                async for records, _ in micro_batches:
                    await self._publish_records(writer, applier, publisher, records)
                    tick_scheduler.schedule_tick(records)
                    await publisher.write_checkpoint_if_due(writer)
                    await asyncio.sleep(0)  # A micro-batch without output awaits nothing.
                    if self._is_stopping:
                        return True
        if applier.position.cursor != end:
            raise MissingRecordError(f"the record at offset {end.deferred_offset - 1} is missing")
        return True

    def _accept_resume_command(
        self, applier: LedgerApplier, records: Sequence[LedgerRecord]
    ) -> tuple[Halt, ...] | None:
        """Return the changed halts if `records` is a command that resumes an open halt."""
        if not applier.halt_log.halts or records[0].has_games:
            return None
        entry = decode_entry(records, self._partition_count)
        if not (isinstance(entry, CommandEntry) and isinstance(entry.command, ResumePool)):
            return None
        results = applier.shard.get_command_results(str(entry.command.pool))
        if results and entry.command.command_id in results:
            return None
        return applier.halt_log.accept_resume_command(entry.command, records[0].offset)

    async def _halt_failing_pool(
        self, writer: OutputWriter, applier: LedgerApplier, failure: _Failure
    ) -> None:
        """Find the entry that caused `failure`, and record a halt. Discards the shard."""
        self._discard_shard()
        halt = await asyncio.to_thread(
            locate_failure,
            applier.shard,
            applier.halt_log,
            applier.create_micro_batch(failure.records),
            failure.groups_games_by_pool,
            self._topics,
        )
        if not halt:
            if failure.groups_games_by_pool:
                raise TransientError("no single pool reproduces the failure of the micro-batch")
            self._failure = failure._replace(groups_games_by_pool=True)
            return
        halts = (*self.checkpoint.halts, halt)
        if len(msgspec.json.encode(halts)) > MAX_HALT_LOG_BYTES:
            self._failure = failure
            await self._reject_partition(
                f"{halt.entry} of pool {halt.pool!r} raised {halt.error}, and the partition's "
                f"halts would exceed {MAX_HALT_LOG_BYTES} bytes; deploy a fix, or run `copy-ledger`"
            )
            return
        await self._write_halts(writer, halts)
        logger.error("partition %d: %s", self.partition, halt.describe_failure())

    async def _write_halts(self, writer: OutputWriter, halts: tuple[Halt, ...]) -> None:
        """Write a checkpoint with `halts`. Discards the shard, which has the earlier halts."""
        self._discard_shard()
        checkpoint = msgspec.structs.replace(self.checkpoint, halts=halts)
        await writer.write_checkpoint(checkpoint)
        self._last_known_checkpoint = checkpoint

    async def _publish_records(
        self,
        writer: OutputWriter,
        applier: LedgerApplier,
        publisher: OutputPublisher,
        records: Sequence[LedgerRecord],
    ) -> None:
        """Apply the micro-batch `records`, and publish its result."""
        start_position = applier.position
        try:
            with self._discard_shard_on_error():
                # 1. Apply the records to the shard.
                result = await applier.apply_records_async(records)
                if self._validation_end:
                    validate_output(result, self._topics)
                    if applier.position.cursor >= self._validation_end:
                        self._validation_end = None
                # 2. Stage the result, so that a failed write can be retried without a replay.
                publisher.stage_records(result, applier.position, records)
        except EntryFailedError, OutputEncodingError:
            # The next recovery must stop before `records`, even if earlier ones had no output.
            await publisher.write_checkpoint_if_changed(writer)
            self._failure = _Failure(start_position.cursor, records)
            raise
        # 3. Write the output records, and wait for the acknowledgements.
        try:
            await publisher.publish_staged_result(writer)
        except OutputEncodingError as error:
            # A checkpoint would flush the records that `writer` has queued. So recover with another
            # writer, and repeat the failure in step 1, where nothing is queued.
            self._discard_shard()
            self._validation_end = applier.position.cursor
            raise TransientError(str(error)) from error

    @contextlib.contextmanager
    def _discard_shard_on_error(self) -> Iterator[None]:
        """Discard the shard if the block raises any exception, cancellation included."""
        try:
            yield
        except BaseException:
            self._discard_shard()
            raise

    def _discard_shard(self) -> None:
        """Drop the state in memory, so that the next recovery replays the ledger."""
        self._last_known_checkpoint = self.checkpoint
        self._applier = self._publisher = None

    async def _handle_entry_failure(self, error: EntryFailedError | OutputEncodingError) -> None:
        self._stats.processor_error_count += 1
        logger.error("partition %d: %s", self.partition, error, exc_info=error.__cause__)
        if self._failure:
            return
        # A halt cannot defer a recalculation, or an entry whose output is published.
        if isinstance(error, OutputEncodingError):
            await self._reject_partition(f"{error} after publishing had started; deploy a fix")
        else:
            await self._reject_partition(
                f"{error} in a replay; run the release that published them"
            )

    async def _reject_partition(self, cause: str) -> None:
        """Report a ledger that failed validation, and wait before validating it again."""
        self.state = PartitionState.REJECTED
        self._discard_shard()
        logger.error("ledger partition %d is rejected: %s", self.partition, cause)
        await self._wait_before_retry(self._timeouts.rejected_backoff_seconds)

    async def _handle_transient_error(self, error: Exception) -> None:
        self._stats.processor_error_count += 1
        delay_seconds = self._backoff.get_next_delay_seconds()
        logger.warning(
            "processing of ledger partition %d failed; retrying in %.1f s: %s",
            self.partition,
            delay_seconds,
            format_error(error),
        )
        await self._wait_before_retry(delay_seconds)

    async def _wait_before_retry(self, delay_seconds: float) -> None:
        if not self._is_stopping:  # A sleep would delay the worker's shutdown.
            await asyncio.sleep(delay_seconds)
