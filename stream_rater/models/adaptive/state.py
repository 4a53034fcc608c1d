"""The layout of the adaptive algorithm's stored state."""

import numpy as np

from stream_rater.jit.array_types import StructuredRow
from stream_rater.jit.decorators import inline_function
from stream_rater.jit.dual_numbers import (
    COMPACT_DUAL_DTYPE,
)
from stream_rater.models.adaptive.forecast_shrinkage import SHRINKAGE_DTYPE
from stream_rater.models.adaptive.learning_weight import STREAK_FIELDS, TYPICAL_VALUES_DTYPE
from stream_rater.models.adaptive.parameter_filter import (
    POSTERIOR_DTYPE,
)
from stream_rater.models.adaptive.parameters import (
    FORECAST_SLOPE,
)
from stream_rater.models.adaptive.scale_anchor import (
    ANCHOR_DTYPE,
)
from stream_rater.models.adaptive.score_margins import (
    MARGIN_STATS_DTYPE,
)
from stream_rater.models.kernels.interface import (
    COMMON_PLAYER_FIELDS,
    POINTS_PER_LOGIT,
)

# Snapshots store the field names of the next two dtypes. A dual number's subfield
# `slopes` is its gradient with respect to the learned parameters.
PLAYER_STATE_DTYPE = np.dtype(
    [
        *COMMON_PLAYER_FIELDS,
        ("mean", COMPACT_DUAL_DTYPE),
        ("variance", COMPACT_DUAL_DTYPE),
        # The linearization point: the dot product of the parameters with the gradient of `mean`,
        # and with the gradient of `variance`, when the row was written.
        ("mean_seen", "<f8"),
        ("variance_seen", "<f8"),
        ("home", "<f8"),  # The anchor rating; see scale_anchor.py.
        ("day", "<i4"),  # The anchor's `day` on which the player last had a weight of 1.
        ("deviation", "<f4"),  # In points.
        # The game count equivalent to the deviation passed to `initialize_from_rating`, or 0.
        # It is a lower bound on the game count in `apply_time_drift`.
        ("games_known", "<f4"),
        ("recent_games", "<f4"),  # An exponentially decayed game count.
        *STREAK_FIELDS,
        # Where the anchor rating came from, and by how much its weight is reduced.
        ("origin", "<u2"),
        ("discount", "<u2"),
    ]
)
POOL_STATE_DTYPE = np.dtype(
    [
        ("belief", POSTERIOR_DTYPE),  # The posterior of the parameters.
        ("anchor", ANCHOR_DTYPE),
        ("margins", MARGIN_STATS_DTYPE),
        ("typical_values", TYPICAL_VALUES_DTYPE),
        ("shrinkage", SHRINKAGE_DTYPE),
        ("date", "<f8"),  # The date of the latest game, in days since 1970.
        ("recent_games", "<f8"),  # The sum of the players' `recent_games`.
        # The remaining fields describe the current game.
        ("busiest", "<f8"),  # The highest `recent_games` of any participant.
        ("fewest_games", "<f8"),  # The lowest game count of any participant.
        ("has_bot", "<i8"),
        ("max_streakiness", "<f8"),  # The highest `streakiness` of any participant.
        ("learning_weight", "<f8"),  # From 0 to 1. Valid from `update_pool_means` on.
        ("has_outlier", "<i8"),  # Whether a participant has no weight in the anchor.
    ]
)


@inline_function
def get_points_per_logit(pool: StructuredRow) -> float:
    # The stored field `positives` holds exp(mean) of each log-scale parameter.
    return float(POINTS_PER_LOGIT * pool.belief.positives[FORECAST_SLOPE])
