"""The rule by which a published rating follows the adaptive algorithm's skill estimate."""

import math

from stream_rater.jit.array_types import StructuredRow
from stream_rater.jit.decorators import inline_function
from stream_rater.models.adaptive.player_skill import rating_to_skill
from stream_rater.models.adaptive.state import (
    get_points_per_logit,
)
from stream_rater.models.kernels.interface import (
    PlayerResult,
)

RATING_CONVERGENCE_RATE = 0.15
"""The fraction of the gap between skill estimate and published rating added to a rating delta."""
MIN_RATING_DELTA = 0.02
"""The smallest rating delta, in points, that is always visible after rounding to two decimals."""
MAX_RATING_DELTA = 400.0


@inline_function
def compute_published_rating(
    pool: StructuredRow,
    player: StructuredRow,
    result: PlayerResult,
    skill: float,
    skill_delta: float,
    variance: float,
) -> float:
    """Return the rating after a game. `skill` is from before it, and `variance` from after it."""
    points_per_logit = get_points_per_logit(pool)
    rating_gap = (skill - rating_to_skill(pool, player.rating).value) * points_per_logit
    residual = result.score - result.expected_score
    result_delta = points_per_logit * variance * result.weight * residual
    target_delta = points_per_logit * skill_delta + RATING_CONVERGENCE_RATE * rating_gap
    return float(player.rating + clamp_rating_delta(result_delta, target_delta))


@inline_function
def clamp_rating_delta(result_delta: float, target_delta: float) -> float:
    """Return `target_delta`, clamped to between a quarter and three times `result_delta`.

    `result_delta` is the rating delta of the game's result alone. Unless it is zero, the magnitude
    of the return value is also between `MIN_RATING_DELTA` and `MAX_RATING_DELTA`.

    >>> clamp_rating_delta(8, 10), clamp_rating_delta(8, -50), clamp_rating_delta(-8, -50)
    (10.0, 2.0, -24.0)
    """
    if abs(result_delta) < 1e-12:
        return 0.0
    sign = math.copysign(1.0, result_delta)
    magnitude = max(min(sign * target_delta, 3 * abs(result_delta)), abs(result_delta) / 4)
    return sign * min(max(magnitude, MIN_RATING_DELTA), MAX_RATING_DELTA)
