"""The rating quality dashboard: forecast accuracy, calibration and recommended settings."""

from deploy.monitoring import queries, rules
from deploy.monitoring.panels import (
    WORKER_SCOPE,
    Panel,
    ValueQuery,
    build_alert_count_panel,
    build_bar_chart_panel,
    build_label_variable,
    build_stat_panel,
    build_table_panel,
    build_time_series_panel,
    render_dashboard,
    sort_bars_numerically,
)
from deploy.monitoring.queries import QueryScope
from stream_rater.events.calibration_summary import UNIFORM_LOG_LOSS
from stream_rater.events.learned_features import MAX_LISTED_FEATURES
from stream_rater.metrics.exposition import MetricFamily
from stream_rater.metrics.quality_metrics import (
    ADVICE_POINTS,
    ATTRIBUTE_EFFECT_POINTS,
    BRIER_TOTAL,
    CORRECT_FORECASTS_TOTAL,
    DECISIVE_FORECASTS_TOTAL,
    DRAW_PARAMETER,
    DRAWS_TOTAL,
    EXPECTED_DRAWS_TOTAL,
    FORECASTS_TOTAL,
    IGNORED_FEATURES,
    KEY_FAMILIARITY_POINTS,
    KEY_OFFSET_DEVIATION_POINTS,
    KEY_VALUES,
    LEARNED_PARAMETER,
    PARTY_ADVANTAGE_POINTS,
    POOL_ACTIVE_PLAYERS,
    POOL_MEAN_ACTIVE_RATING,
    POOL_PLAYERS,
    POOL_PLAYERS_BY_RATING,
    POOL_PROVISIONAL_PLAYERS,
    RELIABILITY_ACTUAL_SCORE_TOTAL,
    RELIABILITY_EXPECTED_SCORE_TOTAL,
    RELIABILITY_GAMES_TOTAL,
    SCORED_GAMES_TOTAL,
    STAT_WEIGHT_POINTS,
)

POOL_SCOPE = WORKER_SCOPE.with_matchers('pool="$pool"')
LIVE_MODEL_SCOPE = POOL_SCOPE.with_matchers('role="live"')
PER_MODEL_SCOPE = POOL_SCOPE.group_by("model")
MILLINATS_UNIT = "suffix: millinats"
MAX_DATA_POINTS = 60
"""The data points per series in a smoothed panel: few, so that each averages many games."""


def render_json() -> str:
    rows = {
        "Overview of $pool": [_build_overview_panels()],
        "Model comparison": [[_build_model_table()], _build_trend_panels()],
        "Calibration and cohorts of the live model": [
            _build_calibration_panels(),
            [_build_cohort_table()],
        ],
        "Recommended settings": [_build_recommendation_panels(), _build_parameter_panels()],
        "Stats, context, attributes and parties": [
            _build_stat_and_key_panels(),
            _build_effect_panels(),
        ],
        "Players and results": [_build_player_panels(), _build_result_panels()],
        "All pools": [[_build_pool_table()]],
    }
    description = (
        "Forecast accuracy and calibration of each pool's models, and recommended settings."
    )
    pool_variable = build_label_variable("pool", WORKER_SCOPE.select_series(SCORED_GAMES_TOTAL))
    return render_dashboard(
        "stream-rater-quality", "stream-rater: rating quality", description, rows, pool_variable
    )


