"""The Prometheus recording and alerting rules. Each alert has an entry in docs/runbook.md.

An alert on predictions requires a minimum game count, a minimum effect size, and an effect of at
least three standard errors.
"""

from typing import Any

import yaml

from deploy.monitoring import queries
from deploy.monitoring.queries import QueryScope
from stream_rater.metrics.exposition import MetricFamily
from stream_rater.metrics.pool_labels import OVERFLOW_POOL_LABEL
from stream_rater.metrics.quality_metrics import (
    COMPARED_GAMES_TOTAL,
    FIRST_SIDE_GAMES_TOTAL,
    FORECASTS_TOTAL,
    POOL_ACTIVE_PLAYERS,
    POOL_MEAN_ACTIVE_RATING,
)
from stream_rater.metrics.worker_metrics import (
    BUILD_INFO,
    GAMES_RECEIVED_TOTAL,
    GAMES_REJECTED_TOTAL,
    HISTORY_RECORDED_UNTIL_TIMESTAMP_SECONDS,
    INPUT_EXPIRED_TOTAL,
    INPUT_LAG_GAMES,
    POOL_HALTED,
    PUBLISHED_UNTIL_TIMESTAMP_SECONDS,
    SETTINGS_IGNORED,
    THROTTLE_SECONDS_TOTAL,
    WORKER_PARTITIONS,
    WORKER_READY,
)

MIN_GAME_COUNT = 500
"""The number of games per day that a pool needs for an alert on predictions or results."""
MIN_ACTIVE_PLAYER_COUNT = 200
"""The number of active players that a pool needs for the inflation alert."""
MIN_Z_SCORE = 3
"""The smallest effect that fires an alert, in standard errors."""
MIN_GAIN_NATS = 0.005
"""The smallest difference in log-loss per game that fires an alert."""
SLOPE_TOLERANCE = 0.25
"""The allowed distance of the calibration slope from 1."""
MAX_INFLATION_POINTS = 25
"""The allowed rise or fall, in one week, of the mean rating of active players."""
FIRST_SIDE_TOLERANCE = 0.25
"""The allowed distance from 0.5 of the mean score of the side listed first.

A win scores 1, a draw 0.5 and a loss 0. The first mover in chess averages about 0.55, and home
teams up to about 0.65.
"""
MAX_LAG_SECONDS = 60
"""The allowed age of the oldest unprocessed game."""
MAX_THROTTLE_RATE = 0.25
"""The allowed seconds of quota delay per second, summed over a worker's connections."""
MAX_HISTORY_LAG_SECONDS = 900
"""The allowed time since the history database was last up to date."""

ANY_JOB_MATCHER = 'job!=""'
"""The Helm chart replaces this matcher with one that selects its own release."""
JOB_SCOPE = QueryScope(ANY_JOB_MATCHER, "5m", "job")
WORKER_SCOPE = JOB_SCOPE.group_by("job, instance")
POOL_SCOPE = (
    JOB_SCOPE.with_matchers(f'pool!="{OVERFLOW_POOL_LABEL}"')
    .with_window("1d")
    .group_by("job, pool")
)
LIVE_MODEL_SCOPE = POOL_SCOPE.with_matchers('role="live"').group_by("job, pool, model")
# The label `over` selects the reference model of a gain: "live", or "baseline" (fixed-K Elo).
MODEL_PAIR_SCOPE = POOL_SCOPE.group_by("job, pool, model, role, over")

_POOL_TEMPLATE = "In pool {{ $labels.pool }}"
_MODEL_TEMPLATE = _POOL_TEMPLATE + ", model {{ $labels.model }}"
_LOG_LOSS_TEMPLATE = (
    _MODEL_TEMPLATE + ' has a log-loss {{ $value | printf "%.0f" }} millinats per game'
)

Rule = dict[str, Any]


def render_yaml() -> str:
    """Return the content of the Prometheus rule file."""
    groups = [
        {"name": "stream-rater-service", "rules": _build_service_alerts()},
        {"name": "stream-rater-quality", "interval": "2m", "rules": _build_quality_rules()},
    ]
    header = "# Generated from deploy/monitoring/rules.py by `make generate`.\n"
    return header + yaml.safe_dump({"groups": groups}, sort_keys=False, width=100)


