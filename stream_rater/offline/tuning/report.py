"""The tables and the charts of a tuning result.

In the result's public field names, `earlier` is the training set and `later` is the test set.
K is Elo's step size. A millinat is 0.001 of log-loss, so a log-loss is scaled by 1000.
"""

from collections.abc import Iterator
from operator import attrgetter

from stream_rater.models.settings import ModelSettings
from stream_rater.offline.evaluation.comparison import GLICKO_BASELINE_MODEL, compute_relative_gain
from stream_rater.offline.tuning.k_curves import KCurve
from stream_rater.offline.tuning.parameter_search import ADVANTAGE_PARAMETER, SEARCH_SPACES
from stream_rater.offline.tuning.tuner import SELF_TUNING_MODEL, PoolTuning, TuningResult
from stream_rater.reporting.html_report import Chart
from stream_rater.reporting.tables import TextTable, format_estimate, format_percent


def build_tuning_tables(result: TuningResult) -> Iterator[TextTable]:
    for pool_name, tuning in result.pools.items():
        yield _build_model_table(pool_name, tuning)
        yield _build_fixed_k_table(pool_name, tuning)


def build_tuning_charts(result: TuningResult) -> Iterator[Chart]:
    for pool_name, tuning in result.pools.items():
        yield {
            "kind": "lines",
            "title": f"{pool_name}: the cost of each K",
            "x": {"label": "K", "log": True},
            "y": {"label": "millinats above the best"},
            "series": [
                {"name": label, "points": _compute_excess_millinats(curve)}
                for label, curve in _get_curves_by_label(tuning).items()
            ],
        }


def _build_model_table(pool_name: str, tuning: PoolTuning) -> TextTable:
    glicko = tuning.models[GLICKO_BASELINE_MODEL]
    rows = [
        [
            name,
            _format_settings(name, model.settings),
            f"{model.earlier.log_loss.value:.4f}",
            format_estimate(model.later.log_loss, 4),
            f"{model.later_untuned.log_loss.value:.4f}",
            format_estimate(model.later.gain_over_baseline, 1, scale=1000, sign="+"),
            format_percent(compute_relative_gain(model.later, glicko.later)),
        ]
        for name, model in tuning.models.items()
    ]
    return TextTable(
        f"{pool_name}: log-loss on {glicko.earlier.games:,} earlier games (training set) "
        f"and {glicko.later.games:,} later games (test set)",
        ["model", "settings", "earlier", "later", "untuned", "gain over elo", "of Glicko's gain"],
        rows,
        "The last four columns are for the test set. Gains are in millinats. "
        f"Selected live model: {tuning.choice}.",
        label_column_count=2,
    )


def _format_settings(model_name: str, settings: ModelSettings) -> str:
    if model_name == SELF_TUNING_MODEL:
        return "learned online"
    parameters = list(SEARCH_SPACES[model_name].parameters)
    if settings.advantage:
        parameters.append(ADVANTAGE_PARAMETER)
    return " ".join(
        f"{parameter.name}={attrgetter(parameter.name)(settings):g}" for parameter in parameters
    )


def _build_fixed_k_table(pool_name: str, tuning: PoolTuning) -> TextTable:
    """Return one row per K curve, which is Elo's log-loss as a function of a constant K.

    `as_good` is the range of K within one millinat of the best. The two costs are the excess
    log-loss at half and at twice the best K. "Known players" have at least 30 games, and the
    "floor" is the minimum of a K that decreases with a player's game count.
    """
    rows = [
        [
            label,
            f"{curve.games:,}",
            f"{curve.best:.0f}",
            "{} to {}".format(*curve.as_good),
            f"{1000 * curve.cost_of_half:.1f}",
            f"{1000 * curve.cost_of_double:.1f}",
        ]
        for label, curve in _get_curves_by_label(tuning).items()
    ]
    caption = "Costs are in millinats."
    if advice := tuning.advice:
        caption += (
            f" Skill drifts about {advice.drift:.1f} points per game. The recommendation is "
            f"K = {advice.k:.0f} for known players, or a floor of {advice.k_floor:.0f}."
        )
    header = ["games", "count", "best K", "within a millinat", "cost of half", "of double"]
    return TextTable(f"{pool_name}: fixed K factors", header, rows, caption)


def _get_curves_by_label(tuning: PoolTuning) -> dict[str, KCurve]:
    activity_curves = {
        f"of players with {label}": curve for label, curve in tuning.k.by_activity.items()
    }
    known_curves = {"of known players": tuning.k.known} if tuning.k.known else {}
    return {"earlier": tuning.k.earlier, "later": tuning.k.later} | known_curves | activity_curves


def _compute_excess_millinats(curve: KCurve) -> list[tuple[int, float]]:
    """Return each K with its log-loss above the curve's minimum, in millinats."""
    min_loss = min(curve.log_losses.values())
    return [(k, 1000 * (loss - min_loss)) for k, loss in curve.log_losses.items()]
