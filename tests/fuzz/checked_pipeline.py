"""The path of a worker from input records to output records, with assertions and without Kafka."""

import copy
import json
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import numpy as np
from aiokafka import TopicPartition

from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_decoder import decode_games
from stream_rater.engine.entries import CommandEntry
from stream_rater.errors import UserError
from stream_rater.events.calibration_metric import CalibrationMetric
from stream_rater.events.commands import CommandResult
from stream_rater.events.dead_letter import parse_dead_letter
from stream_rater.events.event_key import read_event_key
from stream_rater.events.rating_changed import RatingChanged
from stream_rater.events.timestamps import to_datetime
from stream_rater.events.topics import Topic
from stream_rater.kafka.topics import TopicMetadata
from stream_rater.ledger.checkpoint import LedgerPosition, PartialPublish
from stream_rater.ledger.records import LedgerRecord, decode_entry, split_into_micro_batches
from stream_rater.web.routes import POOL_ROUTES
from stream_rater.worker.ingest.router import route_input
from stream_rater.worker.partition.output_splitter import split_into_writes
from tests.support.in_memory_ledger import InMemoryLedger, copy_via_snapshot, dump_state

TOPICS = {topic: TopicMetadata(topic, 1, 1, {"max.message.bytes": "1000000"}) for topic in Topic}
EVENT_TYPES = {
    Topic.CHANGES: RatingChanged,
    Topic.CALIBRATION: CalibrationMetric,
    Topic.RESULTS: CommandResult,
}


def assert_valid_json(value, expected_type):
    """Assert that `value` is UTF-8 JSON of `expected_type`.

    A non-finite number is encoded as null, which only an optional field accepts.
    """
    json.loads(value.decode())
    msgspec.json.decode(value, type=expected_type)


class CheckedPipeline(InMemoryLedger):
    """An in-memory ledger that also routes input records, and encodes the output of each entry."""

    def send_records(self, topic, values):
        """Route and apply `values`, and assert that each is in the ledger or is a dead letter."""
        records = (
            SimpleNamespace(key=None, value=value, headers=(), offset=offset)
            for offset, value in enumerate(values)
        )
        fetch, now = {TopicPartition(topic, 0): [records]}, to_datetime(self.now_microseconds)
        offsets, command_count = [], 0
        for routed in route_input(fetch, TOPICS, now):
            for dead_letter in routed.dead_letters[0]:
                offsets.append(parse_dead_letter(dead_letter)[1].offset)
                # A worker logs the key, and uses it for the status of a rejected game.
                assert all(
                    isinstance(key, str | None) for key in read_event_key(dead_letter.value, topic)
                )
            ledger_records = [
                LedgerRecord(0, 0, record.value) for record in routed.ledger_records[0]
            ]
            for micro_batch in split_into_micro_batches(ledger_records):
                entry = decode_entry(micro_batch, 1)
                if isinstance(entry, GameBatch):
                    offsets += entry.game_attributes["source_offset"].tolist()
                command_count += isinstance(entry, CommandEntry)
                self.append_entry(entry)
        assert len(set(offsets)) == len(offsets) == len(values) - command_count

    def append_entry(self, entry):
        result = super().append_entry(entry)
        record_counts = self._encode_output(result)
        assert record_counts[Topic.DEAD_LETTERS] == len(result.rejections)
        assert record_counts[Topic.RESULTS] == isinstance(entry, CommandEntry)
        for pool in self.shard.pools.values():
            rows = np.flatnonzero(pool.players["known"])  # The players who have a rating.
            for name, model in pool.models.items():
                assert np.isfinite(model.get_published_ratings(rows)).all(), name
        return result

    def _encode_output(self, result):
        """Encode `result` as output records, validate them, and return their count by topic."""
        progress = PartialPublish(0, partition_sent_counts={topic: [0] for topic in Topic})
        record_counts = Counter()
        for write in split_into_writes(result, LedgerPosition(), progress, TOPICS):
            for topic, _, records, indices, _ in write:
                record_counts[topic] += len(indices)
                if topic is Topic.DEAD_LETTERS:
                    for dead_letter in records:
                        assert not decode_games([dead_letter.value]).rejections  # It can be resent.
                else:
                    for value in records.values.to_byte_strings():
                        assert_valid_json(value, EVENT_TYPES[topic])
        return record_counts

    def copy_state(self):
        """Return a pipeline that continues from this one's shard, without changing it."""
        pipeline = copy.copy(self)
        pipeline.shard = copy_via_snapshot(self.shard)
        pipeline.entries, pipeline.published_changes = [*self.entries], []
        pipeline.latest_changes = self.latest_changes.copy()
        return pipeline

    def restart_from_snapshot(self):
        """Replace the shard with a copy through a snapshot, and assert that they are equal."""
        expected_state = dump_state(self.shard)
        self.shard = copy_via_snapshot(self.shard)
        assert dump_state(self.shard) == expected_state

    def run_queries(self, game_ids):
        """Run every query of every pool, and assert that each response is valid."""
        for pool in self.shard.pools.values():
            player_ids = pool.player_index.strings.to_strings()
            parameters_by_operation = {
                "overview": [{}],
                "calibration": [{}],
                "leaderboard": [{"provisional": True, "inactive": True}, {"around": "p0"}],
                "player": [{"player": "p0"}],
                "players": [{"player": [*player_ids, "newcomer"]}],
                "window": [{"player": player_id} for player_id in [*player_ids[:4], "newcomer"]],
                "match": [{"player": [*player_ids[:2], "newcomer"]}],
                "prediction": [{"teams": [player_ids[::2], player_ids[1::2]]}]
                * (len(player_ids) > 1),
                "game": [{"game_id": str(game_id)} for game_id in game_ids],
                "season": [{"season": name} for name in pool.season_archive],
            }
            for route in POOL_ROUTES:
                response_type = route.response_type
                for parameters in parameters_by_operation[route.operation_id]:
                    query = route.query_type(pool=pool.name, **parameters)
                    with suppress(UserError):  # The API returns status 400 or 404.
                        response = route.execute_query(self.shard, query)
                        assert_valid_json(msgspec.json.encode(response), response_type)
