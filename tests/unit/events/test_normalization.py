"""Unset fields, numbers as strings, near misses and binary formats, in games and commands."""

import json
import logging
from collections import Counter

import msgspec
import pytest

from stream_rater import Rater, UserError
from stream_rater.batches import game_event_decoder
from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_encoder import to_game_events
from stream_rater.batches.game_event_decoder import IgnoredField
from stream_rater.events.commands import decode_command
from stream_rater.events.game_finished import GameFinished
from stream_rater.worker.ignored_fields import MAX_LOGGED_NEAR_MISSES, IgnoredFieldTracker
from tests.support.event_factories import START_MS, make_duel

COMMAND = {"command_id": "c1", "pool": "blitz", "asked_by": "support", "why": "a test"}
OPTIONAL_FIELDS = set(GameFinished.__struct_fields__) - make_duel().keys()
FRAME_HEADER = b"\x00\x00\x00\x00\x07"
AVRO_GAME = b"\x04g1\x80\xa0\xab\xfe\xf9\x62\x04\x06ana\x04bo\x00\x061-0"
PROTOBUF_GAME = b'\n\x02g1\x10\x80\xd0\x95\xff\xbc1\x1a\x03ana\x1a\x02bo"\x031-0'


def encode(event):
    return json.dumps(event).encode()


def decode_game(value):
    games, rejections = decode_games([value])
    assert rejections == []
    return to_game_events(games)[0]


def get_rejection(value):
    (rejection,) = decode_games([value]).rejections
    return rejection.reason, rejection.message


def count_ignored_fields(values):
    counts = Counter()
    games, rejections = decode_games(values, None, counts)
    assert (games.game_count, rejections) == (len(values), [])
    return counts


@pytest.mark.parametrize(
    "wrap",
    [
        encode,
        lambda event: FRAME_HEADER + encode(event),
        lambda event: encode({"specversion": "1.0", "data": event}),
    ],
    ids=["plain", "frame", "CloudEvent"],
)
@pytest.mark.parametrize(
    ("fields", "canonical_fields"),
    [
        *(({name: None}, {}) for name in sorted(OPTIONAL_FIELDS)),
        ({"ranks": [], "teams": [], "scores": []}, {}),
        ({"result": "", "ranks": [2, 1]}, {"result": "0-1"}),
        ({"players": [], "teams": [["ana"], ["bo"]], "pool": None}, {}),
        ({"result": "", "ranks": [], "rated": False}, {"result": None, "rated": False}),
        ({"result": None, "ranks": ["2", 1.0]}, {"result": "0-1"}),
        ({"scores": ["3", "-1.5"]}, {"scores": [3, -1.5]}),
        ({"prior_ratings": {"ana": "1600", "bo": None}}, {"prior_ratings": {"ana": 1600}}),
        ({"game_id": "007", "finished_at": str(START_MS), "map": None}, {"game_id": "007"}),
    ],
    ids=str,
)
def test_irregular_game_equals_canonical_game(wrap, fields, canonical_fields):
    expected = decode_game(encode(make_duel() | canonical_fields))
    assert decode_game(wrap(make_duel() | fields)) == expected


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"finished_at": None}, "$.finished_at"),
        ({"pool": ""}, "$.pool"),
        ({"result": "", "ranks": []}, "needs `result` or `ranks`"),
        ({"scores": ["NaN", "1"]}, "$.scores[0]"),
        ({"result": None, "ranks": ["1.5", "1"]}, "$.ranks[0]"),
        ({"rated": None, "shares": {"ana": "1.5"}}, "$.shares"),
    ],
)
def test_game_that_is_invalid_after_normalization_is_rejected(fields, expected_text):
    reason, message = get_rejection(encode(make_duel() | fields))
    assert reason == "invalid"
    assert expected_text in message


def test_irregular_game_with_too_many_players_is_too_large():
    game = make_duel(players=list(range(50_001)), pool=None)
    assert get_rejection(encode(game))[0] == "too_large"


