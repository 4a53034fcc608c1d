"""A rating far outside any pool's range is rejected at ingestion, but replays from the ledger."""

import json

import msgspec
import pytest

from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_encoder import to_game_events
from stream_rater.engine.entries import CommandEntry
from stream_rater.events.commands import Command, decode_command
from stream_rater.events.game_finished import GameFinished
from stream_rater.events.rejection import Reason
from tests.support.event_factories import make_batch, make_command, make_duel
from tests.support.in_memory_ledger import InMemoryLedger

EXPECTED_RANGE = "; expected -100,000 to 100,000"
OUT_OF_RANGE_VALUES = [(100_000.5, "100,000.5"), (-1e6, "-1,000,000"), (2e9, "2,000,000,000")]


def make_rating_commands(value):
    """Return the field name and a command, for each field of a command that holds a rating."""
    row = {"player": "ana", "rating": 1500}
    return [
        ("rating", make_command("set", **row | {"rating": value})),
        ("peak", make_command("set", **row, peak=value)),
        ("rating", make_command("fix", player="bot", rating=value)),
        ("points", make_command("adjust", player="ana", points=value)),
        ("rating", make_command("import", players=[row | {"rating": value}])),
        ("peak", make_command("import", players=[row | {"peak": value}])),
        ("middle", make_command("season", ending="spring", middle=value)),
    ]


@pytest.mark.parametrize(("value", "text"), OUT_OF_RANGE_VALUES)
def test_game_with_prior_rating_out_of_range_is_rejected_with_cause(value, text):
    events = [
        make_duel("g1", prior_ratings={"ana": -100_000, "bo": 100_000}),
        make_duel("g2", prior_ratings={"ana": 1500, "bo": value}),
        make_duel("g3"),
    ]
    games, (rejection,) = decode_games([json.dumps(event).encode() for event in events])
    assert games.game_ids.to_strings() == ["g1", "g3"]
    assert (rejection.input_index, rejection.reason) == (1, Reason.INVALID)
    assert f"`prior_ratings` is {text} for player 'bo'{EXPECTED_RANGE}" in rejection.message


def test_game_with_nan_prior_rating_is_rejected_with_cause():
    with pytest.raises(msgspec.ValidationError, match="`prior_ratings` is nan for player 'bo'"):
        msgspec.convert(make_duel(prior_ratings={"bo": float("nan")}), GameFinished)


@pytest.mark.parametrize(("value", "text"), OUT_OF_RANGE_VALUES)
def test_command_with_rating_out_of_range_is_rejected_with_cause(value, text):
    for field_name, command in make_rating_commands(value):
        player = "" if field_name == "middle" else f" for player {command.get('player', 'ana')!r}"
        with pytest.raises(msgspec.ValidationError) as error:
            decode_command(json.dumps(command).encode())
        assert str(error.value) == f"`{field_name}` is {text}{player}{EXPECTED_RANGE}"


@pytest.mark.parametrize("value", [-100_000, 100_000])
def test_command_with_rating_at_limit_is_accepted(value):
    for _, command in make_rating_commands(value):
        assert decode_command(json.dumps(command).encode()).command_id == command["command_id"]


def test_stored_command_with_rating_out_of_range_is_applied():
    ledger = InMemoryLedger()
    for _, fields in make_rating_commands(1_000_000):
        entry = CommandEntry(msgspec.convert(fields, Command), ledger.now_microseconds)
        assert ledger.append_entry(entry).command_results[0].status == "applied"
    assert ledger.published_changes[0].after == 1_000_000


def test_stored_game_with_prior_rating_out_of_range_is_rated_and_can_be_encoded():
    games, ledger = make_batch([make_duel()]), InMemoryLedger()
    games.participants["prior_rating"][0] = 1_000_000
    ledger.append_entry(games)
    assert ledger.published_changes[0].before == 1_000_000
    # A dead letter holds the encoded game.
    assert to_game_events(games)[0].prior_ratings == {"ana": 1_000_000}
