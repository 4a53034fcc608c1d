"""Publishes a partition's results, and writes the checkpoints that record the progress.

Invariants:

- A writer's first record is a checkpoint. So only the last checkpoint's writer has an output tail.
- A result is sent only after Kafka has acknowledged every earlier result.
- The shard is at most one result ahead of the acknowledged output, and that result is kept until
  all of it is acknowledged. So a failed write needs no replay, whatever its outcome.
- A rating change has a null `before` if that may differ from the player's last published `after`.
"""

import asyncio
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stream_rater.engine.apply_result import ApplyResult
from stream_rater.kafka.topics import MetadataByTopic
from stream_rater.ledger.checkpoint import (
    MIXED_VERSIONS_DIGEST,
    Checkpoint,
    LedgerPosition,
    OutputOffsets,
    PartialPublish,
    Recalculation,
    SnapshotLocation,
)
from stream_rater.ledger.interfaces import OutputWriter
from stream_rater.ledger.records import LedgerRecord
from stream_rater.worker.partition.output_splitter import split_into_writes
from stream_rater.worker.stats import WorkerStats

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 1
"""The minimum time between periodic checkpoints. It bounds the output that a recovery reads."""
IDLE_CHECKPOINT_INTERVAL_SECONDS = 30
"""The maximum time between checkpoints. Only a write shows an idle processor that it is fenced."""


class _StagedResult(NamedTuple):
    result: ApplyResult
    final_checkpoint: Checkpoint
    """The checkpoint once all of `result` is published."""
    progress: PartialPublish
    """The part of `result` that was published before the current writer was opened."""
    records: Sequence[LedgerRecord] = ()
    """Empty for a recalculation, and for a result that a recovery replayed."""


