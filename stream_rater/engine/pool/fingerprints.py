"""The fingerprints of a pool's games, which identify a duplicate after its original is evicted.

A fingerprint is the hash of a game's id, the hash of its content, and its status.

- Evicted games are stored in generations of `window_size` fingerprints, each sorted by key. Beyond
  `RETAINED_WINDOW_COUNT * window_size` fingerprints, the generation that ends earliest is dropped.
- Every accepted game that finished after `horizon` is in the window or in a generation.
- `horizon` does not stop a game with `rate_if_late`, so its fingerprint is pinned: never dropped.
"""

from dataclasses import dataclass

import numpy as np

from stream_rater.columnar.allocation import allocate_zeros, ensure_capacity
from stream_rater.columnar.hash_index import (
    build_hash_index,
    ensure_index_capacity,
    find_slot,
    get_slot_row,
    set_slot,
)
from stream_rater.jit.array_types import HashArray, IntArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_function, kernel

RETAINED_WINDOW_COUNT = 8
"""The minimum number of retained fingerprints, as a multiple of `window_size`."""
MIN_TIMESTAMP = int(np.iinfo(np.int64).min)
NO_VERDICT = 255
"""The `verdict` of a lookup result whose key has not been found."""
_INTERPOLATION_STEP_COUNT = 3
"""Each step reduces the error to about its square root, so three leave a few rows to scan."""

# The field names of both dtypes are stored in snapshots, so they cannot change.
FINGERPRINT_DTYPE = np.dtype([("key", "<u8"), ("content", "<u4"), ("verdict", "u1")])
"""The fields of the same names in `RECENT_GAME_DTYPE`."""
FINGERPRINT_TOTALS_DTYPE = np.dtype([("horizon", "<i8"), ("is_window_short", "?")])


@dataclass(slots=True, eq=False)
class _Generation:
    fingerprints: StructuredArray
    max_finished_at: int


class GameFingerprints:
    def __init__(self, horizon: int) -> None:
        self.horizon = horizon
        """The latest `finished_at` that an evicted game without a fingerprint may have."""
        self.is_window_short = False
        """Whether the participant limit has evicted some of the newest `window_size` games."""
        self._generations: list[_Generation] = []
        """In order of creation. Only the last one grows."""
        self._pinned, self._pinned_count = np.zeros(0, FINGERPRINT_DTYPE), 0
        self._pinned_slots = build_hash_index(np.zeros(0, np.uint64))

    @property
    def pinned_fingerprints(self) -> StructuredArray:
        return self._pinned[: self._pinned_count]

    def match_games(self, game_headers: StructuredArray, max_finished_at: int) -> StructuredArray:
        """Return the result of `find_fingerprints` for the ids of `game_headers`.

        The generations are searched for the games that finished up to `max_finished_at`.
        """
        keys = game_headers["game_id_hash"]
        is_searched = game_headers["finished_at"] <= max_finished_at
        if len(pinning_indices := np.flatnonzero(is_searched & game_headers["rate_if_late"])):
            # These ids are pinned only after the batch, so a later game of the batch with one of
            # them is searched too. Otherwise its status would depend on the batch boundaries.
            pinning_keys, first_positions = np.unique(keys[pinning_indices], return_index=True)
            positions = pinning_keys.searchsorted(keys).clip(max=len(pinning_keys) - 1)
            is_later = np.arange(len(keys)) > pinning_indices[first_positions[positions]]
            is_searched |= is_later & (pinning_keys[positions] == keys)
        return self.find_fingerprints(keys, np.flatnonzero(is_searched))

    def find_fingerprints(self, keys: HashArray, searched_indices: IntArray) -> StructuredArray:
        """Return the fingerprint of each of `keys`, with `NO_VERDICT` where there is none.

        Only the keys at `searched_indices` are looked up in the generations.
        """
        matches = np.zeros(len(keys), FINGERPRINT_DTYPE)
        matches["key"], matches["verdict"] = keys, NO_VERDICT
        if len(searched_indices):
            for generation in self._generations:
                _search_generation(generation.fingerprints, searched_indices, matches)
        _search_pinned(self._pinned, self._pinned_slots, matches)
        return matches

    def pin_fingerprints(self, fingerprints: StructuredArray) -> None:
        """Keep `fingerprints` permanently. A key that is already pinned is skipped."""
        max_count = self._pinned_count + len(fingerprints)
        self._pinned = ensure_capacity(self._pinned, max_count)
        self._pinned_slots = ensure_index_capacity(self._pinned_slots, max_count)
        self._pinned_count = _insert_pinned(
            self._pinned, self._pinned_slots, self._pinned_count, fingerprints
        )

    def add_evicted_games(self, games: StructuredArray, window_size: int) -> None:
        """Store the fingerprints of `games`, which are window rows sorted by `finished_at`."""
        retained_count = RETAINED_WINDOW_COUNT * window_size
        if len(games) > retained_count:  # Possible only after `window_size` has been lowered.
            self.horizon = max(self.horizon, int(games["finished_at"][-retained_count - 1]))
            games = games[-retained_count:]
        while len(games):
            if not self._generations or len(self._generations[-1].fingerprints) >= window_size:
                self._generations.append(_Generation(np.zeros(0, FINGERPRINT_DTYPE), MIN_TIMESTAMP))
            generation = self._generations[-1]
            added_games = games[: window_size - len(generation.fingerprints)]
            merged_count = len(generation.fingerprints) + len(added_games)
            merged = allocate_zeros((merged_count,), FINGERPRINT_DTYPE)
            _merge_games(generation.fingerprints, added_games, added_games["key"].argsort(), merged)
            generation.fingerprints = merged
            generation.max_finished_at = max(
                generation.max_finished_at, int(added_games["finished_at"][-1])
            )
            games = games[len(added_games) :]
        self._drop_earliest_generations(retained_count)

    def _drop_earliest_generations(self, retained_count: int) -> None:
        """Drop complete generations, earliest first, while `retained_count` fingerprints remain."""
        remaining_count = sum(len(generation.fingerprints) for generation in self._generations)
        for generation in sorted(self._generations[:-1], key=lambda item: item.max_finished_at):
            remaining_count -= len(generation.fingerprints)
            if remaining_count < retained_count:
                return
            self._generations.remove(generation)
            self.horizon = max(self.horizon, generation.max_finished_at)

    def export_state(self) -> dict[str, StructuredArray]:
        return {
            "totals": np.array([(self.horizon, self.is_window_short)], FINGERPRINT_TOTALS_DTYPE),
            "pinned": self.pinned_fingerprints,
            "max_finished_at": np.array(
                [generation.max_finished_at for generation in self._generations], np.int64
            ),
            **{
                format_generation_name(index): generation.fingerprints
                for index, generation in enumerate(self._generations)
            },
        }

    @staticmethod
    def from_state(tables: dict[str, StructuredArray]) -> GameFingerprints:
        fingerprints = GameFingerprints(MIN_TIMESTAMP)
        fingerprints.horizon, fingerprints.is_window_short = tables["totals"].item()
        fingerprints.pin_fingerprints(tables["pinned"])
        fingerprints._generations = [
            _Generation(tables[format_generation_name(index)], max_finished_at)
            for index, max_finished_at in enumerate(tables["max_finished_at"].tolist())
        ]
        return fingerprints


