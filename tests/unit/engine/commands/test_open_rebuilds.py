"""The limit on the entries that the open rebuilds of a shard buffer."""

import itertools
import tracemalloc

import numpy as np
import pytest

from stream_rater.engine.config.toml_file import parse_configuration
from stream_rater.engine.entries import ConfigEntry
from stream_rater.engine.pool import rebuild_buffer
from stream_rater.engine.shard import Shard
from tests.support.event_factories import make_batch, make_duel
from tests.support.in_memory_ledger import InMemoryLedger, dump_state

POOLS = ["a", "b", "c"]
DUEL_BYTES = 157
"""The size of a game of `make_duels`."""


def make_duels(start, stop):
    return [make_duel(f"{index:04}", pool=POOLS[index % 3]) for index in range(start, stop)]


def begin_rebuilds(ledger):
    ledger.apply_games(*make_duels(0, 3))
    for pool in POOLS:
        ledger.apply_command("rebuild-begin", pool=pool)
    return ledger


def list_open_rebuilds(ledger):
    return [name for name, pool in ledger.shard.pools.items() if pool.rebuild_buffer]


@pytest.fixture
def limit_of_30_duels(monkeypatch):
    monkeypatch.setattr(rebuild_buffer, "MAX_BUFFERED_BYTES", 30 * DUEL_BYTES)


@pytest.mark.usefixtures("limit_of_30_duels")
@pytest.mark.parametrize(("game_count", "expected_pools"), [(30, POOLS), (31, []), (60, [])])
def test_rebuilds_share_limit_for_any_batch_size_and_restart(game_count, expected_pools):
    states, games = [], make_batch(make_duels(3, 3 + game_count))
    for batch_size, restart_after_entry in [(1, False), (7, True), (100, False)]:
        ledger = begin_rebuilds(InMemoryLedger(restart_after_entry=restart_after_entry))
        for indices in itertools.batched(range(game_count), batch_size, strict=False):
            ledger.append_entry(games.take(np.array(indices)))
        assert list_open_rebuilds(ledger) == expected_pools
        states.append(dump_state(ledger.shard))
    assert states[0] == states[1] == states[2]


@pytest.mark.usefixtures("limit_of_30_duels")
def test_buffered_command_beyond_limit_cancels_all_rebuilds():
    ledger = begin_rebuilds(InMemoryLedger())
    ledger.apply_games(*make_duels(3, 33))
    ledger.apply_command("set", pool="a", player="ana", rating=1)
    assert list_open_rebuilds(ledger) == []


@pytest.mark.usefixtures("limit_of_30_duels")
@pytest.mark.parametrize("command_type", ["rebuild-begin", "delete-pool"])
def test_ended_rebuild_does_not_count_towards_limit(command_type):
    ledger = begin_rebuilds(InMemoryLedger())
    ledger.apply_games(*make_duels(3, 33))
    ledger.apply_command(command_type, pool="a")
    ledger.apply_games(*make_duels(33, 63)[1::3])
    assert list_open_rebuilds(ledger)[-2:] == ["b", "c"]


@pytest.mark.usefixtures("limit_of_30_duels")
def test_entries_of_release_0_1_0_count_participants_per_rebuild(monkeypatch):
    monkeypatch.setattr(rebuild_buffer, "MAX_BUFFERED_SIZE", 40)
    ledger = InMemoryLedger()
    ledger.shard = Shard()
    ledger.append_entry(ConfigEntry(parse_configuration("revision = 1"), 0))
    begin_rebuilds(ledger).apply_games(*make_duels(3, 64))
    assert list_open_rebuilds(ledger) == ["b", "c"]
    ledger.apply_configuration("")
    ledger.apply_games(*make_duels(64, 94))
    assert list_open_rebuilds(ledger) == ["b", "c"]
    ledger.apply_games(*make_duels(94, 124))
    assert list_open_rebuilds(ledger) == []


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"players": ["鈴" * 256, "木" * 256]},
        {"stats": {"ana": {f"stat-{index}": index for index in range(60)}}},
        {"context": {f"key-{index}": "x" * 64 for index in range(16)}},
    ],
    ids=["duel", "long ids", "stats", "context"],
)
def test_buffered_bytes_match_allocated_memory_of_one_game_batches(fields):
    def fill_buffer():
        buffer = rebuild_buffer.RebuildBuffer("r", 0)
        for _ in range(1000):
            buffer.buffer_entry(games.take(np.arange(1)), counts_bytes=True)
        return buffer

    games = make_batch([make_duel(**fields)])
    fill_buffer()  # Loads the kernels.
    tracemalloc.start()
    try:
        buffer = fill_buffer()
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert buffer.buffered_bytes == pytest.approx(allocated_bytes, rel=0.2)