class OutputPublisher:
    """Stages one result at a time, and sends each output partition the records that it lacks."""

    def __init__(
        self,
        partition: int,
        checkpoint: Checkpoint,
        snapshot: SnapshotLocation | None,
        topics: MetadataByTopic,
        stats: WorkerStats,
    ) -> None:
        self.partition = partition
        self.checkpoint = checkpoint
        """Describes the acknowledged output. The stored checkpoint may be older."""
        self.latest_snapshot = snapshot
        """The latest snapshot that is known to be complete."""
        self._topics, self._stats = topics, stats
        self._clock = asyncio.get_running_loop().time
        self._written_checkpoint, self._last_write_time = checkpoint, self._clock()
        self._own_producers: set[tuple[int, int]] = set()
        """The producer id and epoch of each own writer that the stored checkpoint may name."""
        self._initial_offsets: OutputOffsets
        """The offsets when the current writer was opened. They give the partition counts."""
        self._staged: _StagedResult | None = None
        self._has_logged_callback_error = False

    @property
    def oldest_unpublished_timestamp(self) -> float | None:
        staged = self._staged
        return staged.records[0].timestamp_seconds if staged and staged.records else None

    def can_resume_from(self, checkpoint: Checkpoint) -> bool:
        """Return whether no other processor has published since this publisher was created.

        Another processor's writer may have had a higher epoch, and so have continued to publish.
        """
        return checkpoint == self.checkpoint or bool(
            checkpoint.output and checkpoint.output.producer in self._own_producers
        )

    def stage_records(
        self, result: ApplyResult, position: LedgerPosition, records: Sequence[LedgerRecord]
    ) -> None:
        """Stage the `result` of applying `records`, which brought the shard to `position`."""
        checkpoint = replace(self.checkpoint, position=position)
        self._staged = _StagedResult(result, checkpoint, PartialPublish(records[0].offset), records)

    def stage_recalculation(
        self, result: ApplyResult, position: LedgerPosition, recalculation: Recalculation
    ) -> None:
        """Stage the `result` of `recalculation`, which brought the shard to `position`."""
        recalculations = (*self.checkpoint.recalculations, recalculation)
        checkpoint = replace(self.checkpoint, position=position, recalculations=recalculations)
        self._staged = _StagedResult(result, checkpoint, PartialPublish(recalculation.offset))

    def stage_partial_publish(self, result: ApplyResult, replayed_position: LedgerPosition) -> None:
        """Stage the rest of a replayed `result` if the checkpoint has a `partial_publish`.

        A player's changes must have consecutive `version` numbers, so the rest is published even if
        the algorithm has changed and `replayed_position` differs from the checkpoint's position.
        """
        if not (partial_publish := self.checkpoint.partial_publish):
            return
        position = self.checkpoint.position
        if position != replayed_position:
            # No replay has this digest, so the processor then publishes a recalculation.
            position = replace(position, ratings_digest=MIXED_VERSIONS_DIGEST)
            for changes in result.change_batches:
                # NaN is published as null.
                changes.rows["before"] = math.nan
        checkpoint = replace(self.checkpoint, position=position, partial_publish=None)
        self._staged = _StagedResult(result, checkpoint, partial_publish)

    def update_progress(self, published: Checkpoint) -> None:
        """Record how much of the staged result Kafka has, according to a recovery's `published`."""
        staged = self._staged
        if not staged or staged.final_checkpoint.position.sort_key != published.position.sort_key:
            return
        if published.partial_publish:
            self._staged = staged._replace(progress=published.partial_publish)
        else:
            self._complete_staged_result(staged)

    async def start_publishing(self, writer: OutputWriter) -> None:
        """Write a checkpoint that records `writer` and any staged result, then publish that.

        Call this before any other write of `writer`, and to publish a recalculation, which a
        recovery can detect only from a checkpoint.
        """
        self._initial_offsets = offsets = writer.offsets
        checkpoint = self.checkpoint
        if staged := self._staged:
            progress = staged.progress.resize_sent_counts(offsets)
            checkpoint = replace(staged.final_checkpoint, partial_publish=progress)
        self._own_producers.add(offsets.producer)
        await self._write_checkpoint(writer, checkpoint)
        self._own_producers = {offsets.producer}
        await self.publish_staged_result(writer)

    async def publish_staged_result(self, writer: OutputWriter) -> None:
        """Send the unpublished part of any staged result. After an error it stays staged."""
        if not (staged := self._staged):
            return
        progress = staged.progress.resize_sent_counts(self._initial_offsets)
        position = staged.final_checkpoint.position
        for output in split_into_writes(staged.result, position, progress, self._topics):
            await writer.write_output(output)
        self._complete_staged_result(staged)

    async def write_checkpoint_if_due(self, writer: OutputWriter) -> None:
        elapsed_seconds = self._clock() - self._last_write_time
        if elapsed_seconds > IDLE_CHECKPOINT_INTERVAL_SECONDS:
            await self._write_checkpoint(writer, self.checkpoint)
        elif elapsed_seconds > CHECKPOINT_INTERVAL_SECONDS:
            await self.write_checkpoint_if_changed(writer)

    async def write_checkpoint_if_changed(self, writer: OutputWriter) -> None:
        if self.checkpoint is not self._written_checkpoint:
            await self._write_checkpoint(writer, self.checkpoint)

    async def commit_snapshot(self, writer: OutputWriter, snapshot: SnapshotLocation) -> None:
        """Write a checkpoint that lists `snapshot`, and the previous snapshot as a fallback."""
        snapshots = (snapshot, self.latest_snapshot) if self.latest_snapshot else (snapshot,)
        checkpoint = replace(self.checkpoint, snapshots=snapshots)
        await self._write_checkpoint(writer, checkpoint)
        self.checkpoint, self.latest_snapshot = checkpoint, snapshot

    def _complete_staged_result(self, staged: _StagedResult) -> None:
        """Advance the checkpoint, and call the publish callbacks unless the result was replayed."""
        self.checkpoint, self._staged = staged.final_checkpoint, None
        if staged.records:
            for callback in self._stats.publish_callbacks:
                try:
                    callback(self.partition, staged.result, staged.records)
                except Exception:  # Callbacks only report output that is already published.
                    self._report_callback_error()

    def _report_callback_error(self) -> None:
        """Count the current exception, and log it if it is this publisher's first."""
        self._stats.processor_error_count += 1
        if not self._has_logged_callback_error:
            self._has_logged_callback_error = True
            logger.exception(
                "partition %d: updating the metrics or the rejection log failed; rating continues",
                self.partition,
            )

    async def _write_checkpoint(self, writer: OutputWriter, checkpoint: Checkpoint) -> None:
        await writer.write_checkpoint(checkpoint)
        self._written_checkpoint, self._last_write_time = checkpoint, self._clock()
