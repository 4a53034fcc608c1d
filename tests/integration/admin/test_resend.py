"""`resend`, against a real broker and a real worker."""

import json

import pytest

from stream_rater.events.topics import Topic
from tests.support.event_factories import make_duel
from tests.support.kafka_client import (
    KafkaAdmin,
    parse_rejection_headers,
    read_committed_records,
    read_rating_changes,
)
from tests.support.worker_processes import wait_until_published


def read_rated_game_ids(service):
    """Wait until all input is published, and return the ids of the rated games, in order."""
    wait_until_published(service)
    return [
        change["game_id"] for change in read_rating_changes(service) if change["player"] == "ana"
    ]


def make_duels(indices):
    return [make_duel(f"g{index}", seconds=index) for index in indices]


def test_late_game_resent_repeatedly_is_rated_once(service, tmp_path):
    # The pool keeps fingerprints for at most 9 times `remembered_games` evicted games.
    (tmp_path / "pools.toml").write_text("defaults.remembered_games = 2")
    worker = service.start_worker(pools=tmp_path / "pools.toml")
    late_game = make_duel("late", seconds=0)
    service.send_events([*make_duels(range(1, 30)), late_game, late_game, b"{"])
    assert "late" not in read_rated_game_ids(service)

    result = service.run_cli("resend", "--reason", "too_late", check=False)
    assert "add --rate-if-late" in result.stderr
    arguments = "resend", "--reason", "too_late", "--rate-if-late"
    assert service.run_cli(*arguments).stdout == "resent 1\n"
    # These evict the resent game from the deduplication window.
    service.send_events(make_duels(range(30, 60)))
    assert service.run_cli(*arguments).stdout == "resent 0; 1 already resent\n"
    assert read_rated_game_ids(service).count("late") == 1
    # Both copies of the late game and the malformed record. The resent game was not rejected.
    assert len(read_committed_records(service, "dead-letter")) == 3

    expected_game_ids = read_rated_game_ids(service)
    worker.stop()
    KafkaAdmin(service.client_config, service.prefix, 2).reset_ingest_offsets(Topic.GAMES)
    service.start_worker(pools=tmp_path / "pools.toml")
    assert read_rated_game_ids(service) == expected_game_ids
    service.run_cli("check", "--audit")


@pytest.mark.slow
def test_resend_counts_prints_and_filters_dead_letters(service, tmp_path):
    service.settings |= {"partitions": 1, "pools": tmp_path / "pools.toml"}
    (tmp_path / "pools.toml").write_text("max_pools = 1")
    worker = service.start_worker()
    service.send_events([*(make_duel(pool, pool=pool) for pool in "abc"), b"\xff{"])
    service.send_events([b"from another application"], "dead-letter")
    assert read_rated_game_ids(service) == ["a"]
    table_rows = [line.split() for line in service.run_cli("resend").stdout.splitlines()]
    # The columns are: reason, pending, already resent, truncated.
    assert table_rows[2:4] == [["malformed", "1", "0", "0"], ["too_many_pools", "2", "0", "0"]]
    dead_letter = json.loads(service.run_cli("resend", "--reason", "malformed", "--show").stdout)
    assert (dead_letter["value"], dead_letter["offset"]) == ("\\xff{", 3)

    assert worker.stop() == 0
    (tmp_path / "pools.toml").write_text("revision = 2\nmax_pools = 9")
    service.start_worker()
    arguments = "resend", "--reason", "too_many_pools"
    assert service.run_cli(*arguments, "--since", "2999-01-01T00:00:00Z").stdout == "resent 0\n"
    assert service.run_cli(*arguments, "--pool", "c").stdout == "resent 1\n"
    assert read_rated_game_ids(service) == ["a", "c"]
    result = service.run_cli(*arguments, "--reason", "malformed")
    assert result.stdout == "resent 2; 1 already resent\n"
    assert read_rated_game_ids(service) == ["a", "c", "b"]
    last_dead_letter = read_committed_records(service, "dead-letter")[-1]
    assert last_dead_letter.value() == b"\xff{"
    assert parse_rejection_headers(last_dead_letter)["reason"] == "malformed"
