"""Routes valid input to the ledger partition of its pool, and invalid input to dead letters.

This module does no I/O.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from aiokafka import TopicPartition

from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_event_decoder import IgnoredField
from stream_rater.columnar.ragged import group_by_label, split_indices_by_size
from stream_rater.engine.entries import CommandEntry, LedgerEntry
from stream_rater.events.commands import decode_command
from stream_rater.events.dead_letter import Refusal, reject_consumer_record
from stream_rater.events.envelopes import decode_events
from stream_rater.events.raw_record import RawRecord
from stream_rater.events.rejection import Reason, Rejection
from stream_rater.events.timestamps import to_epoch_microseconds
from stream_rater.events.topics import Topic
from stream_rater.kafka.producer.partitioner import compute_partition, compute_partitions
from stream_rater.kafka.topics import MetadataByTopic
from stream_rater.ledger.records import compute_game_byte_offsets, encode_entry

MAX_ENTRY_BYTES = 512 << 10
"""The size limit of a ledger record of games. A single larger game gets its own record."""
MAX_ROUTED_BYTES = 2 << 20
"""The input size at which `route_input` yields."""
MAX_ROUTED_DEAD_LETTERS = 2000
"""The dead letter count at which `route_input` yields. Even a small dead letter costs memory and
event loop time, which delays the consumer group's heartbeats."""
MAX_DECODE_BATCH_RECORDS = 1000
"""The records per decode batch. Decoding is fastest while the objects fit in the CPU cache."""
SIZE_CHECK_INTERVAL = 40
"""The number of records that are added to a decode batch between two checks of its size."""


class _DecodeBatch(NamedTuple):
    """Consumer records of one topic that are decoded together. The lists are parallel."""

    records: list[Any]
    values: list[bytes | None]
    partitions: list[int]


def route_input(
    fetched_records: dict[TopicPartition, list[Iterator[Any]]],
    topics: MetadataByTopic,
    now: datetime,
) -> Iterator[RoutedRecords]:
    """Yield the records to write for one fetch, in order and in chunks of bounded size."""
    routed_records, routed_bytes = RoutedRecords(topics), 0
    for topic, route_batch in (
        (Topic.GAMES, RoutedRecords.route_games),
        (Topic.COMMANDS, RoutedRecords.route_commands),
    ):
        topic_name = topics[topic].name
        partition_records = (
            (topic_partition.partition, chain(*record_iterators))
            for topic_partition, record_iterators in fetched_records.items()
            if topic_partition.topic == topic_name
        )
        for batch, batch_bytes in _split_into_decode_batches(partition_records):
            route_batch(routed_records, batch, now)
            routed_bytes += batch_bytes
            if (
                routed_bytes > MAX_ROUTED_BYTES
                or routed_records.rejection_counts.total() >= MAX_ROUTED_DEAD_LETTERS
            ):
                yield routed_records.flush_games()
                routed_records, routed_bytes = RoutedRecords(topics), 0
    yield routed_records.flush_games()


def _split_into_decode_batches(
    partition_records: Iterable[tuple[int, Iterator[Any]]],
) -> Iterator[tuple[_DecodeBatch, int]]:
    """Yield each decode batch with the total size of its values in bytes."""
    batch, batch_bytes = _DecodeBatch([], [], []), 0
    for partition, records in partition_records:
        while chunk := list(islice(records, SIZE_CHECK_INTERVAL)):
            batch.records.extend(chunk)
            batch.values.extend(values := [record.value for record in chunk])
            batch.partitions.extend([partition] * len(chunk))
            batch_bytes += sum(map(len, filter(None, values)))
            if len(batch.records) >= MAX_DECODE_BATCH_RECORDS or batch_bytes > MAX_ROUTED_BYTES:
                yield batch, batch_bytes
                batch, batch_bytes = _DecodeBatch([], [], []), 0
    if batch.records:
        yield batch, batch_bytes


class RoutedRecords:
    """The ledger records and dead letters of one write, by partition and in order."""

    def __init__(self, topics: MetadataByTopic) -> None:
        self.ledger_records: dict[int, list[RawRecord]] = defaultdict(list)
        self.dead_letters: dict[int, list[RawRecord]] = defaultdict(list)
        self.received_game_count = 0
        self.rejection_counts: Counter[Reason] = Counter()
        self.ignored_field_counts: Counter[IgnoredField] = Counter()
        self._topics, self._partition_count = topics, topics[Topic.LEDGER].partition_count
        self._pending_games: list[GameBatch] = []

    def route_games(self, batch: _DecodeBatch, now: datetime) -> None:
        """Decode `batch`, and buffer its valid games until `flush_games`."""
        record_count = len(batch.values)
        games, rejections = decode_games(batch.values, now, self.ignored_field_counts)
        self._add_dead_letters(Topic.GAMES, batch, rejections)
        offsets = np.fromiter([record.offset for record in batch.records], np.int64, record_count)
        partitions = np.fromiter(batch.partitions, np.int32, record_count)
        # The decoder sets `source_offset` to the game's index in `batch`.
        valid_indices = games.game_attributes["source_offset"].copy()
        games.game_attributes["source_offset"] = offsets[valid_indices]
        games.game_attributes["source_partition"] = partitions[valid_indices]
        self._pending_games.append(games)
        self.received_game_count += record_count

    def route_commands(self, batch: _DecodeBatch, now: datetime) -> None:
        """Decode `batch`, and add a ledger record for each valid command."""
        commands, rejections = decode_events(batch.values, decode_command)
        self._add_dead_letters(Topic.COMMANDS, batch, rejections)
        self.flush_games()  # The games of a fetch precede its commands in the ledger.
        for command in commands:
            partition = compute_partition(str(command.pool), self._partition_count)
            self.add_entry(partition, CommandEntry(command, to_epoch_microseconds(now)))

    def flush_games(self) -> RoutedRecords:
        """Encode the buffered games into `ledger_records`, and return `self`."""
        if self._pending_games:
            self._add_game_batch(GameBatch.concatenate(self._pending_games))
            self._pending_games = []
        return self

    def add_entry(self, partition: int, entry: LedgerEntry) -> None:
        self.ledger_records[partition].append(
            RawRecord(None, encode_entry(entry, self._partition_count))
        )

    def _add_game_batch(self, games: GameBatch) -> None:
        byte_offsets = compute_game_byte_offsets(games)
        partitions = compute_partitions(games.pool_names, self._partition_count)
        for partition, game_indices in group_by_label(partitions):
            for indices, _ in split_indices_by_size(game_indices, byte_offsets, MAX_ENTRY_BYTES):
                self.add_entry(
                    partition, games if len(indices) == games.game_count else games.take(indices)
                )

    def _add_dead_letters(
        self, topic: Topic, batch: _DecodeBatch, rejections: list[Rejection]
    ) -> None:
        topic_name = self._topics[topic].name
        max_bytes = self._topics[Topic.DEAD_LETTERS].max_message_bytes
        for index, reason, message in rejections:
            record, partition = batch.records[index], batch.partitions[index]
            # `Refusal` is the public schema name of a dead letter's headers.
            headers = Refusal(topic_name, partition, record.offset, reason, message)
            self.dead_letters[partition].append(reject_consumer_record(record, headers, max_bytes))
            self.rejection_counts[headers.reason] += 1
