"""The features of a batch as kernels read them, and the bounds of the game that is being rated."""

from typing import Any, NamedTuple

import numpy as np

from stream_rater.batches.game_features import FEATURE_DTYPE, GameFeatures
from stream_rater.columnar.string_array import StringArray
from stream_rater.jit.array_types import ByteArray, HashArray, IntArray, StructuredArray
from stream_rater.jit.decorators import inline_function
from stream_rater.models.features.tables import FeatureTables
from stream_rater.models.features.vocabulary import add_term, compute_term_key, find_term


class FeatureInput(NamedTuple):
    """The columns of `GameFeatures`, with the hashes of its strings."""

    offsets: IntArray
    rows: StructuredArray
    keys: StringArray
    values: StringArray
    key_hashes: HashArray
    value_hashes: HashArray


def build_feature_input(features: GameFeatures) -> FeatureInput:
    # Stats have no values, and only features with a value read `value_hashes`.
    values = features.values if len(features.values.data) else _NO_STRINGS
    return FeatureInput(*features, features.keys.compute_hashes(), values.compute_hashes())


_NO_STRINGS = StringArray(np.zeros(0, np.uint8), np.zeros(1, np.int64))
NO_FEATURES = FeatureInput(
    np.zeros(0, np.int64),
    np.zeros(0, FEATURE_DTYPE),
    _NO_STRINGS,
    _NO_STRINGS,
    np.zeros(0, np.uint64),
    np.zeros(0, np.uint64),
)
"""The input of a batch without features. It has no offsets, whatever the number of games."""


class CurrentGame(NamedTuple):
    number: int
    date: float
    """In days since 1970."""
    first_feature: int
    feature_end: int
    participant_count: int
    side_count: int
    key_count: int
    parameter_count: int
    """This count and `key_count` exclude the terms that this game adds."""
    max_term_count: int
    player_stat_information: float
    is_preview: bool
    """If true, only the players' rows and the skill gradients may be modified."""


@inline_function
def find_or_add_term(
    tables: FeatureTables,
    game: CurrentGame,
    kind: int,
    parent: Any,
    name_hash: Any,
    name: ByteArray,
) -> int:
    """Return the term's row, or -1 if it is not tracked."""
    key = compute_term_key(kind, parent, name_hash)
    row = find_term(tables, key)
    if row >= 0:
        # The kind bounds the indices in a term, and a rebuild archive could give it any key.
        return row if tables.terms[row].kind == kind else -1
    if game.is_preview:
        return -1
    return add_term(tables, game.max_term_count, kind, key, parent, name)
