"""The public Python API."""

import json

import numpy as np
import pytest

import stream_rater
from stream_rater import FileOptions, Rater, UserError
from stream_rater.models.model import Model
from stream_rater.offline.rater import InconsistentStateError
from tests.support.cli_runner import run_cli

DUEL = {"game_id": "1", "finished_at": 1_700_000_000, "players": ["ana", "bo"], "result": "1-0"}


def test_elo_win_by_favourite_matches_reference_values(write_file):
    rater = Rater(pools=write_file("defaults = { model = 'elo', models.elo.k = 20 }"))
    game = {
        "players": ["ana", np.int64(7)],
        "result": "1-0",
        "prior_ratings": {"ana": 1400, "7": 1200},
    }
    assert [round(change.after) for change in rater.rate([game])] == [1405, 1195]
    assert round(rater.rating(7)) == 1195
    with pytest.raises(KeyError):
        rater.rating("nobody")


@pytest.mark.parametrize("model", ["adaptive", "elo", "glicko", "glicko2"])
def test_predict_matches_next_game_and_changes_no_rating(league_file, model):
    rater = Rater(model)
    rater.rate_files(league_file)
    standings = rater.table()
    teams = [[standings[0].player, "newcomer"], [standings[-1].player, standings[-2].player]]
    prediction = rater.predict(*teams)
    assert rater.table() == standings
    game = {
        "pool": "league",
        "finished_at": standings[0].last_game_at,
        "teams": teams,
        "result": "0-1",
    }
    assert rater.rate([game])[0].expected == pytest.approx(prediction, abs=1e-4)
    # The first team has the top player, and the second has the two lowest-rated players.
    assert prediction > 0.7


def test_rate_files_matches_ratings_and_log_loss_of_replay(league_file):
    rater = Rater()
    rater.rate_files(league_file, options=FileOptions(pool="all"))
    replay_output = json.loads(run_cli("replay", league_file, "--json").stdout)
    assert rater.table("all")[0].rating == replay_output["leaders"]["league"][0]["rating"]
    log_loss = rater.scores().models["adaptive"]["all"].log_loss.value
    assert log_loss == pytest.approx(replay_output["log_loss"])


def test_rate_with_malformed_game_reports_its_index_and_rates_nothing():
    rater = Rater()
    with pytest.raises(UserError, match=r"game 1: .*result"):
        rater.rate({"players": ["ana", "bo"], "result": result} for result in ("1-0", "2-0"))
    assert rater.table() == []
    assert rater.predict("ana", "bo") == 0.5


@pytest.mark.parametrize("error_type", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_method", ["rate", "rate_files"])
def test_rater_after_interrupted_update_raises_on_every_call(
    write_file, monkeypatch, error_type, failing_method
):
    def raise_error(*args):
        raise error_type

    rater, path = Rater("elo"), write_file(json.dumps(DUEL))
    calls = {
        "rate": lambda: rater.rate([DUEL]),
        "rate_files": lambda: rater.rate_files(path),
        "predict": lambda: rater.predict("ana", "bo"),
        "rating": lambda: rater.rating("ana"),
        "table": rater.table,
        "scores": rater.scores,
        "pools": lambda: rater.pools,
    }
    # The models run after the game has been inserted into the deduplication window.
    with monkeypatch.context() as patch:
        patch.setattr(Model, "rate_games", raise_error)
        with pytest.raises(error_type):
            calls[failing_method]()

    for call in calls.values():
        with pytest.raises(InconsistentStateError, match="create a new Rater"):
            call()


def test_rater_after_rejected_game_remains_usable(write_file):
    rater, conflicting_duel = Rater("elo"), DUEL | {"result": "0-1"}
    with pytest.raises(UserError, match=r"game 1: .*`game_id`"):
        rater.rate([DUEL, conflicting_duel])
    with pytest.raises(UserError, match="`game_id`"):
        rater.rate_files(write_file(json.dumps(conflicting_duel)))
    # Exactly one win was rated: 1500 + K / 2, where Elo's step size K defaults to 32.
    assert rater.rating("ana") == 1516
    assert len(rater.rate([DUEL | {"game_id": "2"}])) == 2


def test_standings_with_several_pools_require_pool_name():
    rater = Rater()
    rater.rate({"pool": pool, "players": ["ana", "bo"], "result": "1-0"} for pool in "xy")
    with pytest.raises(UserError, match="'x', 'y'"):
        rater.table()


def test_every_exported_name_is_importable():
    imported_names = [getattr(stream_rater, name).__name__ for name in stream_rater.__all__]
    assert imported_names == stream_rater.__all__


def test_documented_example_runs(pytestconfig):
    markdown = (pytestconfig.rootpath / "docs/python.md").read_text()
    namespace = {}
    exec(markdown.split("```python")[1].split("```")[0], namespace)
    assert len(namespace["changes"]) == 6
