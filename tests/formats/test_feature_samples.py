"""Features in ledger records, and in the snapshot of a rebuild buffer."""

import zlib

import msgspec
import numpy as np
import pytest

from stream_rater.batches.game_features import FEATURE_DTYPE, FeatureKind, GameFeatures
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.shard import Shard
from stream_rater.engine.snapshot import UnreadableSnapshotError, serialize_shard
from stream_rater.ledger.records import (
    CorruptRecordError,
    IncompatibleLedgerError,
    LedgerRecord,
    compute_game_byte_offsets,
    decode_entry,
    encode_entry,
)
from tests.formats.sample_files import (
    PARTITION_COUNT,
    SAMPLES_DIRECTORY,
    decode_record,
    load_snapshot,
    parametrize_samples,
    read_entries,
    read_record_values,
    read_snapshot_chunks,
)
from tests.support.event_factories import make_batch, make_duel
from tests.support.feature_games import FEATURES, make_team_game, read_features

CONTEXT, ATTRIBUTE, STAT, PARTY = FeatureKind
PLAIN_RECORD = read_record_values(SAMPLES_DIRECTORY / "ledger-1")[1]
FEATURES_RECORD = read_record_values(SAMPLES_DIRECTORY / "features-ledger-2")[3]
SNAPSHOT_CHUNKS = read_snapshot_chunks(SAMPLES_DIRECTORY / "features-snapshot-1")


def read_buffered_features(shard):
    (games,) = shard.pools["chess"].rebuild_buffer.iter_entries()
    return read_features(games)


@parametrize_samples("features-ledger")
def test_ledger_sample_replays_features_into_rebuild_buffer(sample):
    shard = Shard()
    for entry in read_entries(sample):
        shard.apply_entry(entry)
    assert read_buffered_features(shard) == [FEATURES, {}]


@parametrize_samples("features-snapshot")
def test_snapshot_sample_restores_buffered_features(sample):
    assert read_buffered_features(load_snapshot(read_snapshot_chunks(sample))) == [FEATURES, {}]


@parametrize_samples("adaptive-snapshot")
def test_snapshot_sample_restores_learned_features_and_rebuild_limits(sample):
    pool = load_snapshot(read_snapshot_chunks(sample)).pools["chess"]
    learned = pool.models["adaptive"].describe_features()
    assert [(item.stat, item.games) for item in learned.stats] == [("kills", 7)]
    assert ([key.key for key in learned.keys], list(learned.parties)) == (["map", "role"], [2])
    metadata = pool.rebuild_buffer.metadata
    assert min(metadata.reserved_bytes, metadata.buffered_bytes) > 0


@parametrize_samples("adaptive-ledger")
def test_ledger_sample_cancels_rebuild_with_last_tick(sample):
    shard, (*entries, tick) = Shard(), read_entries(sample)
    for entry in entries:
        shard.apply_entry(entry)
    assert shard.pools["chess"].rebuild_buffer
    shard.apply_entry(tick)
    assert not shard.pools["chess"].rebuild_buffer


@pytest.mark.parametrize(
    ("record", "version"), [(PLAIN_RECORD, 1), (FEATURES_RECORD, 2)], ids=[1, 2]
)
def test_games_are_encoded_as_in_sample(record, version):
    assert encode_entry(decode_record(record), PARTITION_COUNT) == record
    assert record[3] == version


def test_micro_batch_may_mix_formats():
    values = [PLAIN_RECORD, FEATURES_RECORD, PLAIN_RECORD, FEATURES_RECORD]
    games = decode_entry([LedgerRecord(0, 0, value) for value in values], PARTITION_COUNT)
    assert read_features(games) == [{}, {}, FEATURES, {}] * 2


def test_byte_offsets_include_features():
    games = make_batch([make_team_game(**FEATURES), make_duel()] * 5000)
    few_games = games.take(np.arange(6000))
    added_bytes = len(encode_entry(games, 1)) - len(encode_entry(few_games, 1))
    offsets = compute_game_byte_offsets(games)
    # A column's msgpack header grows by 2 bytes at 64 KiB.
    assert added_bytes == pytest.approx(offsets[-1] - offsets[6000], abs=2 * 17)


def test_retry_with_features_is_duplicate_of_game_in_released_snapshot():
    shard = load_snapshot(read_snapshot_chunks(SAMPLES_DIRECTORY / "snapshot-1"))
    retry = make_duel("g1", pool="chess", context={"a": "b"}, stats={"ana": {"kills": 1}})
    context = shard.apply_entry(make_batch([retry])).batch_context
    assert len(context.games.features.rows) == 2
    assert context.game_headers["status"].tolist() == [GameStatus.REPEATED]


