"""Selects the part of each ledger entry that is applied, given a partition's halts. No I/O.

A halt defers a range of its pool's games and commands: from the failed entry up to the pool's next
halt or the `resume` command, whichever is first. Directly after that command, the range is read
from the ledger again and applied. So a halted pool holds no memory for its deferred entries.

Ticks and configurations are never deferred. A tick omits the halted pools, and a configuration
omits only the pools in which it failed.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream_rater.batches.game_batch import GameBatch
from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.string_index import NOT_FOUND, StringIndex
from stream_rater.engine.entries import CommandEntry, ConfigEntry, LedgerEntry
from stream_rater.events.commands import ResumePool
from stream_rater.jit.array_types import IntArray
from stream_rater.ledger.checkpoint import Halt, LedgerCursor, Resumption
from stream_rater.ledger.records import LedgerRecord, decode_entry

type EntryLocation = tuple[int, int]
"""A ledger offset, and the index of a game in that record. The index of a control entry is 0."""

_LEDGER_END = (sys.maxsize, 0)


class DeferredRange(NamedTuple):
    """The entries that `halt` defers: those of its pool from `halt.location` up to `end`."""

    halt: Halt
    end: EntryLocation

    @property
    def end_offset(self) -> int:
        """The offset after the last record that has a part in the range."""
        return self.end[0] + bool(self.end[1])

    def contains(self, offset: int) -> bool:
        """Return whether the control entry at `offset` is in the range."""
        return self.halt.location <= (offset, 0) < self.end


class MicroBatch(NamedTuple):
    records: Sequence[LedgerRecord]
    deferred_range: DeferredRange | None = None
    """Set if `records` are read again, to apply only the entries of this range."""

    def advance_cursor(self, cursor: LedgerCursor) -> LedgerCursor:
        """Return the cursor after this micro-batch, which starts at `cursor`."""
        next_offset = self.records[-1].offset + 1
        if self.deferred_range:
            return LedgerCursor(cursor.offset, next_offset)
        return LedgerCursor(next_offset)


class HaltLog:
    """The halts of a checkpoint, indexed by pool and by the offset of their `resume` command."""

    def __init__(self, halts: tuple[Halt, ...] = ()) -> None:
        self.halts = halts
        self._ranges_by_pool: dict[str, list[DeferredRange]] = defaultdict(list)
        """In ledger order, which is also the order in which a pool's halts must be resumed."""
        self._ranges_by_start_offset: dict[int, DeferredRange] = {}
        """The key is the shard's offset while the range is applied."""
        self._end_offset = 0
        """No record from this offset on is affected by a halt."""
        # The sort is stable, so if a retry fails, the range of the earlier halt is empty.
        for halt in sorted(halts, key=lambda halt: halt.location)[::-1]:
            later_ranges = self._ranges_by_pool[halt.pool]
            end = min(
                later_ranges[0].halt.location if later_ranges else _LEDGER_END,
                (halt.resumption.offset, 0) if halt.resumption else _LEDGER_END,
            )
            later_ranges.insert(0, deferred_range := DeferredRange(halt, end))
            last_offset = halt.resumption.offset if halt.resumption else sys.maxsize
            self._ranges_by_start_offset[last_offset + 1] = deferred_range
            self._end_offset = max(self._end_offset, last_offset + 1)
        self._pool_index = StringIndex(StringArray.from_strings(list(self._ranges_by_pool)))
        self._ranges_by_row = list(self._ranges_by_pool.values())

    def list_unapplied_ranges(self, cursor: LedgerCursor) -> list[tuple[DeferredRange, range]]:
        """Return the pending and the open ranges, each with its offsets before `cursor`."""
        pending = self.get_pending_range(cursor)
        return ([pending] if pending else []) + [
            (item, range(item.halt.offset, min(item.end_offset, cursor.offset)))
            for ranges in self._ranges_by_row
            for item in ranges
            if not item.halt.resumption
        ]

    def get_pending_range(self, cursor: LedgerCursor) -> tuple[DeferredRange, range] | None:
        """Return the range that must be applied next at `cursor`, with its remaining offsets."""
        if not (item := self._ranges_by_start_offset.get(cursor.offset)):
            return None
        offsets = range(max(cursor.deferred_offset, item.halt.offset), item.end_offset)
        return (item, offsets) if offsets else None

    def get_next_resume_boundary(self, offset: int) -> int:
        """Return the offset after the first `resume` command from `offset` on, or `sys.maxsize`."""
        later_offsets = (key for key in self._ranges_by_start_offset if key > offset)
        return min(later_offsets, default=sys.maxsize)

    def accept_resume_command(self, command: ResumePool, offset: int) -> tuple[Halt, ...] | None:
        """Return the halts with `command`, which is at `offset`, as the resumption of its halt.

        Returns None if it is already accepted, or is invalid for its pool's first open halt.
        """
        pool_halts = (item.halt for item in self._ranges_by_pool.get(str(command.pool), ()))
        halt = next((halt for halt in pool_halts if not halt.resumption), None)
        if (
            not halt
            or offset + 1 in self._ranges_by_start_offset
            or not command.offset == halt.offset < offset
            or not (command.skip or halt.can_retry)
        ):
            return None
        resumed_halt = replace(halt, resumption=Resumption(offset, command.skip))
        return tuple(resumed_halt if other is halt else other for other in self.halts)

    def select_entry(
        self, micro_batch: MicroBatch, partition_count: int | None
    ) -> LedgerEntry | None:
        """Decode `micro_batch`, and return the part to apply, or None if there is none.

        Raises the errors of `decode_entry`.
        """
        records, deferred_range = micro_batch
        entry, offset = decode_entry(records, partition_count), records[0].offset
        if offset >= self._end_offset:
            return entry
        if isinstance(entry, GameBatch):
            game_indices = self.select_game_indices(entry, micro_batch)
            return entry.take(game_indices) if len(game_indices) else None
        if isinstance(entry, CommandEntry):
            return self._select_command(entry, offset, deferred_range)
        if deferred_range:
            return None
        excluded_pools = (
            item.halt.pool
            for ranges in self._ranges_by_row
            for item in ranges
            if (
                item.halt.offset == offset
                if isinstance(entry, ConfigEntry)
                else item.contains(offset)
            )
        )
        return replace(entry, excluded_pools=(*entry.excluded_pools, *excluded_pools))

    def select_game_indices(self, games: GameBatch, micro_batch: MicroBatch) -> IntArray:
        """Return the indices of the `games`, decoded from `micro_batch`, that are applied."""
        records, deferred_range = micro_batch
        pool_rows = self._pool_index.find_rows(games.pool_names)
        is_in_range = np.zeros(games.game_count, bool)
        for pool_row in np.unique(pool_rows[pool_rows != NOT_FOUND]).tolist():
            for item in self._ranges_by_row[pool_row]:
                if deferred_range and item != deferred_range:
                    continue
                halt = item.halt
                skips_first_game = bool(deferred_range and halt.is_skipped)
                start = (halt.offset, halt.game_index + skips_first_game)
                indices = slice(*(_find_game_index(records, bound) for bound in (start, item.end)))
                is_in_range[indices] |= pool_rows[indices] == pool_row
        return np.flatnonzero(is_in_range if deferred_range else ~is_in_range)

    def _select_command(
        self, entry: CommandEntry, offset: int, deferred_range: DeferredRange | None
    ) -> CommandEntry | None:
        pool_ranges = self._ranges_by_pool.get(str(entry.command.pool), ())
        if isinstance(entry.command, ResumePool):  # It is never deferred.
            if deferred_range:
                return None
            if resumed_range := self._ranges_by_start_offset.get(offset + 1):
                halt = resumed_range.halt
                action = "skipped" if halt.is_skipped else "retrying"
                message = f"{action} {halt.entry} at ledger offset {halt.offset}; the pool resumes"
                return replace(entry, outcome=("applied", message))
            return entry
        owner = next((item for item in pool_ranges if item.contains(offset)), None)
        if owner != deferred_range:
            return None
        if owner and owner.halt.offset == offset and owner.halt.is_skipped:
            message = f"the command failed with {owner.halt.error}, and an operator skipped it"
            return replace(entry, outcome=("refused", message))
        return entry


def iterate_game_locations(records: Sequence[LedgerRecord]) -> Iterator[EntryLocation]:
    """Yield the location of each game in `records`."""
    for record in records:
        yield from ((record.offset, index) for index in range(_count_games([record])))


def _find_game_index(records: Sequence[LedgerRecord], location: EntryLocation) -> int:
    """Return the slice bound after the games of `records` that precede `location`."""
    offset, game_index = location
    if offset < records[0].offset:
        return 0
    if offset > records[-1].offset:
        return sys.maxsize
    return _count_games([record for record in records if record.offset < offset]) + game_index


def _count_games(records: Sequence[LedgerRecord]) -> int:
    entry = decode_entry(records, None) if records else None
    return entry.game_count if isinstance(entry, GameBatch) else 0
