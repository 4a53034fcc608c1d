"""The weight of a game in learning a pool's parameters, which bounds each player's influence.

Two statistics of a player are compared with their typical values in the pool:

- *Activity* is the decayed count of recent games.
- *Streakiness* is the mean square of a moving average of the player's standardized residuals. It is
  high if the player has long runs of results that the model does not predict, such as traded wins.
  It does not depend on the opponents, so it also finds the members of a ring.

A game has a weight of 1 unless a participant exceeds the limit on either statistic. The weight then
falls faster than the statistic rises, so more games or longer runs reduce a player's total
influence. The limits are relative, so a pool in which all players are alike learns at the full
rate. The weight depends only on earlier games, so it does not bias the estimates of a correct
model. It does not apply to the updates of skills. It is 0 if a participant has a rating that
`anchor_outliers.py` excludes from the scale.

`pool` is a row of `POOL_STATE_DTYPE`, and `player` is a row of `PLAYER_STATE_DTYPE`.
"""

import math

import numpy as np

from stream_rater.jit.array_types import StructuredRow
from stream_rater.jit.decorators import inline_function
from stream_rater.jit.simd import Vector, load_vector
from stream_rater.models.kernels.interface import Evidence

MAX_ACTIVITY_RATIO = 2.5
ACTIVITY_TOLERANCE = 5.0
"""The game count that is added to the activity limit, because small counts are noisy."""
MAX_STREAKINESS_RATIO = 1.8
TYPICAL_VALUE_WINDOW = 200.0
"""The time constant of the pool's typical values, in games of weight 1."""

_RESIDUAL_RATE = 1 / 10
_STREAKINESS_RATE = 1 / 48
_MAX_RESIDUAL = 2.0
"""The limit on a standardized residual, so that one upset is not a streak."""
_FIXED_POINT_SCALE = 8000.0
"""The stored value of 1 in a player's 16-bit fields. `_MAX_RESIDUAL` squared must fit in them."""
_INDEPENDENT_STREAKINESS = _FIXED_POINT_SCALE * _RESIDUAL_RATE / (2 - _RESIDUAL_RATE)
"""The expected streakiness of independent residuals with a variance of 1."""

# Snapshots store these field names.
STREAK_FIELDS = [("residual_mean", "<i2"), ("streakiness", "<i2")]
TYPICAL_VALUES_DTYPE = np.dtype(
    [
        # Weighted means, over recent games, of the highest value of any participant.
        ("activity", "<f8"),
        ("streakiness", "<f8"),
        ("weight", "<f8"),  # The sum of the weights, up to `TYPICAL_VALUE_WINDOW`.
    ]
)


@inline_function
def update_streakiness(player: StructuredRow, evidence: Evidence) -> None:
    """Add the standardized residual of one game's `evidence` to the player's moving averages."""
    # The information is the variance of the gradient. It is 0 for a forecast of 0 or 1.
    residual = evidence.gradient.value / math.sqrt(evidence.information.value + 1e-12)
    residual = _FIXED_POINT_SCALE * min(max(residual, -_MAX_RESIDUAL), _MAX_RESIDUAL)
    mean = player.residual_mean + _RESIDUAL_RATE * (residual - player.residual_mean)
    player.residual_mean = int(mean)
    square = mean * mean * (1 / _FIXED_POINT_SCALE)
    streakiness = player.streakiness + _STREAKINESS_RATE * (square - player.streakiness)
    player.streakiness = int(streakiness + 0.5)


@inline_function
def compute_learning_weight(pool: StructuredRow) -> float:
    """Return the weight of the current game, from 0 to 1, once its participants are prepared."""
    if pool.has_outlier:
        return 0.0
    return compute_influence_weight(pool.typical_values, pool.busiest, pool.max_streakiness)


@inline_function
def compute_influence_weight(typical: StructuredRow, activity: float, streakiness: float) -> float:
    """Return 1, or a smaller positive weight if `activity` or `streakiness` exceeds its limit."""
    weight = 1.0
    activity_limit = MAX_ACTIVITY_RATIO * typical.activity + ACTIVITY_TOLERANCE
    if activity > activity_limit:
        weight *= (activity_limit / activity) ** 2
    streakiness_limit = MAX_STREAKINESS_RATIO * max(typical.streakiness, _INDEPENDENT_STREAKINESS)
    if streakiness > streakiness_limit:
        weight *= (streakiness_limit / streakiness) ** 4
    return weight


@inline_function
def update_typical_values(pool: StructuredRow) -> None:
    """Add the current game with its learning weight, so that outliers barely raise the limits."""
    typical = pool.typical_values
    typical.weight = min(typical.weight + pool.learning_weight, TYPICAL_VALUE_WINDOW)
    # A first game of low weight must count in full: the typical values of a restored pool can be 0.
    rate = pool.learning_weight / max(typical.weight, 1e-300)
    typical.activity += rate * (pool.busiest - typical.activity)
    typical.streakiness += rate * (pool.max_streakiness - typical.streakiness)


@inline_function
def downweight_dominant_player(
    pool: StructuredRow, priors: StructuredRow, gradient: Vector
) -> Vector:
    """Scale `gradient` down if a participant has over a fifth of the pool's recent game count.

    Such a player determines the typical values, so the parameters would be fitted to that player.
    Player-independent parameters keep their full gradient. For the other parameters, it falls
    linearly to 0 at 30% of the count.
    """
    excess_games = pool.busiest - 0.2 * pool.recent_games
    if excess_games <= 1:
        return gradient
    weight = max(0.0, 1 - (excess_games - 1) / (0.1 * pool.recent_games))
    return gradient * weight + gradient * load_vector(priors.is_player_independent) * (1 - weight)
