"""A batch of valid games, stored as columns.

A game has sides, and a side has one participant per player. Every kind of game, from a duel to a
free-for-all of teams, has this structure.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream_rater.batches.game_features import GameFeatures
from stream_rater.columnar.ragged import concatenate_offsets, take_lists
from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.structured_arrays import concatenate_structured_arrays
from stream_rater.jit.array_types import IntArray, StructuredArray
from stream_rater.jit.decorators import inline_function

MICROSECONDS_PER_DAY = 86_400_000_000
NEUTRAL_UNSPECIFIED = -1

GAME_ATTRIBUTES_DTYPE = np.dtype(
    [
        ("finished_at", "<i8"),  # epoch microseconds
        ("source_offset", "<i8"),  # Kafka offset or line number; an input index while decoding
        ("source_partition", "<i4"),  # Kafka partition or file index
        ("neutral", "i1"),  # 1, 0 or NEUTRAL_UNSPECIFIED
        ("rated", "?"),
        ("rate_if_late", "?"),
    ]
)
SIDE_DTYPE = np.dtype([("rank", "<i4"), ("score", "<f8")])  # A missing score is NaN.
# A missing prior rating is NaN.
PARTICIPANT_DTYPE = np.dtype([("share", "<f8"), ("prior_rating", "<f8")])


class GameBatch(NamedTuple):
    """Games as two levels of ragged arrays.

    `side_offsets` maps each game to its range of `sides`, and `participant_offsets` maps each side
    to its range of `participants` and `player_ids`.
    """

    game_ids: StringArray
    pool_names: StringArray
    game_attributes: StructuredArray
    side_offsets: IntArray
    sides: StructuredArray
    participant_offsets: IntArray
    participants: StructuredArray
    player_ids: StringArray
    features: GameFeatures | None = None
    """The games' `context`, `attributes`, `stats` and `parties`, or None if no game has any."""

    @property
    def game_count(self) -> int:
        return len(self.game_attributes)

    @property
    def game_participant_offsets(self) -> IntArray:
        """The offsets of each game's participants."""
        return self.participant_offsets.take(self.side_offsets)

    def without_features(self) -> GameBatch:
        """Return the batch as the one type for which kernels are compiled."""
        return self if self.features is None else self._replace(features=None)

    def take(self, game_indices: IntArray) -> GameBatch:
        side_offsets, side_indices = take_lists(self.side_offsets, game_indices)
        participant_offsets, participant_indices = take_lists(
            self.participant_offsets, side_indices
        )
        return GameBatch(
            self.game_ids.take(game_indices),
            self.pool_names.take(game_indices),
            self.game_attributes.take(game_indices),
            side_offsets,
            self.sides.take(side_indices),
            participant_offsets,
            self.participants.take(participant_indices),
            self.player_ids.take(participant_indices),
            self.features and self.features.take(game_indices),
        )

    @staticmethod
    def from_duels(
        game_ids: StringArray,
        pool_names: StringArray,
        game_attributes: StructuredArray,
        player_ids: StringArray,
        ranks: IntArray,
    ) -> GameBatch:
        """Return a batch of duels. `player_ids` and `ranks` have two entries per game."""
        sides = np.empty(player_ids.string_count, SIDE_DTYPE)
        participants = np.empty(player_ids.string_count, PARTICIPANT_DTYPE)
        sides["rank"], sides["score"] = ranks, np.nan
        participants["share"], participants["prior_rating"] = 1, np.nan
        offsets = np.arange(player_ids.string_count + 1)
        return GameBatch(
            game_ids,
            pool_names,
            game_attributes,
            offsets[::2].copy(),
            sides,
            offsets,
            participants,
            player_ids,
        )

    @staticmethod
    def concatenate(parts: Sequence[GameBatch]) -> GameBatch:
        if len(parts) == 1:
            return parts[0]
        features = None
        if any(part.features for part in parts):
            features = GameFeatures.concatenate(
                [part.features or GameFeatures.create_empty(part.game_count) for part in parts]
            )
        return GameBatch(
            StringArray.concatenate([part.game_ids for part in parts]),
            StringArray.concatenate([part.pool_names for part in parts]),
            concatenate_structured_arrays([part.game_attributes for part in parts]),
            concatenate_offsets([part.side_offsets for part in parts]),
            concatenate_structured_arrays([part.sides for part in parts]),
            concatenate_offsets([part.participant_offsets for part in parts]),
            concatenate_structured_arrays([part.participants for part in parts]),
            StringArray.concatenate([part.player_ids for part in parts]),
            features,
        )


@inline_function
def get_participant_range(
    side_offsets: IntArray, participant_offsets: IntArray, game_index: int
) -> range:
    return range(
        participant_offsets[side_offsets[game_index]],
        participant_offsets[side_offsets[game_index + 1]],
    )