def _build_service_alerts() -> list[Rule]:
    lag_seconds = queries.build_lag_seconds(JOB_SCOPE)
    lag_games = queries.build_lag_games(JOB_SCOPE)
    build_info = JOB_SCOPE.select_series(BUILD_INFO)
    published_until = JOB_SCOPE.select_series(PUBLISHED_UNTIL_TIMESTAMP_SECONDS)
    publishing_stalled = f"group by (job, instance) (changes({published_until}[2m]) == 0)"
    ingest_rate = WORKER_SCOPE.with_window("2m").sum_rate(GAMES_RECEIVED_TOTAL)
    ingest_stalled = f"{WORKER_SCOPE.aggregate_gauge(INPUT_LAG_GAMES)} > 0 and {ingest_rate} == 0"
    no_partition_assigned = f"{JOB_SCOPE.aggregate_gauge(WORKER_PARTITIONS)} == 0"
    rejected_count = JOB_SCOPE.sum_increase(GAMES_REJECTED_TOTAL)
    received_count = JOB_SCOPE.sum_increase(GAMES_RECEIVED_TOTAL)
    history_lag = queries.build_age_seconds(JOB_SCOPE, HISTORY_RECORDED_UNTIL_TIMESTAMP_SECONDS)
    return [
        _build_alert(
            "Absent",
            f"absent({build_info})",
            "5m",
            "critical",
            "No worker is running.",
            "Prometheus has scraped no worker for 5 minutes. Games accumulate in Kafka.",
        ),
        _build_alert(
            "WorkerNotReady",
            f"{JOB_SCOPE.select_series(WORKER_READY)} == 0"
            f" or {JOB_SCOPE.select_series('up')} == 0 and on (job) {build_info}",
            "10m",
            "warning",
            "A worker is down or not ready.",
            "{{ $labels.instance }} has not been ready for 10 minutes.",
        ),
        _build_alert(
            "Stalled",
            f"{publishing_stalled} or {ingest_stalled} or {no_partition_assigned}",
            "3m",
            "critical",
            "Game processing has stalled.",
            '{{ or $labels.instance "The service" }} has made no progress for at least 3 minutes.',
        ),
        _build_alert(
            "PartitionRefused",
            WORKER_SCOPE.with_matchers('state="refused"').aggregate_gauge(WORKER_PARTITIONS)
            + " > 0",
            "1m",
            "critical",
            "Kafka has lost or changed ledger records.",
            "{{ $labels.instance }} has rejected {{ $value }} ledger partitions. "
            "See its log for the cause.",
        ),
        _build_alert(
            "PoolHalted",
            JOB_SCOPE.group_by("job, pool, partition, offset").aggregate_gauge(POOL_HALTED)
            + " > 0",
            "0m",
            "critical",
            "An unexpected error has halted a pool.",
            "Pool {{ $labels.pool }} is halted at offset {{ $labels.offset }} of ledger partition "
            "{{ $labels.partition }}. Run `stream-rater check` for the cause.",
        ),
        _build_alert(
            "InputExpired",
            f"{JOB_SCOPE.with_window('1h').sum_increase(INPUT_EXPIRED_TOTAL)} > 0"
            f" or {_build_new_series_sum(INPUT_EXPIRED_TOTAL)}",
            "0m",
            "critical",
            "Games were deleted before they were rated.",
            "Kafka's retention deleted input records that no worker had consumed.",
        ),
        _build_alert(
            "LagGrowing",
            f"deriv(({lag_games})[10m:1m]) > 0 and {lag_seconds} > {MAX_LAG_SECONDS}",
            "10m",
            "warning",
            "Games arrive faster than they are rated.",
            "The lag exceeds one minute, and the backlog has grown for 10 minutes.",
        ),
        _build_alert(
            "Throttled",
            JOB_SCOPE.group_by("job, instance, request").sum_rate(THROTTLE_SECONDS_TOTAL)
            + f" > {MAX_THROTTLE_RATE}",
            "15m",
            "warning",
            "A Kafka quota limits the throughput.",
            "Brokers have delayed the {{ $labels.request }} requests of {{ $labels.instance }} "
            "for 15 minutes.",
        ),
        _build_alert(
            "DeadLetters",
            f"{rejected_count} >= 20 and {rejected_count} > 0.01 * {received_count}",
            "0m",
            "warning",
            "Many games are being rejected.",
            '{{ $value | printf "%.0f" }} games, over 1% of the input, were rejected in 5 minutes.',
        ),
        _build_alert(
            "HistoryBehind",
            f"{history_lag} > {MAX_HISTORY_LAG_SECONDS}",
            "15m",
            "warning",
            "The history database is out of date.",
            "The history lag of {{ $labels.instance }} is {{ $value | humanizeDuration }}.",
        ),
        _build_alert(
            "SettingsIgnored",
            f"{JOB_SCOPE.aggregate_gauge(SETTINGS_IGNORED)} > 0",
            "15m",
            "warning",
            "A change to the pools file is ignored.",
            "The ledger contains different settings with the same or a higher revision.",
        ),
    ]


