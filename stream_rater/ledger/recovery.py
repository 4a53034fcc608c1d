"""Recovery of a shard: load the newest readable snapshot, then replay up to the checkpoint.

Recovery publishes nothing.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import replace

from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.shard import Shard
from stream_rater.engine.snapshot import UnreadableSnapshotError
from stream_rater.errors import TransientError
from stream_rater.events.topics import Topic
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.checkpoint import Checkpoint, LedgerPosition, SnapshotLocation
from stream_rater.ledger.interfaces import LedgerReader
from stream_rater.ledger.output_tail import advance_checkpoint
from stream_rater.ledger.records import (
    ChecksumMismatchError,
    LedgerError,
    LedgerTruncatedError,
    MissingCheckpointError,
    PartitionCountMismatchError,
)
from stream_rater.ledger.replay import read_records, replay_to_checkpoint
from stream_rater.ledger.snapshot_io import load_snapshot

logger = logging.getLogger(__name__)


class CheckpointMovedError(TransientError):
    """Another worker wrote a checkpoint while the ledger was being validated."""


class RecoveryResult(NamedTuple):
    applier: LedgerApplier
    pending_result: ApplyResult
    """The result whose output is only partly published, if the checkpoint has `partial_publish`."""
    snapshot: SnapshotLocation | None
    """The snapshot from which the replay started."""


async def read_validated_checkpoint(reader: LedgerReader, partition_count: int) -> Checkpoint:
    """Return the checkpoint, advanced past its output tail, after validating the ledger against it.

    Returns a checkpoint at offset 0 for a new ledger.
    Raises `LedgerError`, or `CheckpointMovedError` if a concurrent write may explain the mismatch.
    """
    checkpoint = stored_checkpoint = await reader.read_checkpoint()
    try:
        # Validate first, so that a rejected partition does not read a growing tail at each retry.
        await validate_ledger(reader, checkpoint, partition_count)
        if checkpoint and checkpoint.output:
            tail = await reader.read_output_tail(checkpoint.output)
            checkpoint = advance_checkpoint(checkpoint, tail)
            if checkpoint.position.recalculation_count > len(checkpoint.recalculations):
                raise CheckpointMovedError("another worker has started a recalculation")
            if tail:
                await validate_ledger(reader, checkpoint, partition_count)
    except LedgerError:
        if await reader.read_checkpoint() != stored_checkpoint:
            raise CheckpointMovedError(
                "another worker wrote a checkpoint while the ledger was being validated"
            ) from None
        raise
    return checkpoint or Checkpoint(partition_count=partition_count)


async def validate_ledger(
    reader: LedgerReader, checkpoint: Checkpoint | None, partition_count: int
) -> None:
    """Raise a `LedgerError` unless this is the ledger for which `checkpoint` was written."""
    start_offset, end_offset = await reader.get_ledger_offsets()
    if checkpoint is None:
        # Nothing is appended to the ledger before the first checkpoint is written.
        if end_offset or (await reader.get_snapshot_offsets()).end:
            raise MissingCheckpointError(
                f"no checkpoint found in {Topic.CHECKPOINTS}, but the ledger or snapshot partition "
                f"is not empty (ledger end_offset={end_offset})"
            )
    elif checkpoint.partition_count != partition_count:
        raise PartitionCountMismatchError(
            f"the checkpoint was written for {checkpoint.partition_count} partitions, "
            f"but the ledger has {partition_count}"
        )
    elif (offset := checkpoint.position.offset) > end_offset:
        raise LedgerTruncatedError(
            f"the ledger ends at offset {end_offset}, but was published up to offset {offset}"
        )
    elif offset < start_offset:
        raise LedgerTruncatedError(
            f"the ledger was trimmed to offset {start_offset}, "
            f"but was published only up to offset {offset}"
        )
    elif offset > start_offset:
        records = await read_records(reader, offset - 1, offset)
        expected_checksum = checkpoint.position.last_checksum
        actual_checksum = records[0].checksum if records else None
        if actual_checksum != expected_checksum:
            raise ChecksumMismatchError(
                f"checksum mismatch at ledger offset {offset - 1}: "
                f"checkpoint has {expected_checksum}, record has {actual_checksum}"
            )


async def is_position_in_ledger(
    reader: LedgerReader, checkpoint: Checkpoint, position: LedgerPosition
) -> bool:
    """Return whether the ledger, which is valid for `checkpoint`, also contains `position`.

    A shard in memory can be ahead of the checkpoint, and a restore can have deleted its records.
    """
    if position.offset == checkpoint.position.offset:
        return position.ledger_digest == checkpoint.position.ledger_digest
    try:
        await validate_ledger(
            reader, replace(checkpoint, position=position), checkpoint.partition_count
        )
    except LedgerError as error:
        logger.warning("discarding a shard that does not match the ledger: %s", error)
        return False
    return True


async def recover_shard(
    reader: LedgerReader,
    checkpoint: Checkpoint,
    on_result: Callable[[ApplyResult, Shard], Awaitable[None]] | None = None,
) -> RecoveryResult:
    """Restore the shard to its state at `checkpoint`.

    Awaits `on_result` with each result, and the shard in its state after that result.
    Raises a `LedgerError` if the ledger lacks records, or differs from what was published.
    """
    applier, snapshot = await _load_newest_snapshot(reader, checkpoint)
    pending_result = await replay_to_checkpoint(
        reader,
        applier,
        checkpoint,
        (lambda result: on_result(result, applier.shard)) if on_result else None,
    )
    expected, actual = checkpoint.position, applier.position
    if (actual.cursor, actual.ledger_digest) != (expected.cursor, expected.ledger_digest):
        raise ChecksumMismatchError(
            f"ledger digest mismatch: checkpoint has {expected.ledger_digest} at offset "
            f"{expected.offset}, replay has {actual.ledger_digest} at offset {actual.offset}"
        )
    return RecoveryResult(applier, pending_result, snapshot)


async def _load_newest_snapshot(
    reader: LedgerReader, checkpoint: Checkpoint
) -> tuple[LedgerApplier, SnapshotLocation | None]:
    """Return an applier at the newest usable snapshot, or at offset 0 if there is none."""
    start_offset = (await reader.get_ledger_offsets()).start
    for snapshot in checkpoint.snapshots:
        if snapshot.position.offset < start_offset:
            continue
        try:
            shard = await load_snapshot(reader, snapshot)
        except UnreadableSnapshotError as error:
            logger.warning("skipping unreadable snapshot %s: %s", snapshot.id, error)
        else:
            return LedgerApplier(checkpoint.partition_count, shard, snapshot.position), snapshot
    if start_offset:
        raise LedgerTruncatedError(
            f"the ledger was trimmed to offset {start_offset}, "
            "and no readable snapshot covers the deleted records"
        )
    return LedgerApplier(checkpoint.partition_count), None
