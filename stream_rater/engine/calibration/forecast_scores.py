"""Running sums that score forecasts, each of which was made before the model saw the result.

The sums are accumulated one game at a time, so they do not depend on batch boundaries. Each pair of
sides is scored from the favourite's perspective, so only `_FIRST_SIDE_SCORE` depends on the order
of the sides.

A side's score is 1 for a win, 0.5 for a draw and 0 for a loss. A forecast is an expected score, and
the favourite is the side whose forecast exceeds 0.5. To score a forecast is to measure its error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream_rater.batches.game_batch import NEUTRAL_UNSPECIFIED, get_participant_range
from stream_rater.engine.calibration.draw_model import (
    create_draw_sums,
    estimate_draw_parameter,
    forecast_and_learn_draw,
)
from stream_rater.events.calibration_metric import (
    BASELINE_MODEL,
    BIN_COUNT,
    COHORTS,
    INACTIVITY_DAYS,
    MIN_KNOWN_PLAYER_GAMES,
    Bins,
    CalibrationSums,
    Cohort,
    Gain,
    Scores,
)
from stream_rater.jit.array_types import FloatArray, IntArray
from stream_rater.jit.decorators import bind_signature, inline_function, kernel
from stream_rater.models.kernels.model_input import ModelInput

MAX_SCORED_PROBABILITY = 1 - 1e-12
"""Forecasts are clamped to this probability, so that the log-loss is finite."""
MIN_TIMESTAMP = np.iinfo(np.int64).min

# All sums are in one float array, indexed by cohort, model and column, so that one array
# addition merges two calibration windows.
# Snapshots store the array, so the indices cannot change.
_NEWCOMERS, _RETURNING, _ACTIVE = range(len(COHORTS))
# These columns are the same for all models, and are filled in for model 0, the live model, only.
# `_DECISIVE` counts the games that are not draws.
_GAMES, _DECISIVE, _IDLE_DAYS, _FIRST_SIDE_GAMES, _FIRST_SIDE_SCORE = range(5)
# `_BASELINE_SQUARES` and `_LIVE_SQUARES` sum the squared difference between a model's log-loss and
# that of `BASELINE_MODEL` or of the live model.
# `_BRIER` sums (score - forecast)**2, and `_CORRECT` counts the favourite's wins.
_LOSS, _LOSS_SQUARES, _BRIER, _CORRECT, _VARIANCE, _BASELINE_SQUARES, _LIVE_SQUARES = range(5, 12)
# The reliability diagram's three sums have one column for each bin of the favourite's forecast.
# They are the game count, and the sums of the favourite's expected and actual scores.
_BIN_GAMES, _BIN_EXPECTED, _BIN_SCORED, _BINS_END = range(12, 12 + 4 * BIN_COUNT, BIN_COUNT)
# For the live model only: the count of games with a draw probability, and the sum of those.
_DRAW_FORECASTS, _EXPECTED_DRAWS, _COLUMN_COUNT = range(_BINS_END, _BINS_END + 3)


class ActivityStats(NamedTuple):
    """Averages over the games outside the newcomer cohort."""

    game_count: int
    mean_idle_days: float
    """The mean number of days since a participant's previous game."""
    score_variance: float
    """The mean of p(1 - p), where p is one model's forecast."""


def compute_activity_stats(sums: FloatArray, model_index: int) -> ActivityStats:
    """Return the averages in `sums`, with the score variance of the model at `model_index`."""
    established_sums = sums[_RETURNING] + sums[_ACTIVE]
    game_count = int(established_sums[0, _GAMES])
    idle_days_sum = float(established_sums[0, _IDLE_DAYS])
    variance_sum = float(established_sums[model_index, _VARIANCE])
    divisor = max(game_count, 1)
    return ActivityStats(game_count, idle_days_sum / divisor, variance_sum / divisor)


