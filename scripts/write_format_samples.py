"""Write a sample of each stored format whose current format version has none yet.

Run it after incrementing a format version, and keep the older samples: every later release must
open them. An existing sample is never overwritten, because that would hide a format change.
"""

import argparse
import base64
import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import msgspec

from stream_rater.admin.rebuild.replay import RebuildPlanner, RebuildReplay
from stream_rater.admin.resend import DeadLetter
from stream_rater.admin.resend_log import PartitionIntent, ResendIntent, ResendOutcome
from stream_rater.batches.game_decoder import decode_games
from stream_rater.engine.commands.rebuilt_pool import serialize_pool
from stream_rater.engine.config.toml_file import parse_configuration
from stream_rater.engine.entries import CommandEntry, ConfigEntry, LedgerEntry, TickEntry
from stream_rater.engine.shard import Shard
from stream_rater.engine.snapshot import SNAPSHOT_FORMAT_VERSION, serialize_shard
from stream_rater.events.commands import decode_command
from stream_rater.events.dead_letter import Refusal, create_dead_letter
from stream_rater.events.raw_record import RawRecord
from stream_rater.events.rejection import Reason
from stream_rater.events.topics import Topic
from stream_rater.files.csv_format.ratings import read_rating_import
from stream_rater.files.loader import load_dataset
from stream_rater.files.options import FileOptions
from stream_rater.files.source import open_source
from stream_rater.history.database.connection import HistoryDatabase
from stream_rater.history.database.row_batch import RowBatch
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.checkpoint import (
    CHECKPOINT_FORMAT_VERSION,
    Checkpoint,
    Halt,
    LedgerPosition,
    OutputOffsets,
    PartialPublish,
    Recalculation,
    Resumption,
    SnapshotLocation,
    encode_checkpoint,
)
from stream_rater.ledger.kafka_output import CHECKPOINT_KEY
from stream_rater.ledger.output_tail import OutputPosition
from stream_rater.ledger.records import (
    BASE_FORMAT_VERSION,
    FEATURES_FORMAT_VERSION,
    LedgerRecord,
    encode_entry,
)
from stream_rater.progress import ignore_progress

type SampleFiles = dict[str, bytes]

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "tests/formats/samples"
PARTITION_COUNT = 4
TIMESTAMP_MICROSECONDS = 1_700_000_000_000_000

# These formats store no format version, so their samples are numbered here.
OUTPUT_POSITION_FORMAT = 2
IDEMPOTENCY_KEYS_FORMAT = 1
RESEND_LOG_FORMAT = 1
DERIVED_IDS_FORMAT = 1
HISTORY_FORMAT = 1

BASIC_CONFIGURATION = """
revision = 3
[pools.chess]
model = "elo"
shadows = ["adaptive", "glicko", "glicko2"]
models.elo.k = 32
"""
# Covers the settings types that the defaults omit: minimum ratings by peak rating
# (`earned_floors`), and the schedules that vary Elo's K factor, its step size, by player.
FULL_CONFIGURATION = """
revision = 5
max_pools = 77
[pools.chess]
model = "elo"
shadows = ["fide", "538", "shrinking"]
earned_floors = [{ peak = 2600, floor = 2400 }]
models.fide = { kind = "elo", k = { schedule = "fide" } }
models.538 = { kind = "elo", k = { schedule = "fivethirtyeight" } }
models.shrinking = { kind = "elo", k = { schedule = "shrinking" } }
"""
# Together, these games set every field and use every timestamp representation.
FULL_GAMES = [
    {"game_id": "g1", "players": ["ana", "bo"], "result": "1-0", "finished_at": 1699999999000.1235},
    {"game_id": "g2", "players": ["cy", "di"], "rated": False, "rate_if_late": True},
    {"game_id": "g3", "players": ["ed", "flo"], "result": "1/2-1/2", "neutral": True},
    {
        "game_id": "g4",
        "finished_at": "2023-11-14T23:13:20.123456+01:00",
        "teams": [["gus", "hal"], ["ida"], ["jo"]],
        "ranks": [2, 1, 3],
        "scores": [2, 5.5, 0],
        "shares": {"hal": 0.25},
        "prior_ratings": {"ida": 1700},
        "neutral": False,
    },
]
GAMES_CSV = """date,home,away,home_score,away_score
2023-11-14,ana,bo,2,1
2023-11-14,ana,bo,2,1
2023-11-15,鈴木,ana,0,0
"""
RATINGS_CSV = """player,rating,deviation,games,peak,last_game_at
ana,1850.5,75,120,1900,2023-11-14
鈴木,1400,,,,
"""


