"""A game that raises halts its pool on a real broker. The CLI has the same bug as the worker."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.faults.failing_entries import fail_games
from tests.faults.scenario import scrape_samples
from tests.support.event_factories import generate_duels, make_duel
from tests.support.kafka_client import read_rating_changes
from tests.support.rating_changes import assert_consecutive_changes, group_by_player
from tests.support.worker_processes import InProcessCliService, LivePool, wait_until_published

FAILING_WORKER = sys.executable, "-m", "tests.faults.launcher", "fail_bad_games,use_short_timeouts"
GAMES = list(generate_duels(60))


@pytest.fixture
def service(broker, topic_prefix, tmp_path, monkeypatch):
    """A service of one partition, whose pool `x` is halted after 20 games. `y` has 40 games."""
    fail_games(monkeypatch.setattr)
    with InProcessCliService(broker.address, topic_prefix, tmp_path, partitions=1) as service:
        service.worker = service.start_worker(command=FAILING_WORKER)
        LivePool(service, "x").send_games([*GAMES[:20], make_duel("bad"), *GAMES[20:40]])
        LivePool(service, "y").send_games(GAMES[:40])
        wait_until_published(service)
        yield service


def get_halt_offset(service):
    """Assert that `check` fails only for the pool `x`, and return the offset that it names."""
    result = service.run_cli("check", "--audit", "--json", check=False)
    findings = {item["subject"]: item for item in json.loads(result.stdout)["findings"]}
    assert (result.returncode, findings["audit"]["status"]) == (1, "ok")
    prefix, _, rest = findings["pools"]["message"].partition(" at ledger offset ")
    offset, _, cause = rest.partition(": ")
    assert prefix == "partition 0: pool 'x' is halted"
    assert cause.startswith("game 'bad' raised ZeroDivisionError('injected')")
    return offset


def assert_pools_have_same_changes(changes, game_count):
    assert_consecutive_changes(changes)
    x_changes, y_changes = (
        [change | {"pool": ""} for change in changes if change["pool"] == pool] for pool in "xy"
    )
    assert len(x_changes) == 2 * game_count
    assert group_by_player(x_changes) == group_by_player(y_changes)


def test_skip_after_restart_rates_later_games_once_and_replays_agree(service, tmp_path):
    offset, pool = get_halt_offset(service), LivePool(service, "x")
    assert len(read_rating_changes(service)) == 2 * (20 + 40)
    assert [
        sample.labels for sample in scrape_samples(service.worker) if "halted" in sample.name
    ] == [{"pool": "x", "partition": "0", "offset": offset}]
    LivePool(service, "y").run_command("rebuild", "--dry-run")
    assert "is halted" in service.run_cli("rebuild", "--pool", "x", "--dry-run", check=False).stderr

    service.worker.kill()
    service.start_worker(command=FAILING_WORKER)
    assert "skipped game 'bad'" in pool.run_command("resume", "--offset", offset, "--skip")
    for name in "xy":
        LivePool(service, name).send_games(GAMES[40:])
    wait_until_published(service)
    assert_pools_have_same_changes(read_rating_changes(service), 60)

    service.run_cli("refill-history", "--history", f"sqlite:///{tmp_path}/refilled.db")
    with closing(sqlite3.connect(tmp_path / "refilled.db")) as database:
        assert database.execute("select count(*) from rating_change").fetchone() == (240,)
    ratings = pool.read_ratings()
    pool.run_command("rebuild", "--yes")
    assert pool.read_ratings() == ratings
    service.run_cli("check", "--audit")


@pytest.mark.parametrize("is_resumed", [False, True], ids=["halted", "resumed"])
def test_copy_ledger_preserves_deferred_games(service, broker, tmp_path, is_resumed):
    if is_resumed:
        LivePool(service, "x").run_command("resume", "--offset", get_halt_offset(service), "--skip")
        wait_until_published(service)
    assert service.worker.stop() == 0
    with InProcessCliService(broker.address, f"new-{service.prefix}", tmp_path, 1) as target:
        stdout = service.run_cli("copy-ledger", "--to-prefix", target.prefix, "--repair").stdout
        target.start_worker(command=FAILING_WORKER)
        wait_until_published(target)
        if not is_resumed:
            assert "the copy retries game 'bad' of halted pool 'x'" in stdout
            offset = get_halt_offset(target)
            LivePool(target, "x").run_command("resume", "--offset", offset, "--skip")
            wait_until_published(target)
        assert_pools_have_same_changes(
            read_rating_changes(service) + read_rating_changes(target), 40
        )
        target.run_cli("check", "--audit")


def test_command_for_halted_pool_reports_halt_and_is_applied_after_resume(service):
    offset, pool = get_halt_offset(service), LivePool(service, "x")
    arguments = "set", "newcomer", "--rating", "1234", "--pool", "x", "--why", "a test reason"
    result = service.run_cli(*arguments, "--id", "c1", check=False, asked_by="a test")
    assert result.returncode == 1
    assert (
        "command 'c1' was sent, and waits for `resume`, because pool 'x' is halted "
        f"at ledger offset {offset}: game 'bad'"
    ) in " ".join(result.stderr.split())
    pool.run_command("resume", "--offset", offset, "--skip")
    assert pool.read_ratings()["newcomer"][0] == 1234
