"""Reads the fetched batches of a partition over as many polls as their uncompressed size needs.

A consumer's position advances with each poll, even within a batch. So between two polls, a
consumer can send heartbeats, commit offsets, take part in a rebalance, and read other partitions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, dropwhile
from typing import Any

from aiokafka import TopicPartition

from stream_rater.kafka.client.records.batch_splitter import (
    MAX_CHUNK_BYTES,
    read_small_batch,
    split_batch,
)
from stream_rater.kafka.client.records.chunk_parser import Chunk, parse_chunk

MAX_POLL_BYTES = 4 << 20
"""A poll ends with the chunk that takes it to this uncompressed size, over all partitions."""


@dataclass(slots=True)
class PollState:
    """The state that the partitions of one consumer share during a poll."""

    splitting_partition: TopicPartition | None = None
    """The partition that is in the middle of a large batch. Other large batches wait, because a
    decompressor may hold hundreds of megabytes."""
    remaining_bytes: int = MAX_POLL_BYTES
    has_unread_batches: bool = False
    """Whether the poll has left fetched data to the next one."""
    read_partitions: list[TopicPartition] = field(default_factory=list)
    """The partitions that have returned records or used bytes of the poll, in that order."""


class FetchReader:
    """Reads the records from `start_offset` on in `batches`, which one fetch has returned.

    `batches` yields aiokafka's object for each batch and its bytes, or None instead of the bytes
    for a batch to skip. After an exception, the reader must be discarded.
    """

    def __init__(
        self,
        partition: TopicPartition,
        batches: Iterator[tuple[Any, memoryview | None]],
        start_offset: int,
    ) -> None:
        self.next_offset = start_offset
        """The offset after the records that `read_records` has returned."""
        self.is_exhausted = False
        self._partition, self._batches = partition, batches
        self._next_batch: tuple[Any, memoryview | None] | None = None
        self._large_batch_chunks: Iterator[tuple[Chunk, int]] | None = None

    def read_records(self, poll: PollState) -> Iterator[Any] | None:
        """Return an iterator over the records that fit in `poll`, or None if there are none.

        The iterator parses one chunk at a time, so that the records stay in the CPU cache.
        """
        start_offset = self.next_offset
        chunks = [] if self._large_batch_chunks else self._read_small_batches(poll)
        if self._large_batch_chunks and poll.remaining_bytes > 0:
            chunks += self._read_large_batch(self._large_batch_chunks, poll)
        if poll.splitting_partition == self._partition and not self._large_batch_chunks:
            poll.splitting_partition = None
        if not chunks:
            return None
        records = chain.from_iterable(map(parse_chunk, chunks))
        # Kafka returns complete batches, so the first may start before the fetch offset.
        return dropwhile(lambda record: record.offset < start_offset, records)

    def _read_small_batches(self, poll: PollState) -> list[Chunk]:
        """Read until `poll` is full, the fetch ends, or a large batch starts."""
        chunks: list[Chunk] = []
        unread_batch, self._next_batch = self._next_batch, None
        for batch, data in chain([unread_batch], self._batches) if unread_batch else self._batches:
            if poll.remaining_bytes <= 0:
                self._next_batch = batch, data
                break
            if data is not None:
                chunk, cost = read_small_batch(batch, data)
                poll.remaining_bytes -= cost
                if chunk is None:
                    self._large_batch_chunks = split_batch(batch, data)
                    break
                chunks.append(chunk)
            self.next_offset = batch.next_offset
        else:
            self.is_exhausted = True
        return chunks

    def _read_large_batch(
        self, chunks: Iterator[tuple[Chunk, int]], poll: PollState
    ) -> list[Chunk]:
        """Read at most one of `chunks`, which leaves most of `poll` to the other partitions."""
        if poll.splitting_partition not in (None, self._partition):
            return []
        poll.splitting_partition = self._partition
        if not (chunk_and_offset := next(chunks, None)):
            self._large_batch_chunks = None
            return []
        chunk, next_offset = chunk_and_offset
        poll.remaining_bytes -= max(len(chunk), MAX_CHUNK_BYTES)
        if next_offset <= self.next_offset:
            return []
        self.next_offset = next_offset
        return [chunk] if chunk else []
