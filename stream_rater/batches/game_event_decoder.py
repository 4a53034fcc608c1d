"""Decoding of input records to `GameFinished` events, and counting of the fields that it ignores.

Each record is decoded by the first of three decoders that accepts it:

1. The strict decoder, which forbids unknown fields, so that a clean game needs no inspection.
   It is tried first without the feature fields, which would slow down the games that have none.
2. A strict decoder that also declares the unknown fields of a sample of the batch, so that a sender
   whose every game has extra fields still costs one decoder call per game.
3. `_decode_irregular_game`, which normalizes values, and costs several times as much.
"""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from stream_rater.batches.game_features import (
    FEATURE_FIELD_NAMES,
    MAX_CONTEXT_KEYS,
    MAX_FEATURE_PLAYERS,
    MAX_FEATURE_STRING_BYTES,
    MAX_PLAYER_FEATURES,
)
from stream_rater.events.envelopes import DECODE_ERRORS, decode_events, strip_envelope
from stream_rater.events.game_finished import MAX_RECORD_BYTES, BasicGame, GameFinished
from stream_rater.events.normalization import (
    decode_leniently,
    find_expected_spelling,
    format_spelling_hint,
)
from stream_rater.events.rejection import Rejection

SAMPLED_RECORD_COUNT = 8
MAX_DECLARED_EXTRA_FIELDS = 64
MAX_CACHED_DECODERS = 64
_DECLARABLE_NAME_PATTERN = re.compile(r"[\w$@.: -]{1,64}")
_FIELD_NAMES = frozenset(GameFinished.__struct_fields__)
_FALSE_VALUES = (False, "false", "False", "0")
_PLAYER_OBJECT_SHAPE = (
    f"an object that maps ids of the game's players to objects of at most {MAX_PLAYER_FEATURES}"
)
_STRING_LIMIT = f"of 1 to {MAX_FEATURE_STRING_BYTES} bytes"
_STRINGS_SHAPE = f"strings, with keys and values {_STRING_LIMIT}"
_EXPECTED_SHAPES = {
    "context": f"an object of at most {MAX_CONTEXT_KEYS} {_STRINGS_SHAPE}",
    "attributes": f"{_PLAYER_OBJECT_SHAPE} {_STRINGS_SHAPE}",
    "stats": f"{_PLAYER_OBJECT_SHAPE} numbers from -3.4e38 to 3.4e38, with keys {_STRING_LIMIT}",
    "parties": "an array of arrays of teammates' ids, with each player at most once",
}


class IgnoredField(NamedTuple):
    """A near miss and the field that it resembles. Both are empty for any other unknown field.

    Both are the field's name for a known field with a malformed entry.
    """

    name: str = ""
    expected_name: str = ""

    @property
    def is_malformed(self) -> bool:
        return self.name in _EXPECTED_SHAPES

    def format_hint(self) -> str:
        """Return the expected shape of a malformed field, or the spelling of a near miss."""
        if not self.is_malformed:
            return format_spelling_hint(*self)
        return (
            f"`{self.name}` must be {_EXPECTED_SHAPES[self.name]}, "
            f"in a game of at most {MAX_FEATURE_PLAYERS} players"
        )


class _GameWithRawFeatures(GameFinished):
    """A game whose feature fields are JSON text, which `feature_decoder` parses, or None."""

    context: msgspec.Raw = None  # type: ignore[assignment]
    attributes: msgspec.Raw = None  # type: ignore[assignment]
    stats: msgspec.Raw = None  # type: ignore[assignment]
    parties: msgspec.Raw = None  # type: ignore[assignment]


class _StrictBasicGame(BasicGame, forbid_unknown_fields=True):
    """A game that has no feature field and no unknown field."""


class _StrictGameFinished(_GameWithRawFeatures, forbid_unknown_fields=True):
    """A game that has no unknown field."""


_basic_decoder = msgspec.json.Decoder[BasicGame](_StrictBasicGame)
_strict_decoder = msgspec.json.Decoder[BasicGame](_StrictGameFinished)
_decode_game: Callable[[bytes], GameFinished] = msgspec.json.Decoder(_GameWithRawFeatures).decode
_decode_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def decode_game_events(
    values: Sequence[bytes | None], ignored_field_counts: Counter[IgnoredField] | None = None
) -> tuple[list[BasicGame], list[Rejection]]:
    """Return the events in `values`, in order, and a rejection for each other value.

    Adds the unknown fields of the events to `ignored_field_counts`.
    """
    events: list[BasicGame] = []
    try:
        # A value of None raises `TypeError`. `extend` keeps the events that precede a failure.
        if max(map(len, values), default=0) <= MAX_RECORD_BYTES:  # type: ignore[arg-type]
            # The error is released before the second attempt, since it may refer to a huge game.
            with contextlib.suppress(msgspec.ValidationError):
                events.extend(map(_basic_decoder.decode, values))  # type: ignore[arg-type]
            events.extend(map(_strict_decoder.decode, values[len(events) :]))  # type: ignore[arg-type]
            return events, []
    except DECODE_ERRORS:
        pass
    remaining_events, rejections = _decode_with_extra_fields(
        values[len(events) :], Counter() if ignored_field_counts is None else ignored_field_counts
    )
    return events + remaining_events, [
        rejection._replace(input_index=len(events) + rejection.input_index)
        for rejection in rejections
    ]


