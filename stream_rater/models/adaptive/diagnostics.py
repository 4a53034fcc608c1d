"""Conversions of the adaptive algorithm's state into rating points, for reports and queries.

`pool` is a row of `state.POOL_STATE_DTYPE`. Among its stored field names, `belief` is the
posterior of the parameters, `positives` is exp(mean) of the log-scale parameters, `homes` is the
weighted sum of the anchor ratings, and `slopes` is a gradient.
"""

import math

import numpy as np

from stream_rater.jit.array_types import FloatArray, StructuredArray, StructuredRow
from stream_rater.models.adaptive.parameters import (
    DRIFT_PER_DAY,
    DRIFT_PER_GAME,
    EARLY_IMPROVEMENT,
    FIRST_SIDE_ADVANTAGE,
    FORECAST_SLOPE,
    INACTIVITY_DECAY,
    LATE_IMPROVEMENT,
    LINEAR_MARGIN_WEIGHT,
    MEAN_REVERSION,
    NEWCOMER_SKILL_GAP,
    NEWCOMER_VARIANCE,
    PAIRING_EFFECT,
    PRACTICE_EFFECT,
    SOFT_MARGIN_WEIGHT,
    TEAM_SIZE_EFFECT,
    UNCERTAINTY_DISCOUNT,
)
from stream_rater.models.adaptive.scale_anchor import compute_anchor_means
from stream_rater.models.kernels.interface import POINTS_PER_LOGIT

_MAX_IDLE_DEVIATION = 350.0
_FIRST_GAME_NUMBERS = np.arange(1, 101)
"""`improvement` is the total skill gain over these games, by the formula in algorithm.py."""


def describe_parameters(pool: StructuredRow) -> dict[str, float]:
    """Return the learned parameters, with the public names and the units of docs/models.md."""
    means, exp_means = pool["belief"]["mean"], pool["belief"]["positives"]
    points_per_logit = read_points_per_logit(pool)
    early_improvements = means[EARLY_IMPROVEMENT] / (_FIRST_GAME_NUMBERS + 2)
    late_improvements = means[LATE_IMPROVEMENT] / (_FIRST_GAME_NUMBERS + 30)
    values = {
        "newcomer_deviation": points_per_logit * math.sqrt(exp_means[NEWCOMER_VARIANCE]),
        "drift_per_game": points_per_logit * math.sqrt(exp_means[DRIFT_PER_GAME]),
        "drift_per_root_day": points_per_logit * math.sqrt(exp_means[DRIFT_PER_DAY]),
        "entry_gap": points_per_logit * means[NEWCOMER_SKILL_GAP],
        "improvement": points_per_logit * (early_improvements + late_improvements).sum(),
        "rust": points_per_logit * means[INACTIVITY_DECAY],
        "reversion": means[MEAN_REVERSION],
        # The effect of doubling 1 + recent games.
        "practice": points_per_logit * means[PRACTICE_EFFECT] * math.log(2),
        "advantage": points_per_logit * means[FIRST_SIDE_ADVANTAGE],
        # The advantage of six players over five.
        "team_size": points_per_logit * means[TEAM_SIZE_EFFECT] * math.log(6 / 5),
        "doubt": means[UNCERTAINTY_DISCOUNT],
        "pairing": means[PAIRING_EFFECT],
        "margin_weight": 1 - (1 - means[SOFT_MARGIN_WEIGHT]) * (1 - means[LINEAR_MARGIN_WEIGHT]),
        "slope": exp_means[FORECAST_SLOPE],
        "shrinkage": pool["shrinkage"]["fraction"],
    }
    return {name: float(value) for name, value in values.items()}


def compute_skill_ratings(pool: StructuredRow, players: StructuredArray) -> FloatArray:
    """Return the skill estimates of `players` in points, corrected to the current parameters."""
    if not len(players):
        return np.empty(0)
    anchor, duals = pool["anchor"], players["mean"]
    # `mean_seen` is the dot product of the gradient and the parameters when the row was written,
    # so this is a first-order correction for the change in the parameters since then.
    skills = duals["value"] + duals["slopes"] @ pool["belief"]["mean"] - players["mean_seen"]
    mean_skill, mean_anchor_rating = compute_anchor_means(anchor)
    return np.asarray(mean_anchor_rating + read_points_per_logit(pool) * (skills - mean_skill))


def add_idle_drift(
    pool: StructuredRow, deviations: StructuredArray, idle_days: FloatArray | float
) -> FloatArray:
    """Return `deviations` after `idle_days`. Drift raises none above `_MAX_IDLE_DEVIATION`."""
    deviations = deviations.astype(float)
    variance_per_day = read_points_per_logit(pool) ** 2 * pool["belief"]["positives"][DRIFT_PER_DAY]
    idle_deviations = np.sqrt(deviations**2 + variance_per_day * idle_days)
    return np.asarray(np.minimum(idle_deviations, np.maximum(deviations, _MAX_IDLE_DEVIATION)))


def read_points_per_logit(pool: StructuredRow) -> float:
    return float(POINTS_PER_LOGIT * pool["belief"]["positives"][FORECAST_SLOPE])
