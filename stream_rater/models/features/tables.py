"""The layout of the feature state of one pool, and of the temporary values of one game.

Snapshots store the field names of every dtype above `PARTICIPANT_DTYPE`. Skills are in logits.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from stream_rater.batches.game_features import (
    MAX_FEATURE_PLAYERS,
    MAX_FEATURE_STRING_BYTES,
    MAX_PLAYER_FEATURES,
)
from stream_rater.jit.array_types import FloatArray, HashArray, StructuredArray
from stream_rater.jit.dual_numbers import DUAL_DTYPE
from stream_rater.models.features.gradient_arrays import (
    compute_gradient_width,
)


class TermKind(IntEnum):
    """The kinds of name in a pool's vocabulary. Snapshots store the values."""

    KEY = 0
    """A key of `context` or of `attributes`."""
    VALUE = 1
    """A value of one key."""
    STAT = 2
    ROLE_STAT = 3
    """A stat of the players with one role."""
    VALUE_STAT = 4
    """A stat of the players with one value of any other key."""
    PARTY_SIZE = 5


MAX_KEYS = 16
MAX_PARTY_SIZE = 16
"""A larger party counts as one of this size."""
TERM_LIMITS = (MAX_KEYS, 1024, 40, 200, 8192, MAX_PARTY_SIZE - 1)
"""The maximum number of terms of each `TermKind`."""
TERM_PARAMETER_COUNTS = (3, 0, 2, 1, 0, 1)
"""The number of learned parameters that a term of each `TermKind` has."""
MAX_OFFSETS = 8_000_000
"""From this many pairs of a player and a value on, each new one replaces the oldest."""
POOL_PARAMETER_COUNT = 2
"""The number of parameters that belong to no term."""
MAX_PARAMETERS = POOL_PARAMETER_COUNT + int(np.dot(TERM_LIMITS, TERM_PARAMETER_COUNTS))

TOTALS_DTYPE = np.dtype(
    [
        ("games", "<i8"),  # Also the number of the current game, from 0.
        ("terms", "<i8"),
        ("parameters", "<i8"),
        ("offsets", "<i8"),
        ("replaced_offsets", "<i8"),
        ("player_keys", "<i8"),
        ("z_score_scale", "<f8"),  # See `stat_evidence._update_z_score_scale`.
        ("ignored", "<i8"),  # The lookups that found the vocabulary full.
        ("terms_by_kind", "<i8", (len(TermKind),)),
        ("eviction_rows", "<i8", (len(TermKind),)),  # The term of each kind that was last aged.
    ]
)
EFFECT_DTYPE = np.dtype(
    [
        # The evidence of all games, at an effect of 0.
        ("gradient", "<f4"),
        ("information", "<f4"),
        ("date", "<f4"),  # The pool's date at the last of those games.
    ]
)
MOMENTS_DTYPE = np.dtype(
    [
        # The count, the sum and the sum of squares of a stat's samples in two consecutive windows.
        ("previous", "<f8", (3,)),
        ("current", "<f8", (3,)),
        # The estimates from both windows, which stay constant during a game.
        ("mean", "<f8"),
        ("inverse_deviation", "<f8"),
    ]
)
TERM_DTYPE = np.dtype(
    [
        ("key", "<u8"),  # The hash of the name and `parent`.
        # For a key, its `FeatureKind`. For a value, or a stat with one, the `key` of its owner.
        ("parent", "<u8"),
        ("last_game", "<i8"),
        ("last_aging_game", "<i8"),
        ("game_count", "<i8"),
        ("player_count", "<i8"),  # For a value, the number of offsets that were created.
        ("moments", MOMENTS_DTYPE),
        ("effect", EFFECT_DTYPE),  # Of an attribute's value, on every player.
        ("first_parameter", "<i4"),
        ("ordinal", "<i4"),  # The index among the terms of its kind.
        ("frequency", "<i2"),
        ("kind", "u1"),
        ("name_length", "u1"),
        ("name", "u1", (MAX_FEATURE_STRING_BYTES,)),
    ]
)
PARAMETER_DTYPE = np.dtype([("mean", "<f8"), ("game_count", "<f8"), ("kind", "<i8")])
PLAYER_DTYPE = np.dtype(
    [
        ("linearization_point", "<f8"),  # The parameters times the player's skill gradient.
        ("key", "<u4"),  # Identifies the player in `offsets`. 0 until their first game.
        ("game_count", "<f4"),
        # The skill's mean minus its mean by results alone, and the reverse for its variance.
        ("mean_gain", "<f4"),
        ("variance_reduction", "<f4"),
        # The gradient of the skill's variance with respect to the pool's own parameters.
        ("variance_gradient", "<f4", (POOL_PARAMETER_COUNT,)),
    ]
)
OFFSET_DTYPE = np.dtype(
    [
        ("key", "<u8"),  # The hash of the player's key and the value's row.
        ("player_key", "<u4"),
        ("value_key", "<u4"),  # Shows whether another value has since taken that row.
        ("game_count", "<f4"),
        ("effect", EFFECT_DTYPE),
    ]
)

