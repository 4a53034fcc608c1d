"""The Elo K factor that is recommended for a pool, from what its adaptive model has measured.

K is the maximum rating delta of one game. Drift is the standard deviation of the random change in a
player's skill, in rating points. `advice` is the public name of the recommendation. A residual is a
score minus its expected score, and a known player has at least `MIN_KNOWN_PLAYER_GAMES` games.
"""

import math

import numpy as np

from stream_rater.engine.calibration.forecast_scores import ActivityStats
from stream_rater.events.calibration_metric import MIN_KNOWN_PLAYER_GAMES, Advice
from stream_rater.jit.array_types import FloatArray, IntArray, StructuredArray
from stream_rater.jit.decorators import bind_signature, kernel
from stream_rater.models.elo import compute_optimal_k_factor
from stream_rater.models.kernels.interface import POINTS_PER_LOGIT

MIN_ADVICE_GAMES = 500
"""With fewer games outside the newcomer cohort, the estimated drift is near its initial value."""
MAX_SCORE_VARIANCE = 0.25
"""The score variance p(1 - p) at an expected score of p = 0.5, which is its maximum."""
MAX_INITIAL_ERROR = 200.0
"""The assumed standard deviation, in points, of a new player's skill around the initial rating.

It is at most twice the spread of the ratings, which is small in a game of luck.
"""
UPDATE_HALF_LIFE = 1 << 14
"""The number of rating updates after which their sums are halved. It is a power of two."""

_K_FACTORS = np.geomspace(1, 400, 160).round(1)
_GAME_COUNT_BIN_COUNT = 7
_FIRST_BIN_CENTRE = 1.5 * MIN_KNOWN_PLAYER_GAMES
# `update_sums` is an array of sums over the rating updates of known players. The count is never
# halved. The last elements are a histogram of the player's game count, in bins that double in
# width. Snapshots store the array, so the indices cannot change.
_UPDATE_COUNT, _DELTA_TIMES_RESIDUAL, _RESIDUAL_SQUARES = range(3)
_RATINGS, _RATING_SQUARES, _DEVIATION_SQUARES, _FIRST_BIN = range(3, 7)


def create_update_sums() -> FloatArray:
    return np.zeros(_FIRST_BIN + _GAME_COUNT_BIN_COUNT)


@bind_signature
@kernel
def add_rating_updates(
    participant_indices: IntArray,
    participant_states: StructuredArray,
    rating_updates: StructuredArray,
    update_sums: FloatArray,
) -> None:
    """Add the `rating_updates` of the known players at `participant_indices` to `update_sums`."""
    for participant_index in participant_indices:
        state, update = participant_states[participant_index], rating_updates[participant_index]
        if state.game_count < MIN_KNOWN_PLAYER_GAMES or state.is_fixed:
            continue
        residual, bin_index = update.score - update.expected, _FIRST_BIN
        for doubling_count in range(1, _GAME_COUNT_BIN_COUNT):
            bin_index += state.game_count >= MIN_KNOWN_PLAYER_GAMES << doubling_count
        update_sums[_UPDATE_COUNT] += 1
        update_sums[_DELTA_TIMES_RESIDUAL] += (update.after - update.before) * residual
        update_sums[_RESIDUAL_SQUARES] += residual**2
        update_sums[_RATINGS] += update.before
        update_sums[_RATING_SQUARES] += update.before**2
        update_sums[_DEVIATION_SQUARES] += update.deviation**2
        update_sums[bin_index] += 1
        # Halving at each smaller power of two too makes a young pool forget its first games.
        update_count = int(update_sums[_UPDATE_COUNT])
        if not update_count & (min(update_count, UPDATE_HALF_LIFE) - 1):
            for index in range(_DELTA_TIMES_RESIDUAL, len(update_sums)):
                update_sums[index] /= 2


