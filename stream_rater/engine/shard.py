"""The pools of one ledger partition, as one deterministic state machine.

The same entries produce the same state and the same events, however the games are split into
batches. The service, its recovery and the offline commands all rate through `Shard.apply_entry`.
"""

from collections import defaultdict
from concurrent.futures import Executor
from operator import itemgetter

import numpy as np

from stream_rater.batches.game_batch import GameBatch
from stream_rater.columnar.ragged import group_by_label
from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.string_index import NOT_FOUND, StringIndex
from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.commands.dispatcher import (
    build_decided_result,
    can_create_pool,
    dispatch_command,
    handle_known_command_id,
    is_pool_deletion,
    reject_command,
)
from stream_rater.engine.commands.open_rebuilds import OpenRebuilds
from stream_rater.engine.commands.promote_model import preserve_promotion, reconfigure_pool
from stream_rater.engine.commands.rating_changes import ChangeCause, create_rating_changes
from stream_rater.engine.config.settings import Configuration
from stream_rater.engine.entries import CommandEntry, ConfigEntry, LedgerEntry, TickEntry
from stream_rater.engine.pool.batch_context import BatchContext, GameStatus
from stream_rater.engine.pool.command_results import CommandResults
from stream_rater.engine.pool.deleted_pool import DeletedPool
from stream_rater.engine.pool.pool import Pool
from stream_rater.events.rejection import Reason, Rejection
from stream_rater.jit.array_types import IntArray

_MAX_POOLS_MESSAGE = "a new `pool` would exceed `max_pools`"
_REJECTIONS_BY_STATUS = {
    GameStatus.CONFLICT: (Reason.CONFLICT, "another game of this pool has the same `game_id`"),
    GameStatus.TOO_LATE: (
        Reason.TOO_LATE,
        "`finished_at` is before the pool's deduplication window; "
        "if the game is not a duplicate, resend it with `rate_if_late`",
    ),
    GameStatus.TOO_MANY_POOLS: (Reason.TOO_MANY_POOLS, _MAX_POOLS_MESSAGE),
}
_MIN_REJECTED_STATUS = min(_REJECTIONS_BY_STATUS)


