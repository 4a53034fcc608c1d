"""Rebuilds, compared with a reference ledger that never received the voided games."""

import errno
import io
import zipfile

import numpy as np
import pytest

from stream_rater.engine.config.settings import STANDARD_MODELS
from stream_rater.engine.config.toml_file import parse_configuration
from stream_rater.engine.entries import TickEntry
from stream_rater.engine.pool import rebuild_buffer
from tests.support.event_factories import generate_duels, make_duel
from tests.support.in_memory_ledger import ELO_CONFIG, InMemoryLedger

GAMES = list(generate_duels(600, player_count=20))
LOW_K_CONFIG = "defaults.model = 'elo'\ndefaults.models.elo.k = 10"


@pytest.fixture
def ledger():
    ledger = InMemoryLedger(ELO_CONFIG)
    ledger.apply_games(*GAMES[:50])
    return ledger


def assert_same_ratings(ledger, reference):
    """Assert equal published ratings, ratings in each model, and player statistics."""
    assert ledger.get_ratings() == reference.get_ratings()
    for model in reference.pool.models:
        assert ledger.get_ratings(model) == reference.get_ratings(model)
    fields = ["games", "peak", "last_game_at", "provisional"]
    for player in reference.get_ratings():
        assert ledger.get_player(player)[fields] == reference.get_player(player)[fields]


def append_tick(ledger, delay_microseconds):
    ledger.append_entry(TickEntry(ledger.now_microseconds + delay_microseconds))


def modify_table(data, field, transform):
    """Return the archive `data` with `transform` applied to the first table that has `field`."""
    tables = dict(np.load(io.BytesIO(data)))
    name = next(name for name, table in tables.items() if field in (table.dtype.names or ()))
    tables[name] = transform(tables[name])
    np.savez(archive := io.BytesIO(), **tables)
    return archive.getvalue()


