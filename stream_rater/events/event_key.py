"""Reads the pool and the id of an input record that may be invalid, malformed or truncated."""

import contextlib
import json
import re
from typing import NamedTuple

import msgspec

from stream_rater.events.envelopes import FRAME_HEADER_BYTES, decode_events
from stream_rater.events.game_finished import MAX_ID_LENGTH
from stream_rater.events.topics import Topic

MAX_SCANNED_BYTES = 16 << 10
"""The prefix of a malformed record in which the pool and the id are searched."""

_MEMBER_NAME = re.compile(r'\s*[{,]\s*"([^"\\]*)"\s*:\s*')
_MEMBER_END = re.compile(r"\s*([,}])")
_decode_json_prefix = json.JSONDecoder(strict=False).raw_decode


class EventKey(NamedTuple):
    """What identifies a game or a command. A field is None if the record has no valid value."""

    pool: str | None
    event_id: str | None
    """The `game_id` or the `command_id`."""


class _KeyFields(msgspec.Struct):
    pool: str | int | None = None
    game_id: str | int | None = None
    command_id: str | int | None = None
    specversion: None = None
    """Makes decoding fail for a CloudEvents envelope, which `decode_events` then unwraps."""


_decode_key_fields = msgspec.json.Decoder(_KeyFields).decode


def read_event_key(value: bytes | None, topic: Topic) -> EventKey:
    """Return the key of the record `value` from the input `topic`.

    >>> read_event_key(b'{"game_id": 7, "players": []}', Topic.GAMES)
    EventKey(pool='default', event_id='7')
    >>> read_event_key(b'{"game_id": "g1", "players": ["an', Topic.GAMES)
    EventKey(pool=None, event_id='g1')
    """
    id_field, default_pool = (
        ("game_id", "default") if topic is Topic.GAMES else ("command_id", None)
    )
    fields = _decode_fields(value or b"")
    pool: object = fields.pool if fields else None
    event_id, is_complete = getattr(fields, id_field, None), False
    if event_id is None:
        members, is_complete = _scan_record(value or b"")
        pool, event_id = members.get("pool", pool), members.get(_normalize_name(id_field))
    # The unread part of an incomplete record may name a pool, so the default does not apply.
    if pool is None and (fields or is_complete):
        pool = default_pool
    return EventKey(_convert_id(pool), _convert_id(event_id))


def _decode_fields(value: bytes) -> _KeyFields | None:
    # `decode_events` does not decode a record that exceeds the input's size limit.
    with contextlib.suppress(ValueError, RecursionError):
        return _decode_key_fields(value)
    events, _ = decode_events([value], _decode_key_fields)
    return events[0] if events else None


def _scan_record(value: bytes) -> tuple[dict[str, object], bool]:
    """Return the members that precede any syntax error, and whether they are the whole event."""
    header_bytes = FRAME_HEADER_BYTES.get(value[0], 0) if value else 0
    text = value[header_bytes:MAX_SCANNED_BYTES].decode("utf-8-sig", "surrogateescape")
    members, is_complete, data_index = _scan_object(text, 0)
    if data_index and '"specversion"' in text:
        members, is_complete, _ = _scan_object(text, data_index)
    return members, is_complete


def _scan_object(text: str, index: int) -> tuple[dict[str, object], bool, int | None]:
    """Parse the JSON object at `index` of `text`, up to its first error. NaN is no error.

    Returns its members by normalized name, whether it is complete, and the index of any `data`.
    """
    members: dict[str, object] = {}
    data_index = None
    with contextlib.suppress(ValueError, RecursionError):
        while name_match := _MEMBER_NAME.match(text, index):
            if name_match[1] == "data":
                data_index = name_match.end()
            member, index = _decode_json_prefix(text, name_match.end())
            if not (end_match := _MEMBER_END.match(text, index)):
                break  # A number may have lost its last digits.
            members[_normalize_name(name_match[1])] = member
            if end_match[1] == "}":
                return members, True, data_index
    return members, False, data_index


def _normalize_name(name: str) -> str:
    """Return a form of `name` that is equal for spellings such as `game_id` and `GameID`."""
    return name.lower().replace("_", "").replace("-", "")


def _convert_id(raw_id: object) -> str | None:
    if type(raw_id) not in (str, int):
        return None
    return text if 0 < len(text := str(raw_id)) <= MAX_ID_LENGTH else None