def encode_game(**fields: object) -> bytes:
    defaults = {"finished_at": TIMESTAMP_MICROSECONDS // 1000, "pool": "chess"}
    return json.dumps(defaults | fields).encode()


def make_games_entry(*values: bytes) -> LedgerEntry:
    return decode_games(list(values)).games


def make_win_entry(game_id: str, winner: str, loser: str) -> LedgerEntry:
    return make_games_entry(encode_game(game_id=game_id, players=[winner, loser], result="1-0"))


def make_command_entry(command_type: str, **fields: object) -> LedgerEntry:
    defaults = {"type": command_type, "command_id": command_type, "pool": "chess"}
    event = defaults | {"asked_by": "ops", "why": "a sample"} | fields
    return CommandEntry(decode_command(json.dumps(event).encode()), TIMESTAMP_MICROSECONDS)


def make_rebuild_part_entry(number: int, data: bytes) -> LedgerEntry:
    return make_command_entry(
        "rebuild-part",
        command_id=f"rebuild-part-{number}",
        rebuild="rebuild-begin",
        number=number,
        data=base64.b64encode(data).decode(),
    )


def make_basic_entries() -> list[LedgerEntry]:
    """Return entries that create state in every component of a pool."""
    return [
        ConfigEntry(parse_configuration(BASIC_CONFIGURATION), TIMESTAMP_MICROSECONDS),
        make_games_entry(
            encode_game(game_id="g1", players=["ana", "bo"], result="1-0"),
            encode_game(
                game_id="g2",
                pool="duos",
                teams=[["ana", 7], ["鈴木", "di"]],
                ranks=[2, 1],
                scores=[1, 3],
                shares={"7": 0.5},
                prior_ratings={"di": 1800},
                neutral=False,
            ),
        ),
        TickEntry(TIMESTAMP_MICROSECONDS),
        make_command_entry("set", player="cy", rating=2100),
        # No game has this id, so the pool stores the void until such a game arrives.
        make_command_entry("void", game_ids=["never"]),
        make_command_entry("ban", pool="duos", player="di"),
        make_command_entry("season", pool="duos", ending="spring"),
        make_command_entry("rebuild-begin", pool="duos"),
        make_games_entry(
            encode_game(game_id="g3", pool="duos", players=["ana", "ed"], result="0-1")
        ),
    ]


def make_all_command_entries() -> list[LedgerEntry]:
    """Return entries with every command type, and every optional field set in some command."""
    since, until = "2023-11-14T00:00:00Z", "2023-11-15T00:00:00Z"
    imported_player = {"player": "kim", "rating": 1850.5, "deviation": 75, "games": 120}
    imported_player |= {"peak": 1900, "last_game_at": since}
    return [
        ConfigEntry(parse_configuration(FULL_CONFIGURATION), TIMESTAMP_MICROSECONDS),
        make_games_entry(*(encode_game(**game) for game in FULL_GAMES)),
        make_command_entry("set", player="cy", rating=2100, deviation=80, peak=2200),
        make_command_entry("adjust", player="ana", points=-6),
        make_command_entry("fix", player="bot", rating=1200),
        make_command_entry("unfix", player="bot"),
        make_command_entry("import", players=[imported_player], overwrite=True),
        make_command_entry("void", game_ids=["g3"]),
        make_command_entry("void", command_id="void-range", since=since, until=until, dry_run=True),
        make_command_entry("ban", player="cy"),
        make_command_entry("ban", command_id="ban-dry-run", player="bo", since=since, dry_run=True),
        make_command_entry("unban", player="cy"),
        make_command_entry("forget", player="jo"),
        # Moves each rating halfway (`pull`) to 1400 (`middle`), and raises deviations (`widen`).
        make_command_entry("season", ending="spring", pull=0.5, middle=1400, widen=10),
        make_command_entry("promote", model="fide"),
        make_command_entry("rebuild-begin"),
        make_rebuild_part_entry(0, b"\x00\xff"),
        # Rejected, because one of its two parts is missing.
        make_command_entry("rebuild-switch", rebuild="rebuild-begin", parts=2, other_settings=True),
        make_command_entry("rebuild-abandon", rebuild="rebuild-begin"),
    ]


def make_rebuild_entries() -> list[LedgerEntry]:
    """Return a rebuild in two parts, during which a game and a command arrive."""
    entries = [
        ConfigEntry(parse_configuration(BASIC_CONFIGURATION), TIMESTAMP_MICROSECONDS),
        make_win_entry("g1", "ana", "bo"),
        make_win_entry("g2", "bo", "cy"),
        make_command_entry("void", game_ids=["g1"]),
    ]
    planner = RebuildPlanner("chess")
    for entry in entries:
        planner.apply_entry(entry)
    replay = RebuildReplay(planner.create_plan())
    for entry in entries:
        replay.apply_entry(entry)
    serialized_pool = serialize_pool(replay.rebuilt_pool)
    return [
        *entries,
        make_command_entry("rebuild-begin"),
        make_win_entry("g3", "cy", "di"),
        make_command_entry("adjust", player="bo", points=10),
        make_rebuild_part_entry(0, serialized_pool[: len(serialized_pool) // 2]),
        make_rebuild_part_entry(1, serialized_pool[len(serialized_pool) // 2 :]),
        make_command_entry("rebuild-switch", rebuild="rebuild-begin", parts=2),
    ]


def make_fingerprint_entries() -> list[LedgerEntry]:
    """Return 30 games one second apart in a window of two. Only game 0 has `rate_if_late`."""
    configuration = parse_configuration("defaults.remembered_games = 2")
    games = (
        encode_game(
            game_id=index,
            finished_at=TIMESTAMP_MICROSECONDS // 1000 + 1000 * index,
            players=["ana", "bo"],
            result="1-0",
            rate_if_late=index == 0,
        )
        for index in range(30)
    )
    return [
        ConfigEntry(configuration, TIMESTAMP_MICROSECONDS, keeps_fingerprints=True),
        make_games_entry(*games),
    ]


def make_halt_entries() -> list[LedgerEntry]:
    """Return what `copy-ledger` stores for a pool that was halted three times, then deleted."""
    configuration = parse_configuration('revision = 1\ndefaults.model = "glicko"')
    return [
        make_games_entry(encode_game(game_id="g1", players=["ana", "bo"], result="1-0")),
        TickEntry(TIMESTAMP_MICROSECONDS, excluded_pools=("chess",)),
        ConfigEntry(configuration, TIMESTAMP_MICROSECONDS, excluded_pools=("chess",)),
        msgspec.structs.replace(
            make_command_entry("resume", offset=3, skip=True), outcome=("applied", "resumed")
        ),
        msgspec.structs.replace(
            make_command_entry("adjust", player="ana", points=1), outcome=("refused", "skipped")
        ),
        make_command_entry("delete-pool"),
    ]


def make_feature_entries() -> list[LedgerEntry]:
    """Return a game with every kind of feature and one with none, buffered by a rebuild."""
    configuration = parse_configuration('defaults.model = "elo"\ndefaults.shadows = []')
    return [
        ConfigEntry(configuration, TIMESTAMP_MICROSECONDS),
        make_win_entry("g1", "ana", "bo"),
        make_command_entry("rebuild-begin"),
        make_games_entry(
            encode_game(
                game_id="g2",
                teams=[["ana", 7], ["鈴木", "di"]],
                result="1-0",
                context={"mode": "ctf", "map": "砂漠"},
                attributes={"鈴木": {"hero": "lux"}},
                stats={"ana": {"kills": 7, "accuracy": 0.1}, "7": {"kills": -2}},
                parties=[["di", "鈴木"]],
            ),
            encode_game(game_id="g3", players=["ana", "bo"], result="0-1"),
        ),
    ]


def make_adaptive_entries() -> list[LedgerEntry]:
    """Return games that fill every table of the adaptive model, and then a rebuild's first game."""
    games = [
        encode_game(
            game_id=index,
            teams=[["ana", "bo"], ["cy", "di"]],
            result="1-0",
            scores=[index, 0],
            context={"map": "dust"},
            attributes={"ana": {"role": "support"}},
            stats={"ana": {"kills": index}, "bo": {"kills": 1}},
            parties=[["cy", "di"]],
        )
        for index in range(7)
    ]
    configuration = parse_configuration("defaults.shadows = []")
    return [
        ConfigEntry(configuration, TIMESTAMP_MICROSECONDS, keeps_fingerprints=True),
        make_games_entry(*games[:-1]),
        make_command_entry("rebuild-begin"),
        make_games_entry(games[-1]),
        TickEntry(TIMESTAMP_MICROSECONDS, only_cancels_rebuilds=True),
    ]


def encode_ledger(entries: list[LedgerEntry]) -> SampleFiles:
    return {
        f"{offset}.bin": encode_entry(entry, PARTITION_COUNT)
        for offset, entry in enumerate(entries)
    }


def apply_entries(entries: list[LedgerEntry]) -> LedgerApplier:
    applier = LedgerApplier(PARTITION_COUNT)
    for offset, value in enumerate(encode_ledger(entries).values()):
        applier.apply_records([LedgerRecord(offset, 0, value)])
    return applier


def encode_snapshot(entries: list[LedgerEntry]) -> SampleFiles:
    header, tables = serialize_shard(apply_entries(entries).shard)
    return {"header.bin": header, "tables.bin": b"".join(table.tobytes() for table in tables)}


def encode_basic_checkpoint() -> SampleFiles:
    entries = make_basic_entries()
    position = apply_entries(entries).position
    header_bytes, table_bytes = map(len, encode_snapshot(entries).values())
    location = SnapshotLocation(
        "sample", 0, 2, header_bytes, header_bytes + table_bytes, 1, position
    )
    checkpoint = Checkpoint(
        partition_count=PARTITION_COUNT,
        position=position,
        partial_publish=PartialPublish(8, 1),
        recalculations=(Recalculation(2, 1, TIMESTAMP_MICROSECONDS),),
        snapshots=(location,),
    )
    # `mark` is the stored name of a checkpoint.
    return {"mark.bin": encode_checkpoint(checkpoint)}


def encode_full_checkpoint() -> SampleFiles:
    """Return a checkpoint record in which every field has a distinct, non-default value."""
    location = SnapshotLocation(
        "sample", 41, 42, 43, 44, 45, LedgerPosition(51, 52, 53, 54, 55, 56)
    )
    end_offsets = {
        Topic.CHANGES: [63, 64],
        Topic.CALIBRATION: [65],
        Topic.RESULTS: [66],
        Topic.DEAD_LETTERS: [67],
    }
    checkpoint = Checkpoint(
        partition_count=PARTITION_COUNT,
        position=LedgerPosition(11, 12, 13, 14, 15, 16),
        partial_publish=PartialPublish(21, 22, {Topic.CHANGES: [23, 24], Topic.RESULTS: [25]}),
        recalculations=(Recalculation(31, 32, 33, 34),),
        snapshots=(location,),
        output=OutputOffsets(61, 62, end_offsets),
        halts=(
            Halt(
                pool="chess",
                offset=71,
                game_index=72,
                entry="game 'g1'",
                error="KeyError()",
                can_retry=True,
                resumption=Resumption(73, True),
            ),
        ),
    )
    return {"key.bin": CHECKPOINT_KEY, "value.bin": encode_checkpoint(checkpoint)}


def encode_output_position() -> SampleFiles:
    """Return the header of an output batch's last record, with a distinct value in every field."""
    position = OutputPosition(
        1, LedgerPosition(11, 12, 13, 14, 15, 16), record_count=9, sent_count=2
    )
    key, value = position.encode_header(added_count=3)
    return {"key.bin": key.encode(), "value.bin": value}


def encode_resend_log() -> SampleFiles:
    """Return an intent, and the two records of its outcome. A null key has no file."""
    keys = [letter * 16 for letter in (b"a", b"b", b"c")]
    partitions = [
        PartitionIntent(Topic.GAMES, 2, 17, keys[0] + keys[1]),
        PartitionIntent(Topic.COMMANDS, 1, 5, keys[2]),
    ]
    outcome = ResendOutcome(resent_keys=keys[0], unconfirmed_keys=keys[2])
    records = [ResendIntent(7001, 3, partitions).to_record(), *outcome.to_records()]
    return {
        f"{offset}-{name}.bin": content
        for offset, record in enumerate(records)
        for name, content in (("key", record.key), ("value", record.value))
        if content is not None
    }


def encode_idempotency_keys() -> SampleFiles:
    """Return two dead letters and their idempotency keys, as stored in `rating-resent`.

    The key of a `too_late` dead letter does not depend on the source offset.
    """
    original = RawRecord(None, encode_game(game_id="g1", players=["ana", "bo"], result="1-0"))
    records, keys = [], b""
    for reason in (Reason.TOO_MANY_POOLS, Reason.TOO_LATE):
        rejection = Refusal("game-finished", 2, 17, reason, "a sample")
        record = create_dead_letter(original, rejection, 100_000)
        headers = {name: value.decode() for name, value in record.headers}
        records.append({"value": record.value.decode(), "headers": headers})
        keys += DeadLetter(original, rejection, Topic.GAMES).idempotency_key
    return {"dead-letters.json": encode_json(records), "receipts.bin": keys}


def encode_derived_ids() -> SampleFiles:
    """Return two CSV files, with the game ids and the import digest that are hashed from them."""
    files = {"games.csv": GAMES_CSV.encode(), "ratings.csv": RATINGS_CSV.encode()}
    with tempfile.TemporaryDirectory() as directory:
        write_files(Path(directory), files)
        dataset = load_dataset([Path(directory, "games.csv")])
        batches = dataset.iter_batches("reading", ignore_progress)
        game_ids = [game_id for batch in batches for game_id in batch.game_ids.to_strings()]
        with open_source(Path(directory, "ratings.csv")) as source:
            digest = read_rating_import(source, FileOptions()).compute_digest()
    return files | {"ids.json": encode_json({"game_ids": game_ids, "import_digest": digest})}


def encode_history_database() -> SampleFiles:
    """Return an SQLite file with a row in every table and a value in every column."""
    # The first four entries are the configuration, two games, a tick and a `set` command.
    entries = [*make_basic_entries()[:4], make_command_entry("forget", player="bo")]
    rows = RowBatch()
    rows.add_changes([msgspec.json.encode(change) for change in compute_rating_changes(entries)])
    rows.next_offsets = {0: 5, 3: 3}
    first_record = LedgerRecord(0, 0, encode_entry(entries[0], PARTITION_COUNT))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "history.sqlite")
        database = HistoryDatabase(f"sqlite:///{path}")
        database.initialize_schema(
            {"ledger": Topic.LEDGER, "first record": f"{first_record.checksum:08x}"}
        )
        database.write_batch(rows)
        database.close()
        return {path.name: path.read_bytes()}


def compute_rating_changes(entries: list[LedgerEntry]) -> Iterable[object]:
    shard = Shard()
    for entry in entries:
        for changes in shard.apply_entry(entry).change_batches:
            yield from changes.to_events()


def encode_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def build_samples() -> dict[str, SampleFiles]:
    """Return the files of every sample, by the name of its directory."""
    basic_entries = make_basic_entries()
    command_entries = make_all_command_entries()
    rebuild_entries = make_rebuild_entries()
    fingerprint_entries = make_fingerprint_entries()
    feature_entries, adaptive_entries = make_feature_entries(), make_adaptive_entries()
    input_games = {"games.jsonl": b"".join(encode_game(**game) + b"\n" for game in FULL_GAMES)}
    return {
        f"ledger-{BASE_FORMAT_VERSION}": encode_ledger(basic_entries),
        f"commands-ledger-{BASE_FORMAT_VERSION}": encode_ledger(command_entries),
        f"rebuild-ledger-{BASE_FORMAT_VERSION}": encode_ledger(rebuild_entries),
        f"snapshot-{SNAPSHOT_FORMAT_VERSION}": encode_snapshot(basic_entries),
        f"commands-snapshot-{SNAPSHOT_FORMAT_VERSION}": encode_snapshot(command_entries)
        | input_games,
        # The state between the two `rebuild-part` commands.
        f"rebuild-snapshot-{SNAPSHOT_FORMAT_VERSION}": encode_snapshot(rebuild_entries[:-2]),
        f"fingerprints-ledger-{BASE_FORMAT_VERSION}": encode_ledger(fingerprint_entries),
        f"fingerprints-snapshot-{SNAPSHOT_FORMAT_VERSION}": encode_snapshot(fingerprint_entries),
        f"halts-ledger-{BASE_FORMAT_VERSION}": encode_ledger(make_halt_entries()),
        f"features-ledger-{FEATURES_FORMAT_VERSION}": encode_ledger(feature_entries),
        f"features-snapshot-{SNAPSHOT_FORMAT_VERSION}": encode_snapshot(feature_entries),
        f"adaptive-ledger-{FEATURES_FORMAT_VERSION}": encode_ledger(adaptive_entries),
        f"adaptive-snapshot-{SNAPSHOT_FORMAT_VERSION}": encode_snapshot(adaptive_entries[:-1]),
        # `mark` is the stored name of a checkpoint.
        f"mark-{CHECKPOINT_FORMAT_VERSION}": encode_basic_checkpoint(),
        f"full-checkpoint-{CHECKPOINT_FORMAT_VERSION}": encode_full_checkpoint(),
        f"output-position-{OUTPUT_POSITION_FORMAT}": encode_output_position(),
        # `receipt` is the stored name of an idempotency key.
        f"receipts-{IDEMPOTENCY_KEYS_FORMAT}": encode_idempotency_keys(),
        f"resend-log-{RESEND_LOG_FORMAT}": encode_resend_log(),
        f"derived-ids-{DERIVED_IDS_FORMAT}": encode_derived_ids(),
        f"history-{HISTORY_FORMAT}": encode_history_database(),
    }


def write_files(directory: Path, files: SampleFiles) -> None:
    for name, content in files.items():
        (directory / name).write_bytes(content)


def write_missing_samples(output_directory: Path) -> list[str]:
    """Write each sample that `output_directory` lacks, and return the names of those written."""
    written_names = []
    for name, files in build_samples().items():
        if not (directory := output_directory / name).exists():
            directory.mkdir(parents=True)
            write_files(directory, files)
            written_names.append(name)
    return written_names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", nargs="?", type=Path, default=SAMPLES_DIRECTORY)
    output_directory = parser.parse_args().output_directory
    if not (written_names := write_missing_samples(output_directory)):
        sys.exit(
            f"error: every sample exists in {output_directory}, and none is ever overwritten; "
            "increment the number of the format that changed"
        )
    print("wrote", ", ".join(written_names))


if __name__ == "__main__":
    main()
