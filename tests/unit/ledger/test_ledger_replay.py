"""The order in which the ledger iterators yield entries and recalculations."""

import asyncio
import json

import pytest

from stream_rater.batches.game_decoder import decode_games
from stream_rater.ledger.checkpoint import LedgerCursor, Recalculation
from stream_rater.ledger.halts import HaltLog
from stream_rater.ledger.records import (
    CorruptRecordError,
    IncompatibleLedgerError,
    LedgerRecord,
    encode_entry,
)
from stream_rater.ledger.replay import iterate_entries, iterate_with_recalculations


class InMemoryLedgerReader:
    """A ledger of one game per record, which returns any offset range in a single fetch."""

    def __init__(self, record_count):
        game = {"game_id": 1, "finished_at": 1e9, "players": ["a", "b"], "result": "1-0"}
        value = encode_entry(decode_games([json.dumps(game).encode()]).games, 1)
        self.records = [LedgerRecord(offset, 0.0, value) for offset in range(record_count)]

    def corrupt_record(self, offset):
        self.records[offset] = LedgerRecord(offset, 0.0, self.records[offset].value[:-1])

    async def read_ledger(self, start_offset, end_offset):
        if start_offset < end_offset:
            yield self.records[start_offset:end_offset]


def collect_items(iterator):
    async def consume_iterator():
        return [item async for item in iterator]

    return asyncio.run(consume_iterator())


def test_iterate_entries_with_handler_skips_only_corrupt_record():
    reader, corrupt_offsets = InMemoryLedgerReader(3), []
    reader.corrupt_record(1)
    entries = iterate_entries(
        reader, 0, 3, 1, lambda record, _: corrupt_offsets.append(record.offset)
    )
    assert [next_offset for _, next_offset in collect_items(entries)] == [1, 3]
    assert corrupt_offsets == [1]


def test_iterate_entries_without_handler_raises_corrupt_record_error():
    reader = InMemoryLedgerReader(3)
    reader.corrupt_record(1)
    with pytest.raises(CorruptRecordError, match="offset 1"):
        collect_items(iterate_entries(reader, 0, 3))


def test_iterate_entries_with_other_partition_count_raises_despite_handler():
    with pytest.raises(IncompatibleLedgerError):
        collect_items(iterate_entries(InMemoryLedgerReader(1), 0, 1, 2, lambda *_: None))


@pytest.mark.parametrize(
    ("start_offset", "expected_items"),
    [(0, [[0, 1], 2, [2, 3], 4]), (3, [2, [3], 4])],
    ids=["complete ledger", "trimmed ledger"],
)
def test_iterate_with_recalculations_splits_at_their_offsets(start_offset, expected_items):
    # In `expected_items`, a list is a micro-batch's offsets, and a number is a recalculation's.
    recalculations = [
        Recalculation(offset, since_sequence_number=0, timestamp_microseconds=0)
        for offset in (2, 4)
    ]
    items = iterate_with_recalculations(
        InMemoryLedgerReader(6),
        LedgerCursor(start_offset),
        LedgerCursor(4),
        recalculations,
        HaltLog(),
    )
    assert [
        item.offset
        if isinstance(item, Recalculation)
        else [record.offset for record in item.records]
        for item in collect_items(items)
    ] == expected_items