@pytest.mark.parametrize(
    ("fields", "canonical_fields"),
    [
        (
            {"type": "void", "game_ids": None, "since": str(START_MS // 1000), "dry_run": None},
            {"type": "void", "since": START_MS},
        ),
        ({"type": "season", "ending": "1", "pull": None}, {"type": "season", "ending": "1"}),
        (
            {"type": "adjust", "player": "07", "points": "-12.5"},
            {"type": "adjust", "player": "07", "points": -12.5},
        ),
        (
            {"type": "import", "players": [{"player": "a", "rating": "1500", "games": None}]},
            {"type": "import", "players": [{"player": "a", "rating": 1500}]},
        ),
    ],
)
def test_irregular_command_is_stored_as_canonical_command(fields, canonical_fields):
    """Equal bytes give an equal digest, by which a duplicate is recognized."""
    actual, expected = (
        msgspec.msgpack.encode(decode_command(encode(COMMAND | command_fields)))
        for command_fields in (fields, canonical_fields)
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("fields", "expected_hint"),
    [
        ({"type": "void", "game_ids": ["g1"], "dryRun": True}, "'dryRun' is `dry_run`"),
        ({"type": "ban", "player": "ana", "Since": None}, "'Since' is `since`"),
        ({"Type": "ban", "player": "ana"}, "'Type' is `type`"),
        (
            {"type": "import", "players": [{"player": "a", "rating": 1, "lastGameAt": START_MS}]},
            "'lastGameAt' is `last_game_at`",
        ),
    ],
)
def test_command_with_near_miss_is_rejected_with_expected_spelling(fields, expected_hint):
    with pytest.raises(msgspec.ValidationError, match=expected_hint):
        decode_command(encode(COMMAND | fields))


def test_game_with_near_misses_of_required_fields_is_rejected_with_expected_spellings():
    game = {"gameId": "g1", "FinishedAt": START_MS, "players": ["ana", "bo"], "result": "1-0"}
    assert get_rejection(encode(game)) == (
        "invalid",
        "Object missing required field `game_id`; the expected spelling of 'gameId' is `game_id`; "
        "the expected spelling of 'FinishedAt' is `finished_at`",
    )


@pytest.mark.parametrize("name", ["Rated", "isRated", "is_rated"])
def test_game_with_false_near_miss_of_rated_is_rejected(name):
    games = [make_duel(1) | {name: True}, make_duel(2) | {name: False}]
    games.append(make_duel(3, rated=True) | {name: False})
    accepted, ((index, reason, message),) = decode_games(list(map(encode, games)))
    assert (accepted.game_ids.to_strings(), index, reason) == (["1", "3"], 1, "invalid")
    assert f"{name!r} is `rated`" in message


@pytest.mark.parametrize("id_field", [{"game_id": 1}, {}])
def test_file_with_false_near_miss_of_rated_raises_error(id_field, tmp_path):
    game = {"finished_at": START_MS, "players": ["ana", "bo"], "result": "1-0", "Rated": False}
    (path := tmp_path / "games.jsonl").write_bytes(encode(game | id_field))
    with pytest.raises(UserError, match="'Rated' is `rated`"):
        Rater().rate_files(path)


def test_ignored_fields_are_counted_exactly_in_mixed_batch():
    games = [make_duel(index) for index in range(100)]
    for game in games[10:]:
        game["map"] = None
    games[11] |= {"priorRatings": {"ana": 1600}, 'quote"': 1}
    games[12] |= {"pool": None}
    games[23] |= {"priorRatings": {}}
    assert count_ignored_fields(list(map(encode, games))) == {
        IgnoredField(): 91,
        IgnoredField("priorRatings", "prior_ratings"): 2,
    }


def test_unknown_field_with_invalid_name_or_value_is_ignored():
    value = encode(make_duel())[:-1] + b', "\xff": "\xff", "ratio": 1e999}'
    assert count_ignored_fields([value]) == {IgnoredField(): 2}


def test_extra_fields_in_every_game_do_not_use_fallback_decoder(monkeypatch):
    monkeypatch.setattr(game_event_decoder, "decode_leniently", pytest.fail)
    values = [encode(make_duel(index, map="dust", priorRatings={})) for index in range(50)]
    assert count_ignored_fields(values).total() == 100


def test_near_miss_is_logged_once_up_to_limit(caplog):
    tracker = IgnoredFieldTracker()
    counts = Counter({IgnoredField(): 3, IgnoredField("priorRatings", "prior_ratings"): 2})
    with caplog.at_level(logging.WARNING):
        tracker.record_fields(counts)
        tracker.record_fields(counts)
        assert caplog.messages == [
            "ignoring an unknown field of a game: "
            "the expected spelling of 'priorRatings' is `prior_ratings`"
        ]
        tracker.record_fields(Counter(IgnoredField(str(index), "pool") for index in range(500)))
    assert len(caplog.messages) == MAX_LOGGED_NEAR_MISSES
    assert tracker.counts_by_expected_name == {"": 6, "prior_ratings": 4, "pool": 500}


@pytest.mark.parametrize(
    ("value", "expected_text"),
    [
        (FRAME_HEADER + AVRO_GAME, "Avro or Protobuf in a Schema Registry frame"),
        (FRAME_HEADER + b"\x00" + PROTOBUF_GAME, "Avro or Protobuf in a Schema Registry frame"),
        (b"\x01" + bytes(16) + AVRO_GAME, "Avro or Protobuf in a Schema Registry frame"),
        (AVRO_GAME, "such as Avro or Protobuf"),
        (b"2" + b"g" * 25 + AVRO_GAME[3:], "such as Avro or Protobuf"),
        (PROTOBUF_GAME, "such as Avro or Protobuf"),
        (b"\xc3\x01" + bytes(8) + AVRO_GAME, "Avro in its single-object encoding"),
        (b"Obj\x01" + AVRO_GAME, "Avro container file"),
        (json.dumps(make_duel()).encode("utf-16-le"), "UTF-16"),
        (FRAME_HEADER + b'{"game_id": ', "truncated"),
        (b"not JSON", "JSON is malformed"),
    ],
)
def test_value_in_other_format_is_rejected_with_format_name(value, expected_text):
    reason, message = get_rejection(value)
    assert reason == "malformed"
    assert expected_text in message