def _build_overview_panels() -> list[Panel]:
    live_scope = LIVE_MODEL_SCOPE.with_window("$__range")
    # The label `over` selects the reference model of a gain: "live", or "baseline" (fixed-K Elo).
    shadow_scope = POOL_SCOPE.with_window("$__range").with_matchers('over="live"').group_by("model")
    min_gain_millinats, slope_tolerance = rules.MIN_GAIN_NATS * 1000, rules.SLOPE_TOLERANCE
    return [
        build_alert_count_panel("Alerts firing for this pool.", pool="$pool"),
        build_stat_panel(
            "Gain over Elo",
            "The log-loss of fixed-K Elo minus that of the live model. Higher is better.",
            _convert_to_millinats(queries.build_gain(live_scope.with_matchers('over="baseline"'))),
            ("red", -min_gain_millinats, "yellow", 0, "green"),
            no_data_text="no baseline data",
        ),
        build_stat_panel(
            "Gain over a coin flip",
            "The log-loss of a 50% forecast minus that of the live model. Balanced games give "
            "about 0 for any model. Below 0, the ratings are misleading.",
            _convert_to_millinats(queries.build_gain_over_uniform(live_scope)),
            ("red", -min_gain_millinats, "yellow", 0, "green"),
        ),
        build_stat_panel(
            "Calibration slope",
            "The ideal is 1. Below 1, favourites win less often than predicted; above, more often.",
            ValueQuery(queries.build_slope(live_scope), "none", 2),
            (
                "red",
                1 - slope_tolerance,
                "yellow",
                0.9,
                "green",
                1.1,
                "yellow",
                1 + slope_tolerance,
                "red",
            ),
        ),
        build_stat_panel(
            "Best shadow's gain",
            "The best shadow model's gain over the live model. Promote it if this is well above 0.",
            _convert_to_millinats(f"topk(1, {queries.build_gain(shadow_scope)})"),
            ("green", min_gain_millinats, "yellow"),
            legend="{{model}}",
            no_data_text="no shadows",
        ),
        build_stat_panel(
            "Games scored",
            f"The game count in the time range. Below {rules.MIN_GAME_COUNT}, sampling noise "
            "dominates this row.",
            ValueQuery(
                POOL_SCOPE.with_window("$__range").sum_increase(SCORED_GAMES_TOTAL), "short", 0
            ),
            ("yellow", rules.MIN_GAME_COUNT, "green"),
        ),
    ]


def _build_model_table() -> Panel:
    description = "All models on the same games. A gain is significant at 2 to 3 standard errors."
    return build_table_panel(
        "Models",
        description,
        _build_quality_columns(POOL_SCOPE.group_by("model, role")),
        "Gain over a coin flip",
    ).height(6)


def _build_cohort_table() -> Panel:
    description = (
        "If the gain is low for `newcomers`, check the initial rating or K; for `returning`, "
        "the drift over time; for `active`, the K of established players."
    )
    return build_table_panel(
        "Cohorts", description, _build_quality_columns(LIVE_MODEL_SCOPE.group_by("cohort")), "Games"
    ).height(6)


def _build_pool_table() -> Panel:
    description = (
        "The live model of every pool. `(other)` aggregates the pools that exceed the limit "
        "on the number of `pool` label values."
    )
    return build_table_panel(
        "Pools",
        description,
        _build_quality_columns(WORKER_SCOPE.with_matchers('role="live"').group_by("pool")),
        "Games",
    )


def _build_quality_columns(scope: QueryScope) -> dict[str, ValueQuery]:
    scope = scope.with_window("$__range")
    baseline_scope = scope.with_matchers('over="baseline"')
    return {
        "Games": ValueQuery(scope.sum_increase(FORECASTS_TOTAL), "short", 0),
        "Log-loss": ValueQuery(queries.build_log_loss(scope), "none", 4),
        "Gain over a coin flip": _convert_to_millinats(queries.build_gain_over_uniform(scope)),
        "± (coin flip)": _convert_to_millinats(queries.build_log_loss_error(scope)),
        "Gain over Elo": _convert_to_millinats(queries.build_gain(baseline_scope)),
        "± (Elo)": _convert_to_millinats(queries.build_gain_error(baseline_scope)),
        "Brier": ValueQuery(scope.build_mean(BRIER_TOTAL, FORECASTS_TOTAL), "none", 4),
        "Accuracy": ValueQuery(
            scope.build_mean(CORRECT_FORECASTS_TOTAL, DECISIVE_FORECASTS_TOTAL),
            "percentunit",
            1,
        ),
        "Slope": ValueQuery(queries.build_slope(scope), "none", 2),
        "± (slope)": ValueQuery(queries.build_slope_error(scope), "none", 2),
    }


def _build_trend_panels() -> list[Panel]:
    gain_query = _convert_to_millinats(
        queries.build_gain(PER_MODEL_SCOPE.with_matchers('over="baseline"'))
    )
    return [
        _build_smoothed_panel(
            "Log-loss",
            "Lower is better. The dashed line is a coin flip, which balanced games approach.",
            "none",
            {"{{model}}": queries.build_log_loss(PER_MODEL_SCOPE)},
            round(UNIFORM_LOG_LOSS, 4),
        ),
        _build_smoothed_panel(
            "Gain over Elo",
            "Fixed-K Elo's log-loss minus each model's, on the same games, so that matchmaking "
            "and noise largely cancel. Higher is better.",
            gain_query.unit,
            {"{{model}}": gain_query.expression},
            0,
        ),
    ]