def _build_new_series_sum(counter: MetricFamily) -> str:
    """Return the sum of the positive series of `counter` that did not exist an hour ago.

    A worker detects expired input at startup, before Prometheus has scraped the counter at 0, so
    `increase()` misses that increment.
    """
    selector = JOB_SCOPE.select_series(counter)
    return f"sum by (job) ({selector} > 0 unless {selector} offset 1h)"


def _build_quality_rules() -> list[Rule]:
    gain = _format_recording_rule_name("gain")
    gain_error = _format_recording_rule_name("gain_error")
    compared_count = _format_recording_rule_name("compared_games")
    # A gain is a reduction in log-loss. "coin" and "uniform" both mean a constant forecast of 0.5.
    gain_over_uniform = _format_recording_rule_name("gain_over_coin")
    log_loss_error = _format_recording_rule_name("log_loss_error")
    forecast_count = _format_recording_rule_name("forecasts")
    slope = _format_recording_rule_name("slope")
    slope_error = _format_recording_rule_name("slope_error")
    recorded_expressions = {
        gain: queries.build_gain(MODEL_PAIR_SCOPE),
        gain_error: queries.build_gain_error(MODEL_PAIR_SCOPE),
        compared_count: MODEL_PAIR_SCOPE.sum_increase(COMPARED_GAMES_TOTAL),
        gain_over_uniform: queries.build_gain_over_uniform(LIVE_MODEL_SCOPE),
        log_loss_error: queries.build_log_loss_error(LIVE_MODEL_SCOPE),
        forecast_count: LIVE_MODEL_SCOPE.sum_increase(FORECASTS_TOTAL),
        slope: queries.build_slope(LIVE_MODEL_SCOPE),
        slope_error: queries.build_slope_error(LIVE_MODEL_SCOPE),
    }
    recording_rules = [
        {"record": name, "expr": expression} for name, expression in recorded_expressions.items()
    ]

    live_gain = JOB_SCOPE.with_matchers('role="live", over="baseline"').select_series(gain)
    shadow_gain = JOB_SCOPE.with_matchers('over="live"').select_series(gain)
    live_slope = JOB_SCOPE.select_series(slope)
    worse_than_baseline = _build_significance_filter(
        f"-{live_gain}", MIN_GAIN_NATS, gain_error, compared_count
    )
    worse_than_uniform = _build_significance_filter(
        f"-{JOB_SCOPE.select_series(gain_over_uniform)}",
        MIN_GAIN_NATS,
        log_loss_error,
        forecast_count,
    )
    miscalibrated = _build_significance_filter(
        f"abs({live_slope} - 1)", SLOPE_TOLERANCE, slope_error, forecast_count
    )
    shadow_better = _build_significance_filter(
        shadow_gain, MIN_GAIN_NATS, gain_error, compared_count
    )
    return [
        # The factor 1000 in these alerts converts nats to millinats.
        *recording_rules,
        _build_alert(
            "WorseThanBaseline",
            f"1000 * {worse_than_baseline}",
            "30m",
            "warning",
            "The live model predicts worse than fixed-K Elo.",
            f"{_LOG_LOSS_TEMPLATE} above Elo's over the last day.",
        ),
        _build_alert(
            "WorseThanCoin",
            f"1000 * {worse_than_uniform}",
            "30m",
            "warning",
            "The live model predicts worse than a coin flip.",
            f"{_LOG_LOSS_TEMPLATE} above a coin flip's over the last day.",
        ),
        _build_alert(
            "Miscalibrated",
            f"{live_slope} and {miscalibrated}",
            "30m",
            "warning",
            "The calibration slope is far from 1.",
            _MODEL_TEMPLATE + ' has a slope of {{ $value | printf "%.2f" }} over the last day.',
        ),
        _build_alert(
            "ShadowBeatsLive",
            f"1000 * {shadow_better}",
            "30m",
            "info",
            "A shadow model predicts significantly better than the live model.",
            f"{_LOG_LOSS_TEMPLATE} below the live model's over the last day.",
        ),
        _build_inflation_alert(),
        _build_first_side_alert(),
    ]


