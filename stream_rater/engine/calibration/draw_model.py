"""The probability of a draw, for any model's expected score, with one learned parameter a pool.

In Davidson's model, draw = v * sqrt(win * loss), where v is the draw parameter. Here it divides an
expected score into the three results, so that win + draw / 2 equals that score.

Source: Davidson, "On Extending the Bradley-Terry Model to Accommodate Ties in Paired Comparison
Experiments" (1970).

`draw_sums` is the state: two sums over the scored pairs of sides, which decay exponentially. The
first counts the draws. The second sums sqrt(win * loss) / (win + loss) over the decisive pairs, so
its expectation is the sum of sqrt(win * loss) over all pairs. Their ratio estimates v.
"""

import math

import numpy as np

from stream_rater.jit.array_types import FloatArray
from stream_rater.jit.decorators import inline_function

DRAW_MEMORY_GAMES = 500
"""The time constant of the decay of `draw_sums`."""
# Added to `draw_sums`, so that no result is impossible. They weigh as much as two even games.
_PRIOR_DRAWS, _PRIOR_GEOMETRIC_MEANS = 0.1, 1.0
# Snapshots store the array, so the indices cannot change.
_DRAWS, _GEOMETRIC_MEANS = range(2)


def create_draw_sums(
    game_count: float = 0, draw_rate: float = 0, score_variance: float = 0.25
) -> FloatArray:
    """Return the state after `game_count` games with `draw_rate`.

    `score_variance` is the mean of p(1 - p) over their expected scores p.

    >>> round(get_draw_parameter(create_draw_sums(10_000, draw_rate=0.5)), 2)
    1.98
    """
    win_times_loss = max(0.0, score_variance - draw_rate / 2 + draw_rate**2 / 4)
    weight = min(game_count, DRAW_MEMORY_GAMES)
    return np.array([weight * draw_rate, weight * math.sqrt(win_times_loss)], float)


def get_draw_parameter(draw_sums: FloatArray) -> float:
    """Return v. Between equal sides, the probability of a draw is v / (v + 2)."""
    return float(estimate_draw_parameter.py_func(draw_sums))  # type: ignore[attr-defined]


def compute_draw_probabilities(expected_scores: FloatArray, draw_parameter: float) -> FloatArray:
    """Return the probability of a draw for each of `expected_scores`.

    >>> compute_draw_probabilities(np.array([0.5, 0.9, 1.0]), draw_parameter=1).round(3).tolist()
    [0.333, 0.147, 0.0]
    """
    compute_geometric_mean = _compute_geometric_mean.py_func  # type: ignore[attr-defined]
    return np.asarray(draw_parameter * compute_geometric_mean(expected_scores, draw_parameter))


@inline_function
def forecast_and_learn_draw(
    draw_sums: FloatArray,
    draw_parameter: float,
    expected_score: float,
    is_draw: bool,
    weight: float,
) -> float:
    """Return the probability of a draw in one pair, and then add its result to `draw_sums`."""
    geometric_mean = _compute_geometric_mean(expected_score, draw_parameter)
    draw_probability = draw_parameter * geometric_mean
    decay = 1 - weight * (1 / DRAW_MEMORY_GAMES)
    draw_sums[_DRAWS] *= decay
    draw_sums[_GEOMETRIC_MEANS] *= decay
    if is_draw:
        draw_sums[_DRAWS] += weight
    else:
        draw_sums[_GEOMETRIC_MEANS] += weight * geometric_mean / (1 - draw_probability)
    # Without this, a sum would decay to subnormal numbers, whose arithmetic is slow.
    for index in range(2):
        draw_sums[index] = max(draw_sums[index], 1e-30)
    return draw_probability


@inline_function
def estimate_draw_parameter(draw_sums: FloatArray) -> float:
    draws = draw_sums[_DRAWS] + _PRIOR_DRAWS
    return float(draws / (draw_sums[_GEOMETRIC_MEANS] + _PRIOR_GEOMETRIC_MEANS))


@inline_function
def _compute_geometric_mean(expected_score: float, v: float) -> float:
    """Return sqrt(win * loss): the positive root of g² = (p - v·g/2) * (1 - p - v·g/2)."""
    evenness = 4 * expected_score * (1 - expected_score)
    return evenness / (v + np.sqrt(v * v * (1 - evenness) + 4 * evenness))  # type: ignore[no-any-return]
