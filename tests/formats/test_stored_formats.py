"""Ledger records, checkpoints and snapshots: samples decode, and newer or corrupt data does not.

scripts/write_format_samples.py wrote the samples. If one fails to decode, a format has changed:
increment its number, keep reading the old format, and add a sample of the new one.
"""

import random
import zlib
from collections import Counter

import msgspec
import numpy as np
import pytest

from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_encoder import to_game_events
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.entries import TickEntry
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.shard import Shard
from stream_rater.engine.snapshot import UnreadableSnapshotError, serialize_shard
from stream_rater.ledger.checkpoint import PartialPublish, Recalculation, decode_checkpoint
from stream_rater.ledger.records import LedgerError
from tests.formats.sample_files import (
    PARTITION_COUNT,
    decode_record,
    get_current_sample,
    load_snapshot,
    parametrize_samples,
    read_record_values,
    read_snapshot_chunks,
)
from tests.support.event_factories import make_batch, make_duel
from tests.support.mutations import mutate_bytes, mutate_json

# In a ledger record's header, byte 3 is the format version, and bytes 9-12 are the body's CRC-32.
LEDGER_HEADER_BYTES = 13


def assert_shard_matches_sample(shard):
    chess, duos = shard.pools["chess"], shard.pools["duos"]
    # The sequence number counts the sample's 3 games and 7 other entries.
    assert (shard.configuration.revision, shard.sequence_number, chess.live_model_name) == (
        3,
        10,
        "elo",
    )
    assert chess.player_index.strings.to_strings() == ["ana", "bo", "cy"]
    assert chess.players["rating"].tolist() == [1516, 1484, 2100]  # Elo with K = 32
    assert duos.player_index.strings.to_strings() == ["ana", "7", "鈴木", "di", "ed"]
    assert duos.players["banned"].nonzero()[0].tolist() == [3]
    assert list(duos.season_archive) == ["spring"]
    assert [games.game_ids.to_strings() for games in duos.rebuild_buffer.iter_entries()] == [["g3"]]
    assert "set" in chess.command_results

    # The sample has rated "g1", and has voided "never" in advance.
    result = shard.apply_entry(
        make_batch(make_duel(game_id, pool="chess") for game_id in ("g1", "never", "new"))
    )
    statuses = result.batch_context.game_headers["status"].tolist()
    assert statuses == [GameStatus.REPEATED, GameStatus.VOIDED, GameStatus.RATED]
    ana, _ = result.change_batches[0].to_events()
    assert (ana.version, ana.before) == (2, 1516)
    assert ana.after == pytest.approx(1516 + 32 / (1 + 10 ** (32 / 400)), abs=0.01)


@parametrize_samples("ledger")
def test_ledger_sample_replays_to_known_state(sample):
    entries, shard = [decode_record(value) for value in read_record_values(sample)], Shard()
    game = to_game_events(entries[1])[1]
    assert (game.game_id, game.teams) == ("g2", [["ana", "7"], ["鈴木", "di"]])
    assert (game.result, game.scores, game.neutral) == ("0-1", [1, 3], False)
    assert (game.shares, game.prior_ratings) == ({"7": 0.5}, {"di": 1800})
    assert game.finished_at.isoformat() == "2023-11-14T22:13:20+00:00"
    assert entries[2] == TickEntry(1_700_000_000_000_000)
    for entry in entries:
        shard.apply_entry(entry)
    assert_shard_matches_sample(shard)


@parametrize_samples("snapshot")
def test_snapshot_sample_restores_known_state(sample):
    assert_shard_matches_sample(load_snapshot(read_snapshot_chunks(sample)))


# `mark` is the stored name of a checkpoint.
@parametrize_samples("mark")
def test_checkpoint_sample_decodes_to_known_position(sample):
    checkpoint = decode_checkpoint((sample / "mark.bin").read_bytes())
    assert (checkpoint.partition_count, checkpoint.position.offset) == (PARTITION_COUNT, 9)
    assert checkpoint.partial_publish == PartialPublish(start_offset=8, sent_count=1)
    assert checkpoint.recalculations == (Recalculation(2, 1, 1_700_000_000_000_000),)
    assert [(location.id, location.position) for location in checkpoint.snapshots] == [
        ("sample", checkpoint.position)
    ]


def test_newer_format_number_is_rejected():
    record = read_record_values(get_current_sample("ledger"))[1]
    with pytest.raises(
        LedgerError, match=r"has format 200, and this release reads 1 to 2: upgrade"
    ):
        decode_record(record[:3] + bytes([200]) + record[4:])
    with pytest.raises(
        LedgerError, match=r"has format 200, and this release reads 1 to 3: upgrade"
    ):
        decode_checkpoint(b'{"format": 200, "tally": "of another kind"}')
    header, tables = read_snapshot_chunks(get_current_sample("snapshot"))
    with pytest.raises(UnreadableSnapshotError, match="has format 200, and this release reads"):
        load_snapshot([bytes([200]) + header[1:], tables])


def test_corrupt_ledger_record_or_checkpoint_is_rejected():
    rng, records = random.Random(0), read_record_values(get_current_sample("ledger"))
    checkpoint_value = (get_current_sample("mark") / "mark.bin").read_bytes()
    for _ in range(3000):
        with pytest.raises(LedgerError):
            decode_record(mutate_bytes(rng, rng.choice(records)))
        with pytest.raises(LedgerError):
            decode_checkpoint(mutate_bytes(rng, checkpoint_value))