def format_generation_name(index: int) -> str:
    """Return the stored table name of the generation at `index`."""
    return f"generation {index}"


@kernel
def _merge_games(
    fingerprints: StructuredArray,
    games: StructuredArray,
    key_order: IntArray,
    merged: StructuredArray,
) -> None:
    """Fill `merged` with `fingerprints` and `games[key_order]`, which are both sorted by key."""
    row = 0
    for position in range(len(key_order)):
        game = games[key_order[position]]
        while row < len(fingerprints) and fingerprints[row].key <= game.key:
            _copy_fingerprint(fingerprints[row], merged[row + position])
            row += 1
        _copy_fingerprint(game, merged[row + position])
    for remaining_row in range(row, len(fingerprints)):
        _copy_fingerprint(fingerprints[remaining_row], merged[remaining_row + len(key_order)])


@kernel
def _search_generation(
    fingerprints: StructuredArray, searched_indices: IntArray, matches: StructuredArray
) -> None:
    """Look up the keys of `matches[searched_indices]` by interpolation search, and fill them in.

    Keys are hashes, so they are uniformly distributed. `fingerprints` must not be empty.
    """
    last_row, rows_per_key = len(fingerprints) - 1, len(fingerprints) / 2.0**64
    for index in searched_indices:
        key = matches[index].key
        row = min(int(key * rows_per_key), last_row)
        for _ in range(_INTERPOLATION_STEP_COUNT):
            row += int((float(key) - float(fingerprints[row].key)) * rows_per_key)
            row = min(max(row, 0), last_row)
        while row > 0 and fingerprints[row].key > key:
            row -= 1
        while row < last_row and fingerprints[row].key < key:
            row += 1
        if fingerprints[row].key == key:
            _copy_fingerprint(fingerprints[row], matches[index])


@kernel
def _search_pinned(pinned: StructuredArray, slots: HashArray, matches: StructuredArray) -> None:
    for index in range(len(matches)):
        row = get_slot_row(slots, find_slot(pinned, slots, matches[index].key))
        if row >= 0:
            _copy_fingerprint(pinned[row], matches[index])


@kernel
def _insert_pinned(
    pinned: StructuredArray, slots: HashArray, pinned_count: int, fingerprints: StructuredArray
) -> int:
    """Append those of `fingerprints` that `pinned` lacks, and return the new `pinned_count`."""
    for index in range(len(fingerprints)):
        slot = find_slot(pinned, slots, fingerprints[index].key)
        if get_slot_row(slots, slot) < 0:
            _copy_fingerprint(fingerprints[index], pinned[pinned_count])
            set_slot(slots, slot, fingerprints[index].key, pinned_count)
            pinned_count += 1
    return pinned_count


@inline_function
def _copy_fingerprint(source: StructuredRow, target: StructuredRow) -> None:
    target.key, target.content, target.verdict = source.key, source.content, source.verdict
