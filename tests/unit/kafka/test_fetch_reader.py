"""Fetched batches are read in bounded steps, whatever their codec, size or content."""

import random
import tracemalloc

import pytest
from aiokafka import TopicPartition
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder

from stream_rater.events.dead_letter import Refusal, parse_dead_letter, reject_consumer_record
from stream_rater.events.raw_record import UnreadableRecord
from stream_rater.events.rejection import Reason
from stream_rater.kafka.client.records import batch_splitter, chunk_parser
from stream_rater.kafka.client.records.batch_format import split_batches
from stream_rater.kafka.client.records.batch_splitter import (
    MAX_CHUNK_RECORDS,
    MAX_SNAPPY_BLOCK_BYTES,
    MAX_UNCOMPRESSED_RECORD_BYTES,
)
from stream_rater.kafka.client.records.chunk_parser import MAX_HEADER_COUNT
from stream_rater.kafka.client.records.fetch_reader import MAX_POLL_BYTES, FetchReader, PollState
from tests.support.record_batches import (
    CODEC_IDS,
    compress_records,
    encode_batch,
    encode_field,
    encode_record,
    encode_value_batch,
)

COMPRESSING_CODECS = [codec for codec in CODEC_IDS if codec != "none"]


def create_reader(data, start_offset=0, partition=0):
    return FetchReader(TopicPartition("games", partition), split_batches(data), start_offset)


def read_polls(data, start_offset=0):
    """Yield the records of each poll, and check that the position follows them."""
    reader = create_reader(data, start_offset)
    while not reader.is_exhausted:
        records = list(reader.read_records(PollState()) or ())
        assert not records or reader.next_offset == records[-1].offset + 1
        yield records


def read_records(data, start_offset=0):
    return [record for records in read_polls(data, start_offset) for record in records]


def read_encoded_records(codec, records):
    return read_records(encode_batch(codec, compress_records(codec, records), len(records)))


@pytest.mark.parametrize("codec", CODEC_IDS)
def test_ordinary_batch_is_decompressed_once_and_parsed_by_compiled_parser(codec, monkeypatch):
    decompressed_codecs, decompress_blocks = [], batch_splitter.decompress_blocks

    def record_decompression(codec_id, *arguments):
        decompressed_codecs.append(codec_id)
        return decompress_blocks(codec_id, *arguments)

    monkeypatch.setattr(batch_splitter, "decompress_blocks", record_decompression)
    monkeypatch.delattr(batch_splitter, "_RecordSplitter")
    monkeypatch.delattr(chunk_parser, "_parse_leniently")
    rng = random.Random(0)
    values = [rng.randbytes(45).hex().encode() for _ in range(40_000)]  # 3.8 MiB
    (records,) = read_polls(encode_value_batch(codec, values, base_offset=7))
    assert [(record.offset, record.value) for record in records] == list(enumerate(values, 7))
    assert decompressed_codecs == ([] if codec == "none" else [CODEC_IDS[codec]])


@pytest.mark.parametrize("codec", CODEC_IDS)
def test_batch_of_one_record_is_read_without_streaming(codec, monkeypatch):
    monkeypatch.delattr(batch_splitter, "decompress_blocks")
    assert [record.value for record in read_records(encode_value_batch(codec, [b"v"]))] == [b"v"]


@pytest.mark.parametrize("codec", COMPRESSING_CODECS)
@pytest.mark.parametrize("value_bytes", [20_000, 35_000])
def test_tiny_batch_of_several_blocks_loses_no_record(codec, value_bytes):
    values = [bytes(value_bytes)] * 2
    assert [record.value for record in read_records(encode_value_batch(codec, values))] == values


@pytest.mark.parametrize("codec", CODEC_IDS)
def test_large_batch_is_read_in_bounded_memory(codec):
    value, record_count = b"x" * 1_000_000, 40
    data = encode_value_batch(codec, [value] * record_count)
    tracemalloc.start()  # It does not see a raw Snappy block's buffer, which has its own limit.
    try:
        offsets = [r.offset for records in read_polls(data) for r in records if r.value == value]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert offsets == list(range(record_count))
    assert peak_bytes < 16 << 20