def _build_calibration_panels() -> list[Panel]:
    bin_scope = LIVE_MODEL_SCOPE.with_window("$__range").group_by("bin")
    return [
        build_bar_chart_panel(
            "Reliability",
            "The favourite's predicted and actual score per bin. The two should be equal.",
            "percentunit",
            "bin",
            {
                "predicted": bin_scope.build_mean(
                    RELIABILITY_EXPECTED_SCORE_TOTAL, RELIABILITY_GAMES_TOTAL
                ),
                "actual": bin_scope.build_mean(
                    RELIABILITY_ACTUAL_SCORE_TOTAL, RELIABILITY_GAMES_TOTAL
                ),
            },
        ),
        build_bar_chart_panel(
            "Games per bin",
            "A bin with few games is noisy. Balanced games fall into the lowest bins.",
            "short",
            "bin",
            {"games": bin_scope.sum_increase(RELIABILITY_GAMES_TOTAL)},
        ),
        _build_smoothed_panel(
            "Calibration slope",
            "Below 1, rating differences are too large: ratings are stale, or K is too high.",
            "none",
            {"{{model}}": queries.build_slope(PER_MODEL_SCOPE)},
            1,
        ),
    ]


def _build_recommendation_panels() -> list[Panel]:
    texts_by_advice_label = {
        "drift": ("Measured drift", "The standard deviation of a player's skill change per game."),
        "k": ("Recommended fixed K", "The Elo K factor that best predicts known players."),
        "k_floor": (
            "Recommended K floor",
            "The minimum of a shrinking K. Below it, established players' ratings lag their skill.",
        ),
    }
    return [
        build_stat_panel(
            title,
            description,
            ValueQuery(
                POOL_SCOPE.with_matchers(f'advice="{advice}"').aggregate_gauge(
                    ADVICE_POINTS, "max"
                ),
                "suffix: points",
                1,
            ),
            no_data_text="requires an adaptive model, live or shadow",
        )
        for advice, (title, description) in texts_by_advice_label.items()
    ]


def _build_parameter_panels() -> list[Panel]:
    parameter_values = POOL_SCOPE.group_by("model, parameter").aggregate_gauge(
        LEARNED_PARAMETER, "max"
    )
    return [
        build_table_panel(
            "Learned parameters",
            "The adaptive model's estimates for this pool. Ratings and drifts are in points.",
            {"Current value": ValueQuery(parameter_values, "none", 2)},
            "parameter",
        ),
        build_time_series_panel(
            "Drift and recommended K",
            "A step change indicates a change in the game or in its player population.",
            "none",
            {"{{advice}}": POOL_SCOPE.group_by("advice").aggregate_gauge(ADVICE_POINTS, "max")},
        ),
    ]


def _build_stat_and_key_panels() -> list[Panel]:
    stat_scope, key_scope = map(POOL_SCOPE.group_by, ("stat, player_role", "field, key"))
    return [
        build_table_panel(
            "Stat weights",
            "The evidence on skill, in points, from one standard deviation of a stat. "
            f"The {MAX_LISTED_FEATURES} largest weights are listed.",
            {
                f"Against {against}": _build_gauge_column(
                    stat_scope.with_matchers(f'against="{against}"'), STAT_WEIGHT_POINTS
                )
                for against in ("teammates", "sides")
            },
            "Against teammates",
        ),
        build_table_panel(
            "Context and attribute keys",
            "How much players differ between a key's values, and the effect of twice the "
            "experience with a value, in points.",
            {
                "Values": _build_gauge_column(key_scope, KEY_VALUES, decimals=0),
                "Offset deviation": _build_gauge_column(key_scope, KEY_OFFSET_DEVIATION_POINTS),
                "Familiarity": _build_gauge_column(key_scope, KEY_FAMILIARITY_POINTS),
            },
            "Offset deviation",
        ),
    ]


