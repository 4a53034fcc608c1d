"""Kafka's error codes: their classification, and a consumer's handling of the retriable ones."""

import asyncio
import subprocess
import time

import pytest
from aiokafka import TopicPartition, errors
from aiokafka.client import AIOKafkaClient

from stream_rater.demo.broker.kafka_process import KAFKA_VERSION
from stream_rater.events.raw_record import RawRecord
from stream_rater.events.topics import Topic
from stream_rater.kafka.client.connections import build_group_options, open_consumer
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.errors import raise_for_error_code
from stream_rater.kafka.producer.producer import open_producer
from stream_rater.kafka.producer.topic_writer import TopicWriter
from stream_rater.kafka.topics import ensure_topics
from stream_rater.worker.ingest.assignor import InputAssignor
from tests.support.java import build_source_launcher_command

LIST_ERRORS_SOURCE = """
import org.apache.kafka.common.errors.*;
import org.apache.kafka.common.protocol.Errors;

void main() {
    for (var error : Errors.values()) {
        IO.println(error.code() + " " + error.name()
            + " " + (error.exception() instanceof RetriableException)
            + " " + (error.exception() instanceof InvalidMetadataException));
    }
}
"""


@pytest.mark.broker
def test_error_codes_match_kafka_client_library(broker, find_tool, tmp_path):
    (source_path := tmp_path / "ListErrors.java").write_text(LIST_ERRORS_SOURCE)
    command = build_source_launcher_command(find_tool, KAFKA_VERSION, source_path)
    lines = subprocess.check_output(command, text=True).splitlines()
    assert len(lines) == len(errors.kafka_errors)
    for code, name, is_retriable, is_invalid_metadata in map(str.split, lines):
        error_type = errors.for_code(int(code))
        assert error_type.errno == int(code)
        assert error_type.retriable == (is_retriable == "true"), name
        assert error_type.invalid_metadata == (is_invalid_metadata == "true"), name
        # aiokafka's own classes keep the names of early Kafka releases.
        assert error_type.message == name or error_type.__module__ == errors.__name__


@pytest.mark.parametrize("error_code", [47, 90])
def test_fencing_error_code_raises_producer_fenced(error_code):
    with pytest.raises(errors.ProducerFenced):
        raise_for_error_code(error_code, "topic")


def set_group_error(response, error_code):
    response.error_code, response.topics = error_code, []


def set_partition_error(response, error_code):
    response.topics = [
        (topic, [(index, error_code, *fields) for index, _, *fields in partitions])
        for topic, partitions in response.topics
    ]


def set_fetch_error(response, error_code):
    set_partition_error(response, error_code)
    for _, partitions in response.topics:
        partitions[:] = [(*fields[:-1], b"") for fields in partitions]


def set_committed_offset_error(response, error_code):
    for _, partitions in response.topics:
        partitions[:] = [(index, -1, "", error_code) for index, *_ in partitions]


@pytest.mark.parametrize(
    ("request_name", "set_error", "error_code"),
    [
        ("FindCoordinatorRequest", set_group_error, 13),
        ("JoinGroupRequest", set_group_error, 7),
        ("SyncGroupRequest", set_group_error, 14),
        ("HeartbeatRequest", set_group_error, 14),
        ("OffsetFetchRequest", set_group_error, 16),
        ("OffsetFetchRequest", set_committed_offset_error, 88),
        ("OffsetCommitRequest", set_partition_error, 13),
        ("OffsetRequest", set_partition_error, 78),
        ("FetchRequest", set_fetch_error, 9),
        ("FetchRequest", set_fetch_error, 74),
    ],
)
def test_group_consumer_retries_retriable_error_with_backoff(
    broker, topic_prefix, monkeypatch, request_name, set_error, error_code
):
    cluster, error_times = ClusterConfig(broker.address, topic_prefix, 1), []
    options = build_group_options(cluster.ingest_group_id, cluster.timeouts, InputAssignor(list, 1))
    send_request = AIOKafkaClient.send

    async def send_with_errors(client, node_id, request, **send_options):
        response = await send_request(client, node_id, request, **send_options)
        # A JoinGroup response with MEMBER_ID_REQUIRED assigns the member id, so it must arrive.
        is_success = not getattr(response, "error_code", 0)
        if type(request).__name__ == request_name and is_success and len(error_times) < 3:
            set_error(response, error_code)
            error_times.append(time.monotonic())
        return response

    async def run_scenario():
        topics = await ensure_topics(cluster, [Topic.GAMES])
        partition = TopicPartition(topics[Topic.GAMES].name, 0)
        async with open_producer(cluster) as producer:
            TopicWriter(producer, topics).add_records(Topic.GAMES, 0, [RawRecord(None, b"")] * 2)
            await producer.flush()
        async with open_consumer(cluster, group_id=cluster.ingest_group_id) as consumer:
            consumer.assign([partition])
            await consumer.commit({partition: 1})
        monkeypatch.setattr(AIOKafkaClient, "send", send_with_errors)
        async with asyncio.timeout(60), open_consumer(cluster, **options) as consumer:
            consumer.subscribe([partition.topic])
            records = await consumer.getmany(timeout_ms=60_000)
            assert [record.offset for record in records[partition]] == [1]
            assert await consumer.end_offsets([partition]) == {partition: 2}
            await consumer.commit({partition: 2})
            while len(error_times) < 3:
                await consumer.getmany(timeout_ms=50)
            assert await consumer.committed(partition) == 2

    asyncio.run(run_scenario())
    assert error_times[-1] - error_times[0] > 0.09  # Two backoffs of 50 ms.
