"""Decoding and validation of game-finished events, and their conversion back to events."""

import json
from datetime import UTC, datetime

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_encoder import to_game_events
from tests.support.event_factories import make_batch, make_duel, make_mixed_games

NOW = datetime(2026, 3, 1, tzinfo=UTC)
# The short form of a game uses `players` and `result`; the general form, `teams` and `ranks`.
NO_SHORT_FORM_FIELDS = {"players": None, "result": None}


def test_short_and_general_forms_decode_to_same_game():
    general_event = make_duel(
        **NO_SHORT_FORM_FIELDS, teams=[["ana"], ["bo"]], ranks=[1, 2], pool="default", extra=[{}]
    )
    short_game, general_game = to_game_events(make_batch([make_duel(), general_event]))
    assert short_game == general_game


def test_integer_id_decodes_to_decimal_string():
    (game,) = to_game_events(make_batch([make_duel(7, 2**64 - 1, "bo", pool=3)]))
    assert (game.game_id, game.pool, game.players) == ("7", "3", ["18446744073709551615", "bo"])


@pytest.mark.parametrize(
    ("finished_at", "expected"),
    [
        ("2026-03-01T13:30:00+01:30", datetime(2026, 3, 1, 12, tzinfo=UTC)),
        ("2026-03-01T12:00:00.000123Z", datetime(2026, 3, 1, 12, 0, 0, 123, tzinfo=UTC)),
        ("1872-11-30T00:00:00Z", datetime(1872, 11, 30, tzinfo=UTC)),
        (1_772_366_400_001, datetime(2026, 3, 1, 12, 0, 0, 1000, tzinfo=UTC)),
        (-366 * 86_400_000, datetime(1968, 12, 31, tzinfo=UTC)),
    ],
)
def test_finished_at_in_any_form_decodes_to_utc(finished_at, expected):
    assert (
        to_game_events(make_batch([make_duel(finished_at=finished_at)]))[0].finished_at == expected
    )


def test_unrated_game_without_result_is_accepted():
    assert not to_game_events(make_batch([make_duel(result=None, rated=False)]))[0].rated


@pytest.mark.parametrize(
    ("fields", "reason", "expected_text"),
    [
        ({"game_id": ""}, "invalid", "game_id"),
        ({"game_id": 1.5}, "invalid", "game_id"),
        ({"game_id": 10**300}, "invalid", "game_id"),
        ({"finished_at": "2026-03-01T12:00:00"}, "invalid", "finished_at"),
        ({"finished_at": "yesterday"}, "invalid", "finished_at"),
        ({"finished_at": -1e14}, "invalid", "finished_at"),
        ({"finished_at": "2099-01-01T00:00:00Z"}, "in_the_future", "finished_at"),
        ({"finished_at": "0001-01-01T00:00:00+01:00"}, "invalid", "finished_at"),
        ({"finished_at": "9999-12-31T23:59:59-05:00"}, "in_the_future", "finished_at"),
        ({"players": ["ana"]}, "invalid", "players"),
        ({"players": [7, "7"]}, "invalid", "'7' is in the game twice"),
        ({"players": ["a", "b", "c"]}, "invalid", "ranks"),
        ({"teams": [["a"], ["b"]]}, "invalid", "not both"),
        # `result` uses chess notation: "1-0" is a win for the first player.
        ({"result": "2-0"}, "invalid", "result"),
        ({"result": None}, "invalid", "result"),
        ({"ranks": [1, 2]}, "invalid", "not both"),
        ({"scores": [1]}, "invalid", "scores"),
        # A share is the fraction of the game that a player played. The players are ana and bo.
        ({"shares": {"cy": 0.5}}, "invalid", "shares"),
        ({"shares": {"bo": 0}}, "invalid", "shares"),
        ({"shares": {"bo": 1.5}}, "invalid", "shares"),
        ({"prior_ratings": {"bo": 1e9}}, "invalid", "prior_ratings"),
        (NO_SHORT_FORM_FIELDS | {"teams": [["a"], []], "ranks": [1, 2]}, "invalid", "teams"),
        (NO_SHORT_FORM_FIELDS | {"teams": [["a"], ["b"]], "ranks": [1]}, "invalid", "ranks"),
        (NO_SHORT_FORM_FIELDS | {"teams": [["a", "b"], ["b"]], "ranks": [1, 2]}, "invalid", "'b'"),
    ],
)
def test_invalid_game_is_rejected_with_cause_and_others_are_accepted(fields, reason, expected_text):
    values = [
        b"{",
        *(json.dumps(game).encode() for game in (make_duel(1), make_duel() | fields, make_duel(2))),
    ]
    games, (_, rejection) = decode_games(values, NOW)
    assert (rejection.input_index, rejection.reason) == (2, reason)
    assert expected_text in rejection.message
    assert games.game_ids.to_strings() == ["1", "2"]
    assert games.game_attributes["source_offset"].tolist() == [1, 3]


@given(st.lists(st.lists(st.integers(0, 40), min_size=2, max_size=12), max_size=8))
def test_only_games_with_duplicate_player_are_rejected(player_lists):
    games = [
        make_duel(players=players, result=None, ranks=[1] * len(players))
        for players in player_lists
    ]
    _, rejections = decode_games([json.dumps(game).encode() for game in games])
    expected_indices = [
        index for index, players in enumerate(player_lists) if len(set(players)) < len(players)
    ]
    assert [rejection.input_index for rejection in rejections] == expected_indices


def test_games_are_unchanged_by_encode_decode_round_trip():
    events = to_game_events(make_batch(make_mixed_games(1, 200)))
    assert to_game_events(decode_games(list(map(msgspec.json.encode, events))).games) == events


def test_concatenating_taken_batches_gives_games_in_index_order():
    games = make_batch(make_mixed_games(2, 50))
    order = np.random.default_rng(0).permutation(50)
    concatenated = GameBatch.concatenate(
        [games.take(order[:20]), games.take(order[20:20]), games.take(order[20:])]
    )
    assert to_game_events(concatenated) == [to_game_events(games)[index] for index in order]
