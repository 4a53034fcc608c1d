"""A real worker with a memory cap, at and just beyond the limits in docs/limits.md."""

import base64
import json
import re
import sys
import time
from collections import Counter

import msgspec
import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from stream_rater.errors import UserError
from stream_rater.events.commands import MAX_REBUILD_PART_BYTES
from stream_rater.events.game_finished import MAX_PLAYERS
from stream_rater.ledger.checkpoint import Checkpoint, Halt, encode_checkpoint
from stream_rater.ledger.kafka_output import CHECKPOINT_KEY
from tests.support.cli_runner import run_cli
from tests.support.event_factories import (
    DAY_MS,
    START_MS,
    make_command,
    make_duel,
    make_ranked_game,
)
from tests.support.http_client import read_metric_value
from tests.support.in_memory_ledger import InMemoryLedger
from tests.support.invalid_records import encode_event, encode_large_game, encode_padded_game
from tests.support.kafka_client import (
    KafkaAdmin,
    parse_rejection_headers,
    read_committed_records,
    read_rating_changes,
)
from tests.support.polling import wait_until
from tests.support.rebuild_archives import read_tables, write_members, write_tables
from tests.support.worker_processes import LivePool, wait_until_published

WINDOW_SIZE = 20_000
"""The `remembered_games` of the pool `small`."""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's prlimit"),
]


@pytest.fixture(autouse=True)
def capped_worker(service, tmp_path):
    """A worker with one ledger partition, which must not recover it again during the test."""
    pools_path = tmp_path / "pools.toml"
    pools_path.write_text(f"revision = 1\npools.small.remembered_games = {WINDOW_SIZE}")
    service.settings["partitions"] = 1
    worker = service.start_worker("--pools", pools_path).cap_memory()
    yield worker
    assert worker.log.count("recovered at offset") == 1


def count_rejection_reasons(service):
    wait_until_published(service)
    dead_letters = read_committed_records(service, "dead-letter")
    return Counter(parse_rejection_headers(record)["reason"] for record in dead_letters)


def count_change_reasons(service):
    wait_until_published(service)
    return Counter(change["reason"] for change in read_rating_changes(service))


def send_commands(service, commands):
    """Send `commands`, and return the results of all commands so far."""
    service.send_events(commands, "rating-command", **{"compression.type": "zstd"})
    wait_until_published(service)
    return service.subscribe("command-result").read_events_to_end()


def generate_rebuild_commands(data, pool="default"):
    """Yield the commands that begin a rebuild, send the archive `data`, and switch to it."""
    yield (begin_command := make_command("rebuild-begin", pool))
    offsets, rebuild_id = range(0, len(data), MAX_REBUILD_PART_BYTES), begin_command["command_id"]
    for number, offset in enumerate(offsets):
        part = base64.b64encode(data[offset : offset + MAX_REBUILD_PART_BYTES]).decode()
        yield make_command("rebuild-part", pool, rebuild=rebuild_id, number=number, data=part)
    yield make_command("rebuild-switch", pool, rebuild=rebuild_id, parts=len(offsets))


def test_games_at_limits_are_rated_and_larger_ones_are_rejected(service):
    games = [
        encode_padded_game(4 << 20),
        encode_padded_game((4 << 20) + 1),
        encode_large_game(MAX_PLAYERS + 1),
        make_duel("x" * 256),
        make_duel("x" * 257),
        *(encode_event(make_duel(size, rated=None)).ljust(size) for size in (2**20, 2**20 + 1)),
        make_duel("ahead", finished_at=int(1000 * time.time()) + DAY_MS - 60_000),
        make_duel("too far ahead", finished_at=int(1000 * time.time()) + DAY_MS + 900_000),
    ]
    service.send_events(games, **{"message.max.bytes": 8 << 20})
    assert count_rejection_reasons(service) == {"too_large": 2, "invalid": 2, "in_the_future": 1}
    assert count_change_reasons(service) == {"game": 8}


