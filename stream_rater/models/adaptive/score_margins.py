"""The adaptive algorithm's use of the margin: the difference between two sides' `scores`.

A margin is normalized by the pool's root-mean-square (RMS) margin, which `margin_stats`, a row of
`MARGIN_STATS_DTYPE`, tracks. `comparison.score` is the result: 1, 0.5 or 0.

The RMS margin is a trimmed mean: it excludes games far above it. Such a mean cannot recover from a
wrong initial value, so it is also compared with the recent margins.
"""

import math

import numpy as np

from stream_rater.jit.array_types import FloatArray, StructuredRow
from stream_rater.jit.decorators import inline_function
from stream_rater.jit.dual_numbers import FloatOrDual, clamp_magnitude
from stream_rater.models.adaptive.parameter_filter import get_parameter
from stream_rater.models.adaptive.parameters import LINEAR_MARGIN_WEIGHT, SOFT_MARGIN_WEIGHT
from stream_rater.models.kernels.interface import PairComparison

MAX_NORMALIZED_MARGIN = 3.0
"""The largest margin that a rating update uses, in multiples of the RMS margin."""
MAX_MARGIN_SAMPLE_COUNT = 2000.0
"""The limit on the sample count of the RMS margin, so that old games lose their weight."""
OUTLIER_RATIO = 5.0
"""The multiple of the RMS margin above which a game is excluded from the RMS margin."""
IMPLAUSIBLE_RATIO = 10.0
"""The multiple of the RMS margin above which a margin is implausible."""
MAX_IMPLAUSIBLE_COUNT = 5.0
"""The count of recent implausible margins above which further ones are treated as missing.

A rare one may be real, and counts as `MAX_NORMALIZED_MARGIN`. Frequent ones are false, and would
add noise to skills even at that limit.
"""
RECENT_MARGIN_COUNT = 32
"""The number of recent games, with a margin above 0, that are compared with the RMS margin."""
MIN_SMALL_FRACTION = 0.875
"""The fraction of recent margins below a tenth of the RMS margin at which that is too high.

It is well above 1/2 because a pool can mix game modes whose scores have different units.
"""
MIN_OUTLIER_FRACTION = 0.3
"""The fraction of outliers among recent margins at which the RMS margin is too low."""
_LOGITS_PER_MARGIN = 1.6  # With this scale, the logistic curve approximates the normal CDF.

# Snapshots store these field names.
MARGIN_STATS_DTYPE = np.dtype(
    [
        ("square", "<f8"),  # The mean squared margin.
        ("count", "<f8"),  # The sample count of that mean.
        # Weighted sums over the pairs of the current game.
        ("pending_squares", "<f8"),
        ("pending_count", "<f8"),
        ("recent_squares", "<f8", (RECENT_MARGIN_COUNT,)),  # A ring buffer of mean squared margins.
        ("recent_count", "<i8"),  # The number of values ever written to that buffer.
        ("implausible_count", "<f8"),  # Decays over `MAX_MARGIN_SAMPLE_COUNT` games.
    ]
)


@inline_function
def compute_margin_residual(
    margin_stats: StructuredRow,
    posterior: StructuredRow,
    comparison: PairComparison,
    logit: FloatOrDual,
    expected_score: FloatOrDual,
) -> FloatOrDual:
    """Return a learned blend of three residuals: of the score, the soft score and the margin.

    A residual is an actual value minus its prediction. The soft score is the sigmoid of the scaled
    margin. `logit` is the log-odds of `expected_score`, and `posterior` is the current estimate of
    the learned parameters. Also adds the margin to the pending sums.
    """
    squared_margin = 0.0 if comparison.score == 0.5 else comparison.margin**2
    margin_stats.pending_squares += comparison.weight * squared_margin
    margin_stats.pending_count += comparison.weight
    if (
        margin_stats.implausible_count > MAX_IMPLAUSIBLE_COUNT
        and squared_margin > IMPLAUSIBLE_RATIO**2 * margin_stats.square
    ):
        return comparison.score - expected_score
    normalized_margin = _normalize_margin(margin_stats, squared_margin)
    margin_logit = _LOGITS_PER_MARGIN * math.copysign(normalized_margin, comparison.score - 0.5)
    soft_score_delta = 1 / (1 + math.exp(-margin_logit)) - comparison.score
    soft_weight = get_parameter(posterior, SOFT_MARGIN_WEIGHT)
    soft_residual = comparison.score + soft_weight * soft_score_delta - expected_score
    clamped_logit = clamp_magnitude(logit, _LOGITS_PER_MARGIN * MAX_NORMALIZED_MARGIN)
    # 0.25 is the sigmoid's slope at 0, which converts a difference in logits to one in score.
    linear_residual = (margin_logit - clamped_logit) * 0.25
    linear_weight = get_parameter(posterior, LINEAR_MARGIN_WEIGHT)
    return soft_residual + linear_weight * (linear_residual - soft_residual)