def test_corrupt_snapshot_is_rejected():
    rng, chunks = random.Random(0), read_snapshot_chunks(get_current_sample("snapshot"))
    header, tables = chunks
    for _ in range(300):
        for corrupt_chunks in (
            [mutate_bytes(rng, header), tables],
            [header, mutate_bytes(rng, tables)],
        ):
            with pytest.raises(UnreadableSnapshotError):
                load_snapshot(corrupt_chunks, written_chunks=chunks)


# The tests below corrupt data but keep its checksum valid, as a faulty writer would.


def assert_offsets_are_valid(offsets, list_count, items, min_length=1):
    assert (len(offsets), offsets[0], offsets[-1]) == (list_count + 1, 0, len(items))
    assert (np.diff(offsets) >= min_length).all()


def assert_games_are_valid(games, min_string_length=1):
    assert_offsets_are_valid(games.side_offsets, games.game_count, games.sides, min_length=2)
    assert_offsets_are_valid(games.participant_offsets, len(games.sides), games.participants)
    for strings in (games.game_ids, games.pool_names):
        assert_offsets_are_valid(strings.offsets, games.game_count, strings.data, min_string_length)
    assert_offsets_are_valid(
        games.player_ids.offsets, len(games.participants), games.player_ids.data, min_string_length
    )


def test_ledger_record_with_inconsistent_columns_is_rejected():
    rng, outcome_counts = random.Random(1), Counter()
    records = read_record_values(get_current_sample("ledger"))
    for _ in range(5000):
        record = rng.choice([records[1], rng.choice(records)])
        body = mutate_bytes(rng, record[LEDGER_HEADER_BYTES:])
        try:
            entry = decode_record(record[:9] + zlib.crc32(body).to_bytes(4, "little") + body)
        except LedgerError:
            outcome_counts["rejected"] += 1
        else:
            if isinstance(entry, GameBatch):
                outcome_counts["games"] += 1
                assert_games_are_valid(entry)
    # Both outcomes must be frequent, or the mutations exercise only one code path.
    assert min(outcome_counts["rejected"], outcome_counts["games"]) > 200


def assert_pools_are_valid(shard):
    for pool in shard.pools.values():
        state, player_count = pool.export_state(), pool.player_index.string_count
        player_ids = StringArray.from_tables(state["roster"])  # the stored name of `player_index`
        assert_offsets_are_valid(player_ids.offsets, player_count, player_ids.data, min_length=0)
        row_counts = {len(tables["rows"]) for tables in state.values() if "rows" in tables}
        assert row_counts == {player_count}
        assert pool.recent_games.rating_deltas["row"].max(initial=-1) < player_count
        assert (np.diff(pool.recent_games.get_delta_offsets()) >= 0).all()
        assert all(
            season.standings["row"].max(initial=-1) < player_count
            for season in pool.season_archive.values()
        )
        for games in pool.rebuild_buffer.game_batches if pool.rebuild_buffer else ():
            assert_games_are_valid(games, min_string_length=0)


def test_snapshot_with_inconsistent_tables_is_rejected():
    rng, outcome_counts = random.Random(2), Counter()
    header, tables = read_snapshot_chunks(get_current_sample("snapshot"))
    header_fields = msgspec.msgpack.decode(header[1:])
    for _ in range(500):
        offset = rng.randrange(len(tables) - 4)
        for chunks in (
            [mutate_bytes(rng, header), tables],
            [header[:1] + encode_msgpack(mutate_json(rng, header_fields)), tables],
            [header, tables[:offset] + rng.randbytes(4) + tables[offset + 4 :]],
        ):
            try:
                assert_pools_are_valid(load_snapshot(chunks))
                outcome_counts["read"] += 1
            except UnreadableSnapshotError:
                outcome_counts["rejected"] += 1
    # Both outcomes must be frequent, or the mutations exercise only one code path.
    assert min(outcome_counts["rejected"], outcome_counts["read"]) > 200


def encode_msgpack(value):
    """Return `value` as MessagePack, or nil if it contains an integer of more than 64 bits."""
    try:
        return msgspec.msgpack.encode(value)
    except OverflowError:
        return b"\xc0"


# These are the stored names of the components and tables; see `Pool.list_components`.
# `bounds`, `seat_bounds` and `places` hold the offsets of strings, participants and standings.
@pytest.mark.parametrize(
    ("component_name", "table_name", "corrupt_table"),
    [
        ("roster", "bounds", lambda table: np.where(table == 3, 900, table)),
        ("players", "rows", lambda table: table[:-1]),
        ("players", "rows", lambda table: table.view(np.uint8)),
        ("model adaptive", "rows", lambda table: table[:-1]),
        ("memory", "games", lambda table: table[:-1]),
        ("calibration", "window", lambda table: table[:-1]),
        ("seasons", "places", lambda table: table + 1),
        ("staging", "seat_bounds", lambda table: table * 2),
    ],
)
def test_snapshot_table_with_invalid_offsets_shape_or_dtype_is_rejected(
    monkeypatch, component_name, table_name, corrupt_table
):
    shard = load_snapshot(read_snapshot_chunks(get_current_sample("snapshot")))
    state = shard.pools["duos"].export_state()
    state[component_name][table_name] = corrupt_table(state[component_name][table_name])
    monkeypatch.setattr(shard.pools["duos"], "export_state", lambda: state)
    header, tables = serialize_shard(shard)
    with pytest.raises(UnreadableSnapshotError):
        load_snapshot([header, b"".join(table.tobytes() for table in tables)])
