"""Stored fingerprints identify the same games, from the ledger and from a snapshot."""

import numpy as np
import pytest

from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.shard import Shard
from stream_rater.engine.snapshot import UnreadableSnapshotError
from tests.formats.sample_files import (
    load_snapshot,
    parametrize_samples,
    read_entries,
    read_snapshot_chunks,
)
from tests.support.event_factories import make_batch, make_duel
from tests.support.in_memory_ledger import copy_via_snapshot


def assert_shard_matches_sample(shard):
    # Game 0 had `rate_if_late`, game 1 has no fingerprint, and games 15 and 16 are evicted.
    games = [make_duel(index, seconds=index, pool="chess") for index in (0, 1, 15)]
    games += [make_duel(game_id, seconds=15, pool="chess") for game_id in (16, "new")]
    assert shard.keeps_fingerprints
    assert shard.apply_entry(make_batch(games)).batch_context.game_headers["status"].tolist() == [
        GameStatus.REPEATED,
        GameStatus.TOO_LATE,
        GameStatus.REPEATED,
        GameStatus.CONFLICT,
        GameStatus.RATED,
    ]


@parametrize_samples("fingerprints-ledger")
def test_fingerprints_ledger_sample_recognizes_evicted_games(sample):
    shard = Shard()
    for entry in read_entries(sample):
        shard.apply_entry(entry)
    assert_shard_matches_sample(shard)


@parametrize_samples("fingerprints-snapshot")
def test_fingerprints_snapshot_sample_recognizes_evicted_games(sample):
    assert_shard_matches_sample(load_snapshot(read_snapshot_chunks(sample)))


@parametrize_samples("fingerprints-snapshot")
@pytest.mark.parametrize(
    ("table_name", "corrupt_table"),
    [
        ("generation 0", lambda table: table[:0]),
        ("generation 0", lambda table: table[::-1].copy()),
        ("max_finished_at", lambda table: table[:-1]),
        ("pinned", lambda table: table.view(np.uint8)),
        ("pinned", lambda table: np.array([(1, 2, GameStatus.TOO_LATE)], table.dtype)),
        ("totals", lambda table: table[:0]),
    ],
)
def test_snapshot_with_invalid_fingerprints_is_rejected(
    monkeypatch, sample, table_name, corrupt_table
):
    shard = load_snapshot(read_snapshot_chunks(sample))
    state = shard.pools["chess"].export_state()
    state["fingerprints"][table_name] = corrupt_table(state["fingerprints"][table_name])
    monkeypatch.setattr(shard.pools["chess"], "export_state", lambda: state)
    with pytest.raises(UnreadableSnapshotError, match="component 'fingerprints'"):
        copy_via_snapshot(shard)
