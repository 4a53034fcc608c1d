"""Forecast scores, calibration windows and population statistics."""

import math
import random
import statistics

import msgspec
import numpy as np
import pytest

from stream_rater.batches.game_decoder import convert_game_events
from stream_rater.engine.calibration import windows
from stream_rater.engine.calibration.forecast_scores import ForecastScores
from stream_rater.engine.calibration.population import MAX_SAMPLED_PLAYERS, compute_population
from stream_rater.engine.config.settings import Configuration, PoolSettings
from stream_rater.engine.entries import ConfigEntry, TickEntry
from stream_rater.engine.pool.players import PLAYER_DTYPE
from stream_rater.engine.shard import Shard
from stream_rater.events.calibration_metric import CalibrationMetric
from stream_rater.events.calibration_summary import sum_windows, summarize
from stream_rater.events.game_finished import GameFinished
from stream_rater.models.kernels.model_input import build_model_input
from tests.support.event_factories import DAY_MS, make_duel
from tests.support.in_memory_ledger import copy_via_snapshot

RESULTS_BY_SCORE = {1: "1-0", 0.5: "1/2-1/2", 0: "0-1"}


def make_scored_game(game_id, score, players=("ana", "bo"), day=0, **fields):
    """Return a duel in which the first of `players` has `score`."""
    result = RESULTS_BY_SCORE[score]
    event = make_duel(
        game_id, *players, finished_at=(20_000 + day) * DAY_MS, result=result, **fields
    )
    return GameFinished(**event)


def make_scored_games(scores):
    return [make_scored_game(index, score) for index, score in enumerate(scores)]


def make_random_games(game_count):
    """Return one duel per day, with random players and results."""
    rng = random.Random(0)
    return [
        make_scored_game(index, rng.choice([0, 0.5, 1, 1]), rng.sample(range(12), 2), day=index)
        for index in range(game_count)
    ]


def score_forecasts(events, default_neutral=True, **forecasts_by_model):
    """Return the calibration summary of each model's forecasts for the pairs of `events`."""
    model_input = build_model_input(convert_game_events(events).games)
    forecasts = np.array(list(forecasts_by_model.values()))
    scores = ForecastScores(list(forecasts_by_model))
    scores.score_games(model_input, np.arange(len(events)), forecasts, default_neutral)
    return summarize([scores.to_calibration_sums()])


def collect_metrics(events, batch_size=1000, shard=None):
    """Apply `events` and then a tick to `shard`, and return the calibration metrics."""
    shard = shard or Shard()
    batches = [
        convert_game_events(events[start : start + batch_size]).games
        for start in range(0, len(events), batch_size)
    ]
    return [
        metric
        for entry in (*batches, TickEntry(0))
        for metric in shard.apply_entry(entry).calibration_metrics
    ]


def compute_log_loss(forecast, score):
    return -score * math.log(forecast) - (1 - score) * math.log(1 - forecast)


def flatten_leaves(value, path=()):
    """Return the leaves of the nested `value` by path, in a form that `pytest.approx` accepts."""
    value = msgspec.to_builtins(value)
    if not isinstance(value, dict | list):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        leaf_path: leaf
        for key, child in children
        for leaf_path, leaf in flatten_leaves(child, (*path, key)).items()
    }


def make_player_table(ratings):
    """Return a table of rated players who have `ratings` and one game each."""
    players = np.zeros(len(ratings), PLAYER_DTYPE)
    players["rating"], players["known"], players["games"] = ratings, True, 1
    return players


