"""The records of how far a partition is published: checkpoints and output positions.

Most of their fields have defaults, so a renamed field would decode without an error.
"""

import asyncio

import msgspec
from confluent_kafka import Producer

from stream_rater.events.topics import INTERNAL_TOPICS, Topic
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.topics import ensure_topics
from stream_rater.ledger.checkpoint import (
    Halt,
    LedgerPosition,
    OutputOffsets,
    PartialPublish,
    Recalculation,
    Resumption,
    SnapshotLocation,
    decode_checkpoint,
    encode_checkpoint,
)
from stream_rater.ledger.kafka_output import CHECKPOINT_KEY
from stream_rater.ledger.kafka_storage import KafkaPartitionStorage
from stream_rater.ledger.output_tail import POSITION_HEADER, OutputPosition
from tests.formats.sample_files import SAMPLES_DIRECTORY, get_current_sample, parametrize_samples
from tests.support.polling import TIMEOUT_SECONDS

END_OFFSETS = {
    Topic.CHANGES: [63, 64],
    Topic.CALIBRATION: [65],
    Topic.RESULTS: [66],
    Topic.DEAD_LETTERS: [67],
}
PROGRESS_BY_SAMPLE = {
    "full-checkpoint-1": (PartialPublish(21, 22), None),
    "full-checkpoint-2": (
        PartialPublish(21, 22, {Topic.CHANGES: [23, 24], Topic.RESULTS: [25]}),
        OutputOffsets(61, 62, END_OFFSETS),
    ),
}
PROGRESS_BY_SAMPLE["full-checkpoint-3"] = PROGRESS_BY_SAMPLE["full-checkpoint-2"]
HALT = Halt(
    pool="chess",
    offset=71,
    game_index=72,
    entry="game 'g1'",
    error="KeyError()",
    can_retry=True,
    resumption=Resumption(73, True),
)


def read_key_and_value(sample):
    return (sample / "key.bin").read_bytes(), (sample / "value.bin").read_bytes()


@parametrize_samples("full-checkpoint")
def test_checkpoint_sample_decodes_every_field(sample):
    checkpoint = decode_checkpoint(read_key_and_value(sample)[1])
    partial_publish, output = PROGRESS_BY_SAMPLE[sample.name]
    has_halts = sample.name not in ("full-checkpoint-1", "full-checkpoint-2")
    deferred_offsets = (16, 34, 56) if has_halts else (0, 0, 0)
    # Each field has a distinct, arbitrary value. The skipped first field is the format version.
    assert msgspec.structs.astuple(checkpoint)[1:] == (
        4,
        LedgerPosition(11, 12, 13, 14, 15, deferred_offsets[0]),
        partial_publish,
        (Recalculation(31, 32, 33, deferred_offsets[1]),),
        (
            SnapshotLocation(
                "sample",
                41,
                42,
                43,
                44,
                45,
                LedgerPosition(51, 52, 53, 54, 55, deferred_offsets[2]),
            ),
        ),
        output,
        (HALT,) if has_halts else (),
    )


def test_checkpoint_sample_encodes_to_same_record():
    key, value = read_key_and_value(get_current_sample("full-checkpoint"))
    assert key == CHECKPOINT_KEY == b"mark"  # the stored name of a checkpoint
    assert encode_checkpoint(decode_checkpoint(value)) == value


def test_transactional_checkpoint_with_manifest_header_is_read(broker, topic_prefix):
    """A checkpoint record of format 1 has this header, and an aborted one may follow it."""
    key, value = read_key_and_value(SAMPLES_DIRECTORY / "full-checkpoint-1")
    header_name, header_value = read_key_and_value(SAMPLES_DIRECTORY / "manifest-1")
    cluster = ClusterConfig(broker.address, topic_prefix, partition_count=1)
    topics = asyncio.run(ensure_topics(cluster, INTERNAL_TOPICS))
    producer = Producer(
        {"bootstrap.servers": broker.address, "transactional.id": cluster.get_transactional_id(0)}
    )
    producer.init_transactions(TIMEOUT_SECONDS)
    for record_value, end_transaction in [
        (value, producer.commit_transaction),
        ((SAMPLES_DIRECTORY / "mark-1/mark.bin").read_bytes(), producer.abort_transaction),
    ]:
        producer.begin_transaction()
        headers = [(header_name.decode(), header_value)]
        producer.produce(topics[Topic.CHECKPOINTS].name, record_value, key, headers=headers)
        assert producer.flush(TIMEOUT_SECONDS) == 0
        end_transaction(TIMEOUT_SECONDS)

    async def read_checkpoint():
        storage = KafkaPartitionStorage(cluster, topics, 0)
        async with storage.open_reader() as reader:
            return await reader.read_checkpoint()

    assert asyncio.run(read_checkpoint()) == decode_checkpoint(value)


@parametrize_samples("output-position")
def test_output_position_sample_decodes_every_field(sample):
    key, value = read_key_and_value(sample)
    assert key.decode() == POSITION_HEADER == "stream-rater.position"
    position = OutputPosition.decode_header(value)
    assert position._asdict() == {
        "start_offset": 1,
        "ledger_position": LedgerPosition(
            offset=11,
            last_checksum=12,
            ledger_digest=13,
            ratings_digest=14,
            recalculation_count=15,
            deferred_offset=0 if sample.name == "output-position-1" else 16,
        ),
        "record_count": 9,
        "sent_count": 5,
    }


def test_output_position_sample_encodes_to_same_header():
    _, value = read_key_and_value(get_current_sample("output-position"))
    assert OutputPosition.decode_header(value).encode_header(added_count=0) == (
        POSITION_HEADER,
        value,
    )
