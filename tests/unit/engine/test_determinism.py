"""A shard's output depends only on its entries: not on batching, restarts or threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_rater.engine.calibration import windows
from stream_rater.engine.config.settings import Configuration, PoolSettings
from stream_rater.engine.entries import TickEntry
from stream_rater.engine.pool import pool
from stream_rater.engine.shard import Shard
from stream_rater.engine.snapshot import serialize_shard
from tests.support.event_factories import make_batch, make_mixed_games
from tests.support.in_memory_ledger import copy_via_snapshot

GAME_COUNT = 240
ALL_MODELS_SETTINGS = PoolSettings(shadows=tuple(PoolSettings().models), remembered_games=2)
GAME_INDEX_SETS = st.sets(st.integers(1, GAME_COUNT - 1), max_size=30)


@pytest.fixture(autouse=True)
def short_calibration_windows(monkeypatch):
    monkeypatch.setattr(windows, "GAMES_PER_WINDOW", 16)


def rate_events(events, split_indices=(), restart_indices=(), executor=None):
    """Return the encoded changes, game statuses, encoded metrics and final snapshot header.

    A new batch starts at each of `split_indices` and `restart_indices`. At the latter, the shard is
    also restored from a snapshot.
    """
    shard = Shard(Configuration(defaults=ALL_MODELS_SETTINGS))
    encoded_changes, statuses, metrics = b"", [], []
    for start, stop in pairwise(sorted({0, *split_indices, *restart_indices, len(events)})):
        shard = copy_via_snapshot(shard) if start in restart_indices else shard
        result = shard.apply_entry(make_batch(events[start:stop]), executor)
        for changes in result.change_batches:
            encoded_changes += changes.encode_json().data.tobytes()
        statuses += result.batch_context.game_headers["status"].tolist()
        metrics += result.calibration_metrics
    metrics += shard.apply_entry(TickEntry(0)).calibration_metrics
    metrics.sort(key=lambda metric: metric.pool)
    return encoded_changes, statuses, msgspec.json.encode(metrics), serialize_shard(shard)[0]


@settings(max_examples=40)
@given(seed=st.integers(0, 1000), split_indices=GAME_INDEX_SETS, restart_indices=GAME_INDEX_SETS)
def test_output_with_any_batching_and_restarts_is_unchanged(seed, split_indices, restart_indices):
    events = make_mixed_games(seed, GAME_COUNT)
    assert rate_events(events, split_indices, restart_indices) == rate_events(events)


def test_output_with_parallel_models_equals_sequential_output(monkeypatch):
    monkeypatch.setattr(pool, "MIN_PARALLEL_GAMES", 1)
    events = make_mixed_games(1, GAME_COUNT)
    with ThreadPoolExecutor(3) as executor:
        assert rate_events(events, executor=executor) == rate_events(events)


def test_output_with_one_game_per_batch_equals_single_batch_output():
    events = make_mixed_games(0, GAME_COUNT)
    expected = rate_events(events)
    assert rate_events(events, split_indices=range(GAME_COUNT)) == expected
    _, statuses, *_ = expected
    assert len(set(statuses)) >= 4, "expected rated, duplicate, conflicting and late games"