def test_quality_measures_match_their_definitions():
    scores = [1, 0, 0.5, 1, 0]
    live_forecasts, elo_forecasts = [0.8, 0.6, 0.3, 0.5, 0.1], [0.6, 0.6, 0.5, 0.4, 0.3]
    summary = score_forecasts(make_scored_games(scores), live=live_forecasts, elo=elo_forecasts)
    quality = summary.models["live"]["all"]
    losses = list(map(compute_log_loss, live_forecasts, scores, strict=True))
    elo_losses = map(compute_log_loss, elo_forecasts, scores, strict=True)
    gains = [elo_loss - loss for elo_loss, loss in zip(elo_losses, losses, strict=True)]
    # `gain_over_baseline` is the log-loss reduction relative to Elo.
    for estimate, sample in (quality.log_loss, losses), (quality.gain_over_baseline, gains):
        assert estimate.value == pytest.approx(statistics.mean(sample))
        assert estimate.error == pytest.approx(statistics.stdev(sample) / math.sqrt(5))
    # `gain_over_coin` is the reduction relative to a constant forecast of 0.5.
    assert quality.gain_over_coin.value == pytest.approx(math.log(2) - statistics.mean(losses))
    assert quality.brier == pytest.approx((0.04 + 0.36 + 0.04 + 0.25 + 0.01) / 5)
    # Of the 4 decisive games, 2 are forecast correctly, and the forecast of 0.5 counts as half.
    assert quality.accuracy == 2.5 / 4
    assert summary.draw_rate == 0.2
    assert summary.models["elo"]["all"].gain_over_baseline is None
    assert summary.models["elo"]["all"].gains["live"].value == pytest.approx(-np.mean(gains))


@pytest.mark.parametrize("true_slope", [0.4, 0.8, 1.0, 1.6])
def test_slope_estimate_on_simulated_games_matches_true_slope(true_slope):
    rng = np.random.default_rng(1)
    logits = rng.normal(0, 1.2, 20_000)
    wins = rng.random(len(logits)) < 1 / (1 + np.exp(-true_slope * logits))
    summary = score_forecasts(make_scored_games(map(int, wins)), live=1 / (1 + np.exp(-logits)))
    estimate = summary.models["live"]["all"].slope
    assert estimate.error < 0.03
    assert estimate.value == pytest.approx(true_slope, abs=3 * estimate.error)


@pytest.mark.parametrize("forecasts", [[0.5, 0.5], [0.9, 0.7], [0.1, 0.3], [1.0, 0.0]])
def test_quality_measures_with_unidentifiable_slope_are_finite(forecasts):
    quality = score_forecasts(make_scored_games([1, 1]), live=forecasts).models["live"]["all"]
    assert math.isfinite(quality.log_loss.value)
    assert quality.slope is None or quality.slope.value == pytest.approx(0, abs=1e-3)


def test_summary_with_winner_always_listed_first_is_unchanged():
    forecasts, scores = [0.75, 0.5, 0.125, 0.5, 0.625], [0, 0, 1, 1, 0]
    winner_forecasts = [
        forecast if score else 1 - forecast
        for forecast, score in zip(forecasts, scores, strict=True)
    ]
    summary = score_forecasts(make_scored_games(scores), live=forecasts)
    assert summary == score_forecasts(make_scored_games([1] * 5), live=winner_forecasts)
    assert summary.first_side_score is None


def test_first_side_score_excludes_neutral_games():
    games = [
        make_scored_game(0, 1, neutral=False),
        make_scored_game(1, 0.5),
        make_scored_game(2, 0, neutral=True),
    ]
    assert score_forecasts(games, default_neutral=True, live=[0.5] * 3).first_side_score == 1
    assert score_forecasts(games, default_neutral=False, live=[0.5] * 3).first_side_score == 0.75


def test_game_with_three_sides_is_scored_as_mean_of_its_pairs():
    game = GameFinished(0, 1_700_000_000, players=["a", "b", "c"], ranks=[1, 2, 1], neutral=False)
    summary = score_forecasts([game], live=[0.7, 0.6, 0.2])
    quality = summary.models["live"]["all"]
    mean_loss = statistics.mean(map(compute_log_loss, [0.7, 0.6, 0.2], [1, 0.5, 0], strict=True))
    assert (quality.games, quality.log_loss.value) == (1, pytest.approx(mean_loss))
    assert (summary.draw_rate, summary.first_side_score) == (pytest.approx(1 / 3), 0.75)


def test_cohort_depends_on_game_count_and_idle_days():
    games = make_scored_games(index % 2 for index in range(33))
    games += [
        make_scored_game(33, 1, day=29),
        make_scored_game(34, 1, day=59),
        make_scored_game(35, 1, ("ana", "cy"), day=100),
    ]
    quality_by_cohort = summarize(collect_metrics(games)).models[PoolSettings().model]
    game_counts = {cohort: quality.games for cohort, quality in quality_by_cohort.items()}
    # A player is a newcomer for 30 games, and is returning after 30 idle days. The last game has
    # the newcomer cy. "known" is the sum of "returning" and "active".
    assert game_counts == {"all": 36, "newcomers": 31, "known": 5, "returning": 1, "active": 4}