_PLAYER_VALUE_DTYPE = np.dtype(
    [
        ("term_row", "i8"),  # -1 if the participant has no tracked value of the key.
        ("first_parameter", "i8"),  # That of the key.
        ("offset_row", "i8"),
        ("offset", "f8"),
        ("offset_variance", "f8"),
        ("effect", "f8"),
        ("offset_prior_variance", "f8"),
        ("effect_prior_variance", "f8"),
        ("is_attribute", "?"),
        ("is_role", "?"),
    ],
    align=True,
)
PARTICIPANT_DTYPE = np.dtype(
    [
        ("player_row", "u4"),  # Unsigned indices skip numba's check for negative indices.
        ("side", "u4"),
        ("weight", "f8"),  # The coefficient of the player's skill in the side's.
        ("is_fixed", "?"),
        ("can_have_stats", "?"),
        ("has_stats", "?"),
        # Sums over `values`.
        ("offset", "f8"),
        ("offset_variance", "f8"),
        ("performance", "f8"),  # The weighted sum of the standardized stats.
        ("stat_gain", "f8"),  # The change in skill per unit of `performance`.
        ("values", _PLAYER_VALUE_DTYPE, (MAX_KEYS,)),  # By the key's ordinal.
    ],
    align=True,
)
SIDE_DTYPE = np.dtype(
    [
        ("stat_player_count", "i8"),
        ("stat_player_fraction", "f8"),  # The inverse of that count.
        # Means over the players with stats. The performances use different weights.
        ("mean_skill", DUAL_DTYPE),
        ("player_performance", "f8"),
        ("side_performance", "f8"),
        ("skill_difference", "f8"),  # From the mean of the other sides.
        ("attenuation", "f8"),  # The factor by which uncertainty reduces that in a forecast.
        # The evidence on a constant that is added to the side's skill.
        ("constant_gradient", "f8"),
        ("constant_information", "f8"),
        # As in `PLAYER_DTYPE`, for the side's skill. The gain includes the players' offsets.
        ("mean_gain", "f8"),
        ("variance_reduction", "f8"),
    ]
)
ATTRIBUTE_SUMS_DTYPE = np.dtype(
    [
        # The last side that has the value, or -1, and the sum of its players' weights with it.
        ("side", "i8"),
        ("weight", "f8"),
        # Sums over the sides, of their evidence times a power of that weight.
        ("gradient", "f8"),
        ("weighted_information", "f8"),
        ("square_weighted_information", "f8"),
    ]
)
STAT_DTYPE = np.dtype(
    [("z_score", "f8"), ("stat_parameter", "u4"), ("role_parameter", "i8"), ("participant", "u4")]
)


class FeatureTables(NamedTuple):
    """The feature state of one pool. `totals` has one row, and counts the rows of the others."""

    totals: StructuredArray
    terms: StructuredArray
    term_slots: HashArray
    parameters: StructuredArray
    covariance_reduction: FloatArray
    """The parameters' prior covariance minus their posterior covariance."""
    players: StructuredArray
    skill_gradients: StructuredArray
    """The derivative of each player's skill with respect to each parameter, as float32."""
    offsets: StructuredArray
    """A row for each player and each value that they have played with."""
    offset_slots: HashArray


class Workspace(NamedTuple):
    """The temporary values of one game. The gradients have one column for each parameter."""

    participants: StructuredArray
    sides: StructuredArray
    stats: StructuredArray
    attribute_sums: StructuredArray
    """By the value's ordinal."""
    side_skill_gradients: FloatArray
    side_performance_gradients: FloatArray
    teammate_gradients: FloatArray
    """Of the baseline against which a side's players are compared."""
    parameter_means: FloatArray
    vectors: FloatArray
    """Two rows for any use within one function."""


def create_workspace() -> Workspace:
    width = compute_gradient_width(MAX_PARAMETERS)
    side_shape = MAX_FEATURE_PLAYERS, width
    return Workspace(
        np.zeros(MAX_FEATURE_PLAYERS, PARTICIPANT_DTYPE),
        np.zeros(MAX_FEATURE_PLAYERS, SIDE_DTYPE),
        np.zeros(MAX_FEATURE_PLAYERS * MAX_PLAYER_FEATURES, STAT_DTYPE),
        np.zeros(TERM_LIMITS[TermKind.VALUE], ATTRIBUTE_SUMS_DTYPE),
        np.zeros(side_shape),
        np.zeros(side_shape),
        np.zeros(side_shape),
        np.zeros(width),
        np.zeros((2, width)),
    )