@inline_function
def _normalize_margin(margin_stats: StructuredRow, squared_margin: float) -> float:
    """Return the margin divided by the RMS margin, and at most `MAX_NORMALIZED_MARGIN`.

    The RMS margin includes this margin, so that it is defined in a pool's first game.
    """
    if margin_stats.square:
        squared_margin = min(squared_margin, IMPLAUSIBLE_RATIO**2 * margin_stats.square)
    mean_square = (margin_stats.square * margin_stats.count + squared_margin) / (
        margin_stats.count + 1
    )
    return (
        min(math.sqrt(squared_margin / mean_square), MAX_NORMALIZED_MARGIN) if mean_square else 0.0
    )


@inline_function
def update_margin_stats(margin_stats: StructuredRow, learning_weight: float) -> None:
    """Merge the pending sums into the mean squared margin, unless the game is an outlier."""
    if not margin_stats.pending_count:
        return
    game_square = margin_stats.pending_squares / margin_stats.pending_count
    weight = margin_stats.pending_count * learning_weight
    margin_stats.pending_squares = margin_stats.pending_count = 0.0
    if not weight:
        return
    margin_stats.implausible_count *= 1 - 1 / MAX_MARGIN_SAMPLE_COUNT
    if game_square <= OUTLIER_RATIO**2 * margin_stats.square or not margin_stats.square:
        count = margin_stats.count + weight
        margin_stats.square += (game_square - margin_stats.square) * (weight / count)
        margin_stats.count = min(count, MAX_MARGIN_SAMPLE_COUNT)
    elif game_square > IMPLAUSIBLE_RATIO**2 * margin_stats.square:
        margin_stats.implausible_count += 1
    if game_square and learning_weight > 0.5:
        index = margin_stats.recent_count % RECENT_MARGIN_COUNT
        margin_stats.recent_squares[index] = game_square
        margin_stats.recent_count += 1
        if margin_stats.count < RECENT_MARGIN_COUNT or index == RECENT_MARGIN_COUNT - 1:
            _reset_if_inconsistent(margin_stats)


@inline_function
def _reset_if_inconsistent(margin_stats: StructuredRow) -> None:
    """Restart the RMS margin from the recent margins, if they contradict it.

    That happens if the pool's first margins were outliers, or if the unit of `scores` changes.
    """
    squares = margin_stats.recent_squares
    length = min(margin_stats.recent_count, RECENT_MARGIN_COUNT)
    small_count = outlier_count = 0
    for index in range(length):
        small_count += squares[index] * IMPLAUSIBLE_RATIO**2 < margin_stats.square
        outlier_count += squares[index] > OUTLIER_RATIO**2 * margin_stats.square
    if small_count < MIN_SMALL_FRACTION * length and outlier_count < MIN_OUTLIER_FRACTION * length:
        return
    limit = OUTLIER_RATIO**2 * _find_upper_quartile(squares, length)
    total = count = 0.0
    for index in range(length):
        if squares[index] <= limit:
            total += squares[index]
            count += 1
    margin_stats.square, margin_stats.count = total / count, count
    margin_stats.implausible_count = 0.0


@inline_function
def _find_upper_quartile(values: FloatArray, length: int) -> float:
    """Return the upper quartile of `values[:length]`. Sorting a copy would allocate memory."""
    quartile = math.inf
    for index in range(length):
        rank = 0
        for other_index in range(length):
            rank += values[other_index] <= values[index]
        if rank >= 0.75 * length:
            quartile = min(quartile, values[index])
    return quartile
