"""Stored commands and rebuilds replay to the same ratings, from the ledger and from a snapshot."""

from typing import get_args

import msgspec
import pytest

from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_encoder import to_game_events
from stream_rater.engine.entries import CommandEntry
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.shard import Shard
from stream_rater.engine.snapshot import serialize_shard
from stream_rater.events.commands import Command, get_command_type
from tests.formats.sample_files import (
    get_current_sample,
    load_snapshot,
    parametrize_samples,
    read_entries,
    read_snapshot_chunks,
)

# The id, status and change count of each command in the commands-ledger samples.
EXPECTED_RESULTS = [
    ("set", "applied", 1),
    ("adjust", "applied", 1),
    ("fix", "applied", 1),
    ("unfix", "applied", 1),
    ("import", "applied", 1),
    ("void", "applied", 2),
    ("void-range", "applied", 0),
    ("ban", "applied", 1),
    ("ban-dry-run", "applied", 0),
    ("unban", "applied", 1),
    ("forget", "applied", 1),
    ("season", "applied", 10),
    ("promote", "applied", 10),
    ("rebuild-begin", "applied", 0),
    ("rebuild-part-0", "applied", 0),
    ("rebuild-switch", "refused", 0),
    ("rebuild-abandon", "applied", 0),
]
# The final ratings of those samples. A difference means that stored commands replay differently.
EXPECTED_RATINGS = {
    **{"ana": 1457, "bo": 1440, "ed": 1450, "flo": 1450, "gus": 1452.6, "hal": 1450.65},
    **{"ida": 1554.81, "jo": 1500, "cy": 1750, "bot": 1300, "kim": 1625.25},
}
# Elo with K = 32, without the voided game: bo beats cy, cy beats di, and bo is given 10 points.
# Without the rebuild, bo would have 1526.74, cy 1500.03 and di 1483.23.
EXPECTED_REBUILT_RATINGS = {"ana": 1500, "bo": 1526, "cy": 1500.74, "di": 1483.26}


def apply_entries(shard, entries):
    """Apply `entries` to `shard`, and return the command results."""
    return [result for entry in entries for result in shard.apply_entry(entry).command_results]


def get_ratings(shard):
    pool = shard.pools["chess"]
    player_ids = pool.player_index.strings.to_strings()
    return dict(zip(player_ids, pool.players["rating"].tolist(), strict=True))


def summarize_results(results):
    return [(result.command_id, result.status, result.changes) for result in results]


def read_command_entries(sample_name="commands-ledger"):
    entries = read_entries(get_current_sample(sample_name))
    return [entry for entry in entries if isinstance(entry, CommandEntry)]


def assert_rebuild_is_applied(shard, switch_result):
    # `unrated` counts the players who lost their rating in the rebuild, and `caught_up` the games
    # that were buffered during it.
    assert (switch_result.status, switch_result.changes) == ("applied", 4)
    assert switch_result.counts == {"players": 3, "unrated": 1, "caught_up": 1}
    assert get_ratings(shard) == pytest.approx(EXPECTED_REBUILT_RATINGS, abs=0.005)


def test_commands_ledger_sample_contains_every_command_type():
    all_tags = {variant.__struct_config__.tag for variant in get_args(Command.__value__)}
    entries = read_command_entries() + read_command_entries("halts-ledger")
    assert {get_command_type(entry.command) for entry in entries} == all_tags


@parametrize_samples("halts-ledger")
def test_halts_ledger_sample_keeps_excluded_pools_and_outcomes(sample):
    """`excluded_pools` are halted pools that an entry skips. An `outcome` is a stored result."""
    shard, (games, tick, configuration, *commands) = Shard(), read_entries(sample)
    apply_entries(shard, [games, tick, configuration])
    assert shard.pools["chess"].calibration_windows.open_game_count == 1
    assert shard.pools["chess"].live_model_name == "adaptive"
    assert summarize_results(apply_entries(shard, commands)) == [
        ("resume", "applied", 0),
        ("adjust", "refused", 0),
        ("delete-pool", "applied", 2),
    ]


@parametrize_samples("commands-ledger")
def test_commands_ledger_sample_replays_to_known_ratings(sample):
    shard = Shard()
    assert summarize_results(apply_entries(shard, read_entries(sample))) == EXPECTED_RESULTS
    assert get_ratings(shard) == pytest.approx(EXPECTED_RATINGS, abs=0.005)


@parametrize_samples("commands-ledger")
def test_commands_ledger_sample_decodes_every_game_field(sample):
    duel, unrated, draw, team_game = msgspec.to_builtins(to_game_events(read_entries(sample)[1]))
    assert (duel["finished_at"], duel["result"]) == ("2023-11-14T22:13:19.000124Z", "1-0")
    assert (unrated["rated"], unrated["rate_if_late"]) == (False, True)
    assert (draw["result"], draw["neutral"]) == ("1/2-1/2", True)
    assert team_game == {
        "game_id": "g4",
        "finished_at": "2023-11-14T22:13:20.123456Z",
        "pool": "chess",
        "teams": [["gus", "hal"], ["ida"], ["jo"]],
        "ranks": [2, 1, 3],
        "scores": [2, 5.5, 0],
        "prior_ratings": {"ida": 1700},
        "shares": {"hal": 0.25},
        "neutral": False,
    }


