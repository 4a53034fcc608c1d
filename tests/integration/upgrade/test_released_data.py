"""The current code resumes from the topics and the history database of `RELEASED_COMMIT`."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.event_factories import generate_duels, make_duel
from tests.support.http_client import fetch_full_history
from tests.support.paths import PROJECT_ROOT
from tests.support.rating_changes import assert_consecutive_changes, group_by_player
from tests.support.worker_processes import CLI_COMMAND, Service, wait_until_published

pytestmark = pytest.mark.slow

RELEASED_COMMIT = "9111405"
POOL = "ranked"
GAMES = [game | {"pool": POOL} for game in generate_duels(1200, player_count=20, seed=1)]
BANNED_PLAYER = GAMES[0]["players"][0]


@pytest.fixture(scope="module")
def released_command(tmp_path_factory):
    """The command line that runs the CLI of `RELEASED_COMMIT`, from the git history."""
    directory = tmp_path_factory.mktemp("release")
    git_archive = ["git", "archive", RELEASED_COMMIT, "stream_rater"]
    archive = subprocess.run(git_archive, cwd=PROJECT_ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASED_COMMIT} in the git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    python = ("env", f"PYTHONPATH={directory}", sys.executable, "-P")
    # Only the released source has this module, so the import verifies which source is loaded.
    subprocess.run([*python, "-c", "import stream_rater.compiled"], check=True)
    return (*python, "-m", "stream_rater")


def run_correction(service, command, *arguments):
    """Wait for the games sent so far, run a correction with the CLI `command`; return stdout."""
    wait_until_published(service)
    options = ("--pool", POOL, "--why", "a test", "--asked-by", "ops")
    return subprocess.check_output(
        [*command, *arguments, *options], env=service.make_environment(), text=True
    )


def run_scenario(service, first_command, second_command, shutdown_method):
    """Apply games and corrections under two successive workers; return the changes by player.

    `first_command` and `second_command` are the command lines of the two CLI versions.
    """
    worker = service.start_worker(command=first_command)
    service.send_events(GAMES[:300])
    run_correction(service, first_command, "void", GAMES[5]["game_id"], "--id", "first-void")
    run_correction(service, first_command, "ban", BANNED_PLAYER)
    service.send_events(GAMES[300:500])
    run_correction(service, first_command, "season", "--ending", "spring")
    service.send_events(GAMES[500:700])
    run_correction(service, first_command, "rebuild", "--yes")
    service.send_events(GAMES[700:800])
    assert_history_matches_topic(service, worker)
    service.send_events(GAMES[800:900])  # In flight at the shutdown.
    getattr(worker, shutdown_method)()

    worker = service.start_worker(command=second_command)
    service.send_events(GAMES)  # The first 900 are duplicates.
    arguments = ("void", GAMES[5]["game_id"], "--id", "first-void", "--json")
    # `repeated` is true if the command is a duplicate: its id was applied before.
    assert json.loads(run_correction(service, second_command, *arguments))["repeated"]
    run_correction(service, second_command, "void", GAMES[750]["game_id"])
    run_correction(service, second_command, "rebuild", "--yes")
    changes_by_player = assert_history_matches_topic(service, worker)
    service.run_cli("check", "--audit")
    return {
        player: [(change["reason"], change["game_id"], change["after"]) for change in changes]
        for player, changes in changes_by_player.items()
    }


def assert_history_matches_topic(service, worker):
    """Assert that the database has every published change, and return them by player."""
    wait_until_published(service)
    all_changes = service.subscribe().read_events_to_end()
    assert_consecutive_changes(all_changes, same_algorithm_version=False)
    changes_by_player = group_by_player(all_changes)
    for (pool, player), changes in changes_by_player.items():
        if player != BANNED_PLAYER:  # A rebuild removes this player's profile.
            history = fetch_full_history(worker, pool, player, len(changes))
            assert [row["after"] for row in history] == [change["after"] for change in changes]
    return changes_by_player


@pytest.mark.parametrize("shutdown_method", ["stop", "kill"])
# The release has another version of `adaptive`, so only its ratings may differ, by a few points.
@pytest.mark.parametrize(("model", "tolerance_points"), [("glicko2", 0), ("adaptive", 10)])
def test_upgrade_from_release_gives_same_changes_as_release_alone(
    broker, topic_prefix, tmp_path, released_command, shutdown_method, model, tolerance_points
):
    (tmp_path / "pools.toml").write_text(f"defaults.model = '{model}'")
    results = []
    for name, second_command in ("upgraded", CLI_COMMAND), ("released", released_command):
        settings = {
            "pools": tmp_path / "pools.toml",
            "history": f"sqlite:///{tmp_path}/{name}.sqlite",
        }
        with Service(broker.address, f"{topic_prefix}{name}.", tmp_path, **settings) as service:
            results.append(run_scenario(service, released_command, second_command, shutdown_method))
    actual, expected = results
    assert actual.keys() == expected.keys()
    for player, changes in actual.items():
        if tolerance_points and shutdown_method == "kill":  # The last snapshot is outdated.
            changes = [change for change in changes if change[0] != "recalculated"]
        assert changes == [
            (reason, game_id, pytest.approx(rating, rel=0, abs=tolerance_points))
            for reason, game_id, rating in expected[player]
        ]
    reasons = {reason for changes in actual.values() for reason, _, _ in changes}
    assert reasons >= {"game", "void", "ban", "season", "rebuild"}


@pytest.mark.parametrize("shutdown_method", ["stop", "kill"])
def test_upgrade_keeps_statuses_of_late_games_and_audit_reports_game_rated_twice(
    broker, topic_prefix, tmp_path, released_command, shutdown_method
):
    (tmp_path / "pools.toml").write_text("[defaults]\nremembered_games = 20\nmodel = 'glicko2'")
    settings = {"pools": tmp_path / "pools.toml", "history": f"sqlite:///{tmp_path}/history.sqlite"}
    late_game = make_duel("late", "cy", "di", minutes=-1, pool=POOL)
    repeated_game = make_duel("twice", "ed", "flo", minutes=-1, pool=POOL, rate_if_late=True)
    with Service(broker.address, topic_prefix, tmp_path, **settings) as service:
        worker = service.start_worker(command=released_command)
        service.send_events([*GAMES[:50], late_game, repeated_game, *GAMES[50:100], repeated_game])
        # The rebuilt pool refers to players by index, so a replay must reject `late_game` again,
        # without adding its players to the player table.
        run_correction(service, released_command, "rebuild", "--yes")
        released_changes = assert_history_matches_topic(service, worker)
        getattr(worker, shutdown_method)()

        worker = service.start_worker()
        assert assert_history_matches_topic(service, worker) == released_changes
        resent_game = late_game | {"rate_if_late": True}
        service.send_events([resent_game, *GAMES[150:200], *GAMES[:200], resent_game])
        changes_by_player = assert_history_matches_topic(service, worker)
        change_counts = Counter(
            change["game_id"]
            for changes in changes_by_player.values()
            for change in changes
            if change["reason"] == "game"
        )
        assert change_counts == {game["game_id"]: 2 for game in GAMES[:200]} | {
            "late": 2,
            "twice": 4,
        }
        result = service.run_cli("check", "--audit", check=False)
        assert result.returncode == 1
        assert f"game 'twice' of pool '{POOL}' was rated more than once" in result.stdout
        run_correction(service, CLI_COMMAND, "void", "twice")
        run_correction(service, CLI_COMMAND, "rebuild", "--yes")
        service.run_cli("check", "--audit")
