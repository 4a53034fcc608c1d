"""Irregular games and commands, against a real broker and a real worker."""

import json

from stream_rater.events.topics import Topic
from tests.support.event_factories import START_MS, make_duel
from tests.support.kafka_client import read_rating_changes
from tests.support.worker_processes import wait_until_published

START_SECONDS = START_MS // 1000


def test_irregular_games_are_rated_and_void_in_seconds_reverts_only_its_range(service):
    worker = service.start_worker()
    irregular_fields = {"pool": None, "ranks": [], "priorRatings": {}, "map": "dust"}
    service.send_events(
        [
            make_duel(f"g{index}", finished_at=START_SECONDS + index) | irregular_fields
            for index in range(10)
        ]
    )
    wait_until_published(service)
    assert read_rating_changes(service)[0]["finished_at"] == "2023-11-14T22:13:20Z"

    command = {"type": "void", "command_id": "c1", "pool": "default", "asked_by": "a", "why": "b"}
    results = service.subscribe(Topic.RESULTS)
    service.send_events([command | {"since": START_SECONDS + 7, "dry_run": None}], Topic.COMMANDS)
    assert results.read_events(1)[0]["counts"]["games"] == 3

    _, metrics = worker.get("/metrics")
    for label in ("prior_ratings", "none"):
        assert f'stream_rater_ignored_fields_total{{resembles="{label}"}} 10' in metrics
    assert worker.log.count("'priorRatings' is `prior_ratings`") == 1


def test_zero_time_is_dead_letter_of_default_pool_if_pool_is_null(service):
    service.start_worker()
    service.send_events([make_duel(pool=None, finished_at="0001-01-01T00:00:00Z")])
    wait_until_published(service)
    output = service.run_cli("resend", "--pool", "default", "--since", "1700000000", "--show")
    assert "zero or minimum time" in json.loads(output.stdout)["message"]
