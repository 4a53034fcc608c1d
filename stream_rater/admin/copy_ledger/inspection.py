"""Validates the checkpoint and the records of a source partition before it is copied."""

import contextlib
from dataclasses import dataclass, field

from msgspec.structs import replace

from stream_rater.events.raw_record import OffsetRange
from stream_rater.ledger.checkpoint import Checkpoint
from stream_rater.ledger.interfaces import LedgerReader
from stream_rater.ledger.records import IncompatibleLedgerError, LedgerError, LedgerRecord
from stream_rater.ledger.recovery import read_validated_checkpoint, recover_shard
from stream_rater.ledger.replay import iterate_entries

MAX_REPORTED_CORRUPT_RECORDS = 5


@dataclass
class InspectionResult:
    """The usable contents of one ledger partition, and the errors found in it."""

    offset_range: OffsetRange
    checkpoint: Checkpoint | None = None
    """None if validation or recovery fails, or if the output is not completely published."""
    corrupt_offsets: list[int] = field(default_factory=list)
    """The offsets of the records that cannot be decoded."""
    errors: list[str] = field(default_factory=list)
    needs_worker: bool = False
    """Whether the checkpoint is valid, and a worker would complete its output."""

    @property
    def is_missing_published_records(self) -> bool:
        """Whether a record before the checkpoint is trimmed or corrupt, and cannot be replayed."""
        published_offset = self.checkpoint.position.offset if self.checkpoint else 0
        is_trimmed = self.offset_range.start > 0
        return published_offset > 0 and (
            is_trimmed or any(offset < published_offset for offset in self.corrupt_offsets)
        )

    def add_corrupt_record(self, record: LedgerRecord, error: LedgerError) -> None:
        self.corrupt_offsets.append(record.offset)
        if len(self.corrupt_offsets) <= MAX_REPORTED_CORRUPT_RECORDS:
            self.errors.append(str(error))


async def read_original_partition_count(readers: list[LedgerReader]) -> int:
    """Return the partition count with which the ledger was created.

    It is read from a checkpoint or from a partition's first record, and is `len(readers)` if there
    is neither. Any further partitions were added to the topic later, and are empty.
    """
    for reader in readers:
        with contextlib.suppress(LedgerError):
            if checkpoint := await reader.read_checkpoint():
                return checkpoint.partition_count
        start_offset, end_offset = await reader.get_ledger_offsets()
        async for records in reader.read_ledger(start_offset, min(start_offset + 1, end_offset)):
            if partition_count := records[0].partition_count:
                return partition_count
    return len(readers)


async def inspect_partition(reader: LedgerReader, partition_count: int) -> InspectionResult:
    """Recover the published state of the partition, decode every record, and collect the errors.

    Raises `IncompatibleLedgerError`, which no repair can fix, for data of a newer format.
    """
    inspection = InspectionResult(await reader.get_ledger_offsets())
    try:
        checkpoint = await read_validated_checkpoint(reader, partition_count)
        replayed_position = (await recover_shard(reader, checkpoint)).applier.position
        # A replay that ends at a different position has other ratings than those published.
        if checkpoint.partial_publish or replayed_position != checkpoint.position:
            inspection.needs_worker = True
            inspection.errors.append(
                f"the output up to ledger offset {checkpoint.position.offset} is not completely "
                "published; run a worker of this release first, and stop it with SIGTERM"
            )
        else:
            inspection.checkpoint = _remove_unpublished_halts(checkpoint)
            inspection.errors += [
                f"the entries that halted pool {halt.pool!r} has deferred from offset "
                f"{halt.offset} are trimmed"
                for halt in inspection.checkpoint.open_halts
                if halt.offset < inspection.offset_range.start
            ]
    except IncompatibleLedgerError:
        raise
    except LedgerError as error:
        inspection.errors.append(str(error))
    async for _ in iterate_entries(
        reader, *inspection.offset_range, partition_count, inspection.add_corrupt_record
    ):
        pass
    # Recovery and decoding can both report the same corrupt record.
    inspection.errors = list(dict.fromkeys(inspection.errors))
    return inspection


def _remove_unpublished_halts(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` without the halts and resumptions that its position has not reached."""
    end_offset = checkpoint.position.offset
    halts = (
        replace(halt, resumption=None)
        if halt.resumption and halt.resumption.offset >= end_offset
        else halt
        for halt in checkpoint.halts
        if halt.offset < end_offset
    )
    return replace(checkpoint, halts=tuple(halts))