def add_draw_columns(sums: FloatArray) -> FloatArray:
    """Return `sums` from a snapshot without draw probabilities, with zeros in their columns."""
    return np.pad(sums, [(0, 0)] * (sums.ndim - 1) + [(0, _COLUMN_COUNT - _BINS_END)])


def estimate_draw_sums(sums: FloatArray) -> FloatArray:
    """Return the state of the draw model that matches the draw rate in `sums`."""
    live_sums = sums[:, 0].sum(axis=0)
    if not (game_count := live_sums[_GAMES]):
        return create_draw_sums()
    draw_rate = 1 - live_sums[_DECISIVE] / game_count
    return create_draw_sums(game_count, draw_rate, live_sums[_VARIANCE] / game_count)


class ForecastScores:
    """The running sums of several models. The first of `model_names` counts as the live model."""

    def __init__(self, model_names: Sequence[str], draw_sums: FloatArray | None = None) -> None:
        self.model_names = tuple(model_names)
        self.draw_sums = create_draw_sums() if draw_sums is None else draw_sums
        """The state of the draw model, which learns from the live model's forecasts."""
        self.sums: FloatArray = np.zeros((len(COHORTS), len(model_names), _COLUMN_COUNT))
        self._baseline_index = (
            self.model_names.index(BASELINE_MODEL) if BASELINE_MODEL in model_names else 0
        )
        self._game_losses = np.empty(len(model_names))
        """Each model's log-loss in one game: a buffer for the kernel, which cannot allocate."""

    def score_games(
        self,
        model_input: ModelInput,
        game_indices: IntArray,
        forecasts: FloatArray,
        default_neutral: bool,
    ) -> int:
        """Add the rated games at `game_indices` to `sums`, and return their latest `finished_at`.

        `forecasts[model, pair]` is the expected score of the pair's first side. `default_neutral`
        applies to the games that do not specify `neutral`.
        """
        return _accumulate_scores(
            model_input, game_indices, forecasts, default_neutral,
            self._baseline_index, self._game_losses, self.sums, self.draw_sums,
        )  # fmt: skip

    def to_calibration_sums(self, sums: FloatArray | None = None) -> CalibrationSums:
        """Convert `sums`, which has the shape of `self.sums` and defaults to it, to a struct."""
        scores_by_model: dict[str, dict[Cohort, Scores]] = {name: {} for name in self.model_names}
        game_count = decisive_count = first_side_game_count = first_side_score = 0.0
        draw_forecast_count = expected_draws = 0.0
        sums = self.sums if sums is None else sums
        for cohort_index, cohort in enumerate(COHORTS):
            if not sums[cohort_index, 0, _GAMES]:
                continue
            cohort_sums = sums[cohort_index].tolist()
            game_count += cohort_sums[0][_GAMES]
            decisive_count += cohort_sums[0][_DECISIVE]
            first_side_game_count += cohort_sums[0][_FIRST_SIDE_GAMES]
            first_side_score += cohort_sums[0][_FIRST_SIDE_SCORE]
            draw_forecast_count += cohort_sums[0][_DRAW_FORECASTS]
            expected_draws += cohort_sums[0][_EXPECTED_DRAWS]
            for model_index, name in enumerate(self.model_names):
                scores_by_model[name][cohort] = self._build_scores(cohort_sums, model_index)
        return CalibrationSums(
            games=int(game_count),
            draws=game_count - decisive_count,
            draw_forecasts=int(draw_forecast_count),
            expected_draws=expected_draws,
            first_side_games=int(first_side_game_count),
            first_side_score=first_side_score,
            models=scores_by_model,
        )

    def _build_scores(self, cohort_sums: list[list[float]], model_index: int) -> Scores:
        row, game_count = cohort_sums[model_index], int(cohort_sums[0][_GAMES])
        comparisons = (self._baseline_index, _BASELINE_SQUARES), (0, _LIVE_SQUARES)
        gains = {
            self.model_names[other_index]: Gain(
                game_count, cohort_sums[other_index][_LOSS] - row[_LOSS], row[squares_column]
            )
            for other_index, squares_column in comparisons
            if other_index != model_index
        }
        bins = Bins(
            row[_BIN_GAMES:_BIN_EXPECTED],
            row[_BIN_EXPECTED:_BIN_SCORED],
            row[_BIN_SCORED:_BINS_END],
        )
        losses = row[_LOSS], row[_LOSS_SQUARES], row[_BRIER]
        return Scores(game_count, *losses, cohort_sums[0][_DECISIVE], row[_CORRECT], bins, gains)


