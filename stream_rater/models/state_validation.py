"""Validation of the values in a model's untrusted tables, so that later ratings stay finite.

The ranges are wider than any state that games and commands produce, and narrow enough that the
algorithms neither overflow nor divide by zero. They are keyed by stored field names, which the
dtypes of the models describe.
"""

import math

import numpy as np

from stream_rater.columnar.value_ranges import ValueRange, validate_fields, validate_range
from stream_rater.jit.array_types import StructuredArray
from stream_rater.models.adaptive.parameters import FORECAST_SLOPE
from stream_rater.models.adaptive.scale_anchor import FULL_DISCOUNT, INHERITED_ORIGIN
from stream_rater.models.kernels.rating_scale import MAX_PUBLISHED_RATING

RATING_RANGE = ValueRange(-MAX_PUBLISHED_RATING, MAX_PUBLISHED_RATING)
DEVIATION_RANGE = ValueRange(0, 1e6)
COUNT_RANGE = ValueRange(0, 1e18)

_MAX_DAY_COUNT = 4_000_000
"""More than the number of days in the years 1 to 9999."""
SKILL_RANGE = ValueRange(-1e9, 1e9)
"""The range of a skill in logits, and of its gradient."""
_MIN_VARIANCE, _MAX_VARIANCE = 1e-30, 1e6
_COVARIANCE_TOLERANCE = 1e-9

_PLAYER_RANGES = {
    "rating": RATING_RANGE,
    "peak": RATING_RANGE,
    "deviation": DEVIATION_RANGE,
    "games_known": COUNT_RANGE,
    "recent_games": COUNT_RANGE,
    "day": ValueRange(0, _MAX_DAY_COUNT),
    "origin": ValueRange(0, INHERITED_ORIGIN),
    "discount": ValueRange(0, FULL_DISCOUNT),
    "drift": ValueRange(0, 1),
    "variance": ValueRange(0, _MAX_VARIANCE),
    "variance.value": ValueRange(_MIN_VARIANCE, _MAX_VARIANCE, unset_value=0),
    "variance.slopes": SKILL_RANGE,
    "mean.value": SKILL_RANGE,
    "mean.slopes": SKILL_RANGE,
}
_RATING_SCALE_RANGES = {
    "players": COUNT_RANGE,
    "placed": COUNT_RANGE,
    # The mean of ratings at the limit can exceed it by a rounding error.
    "imported_mean": ValueRange(-MAX_PUBLISHED_RATING - 1, MAX_PUBLISHED_RATING + 1, math.nan),
}
_ADAPTIVE_POOL_RANGES = {
    "belief.covariance": ValueRange(-10, 10),
    "belief.mean": ValueRange(-50, 50),
    "belief.pending": ValueRange(-1e6, 1e6),
    "belief.pending_games": COUNT_RANGE,
    "belief.positives": ValueRange(1e-15, _MAX_VARIANCE),
    "belief.games": COUNT_RANGE,
    "anchor.weight": ValueRange(-1e-3, 1e18),  # A sum near 0 can be negative by a rounding error.
    "anchor.level.value": SKILL_RANGE,
    "anchor.level.slopes": SKILL_RANGE,
    "anchor.day": ValueRange(0, _MAX_DAY_COUNT),
    "anchor.cluster_votes": COUNT_RANGE,
    "anchor.recent_bot_games": COUNT_RANGE,
    "margins.square": ValueRange(0, 1e40),
    "margins.count": COUNT_RANGE,
    "margins.pending_squares": ValueRange(0, 1e40),
    "margins.pending_count": COUNT_RANGE,
    "margins.recent_squares": ValueRange(0, 1e40),
    "margins.recent_count": COUNT_RANGE,
    "margins.implausible_count": COUNT_RANGE,
    "typical_values.activity": COUNT_RANGE,
    "typical_values.streakiness": COUNT_RANGE,
    "typical_values.weight": COUNT_RANGE,
    "shrinkage.actual": ValueRange(-1e18, 1e18),
    "shrinkage.expected": COUNT_RANGE,
    "shrinkage.fraction": ValueRange(0, 1),
    "learning_weight": ValueRange(0, 1),
    "date": ValueRange(-_MAX_DAY_COUNT, _MAX_DAY_COUNT, unset_value=-math.inf),
    "recent_games": COUNT_RANGE,
    "fewest_games": COUNT_RANGE._replace(unset_value=math.inf),
}


def validate_model_values(tables: dict[str, StructuredArray], is_rated: StructuredArray) -> None:
    """Raise `ValueError` if `tables` have a value that could make a later rating non-finite.

    `tables` must have the dtypes and shapes of `Model.export_state`. `is_rated` has a boolean for
    each player.
    """
    players, rating_scale = tables["rows"], tables["ladder"]
    validate_fields(players, _PLAYER_RANGES)
    validate_fields(rating_scale, _RATING_SCALE_RANGES)
    # The mean rating is `total` divided by `players`, which counts every row that is not zeroed.
    is_counted = is_rated | (players["rating"] != 0) | (players["peak"] != 0)
    player_count_range = COUNT_RANGE._replace(minimum=int(is_counted.sum()))
    validate_range("players", rating_scale["players"], player_count_range)
    max_total = (MAX_PUBLISHED_RATING + 1) * max(1, int(rating_scale["players"][0]))
    validate_range("total", rating_scale["total"], ValueRange(-max_total, max_total))
    if "pool" in tables:
        _validate_adaptive_values(tables["pool"], players, is_rated)


def _validate_adaptive_values(
    pool: StructuredArray, players: StructuredArray, is_rated: StructuredArray
) -> None:
    validate_fields(pool, _ADAPTIVE_POOL_RANGES)
    anchor, posterior = pool["anchor"], pool["belief"]
    forecast_slopes = posterior["positives"][:, FORECAST_SLOPE]
    validate_range("belief.positives", forecast_slopes, ValueRange(0.1, 10))
    validate_range("day", players["day"], ValueRange(0, int(anchor["day"][0])))
    # A variance of 0 marks a row that has never been initialized.
    rated_variances = players["variance"]["value"][is_rated]
    validate_range("variance.value", rated_variances, ValueRange(_MIN_VARIANCE, _MAX_VARIANCE))
    # The mean skill is this sum divided by `weight`.
    max_sum = SKILL_RANGE.maximum * max(1e-3, float(anchor["weight"][0]))
    for field in ("value", "slopes"):
        sums = anchor["skills"][field]
        validate_range(f"anchor.skills.{field}", sums, ValueRange(-max_sum, max_sum))
    validate_covariance("belief.covariance", posterior["covariance"][0])


def validate_covariance(field_name: str, covariance: StructuredArray) -> None:
    # With a negative eigenvalue, each game would increase the magnitude of the covariance.
    if (
        np.abs(covariance - covariance.T).max() > _COVARIANCE_TOLERANCE
        or np.linalg.eigvalsh(covariance).min() < -_COVARIANCE_TOLERANCE
    ):
        raise ValueError(f"field {field_name!r} is not symmetric and positive semidefinite")
