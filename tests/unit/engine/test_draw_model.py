"""The learned draw probability, in calibration events, predictions, metrics and snapshots."""

import math
from datetime import UTC, datetime

import msgspec
import numpy as np
import pytest

from stream_rater.engine.calibration.draw_model import compute_draw_probabilities
from stream_rater.engine.calibration.forecast_scores import ForecastScores
from stream_rater.engine.config.settings import STANDARD_MODELS, Configuration, PoolSettings
from stream_rater.engine.entries import ConfigEntry, TickEntry
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.pool.validation import validate_pool_state
from stream_rater.engine.queries.parameters import PoolQuery
from stream_rater.engine.queries.pools import query_calibration
from stream_rater.engine.queries.prediction import AboutSides, query_prediction
from stream_rater.engine.shard import Shard
from stream_rater.events.calibration_metric import CalibrationMetric
from stream_rater.events.calibration_summary import summarize
from stream_rater.metrics.pool_labels import PoolMetrics
from stream_rater.metrics.quality_metrics import DRAW_PARAMETER, EXPECTED_DRAWS_TOTAL
from stream_rater.models.kernels.model_input import build_model_input
from tests.support.event_factories import make_batch, make_duel
from tests.support.in_memory_ledger import copy_via_snapshot

NOW = datetime(2024, 1, 1, tzinfo=UTC)
STRENGTHS = np.exp(np.linspace(-1.2, 1.2, 20))


def make_davidson_games(game_count, draw_parameter, first_id=0):
    """Return random duels whose results follow Davidson's model with `STRENGTHS`."""
    rng, games = np.random.default_rng(first_id), []
    for game_id in range(first_id, first_id + game_count):
        players = rng.choice(len(STRENGTHS), 2, replace=False)
        win, loss = STRENGTHS[players]
        odds = np.array([win, draw_parameter * math.sqrt(win * loss), loss])
        result = str(rng.choice(["1-0", "1/2-1/2", "0-1"], p=odds / odds.sum()))
        games.append(make_duel(game_id, *map(str, players), result=result))
    return games


def rate_and_close_window(shard, games):
    shard.apply_entry(make_batch(games))
    [window] = shard.apply_entry(TickEntry(0)).calibration_metrics
    return window


def predict_sides(shard, players):
    query = AboutSides(pool="default", players=list(map(str, players)))
    return query_prediction(shard.pools["default"], query, NOW).sides


@pytest.fixture(scope="module")
def shard_with_draws():
    shard = Shard()
    rate_and_close_window(shard, make_davidson_games(2000, draw_parameter=1))
    return shard


@pytest.mark.parametrize("draw_parameter", [1e-4, 0.3, 2, 5000])
def test_draw_probability_satisfies_davidson_equation(draw_parameter):
    expected_scores = np.linspace(0.01, 0.99, 99)
    draw = compute_draw_probabilities(expected_scores, draw_parameter)
    win, loss = expected_scores - draw / 2, 1 - expected_scores - draw / 2
    assert min(win.min(), loss.min()) > 0
    assert draw == pytest.approx(draw_parameter * np.sqrt(win * loss), rel=1e-4)


@pytest.mark.parametrize("model", STANDARD_MODELS)
@pytest.mark.parametrize("draw_parameter", [0.3, 2])
def test_pool_learns_draw_parameter_and_predicts_draw_count(model, draw_parameter):
    shard = Shard(Configuration(defaults=PoolSettings(model=model, shadows=())))
    window = rate_and_close_window(shard, make_davidson_games(3000, draw_parameter))
    assert window.draw_parameter == pytest.approx(draw_parameter, rel=0.25)
    assert window.draw_forecasts == 3000
    assert window.expected_draws == pytest.approx(window.draws, rel=0.06)


def test_draw_parameter_follows_rule_change():
    shard = Shard()
    rate_and_close_window(shard, make_davidson_games(2000, draw_parameter=2))
    window = rate_and_close_window(shard, make_davidson_games(2000, 0.2, first_id=2000))
    assert window.draw_parameter == pytest.approx(0.2, rel=0.3)


@pytest.mark.parametrize(("result", "expected_draw"), [("1-0", 0), ("1/2-1/2", 1)])
def test_draw_probability_without_draws_or_with_only_draws_converges_quickly(result, expected_draw):
    shard = Shard()
    games = [make_duel(index, *"ab"[:: (-1) ** index], result=result) for index in range(100)]
    rate_and_close_window(shard, games)
    draw = predict_sides(shard, "ab")[0].probabilities.draw
    assert 0 < abs(draw - expected_draw) < (0.03 if expected_draw else 0.002)


