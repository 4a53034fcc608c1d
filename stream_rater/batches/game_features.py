"""The optional inputs of a batch's games: `context`, `attributes`, `stats` and `parties`."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from stream_rater.columnar.ragged import concatenate_offsets, take_lists
from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.structured_arrays import concatenate_structured_arrays
from stream_rater.jit.array_types import ByteArray, IntArray, StructuredArray
from stream_rater.jit.decorators import inline_function

MAX_FEATURE_STRING_BYTES = 64
"""The maximum UTF-8 length of a key or a value."""
MAX_FEATURE_PLAYERS = 256
"""The features of a game with more players are ignored."""
MAX_CONTEXT_KEYS = 16
"""The maximum number of `CONTEXT` features in one game."""
MAX_PLAYER_FEATURES = 64
"""The maximum number of features of one kind for one participant."""


class FeatureKind(IntEnum):
    """The field that a feature comes from. The ledger stores the values."""

    CONTEXT = 0
    """Has a key and a value. Its `participant` is 0."""
    ATTRIBUTE = 1
    """Has a key and a value."""
    STAT = 2
    """Has a key and a finite `number`."""
    PARTY = 3
    """Has the party's size, at least 2, as its `number`."""


FEATURE_FIELD_NAMES = ("context", "attributes", "stats", "parties")
"""The field of the game-finished event for each `FeatureKind`."""

KIND_COUNT = len(FeatureKind)
# Kernels compare these plain integers with loop indices and stored bytes.
CONTEXT_KIND, ATTRIBUTE_KIND, STAT_KIND, PARTY_KIND = map(int, FeatureKind)

FEATURE_DTYPE = np.dtype(
    [
        ("kind", "u1"),
        ("participant", "<u2"),  # An index among the game's participants.
        ("number", "<f4"),
    ]
)


class GameFeatures(NamedTuple):
    """One feature for each entry of those fields. A string that a kind does not have is empty.

    A game's features may be in any order, except that its `CONTEXT` features are sorted by key,
    and that the members of a party are consecutive.
    """

    offsets: IntArray
    """Maps each game to its range of `rows`, `keys` and `values`."""
    rows: StructuredArray
    keys: StringArray
    values: StringArray

    def compute_string_offsets(self) -> IntArray:
        """Return the cumulative bytes of the games' keys and values, starting with 0."""
        return self.keys.offsets.take(self.offsets) + self.values.offsets.take(self.offsets)

    def take(self, game_indices: IntArray) -> GameFeatures | None:
        """Return the features of the games at `game_indices`, or None if they have none."""
        return self.take_rows(*take_lists(self.offsets, game_indices))

    def take_rows(self, offsets: IntArray, row_indices: IntArray) -> GameFeatures | None:
        """Return the features at `row_indices`, which `offsets` divide into games."""
        if not len(row_indices):
            return None
        return GameFeatures(
            offsets,
            self.rows.take(row_indices),
            self.keys.take(row_indices),
            self.values.take(row_indices),
        )

    @staticmethod
    def create_empty(game_count: int) -> GameFeatures:
        strings = StringArray.from_bytes([])
        return GameFeatures(
            np.zeros(game_count + 1, np.int64), np.empty(0, FEATURE_DTYPE), strings, strings
        )

    @staticmethod
    def concatenate(parts: Sequence[GameFeatures]) -> GameFeatures:
        return GameFeatures(
            concatenate_offsets([part.offsets for part in parts]),
            concatenate_structured_arrays([part.rows for part in parts]),
            StringArray.concatenate([part.keys for part in parts]),
            StringArray.concatenate([part.values for part in parts]),
        )


@inline_function
def sorts_before(left_key: ByteArray, right_key: ByteArray) -> bool:
    """Return whether `left_key` precedes `right_key` in the order of `CONTEXT` features."""
    for index in range(min(len(left_key), len(right_key))):
        if left_key[index] != right_key[index]:
            return bool(left_key[index] < right_key[index])
    return len(left_key) < len(right_key)
