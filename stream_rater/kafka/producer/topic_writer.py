"""Partitioning and batching of records for a producer."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
from aiokafka import TopicPartition

from stream_rater.batches.record_columns import RecordColumns
from stream_rater.columnar.ragged import get_max_length, group_by_label, split_by_size
from stream_rater.columnar.string_array import StringArray
from stream_rater.errors import UserError
from stream_rater.events.raw_record import RawRecord
from stream_rater.events.topics import Topic
from stream_rater.jit.array_types import IntArray
from stream_rater.kafka.client.throttling import throttle_reporter, timeout_excluding_throttle
from stream_rater.kafka.config import ClusterConfig, Compression
from stream_rater.kafka.producer.partitioner import compute_partitions
from stream_rater.kafka.producer.producer import Producer, open_producer
from stream_rater.kafka.producer.record_batch import (
    MAX_RECORD_OVERHEAD_BYTES,
    compute_record_byte_offsets,
    encode_column_batch,
    encode_record_batch,
)
from stream_rater.kafka.topics import MetadataByTopic, ensure_topics

type HeaderFactory = Callable[[int], tuple[str, bytes]]
"""Returns the extra header of a batch's last record, given the number of records up to that one.

The header must fit in the allowance that `TopicMetadata.max_message_bytes` leaves.
"""

MIN_COMPRESSION_BYTES = 16 << 10
"""A smaller batch is not compressed, because that would only add latency."""
MIN_INTERNAL_COMPRESSION_BYTES = 1 << 10
"""The same for the ledger and the snapshots, which are kept indefinitely."""


class TopicWriter:
    """Splits records into batches within their topic's size limit, and queues the batches."""

    def __init__(
        self,
        producer: Producer,
        topics: MetadataByTopic,
        compression: Compression = Compression.NONE,
    ) -> None:
        """`compression` applies to every topic but the ledger and the snapshots."""
        self._producer, self._topics, self._compression = producer, topics, compression
        self.flush = producer.flush

    def add_columns(self, topic: Topic, columns: RecordColumns) -> None:
        """Queue `columns`, partitioned by key as the Java client does."""
        partitions = compute_partitions(columns.keys, self._topics[topic].partition_count)
        for partition, indices in group_by_label(partitions):
            self.add_partition_columns(topic, partition, columns, indices)

    def add_partition_columns(
        self,
        topic: Topic,
        partition: int,
        columns: RecordColumns,
        indices: IntArray,
        create_header: HeaderFactory | None = None,
    ) -> None:
        """Queue the records at `indices` of `columns` for `partition`."""
        metadata, byte_offsets = self._topics[topic], compute_record_byte_offsets(*columns, indices)
        for start_index, end_index in split_by_size(byte_offsets, metadata.max_batch_bytes):
            batch_indices = indices[start_index:end_index]
            batch_bytes = byte_offsets.item(end_index) - byte_offsets.item(start_index)
            header = create_header(end_index) if create_header else None
            codec = self._select_codec(topic, batch_bytes)
            self._producer.enqueue_batch(
                TopicPartition(metadata.name, partition),
                len(batch_indices),
                partial(encode_column_batch, *columns, batch_indices, batch_bytes, header, codec),
            )

    def add_records(
        self,
        topic: Topic,
        partition: int,
        records: Sequence[RawRecord],
        create_header: HeaderFactory | None = None,
    ) -> None:
        """Queue `records` for `partition`, modulo the topic's partition count.

        This is slower than `add_columns`, but allows headers and null keys.
        """
        metadata = self._topics[topic]
        target_partition = TopicPartition(metadata.name, partition % metadata.partition_count)
        record_sizes = [MAX_RECORD_OVERHEAD_BYTES + record.size_bytes for record in records]
        byte_offsets = [0, *accumulate(record_sizes)]
        for start_index, end_index in split_by_size(byte_offsets, metadata.max_batch_bytes):
            batch = list(records[start_index:end_index])
            if create_header:
                headers = [*batch[-1].headers, create_header(end_index)]
                batch[-1] = batch[-1]._replace(headers=headers)
            codec = self._select_codec(topic, byte_offsets[end_index] - byte_offsets[start_index])
            self._producer.enqueue_batch(
                target_partition, len(batch), partial(encode_record_batch, batch, codec)
            )

    def _select_codec(self, topic: Topic, batch_bytes: int) -> Compression:
        if topic in (Topic.LEDGER, Topic.SNAPSHOTS):  # Only this service reads them.
            codec, min_bytes = Compression.SNAPPY, MIN_INTERNAL_COMPRESSION_BYTES
        else:
            codec, min_bytes = self._compression, MIN_COMPRESSION_BYTES
        if codec is Compression.AUTO:
            was_throttled = throttle_reporter.seconds_by_request_kind["produce"] > 0
            codec = Compression.GZIP if was_throttled else Compression.NONE
        return codec if batch_bytes >= min_bytes else Compression.NONE


class EventSender:
    """An async context manager with which CLI commands send events to one topic."""

    def __init__(self, cluster: ClusterConfig, topic: Topic = Topic.GAMES) -> None:
        self._cluster, self._topic = cluster, topic
        self._exit_stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> EventSender:
        self._topics = await ensure_topics(self._cluster, [self._topic])
        producer = await self._exit_stack.enter_async_context(open_producer(self._cluster))
        self._writer = TopicWriter(producer, self._topics, self._cluster.compression)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    async def send_events(self, keys: StringArray, values: StringArray) -> None:
        """Send the events, and wait until Kafka has acknowledged all of them.

        Raises `UserError`, and sends nothing, if an event exceeds the topic's size limit.
        """
        metadata = self._topics[self._topic]
        byte_offsets = compute_record_byte_offsets(keys, values, np.arange(keys.string_count))
        max_event_bytes = get_max_length(byte_offsets)
        if max_event_bytes > metadata.max_message_bytes:
            raise UserError(
                f"an event of {max_event_bytes} bytes is too large for {metadata.name}, "
                f"whose limit is {metadata.max_message_bytes} bytes"
            )
        transfer_seconds = len(values.data) >> 20  # allow one second per MiB
        timeout_seconds = self._cluster.timeouts.bulk_request_seconds + transfer_seconds
        async with timeout_excluding_throttle(timeout_seconds):
            self._writer.add_columns(self._topic, RecordColumns(keys, values))
            await self._writer.flush()
