"""A real worker with a memory cap survives input that is huge once it is decompressed."""

import re
from collections import Counter
from pathlib import Path

import psutil
import pytest

from stream_rater.events.game_finished import MAX_PLAYERS
from stream_rater.events.topics import Topic
from stream_rater.kafka.client.records.batch_splitter import MAX_CHUNK_BYTES
from tests.support.event_factories import make_duel
from tests.support.invalid_records import encode_event, encode_large_game
from tests.support.kafka_client import (
    KafkaAdmin,
    parse_rejection_headers,
    read_committed_records,
    read_rating_changes,
)
from tests.support.record_batches import (
    compress_records,
    encode_batch,
    encode_record,
    encode_value_batch,
    send_batches,
)
from tests.support.worker_processes import make_cluster_config, wait_until_published

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's prlimit and /proc"),
]


def encode_game(game_id):
    return encode_event(make_duel(game_id))


def get_peak_resident_bytes(worker):
    status = Path(f"/proc/{worker.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


def process_under_memory_cap(service, batches, max_message_bytes=None):
    """Send `batches` to a new worker, and assert that it processes them without a failure."""
    worker = service.start_worker().cap_memory()
    if max_message_bytes:
        admin = KafkaAdmin(service.client_config, service.prefix, service.settings["partitions"])
        admin.alter_topic_config(Topic.GAMES, {"max.message.bytes": max_message_bytes})
    wait_until_published(service)
    initial_bytes, initial_log = get_peak_resident_bytes(worker), worker.log
    send_batches(make_cluster_config(service), Topic.GAMES, 0, batches)
    wait_until_published(service)
    assert get_peak_resident_bytes(worker) - initial_bytes < 400 << 20
    assert not re.search("recovered at offset|retrying", worker.log.removeprefix(initial_log))
    return worker


def read_rated_game_ids(service):
    return Counter(change["game_id"] for change in read_rating_changes(service))


def read_rejections(service):
    dead_letters = read_committed_records(service, "dead-letter")
    return list(map(parse_rejection_headers, dead_letters))


def encode_batch_of_oversized_records():
    """Return a batch of three oversized records and the valid game `between`, at offset 2."""
    records = [
        encode_record(0, bytes(100 << 20)),
        encode_record(1, encode_game("key"), key=bytes(100 << 20)),
        encode_record(2, encode_game("between")),
        encode_record(3, encode_game("headers"), header_count=8_000_000),
    ]
    return encode_batch("zstd", compress_records("zstd", records), len(records))


def test_zstd_batch_of_950_games_of_one_megabyte_is_rated(service):
    game_ids = [f"g{index}" for index in range(950)]
    records = (
        encode_record(index, encode_game(game_id).ljust(1_000_000))
        for index, game_id in enumerate(game_ids)
    )
    batch = encode_batch("zstd", compress_records("zstd", records), len(game_ids))
    assert len(batch) < 100_000
    process_under_memory_cap(service, [batch])
    assert read_rated_game_ids(service) == dict.fromkeys(game_ids, 2)
    assert read_rejections(service) == []


@pytest.mark.parametrize(("game_count", "is_rated"), [(268, True), (269, False)])
def test_snappy_block_is_rated_up_to_256_mebibytes(service, game_count, is_rated):
    game_ids = [f"g{index}" for index in range(game_count)]
    batch = encode_value_batch("snappy", [encode_game(id_).ljust(1_000_000) for id_ in game_ids])
    last_batch = encode_value_batch("none", [encode_game("last")])
    process_under_memory_cap(service, [batch, last_batch], max_message_bytes=16 << 20)
    rated_ids = [*game_ids, "last"] if is_rated else ["last"]
    assert read_rated_game_ids(service) == dict.fromkeys(rated_ids, 2)
    reasons = {headers["reason"] for headers in read_rejections(service)}
    assert reasons == (set() if is_rated else {"too_large"})


def test_game_whose_ledger_record_exceeds_one_chunk_is_rated(service):
    values = [encode_large_game(MAX_PLAYERS), encode_game("last")]
    process_under_memory_cap(service, [encode_value_batch("gzip", values)])
    assert max(map(len, read_committed_records(service, "rating-ledger"))) > MAX_CHUNK_BYTES
    assert sorted(read_rated_game_ids(service).values()) == [2, MAX_PLAYERS]


def test_oversized_and_undecompressable_records_are_dead_letters(service):
    # A broker accepts concatenated xerial streams, which no client writes.
    streams = [compress_records("xerial", [encode_record(n, encode_game(f"x{n}"))]) for n in (0, 1)]
    batches = [
        encode_batch_of_oversized_records(),
        encode_batch("xerial", b"".join(streams), 2),
        encode_value_batch("none", [encode_game("last")]),
    ]
    worker = process_under_memory_cap(service, batches)
    assert read_rated_game_ids(service) == {"between": 2, "x0": 2, "last": 2}
    rejections = read_rejections(service)
    assert [(headers["offset"], headers["reason"]) for headers in rejections] == [
        ("0", "too_large"),
        ("1", "too_large"),
        ("3", "too_large"),
        ("5", "malformed"),
    ]
    assert {headers["truncated"] for headers in rejections} == {"true"}

    # `copy-ledger` reads such records too, when it forwards the unconsumed input.
    assert worker.stop() == 0
    send_batches(make_cluster_config(service), Topic.GAMES, 0, batches[:1])
    service.run_cli("copy-ledger", "--to-prefix", f"{service.prefix}2.")
    (forwarded_record,) = read_committed_records(service, "2.game-finished")
    assert forwarded_record.value() == encode_game("between")
    rejections = map(parse_rejection_headers, read_committed_records(service, "2.dead-letter"))
    assert [(headers["offset"], headers["reason"]) for headers in rejections] == [
        (offset, "too_large") for offset in ("7", "8", "10")
    ]


def test_batch_of_two_million_tiny_records_is_rejected_record_by_record(service):
    record_count = 2_000_000
    batch = encode_value_batch("zstd", [b""] * record_count + [encode_game("last")])
    worker = process_under_memory_cap(service, [batch])
    assert read_rated_game_ids(service) == {"last": 2}
    counts = re.findall(
        r"^stream_rater_games_rejected_total\S* (\S+)", worker.get("/metrics")[1], re.M
    )
    assert sum(map(float, counts)) == record_count
