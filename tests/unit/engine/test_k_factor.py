"""The recommended K factor (`advice`), against the measured log-loss of Elo with fixed Ks."""

import json

import numpy as np
import pytest

from stream_rater.engine.config.settings import PoolSettings
from stream_rater.engine.entries import TickEntry
from stream_rater.engine.shard import Shard
from stream_rater.events.calibration_summary import summarize
from stream_rater.models.settings import AdaptiveSettings, EloSettings
from stream_rater.offline.model_selection import build_comparison_configuration
from stream_rater.offline.simulation.league import League, LeagueSettings
from tests.support.cli_runner import run_cli
from tests.support.event_factories import DAY_MS, make_batch
from tests.support.in_memory_ledger import copy_via_snapshot

K_FACTORS = (8, 16, 24, 32, 48, 64, 128)
MODELS = {"adaptive": AdaptiveSettings()} | {str(k): EloSettings(k=float(k)) for k in K_FACTORS}


def make_seasonal_games(season_count):
    """Return weekly games with scores among 32 teams, whose skills revert between seasons."""
    rng, games = np.random.default_rng(0), []
    skills = rng.normal(0, 6, 32)  # In points of the score margin.
    for season in range(season_count):
        skills = 0.6 * skills + rng.normal(0, 4.8, 32)
        for week in range(16):
            for players in rng.permutation(32).reshape(-1, 2).tolist():
                margin = round(skills[players[0]] - skills[players[1]] + rng.normal(0, 13)) or 1
                games.append(
                    {
                        "game_id": len(games),
                        "finished_at": (4000 + 365 * season + 7 * week) * DAY_MS,
                        "players": players,
                        "result": "1-0" if margin > 0 else "0-1",
                        "scores": [60 + margin, 60],
                    }
                )
    return games


def rate_batches(batches, models=MODELS):
    """Return the calibration windows of `batches`, with a snapshot and a restore after each."""
    shard, windows = Shard(build_comparison_configuration(PoolSettings(), models)), []
    for entry in (*batches, TickEntry(0)):
        windows += shard.apply_entry(entry).calibration_metrics
        shard = copy_via_snapshot(shard)
    return windows


def measure_excess_millinats(windows):
    """Return the known players' log-loss with the advised K, minus that with the best K."""
    models = summarize(windows).models
    losses = [1000 * models[str(k)]["known"].log_loss.value for k in K_FACTORS]
    return np.interp(np.log(windows[-1].advice.k), np.log(K_FACTORS), losses) - min(losses)


def test_advice_with_scores_and_mean_reversion_is_near_best_k():
    windows = rate_batches([make_batch(make_seasonal_games(40))])
    assert measure_excess_millinats(windows) < 2
    assert windows[-1].advice.k_floor <= windows[-1].advice.k


def test_advice_with_player_churn_is_near_best_k():
    league = League(LeagueSettings(player_count=200, drift=5, churn=0.005), seed=0)
    assert measure_excess_millinats(rate_batches([league.play_rounds(800)])[3:]) < 2


def test_advice_in_game_of_luck_is_low():
    skill_games = make_seasonal_games(5)
    results = np.random.default_rng(0).choice(["1-0", "0-1"], len(skill_games)).tolist()
    luck_games = [
        game | {"result": result, "scores": None, "finished_at": 4000 * DAY_MS}
        for game, result in zip(skill_games, results, strict=True)
    ]
    assert rate_batches([make_batch(luck_games)])[-1].advice.k < 12


def test_advice_is_independent_of_batches_and_of_live_model():
    games = make_seasonal_games(6)
    advice = rate_batches([make_batch(games)])[-1].advice
    batches = [make_batch(games[start : start + 333]) for start in range(0, len(games), 333)]
    shadow_advice = rate_batches(batches, {"elo": EloSettings()} | MODELS)[-1].advice
    assert advice is not None
    assert shadow_advice == advice


def test_tune_advises_best_k_of_its_table(write_file):
    path = write_file("\n".join(map(json.dumps, make_seasonal_games(20))))
    tuning = json.loads(run_cli("tune", path, "--json").stdout)["pools"]["default"]
    advice, curves = tuning["advice"], tuning["k"]
    assert advice["k"] == pytest.approx(curves["later"]["best"], rel=0.3)
    assert advice["k_floor"] <= advice["k"] == curves["known"]["best"]