def decode_game_lines(block: bytes) -> list[BasicGame]:
    """Decode a block of JSON Lines. Raises one of `DECODE_ERRORS` unless all are strict events."""
    try:
        return _basic_decoder.decode_lines(block)
    except msgspec.ValidationError:
        return _strict_decoder.decode_lines(block)


def inspect_unknown_fields(fields: dict[str, Any]) -> list[IgnoredField]:
    """Classify the unknown fields of a game. The values of `fields` may be `msgspec.Raw`.

    Raises `msgspec.ValidationError` if ignoring one would rate a game that is meant to be unrated.
    """
    ignored_fields = [_classify_field(name) for name in fields if name not in _FIELD_NAMES]
    for name, expected_name in ignored_fields:
        if expected_name == "rated" and "rated" not in fields:
            value = fields[name]
            if isinstance(value, msgspec.Raw):
                value = msgspec.json.decode(value)
            if value in _FALSE_VALUES:
                raise msgspec.ValidationError(
                    f"{name!r} is false, but the game would be rated; "
                    + format_spelling_hint(name, expected_name)
                )
    return ignored_fields


def _decode_with_extra_fields(
    values: Sequence[bytes | None], ignored_field_counts: Counter[IgnoredField]
) -> tuple[list[BasicGame], list[Rejection]]:
    names = _find_field_names(values[:: len(values) // SAMPLED_RECORD_COUNT + 1])
    extra_names = _select_extra_names(names)
    decoder, attribute_names = _build_decoder(
        extra_names, not names.isdisjoint(FEATURE_FIELD_NAMES)
    )
    events, rejections = decode_events(
        values, decoder.decode, functools.partial(_decode_irregular_game, ignored_field_counts)
    )
    for name, attribute_name in zip(extra_names, attribute_names, strict=True):
        if count := len([None for event in events if getattr(event, attribute_name, None)]):
            ignored_field_counts[_classify_field(name)] += count
    return events, rejections


def _find_field_names(values: Iterable[bytes | None]) -> set[str]:
    names: set[str] = set()
    for value in values:
        if value and len(value) <= MAX_RECORD_BYTES:
            with suppress(*DECODE_ERRORS):
                names.update(list(_decode_raw_fields(strip_envelope(value)))[:256])
    return names


def _select_extra_names(names: set[str]) -> tuple[str, ...]:
    """Return the unknown fields in `names` that can be ignored whatever their value."""
    return tuple(
        name
        for name in sorted(names - _FIELD_NAMES)[:MAX_DECLARED_EXTRA_FIELDS]
        if _DECLARABLE_NAME_PATTERN.fullmatch(name)
        and _classify_field(name).expected_name != "rated"
    )


@functools.lru_cache(maxsize=MAX_CACHED_DECODERS)
def _build_decoder(
    extra_names: tuple[str, ...], has_features: bool
) -> tuple[msgspec.json.Decoder[BasicGame], list[str]]:
    """Return a strict decoder that accepts `extra_names`, and the attribute name of each."""
    attribute_names = [f"extra_{index}" for index in range(len(extra_names))]
    struct_type: Any = msgspec.defstruct(
        "ExtendedGameFinished",
        [(attribute_name, msgspec.Raw, None) for attribute_name in attribute_names],
        bases=(_StrictGameFinished if has_features else _StrictBasicGame,),
        rename=dict(zip(attribute_names, extra_names, strict=True)),
    )
    return msgspec.json.Decoder(struct_type), attribute_names


def _decode_irregular_game(
    ignored_field_counts: Counter[IgnoredField], value: bytes
) -> GameFinished:
    event = decode_leniently(value, _decode_game, GameFinished)
    try:
        fields = _decode_raw_fields(value)
    except ValueError:  # `event` is valid, so the name of an unknown field is not UTF-8.
        fields = _decode_raw_fields(value.decode(errors="replace"))
    for ignored_field in inspect_unknown_fields(fields):
        ignored_field_counts[ignored_field] += 1
    return event


def _classify_field(name: str) -> IgnoredField:
    expected_name = find_expected_spelling(name, GameFinished)
    return IgnoredField(name, expected_name) if expected_name else IgnoredField()
