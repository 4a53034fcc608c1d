"""Model tables with an earlier dtype open with zeros in the added fields. No other dtype opens."""

import numpy as np
import pytest

from stream_rater.engine.commands.rebuilt_pool import deserialize_pool
from stream_rater.engine.pool.components import Component
from stream_rater.engine.pool.migration import migrate_model_tables
from stream_rater.engine.snapshot import UnreadableSnapshotError
from stream_rater.models import model
from stream_rater.models.adaptive import algorithm
from tests.formats.sample_files import (
    get_current_sample,
    load_snapshot,
    parametrize_samples,
    read_snapshot_chunks,
)
from tests.support.event_factories import generate_duels
from tests.support.in_memory_ledger import InMemoryLedger, copy_via_snapshot
from tests.support.rebuild_archives import list_fields, read_tables

RATING, PEAK, VALUE, SLOPES = ("rating", "f8"), ("peak", "f8"), ("value", "f8"), ("slopes", "f4", 2)
CURRENT_DTYPE = np.dtype(
    [RATING, ("first", "i4"), PEAK, ("mean", [VALUE, ("second", "f4"), SLOPES]), ("third", [VALUE])]
)


def migrate_table(table, component_name="model adaptive"):
    state = {component_name: {"rows": table}}
    component = Component(component_name, lambda: {"rows": np.zeros(0, CURRENT_DTYPE)}, None)
    migrate_model_tables(state, [component])
    return state[component_name]["rows"]


@pytest.mark.parametrize(
    "fields",
    [
        [RATING, PEAK, ("mean", [VALUE, SLOPES])],
        [RATING, ("first", "i4"), PEAK, ("mean", [VALUE, SLOPES])],
        [RATING, PEAK, ("mean", [VALUE, ("second", "f4"), SLOPES]), ("third", [VALUE])],
    ],
)
def test_earlier_dtype_keeps_values_and_gets_zeros_in_added_fields(fields):
    table = np.zeros(3, fields)
    for index, values in enumerate(list_fields(table).values(), 1):
        values[...] = index + np.arange(values.size).reshape(values.shape)
    migrated_table = migrate_table(table)
    assert (migrated_table.dtype, migrated_table.shape) == (CURRENT_DTYPE, (3,))
    for path, values in list_fields(migrated_table).items():
        np.testing.assert_array_equal(values, list_fields(table).get(path, 0))


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(CURRENT_DTYPE, id="current"),
        pytest.param([RATING, ("mean", [VALUE, SLOPES])], id="missing original field"),
        pytest.param([RATING, PEAK, ("mean", [VALUE])], id="missing nested original field"),
        pytest.param([RATING, PEAK, ("mean", [VALUE, SLOPES]), ("later", "f4")], id="unknown"),
        pytest.param([RATING, ("peak", "f4"), ("mean", [VALUE, SLOPES])], id="other type"),
        pytest.param([RATING, PEAK, ("mean", [VALUE, ("slopes", "f4", 1)])], id="other shape"),
        pytest.param([PEAK, RATING, ("mean", [VALUE, SLOPES])], id="other order"),
        pytest.param([RATING, PEAK, ("mean", "f8")], id="scalar for structure"),
        pytest.param("f8", id="no fields"),
    ],
)
def test_other_dtype_is_not_converted(dtype):
    table = np.zeros(3, dtype)
    assert migrate_table(table) is table


def test_table_of_other_component_is_not_converted():
    table = np.zeros(3, [RATING, PEAK, ("mean", [VALUE, SLOPES])])
    assert migrate_table(table, "players") is table


def add_rating_scale_field(monkeypatch):
    dtype = np.dtype([("added", "<f8"), *model.RATING_SCALE_DTYPE.descr])
    monkeypatch.setattr(model, "RATING_SCALE_DTYPE", dtype)


@parametrize_samples("snapshot")
def test_snapshot_sample_opens_after_field_is_added(sample, monkeypatch):
    expected_state = load_snapshot(read_snapshot_chunks(sample)).pools["duos"].export_state()
    dtype = np.dtype([*algorithm.PLAYER_STATE_DTYPE.descr, ("added", "<f4")])
    monkeypatch.setattr(algorithm, "PLAYER_STATE_DTYPE", dtype)
    add_rating_scale_field(monkeypatch)
    shard = load_snapshot(read_snapshot_chunks(sample))
    for name in ("rows", "ladder"):
        fields = list_fields(shard.pools["duos"].export_state()["model adaptive"][name])
        assert not fields.pop("added").any()
        np.testing.assert_equal(fields, list_fields(expected_state["model adaptive"][name]))


def test_snapshot_with_field_of_later_release_is_rejected(monkeypatch):
    with monkeypatch.context() as later_release:
        add_rating_scale_field(later_release)
        shard = load_snapshot(read_snapshot_chunks(get_current_sample("snapshot")))
    with pytest.raises(UnreadableSnapshotError, match="another release"):
        copy_via_snapshot(shard)


def test_rebuilt_pool_opens_after_field_is_added(monkeypatch):
    ledger = InMemoryLedger()
    ledger.apply_games(*generate_duels(20))
    _, data = ledger.begin_rebuild()
    expected_fields = list_fields(read_tables(data)[1]["model adaptive/ladder"])
    add_rating_scale_field(monkeypatch)
    fields = list_fields(
        deserialize_pool(ledger.pool, data).export_state()["model adaptive"]["ladder"]
    )
    assert fields.pop("added").tolist() == [0]
    np.testing.assert_equal(fields, expected_fields)
