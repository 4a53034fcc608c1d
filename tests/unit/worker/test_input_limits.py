"""Invalid or oversized input is rejected with a reason, and does not affect other records."""

import json
import random
import tracemalloc
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition

from stream_rater.batches.game_decoder import decode_games
from stream_rater.engine.shard import Shard
from stream_rater.events.commands import decode_command
from stream_rater.events.envelopes import decode_events
from stream_rater.events.game_finished import MAX_ID_LENGTH, MAX_PLAYERS, MAX_RECORD_BYTES
from stream_rater.events.topics import Topic
from stream_rater.kafka.topics import TopicMetadata
from stream_rater.ledger.records import LedgerRecord, decode_entry, encode_entry
from stream_rater.worker.ingest.router import route_input
from tests.support.event_factories import make_duel, make_mixed_games
from tests.support.invalid_records import (
    INVALID_RECORDS,
    encode_event,
    encode_large_game,
    encode_padded_game,
)
from tests.support.mutations import mutate_bytes, mutate_json


def measure_peak_memory(function):
    """Call `function`, and return its result and its peak allocation in bytes."""
    decode_games([encode_event(make_duel()), b"{"])  # Load the kernels before measuring.
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case_name", INVALID_RECORDS)
def test_invalid_record_between_valid_records_is_only_rejection(case_name):
    value, expected_reason = INVALID_RECORDS[case_name]
    games, (rejection,) = decode_games(
        [encode_event(make_duel("a")), value, encode_event(make_duel("b"))]
    )
    assert games.game_ids.to_strings() == ["a", "b"]
    assert (rejection.input_index, rejection.reason) == (1, expected_reason)
    assert 0 < len(rejection.message) <= 500


def test_game_exactly_at_limit_is_accepted():
    values = [
        encode_event(make_duel("鈴" * MAX_ID_LENGTH)),
        encode_large_game(MAX_PLAYERS),
        encode_padded_game(MAX_RECORD_BYTES),
    ]
    assert not decode_games(values).rejections


@pytest.mark.parametrize(
    "sides", [{"players": [1] * 1_300_000}, {"teams": [[1]] * 800_000}], ids=["players", "teams"]
)
def test_game_with_too_many_participants_is_rejected_in_bounded_memory(sides):
    value = encode_event({"game_id": "g", "finished_at": 1_700_000_000, "rated": False} | sides)
    assert len(value) < MAX_RECORD_BYTES
    result, peak_bytes = measure_peak_memory(lambda: decode_games([value]))
    assert [rejection.reason for rejection in result.rejections] == ["too_large"]
    assert peak_bytes < 128 << 20


def test_fetch_of_one_decompressed_gigabyte_is_routed_in_bounded_memory():
    make_record = partial(SimpleNamespace, key=None, headers=(), offset=0)
    records = (make_record(value=bytes(10**6)) for _ in range(1000))
    topics = {
        topic: TopicMetadata(topic, 1, 1, {"max.message.bytes": "8000000"}) for topic in Topic
    }
    chunks = route_input({TopicPartition(Topic.GAMES, 0): [records]}, topics, datetime.now(UTC))
    rejection_count, peak_bytes = measure_peak_memory(
        lambda: sum(chunk.rejection_counts.total() for chunk in chunks)
    )
    assert rejection_count == 1000
    assert peak_bytes < 128 << 20


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_game_is_rejected_or_rated(seed):
    rng = random.Random(seed)
    valid_games = make_mixed_games(seed, 300) + [make_duel(game_id) for game_id in range(200)]
    values = [mutate_bytes(rng, encode_event(game)) for game in valid_games * 3]
    values += [encode_event(mutate_json(rng, game)) for game in valid_games * 3]
    games, rejections = decode_games(values, datetime(2030, 1, 1, tzinfo=UTC))
    accepted_indices = games.game_attributes["source_offset"]
    rejected_indices = [rejection.input_index for rejection in rejections]
    assert sorted([*accepted_indices, *rejected_indices]) == list(range(len(values)))
    assert min(games.game_count, len(rejections)) > 100  # both outcomes are exercised

    result = Shard().apply_entry(decode_entry([LedgerRecord(0, 0, encode_entry(games, 1))], 1))
    changes = [json.loads(line) for line in result.change_batches[0].encode_json().to_strings()]
    assert all(abs(change["after"]) < 1e7 for change in changes)  # no rating has diverged


def test_fuzzed_command_is_rejected_or_decoded():
    rng = random.Random(0)
    command = {"type": "import", "command_id": "c", "pool": "p", "asked_by": "a", "why": "b"}
    command["players"] = [
        {"player": "ana", "rating": 1500, "last_game_at": 1_700_000_000, "games": 3}
    ]
    values = [mutate_bytes(rng, encode_event(command)) for _ in range(2000)]
    values += [encode_event(mutate_json(rng, command)) for _ in range(2000)]
    commands, rejections = decode_events(values, decode_command)
    assert len(commands) + len(rejections) == len(values)
    assert min(len(commands), len(rejections)) > 100  # both outcomes are exercised