class Shard:
    """The in-memory state of all pools in one ledger partition."""

    def __init__(self, configuration: Configuration | None = None) -> None:
        # Revision -1 is lower than any other, so the ledger's first configuration takes effect.
        self.configuration = configuration or Configuration(revision=-1)
        self.keeps_fingerprints = configuration is not None
        """Whether evicted games leave fingerprints. In a ledger, a `ConfigEntry` turns this on.

        The entries before it must replay to the published statuses: another status would change
        players' versions, and the player rows to which a stored rebuild refers.
        """
        self.sequence_number = 0
        """The number of games and control entries that have been applied."""
        self.pools: dict[str, Pool] = {}
        self.deleted_pools: dict[str, DeletedPool] = {}
        """The tombstones of the names that have no pool. They do not count towards `max_pools`."""
        self._pool_index: StringIndex | None = None
        """The names of `_pools_by_row`. Built on demand, so that deletions share a rebuild."""
        self._pools_by_row: list[Pool] = []
        self._open_rebuilds = OpenRebuilds()

    def apply_entry(self, entry: LedgerEntry, executor: Executor | None = None) -> ApplyResult:
        """Apply `entry`, and return the events that it produces.

        With `executor`, the models of a pool run in parallel. The result is the same.
        """
        if isinstance(entry, GameBatch):
            return self._apply_games(entry, executor)
        self.sequence_number += 1
        match entry:
            case ConfigEntry():
                return self._apply_configuration(entry)
            case CommandEntry():
                return self._apply_command(entry)
            case TickEntry():
                return self._apply_tick(entry)

    def add_pool(self, pool: Pool) -> None:
        pool.recent_games.keeps_fingerprints = self.keeps_fingerprints
        if self._pool_index:
            self._pool_index.get_or_insert(StringArray.from_strings([pool.name]))
            self._pools_by_row.append(pool)
        self.pools[pool.name] = pool
        self._open_rebuilds.track_pool(pool)

    def get_command_results(self, pool_name: str) -> CommandResults | None:
        """Return the command results of the pool or tombstone `pool_name`, if there is one."""
        pool = self.pools.get(pool_name) or self.deleted_pools.get(pool_name)
        return pool.command_results if pool else None

    def recalculate_ratings(
        self, since_sequence_number: int, timestamp_microseconds: int
    ) -> ApplyResult:
        """Emit a `recalculated` change for each rating changed after `since_sequence_number`.

        This republishes ratings that a replay has computed differently from the published ones.
        The published ratings are not available here, so the changes have no `before`.
        """
        result = ApplyResult()
        cause = ChangeCause("recalculated", self.sequence_number, timestamp_microseconds)
        for pool in self.pools.values():
            # `changed_in_turn` is the stored name of the last change's sequence number.
            is_changed = pool.players["changed_in_turn"] > since_sequence_number
            # The stored field `known` is true if the player has a rating.
            player_rows = np.flatnonzero(is_changed & pool.players["known"])
            changes = create_rating_changes(pool, player_rows, cause)
            changes.rows["before"] = np.nan
            result.change_batches.append(changes)
        return result

    def _create_pool(self, name: str) -> None:
        pool = Pool(name, self.configuration.get_pool_settings(name))
        if deleted_pool := self.deleted_pools.pop(name, None):
            deleted_pool.initialize_pool(pool)
        self.add_pool(pool)

    def _delete_pool(self, name: str) -> None:
        self.deleted_pools[name] = DeletedPool.from_pool(self.pools.pop(name))
        self._pool_index, self._pools_by_row = None, []
        self._open_rebuilds.pools.pop(name, None)

    def _apply_games(self, games: GameBatch, executor: Executor | None) -> ApplyResult:
        context = BatchContext(games, self.sequence_number + 1, executor)
        self.sequence_number += games.game_count
        result = ApplyResult(batch_context=context)
        pool_rows = self._assign_pool_rows(context)
        # `group_by_label` needs non-negative labels, so subtract `NOT_FOUND`, which is negative.
        for label, game_indices in group_by_label(pool_rows - NOT_FOUND):
            if (pool_row := label + NOT_FOUND) == NOT_FOUND:
                continue  # These games keep `TOO_MANY_POOLS`, or the status from a tombstone.
            if pool_row == len(self._pools_by_row):
                self._create_pool(games.pool_names.get_string(game_indices[0]))
            pool = self._pools_by_row[pool_row]
            result.calibration_metrics += pool.rate_games(context, game_indices)
        if self._open_rebuilds.pools:
            result.exceeds_rebuild_limit = self._open_rebuilds.enforce_limit()
        result.change_batches.append(context.build_change_batch())
        statuses = context.game_headers["status"]
        for game_index in (statuses >= _MIN_REJECTED_STATUS.value).nonzero()[0].tolist():
            reason, message = _REJECTIONS_BY_STATUS[statuses[game_index]]
            result.rejections.append(Rejection(game_index, reason, message))
        return result

    def _assign_pool_rows(self, context: BatchContext) -> IntArray:
        """Return the row of each game's pool, or `NOT_FOUND`. A new pool gets the next row."""
        if not self._pool_index:
            self._pool_index = StringIndex(StringArray.from_strings(list(self.pools)))
            self._pools_by_row = list(self.pools.values())
        names, max_count = context.games.pool_names, self.configuration.max_pools
        if not self.deleted_pools:
            return self._pool_index.get_or_insert(names, max_count)
        pool_rows = self._pool_index.find_rows(names)
        indices_by_name = defaultdict(list)
        for game_index in np.flatnonzero(pool_rows == NOT_FOUND).tolist():
            indices_by_name[names.get_string(game_index)].append(game_index)
        new_pools = []
        for name, index_list in indices_by_name.items():
            game_indices = np.array(index_list)
            if deleted_pool := self.deleted_pools.get(name):
                game_indices = deleted_pool.classify_earlier_games(
                    context.game_headers, game_indices
                )
            if len(game_indices):
                new_pools.append(game_indices)
        for game_indices in sorted(new_pools, key=itemgetter(0)):
            name_column = names.take(game_indices[:1])
            pool_rows[game_indices] = self._pool_index.get_or_insert(name_column, max_count)
        return pool_rows

    def _apply_command(self, entry: CommandEntry) -> ApplyResult:
        command, pool_name = entry.command, str(entry.command.pool)
        results = self.get_command_results(pool_name)
        if results and command.command_id in results:
            return handle_known_command_id(results, entry)
        if result := build_decided_result(entry):
            if results or entry.outcome:  # A pool can be halted before it exists.
                self._record_result(entry, result)
            return result
        if pool_name not in self.pools:
            if not can_create_pool(command):
                return self._reject_unknown_pool(entry, pool_name)
            if len(self.pools) >= self.configuration.max_pools:
                result = reject_command(entry, _MAX_POOLS_MESSAGE)
                result.exceeds_max_pools = True
                return result
            self._create_pool(pool_name)
        result = dispatch_command(
            self.pools[pool_name], entry, self.sequence_number, self.pools.values()
        )
        if is_pool_deletion(command):
            self._delete_pool(pool_name)
        elif (pool := self.pools[pool_name]).rebuild_buffer:
            self._open_rebuilds.track_pool(pool)
            result.exceeds_rebuild_limit = self._open_rebuilds.enforce_limit()
        return result

    def _reject_unknown_pool(self, entry: CommandEntry, pool_name: str) -> ApplyResult:
        result = reject_command(entry, f"there is no pool {pool_name!r}")
        if is_pool_deletion(entry.command):  # A duplicate must not delete a later pool.
            self._record_result(entry, result)
        return result

    def _record_result(self, entry: CommandEntry, result: ApplyResult) -> None:
        """Record `result` in the command's pool, or in a tombstone if there is no pool."""
        name = str(entry.command.pool)
        pool = self.pools.get(name) or self.deleted_pools.setdefault(name, DeletedPool())
        pool.command_results.record_result(entry.command, result.command_results[0])

    def _apply_tick(self, entry: TickEntry) -> ApplyResult:
        result = ApplyResult()
        if entry.only_cancels_rebuilds:
            self._open_rebuilds.cancel_all()
            return result
        for name, pool in self.pools.items():
            if name in entry.excluded_pools:
                continue
            result.calibration_metrics += pool.close_calibration_window()
            if pool.rebuild_buffer and pool.rebuild_buffer.is_expired(entry.timestamp_microseconds):
                pool.rebuild_buffer = None
        return result

    def _apply_configuration(self, entry: ConfigEntry) -> ApplyResult:
        result = ApplyResult()
        if entry.keeps_fingerprints:
            self.keeps_fingerprints = True
            for pool in self.pools.values():
                pool.recent_games.keeps_fingerprints = True
        old_configuration, new_configuration = self.configuration, entry.configuration
        if new_configuration.revision <= old_configuration.revision:
            return result
        self.configuration = new_configuration
        cause = ChangeCause("model", self.sequence_number, entry.timestamp_microseconds)
        for name, pool in self.pools.items():
            old_settings = old_configuration.get_pool_settings(name)
            new_settings = new_configuration.get_pool_settings(name)
            if new_settings != old_settings and name not in entry.excluded_pools:
                settings = preserve_promotion(pool.live_model_name, old_settings, new_settings)
                effect = reconfigure_pool(pool, settings, cause)
                result.change_batches += effect.change_batches
                result.calibration_metrics += effect.calibration_metrics
        return result
