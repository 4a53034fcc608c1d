"""Encodes an `ApplyResult` as output records, and splits them by partition and into writes.

The records of a result have a deterministic order, so a count for each output partition identifies
the published ones.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import msgspec
import numpy as np

from stream_rater.batches.change_batch import ChangeBatch
from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_encoder import encode_games
from stream_rater.batches.record_columns import RecordColumns
from stream_rater.columnar.ragged import group_by_label
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.apply_result import ApplyResult
from stream_rater.errors import RESOURCE_ERRORS
from stream_rater.events.dead_letter import Refusal, create_dead_letter
from stream_rater.events.raw_record import RawRecord
from stream_rater.events.rejection import Rejection
from stream_rater.events.topics import OUTPUT_TOPICS, Topic
from stream_rater.jit.array_types import IntArray
from stream_rater.kafka.producer.partitioner import compute_partitions
from stream_rater.kafka.topics import MetadataByTopic
from stream_rater.ledger.checkpoint import LedgerPosition, PartialPublish
from stream_rater.ledger.interfaces import PartitionRecords
from stream_rater.ledger.output_tail import OutputPosition

MAX_WRITE_BYTES = 16 << 20
"""The size limit of the records that are queued before Kafka's acknowledgement is awaited."""
MAX_SLICE_BYTES = 4 << 20
"""The size limit of one slice of a write. It bounds uncompressed memory, because each slice is
encoded lazily, then compressed and freed."""
MAX_CALIBRATION_EVENT_BYTES = 16 << 10
"""The approximate maximum size of a calibration metric. It is assumed for command results too."""


class OutputEncodingError(Exception):
    """Encoding a result raised an unexpected exception, which is the `__cause__`."""

    def __str__(self) -> str:
        return f"encoding the output raised {self.__cause__!r}"


class _RecordSource(NamedTuple):
    """A sequence of output records for one topic, which are encoded on demand."""

    topic: Topic
    record_count: int
    max_record_bytes: int
    encode_range: Callable[[int, int], RecordColumns | list[RawRecord]]
    """Returns the records from a start index up to, and excluding, an end index."""


class _Slice(NamedTuple):
    source: _RecordSource
    start_index: int
    end_index: int


def split_into_writes(
    result: ApplyResult, position: LedgerPosition, progress: PartialPublish, topics: MetadataByTopic
) -> Iterator[Iterator[PartitionRecords]]:
    """Yield the writes that publish the part of `result` that `progress` does not cover.

    `position` is the shard's position after `result`. Each write must be consumed and acknowledged
    before the next. This function and the consumption of a write raise `OutputEncodingError`.
    """
    try:
        sources = list(_create_record_sources(result, topics))
    except Exception as error:
        _raise_encoding_error(error)
    record_count = sum(source.record_count for source in sources)
    routed_counts = {
        topic: [0] * len(sent_counts)
        for topic, sent_counts in progress.partition_sent_counts.items()
    }

    def route_slices(slices: list[_Slice]) -> Iterator[PartitionRecords]:
        for source, start_index, end_index in slices:
            try:
                topic, records = source.topic, source.encode_range(start_index, end_index)
            except Exception as error:
                _raise_encoding_error(error)
            counts, sent_counts = routed_counts[topic], progress.partition_sent_counts[topic]
            for partition, indices in _group_by_partition(records, len(counts)):
                sent_count = max(counts[partition], sent_counts[partition])
                unsent_indices = indices[sent_count - counts[partition] :]
                counts[partition] += len(indices)
                if len(unsent_indices):
                    output_position = OutputPosition(
                        progress.start_offset, position, record_count, sent_count
                    )
                    yield PartitionRecords(
                        topic, partition, records, unsent_indices, output_position
                    )
            del records  # free megabytes before the next slice is encoded

    return map(route_slices, _split_into_slices(sources, progress.sent_count))


def validate_output(result: ApplyResult, topics: MetadataByTopic) -> None:
    """Encode all of `result` and discard the records, or raise `OutputEncodingError`."""
    progress = PartialPublish(0, partition_sent_counts={topic: [0] for topic in OUTPUT_TOPICS})
    for write in split_into_writes(result, LedgerPosition(), progress, topics):
        for _ in write:
            pass


def _raise_encoding_error(error: Exception) -> NoReturn:
    if isinstance(error, RESOURCE_ERRORS):
        raise error
    raise OutputEncodingError from error


