"""A consumer returns highly compressed batches over several polls, on a real broker."""

import asyncio

import pytest
from aiokafka import TopicPartition

from stream_rater.events.topics import Topic
from stream_rater.kafka.client.connections import open_consumer
from stream_rater.kafka.client.partition_reader import read_offset_range
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.topics import ensure_topics
from tests.support.polling import TIMEOUT_SECONDS
from tests.support.record_batches import encode_value_batch, send_batches

LARGE_VALUE, RECORD_COUNT = bytes(1_000_000), 40


@pytest.fixture
def cluster(broker, topic_prefix):
    cluster = ClusterConfig(broker.address, topic_prefix, partition_count=3)
    asyncio.run(ensure_topics(cluster, [Topic.GAMES]))
    return cluster


def test_offset_range_within_large_batch_is_read_in_bounded_polls(cluster):
    send_batches(
        cluster, Topic.GAMES, 0, [encode_value_batch("zstd", [LARGE_VALUE] * RECORD_COUNT)]
    )

    async def read_offsets():
        partition = TopicPartition(cluster.add_prefix(Topic.GAMES), 0)
        async with open_consumer(cluster) as consumer:
            polls = read_offset_range(consumer, partition, 30, 35)
            return [[record.offset for record in records] async for records in polls]

    assert asyncio.run(read_offsets()) == [[30], [31], [32], [33], [34]]


@pytest.mark.parametrize("batch_record_count", [1, RECORD_COUNT])
def test_compressed_backlog_starves_neither_other_partition_nor_other_task(
    cluster, batch_record_count
):
    batch = encode_value_batch("zstd", [LARGE_VALUE] * batch_record_count)
    for partition in (0, 1):
        send_batches(
            cluster, Topic.GAMES, partition, [batch] * (RECORD_COUNT // batch_record_count)
        )
    send_batches(cluster, Topic.GAMES, 2, [encode_value_batch("none", [b"small"] * 3)])

    async def read_positions():
        partitions = [TopicPartition(cluster.add_prefix(Topic.GAMES), n) for n in range(3)]
        positions = []
        async with asyncio.timeout(TIMEOUT_SECONDS), open_consumer(cluster) as consumer:
            consumer.assign(partitions)
            for partition in partitions:
                consumer.seek(partition, 0)
            while len(positions) < 2 * RECORD_COUNT + 3:
                other_task = asyncio.create_task(asyncio.Event().wait())
                other_task.cancel()
                polled_records = await consumer.getmany(timeout_ms=1000)
                assert other_task.done()
                for partition, records in polled_records.items():
                    positions += [(partition.partition, record.offset) for record in records]
                    assert consumer.get_positions()[partition] == records[-1].offset + 1
        return positions

    positions = asyncio.run(read_positions())
    for partition, record_count in enumerate([RECORD_COUNT, RECORD_COUNT, 3]):
        offsets = [offset for index, offset in positions if index == partition]
        assert offsets == list(range(record_count))
    assert positions.index((2, 2)) < RECORD_COUNT // 2


def test_poll_within_large_record_does_not_wait_for_its_timeout(cluster):
    value = 5 * LARGE_VALUE
    send_batches(cluster, Topic.GAMES, 0, [encode_value_batch("zstd", [value])])

    async def read_polls():
        partition = TopicPartition(cluster.add_prefix(Topic.GAMES), 0)
        async with asyncio.timeout(60), open_consumer(cluster) as consumer:
            consumer.assign([partition])
            consumer.seek(partition, 0)
            polls = [await consumer.getmany(timeout_ms=3_600_000) for _ in range(6)]
        return [[len(record.value) for record in poll.get(partition, [])] for poll in polls]

    assert asyncio.run(read_polls()) == [[]] * 5 + [[len(value)]]


def test_position_follows_records_that_max_records_allows(cluster):
    send_batches(cluster, Topic.GAMES, 0, [encode_value_batch("gzip", [b"value"] * 5)])

    async def read_polls():
        partition, polls = TopicPartition(cluster.add_prefix(Topic.GAMES), 0), []
        async with open_consumer(cluster) as consumer:
            consumer.assign([partition])
            consumer.seek(partition, 0)
            for _ in range(3):
                records = await consumer.getmany(timeout_ms=1000 * TIMEOUT_SECONDS, max_records=2)
                offsets = [record.offset for record in records[partition]]
                polls.append((offsets, consumer.get_positions()[partition]))
        return polls

    assert asyncio.run(read_polls()) == [([0, 1], 2), ([2, 3], 4), ([4], 5)]