def compute_k_factor_advice(
    learned_parameters: dict[str, float], activity: ActivityStats, update_sums: FloatArray
) -> Advice | None:
    """Return the recommended K factor, or None if there are fewer than `MIN_ADVICE_GAMES` games.

    The drift is the lower of two estimates, since each can only be too high. The learned drift is
    too high if the model also learns from scores or stats: it then stands for the larger steps that
    their lower noise allows. The model's rating delta per residual, which is its effective K, gives
    too high a drift while the players' ratings are still converging.
    """
    if min(activity.game_count, update_sums[_UPDATE_COUNT]) < MIN_ADVICE_GAMES:
        return None
    mean_array = update_sums / update_sums[_FIRST_BIN:].sum()
    means = mean_array.tolist()
    if not (residual_variance := means[_RESIDUAL_SQUARES]) > 0:
        return None
    # Elo does not model time, so the variance of the mean idle period is added to that of a game.
    idle_drift = learned_parameters["drift_per_root_day"] * math.sqrt(activity.mean_idle_days)
    learned_drift = math.hypot(learned_parameters["drift_per_game"], idle_drift)
    effective_k = max(0.0, means[_DELTA_TIMES_RESIDUAL] / residual_variance)
    drift = min(learned_drift, effective_k * math.sqrt(residual_variance))
    rating_spread = math.sqrt(max(means[_RATING_SQUARES] - means[_RATINGS] ** 2, drift**2, 1.0))
    # Unlike Elo, the model multiplies a rating difference by g, which falls with both deviations.
    g = 1 / math.sqrt(1 + math.pi / 8 * 2 * means[_DEVIATION_SQUARES] / POINTS_PER_LOGIT**2)
    k = find_best_k_factor(
        drift=g * drift,
        # In a pool with a constant spread, reversion removes as much variance as the drift adds.
        reversion=(drift / rating_spread) ** 2 / 2,
        initial_error=min(MAX_INITIAL_ERROR, 2 * rating_spread),
        score_variance=activity.score_variance,
        residual_variance=residual_variance,
        game_count_fractions=mean_array[_FIRST_BIN:],
    )
    return Advice(drift, k, min(k, compute_optimal_k_factor(drift, MAX_SCORE_VARIANCE)))


@kernel
def find_best_k_factor(
    drift: float,
    reversion: float,
    initial_error: float,
    score_variance: float,
    residual_variance: float,
    game_count_fractions: FloatArray,
) -> float:
    """Return the fixed K with the lowest mean squared error of a rating.

    To first order, Elo is exponential smoothing: a game removes the fraction `rate` of a rating's
    error, and adds noise. Between two games, a skill changes by `drift` and loses the fraction
    `reversion` of its distance from the mean. The error decays from `initial_error` to the
    steady state, and is averaged over the histogram `game_count_fractions`.

    With no reversion and very many games, the result is near `drift / sqrt(score_variance)`.

    >>> many_games, few_games = np.eye(7)[-1], np.eye(7)[0]
    >>> round(find_best_k_factor(10.0, 0.0, 200.0, 0.17, 0.17, many_games))
    24
    >>> round(find_best_k_factor(10.0, 0.02, 200.0, 0.17, 0.17, many_games))
    4
    >>> round(find_best_k_factor(10.0, 0.0, 200.0, 0.17, 0.17, few_games))
    43
    """
    best_k, min_variance, persistence = 0.0, np.inf, 1 - reversion
    for k in _K_FACTORS:
        rate = k * score_variance / POINTS_PER_LOGIT
        lag_variance = 2 * drift**2 / (1 + persistence) / (reversion + persistence * rate)
        steady_variance = (lag_variance + k**2 * residual_variance / rate) / (2 - rate)
        initial_weight, remaining_fraction = 0.0, (1 - rate) ** (2 * _FIRST_BIN_CENTRE)
        for game_count_fraction in game_count_fractions:
            initial_weight += game_count_fraction * remaining_fraction
            remaining_fraction *= remaining_fraction  # The next bin has twice the game count.
        variance = steady_variance + initial_weight * (initial_error**2 - steady_variance)
        if variance < min_variance:
            best_k, min_variance = k, variance
    return best_k