@pytest.mark.parametrize("codec", CODEC_IDS)
def test_reading_resumes_in_the_middle_of_large_batch(codec):
    rng = random.Random(0)
    values = [rng.randbytes(rng.choice([0, 10, 1000, 70_000])) for _ in range(200)]
    values[150] = rng.randbytes(4_500_000)
    data = encode_value_batch(codec, values, 100) + encode_value_batch(codec, [b"next"], 300)
    records = read_records(data, start_offset=220)
    expected_values = [*values[120:], b"next"]
    assert [(r.offset, r.value) for r in records] == list(enumerate(expected_values, 220))


def test_batch_of_tiny_records_is_read_in_polls_of_bounded_count():
    record_count = 3 * MAX_CHUNK_RECORDS + 1
    polls = list(read_polls(encode_value_batch("zstd", [b""] * record_count)))
    assert [record.offset for records in polls for record in records] == list(range(record_count))
    assert max(map(len, polls)) == MAX_CHUNK_RECORDS


def test_fetch_of_many_compressed_batches_is_read_in_polls_of_bounded_size():
    value = bytes(1_000_000)
    data = b"".join(encode_value_batch("zstd", [value], offset) for offset in range(12))
    assert MAX_POLL_BYTES // len(value) == 4
    assert list(map(len, read_polls(data))) == [5, 5, 2]


