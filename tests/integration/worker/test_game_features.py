"""A game's features on their way through Kafka, against a real broker and a real worker."""

import json

from stream_rater.batches.game_batch import GameBatch
from stream_rater.ledger.records import LedgerRecord, decode_entry
from tests.support.event_factories import make_duel
from tests.support.feature_games import FEATURES, make_team_game, read_features
from tests.support.kafka_client import read_committed_records, read_rating_changes
from tests.support.worker_processes import InProcessCliService, wait_until_published


def read_ledger_features(service):
    """Return the features of each game in the ledger that has any."""
    records = read_committed_records(service, "rating-ledger")
    entries = [decode_entry([LedgerRecord(0, 0, record.value())], None) for record in records]
    games = GameBatch.concatenate([entry for entry in entries if isinstance(entry, GameBatch)])
    return list(filter(None, read_features(games)))


def test_publish_resend_and_copy_ledger_keep_features(service, broker, topic_prefix, tmp_path):
    (tmp_path / "pools.toml").write_text("defaults.remembered_games = 2")
    worker = service.start_worker(pools=tmp_path / "pools.toml")
    malformed_field = {"context": "eu"}
    service.send_events(
        [make_duel(f"g{index}", seconds=index) | malformed_field for index in range(1, 30)]
    )
    wait_until_published(service)
    assert len(read_rating_changes(service)) == 2 * 29
    assert 'ignored_fields_total{resembles="context"} 29' in worker.get("/metrics")[1]
    assert worker.log.count("`context` must be an object") == 1

    (tmp_path / "late.jsonl").write_text(json.dumps(make_team_game("late", **FEATURES)))
    service.run_cli("publish", tmp_path / "late.jsonl")
    wait_until_published(service)
    assert read_ledger_features(service) == [FEATURES]

    service.run_cli("resend", "--reason", "too_late", "--rate-if-late")
    wait_until_published(service)
    assert read_ledger_features(service) == [FEATURES] * 2
    assert [change["game_id"] for change in read_rating_changes(service)].count("late") == 4

    assert worker.stop() == 0
    with InProcessCliService(broker.address, f"new-{topic_prefix}", tmp_path) as target:
        service.run_cli("copy-ledger", "--to-prefix", target.prefix, "--to-partitions", 4)
        assert read_ledger_features(target) == [FEATURES] * 2