def _build_inflation_alert() -> Rule:
    def build_daily_mean(gauge: MetricFamily, offset: str = "") -> str:
        return f"avg by (job, pool) (avg_over_time({JOB_SCOPE.select_series(gauge)}[1d]{offset}))"

    week_offset = " offset 7d"
    current_rating = build_daily_mean(POOL_MEAN_ACTIVE_RATING)
    previous_rating = build_daily_mean(POOL_MEAN_ACTIVE_RATING, week_offset)
    change = f"({current_rating} - {previous_rating})"
    player_count_filters = [
        f"{build_daily_mean(POOL_ACTIVE_PLAYERS, offset)} >= {MIN_ACTIVE_PLAYER_COUNT}"
        for offset in ("", week_offset)
    ]
    return _build_alert(
        "Inflation",
        " and ".join([change, f"abs{change} > {MAX_INFLATION_POINTS}", *player_count_filters]),
        "30m",
        "warning",
        "Ratings are inflating or deflating.",
        _POOL_TEMPLATE
        + ', the mean active rating changed by {{ $value | printf "%+.0f" }} points in a week.',
    )


def _build_first_side_alert() -> Rule:
    score = queries.build_first_side_score(POOL_SCOPE)
    game_count = POOL_SCOPE.sum_increase(FIRST_SIDE_GAMES_TOTAL)
    return _build_alert(
        "FirstSideImplausible",
        f"{score} and abs({score} - 0.5) > {FIRST_SIDE_TOLERANCE}"
        f" and {game_count} >= {MIN_GAME_COUNT}",
        "30m",
        "warning",
        "The first side's score is implausible.",
        _POOL_TEMPLATE
        + ", the first side has scored {{ $value | humanizePercentage }} over the last day.",
    )


def _build_significance_filter(
    effect: str, min_effect: float, standard_error: str, game_count: str
) -> str:
    """Return `effect`, filtered by `min_effect`, `MIN_Z_SCORE` and `MIN_GAME_COUNT`.

    In PromQL, `a > b > c` keeps the series of `a` that exceed both `b` and `c`.
    """
    return (
        f"({effect} > {min_effect} > {MIN_Z_SCORE} * {standard_error}"
        f" and {game_count} >= {MIN_GAME_COUNT})"
    )


def _format_recording_rule_name(statistic: str) -> str:
    return f"job_pool_model:stream_rater_{statistic}:1d"


def _build_alert(
    name: str, expression: str, for_duration: str, severity: str, summary: str, description: str
) -> Rule:
    """Return an alerting rule that fires after `expression` has held for `for_duration`."""
    return {
        "alert": f"StreamRater{name}",
        "expr": expression,
        "for": for_duration,
        "labels": {"severity": severity},
        "annotations": {
            "summary": summary,
            "description": description,
            "runbook_url": f"docs/runbook.md#streamrater{name.lower()}",
        },
    }
