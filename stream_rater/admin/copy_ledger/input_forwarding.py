"""Forwards the unconsumed input from the source's topics to those with the target's prefix.

Delivery is at least once: an offset is committed only after Kafka has acknowledged the forwarded
records, and the pools drop duplicates. The source's ingest group offsets are never modified.
"""

from typing import Any

from aiokafka import TopicPartition

from stream_rater.errors import UserError
from stream_rater.events.dead_letter import Refusal, reject_consumer_record
from stream_rater.events.raw_record import RawRecord, UnreadableRecord
from stream_rater.events.rejection import Reason
from stream_rater.events.topics import INPUT_TOPICS, Topic
from stream_rater.kafka.client.connections import open_consumer
from stream_rater.kafka.client.partition_reader import get_offset_range, read_offset_range
from stream_rater.kafka.client.throttling import timeout_excluding_throttle
from stream_rater.kafka.config import ClusterConfig, Timeouts
from stream_rater.kafka.producer.producer import open_producer
from stream_rater.kafka.producer.topic_writer import TopicWriter
from stream_rater.kafka.topics import MetadataByTopic, require_topics
from stream_rater.ledger.kafka_storage import KafkaPartitionStorage
from stream_rater.progress import ProgressCallback


async def initialize_forwarding_offsets(
    source_cluster: ClusterConfig, target_cluster: ClusterConfig, from_start: bool
) -> None:
    """Commit the offsets of the source's ingest group as those of the forwarding group.

    The forwarding group is the consumer group whose offsets record where `forward_input` resumes.
    With `from_start`, commits offset 0 instead, for a ledger that may have lost records.
    """
    partitions = list(await _get_input_partitions(source_cluster))
    async with (
        open_consumer(source_cluster, group_id=source_cluster.ingest_group_id) as ingest_consumer,
        open_consumer(
            source_cluster, group_id=target_cluster.forwarding_group_id
        ) as offset_consumer,
    ):
        offsets = {
            partition: 0 if from_start else await ingest_consumer.committed(partition) or 0
            for partition in partitions
        }
        # This consumer only commits offsets, so it is paused to fetch no records.
        offset_consumer.assign(partitions)
        offset_consumer.pause(*partitions)
        await offset_consumer.commit(offsets)


async def forward_input(
    source_cluster: ClusterConfig, target_cluster: ClusterConfig, progress: ProgressCallback
) -> int:
    """Forward the committed input records that have not been forwarded, and return their number.

    Raises `UserError` if no ledger has been copied to `target_cluster`.
    """
    input_partitions = await _get_input_partitions(source_cluster)
    target_topics = await require_topics(target_cluster, Topic)
    async with KafkaPartitionStorage(target_cluster, target_topics, 0).open_reader() as reader:
        if not await reader.read_checkpoint():
            raise UserError(
                f"no ledger has been copied to the prefix {target_cluster.topic_prefix!r}; "
                "run copy-ledger without --input-only first"
            )
    forwarded_count = 0
    async with (
        open_consumer(source_cluster) as consumer,
        open_consumer(
            source_cluster, group_id=target_cluster.forwarding_group_id
        ) as offset_consumer,
        open_producer(target_cluster) as producer,
    ):
        writer = TopicWriter(producer, target_topics, target_cluster.compression)
        offset_consumer.assign(list(input_partitions))
        offset_consumer.pause(*input_partitions)
        for source, topic in input_partitions.items():
            start_offset, end_offset = await get_offset_range(consumer, source)
            committed_offset = await offset_consumer.committed(source) or 0
            # An out-of-range committed offset is ignored, as with `auto.offset.reset=earliest`.
            if start_offset <= committed_offset <= end_offset:
                start_offset = committed_offset
            async for records in read_offset_range(consumer, source, start_offset, end_offset):
                await _forward_records(
                    writer, target_topics, topic, source, records, target_cluster.timeouts
                )
                await offset_consumer.commit({source: records[-1].offset + 1})
                forwarded_count += len(records)
                progress(f"forwarding {source.topic}", records[-1].offset, end_offset)
    return forwarded_count


async def _get_input_partitions(cluster: ClusterConfig) -> dict[TopicPartition, Topic]:
    """Return every partition of the input topics, mapped to its unprefixed topic."""
    topics = await require_topics(cluster, INPUT_TOPICS)
    return {
        partition: topic for topic in INPUT_TOPICS for partition in topics[topic].topic_partitions
    }


async def _forward_records(
    writer: TopicWriter,
    target_topics: MetadataByTopic,
    topic: Topic,
    source: TopicPartition,
    records: list[Any],
    timeouts: Timeouts,
) -> None:
    """Write `records`, read from the partition `source`, to the target's `topic`, and flush.

    An oversized or unreadable record becomes a dead letter, whose headers state the reason.
    """
    max_bytes = target_topics[topic].max_message_bytes
    max_dead_letter_bytes = target_topics[Topic.DEAD_LETTERS].max_message_bytes
    accepted_records, dead_letters = [], []
    for record in records:
        raw_record = RawRecord(record.key, record.value, record.headers)
        if raw_record.size_bytes <= max_bytes and not isinstance(record, UnreadableRecord):
            accepted_records.append(raw_record)
            continue
        message = (
            f"the record has {raw_record.size_bytes:,} bytes, "
            f"but topic {target_topics[topic].name} accepts at most {max_bytes:,}"
        )
        rejection = Refusal(
            source.topic, source.partition, record.offset, Reason.TOO_LARGE, message
        )
        dead_letters.append(reject_consumer_record(record, rejection, max_dead_letter_bytes))
    writer.add_records(topic, source.partition, accepted_records)
    writer.add_records(Topic.DEAD_LETTERS, source.partition, dead_letters)
    async with timeout_excluding_throttle(timeouts.bulk_request_seconds):
        await writer.flush()