@parametrize_samples("commands-snapshot")
def test_commands_snapshot_sample_restores_ratings_and_game_statuses(sample):
    shard = load_snapshot(read_snapshot_chunks(sample))
    pool = shard.pools["chess"]
    assert get_ratings(shard) == pytest.approx(EXPECTED_RATINGS, abs=0.005)
    assert (pool.live_model_name, list(pool.season_archive)) == ("fide", ["spring"])
    expected_statuses = [GameStatus.RATED, GameStatus.UNRATED, GameStatus.VOIDED, GameStatus.RATED]
    # `verdict` is the stored name of a game's status.
    assert pool.recent_games.games["verdict"].tolist() == expected_statuses == [0, 1, 2, 0]


@parametrize_samples("commands-snapshot")
def test_commands_snapshot_sample_recognizes_every_duplicate_command(sample):
    # The stored digest of a command depends on the names and the order of its fields.
    results = apply_entries(load_snapshot(read_snapshot_chunks(sample)), read_command_entries())
    assert summarize_results(results) == EXPECTED_RESULTS
    assert all(result.repeated for result in results)  # `repeated` marks a duplicate.
    import_result = msgspec.to_builtins(results[4])
    assert "imported" in import_result.pop("message")
    # `kept` counts the listed players whose existing rating was not overwritten.
    assert import_result == {
        "command_id": "import",
        "pool": "chess",
        "type": "import",
        "asked_by": "ops",
        "why": "a sample",
        "at": "2023-11-14T22:13:20Z",
        "status": "applied",
        "changes": 1,
        "counts": {"imported": 1, "kept": 0},
        "repeated": True,
    }


@parametrize_samples("commands-snapshot")
def test_commands_snapshot_sample_recognizes_duplicate_games(sample):
    # The snapshot has only hashes of each game's id and content.
    games = decode_games((sample / "games.jsonl").read_bytes().splitlines()).games
    result = load_snapshot(read_snapshot_chunks(sample)).apply_entry(games)
    assert result.batch_context.game_headers["status"].tolist() == [GameStatus.REPEATED] * 4


@parametrize_samples("rebuild-ledger")
def test_rebuild_ledger_sample_replays_to_rebuilt_ratings(sample):
    shard = Shard()
    assert_rebuild_is_applied(shard, apply_entries(shard, read_entries(sample))[-1])


@parametrize_samples("rebuild-snapshot")
def test_rebuild_snapshot_sample_completes_buffered_rebuild(sample):
    shard = load_snapshot(read_snapshot_chunks(sample))
    last_part_and_switch = read_entries(get_current_sample("rebuild-ledger"))[-2:]
    assert_rebuild_is_applied(shard, apply_entries(shard, last_part_and_switch)[-1])


def test_rebuild_snapshot_sample_keeps_every_field_of_its_metadata():
    # Most of these fields have defaults, so a renamed one would decode without an error.
    shard = load_snapshot(read_snapshot_chunks(get_current_sample("rebuild-snapshot")))
    # The rebuild buffer is stored as `staging`, and its metadata as `notes`.
    metadata_table = shard.pools["chess"].export_state()["staging"]["notes"]
    metadata = msgspec.msgpack.decode(metadata_table.tobytes())
    ((game_count, command_entry),) = metadata.pop("commands")
    assert (game_count, msgspec.msgpack.decode(command_entry)["command"]["points"]) == (1, 10)
    # `heard_at` is the stored name of `last_activity_at`, and `missed` of `buffered_size`.
    assert metadata == {
        "rebuild": "rebuild-begin",
        "heard_at": 1_700_000_000_000_000,
        "games": 1,
        "missed": 130,
    }


def describe_snapshot_schema(header):
    """Return the keys of `header`, and the component, name and dtype of each pool's tables."""
    # The first byte is the format version. `layouts` is the stored name of the dtype descriptors.
    fields = msgspec.msgpack.decode(header[1:])
    return set(fields), [
        (
            set(pool),
            {
                (component_name, table_name): fields["layouts"][dtype_index]
                for component_name, table_name, dtype_index, _ in pool["tables"]
            },
        )
        for pool in fields["pools"]
    ]


@pytest.mark.parametrize(
    ("ledger_kind", "stop_offset", "snapshot_kind"),
    [
        ("ledger", None, "snapshot"),
        ("commands-ledger", None, "commands-snapshot"),
        ("rebuild-ledger", -2, "rebuild-snapshot"),
    ],
)
def test_new_snapshot_has_same_tables_and_dtypes_as_sample(ledger_kind, stop_offset, snapshot_kind):
    shard = Shard()
    apply_entries(shard, read_entries(get_current_sample(ledger_kind))[:stop_offset])
    chunks = read_snapshot_chunks(get_current_sample(snapshot_kind))
    expected_schema = describe_snapshot_schema(chunks[0])
    # Loading the sample adds the fields that a model has gained, and two calibration tables.
    _, migrated_pools = describe_snapshot_schema(serialize_shard(load_snapshot(chunks))[0])
    for (_, dtypes), (_, migrated_dtypes) in zip(expected_schema[1], migrated_pools, strict=True):
        dtypes |= {key: migrated_dtypes[key] for key in dtypes if key[0].startswith("model ")}
        dtypes |= {("calibration", "draws"): "<f8", ("calibration", "updates"): "<f8"}
    assert describe_snapshot_schema(serialize_shard(shard)[0]) == expected_schema