def test_window_metrics_do_not_depend_on_batch_size(monkeypatch):
    monkeypatch.setattr(windows, "GAMES_PER_WINDOW", 100)
    metrics = collect_metrics(make_random_games(350))
    window_ranges = [(metric.first_game, metric.games) for metric in metrics]
    assert window_ranges == [(1, 100), (101, 100), (201, 100), (301, 50)]
    assert metrics == collect_metrics(make_random_games(350), batch_size=7)
    encoded_metrics = msgspec.json.encode(metrics)
    assert msgspec.json.decode(encoded_metrics, type=list[CalibrationMetric]) == metrics


def test_total_and_recent_sums_equal_sums_of_published_windows(monkeypatch):
    monkeypatch.setattr(windows, "GAMES_PER_WINDOW", 100)
    shard, games, metrics = Shard(), make_random_games(450), []
    for start in range(0, 450, 25):
        metrics += collect_metrics(games[start : start + 25], shard=shard)
        calibration_windows = shard.pools["default"].calibration_windows
        total_sums = calibration_windows.get_total_sums()
        recent_sums = calibration_windows.get_recent_sums()
        # The recent sums cover the current block of 100 games and the previous block.
        recent_metrics = [
            metric for metric in metrics if (metric.first_game - 1) // 100 >= start // 100 - 1
        ]
        for actual, expected in (
            (total_sums, sum_windows(metrics)),
            (recent_sums, sum_windows(recent_metrics)),
        ):
            assert flatten_leaves(actual) == pytest.approx(flatten_leaves(expected))
    assert (total_sums.games, recent_sums.games) == (450, 150)


def test_snapshot_preserves_open_window_and_total_sums():
    shard, games = Shard(), make_random_games(90)
    collect_metrics(games[:30], shard=shard)
    shard.apply_entry(convert_game_events(games[30:60]).games)
    restored_shard = copy_via_snapshot(shard)
    expected_metrics = collect_metrics(games[60:], shard=shard)
    assert collect_metrics(games[60:], shard=restored_shard) == expected_metrics
    assert (
        restored_shard.pools["default"].calibration_windows.get_total_sums()
        == shard.pools["default"].calibration_windows.get_total_sums()
    )


def test_total_sums_are_reset_when_model_list_changes():
    shard, games = Shard(), make_random_games(50)
    collect_metrics(games[:30], shard=shard)
    default_settings = PoolSettings()
    models = default_settings.models | {"elo_copy": default_settings.models["elo"]}
    settings = msgspec.structs.replace(default_settings, shadows=("elo_copy",), models=models)
    shard.apply_entry(ConfigEntry(Configuration(revision=1, defaults=settings), 0))
    [metric] = collect_metrics(games[30:], shard=shard)
    assert (metric.first_game, list(metric.models)) == (31, [default_settings.model, "elo_copy"])
    assert shard.pools["default"].calibration_windows.get_total_sums().games == 20


def test_mean_active_rating_excludes_inactive_and_fixed_players():
    players = make_player_table([1400, 1620, 1699, 1800, 0])
    players["last_game_at"][0] = -31 * DAY_MS * 1000
    players["provisional"][1] = True
    players["fixed"][3] = True
    # `known` is the stored name of the "has a rating" flag.
    players["known"][4] = False
    population = compute_population(players, now_microseconds=0, initial_rating=1500)
    assert (population.players, population.active, population.provisional) == (4, 2, 1)
    assert population.mean_active_rating == 1659.5
    # The buckets are a histogram of the ratings, in steps of 100 points.
    assert (population.lowest_bucket, population.buckets) == (1400, [1, 0, 2, 0, 1])


def test_population_above_max_sampled_players_is_sampled():
    ratings = np.random.default_rng(0).normal(1500, 200, 10 * MAX_SAMPLED_PLAYERS)
    players = make_player_table(ratings)
    population = compute_population(players, now_microseconds=0, initial_rating=1500)
    assert (population.stride, population.players) == (10, len(ratings))
    assert population.mean_active_rating == pytest.approx(1500, abs=5)