def test_commands_at_limits_are_applied_and_larger_ones_are_rejected(service):
    commands = [
        make_command("import", players=[{"player": n, "rating": 1500} for n in range(count)])
        for count in (10_000, 10_001)
    ]
    for size in (1_000_000, 1_000_001):
        commands.append(encode_event(make_command("set", player="ana", rating=1)).ljust(size))
    service.send_events(commands, "rating-command", **{"message.max.bytes": 2 << 20})
    assert count_rejection_reasons(service) == {"invalid": 2}
    assert count_change_reasons(service) == {"import": 10_000, "set": 1}


def test_ten_thousand_single_voids_are_applied(service):
    service.send_events(make_duel(index) for index in range(10_000))
    wait_until_published(service)
    commands = (make_command("void", game_ids=[index]) for index in range(10_000))
    service.send_events(commands, "rating-command")
    assert count_change_reasons(service) == {"game": 20_000, "void": 20_000}


def test_deleting_twenty_thousand_junk_pools_admits_new_pool(service):
    junk_names = [f"junk-{index}" for index in range(20_000)]
    service.send_events(make_duel(pool=name) for name in [*junk_names, "blitz"])
    assert count_rejection_reasons(service) == {"too_many_pools": 1}
    environment = service.make_environment(asked_by="a test")
    run_cli("delete-pool", *junk_names, "--why", "junk", env=environment)
    service.send_events([make_duel(pool="blitz")])
    assert count_change_reasons(service) == {"game": 40_002, "forget": 40_000}


def test_rebuild_parts_beyond_shared_limit_are_rejected_and_client_reports_limit(service):
    service.send_events([make_duel(), make_duel(pool="blitz")])
    wait_until_published(service)
    results = send_commands(service, generate_rebuild_commands(bytes(33 << 20)))
    assert [result["status"] for result in results[1:53]] == ["applied"] * 51 + ["refused"]
    max_bytes = int(re.search(r"limit is (\d+)", results[52]["message"])[1])
    # A partition's open rebuilds share a quota of 32 MiB. This switch is rejected, so its rebuild
    # stays open and leaves none of the quota to `blitz`.
    results = send_commands(service, generate_rebuild_commands(bytes(max_bytes)))
    assert "unreadable" in results[-1]["message"]
    with pytest.raises(UserError, match=f"limit is {max_bytes - (32 << 20)}: "):
        LivePool(service, "blitz").run_command("rebuild", "--yes")


def test_rebuild_of_400_000_players_is_applied(service):
    player_ids = np.arange(400_000).reshape(-1, 10_000).tolist()
    imports = ([{"player": n, "rating": 1500} for n in group] for group in player_ids)
    send_commands(service, (make_command("import", players=players) for players in imports))
    assert "rebuilt 400,000 ratings" in LivePool(service, "default").run_command("rebuild", "--yes")


@pytest.mark.parametrize(
    ("game_count", "expected_message"), [(950, "with 855 games"), (960, "not in progress")]
)
def test_rebuilds_buffer_up_to_256_mebibytes_in_total(service, game_count, expected_message):
    (ledger := InMemoryLedger()).apply_games(game := make_duel())
    service.send_events([game, make_duel(pool="blitz")])
    wait_until_published(service)
    *commands, switch_command = generate_rebuild_commands(ledger.begin_rebuild()[1])
    send_commands(service, [*commands, make_command("rebuild-begin", "blitz")])
    # Each game takes 280 KB, so 958 of them fit. They are unrated, to produce no output.
    teams = [[f"{team}{index:0255}" for index in range(500)] for team in range(2)]
    games = (
        make_ranked_game(teams, game_id=index, finished_at=START_MS, rated=False)
        | {"pool": "default" if index % 10 else "blitz"}
        for index in range(game_count)
    )
    service.send_events(games, **{"compression.type": "zstd"})
    wait_until_published(service)
    assert expected_message in send_commands(service, [switch_command])[-1]["message"]


