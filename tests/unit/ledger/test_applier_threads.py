"""Which micro-batches the applier keeps off the event loop."""

import asyncio

import pytest

from stream_rater.batches.game_decoder import decode_games
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.records import LedgerRecord, encode_entry
from tests.support.event_factories import make_batch, make_win
from tests.support.invalid_records import encode_large_game


@pytest.mark.parametrize(("player_count", "uses_thread"), [(100, False), (12_000, True)])
def test_event_loop_runs_other_tasks_during_huge_game(player_count, uses_thread):
    games = decode_games([encode_large_game(player_count)]).games
    applier, busy_flags = LedgerApplier(1), []

    async def apply_game():
        asyncio.get_running_loop().call_soon(lambda: busy_flags.append(applier.is_busy))
        await applier.apply_records_async([LedgerRecord(0, 0, encode_entry(games, 1))])

    asyncio.run(apply_game())
    assert (busy_flags, applier.player_count) == ([uses_thread], player_count)


@pytest.mark.parametrize(("fields", "uses_thread"), [({}, False), ({"context": {"a": "b"}}, True)])
def test_event_loop_runs_other_tasks_during_backlog_of_pool_with_features(fields, uses_thread):
    applier, busy_flags = LedgerApplier(1), []
    first_record, backlog = (
        LedgerRecord(
            offset, 0, encode_entry(make_batch([make_win("ana", "bo", **fields)] * count), 1)
        )
        for offset, (count, fields) in enumerate([(1, fields), (1001, {})])
    )
    applier.apply_records([first_record])

    async def apply_backlog():
        asyncio.get_running_loop().call_soon(lambda: busy_flags.append(applier.is_busy))
        await applier.apply_records_async([backlog])

    asyncio.run(apply_backlog())
    assert busy_flags == [uses_thread]
