"""Application of ledger records to a shard, with tracking of the ledger position. No I/O."""

import asyncio
import zlib
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from stream_rater.batches.game_batch import GameBatch
from stream_rater.columnar.string_array import mix_hash
from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.entries import LedgerEntry, TickEntry
from stream_rater.engine.shard import Shard
from stream_rater.errors import RESOURCE_ERRORS, UserError
from stream_rater.events.rating_changed import RATING_DECIMALS
from stream_rater.jit.array_types import StructuredArray
from stream_rater.jit.decorators import kernel
from stream_rater.ledger.checkpoint import LedgerPosition, Recalculation
from stream_rater.ledger.halts import HaltLog, MicroBatch
from stream_rater.ledger.records import (
    DEFAULT_MICRO_BATCH_BYTES,
    MAX_MICRO_BATCH_BYTES,
    LedgerRecord,
    MissingRecordError,
)

# The time to replay one record, or one rating change of a correction, in equivalent bytes of games.
RECORD_REPLAY_COST_BYTES = 2000
CHANGE_REPLAY_COST_BYTES = 50
MAX_PLAYERS_ON_EVENT_LOOP = 200_000
"""With more players in the shard, a control entry other than a tick is applied in a thread.

It may update every player, which on the event loop would delay the consumer group's heartbeats.
"""
MAX_POOLS_ON_EVENT_LOOP = 500
"""An update of more pools runs in a thread, because each pool has a fixed interpreter overhead."""
MAX_EXTRA_SIDES_ON_EVENT_LOOP = 10_000
"""A micro-batch with more sides beyond two per game runs in a thread: one game can take 1 s."""
MAX_FEATURE_SIDES_ON_EVENT_LOOP = 2000
"""A micro-batch with more sides runs in a thread if a pool has features: each can take 0.1 ms."""
MICRO_BATCH_BYTES_PER_POOL = 3000
"""What each pool contributes to the micro-batch size limit: about twenty duels."""


class EntryFailedError(UserError):
    """The shard raised an unexpected exception, which is the `__cause__`, during an update."""