def test_rebuild_archives_beyond_limits_are_rejected(service):
    (ledger := InMemoryLedger()).apply_games(game := make_duel())
    service.send_events([game])
    wait_until_published(service)
    manifest, tables = read_tables(valid_archive := ledger.begin_rebuild()[1])
    large_manifest_archive = write_tables(manifest | {"padding": " " * (1 << 20)}, tables)
    tables["players/rows"]["peak"] = 10_000_001
    archives_by_message = {
        "more than 1000 members": write_members((f"{n}.npy", b"") for n in range(300_000)),
        "manifest has more than 1048576 bytes": large_manifest_archive,
        "peak": write_tables(manifest, tables),
        "rebuilt 2 ratings": valid_archive,
    }
    for expected_message, archive in archives_by_message.items():
        results = send_commands(service, generate_rebuild_commands(archive))
        assert expected_message in results[-1]["message"]
    assert count_change_reasons(service) == {"game": 2, "rebuild": 2}


def test_evicted_games_are_duplicates_for_eight_windows_or_permanently(service, capped_worker):
    def generate_games(indices, **fields):
        return (make_duel(index, seconds=index, pool="small", **fields) for index in indices)

    game_count = 12 * WINDOW_SIZE
    service.send_events(generate_games(range(WINDOW_SIZE), rate_if_late=True))
    service.send_events(generate_games(range(WINDOW_SIZE, game_count)))
    service.send_events(generate_games(range(game_count - 8 * WINDOW_SIZE, game_count)))
    service.send_events(generate_games(range(WINDOW_SIZE + 1)))
    assert count_rejection_reasons(service) == {"too_late": 1}
    assert json.loads(capped_worker.get("/pools/small/players/ana")[1])["games"] == game_count
    assert read_metric_value(capped_worker, "permanent_fingerprints") == WINDOW_SIZE


def test_void_reverts_only_games_within_participant_limit(service):
    teams, game_count = np.arange(100).reshape(2, 50).tolist(), WINDOW_SIZE // 5
    service.send_events(
        make_ranked_game(teams, game_id=index, finished_at=START_MS + index, pool="small")
        for index in range(game_count)
    )
    wait_until_published(service)
    commands = (make_command("void", "small", game_ids=[index]) for index in (0, game_count // 2))
    assert [result["changes"] for result in send_commands(service, commands)] == [0, 100]


def test_halts_beyond_checkpoint_size_limit_reject_partition(service, capped_worker):
    def read_checkpoint():
        return msgspec.convert(admin.read_checkpoints()[0], Checkpoint)

    # Each halt causes a slow recovery, so the test writes 1,999 directly into the checkpoint.
    assert capped_worker.stop() == 0
    admin = KafkaAdmin(service.client_config, service.prefix, 1)
    checkpoint, names = read_checkpoint(), [f"pool-{index:04}" for index in range(1999)]
    fields = {"offset": checkpoint.position.offset, "game_index": 0, "entry": "", "can_retry": True}
    halt = Halt(pool=names[0], error="", **fields)
    # At 200 bytes of JSON each, with the separator, 2,000 halts reach the 400,000-byte limit.
    halt = replace(halt, error="x" * (199 - len(msgspec.json.encode(halt))))
    checkpoint = replace(checkpoint, halts=tuple(replace(halt, pool=name) for name in names))
    service.send_events(
        [encode_checkpoint(checkpoint)], "rating-marks", key=lambda _: CHECKPOINT_KEY.decode()
    )
    launcher = sys.executable, "-m", "tests.faults.launcher", "fail_bad_games"
    worker = service.start_worker(command=launcher).cap_memory()

    games = [make_duel(index, pool=name) for index in range(10) for name in [*names, "blitz"]]
    service.send_events([make_duel("bad", pool="x"), *games])
    assert count_change_reasons(service) == {"game": 20}
    assert len(read_checkpoint().halts) == 2000
    service.send_events([make_duel("bad", pool="y")])
    wait_until(lambda: "halts would exceed 400000 bytes" in worker.log, "the rejection")
    assert worker.get("/healthz")[0] == 200