def _build_effect_panels() -> list[Panel]:
    value_scope, size_scope = map(POOL_SCOPE.group_by, ("key, value", "size"))
    return [
        build_table_panel(
            "Attribute effects",
            f"The {MAX_LISTED_FEATURES} largest effects of a hero, faction or role, in points.",
            {"Effect": _build_gauge_column(value_scope, ATTRIBUTE_EFFECT_POINTS)},
            "Effect",
        ),
        build_table_panel(
            "Party advantage",
            "The advantage of each member of a party, in points, by the party's size.",
            {"Advantage": _build_gauge_column(size_scope, PARTY_ADVANTAGE_POINTS)},
            "Advantage",
        ),
        build_time_series_panel(
            "Ignored features",
            "The total of entries that were ignored past a limit on keys or distinct values. "
            "A steady rise suggests a key whose every value is unique, such as an id.",
            "short",
            {"ignored": POOL_SCOPE.aggregate_gauge(IGNORED_FEATURES, "max")},
        ),
    ]


def _build_gauge_column(scope: QueryScope, gauge: MetricFamily, decimals: int = 1) -> ValueQuery:
    return ValueQuery(scope.aggregate_gauge(gauge, "max"), "none", decimals)


def _build_player_panels() -> list[Panel]:
    player_counts = {
        "players": POOL_SCOPE.group_by("rating").aggregate_gauge(POOL_PLAYERS_BY_RATING, "max")
    }
    description = "The number of rated players per 100-point bucket."
    return [
        sort_bars_numerically(
            build_bar_chart_panel(
                "Rating distribution", description, "none", "rating", player_counts
            ),
            "rating",
        ),
        build_time_series_panel(
            "Mean rating of active players",
            "A sustained rise is inflation, and a fall is deflation. Use a time range of weeks.",
            "none",
            {"mean rating": POOL_SCOPE.aggregate_gauge(POOL_MEAN_ACTIVE_RATING, "max")},
        ),
        build_time_series_panel(
            "Players",
            "A player is active if they played in the pool's last 30 days of games.",
            "short",
            {
                "rated": POOL_SCOPE.aggregate_gauge(POOL_PLAYERS, "max"),
                "active": POOL_SCOPE.aggregate_gauge(POOL_ACTIVE_PLAYERS, "max"),
            },
        ),
    ]


def _build_result_panels() -> list[Panel]:
    provisional_count = POOL_SCOPE.aggregate_gauge(POOL_PROVISIONAL_PLAYERS, "max")
    player_count = POOL_SCOPE.aggregate_gauge(POOL_PLAYERS, "max")
    draw_parameter = POOL_SCOPE.aggregate_gauge(DRAW_PARAMETER, "max")
    return [
        build_time_series_panel(
            "Provisional players",
            "The fraction of players whose rating is provisional.",
            "percentunit",
            {"provisional": f"{provisional_count} / {player_count}"},
        ),
        _build_smoothed_panel(
            "Draws",
            "The fraction of games that were drawn, and its prediction. The two should be equal. "
            "Draws raise every model's log-loss.",
            "percentunit",
            {
                "actual": POOL_SCOPE.build_mean(DRAWS_TOTAL, SCORED_GAMES_TOTAL),
                "predicted": POOL_SCOPE.build_mean(EXPECTED_DRAWS_TOTAL, SCORED_GAMES_TOTAL),
            },
        ),
        build_time_series_panel(
            "Draw probability between equals",
            "The learned probability of a draw when both sides have an expected score of 0.5.",
            "percentunit",
            {"draw": f"{draw_parameter} / ({draw_parameter} + 2)"},
        ),
        _build_smoothed_panel(
            "First side's score",
            "The mean score of the side listed first, in games with `neutral: false`. "
            "Near 100%, the producer is listing the winner first.",
            "percentunit",
            {"first side": queries.build_first_side_score(POOL_SCOPE)},
            0.5,
        ).no_value("all games are neutral"),
    ]


def _build_smoothed_panel(
    title: str,
    description: str,
    unit: str,
    expressions_by_legend: dict[str, str],
    reference_value: float | None = None,
) -> Panel:
    panel = build_time_series_panel(
        title, description, unit, expressions_by_legend, reference_value
    )
    return panel.max_data_points(MAX_DATA_POINTS).interval("15s")


def _convert_to_millinats(nats_expression: str) -> ValueQuery:
    return ValueQuery(f"1000 * ({nats_expression})", MILLINATS_UNIT, 1)
