"""Finds the games that were rated more than once, independently of the pools' deduplication.

A game is identified by its pool, its id and its `finished_at`, because a pool accepts an old id
with a new timestamp as a new game. A pool that is deleted and created again is a different pool.

Both the replay and the published changes are searched, because changes expire and a ledger can be
trimmed. Each takes 8 bytes of memory per item.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import Enum, auto

import numpy as np

from stream_rater.columnar.key_set import KeySet
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.pool.batch_context import BatchContext, GameStatus
from stream_rater.engine.shard import Shard
from stream_rater.events.rating_changed import RatingChanged
from stream_rater.jit.array_types import HashArray, IntArray

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""Makes the sum of a key's components depend on their order."""


class CorrectionStatus(Enum):
    """The progress of a correction: a void, and then a rebuild, which removes every rating."""

    NOT_VOIDED = auto()
    NOT_REBUILT = auto()
    """The void has reverted at most the one rating in the deduplication window."""
    UNVERIFIED = auto()
    """The replay lacks the pool's rebuild, so it is unknown whether the void preceded that."""


class _SortedRuns:
    """A set of keys as sorted arrays of decreasing length: a third of a hash table's memory."""

    def __init__(self) -> None:
        self._runs: list[HashArray] = []

    def add_keys(self, keys: HashArray) -> IntArray:
        """Add `keys`, and return the indices of those that occurred before, in any call."""
        if not len(keys):
            return np.zeros(0, np.int64)
        order = keys.argsort(kind="stable")
        new_run = keys[order]
        is_repeated = np.append(False, new_run[1:] == new_run[:-1])
        for run in self._runs:
            is_repeated |= run.take(run.searchsorted(new_run), mode="clip") == new_run
        while self._runs and len(self._runs[-1]) <= 2 * len(new_run):
            new_run = np.concatenate([self._runs.pop(), new_run])
            new_run.sort(kind="stable")  # Merges the two sorted halves in linear time.
        self._runs.append(new_run)
        repeated_indices: IntArray = order[is_repeated]
        return repeated_indices


class _ReplayedDuplicates:
    """The duplicates in the replay, and the voided ids that its rebuilds have excluded."""

    def __init__(self) -> None:
        self.game_ids_by_pool: dict[str, set[str]] = defaultdict(set)
        self.excluded_hashes_by_pool: dict[str, KeySet] = {}
        """The id hashes that the pool's last completed rebuild has excluded."""
        self._pending_hashes_by_pool: dict[str, KeySet] = {}
        """The id hashes that were voided at the pool's last `rebuild-begin`.

        A later void is applied to the rebuilt pool as a command, so it reverts at most one rating.
        """
        self._deletion_counts = Counter[int]()
        """The number of deletions by the hash of a pool's name."""
        self._keys = _SortedRuns()

    def add_result(self, result: ApplyResult, shard: Shard) -> None:
        if result.batch_context:
            self._add_games(result.batch_context)
        for command_result in result.command_results:
            if command_result.status == "applied" and not command_result.repeated:
                self._add_command(command_result.type, command_result.pool, shard)

    def _add_command(self, command_type: str, pool_name: str, shard: Shard) -> None:
        if command_type == "rebuild-begin":
            voided_hashes = shard.pools[pool_name].exclusions.voided_games.sorted_keys
            self._pending_hashes_by_pool[pool_name] = KeySet(voided_hashes)
        elif command_type == "rebuild-switch":
            self.excluded_hashes_by_pool[pool_name] = self._pending_hashes_by_pool.pop(pool_name)
        elif command_type == "delete-pool" and pool_name not in shard.pools:  # not a dry run
            self._deletion_counts[int(_compute_hash(pool_name))] += 1
            self.game_ids_by_pool.pop(pool_name, None)
            self.excluded_hashes_by_pool.pop(pool_name, None)

    def _add_games(self, context: BatchContext) -> None:
        games, game_headers = context.games, context.game_headers
        keys = games.pool_names.compute_hashes()
        if self._deletion_counts:
            pool_hashes, pool_indices = np.unique(keys, return_inverse=True)
            deletion_counts = [self._deletion_counts[key] for key in pool_hashes.tolist()]
            keys = keys + np.array(deletion_counts, np.uint64)[pool_indices]
        for field in ("game_id_hash", "finished_at"):
            keys = keys * _HASH_MULTIPLIER + game_headers[field].astype(np.uint64)
        rated_indices = np.flatnonzero(game_headers["status"] == GameStatus.RATED)
        for index in rated_indices[self._keys.add_keys(keys[rated_indices])]:
            game_ids = self.game_ids_by_pool[games.pool_names.get_string(index)]
            game_ids.add(games.game_ids.get_string(index))