@bind_signature
@kernel
def _accumulate_scores(
    model_input: ModelInput,
    game_indices: IntArray,
    forecasts: FloatArray,
    default_neutral: bool,
    baseline_index: int,
    game_losses: FloatArray,
    sums: FloatArray,
    draw_sums: FloatArray,
) -> int:
    latest_finished_at = MIN_TIMESTAMP
    for game_index in game_indices:
        attributes = model_input.game_attributes[game_index]
        cohort_index, idle_days = _classify_cohort(model_input, game_index)
        sums[cohort_index, 0, _IDLE_DAYS] += idle_days
        latest_finished_at = max(latest_finished_at, attributes.finished_at)
        pair_offsets = model_input.pair_offsets
        pair_indices = range(pair_offsets[game_index], pair_offsets[game_index + 1])
        # The pairs of a game have a total weight of 1.
        weight = 1 / len(pair_indices)
        _count_results(model_input, pair_indices, sums, cohort_index)
        sums[cohort_index, 0, _DRAW_FORECASTS] += 1
        sums[cohort_index, 0, _EXPECTED_DRAWS] += _score_draws(
            model_input, pair_indices, forecasts, weight, draw_sums
        )
        neutral = attributes.neutral
        if not (default_neutral if neutral == NEUTRAL_UNSPECIFIED else neutral == 1):
            _add_first_side_score(model_input, game_index, sums, cohort_index)
        for model_index in range(len(game_losses)):
            loss = 0.0
            for pair_index in pair_indices:
                score = model_input.pairs[pair_index].score
                forecast = forecasts[model_index, pair_index]
                loss += _score_pair(forecast, score, weight, sums, cohort_index, model_index)
            game_losses[model_index] = loss * weight
        for model_index in range(len(game_losses)):
            loss, baseline_loss = game_losses[model_index], game_losses[baseline_index]
            live_loss = game_losses[0]
            sums[cohort_index, model_index, _LOSS] += loss
            sums[cohort_index, model_index, _LOSS_SQUARES] += loss**2
            sums[cohort_index, model_index, _BASELINE_SQUARES] += (baseline_loss - loss) ** 2
            sums[cohort_index, model_index, _LIVE_SQUARES] += (live_loss - loss) ** 2
    return latest_finished_at


@inline_function
def _classify_cohort(model_input: ModelInput, game_index: int) -> tuple[int, float]:
    """Return the game's cohort index, and the mean idle days of its participants.

    The cohort is the first of these that applies:

    1. Newcomers: at least half of the participants have fewer than `MIN_KNOWN_PLAYER_GAMES` games.
    2. Returning: at least half have been idle for `INACTIVITY_DAYS` or more.
    3. Active: any other game.

    Half is required because a game of a hundred players almost always has one newcomer.
    """
    participant_indices = get_participant_range(
        model_input.side_offsets, model_input.participant_offsets, game_index
    )
    newcomer_count, returning_count, idle_days_sum = 0, 0, 0.0
    for participant_index in participant_indices:
        state = model_input.participant_states[participant_index]
        idle_days_sum += state.idle_days
        newcomer_count += state.game_count < MIN_KNOWN_PLAYER_GAMES
        returning_count += state.idle_days >= INACTIVITY_DAYS
    participant_count = len(participant_indices)
    established_cohort = _RETURNING if 2 * returning_count >= participant_count else _ACTIVE
    cohort_index = _NEWCOMERS if 2 * newcomer_count >= participant_count else established_cohort
    return cohort_index, idle_days_sum / participant_count


