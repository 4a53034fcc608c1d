"""Real workers log each rejection, and report it in the game's status."""

import json
import re

import pytest

from stream_rater.worker.rejections.cache import MAX_CACHED_REJECTIONS
from tests.support.event_factories import make_command, make_duel
from tests.support.invalid_records import encode_event
from tests.support.kafka_client import KafkaAdmin
from tests.support.polling import wait_until
from tests.support.worker_processes import Service, wait_until_published

STATUS_TIMEOUT_SECONDS = 90


def get_game(worker, pool, game_id):
    """Return the game's query response, or an empty dict while the pool is unavailable."""
    status_code, body = worker.get(f"/pools/{pool}/games/{game_id}")
    return json.loads(body) if status_code == 200 else {}


def wait_for_status(worker, pool, game_id, status, reason=None):
    def get_matching_game():
        game = get_game(worker, pool, game_id)
        return (game.get("status"), game.get("reason")) == (status, reason) and game

    description = f"game {game_id} of {pool} to be {status} ({reason})"
    return wait_until(get_matching_game, description, STATUS_TIMEOUT_SECONDS)


def test_rejections_are_logged_and_queryable_across_failover(broker, topic_prefix, tmp_path):
    pools_path = tmp_path / "pools.toml"
    pools_path.write_text("max_pools = 1\n[defaults]\nremembered_games = 4\n")
    with Service(broker.address, topic_prefix, tmp_path, partitions=1, pools=pools_path) as service:
        workers = [service.start_worker(wait=False) for _ in range(2)]
        for worker in workers:
            worker.wait_until_ready()
        service.send_events([make_duel(f"old{index}", minutes=index) for index in range(1, 100)])
        wait_until_published(service)
        service.send_events(
            [
                make_duel(7, players=["ana"]),
                {"specversion": "1.0", "data": make_duel("enveloped", result="won", pool="new")},
                make_duel("future", minutes=60 * 24 * 365 * 100),
                make_duel("nan", scores=[float("nan"), 0]),
                make_duel("late"),
                make_duel("overflow", pool="second"),
                make_duel("old99", "cy", "di", minutes=99),
                make_duel("corrected", players=[]),
            ]
        )
        commands = [
            make_command("ban", command_id="c1", pool="unknown", player="ana"),
            make_command("ban", command_id="c2", pool="default"),
        ]
        service.send_events(commands, "rating-command")
        reason_by_game = {
            ("default", "7"): "invalid",
            ("new", "enveloped"): "invalid",
            ("default", "future"): "in_the_future",
            ("default", "nan"): "malformed",
            ("default", "late"): "too_late",
            ("second", "overflow"): "too_many_pools",
        }

        def verify_statuses(worker):
            for (pool, game_id), reason in reason_by_game.items():
                assert wait_for_status(worker, pool, game_id, "rejected", reason)["message"]
            assert (
                "two sides"
                in wait_for_status(worker, "default", 7, "rejected", "invalid")["message"]
            )
            for game_id in "old99", "corrected":
                assert wait_for_status(worker, "default", game_id, "rated")["message"] is None
            wait_for_status(worker, "new", 7, "not_seen")

        wait_for_status(workers[0], "default", "corrected", "rejected", "invalid")
        service.send_events([make_duel("corrected", minutes=100)])
        wait_until_published(service)
        for worker in workers:
            verify_statuses(worker)

        log = "".join(worker.log for worker in workers).replace(topic_prefix, "")
        lines = re.findall(r"WARNING rejected (.*? as \w+): ", log)
        assert sorted(re.sub(r"(ledger\[0\] offset) \d+", r"\1 N", line) for line in lines) == [
            "command 'c1' of pool 'unknown' at rating-ledger[0] offset N as refused",
            "command 'c2' of pool 'default' at rating-command[0] offset 1 as invalid",
            "game '7' of pool 'default' at game-finished[0] offset 99 as invalid",
            "game 'corrected' of pool 'default' at game-finished[0] offset 106 as invalid",
            "game 'enveloped' of pool 'new' at game-finished[0] offset 100 as invalid",
            "game 'future' of pool 'default' at game-finished[0] offset 101 as in_the_future",
            "game 'late' of pool 'default' at game-finished[0] offset 103 as too_late",
            "game 'nan' of pool 'default' at game-finished[0] offset 102 as malformed",
            "game 'old99' of pool 'default' at game-finished[0] offset 105 as conflict",
            "game 'overflow' of pool 'second' at game-finished[0] offset 104 as too_many_pools",
        ]
        assert [worker.stop() for worker in workers] == [0, 0]
        verify_statuses(service.start_worker())


@pytest.mark.slow
def test_newest_rejection_is_queryable_after_300_megabytes_of_dead_letters(service):
    worker = service.start_worker().cap_memory()
    games = (encode_event({"game_id": index}).ljust(1_000_000) for index in range(300))
    service.send_events(games, **{"message.max.bytes": 2 << 20, "compression.type": "zstd"})
    wait_for_status(worker, "default", 299, "rejected", "invalid")


@pytest.mark.slow
def test_newest_rejection_is_queryable_after_flood_and_topic_recreation(service):
    worker = service.start_worker().cap_memory()
    flood_count = 2 * MAX_CACHED_REJECTIONS
    service.send_events(encode_event({"game_id": index}) for index in range(flood_count))
    wait_for_status(worker, "default", flood_count - 1, "rejected", "invalid")
    assert get_game(worker, "default", 0)["status"] == "not_seen"
    assert worker.stop() == 0
    suppressed_counts = re.findall(r"suppressed (\d+) more log lines", worker.log)
    line_count = worker.log.count("rejected game")
    assert line_count <= 10 * (len(suppressed_counts) + 1)
    assert line_count + sum(map(int, suppressed_counts)) == flood_count

    worker = service.start_worker().cap_memory()
    wait_for_status(worker, "default", flood_count - 1, "rejected", "invalid")
    KafkaAdmin(service.client_config, service.prefix, 2).recreate_topic("dead-letter")
    service.send_events([{"game_id": "after"}])
    wait_for_status(worker, "default", "after", "rejected", "invalid")
