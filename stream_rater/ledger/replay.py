"""Iteration over a ledger partition, and its replay with the recalculations and halts."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence

from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.entries import LedgerEntry
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.checkpoint import Checkpoint, LedgerCursor, Recalculation
from stream_rater.ledger.halts import HaltLog, MicroBatch
from stream_rater.ledger.interfaces import LedgerReader
from stream_rater.ledger.records import (
    MAX_MICRO_BATCH_BYTES,
    IncompatibleLedgerError,
    LedgerError,
    LedgerRecord,
    split_into_micro_batches,
)

type CorruptRecordHandler = Callable[[LedgerRecord, LedgerError], None]


async def read_records(
    reader: LedgerReader, start_offset: int, end_offset: int
) -> list[LedgerRecord]:
    """Return the records from `start_offset` up to `end_offset`, which must fit in memory."""
    fetches = reader.read_ledger(start_offset, end_offset)
    return [record async for records in fetches for record in records]


async def iterate_micro_batches(
    reader: LedgerReader,
    start_offset: int,
    end_offset: int,
    get_max_bytes: Callable[[], int] = lambda: MAX_MICRO_BATCH_BYTES,
) -> AsyncGenerator[Sequence[LedgerRecord]]:
    """Yield the records from `start_offset` up to `end_offset`, one micro-batch at a time.

    `get_max_bytes` returns the size limit of a micro-batch, and is called once per fetch.
    """
    async with contextlib.aclosing(reader.read_ledger(start_offset, end_offset)) as fetches:
        async for records in fetches:
            for micro_batch in split_into_micro_batches(records, get_max_bytes()):
                yield micro_batch


async def iterate_in_apply_order(
    reader: LedgerReader,
    start: LedgerCursor,
    end: LedgerCursor,
    halt_log: HaltLog,
    get_max_bytes: Callable[[], int] = lambda: MAX_MICRO_BATCH_BYTES,
) -> AsyncGenerator[MicroBatch]:
    """Yield the micro-batches between two cursors, with each deferred range after its command.

    Omits deferred records that are trimmed. A `LedgerApplier` detects the gap.
    """
    cursor = start
    while cursor < end:
        deferred_range = None
        if pending := halt_log.get_pending_range(cursor):
            deferred_range, offsets = pending
            cursor = min(LedgerCursor(cursor.offset, offsets.stop), end)
            first_retained_offset = (await reader.get_ledger_offsets()).start
            offsets = range(max(offsets.start, first_retained_offset), cursor.deferred_offset)
        elif cursor.offset < end.offset:
            end_offset = min(halt_log.get_next_resume_boundary(cursor.offset), end.offset)
            offsets, cursor = range(cursor.offset, end_offset), LedgerCursor(end_offset)
        else:
            return
        micro_batches = iterate_micro_batches(reader, offsets.start, offsets.stop, get_max_bytes)
        async with contextlib.aclosing(micro_batches):
            async for records in micro_batches:
                yield MicroBatch(records, deferred_range)


async def iterate_entries(
    reader: LedgerReader,
    start_offset: int,
    end_offset: int,
    partition_count: int | None = None,
    on_corrupt_record: CorruptRecordHandler | None = None,
) -> AsyncGenerator[tuple[LedgerEntry, int]]:
    """Yield the items of `decode_entries` between the two offsets, ignoring all halts."""
    halt_log = HaltLog()
    async with contextlib.aclosing(
        iterate_micro_batches(reader, start_offset, end_offset)
    ) as micro_batches:
        async for records in micro_batches:
            for entry_and_offset in decode_entries(
                MicroBatch(records), halt_log, partition_count, on_corrupt_record
            ):
                yield entry_and_offset


def decode_entries(
    micro_batch: MicroBatch,
    halt_log: HaltLog,
    partition_count: int | None,
    on_corrupt_record: CorruptRecordHandler | None,
) -> Iterator[tuple[LedgerEntry, int]]:
    """Yield the entries that `halt_log` selects from `micro_batch`, each with the next offset.

    A record that cannot be decoded is passed to `on_corrupt_record` and skipped. Without a handler,
    or if the record is intact but incompatible, its `LedgerError` is raised.
    """
    records = micro_batch.records
    try:
        entry = halt_log.select_entry(micro_batch, partition_count)
    except LedgerError as error:
        if on_corrupt_record is None or isinstance(error, IncompatibleLedgerError):
            raise
        if len(records) == 1:
            on_corrupt_record(records[0], error)
            return
        for record in records:
            single_record = micro_batch._replace(records=[record])
            yield from decode_entries(single_record, halt_log, partition_count, on_corrupt_record)
    else:
        if entry is not None:
            yield entry, records[-1].offset + 1


async def iterate_with_recalculations(
    reader: LedgerReader,
    start: LedgerCursor,
    end: LedgerCursor,
    recalculations: Sequence[Recalculation],
    halt_log: HaltLog,
    get_max_bytes: Callable[[], int] = lambda: MAX_MICRO_BATCH_BYTES,
) -> AsyncGenerator[MicroBatch | Recalculation]:
    """Yield the micro-batches between the two cursors, and each recalculation at its cursor."""
    for recalculation in (*recalculations, None):
        range_end = recalculation.cursor if recalculation else end
        micro_batches = iterate_in_apply_order(reader, start, range_end, halt_log, get_max_bytes)
        async with contextlib.aclosing(micro_batches):
            async for micro_batch in micro_batches:
                yield micro_batch
        start = max(start, range_end)
        if recalculation:
            yield recalculation


async def replay_to_checkpoint(
    reader: LedgerReader,
    applier: LedgerApplier,
    checkpoint: Checkpoint,
    on_result: Callable[[ApplyResult], Awaitable[None]] | None = None,
) -> ApplyResult:
    """Apply the records and recalculations between `applier`'s position and `checkpoint`.

    Awaits `on_result` with the result of each micro-batch and recalculation. Returns the last
    result, or an empty one if nothing was applied. If `checkpoint` has `partial_publish`, that is
    the result whose output is incomplete. After any exception the caller must discard `applier`.
    """
    last_result = ApplyResult()

    async def apply_replay_item(item: MicroBatch | Recalculation) -> None:
        nonlocal last_result
        if isinstance(item, Recalculation):
            result = await applier.recalculate_ratings_async(item)
        else:
            result = await applier.apply_records_async(item.records)
        if applier.position.cursor == end:  # an earlier result would only hold memory
            last_result = result
        if on_result:
            await on_result(result)

    end = published_end = checkpoint.position.cursor
    partial_offsets = range(0)
    if partial_publish := checkpoint.partial_publish:
        start_offset = partial_publish.start_offset
        # Empty for a recalculation, whose `start_offset` is `end.offset`.
        partial_offsets = range(start_offset, end.deferred_offset or end.offset)
        if partial_offsets:
            # A new micro-batch follows all deferred entries, which precede its `start_offset`.
            offset = end.offset if end.deferred_offset else start_offset
            published_end = LedgerCursor(offset, start_offset)
    applier.halt_log = HaltLog(checkpoint.halts)
    recalculations = checkpoint.recalculations[applier.position.recalculation_count :]
    replay_items = iterate_with_recalculations(
        reader,
        applier.position.cursor,
        published_end,
        recalculations,
        applier.halt_log,
        lambda: applier.micro_batch_bytes,
    )
    async with contextlib.aclosing(replay_items):
        async for item in replay_items:
            await apply_replay_item(item)
            await asyncio.sleep(0)  # let heartbeats, health probes and other partitions run
    # The counts of `PartialPublish` refer to one micro-batch, which must therefore not be split.
    if (
        partial_offsets
        and applier.position.cursor < end
        and (records := await read_records(reader, partial_offsets.start, partial_offsets.stop))
    ):
        await apply_replay_item(MicroBatch(records))
    return last_result