class _PublishedDuplicates:
    """The duplicates in each player's changes, since the player's last `forget` change.

    Changes are ordered only by player. The deletion of a pool emits `forget` for every player.
    """

    def __init__(self) -> None:
        self.games_by_player: dict[tuple[str, str], dict[str, bool]] = defaultdict(dict)
        """By pool and player: each duplicate's id, and whether a `rebuild` change follows it."""
        self._forget_counts = Counter[int]()
        """The number of `forget` changes by the hash of a pool and a player."""
        self._keys = _SortedRuns()

    def add_changes(self, changes: Iterable[RatingChanged]) -> None:
        selected_changes, keys = [], []
        for change in changes:
            player_hash = hash((change.pool, change.player))
            if change.reason == "game":
                forget_count = self._forget_counts.get(player_hash, 0)
                keys.append(hash((player_hash, forget_count, change.game_id, change.finished_at)))
            elif change.reason == "forget":
                self._forget_counts[player_hash] += 1
            elif change.reason != "rebuild":
                continue
            selected_changes.append(change)
        repeated_indices = set(
            self._keys.add_keys(np.array(keys, np.int64).view(np.uint64)).tolist()
        )
        if repeated_indices or self.games_by_player:
            self._update_duplicates(selected_changes, repeated_indices)

    def _update_duplicates(self, changes: list[RatingChanged], repeated_indices: set[int]) -> None:
        """Apply `changes` in order. `repeated_indices` count only those with the reason `game`."""
        game_index = 0
        for change in changes:
            player = change.pool, change.player
            if change.reason == "game":
                if game_index in repeated_indices and change.game_id is not None:
                    self.games_by_player[player][change.game_id] = False
                game_index += 1
            elif change.reason == "forget":
                self.games_by_player.pop(player, None)
            elif games := self.games_by_player.get(player):
                self.games_by_player[player] = dict.fromkeys(games, True)


class DuplicateRatings:
    def __init__(self) -> None:
        self.voided_games: dict[str, KeySet] = {}
        """The voided id hashes by pool name, at the end of the replay."""
        self._replayed, self._published = _ReplayedDuplicates(), _PublishedDuplicates()

    def add_replayed_result(self, result: ApplyResult, shard: Shard) -> None:
        """Record the next `result` of a replay from offset 0, which has just updated `shard`."""
        self._replayed.add_result(result, shard)

    def add_published_changes(self, changes: Iterable[RatingChanged]) -> None:
        """Record `changes`, which must be in the order of each player's versions."""
        self._published.add_changes(changes)

    def list_games(self) -> list[tuple[str, str, CorrectionStatus]]:
        """Return the pool, the id and the status of each duplicate that may still count."""
        has_later_rebuild = {
            (pool, game_id): False
            for pool, game_ids in self._replayed.game_ids_by_pool.items()
            for game_id in game_ids
        }
        for (pool, _), games in self._published.games_by_player.items():
            for game_id, is_rebuilt in games.items():
                has_later_rebuild[pool, game_id] = is_rebuilt or has_later_rebuild.get(
                    (pool, game_id), False
                )
        return [
            (pool, game_id, status)
            for (pool, game_id), is_rebuilt in sorted(has_later_rebuild.items())
            if (status := self._get_correction_status(pool, game_id, is_rebuilt))
        ]

    def _get_correction_status(
        self, pool: str, game_id: str, has_later_rebuild: bool
    ) -> CorrectionStatus | None:
        """Return None if a rebuild has excluded the game."""
        id_hash = _compute_hash(game_id)
        if id_hash not in self.voided_games.get(pool, ()):
            return CorrectionStatus.NOT_VOIDED
        excluded_hashes = self._replayed.excluded_hashes_by_pool.get(pool)
        if excluded_hashes is not None:
            return None if id_hash in excluded_hashes else CorrectionStatus.NOT_REBUILT
        return CorrectionStatus.UNVERIFIED if has_later_rebuild else CorrectionStatus.NOT_REBUILT


def _compute_hash(text: str) -> np.uint64:
    return np.uint64(StringArray.from_strings([text]).compute_hashes()[0])