@pytest.mark.parametrize("ranks", [[1, 1, 1], [1, 1, 2], [1, 2, 3]])
def test_draw_forecast_does_not_use_result_of_its_game(ranks):
    game = {"players": ["a", "b", "c"], "ranks": ranks}
    scores = ForecastScores(["live"])
    scores.score_games(
        build_model_input(make_batch([game])), np.arange(1), np.full((1, 3), 0.5), True
    )
    # The initial draw parameter is 0.1.
    assert scores.to_calibration_sums().expected_draws == pytest.approx(0.1 / 2.1)


def test_draw_state_is_independent_of_batches_and_snapshots():
    games, shard = make_davidson_games(200, draw_parameter=1), Shard()
    for start in range(0, 189, 7):
        shard.apply_entry(make_batch(games[start : start + 7]))
        shard = copy_via_snapshot(shard)
    assert rate_and_close_window(shard, games[189:]) == rate_and_close_window(Shard(), games)


def test_draw_parameter_is_kept_when_live_model_changes(shard_with_draws):
    shard = copy_via_snapshot(shard_with_draws)
    expected = shard.pools["default"].calibration_windows.draw_parameter
    settings = PoolSettings(model="elo", shadows=())
    shard.apply_entry(ConfigEntry(Configuration(revision=1, defaults=settings), 0))
    assert shard.pools["default"].calibration_windows.draw_parameter == expected


def test_state_without_draw_tables_starts_from_stored_draw_rate(shard_with_draws):
    pool = shard_with_draws.pools["default"]
    state, restored_pool = pool.export_state(), Pool(pool.name, pool.settings)
    tables = state["calibration"]
    state["calibration"] = {"counts": tables["counts"]} | {
        name: tables[name][..., :42].copy() for name in ("window", "closed")
    }
    validate_pool_state(state, restored_pool.list_components())
    restored_pool.restore_state(state)
    calibration = query_calibration(restored_pool, PoolQuery(pool="default"))
    assert calibration.draw_parameter == pytest.approx(1, rel=0.1)
    expected_total = query_calibration(pool, PoolQuery(pool="default")).total
    assert calibration.total == msgspec.structs.replace(expected_total, expected_draw_rate=None)


def test_event_without_draw_fields_decodes_and_is_left_out_of_expected_draw_rate():
    window = rate_and_close_window(Shard(), make_davidson_games(50, draw_parameter=1))
    fields = msgspec.to_builtins(window)
    for name in ("draw_forecasts", "expected_draws", "draw_parameter"):
        del fields[name]
    summary = summarize([msgspec.convert(fields, CalibrationMetric), window])
    assert (summary.games, summary.expected_draw_rate) == (100, window.expected_draws / 50)


def test_duel_prediction_follows_learned_draw_parameter(shard_with_draws):
    first, second = (side.probabilities for side in predict_sides(shard_with_draws, [15, 5]))
    draw_parameter = shard_with_draws.pools["default"].calibration_windows.draw_parameter
    assert (first.win, first.draw, first.loss) == (second.loss, second.draw, second.win)
    assert first.win > 2 * first.loss
    assert first.draw == pytest.approx(draw_parameter * (first.win * first.loss) ** 0.5, abs=1e-3)


@pytest.mark.parametrize("side_count", [2, 3, 70])
def test_probabilities_sum_to_one_and_preserve_expected_score(shard_with_draws, side_count):
    for side in predict_sides(shard_with_draws, range(side_count)):
        win, draw, loss = msgspec.structs.astuple(side.probabilities)
        assert min(win, draw, loss) > 0
        assert win + draw + loss == pytest.approx(1, abs=2e-4)
        assert win + draw / 2 == pytest.approx(side.expected, abs=2e-4)


def test_draw_probability_with_three_sides_is_mean_over_opponents():
    shard = Shard(Configuration(defaults=PoolSettings(model="elo", shadows=())))
    rate_and_close_window(shard, make_davidson_games(500, draw_parameter=1))
    duel_draws = [predict_sides(shard, [0, other])[0].probabilities.draw for other in (1, 19)]
    draw = predict_sides(shard, [1, 0, 19])[1].probabilities.draw
    assert draw == pytest.approx(np.mean(duel_draws), abs=2e-4)


def test_metrics_have_expected_draws_and_draw_parameter():
    shard, metrics = Shard(), PoolMetrics(())
    window = rate_and_close_window(shard, make_davidson_games(50, draw_parameter=1))
    metrics.record_windows([window])
    samples = dict(metrics.collect_samples(list(shard.pools.values())))
    assert samples[EXPECTED_DRAWS_TOTAL, ("default",)] == window.expected_draws
    assert samples[DRAW_PARAMETER, ("default",)] == window.draw_parameter