@pytest.mark.parametrize(
    ("record", "version", "error", "message"),
    [
        (FEATURES_RECORD, 1, CorruptRecordError, "expected 11 columns, found 17"),
        (PLAIN_RECORD, 2, CorruptRecordError, "expected 17 columns, found 11"),
        (FEATURES_RECORD, 3, IncompatibleLedgerError, "upgrade stream-rater"),
    ],
    ids=[1, 2, 3],
)
def test_record_with_another_format_number_is_rejected(record, version, error, message):
    with pytest.raises(error, match=message):
        decode_record(record[:3] + bytes([version]) + record[4:])


@pytest.mark.parametrize("column_index", range(11, 17))
def test_record_with_truncated_feature_column_is_rejected(column_index):
    columns = msgspec.msgpack.decode(FEATURES_RECORD[13:])
    columns[column_index] = columns[column_index][:-1]
    body = msgspec.msgpack.encode(columns)
    with pytest.raises(CorruptRecordError):
        decode_record(FEATURES_RECORD[:9] + zlib.crc32(body).to_bytes(4, "little") + body)


def encode_with_features(features, player_count=4):
    """Return a record of one game with `features`: (kind, participant, number, key, value)."""
    games = make_batch([make_team_game(teams=[[0], [*range(1, player_count)]])])
    rows = np.array([feature[:3] for feature in features], FEATURE_DTYPE)
    strings = [
        StringArray.from_strings([feature[index] for feature in features]) for index in (3, 4)
    ]
    columns = GameFeatures(np.array([0, len(rows)]), rows, *strings)
    return encode_entry(games._replace(features=columns), PARTITION_COUNT)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([(4, 0, 0, "a", "b")], "kind is unknown"),
        ([(STAT, 4, 0, "a", "")], "participant index"),
        ([(CONTEXT, 1, 0, "a", "b")], "participant index"),
        ([(CONTEXT, 0, 0, f"{index:02}", "b") for index in range(17)], "feature 16 .* too many"),
        ([(STAT, 3, 0, f"{index}", "") for index in range(65)], "feature 64 .* too many"),
        ([(ATTRIBUTE, 3, 0, f"{index}", "b") for index in range(65)], "feature 64 .* too many"),
        ([(PARTY, 1, 2, "", "")] * 2, "too many"),
        ([(STAT, 0, 0, "", "")], "length"),
        ([(STAT, 0, 0, "a" * 65, "")], "length"),
        ([(STAT, 0, 0, "a", "b")], "length"),
        ([(ATTRIBUTE, 0, 0, "a", "")], "length"),
        ([(ATTRIBUTE, 0, 0, "a", "b" * 65)], "length"),
        ([(PARTY, 0, 2, "a", "")], "length"),
        *(([(STAT, 0, number, "a", "")], "its number") for number in (np.nan, np.inf)),
        *(([(PARTY, 0, size, "", "")], "its number") for size in (1, 2.5, 5)),
        *(([(CONTEXT, 0, 0, "b", "c"), (CONTEXT, 0, 0, key, "c")], "sort") for key in "ab"),
    ],
)
def test_record_with_invalid_feature_is_rejected(features, message):
    with pytest.raises(CorruptRecordError, match=message):
        decode_record(encode_with_features(features))


def test_record_with_features_of_too_many_players_is_rejected():
    features = [(STAT, 255, 1, "a", "")]
    games = decode_record(encode_with_features(features, player_count=256))
    assert read_features(games) == [{"stats": {"255": {"a": 1}}}]
    with pytest.raises(CorruptRecordError, match="more than 256 participants"):
        decode_record(encode_with_features(features, player_count=257))


@pytest.mark.parametrize(
    ("table_name", "corrupt_table"),
    [
        ("feature offsets", lambda table: table[:-1]),
        ("feature offsets", lambda table: table * 2),
        ("features", lambda table: table.view(np.uint8)),
        ("features", lambda table: np.full(table.nbytes, 3, np.uint8).view(table.dtype)),
        ("feature keys", lambda table: table[:-1]),
        ("feature value offsets", lambda table: table[:-1]),
    ],
)
def test_snapshot_with_invalid_feature_table_is_rejected(monkeypatch, table_name, corrupt_table):
    shard = load_snapshot(SNAPSHOT_CHUNKS)
    state = shard.pools["chess"].export_state()
    state["staging"][table_name] = corrupt_table(state["staging"][table_name])
    monkeypatch.setattr(shard.pools["chess"], "export_state", lambda: state)
    header, tables = serialize_shard(shard)
    with pytest.raises(UnreadableSnapshotError):
        load_snapshot([header, b"".join(table.tobytes() for table in tables)])
