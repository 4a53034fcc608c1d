"""A batch of games together with the ratings and predictions that their file gives for them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stream_rater.batches.game_batch import GameBatch
from stream_rater.columnar.ragged import get_list_indices, take_lists
from stream_rater.columnar.structured_arrays import concatenate_structured_arrays
from stream_rater.jit.array_types import IntArray, StructuredArray

REFERENCE_DTYPE = np.dtype([("rating", "f8"), ("expected", "f8")])  # NaN where the file has none
TARGET_CHUNK_GAME_COUNT = 1 << 13
"""The approximate number of games that are rated per call.

Smaller chunks cause more CPU cache misses, and larger ones need newly allocated memory.
"""


class GameChunk(NamedTuple):
    games: GameBatch
    """`source_partition` holds the index of a game's file, and `source_offset` its line number."""
    reference_values: StructuredArray
    """One row per side: its pre-game rating and its expected score, as given by the file.

    `expected` is set only for the first side of a game with two sides.
    """

    @staticmethod
    def from_games(games: GameBatch) -> GameChunk:
        """Return a chunk of `games` whose reference values are all NaN."""
        return GameChunk(games, np.full(2 * len(games.sides), np.nan).view(REFERENCE_DTYPE))

    @staticmethod
    def concatenate(chunks: Sequence[GameChunk]) -> GameChunk:
        if len(chunks) == 1:
            return chunks[0]
        batches, reference_arrays = zip(*chunks, strict=True)
        return GameChunk(
            GameBatch.concatenate(batches), concatenate_structured_arrays(reference_arrays)
        )

    def take(self, game_indices: IntArray) -> GameChunk:
        _, side_indices = take_lists(self.games.side_offsets, game_indices)
        return GameChunk(self.games.take(game_indices), self.reference_values.take(side_indices))

    def slice_games(self, start: int, stop: int) -> GameChunk:
        return self if stop - start == self.games.game_count else self.take(np.arange(start, stop))

    def with_prior_ratings(self) -> GameChunk:
        """Return a copy in which each missing `prior_rating` is the side's reference rating."""
        participants = self.games.participants.copy()
        reference_ratings = self.reference_values["rating"].take(
            get_list_indices(self.games.participant_offsets)
        )
        prior_ratings = participants["prior_rating"]
        np.copyto(prior_ratings, reference_ratings, where=np.isnan(prior_ratings))
        return self._replace(games=self.games._replace(participants=participants))


def coalesce_chunks(chunks: Iterable[GameChunk]) -> Iterator[GameChunk]:
    """Concatenate consecutive chunks until they have at least `TARGET_CHUNK_GAME_COUNT` games."""
    pending_chunks, game_count = [], 0
    for chunk in chunks:
        pending_chunks.append(chunk)
        game_count += chunk.games.game_count
        if game_count >= TARGET_CHUNK_GAME_COUNT:
            yield GameChunk.concatenate(pending_chunks)
            pending_chunks, game_count = [], 0
    if game_count:
        yield GameChunk.concatenate(pending_chunks)
