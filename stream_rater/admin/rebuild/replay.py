"""Computes a rebuilt pool from ledger entries, in two passes.

`RebuildPlanner` finds the voided games, which are known only at the end of the ledger.
`RebuildReplay` then rates the pool again without them, alongside a copy of the live pool.
"""

import math
from typing import NamedTuple

import numpy as np

from stream_rater.batches.game_batch import GameBatch
from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.string_index import StringIndex
from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.commands.dispatcher import is_pool_deletion
from stream_rater.engine.commands.promote_model import reconfigure_pool
from stream_rater.engine.commands.rating_changes import ChangeCause
from stream_rater.engine.commands.rebuilt_pool import apply_to_rebuilt_pool, create_rebuilt_pool
from stream_rater.engine.commands.replayable import REPLAYABLE_COMMAND_HANDLERS
from stream_rater.engine.config.settings import PoolSettings
from stream_rater.engine.entries import CommandEntry, LedgerEntry
from stream_rater.engine.pool.deleted_pool import DeletedPool
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.shard import Shard
from stream_rater.errors import UserError
from stream_rater.events.commands import Command, SwitchToRebuild
from stream_rater.jit.array_types import HashArray


class RebuildPlan(NamedTuple):
    """The games that a rebuild excludes, and the settings that it uses."""

    pool_name: str
    voided_id_hashes: HashArray
    override_settings: PoolSettings | None
    """Replaces the settings that the pool had up to `until_sequence_number`."""
    until_sequence_number: float
    """A position in the ledger, as the shard's sequence number. Infinity overrides all settings."""


class RebuildPlanner:
    """The first pass, which replays the ledger to create a `RebuildPlan`."""

    def __init__(self, pool_name: str) -> None:
        self._pool_name = pool_name
        self._shard = Shard()
        self._last_override_settings: PoolSettings | None = None
        self._last_override_sequence_number = 0

    def apply_entry(self, entry: LedgerEntry) -> None:
        command = _get_applied_command(entry, self._shard.apply_entry(entry), self._pool_name)
        # `other_settings` means that this earlier rebuild replaced the historical settings.
        if isinstance(command, SwitchToRebuild) and command.other_settings:
            self._last_override_settings = self._shard.pools[self._pool_name].settings
            self._last_override_sequence_number = self._shard.sequence_number
        elif command and is_pool_deletion(command):
            self._last_override_settings, self._last_override_sequence_number = None, 0

    def create_plan(self, override_settings: PoolSettings | None = None) -> RebuildPlan:
        """Return the plan for the entries so far. Raises `UserError` if the pool does not exist.

        Without `override_settings`, each game keeps its original settings, or those that an
        earlier rebuild applied to it.
        """
        if not (pool := self._shard.pools.get(self._pool_name)):
            raise UserError(f"pool {self._pool_name!r} does not exist")
        voided_id_hashes = pool.exclusions.voided_games.sorted_keys
        if override_settings:
            return RebuildPlan(pool.name, voided_id_hashes, override_settings, math.inf)
        return RebuildPlan(
            pool.name,
            voided_id_hashes,
            self._last_override_settings,
            self._last_override_sequence_number,
        )


class RebuildReplay:
    """The second pass, which applies each entry to a copy of the shard and to the rebuilt pool."""

    def __init__(self, plan: RebuildPlan) -> None:
        self._plan = plan
        self._shard = Shard()
        self._pool_name_index = StringIndex(StringArray.from_strings([plan.pool_name]))
        """Contains only the pool's name, at row 0, to select the pool's games from a batch."""
        self._rebuilt_pool: Pool | None = None
        self._deleted_pool: DeletedPool | None = None
        """The tombstone from which the live pool started, if any."""
        self._last_live_settings: PoolSettings | None = None

    @property
    def live_pool(self) -> Pool:
        return self._shard.pools[self._plan.pool_name]

    @property
    def rebuilt_pool(self) -> Pool:
        """The pool without the voided games. It is created on first access."""
        if not self._rebuilt_pool:
            self._last_live_settings = self.live_pool.settings
            self._rebuilt_pool = create_rebuilt_pool(
                self.live_pool, self._plan.override_settings or self.live_pool.settings
            )
            self._rebuilt_pool.exclusions.voided_games.add_keys(self._plan.voided_id_hashes)
            if self._deleted_pool:
                self._deleted_pool.exclude_earlier_games(self._rebuilt_pool)
        return self._rebuilt_pool

    def apply_entry(self, entry: LedgerEntry) -> None:
        """Apply `entry` to the shard, and then to the rebuilt pool.

        The rebuilt pool receives the accepted games, the changes of settings that the plan does
        not override, and the commands in `REPLAYABLE_COMMAND_HANDLERS` that the live pool applied.
        """
        result = self._shard.apply_entry(entry)
        if self._plan.pool_name not in self._shard.pools:
            self._rebuilt_pool = None
            self._deleted_pool = self._shard.deleted_pools.get(self._plan.pool_name)
            return
        rebuilt_pool = self.rebuilt_pool
        if isinstance(entry, GameBatch):
            assert result.batch_context
            game_indices = np.flatnonzero(self._pool_name_index.find_rows(entry.pool_names) == 0)
            games = result.batch_context.get_accepted_games(game_indices)
            apply_to_rebuilt_pool(rebuilt_pool, games)
        elif self.live_pool.settings != self._last_live_settings:
            self._last_live_settings = self.live_pool.settings
            if self._shard.sequence_number > self._plan.until_sequence_number:
                # The arguments are the reason, the sequence number and the timestamp.
                cause = ChangeCause("model", 0, entry.timestamp_microseconds)
                reconfigure_pool(rebuilt_pool, self._last_live_settings, cause)
        else:
            command = _get_applied_command(entry, result, self._plan.pool_name)
            if type(command) in REPLAYABLE_COMMAND_HANDLERS:
                assert isinstance(entry, CommandEntry)
                apply_to_rebuilt_pool(rebuilt_pool, entry)


def _get_applied_command(entry: LedgerEntry, result: ApplyResult, pool_name: str) -> Command | None:
    """Return the command of `entry` if it was applied to `pool_name` and is not a duplicate."""
    if not isinstance(entry, CommandEntry) or entry.command.pool != pool_name:
        return None
    (command_result,) = result.command_results
    is_applied = command_result.status == "applied" and not command_result.repeated
    return entry.command if is_applied else None
