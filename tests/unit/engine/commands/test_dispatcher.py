"""Decoding of commands, and their idempotent dispatch."""

import msgspec
import orjson
import pytest

from stream_rater.events.commands import MAX_COMMAND_BYTES, MAX_COMMAND_ITEMS, decode_command
from tests.support.event_factories import make_duel
from tests.support.in_memory_ledger import ELO_CONFIG, InMemoryLedger

COMMON_FIELDS = {"command_id": "c", "pool": "blitz", "asked_by": "ana", "why": "a reason"}


@pytest.fixture
def ledger():
    """Return a ledger in which one Elo win with K = 32 has raised `ana` from 1500 to 1516."""
    ledger = InMemoryLedger(ELO_CONFIG, restart_after_entry=True)
    ledger.apply_games(make_duel("g1", "ana", "bo"))
    return ledger


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"type": "unknown"}, "Invalid value 'unknown'"),
        ({"type": "ban", "player": "bo", "sinse": 5}, "unknown field `sinse`"),
        ({"type": "ban", "player": "bo", "why": ""}, r"length >= 1 - at `\$.why`"),
        ({"type": "ban", "player": "bo", "since": "2026-01-01T00:00:00"}, "timezone"),
        (
            {"type": "ban", "player": "bo", "since": "0001-01-01T00:00:00+10:00"},
            "zero or minimum time",
        ),
        ({"type": "ban", "player": "bo", "since": 1e15}, "microseconds"),
        ({"type": "ban", "player": "bo", "since": "9999-12-31T00:00:00Z"}, "years 2 to"),
        ({"type": "set", "player": "bo", "rating": 1e9}, "`rating` is 1,000,000,000"),
        ({"type": "set", "player": "bo", "rating": 1500, "deviation": 0}, r"\$.deviation"),
        ({"type": "void"}, "give either"),
        ({"type": "void", "game_ids": ["g"], "since": 1e9}, "give either"),
        ({"type": "void", "game_ids": ["g"], "until": 1e9}, "give either"),
        ({"type": "void", "since": 1e9, "until": 1e12}, "later than"),
        ({"type": "void", "game_ids": list(range(MAX_COMMAND_ITEMS + 1))}, "length <= 10000"),
        ({"type": "season", "ending": "s", "pull": 1.5}, r"\$.pull"),
        ({"type": "ban", "player": "x" * MAX_COMMAND_BYTES}, "at most 1000000 bytes"),
        (
            {"type": "import", "players": [{"player": player, "rating": 1} for player in (7, "7")]},
            "lists '7' twice",
        ),
    ],
)
def test_decode_command_with_invalid_field_raises_validation_error(fields, expected_message):
    with pytest.raises(msgspec.ValidationError, match=expected_message):
        decode_command(orjson.dumps(COMMON_FIELDS | fields))


@pytest.mark.parametrize(
    "value",
    [b"", b"{", b'{"type": "ban", "why": "\xff"}', b"[" * 100_000],
    ids=["empty", "truncated", "invalid UTF-8", "deeply nested"],
)
def test_decode_command_with_malformed_json_raises_decode_error(value):
    with pytest.raises(msgspec.DecodeError):
        decode_command(value)


def test_duplicate_command_is_applied_once_and_returns_original_result(ledger):
    fields = {"command_id": "bonus", "player": "ana", "points": 10}
    original_result = ledger.apply_command("adjust", **fields)
    ledger.now_microseconds += 1
    duplicate_result = ledger.submit_command("adjust", **fields, asked_by="another operator")
    assert duplicate_result == msgspec.structs.replace(original_result, repeated=True)
    assert ledger.get_rating("ana") == 1526


def test_different_command_with_same_id_is_rejected(ledger):
    fields = {"command_id": "bonus", "player": "ana"}
    ledger.apply_command("adjust", **fields, points=10)
    conflict_result = ledger.submit_command("adjust", **fields, points=20)
    assert (conflict_result.status, ledger.get_rating("ana")) == ("refused", 1526)
    assert "same `command_id`" in conflict_result.message
    assert ledger.submit_command("adjust", **fields, points=10).status == "applied"


def test_duplicate_of_rejected_command_is_rejected_although_now_valid(ledger):
    fields = {"command_id": "early", "player": "cy", "points": 10}
    ledger.submit_command("adjust", **fields)
    ledger.apply_games(make_duel("g2", "cy", "di"))
    assert ledger.submit_command("adjust", **fields).status == "refused"
    assert ledger.get_rating("cy") == 1516  # One win, without the 10 points.


@pytest.mark.parametrize(
    ("command_type", "fields", "expected_message"),
    [
        ("adjust", {"player": "cy", "points": 1}, "has no player 'cy'"),
        ("ban", {"player": "cy"}, "has no player 'cy'"),
        ("forget", {"player": "cy"}, "has no player 'cy'"),
        ("unban", {"player": "ana"}, "is not banned"),
        ("unfix", {"player": "ana"}, "is not fixed"),
        ("promote", {"model": "elo"}, "is already the live model"),
        ("promote", {"model": "glicko2"}, "shadow models: glicko, adaptive"),
        ("ban", {"player": "ana", "pool": "blizt"}, "there is no pool 'blizt'"),
        ("rebuild-switch", {"rebuild": "r", "parts": 1}, "rebuild 'r' is not in progress"),
    ],
)
def test_inapplicable_command_is_rejected_with_reason_and_no_effect(
    ledger, command_type, fields, expected_message
):
    original_players = ledger.pool.players.tobytes()
    result = ledger.submit_command(command_type, **fields)
    assert result.status == "refused"
    assert expected_message in result.message
    assert ledger.pool.players.tobytes() == original_players
    assert list(ledger.shard.pools) == ["default"]


def test_command_that_would_exceed_max_pools_is_rejected():
    ledger = InMemoryLedger("max_pools = 1")
    ledger.apply_command("set", player="ana", rating=1600)
    result = ledger.submit_command("set", pool="other", player="ana", rating=1600)
    assert "max_pools" in result.message