def test_large_batch_waits_for_that_of_another_partition_and_small_batch_does_not():
    large_batch = encode_value_batch("zstd", [bytes(1_000_000)] * 5)
    batches = [large_batch, large_batch, encode_value_batch("zstd", [b"small"])]
    readers = [create_reader(data, partition=index) for index, data in enumerate(batches)]
    poll, partitions = PollState(), []
    while not all(reader.is_exhausted for reader in readers):
        poll = PollState(poll.splitting_partition)
        for index, reader in enumerate(readers):
            partitions += [index for _ in reader.read_records(poll) or ()]
    assert partitions == [0, 0, 2, 0, 0, 0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("codec", CODEC_IDS)
@pytest.mark.parametrize("field", ["key", "value", "header"])
def test_record_above_size_limit_is_only_unreadable_record(codec, field):
    data = b"x" * MAX_UNCOMPRESSED_RECORD_BYTES
    fields = {"key": b"k", "value": b"v", field: (b"h", data) if field == "header" else data}
    large_record = encode_record(1, **fields, header_count=int(field == "header"))
    first, record, last = read_encoded_records(
        codec, [encode_record(0, b"a"), large_record, encode_record(2, b"b")]
    )
    assert (first.value, last.offset, last.value) == (b"a", 2, b"b")
    assert (record.offset, record.reason, record.value) == (1, "too_large", None)
    assert f"{len(large_record):,} bytes" in record.message
    expected_starts = {"key": (b"xx", None), "value": (b"k", b"xx"), "header": (b"k", b"v")}
    assert tuple(part and part[:2] for part in record.prefix[:2]) == expected_starts[field]


def test_record_exactly_at_size_limit_is_read():
    value = bytes(MAX_UNCOMPRESSED_RECORD_BYTES - 13)
    assert len(encoded_record := encode_record(0, value)) == MAX_UNCOMPRESSED_RECORD_BYTES
    assert [record.value for record in read_encoded_records("zstd", [encoded_record])] == [value]


@pytest.mark.parametrize("last_value_bytes", [0, 4 << 20])
def test_record_is_unreadable_only_above_header_limit(last_value_bytes):
    records = [encode_record(n, b"v", header_count=MAX_HEADER_COUNT + n) for n in (0, 1)]
    records.append(encode_record(2, bytes(last_value_bytes)))
    accepted, rejected, _ = read_encoded_records("zstd", records)
    assert len(accepted.headers) == MAX_HEADER_COUNT
    assert (rejected.offset, rejected.reason, rejected.prefix.value) == (1, "too_large", b"v")
    assert "524,289 headers" in rejected.message


def test_snappy_block_above_limit_is_not_decompressed():
    payload = b"\x81\x80\x80\x80\x01"  # the uncompressed length, as a varint
    (record,) = read_records(encode_batch("snappy", payload, 3))
    assert (record.offset, record.reason) == (2, "too_large")
    assert f"{MAX_SNAPPY_BLOCK_BYTES + 1:,} bytes" in record.message


@pytest.mark.parametrize("codec", ["gzip", "lz4", "zstd"])
def test_concatenated_frames_and_trailing_bytes_lose_no_record(codec):
    frames = [compress_records(codec, [encode_record(index, b"v")]) for index in range(600)]
    for payload in (b"".join(frames[:2]), b"".join(frames[:2]) + b"trailing bytes"):
        assert [record.value for record in read_records(encode_batch(codec, payload, 2))] == [
            b"v"
        ] * 2
    polls = list(read_polls(encode_batch(codec, b"".join(frames), 600)))
    assert [record.offset for records in polls for record in records] == list(range(600))
    assert max(map(len, polls)) < 150  # Each frame counts as work, however small it is.


@pytest.mark.parametrize("codec", [*COMPRESSING_CODECS, 7])
def test_batch_that_cannot_be_decompressed_is_one_unreadable_record(codec):
    data = encode_batch(codec, b"not compressed data", 5) + encode_value_batch("none", [b"v"], 5)
    record, next_record = read_records(data)
    assert (record.offset, record.reason, next_record.value) == (4, "malformed", b"v")
    assert record.message.startswith("5 records of a batch")


@pytest.mark.parametrize("codec", ["none", "gzip", "xerial", "lz4", "zstd"])
def test_truncated_batch_yields_its_readable_records_and_counts_the_rest(codec):
    rng = random.Random(0)
    values = [rng.randbytes(10_000) for _ in range(50)]
    payload = compress_records(codec, [encode_record(*pair) for pair in enumerate(values)])
    *records, remainder = read_records(encode_batch(codec, payload[:300_000], 50))
    assert len(records) > 20
    assert [record.value for record in records] == values[: len(records)]
    assert (remainder.offset, remainder.reason) == (49, "malformed")
    assert remainder.message.startswith(f"{50 - len(records)} records of a batch")


@pytest.mark.parametrize("value_bytes", [1, 600_000, 2_500_000])
def test_record_that_compiled_parser_rejects_does_not_affect_other_records(value_bytes):
    value = b"v" * value_bytes
    first, malformed, last = read_encoded_records(
        "zstd",
        [
            encode_record(0, value, b"k", header=(b"\xff", b"h"), header_count=1),
            encode_field(b"\x00\x00\x02\x7e"),  # offset delta 1, and a key of 63 missing bytes
            encode_record(2, value, attributes=0x80),
        ],
    )
    assert (first.key, first.value) == (b"k", value)
    assert first.headers == [("\N{REPLACEMENT CHARACTER}", b"h")]
    assert (malformed.offset, malformed.reason) == (1, "malformed")
    assert (last.offset, last.value, last.timestamp) == (2, value, first.timestamp)


@pytest.mark.parametrize("codec", CODEC_IDS)
def test_fuzzed_batch_raises_no_error_and_does_not_block_next_batch(codec):
    rng, unreadable_count = random.Random(0), 0
    payload = compress_records(codec, [encode_record(n, b"v" * 20, b"k") for n in range(5)])
    next_batch = encode_value_batch("none", [b"next"], 1000)
    for _ in range(300):
        mutated_payload = bytearray(payload)
        mutated_payload[rng.randrange(len(payload))] = rng.randrange(256)
        reader = create_reader(encode_batch(codec, bytes(mutated_payload), 5) + next_batch)
        records = []
        while not reader.is_exhausted:
            records += reader.read_records(PollState()) or ()
        assert (records[-1].value, reader.next_offset) == (b"next", 1001)
        unreadable_count += any(isinstance(record, UnreadableRecord) for record in records)
    assert unreadable_count > 10


def test_batch_of_legacy_format_is_read():
    builder = LegacyRecordBatchBuilder(1, 0, 1000)
    builder.append(0, timestamp=0, key=None, value=b"v")
    assert [record.value for record in read_records(bytes(builder.build()))] == [b"v"]


def test_dead_letter_of_unreadable_record_has_its_reason_and_is_truncated():
    (record,) = read_encoded_records("zstd", [encode_record(0, b"v", b"k", header_count=600_000)])
    refusal = Refusal("games", 0, 0, Reason.MALFORMED, "the record has no value")
    original, rejection = parse_dead_letter(reject_consumer_record(record, refusal, 100_000))
    assert (original.key, original.value) == (b"k", b"v")
    assert rejection == Refusal("games", 0, 0, Reason.TOO_LARGE, record.message, truncated=True)
