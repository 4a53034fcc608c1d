"""The position header, and the checkpoint that `advance_checkpoint` derives from an output tail."""

import asyncio
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from stream_rater.events.topics import Topic
from stream_rater.ledger.checkpoint import Checkpoint, LedgerPosition, OutputOffsets, PartialPublish
from stream_rater.ledger.output_tail import POSITION_HEADER, OutputPosition, advance_checkpoint
from stream_rater.ledger.records import CorruptRecordError
from stream_rater.ledger.recovery import CheckpointMovedError, read_validated_checkpoint

OFFSETS = OutputOffsets(7, 1, {Topic.CHANGES: [0, 0, 0], Topic.RESULTS: [0]})
CHECKPOINT = Checkpoint(partition_count=1, position=LedgerPosition(10), output=OFFSETS)


def make_position(start_offset, end_offset, sent_count, record_count=5):
    return OutputPosition(start_offset, LedgerPosition(end_offset), record_count, sent_count)


def make_progress(start_offset, change_counts, format_1_count=0):
    sent_counts = {Topic.CHANGES: change_counts, Topic.RESULTS: [0]}
    return PartialPublish(start_offset, format_1_count, sent_counts)


def test_position_header_has_stored_field_order():
    position = OutputPosition(1, LedgerPosition(4, 5, 6, -1, 8, 7), record_count=9, sent_count=2)
    header = b"[1,9,3,4,5,6,-1,8,7]"
    assert position.encode_header(added_count=1) == (POSITION_HEADER, header)
    assert OutputPosition.decode_header(header) == position._replace(sent_count=3)


@pytest.mark.parametrize("value", [None, b"", b"[1,2,3]", b'{"start":1}'])
def test_decode_header_with_corrupt_value_raises(value):
    with pytest.raises(CorruptRecordError, match=POSITION_HEADER):
        OutputPosition.decode_header(value)


@pytest.mark.parametrize(
    "tail",
    [
        {},
        {(Topic.CHANGES, 0): make_position(7, 8, 1)},
        {(Topic.CHANGES, 0): make_position(8, 10, 1)},
    ],
    ids=["empty", "earlier result", "the checkpoint's result"],
)
def test_advance_checkpoint_without_newer_result_changes_nothing(tail):
    assert advance_checkpoint(CHECKPOINT, tail) == CHECKPOINT


def test_advance_checkpoint_with_complete_result_moves_position():
    tail = {
        (Topic.CHANGES, 0): make_position(10, 12, 4),
        (Topic.RESULTS, 0): make_position(10, 12, 1),
    }
    assert advance_checkpoint(CHECKPOINT, tail) == replace(CHECKPOINT, position=LedgerPosition(12))


def test_advance_checkpoint_counts_only_records_of_latest_result():
    tail = {
        (Topic.CHANGES, 0): make_position(10, 12, 3),
        (Topic.CHANGES, 2): make_position(12, 15, 2),
    }
    assert advance_checkpoint(CHECKPOINT, tail) == replace(
        CHECKPOINT, position=LedgerPosition(15), partial_publish=make_progress(12, [0, 0, 2])
    )


def test_advance_checkpoint_with_partial_publish_keeps_its_counts_and_routing():
    checkpoint = replace(CHECKPOINT, partial_publish=make_progress(8, [1, 1]))
    advanced = advance_checkpoint(checkpoint, {(Topic.CHANGES, 1): make_position(8, 10, 3)})
    assert advanced == replace(CHECKPOINT, partial_publish=make_progress(8, [1, 3]))
    assert checkpoint.partial_publish == make_progress(8, [1, 1])


def test_advance_checkpoint_counts_records_of_format_1_transaction():
    checkpoint = replace(CHECKPOINT, partial_publish=make_progress(8, [1, 0], format_1_count=2))
    tail = {(Topic.CHANGES, 1): make_position(8, 10, 2)}
    assert advance_checkpoint(checkpoint, tail) == CHECKPOINT


def test_advance_checkpoint_past_partial_publish_routes_by_writers_partitions():
    checkpoint = replace(CHECKPOINT, partial_publish=make_progress(8, [1, 1], format_1_count=2))
    advanced = advance_checkpoint(checkpoint, {(Topic.CHANGES, 2): make_position(10, 11, 1)})
    assert advanced.partial_publish == make_progress(10, [0, 0, 1])


def test_advance_checkpoint_distinguishes_recalculation_from_micro_batch_at_same_offset():
    position = LedgerPosition(10, recalculation_count=1)
    checkpoint = replace(CHECKPOINT, position=position, partial_publish=make_progress(10, [0, 0]))
    tail = {
        (Topic.CHANGES, 0): make_position(8, 10, 4),
        (Topic.CHANGES, 1): OutputPosition(10, position, record_count=5, sent_count=1),
    }
    assert advance_checkpoint(checkpoint, tail).partial_publish == make_progress(10, [0, 1])


@pytest.mark.parametrize(
    ("stored_counts", "expected_counts"),
    [
        ({}, [0, 0, 0]),
        ({Topic.CHANGES: [1, 0, 2]}, [1, 0, 2]),
        ({Topic.CHANGES: [1, 2]}, [1, 2]),
        ({Topic.CHANGES: [1, 2, 3, 4]}, [0, 0, 0]),
    ],
    ids=["no counts", "same partitions", "added partition", "recreated with fewer partitions"],
)
def test_resize_sent_counts_keeps_counts_of_existing_partitions(stored_counts, expected_counts):
    progress = PartialPublish(8, 2, stored_counts).resize_sent_counts(OFFSETS)
    assert progress == make_progress(8, expected_counts, format_1_count=2)


def test_read_validated_checkpoint_with_recalculation_only_in_tail_raises():
    position = OutputPosition(0, LedgerPosition(recalculation_count=1), 5, 1)
    reader = AsyncMock()
    reader.read_checkpoint.return_value = Checkpoint(partition_count=1, output=OFFSETS)
    reader.get_ledger_offsets.return_value = 0, 0
    reader.read_output_tail.return_value = {(Topic.CHANGES, 0): position}
    with pytest.raises(CheckpointMovedError, match="recalculation"):
        asyncio.run(read_validated_checkpoint(reader, partition_count=1))