class LedgerApplier:
    """Applies ledger records and recalculations to a shard, and tracks its ledger position.

    An update is not atomic. After any exception, cancellation included, the shard may be partially
    updated and ahead of the position, so the caller must discard this object.
    """

    def __init__(
        self,
        partition_count: int,
        shard: Shard | None = None,
        position: LedgerPosition | None = None,
    ) -> None:
        self.partition_count = partition_count
        self.shard = shard or Shard()
        self.position = position or LedgerPosition()
        self.halt_log = HaltLog()
        self.base_sequence_number = self.shard.sequence_number
        """The shard's count of applied games and control entries when its snapshot was loaded.

        Ratings that changed later come from a replay, so a recalculation must republish them.
        Applying a recalculation lowers this value to its `since_sequence_number`, if that is lower.
        """
        self.replay_cost_bytes = 0
        """The cost of replaying the records since the last snapshot, in bytes of ledger."""
        self.is_busy = False
        """Whether a thread is updating the shard, in which case nothing may read it."""

    @property
    def player_count(self) -> int:
        return sum(pool.player_index.string_count for pool in self.shard.pools.values())

    @property
    def micro_batch_bytes(self) -> int:
        """The micro-batch size limit, which grows to amortize the overhead of each pool."""
        target_bytes = MICRO_BATCH_BYTES_PER_POOL * len(self.shard.pools)
        return min(max(target_bytes, DEFAULT_MICRO_BATCH_BYTES), MAX_MICRO_BATCH_BYTES)

    def create_micro_batch(self, records: Sequence[LedgerRecord]) -> MicroBatch:
        """Return `records`, which must be the next to apply, with any range that is pending."""
        pending = self.halt_log.halts and self.halt_log.get_pending_range(self.position.cursor)
        return MicroBatch(records, pending[0] if pending else None)

    def apply_records(self, records: Sequence[LedgerRecord]) -> ApplyResult:
        """Apply one micro-batch: the records of a pending deferred range, or else new ones.

        Raises a `LedgerError` if a record is invalid or missing, and `EntryFailedError` for any
        exception of the shard other than a resource error.
        """
        micro_batch = self.create_micro_batch(records)
        entry = self.halt_log.select_entry(micro_batch, self.partition_count)
        return self._apply_entry(micro_batch, entry)

    async def apply_records_async(self, records: Sequence[LedgerRecord]) -> ApplyResult:
        """Apply one micro-batch, in a thread if it could block the event loop for long."""
        micro_batch = self.create_micro_batch(records)
        entry = self.halt_log.select_entry(micro_batch, self.partition_count)
        return await self._run_update(
            lambda: self._apply_entry(micro_batch, entry),
            entry is not None and self._needs_thread(entry),
        )

    def recalculate_ratings(self, recalculation: Recalculation) -> ApplyResult:
        """Apply `recalculation`, and increment the position's `recalculation_count`.

        Raises `EntryFailedError` as `apply_records` does.
        """
        try:
            result = self.shard.recalculate_ratings(
                recalculation.since_sequence_number, recalculation.timestamp_microseconds
            )
        except RESOURCE_ERRORS:
            raise
        except Exception as error:
            raise EntryFailedError(
                f"recalculating the ratings at ledger offset {recalculation.offset} "
                f"raised {error!r}"
            ) from error
        # The loaded snapshot may have ratings that this recalculation superseded, so the next
        # recalculation must start at least as early.
        self.base_sequence_number = min(
            self.base_sequence_number, recalculation.since_sequence_number
        )
        self.position = replace(
            self.position,
            ratings_digest=self._compute_ratings_digest(result),
            recalculation_count=self.position.recalculation_count + 1,
        )
        return result

    async def recalculate_ratings_async(self, recalculation: Recalculation) -> ApplyResult:
        """Apply `recalculation`, in a thread if it could block the event loop for long."""
        return await self._run_update(
            lambda: self.recalculate_ratings(recalculation), self._needs_thread(None)
        )

    def _needs_thread(self, entry: LedgerEntry | None) -> bool:
        """Return whether `entry` (None for a recalculation) may be too slow for the event loop."""
        if isinstance(entry, GameBatch):
            return (
                len(entry.sides) - 2 * entry.game_count > MAX_EXTRA_SIDES_ON_EVENT_LOOP
                or (
                    entry.game_count > MAX_POOLS_ON_EVENT_LOOP
                    and len(np.unique(entry.pool_names.compute_hashes())) > MAX_POOLS_ON_EVENT_LOOP
                )
                or (
                    len(entry.sides) > MAX_FEATURE_SIDES_ON_EVENT_LOOP
                    and self._uses_features(entry)
                )
            )
        if len(self.shard.pools) > MAX_POOLS_ON_EVENT_LOOP:
            return True
        return not isinstance(entry, TickEntry) and self.player_count > MAX_PLAYERS_ON_EVENT_LOOP

    def _uses_features(self, games: GameBatch) -> bool:
        models = (model for pool in self.shard.pools.values() for model in pool.models.values())
        return games.features is not None or any(model.feature_state for model in models)

    async def _run_update(self, update: Callable[[], ApplyResult], use_thread: bool) -> ApplyResult:
        if not use_thread:
            return update()
        # No `finally`: after a cancellation the thread still writes to the shard, and after an
        # error the shard is partially updated.
        self.is_busy = True
        result = await asyncio.to_thread(update)
        self.is_busy = False
        return result

    def _apply_entry(self, micro_batch: MicroBatch, entry: LedgerEntry | None) -> ApplyResult:
        """Apply `entry`, the selected part of `micro_batch`, and advance the position past that."""
        (records, deferred_range), position = micro_batch, self.position
        offset, ledger_digest = position.offset, position.ledger_digest
        if deferred_range:
            offset = max(position.deferred_offset, deferred_range.halt.offset)
        for record in records:
            if record.offset != offset:
                raise MissingRecordError(
                    f"the record at offset {offset} is missing: read offset {record.offset} instead"
                )
            offset += 1
            ledger_digest = zlib.crc32(record.checksum.to_bytes(4), ledger_digest)
            self.replay_cost_bytes += RECORD_REPLAY_COST_BYTES + len(record.value)
        try:
            result = ApplyResult() if entry is None else self.shard.apply_entry(entry)
        except RESOURCE_ERRORS:
            raise
        except Exception as error:
            raise EntryFailedError(
                f"the entries at ledger offsets {records[0].offset}-{offset - 1} raised {error!r}"
            ) from error
        if not result.batch_context:  # a control entry, whose size does not reflect its cost
            self.replay_cost_bytes += CHANGE_REPLAY_COST_BYTES * sum(
                changes.change_count for changes in result.change_batches
            )
        ratings_digest = self._compute_ratings_digest(result)
        if deferred_range:
            self.position = replace(position, ratings_digest=ratings_digest, deferred_offset=offset)
        else:
            self.position = LedgerPosition(
                offset,
                records[-1].checksum,
                ledger_digest,
                ratings_digest,
                position.recalculation_count,
            )
        return result

    def _compute_ratings_digest(self, result: ApplyResult) -> int:
        """Return the ratings digest after `result`. As a sum, it is independent of the batching."""
        hash_sum = sum(int(_sum_change_hashes(changes.rows)) for changes in result.change_batches)
        return (self.position.ratings_digest + hash_sum) % 2**32


@kernel
def _sum_change_hashes(changes: StructuredArray) -> np.uint64:
    """Return the sum of the hashes of each change's `version` and rating, rounded as published.

    `version` is the player's count of rating changes.
    """
    hash_sum = np.uint64(0)
    for index in range(len(changes)):
        scaled_rating = np.int64(np.rint(changes[index].after * 10**RATING_DECIMALS))
        hash_sum += mix_hash(mix_hash(0, changes[index].version), scaled_rating)
    return hash_sum