def _split_into_slices(sources: list[_RecordSource], skipped_count: int) -> Iterator[list[_Slice]]:
    """Yield the slices of each write, omitting the first `skipped_count` records of `sources`."""
    slices: list[_Slice] = []
    remaining_bytes = MAX_WRITE_BYTES
    for source in sources:
        start_index = min(skipped_count, source.record_count)
        skipped_count -= start_index
        if source.topic is Topic.RESULTS:
            remaining_bytes = 0  # A command's changes must be published before its result.
        while start_index < source.record_count:
            if remaining_bytes < source.max_record_bytes:
                if slices:
                    yield slices
                slices, remaining_bytes = [], MAX_WRITE_BYTES
            max_count = max(1, min(remaining_bytes, MAX_SLICE_BYTES) // source.max_record_bytes)
            end_index = min(source.record_count, start_index + max_count)
            slices.append(_Slice(source, start_index, end_index))
            remaining_bytes -= (end_index - start_index) * source.max_record_bytes
            start_index = end_index
    if slices:
        yield slices


def _group_by_partition(
    records: RecordColumns | list[RawRecord], partition_count: int
) -> Iterator[tuple[int, IntArray]]:
    """Yield each output partition with the indices of the `records` whose keys map to it."""
    if isinstance(records, RecordColumns):
        keys = records.keys
    else:
        keys = StringArray.from_bytes([record.key or b"" for record in records])
    return group_by_label(compute_partitions(keys, partition_count))


def _create_record_sources(result: ApplyResult, topics: MetadataByTopic) -> Iterator[_RecordSource]:
    """Yield the sources in publishing order, on which every stored `sent_count` depends."""
    yield from map(_create_change_source, result.change_batches)
    if result.batch_context and result.rejections:
        games = result.batch_context.games
        dead_letters = list(_create_dead_letters(games, result.rejections, topics))
        yield _RecordSource(
            Topic.DEAD_LETTERS,
            len(dead_letters),
            max(dead_letter.size_bytes for dead_letter in dead_letters),
            lambda start_index, end_index: dead_letters[start_index:end_index],
        )
    if result.calibration_metrics:
        yield _create_event_source(Topic.CALIBRATION, result.calibration_metrics, "pool")
    if result.command_results:
        yield _create_event_source(Topic.RESULTS, result.command_results, "command_id")


def _create_change_source(changes: ChangeBatch) -> _RecordSource:
    def encode_range(start_index: int, end_index: int) -> RecordColumns:
        chunk = changes.slice_changes(start_index, end_index)
        return RecordColumns(chunk.get_record_keys(), chunk.encode_json(terminator=b""))

    return _RecordSource(
        Topic.CHANGES, changes.change_count, changes.estimate_max_record_bytes(), encode_range
    )


def _create_event_source(
    topic: Topic, events: Sequence[msgspec.Struct], key_field: str
) -> _RecordSource:
    def encode_range(start_index: int, end_index: int) -> RecordColumns:
        key_value_pairs = [
            (getattr(event, key_field).encode(), msgspec.json.encode(event))
            for event in events[start_index:end_index]
        ]
        return RecordColumns.from_pairs(key_value_pairs)

    return _RecordSource(topic, len(events), MAX_CALIBRATION_EVENT_BYTES, encode_range)


def _create_dead_letters(
    games: GameBatch, rejections: list[Rejection], topics: MetadataByTopic
) -> Iterator[RawRecord]:
    """Yield a dead letter for each rejected game.

    The ledger does not store a game's original bytes, so the game is encoded as JSON again.
    """
    rejected_games = games.take(np.array([rejection.input_index for rejection in rejections]))
    records = map(
        RawRecord,
        rejected_games.pool_names.to_byte_strings(),
        encode_games(rejected_games).to_byte_strings(),
        strict=True,
    )
    input_positions = rejected_games.game_attributes[["source_partition", "source_offset"]].tolist()
    for record, input_position, (_, reason, message) in zip(
        records, input_positions, rejections, strict=True
    ):
        partition, offset = input_position
        # `Refusal` is the public schema name of a dead letter's headers.
        headers = Refusal(topics[Topic.GAMES].name, partition, offset, reason, message)
        yield create_dead_letter(record, headers, topics[Topic.DEAD_LETTERS].max_message_bytes)
