"""Reading the pool and the id of a record that the decoders reject."""

import base64
import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rater.events.event_key import read_event_key
from stream_rater.events.game_finished import MAX_ID_LENGTH, MAX_RECORD_BYTES
from stream_rater.events.topics import Topic

GAME = b'{"game_id": "g1", "pool": "blitz", "players": 3}'
NAN_GAME = b'{"scores": [NaN, 0], "game_id": "g1", "pool": "blitz"}'
FRAME_HEADER = b"\x00\x00\x00\x00{"
KEY = "blitz", "g1"
KEY_BY_CASE = {
    "invalid field": (GAME, KEY),
    "integer ids": (b'{"game_id": 7, "pool": -8}', ("-8", "7")),
    "missing pool": (b'{"game_id": "g1"}', ("default", "g1")),
    "null pool": (b'{"game_id": "g1", "pool": null}', ("default", "g1")),
    "invalid pool": (b'{"game_id": "g1", "pool": ["blitz"]}', (None, "g1")),
    "boolean id": (b'{"game_id": true, "pool": "blitz"}', ("blitz", None)),
    "id too long": (b'{"game_id": "%b"}' % (b"x" * (MAX_ID_LENGTH + 1)), ("default", None)),
    "nested id": (b'{"match": {"game_id": "g1"}}', ("default", None)),
    "camel case": (b'{"gameId": "g1", "pool": "blitz"}', KEY),
    "Pascal case": (b'{"GameID": "g1", "Pool": "blitz"}', KEY),
    "BOM": (codecs.BOM_UTF8 + GAME, KEY),
    "Schema Registry frame": (FRAME_HEADER + GAME, KEY),
    "CloudEvent": (b'{"specversion": "1.0", "pool": "other", "data": %b}' % GAME, KEY),
    "base64 CloudEvent": (
        b'{"specversion": "1.0", "data_base64": "%b"}' % base64.b64encode(GAME),
        KEY,
    ),
    "NaN": (NAN_GAME, KEY),
    "NaN in a frame": (FRAME_HEADER + NAN_GAME, KEY),
    "NaN in a CloudEvent": (b'{"data": %b, "specversion": "1.0"}' % NAN_GAME, KEY),
    "invalid UTF-8": (b'{"x": "\xff", "game_id": "g1", "y": NaN}', ("default", "g1")),
    "too large": (b'{"x": "%b", "game_id": "g1"}' % (b" " * MAX_RECORD_BYTES), ("default", "g1")),
    "truncated after the pool": (GAME[:-3], KEY),
    "truncated before the pool": (b'{"game_id": "g1", "po', (None, "g1")),
    "truncated in an integer id": (b'{"pool": "blitz", "game_id": 12', ("blitz", None)),
    "deep nesting": (GAME[:-2] + b"[" * 1_000_000, KEY),
    "array": (b"[%b]" % GAME, (None, None)),
    "empty": (b"", (None, None)),
    "null": (None, (None, None)),
}


@pytest.mark.parametrize("case", KEY_BY_CASE)
def test_game_key_has_only_readable_fields(case):
    value, expected_key = KEY_BY_CASE[case]
    assert read_event_key(value, Topic.GAMES) == expected_key


def test_command_key_has_command_id_and_no_default_pool():
    assert read_event_key(b'{"command_id": "c1", "game_id": 7}', Topic.COMMANDS) == (None, "c1")


@given(st.text(min_size=1, max_size=20) | st.integers(), st.integers(0, 400), st.booleans())
def test_game_key_of_corrupted_record_is_never_another_games(game_id, length, has_invalid_byte):
    value = json.dumps({"game_id": game_id, "pool": "blitz", "rated": True}).encode()
    pool, event_id = read_event_key(value[:length] + b"\xff" * has_invalid_byte, Topic.GAMES)
    assert pool in ("blitz", None)
    assert event_id in (str(game_id), None)