@inline_function
def _count_results(
    model_input: ModelInput, pair_indices: range, sums: FloatArray, cohort_index: int
) -> None:
    """Count one game, and the fraction of its pairs that are not draws."""
    decisive_count = 0
    for pair_index in pair_indices:
        decisive_count += model_input.pairs[pair_index].score != 0.5
    sums[cohort_index, 0, _GAMES] += 1
    sums[cohort_index, 0, _DECISIVE] += decisive_count / len(pair_indices)


@inline_function
def _score_draws(
    model_input: ModelInput,
    pair_indices: range,
    forecasts: FloatArray,
    weight: float,
    draw_sums: FloatArray,
) -> float:
    """Return the mean draw probability of a game's pairs, then add their results to `draw_sums`."""
    draw_parameter, probability_sum = estimate_draw_parameter(draw_sums), 0.0
    for pair_index in pair_indices:
        expected = _get_favourite_forecast(forecasts[0, pair_index])
        is_draw = model_input.pairs[pair_index].score == 0.5
        probability_sum += forecast_and_learn_draw(
            draw_sums, draw_parameter, expected, is_draw, weight
        )
    return probability_sum * weight


@inline_function
def _get_favourite_forecast(forecast: float) -> float:
    expected = max(forecast, 1 - forecast)
    # Unlike `min`, this comparison also replaces NaN, which would give an invalid bin index.
    return expected if expected < MAX_SCORED_PROBABILITY else MAX_SCORED_PROBABILITY


@inline_function
def _add_first_side_score(
    model_input: ModelInput, game_index: int, sums: FloatArray, cohort_index: int
) -> None:
    """Add the mean score of the game's first side against each of the other sides."""
    first_side, sides = model_input.side_offsets[game_index], model_input.sides
    other_sides = range(first_side + 1, model_input.side_offsets[game_index + 1])
    net_wins = 0
    for other_side in other_sides:
        net_wins += np.sign(sides[other_side].rank - sides[first_side].rank)
    sums[cohort_index, 0, _FIRST_SIDE_GAMES] += 1
    sums[cohort_index, 0, _FIRST_SIDE_SCORE] += 0.5 + 0.5 * net_wins / len(other_sides)


@inline_function
def _score_pair(
    forecast: float,
    score: float,
    weight: float,
    sums: FloatArray,
    cohort_index: int,
    model_index: int,
) -> float:
    """Add one pair to `sums`, and return its log-loss.

    `forecast` and `score` are the expected and the actual score of the pair's first side.
    """
    expected = _get_favourite_forecast(forecast)
    # A forecast of 0.5 has no favourite, so it gets the mean score of both sides, 0.5.
    favourite_score = 0.5 + (score - 0.5) * np.sign(forecast - 0.5)
    # The bins divide the favourite's forecasts, from 0.5 to 1, evenly.
    bin_index = int((expected - 0.5) * (2 * BIN_COUNT))
    sums[cohort_index, model_index, _BIN_GAMES + bin_index] += weight
    sums[cohort_index, model_index, _BIN_EXPECTED + bin_index] += weight * expected
    sums[cohort_index, model_index, _BIN_SCORED + bin_index] += weight * favourite_score
    sums[cohort_index, model_index, _BRIER] += weight * (score - forecast) ** 2
    sums[cohort_index, model_index, _VARIANCE] += weight * expected * (1 - expected)
    if score == 0.5:  # A draw counts as half a win and half a loss.
        return float(-0.5 * np.log(expected * (1 - expected)))
    sums[cohort_index, model_index, _CORRECT] += weight * favourite_score
    return float(-np.log(favourite_score * expected + (1 - favourite_score) * (1 - expected)))
