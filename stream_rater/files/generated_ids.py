"""Deterministic ids for games that have none, equal in every export that contains the game.

An id is a hash of the game's pool, timestamp, players, ranks, scores and tournament round (in PGN,
the chess file format), followed by an occurrence number. A later game of the same file with the
same hash is a rematch, and gets the next number. The service detects duplicates by id, so the hash
must never change.
"""

from collections.abc import Sequence

import numpy as np

from stream_rater.batches.game_batch import GameBatch
from stream_rater.columnar.ragged import offsets_to_lengths
from stream_rater.columnar.string_array import StringArray, mix_hash
from stream_rater.jit.array_types import HashArray, IntArray
from stream_rater.jit.decorators import kernel


class GameIdGenerator:
    """Generates the ids for one file."""

    def __init__(self) -> None:
        self.rematch_count = 0
        self._sorted_runs: list[HashArray] = []
        """All earlier hashes, as sorted runs of decreasing length.

        This takes 8 bytes per game, where a set would take 80.
        """

    def fill_missing_ids(self, games: GameBatch, id_salts: Sequence[str]) -> GameBatch:
        """Return `games` with a generated id in place of each empty id.

        `id_salts` has one string per game, such as the round, which is included in the hash.
        """
        # In a `GameBatch`, offsets are the boundaries of variable-length items, not Kafka offsets.
        missing_indices = np.flatnonzero(offsets_to_lengths(games.game_ids.offsets) == 0)
        if not len(missing_indices):
            return games
        game_hashes = StringArray.from_strings(id_salts).compute_hashes()
        _hash_games(
            games.without_features(),
            games.pool_names.compute_hashes(),
            games.player_ids.compute_hashes(),
            game_hashes,
        )
        game_hashes = game_hashes.take(missing_indices)
        earlier_counts = self._count_earlier_occurrences(game_hashes)
        self.rematch_count += int(np.count_nonzero(earlier_counts))
        hex_hashes = game_hashes.astype(">u8").tobytes().hex(" ", 8).split()
        generated_ids = [
            f"{hex_hash}-{occurrence}"
            for hex_hash, occurrence in zip(hex_hashes, (earlier_counts + 1).tolist(), strict=True)
        ]
        all_ids = StringArray.concatenate([games.game_ids, StringArray.from_strings(generated_ids)])
        id_indices = np.arange(games.game_count)
        id_indices[missing_indices] = games.game_count + np.arange(len(missing_indices))
        return games._replace(game_ids=all_ids.take(id_indices))

    def _count_earlier_occurrences(self, game_hashes: HashArray) -> IntArray:
        """Record `game_hashes`, and return how often each has occurred earlier in the file."""
        sort_order = game_hashes.argsort(kind="stable")
        new_run = game_hashes.take(sort_order)
        counts = np.arange(len(new_run)) - new_run.searchsorted(new_run)
        for run in self._sorted_runs:
            counts += run.searchsorted(new_run, "right") - run.searchsorted(new_run)
        # Merging runs of similar length keeps the number of runs logarithmic.
        while self._sorted_runs and len(self._sorted_runs[-1]) <= 2 * len(new_run):
            new_run = np.sort(np.concatenate([self._sorted_runs.pop(), new_run]), kind="stable")
        self._sorted_runs.append(new_run)
        return counts.take(sort_order.argsort())


@kernel
def _hash_games(
    games: GameBatch, pool_hashes: HashArray, player_hashes: HashArray, game_hashes: HashArray
) -> None:
    """Mix each game's content into `game_hashes`, which holds the hashes of the salts on entry.

    Players and sides are combined by addition, so their order does not matter, except for which
    side is first in a game whose `neutral` is explicitly false.
    """
    for game_index in range(len(game_hashes)):
        sides_hash = np.uint64(0)
        first_side_index = games.side_offsets[game_index]
        for side_index in range(first_side_index, games.side_offsets[game_index + 1]):
            team_hash = np.uint64(
                side_index == first_side_index and games.game_attributes[game_index].neutral == 0
            )
            for participant_index in range(
                games.participant_offsets[side_index], games.participant_offsets[side_index + 1]
            ):
                team_hash += player_hashes[participant_index]
            score = games.sides[side_index].score
            # NaN means no score. It has many bit patterns, so a constant is hashed instead.
            score_bits = np.uint64(1) if np.isnan(score) else np.float64(score).view(np.uint64)
            sides_hash += mix_hash(mix_hash(team_hash, games.sides[side_index].rank), score_bits)
        pool_and_timestamp_hash = mix_hash(
            pool_hashes[game_index], games.game_attributes[game_index].finished_at
        )
        game_hashes[game_index] = mix_hash(
            mix_hash(game_hashes[game_index], pool_and_timestamp_hash), sides_hash
        )
