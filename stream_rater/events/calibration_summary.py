"""Forecast quality statistics, derived from the sums in calibration-metric events.

The offline commands, the query API and the browser UI all use `summarize`. A statistic that is
undefined for the given games, such as the accuracy when all of them are draws, is None.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from stream_rater.events.calibration_metric import (
    BASELINE_MODEL,
    BIN_COUNT,
    Bins,
    CalibrationSums,
    Cohort,
    Gain,
    Scores,
)

UNIFORM_LOG_LOSS = math.log(2)
"""The log-loss of always predicting 1/2."""
MAX_SLOPE = 10.0
"""The magnitude at which the fit of a calibration slope counts as diverged."""
COHORT_GROUPS: dict[str, tuple[Cohort, ...]] = {
    "all": ("newcomers", "returning", "active"),
    "newcomers": ("newcomers",),
    "known": ("returning", "active"),
    "returning": ("returning",),
    "active": ("active",),
}


class Estimate(Struct, frozen=True):
    value: float
    error: float | None
    """One standard error."""


class Reliability(Struct, frozen=True):
    """The favourites' mean expected and actual score, for expected scores from `low` to `high`."""

    low: float
    high: float
    games: float
    expected: float
    scored: float


class Quality(Struct, frozen=True):
    games: int
    log_loss: Estimate
    brier: float
    accuracy: float | None
    """The fraction of decisive games that the favourite won."""
    slope: Estimate | None
    """The calibration slope: the fitted factor for forecast log-odds. Below 1 is overconfident."""
    reliability: list[Reliability]
    gain_over_coin: Estimate
    """The log-loss reduction against always predicting 1/2, in nats per game like all gains."""
    gain_over_baseline: Estimate | None
    """The log-loss reduction against `BASELINE_MODEL`, if `gains` has it."""
    gains: dict[str, Estimate]
    """The gains over the baseline and the live model, by model name, excluding this model."""


class Summary(Struct, frozen=True):
    games: int
    draw_rate: float | None
    first_side_score: float | None
    models: dict[str, dict[str, Quality]]
    """The quality by model name, then by each key of `COHORT_GROUPS` that had games."""
    expected_draw_rate: float | None
    """The mean predicted probability of a draw, to compare with `draw_rate`."""


def summarize(windows: Iterable[CalibrationSums]) -> Summary:
    """Return the statistics of all `windows` combined."""
    sums = sum_windows(windows)
    return Summary(
        sums.games,
        _compute_ratio(sums.draws, sums.games),
        _compute_ratio(sums.first_side_score, sums.first_side_games),
        {
            model: _compute_group_qualities(cohorts)
            for model, cohorts in sums.models.items()
            if cohorts
        },
        _compute_ratio(sums.expected_draws, sums.draw_forecasts),
    )


def sum_windows(windows: Iterable[CalibrationSums]) -> CalibrationSums:
    """Return the sum of `windows`, which may come from different pools.

    A model that ran in only some windows is summed over those.
    """
    zero_sums = CalibrationSums(
        games=0, draws=0.0, first_side_games=0, first_side_score=0.0, models={}
    )
    return sum_fieldwise([zero_sums, *windows])


def sum_fieldwise[Sums](parts: Sequence[Sums]) -> Sums:
    """Sum `parts` recursively by struct field, dict key and list index, as the first's type."""
    first: Any = parts[0]
    untyped_parts: Sequence[Any] = parts
    total: Any
    if isinstance(first, Struct):
        fields = first.__struct_fields__
        total = type(first)(
            **{
                field: sum_fieldwise([getattr(part, field) for part in untyped_parts])
                for field in fields
            }
        )
    elif isinstance(first, dict):
        keys = dict.fromkeys(key for part in untyped_parts for key in part)
        total = {
            key: sum_fieldwise([part[key] for part in untyped_parts if key in part]) for key in keys
        }
    elif isinstance(first, list):
        total = list(map(sum, zip(*untyped_parts, strict=True)))
    else:
        total = sum(untyped_parts)
    return total  # type: ignore[no-any-return]


def _compute_group_qualities(cohorts: dict[Cohort, Scores]) -> dict[str, Quality]:
    groups = {
        name: [cohorts[cohort] for cohort in members if cohort in cohorts]
        for name, members in COHORT_GROUPS.items()
    }
    return {name: compute_quality(sum_fieldwise(parts)) for name, parts in groups.items() if parts}


def compute_quality(scores: Scores) -> Quality:
    log_loss = _estimate_mean(Gain(scores.games, scores.log_loss, scores.log_loss_squares))
    gains = {model_name: _estimate_mean(gain) for model_name, gain in scores.gains.items()}
    reliability = _compute_reliability(scores.bins)
    return Quality(
        games=scores.games,
        log_loss=log_loss,
        brier=scores.brier / scores.games,
        accuracy=_compute_ratio(scores.correct, scores.decisive),
        slope=_fit_calibration_slope(reliability),
        reliability=reliability,
        gain_over_coin=Estimate(UNIFORM_LOG_LOSS - log_loss.value, log_loss.error),
        gain_over_baseline=gains.get(BASELINE_MODEL),
        gains=gains,
    )


def _estimate_mean(sample: Gain) -> Estimate:
    """Return the mean and its standard error.

    >>> _estimate_mean(Gain(games=2, sum=1 + 3, squares=1 + 9))
    Estimate(value=2.0, error=1.0)
    """
    mean = sample.sum / sample.games
    if sample.games < 2:
        return Estimate(mean, None)
    variance = max(0.0, sample.squares - mean * sample.sum) / (sample.games - 1)
    return Estimate(mean, math.sqrt(variance / sample.games))


def _compute_reliability(bins: Bins) -> list[Reliability]:
    # The favourite's expected score is at least 0.5, so the bins are the upper half of 0 to 1.
    columns = enumerate(zip(bins.games, bins.expected, bins.scored, strict=True), start=BIN_COUNT)
    return [
        Reliability(
            bin_index / (2 * BIN_COUNT),
            (bin_index + 1) / (2 * BIN_COUNT),
            games,
            expected / games,
            scored / games,
        )
        for bin_index, (games, expected, scored) in columns
        if games
    ]


def _fit_calibration_slope(bins: list[Reliability]) -> Estimate | None:
    """Fit a logistic regression of the scores on the forecasts' log-odds, with no intercept.

    Newton's method converges from 0 without overshooting, because the Fisher information is
    greatest there. Returns None if it diverges, as when the favourites won all games or none.
    """
    games, expected, scored = np.array([(row.games, row.expected, row.scored) for row in bins]).T
    log_odds = np.log(expected / (1 - expected))
    slope = 0.0
    while abs(slope) < MAX_SLOPE:
        fitted = 1 / (1 + np.exp(-slope * log_odds))
        information = float(games * log_odds**2 @ (fitted * (1 - fitted)))
        if not information > 1e-9:
            break
        newton_step = float(games * log_odds @ (scored - fitted)) / information
        if abs(newton_step) < 1e-6:
            return Estimate(slope + newton_step, information**-0.5)
        slope += newton_step
    return None


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