def make_oversized_archive(_):
    """Return an archive whose first array has no data, and a header that declares a petabyte."""
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**15,)}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive, archive.open("manifest.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    return data.getvalue()


def compress_archive(data):
    np.savez_compressed(archive := io.BytesIO(), **np.load(io.BytesIO(data)))
    return archive.getvalue()


@pytest.mark.parametrize("restart_after_entry", [False, True])
@pytest.mark.parametrize("model", STANDARD_MODELS)
def test_rebuild_after_void_equals_replay_without_voided_games(model, restart_after_entry):
    ledger = InMemoryLedger(f"defaults.model = '{model}'", restart_after_entry)
    reference = InMemoryLedger(f"defaults.model = '{model}'")
    ledger.apply_games(*GAMES[:300], make_duel("other", "p1", "p2", pool="other"), GAMES[7])
    ledger.apply_command("void", game_ids=["g0", "g40"])
    newcomer_game = make_duel("late", "newcomer", "p3", minutes=5)
    result = ledger.rebuild_pool(
        between_parts=lambda: ledger.apply_games(*GAMES[290:400], newcomer_game)
    )
    reference.apply_games(*GAMES[1:40], *GAMES[41:400], newcomer_game)
    assert_same_ratings(ledger, reference)
    # `caught_up` counts the games accepted during the rebuild: 300 to 399, and `newcomer_game`.
    assert result.counts == {"players": 21, "unrated": 0, "caught_up": 101}
    assert {change.reason for change in ledger.published_changes[-21:]} == {"rebuild"}
    for target in (ledger, reference):
        target.apply_games(*GAMES[350:])
        target.apply_command("void", game_ids=["g100", "g380"])
    assert_same_ratings(ledger, reference)


def test_rebuild_without_voided_games_changes_no_rating():
    ledger = InMemoryLedger("defaults.remembered_games = 50")
    ledger.apply_command("import", players=[{"player": "p1", "rating": 1900}])
    ledger.apply_command("fix", player="p2", rating=1400)
    ledger.apply_games(*GAMES[:200])
    ledger.apply_command("adjust", command_id="duplicate", player="p3", points=30)
    ledger.apply_command("adjust", command_id="duplicate", player="p3", points=30)
    ledger.apply_command("forget", player="p4")
    ledger.apply_command("promote", model="glicko")
    ledger.apply_games(*GAMES[:300])
    ledger.apply_command("season", ending="spring")
    ledger.apply_configuration(LOW_K_CONFIG)
    ledger.apply_games(*GAMES[300:])
    expected = {model: ledger.get_ratings(model) for model in ledger.pool.models}
    ledger.rebuild_pool()
    assert {model: ledger.get_ratings(model) for model in ledger.pool.models} == expected
    assert list(ledger.pool.season_archive) == ["spring"]


def test_rebuild_after_ban_resets_banned_player_to_newcomer():
    ledger, reference = InMemoryLedger(), InMemoryLedger()
    ledger.apply_games(*GAMES[:50], make_duel("c1", "cheat", "p1"), *GAMES[50:100])
    ledger.apply_command("ban", player="cheat")
    ledger.apply_games(make_duel("c2", "cheat", "p2"))
    # `unrated` counts the players who are left with no rating.
    assert ledger.rebuild_pool().counts["unrated"] == 1
    ledger.apply_games(make_duel("c3", "cheat", "p3"))
    reference.apply_games(*GAMES[:100])
    assert_same_ratings(ledger, reference)
    ledger.apply_command("unban", player="cheat")
    for target in (ledger, reference):
        target.apply_games(make_duel("c4", "cheat", "p4"))
    assert_same_ratings(ledger, reference)


def test_rebuild_excludes_game_that_was_voided_after_eviction():
    ledger, reference = InMemoryLedger("defaults.remembered_games = 20"), InMemoryLedger()
    ledger.apply_games(*GAMES[:100])
    assert ledger.apply_command("void", game_ids=["g3"]).changes == 0
    ledger.rebuild_pool()
    reference.apply_games(*GAMES[:3], *GAMES[4:100])
    assert_same_ratings(ledger, reference)


def test_rebuild_settings_apply_to_all_past_games_and_persist_in_next_rebuild():
    ledger, reference = InMemoryLedger(restart_after_entry=True), InMemoryLedger(LOW_K_CONFIG)
    ledger.apply_games(*GAMES[:100])
    ledger.apply_command("promote", model="glicko")
    ledger.rebuild_pool(parse_configuration(LOW_K_CONFIG).defaults)
    ledger.apply_games(*GAMES[100:200])
    ledger.apply_command("void", game_ids=["g5"])
    ledger.rebuild_pool()
    reference.apply_games(*GAMES[:5], *GAMES[6:200])
    assert_same_ratings(ledger, reference)


def test_commands_and_games_during_rebuild_are_replayed_in_ledger_order():
    def apply_concurrent_entries(target):
        target.apply_games(*GAMES[100:150])
        target.apply_command("set", player="p1", rating=2000)
        target.apply_command("forget", player="p2")
        target.apply_games(*GAMES[150:200])
        target.apply_command("ban", player="p3")

    ledger, reference = InMemoryLedger(restart_after_entry=True), InMemoryLedger()
    ledger.apply_games(*GAMES[:100])
    ledger.apply_command("void", game_ids=["g0"])
    ledger.rebuild_pool(between_parts=lambda: apply_concurrent_entries(ledger))
    reference.apply_games(*GAMES[1:100])
    apply_concurrent_entries(reference)
    assert_same_ratings(ledger, reference)
    assert ledger.get_player("p3")["banned"]


@pytest.mark.parametrize(
    "cancel_rebuild",
    [
        lambda ledger, rebuild_id: ledger.apply_command("rebuild-abandon", rebuild=rebuild_id),
        lambda ledger, _: append_tick(ledger, rebuild_buffer.REBUILD_TIMEOUT_MICROSECONDS + 1),
        lambda ledger, _: ledger.apply_games(*GAMES[50:200]),
        lambda ledger, _: ledger.apply_command("promote", model="glicko"),
    ],
    ids=["abandon command", "timeout", "buffer overflow", "settings change"],
)
def test_cancelled_rebuild_discards_buffer_and_rejects_switch(ledger, cancel_rebuild, monkeypatch):
    monkeypatch.setattr(rebuild_buffer, "MAX_BUFFERED_BYTES", 10_000)
    rebuild_id, data = ledger.begin_rebuild()
    ledger.apply_command("rebuild-part", rebuild=rebuild_id, number=0, data=data)
    append_tick(ledger, rebuild_buffer.REBUILD_TIMEOUT_MICROSECONDS)
    # `staging` is the stored name of the rebuild buffer.
    assert ledger.pool.export_state()["staging"]
    cancel_rebuild(ledger, rebuild_id)
    assert not ledger.pool.export_state()["staging"]
    result = ledger.submit_command("rebuild-switch", rebuild=rebuild_id, parts=1)
    assert "not in progress" in result.message


def test_rebuild_part_is_rejected_after_newer_rebuild_begins(ledger):
    old_rebuild_id, data = ledger.begin_rebuild()
    ledger.begin_rebuild()
    result = ledger.submit_command("rebuild-part", rebuild=old_rebuild_id, number=0, data=data)
    assert result.status == "refused"


@pytest.mark.parametrize(
    ("corrupt_archive", "part_count", "expected_message"),
    [
        pytest.param(
            lambda data: data,
            2,
            "has 1 part; expected exactly the parts numbered 0 to 1",
            id="missing part",
        ),
        pytest.param(lambda data: data[:-100], 1, "unreadable", id="truncated"),
        pytest.param(make_oversized_archive, 1, "bytes, and has 0", id="oversized header"),
        pytest.param(compress_archive, 1, "is compressed", id="compressed"),
        pytest.param(
            lambda data: data[:2000] + b"\xff" * 9 + data[2009:],
            1,
            "unreadable",
            id="overwritten bytes",
        ),
        pytest.param(
            # The table with a `version` field is the player table.
            lambda data: modify_table(data, "version", lambda players: players["rating"]),
            1,
            "another release",
            id="wrong dtype",
        ),
        pytest.param(
            lambda data: modify_table(data, "version", lambda players: players[:-1]),
            1,
            "shape of table 'rows': expected (19,), found (20,)",
            id="too few players",
        ),
        pytest.param(
            lambda data: modify_table(data, "version", lambda players: players.repeat(2)),
            1,
            "player count 40 exceeds the live pool's 20",
            id="too many players",
        ),
        pytest.param(
            # `first_payment` is the stored name of a game's rating delta offset.
            lambda data: modify_table(data, "first_payment", lambda games: games[::-1]),
            1,
            "rating delta offsets are not in ascending order",
            id="reversed offsets",
        ),
    ],
)
def test_switch_to_corrupt_rebuild_is_rejected_and_keeps_ratings(
    ledger, corrupt_archive, part_count, expected_message
):
    expected_ratings = ledger.get_ratings()
    rebuild_id, data = ledger.begin_rebuild()
    ledger.apply_command("rebuild-part", rebuild=rebuild_id, number=0, data=corrupt_archive(data))
    result = ledger.submit_command("rebuild-switch", rebuild=rebuild_id, parts=part_count)
    assert expected_message in result.message
    assert ledger.get_ratings() == expected_ratings


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "no memory")], ids=repr)
def test_switch_with_failed_allocation_raises_instead_of_rejecting(ledger, monkeypatch, error):
    def fail_allocation(*_, **__):
        raise error

    rebuild_id, data = ledger.begin_rebuild()
    ledger.apply_command("rebuild-part", rebuild=rebuild_id, number=0, data=data)
    monkeypatch.setattr(np.lib.format, "read_array", fail_allocation)
    with pytest.raises(type(error)):
        ledger.submit_command("rebuild-switch", rebuild=rebuild_id, parts=1)
