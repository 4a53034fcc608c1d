"""The shrinkage of forecasts towards 1/2 in a pool whose results do not depend on skill.

The parameter filter needs thousands of games to learn that skills are nearly equal. Until then, its
forecasts follow noise. The *calibration slope* detects this much sooner: it is the regression
coefficient of the results on the forecasts, which is 1 if they are calibrated and 0 if they carry
no information. A forecast's logit is multiplied by a factor that rises with that slope.

`sums` is a row of `SHRINKAGE_DTYPE`. Shrinkage does not affect the estimates of skills or
parameters.
"""

import numpy as np

from stream_rater.jit.array_types import StructuredRow
from stream_rater.jit.decorators import inline_function

PRIOR_INFORMATION = 6.0
"""The weight of the prior slope of 1: that of about 25 calibrated forecasts of 73%."""
MAX_INFORMATION = 200.0
"""The limit on the weight of past games, so that the slope follows a change in the pool."""
NO_SKILL_SLOPE = 0.3
FULL_SKILL_SLOPE = 0.7
"""The slope from which forecasts are unchanged. It is below 1 because the estimate is noisy."""
MAX_SHRINKAGE = 0.95
"""Below 1, so that a forecast always shows which side is the favourite."""
_MAX_LOGIT = 2.0
"""The limit on a logit as a regression weight, so that one mistyped rating has little effect."""

# Snapshots store these field names. For a forecast p with the logit z, and the actual score y:
SHRINKAGE_DTYPE = np.dtype(
    [
        ("actual", "<f8"),  # The weighted sum of z·(y - 1/2).
        ("expected", "<f8"),  # The weighted sum of z·(p - 1/2).
        ("fraction", "<f8"),  # The fraction that is removed from each logit of the next game.
    ]
)


@inline_function
def record_forecast(
    sums: StructuredRow, logit: float, forecast: float, score: float, weight: float
) -> None:
    """Add a `forecast` without shrinkage, whose log-odds are `logit`, and the actual `score`."""
    weight *= min(max(logit, -_MAX_LOGIT), _MAX_LOGIT)
    sums.actual += weight * (score - 0.5)
    sums.expected += weight * (forecast - 0.5)


@inline_function
def update_shrinkage(sums: StructuredRow) -> None:
    """Recompute `sums.fraction`. Call it between games, so that no forecast uses its own result."""
    if sums.expected > MAX_INFORMATION:
        sums.actual *= MAX_INFORMATION / sums.expected
        sums.expected = MAX_INFORMATION
    slope = (sums.actual + PRIOR_INFORMATION) / (sums.expected + PRIOR_INFORMATION)
    fraction = (FULL_SKILL_SLOPE - slope) * (1 / (FULL_SKILL_SLOPE - NO_SKILL_SLOPE))
    sums.fraction = min(max(fraction, 0.0), MAX_SHRINKAGE)
