"""Conversion of the events' `context`, `attributes`, `stats` and `parties` to columns.

A kernel parses the JSON text of the fields, because a Python object for each stat would cost more
than all the rest of a game's processing. The fields may hold any JSON value: the kernel keeps the
well-formed entries, and skips the others.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_event_decoder import IgnoredField
from stream_rater.batches.game_features import (
    CONTEXT_KIND,
    FEATURE_DTYPE,
    FEATURE_FIELD_NAMES,
    KIND_COUNT,
    MAX_CONTEXT_KEYS,
    MAX_FEATURE_PLAYERS,
    MAX_FEATURE_STRING_BYTES,
    MAX_PLAYER_FEATURES,
    PARTY_KIND,
    STAT_KIND,
    GameFeatures,
    sorts_before,
)
from stream_rater.batches.json_tokens import (
    Token,
    parse_number,
    prepare_input,
    read_token,
    skip_contents,
)
from stream_rater.columnar.ragged import compute_list_offsets
from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.string_index import NOT_FOUND
from stream_rater.events.game_finished import BasicGame, GameFinished
from stream_rater.jit.array_types import ByteArray, IntArray, StructuredArray
from stream_rater.jit.decorators import inline_function, kernel
from stream_rater.jit.intrinsics import copy_bytes

_OBJECT_START, _ARRAY_START, _NULL_START, _COMMA = b"{[n,"
_KEY_START, _KEY_STOP, _VALUE_START, _VALUE_STOP = range(4)
_MAX_FIELD_ITEMS = 4 * MAX_FEATURE_PLAYERS
"""Later ids or parties of one field are ignored, since each costs a search of the players."""
_UNSET_FIELDS = (None,) * KIND_COUNT


class _Parser(NamedTuple):
    """The arrays of the parser. Its functions take and return its position and its row count."""

    data: ByteArray
    """The JSON text of all fields."""
    player_id_data: ByteArray
    player_id_offsets: IntArray
    rows: StructuredArray
    spans: IntArray
    """For each of `rows`, the start and the stop of its key and of its value in `data`."""
    is_listed: StructuredArray
    """Whether the current field has named each participant of the current game."""


def has_feature_fields(events: Sequence[BasicGame]) -> bool:
    for event_type in set(map(type, events)):
        if issubclass(event_type, GameFinished):
            return any(map(_UNSET_FIELDS.__ne__, map(_get_feature_fields, events)))
    return False


def _get_feature_fields(event: BasicGame) -> tuple[Any, ...]:
    if isinstance(event, GameFinished):
        return event.context, event.attributes, event.stats, event.parties
    return _UNSET_FIELDS


def build_game_features(
    events: Sequence[BasicGame],
    games: GameBatch,
    ignored_field_counts: Counter[IgnoredField] | None,
) -> GameFeatures | None:
    """Return the well-formed features of `events`, whose other fields are `games`, or None.

    Adds each field with an ignored entry to `ignored_field_counts`, once for each game.
    """
    data, field_offsets = _join_fields(events)
    # Each value in an object or an array is followed by a comma, or is the last of its field.
    max_row_count = min(
        int(np.count_nonzero(data == _COMMA)) + len(field_offsets),
        MAX_CONTEXT_KEYS * len(events) + (2 * MAX_PLAYER_FEATURES + 1) * len(games.participants),
    )
    parser = _Parser(
        data,
        *games.player_ids,
        np.empty(max_row_count, FEATURE_DTYPE),
        np.empty((max_row_count, 4), np.int64),
        np.empty(MAX_FEATURE_PLAYERS, bool),
    )
    offsets, malformed_counts = np.zeros(len(events) + 1, np.int64), np.zeros(KIND_COUNT, np.int64)
    _parse_games(
        parser,
        field_offsets,
        games.side_offsets,
        games.participant_offsets,
        offsets,
        malformed_counts,
    )
    for name, count in zip(FEATURE_FIELD_NAMES, malformed_counts.tolist(), strict=True):
        if count and ignored_field_counts is not None:
            ignored_field_counts[IgnoredField(name, name)] += count
    if not (row_count := offsets[-1]):
        return None
    spans = parser.spans[:row_count]
    return GameFeatures(
        offsets,
        parser.rows[:row_count].view(np.uint8).copy().view(FEATURE_DTYPE),
        _extract_strings(data, spans, _KEY_START),
        _extract_strings(data, spans, _VALUE_START),
    )


def _join_fields(events: Sequence[BasicGame]) -> tuple[ByteArray, IntArray]:
    """Return the JSON text of each event's fields, in the order of `FeatureKind`, with offsets."""
    fields = [
        b"" if value is None else value if type(value) is msgspec.Raw else _encode_field(value)
        for event in events
        for value in _get_feature_fields(event)
    ]
    return prepare_input(bytearray().join(fields)), compute_list_offsets(fields)


def _encode_field(value: Any) -> bytes:
    """Return the JSON of a field that was converted from Python objects."""
    try:
        return msgspec.json.encode(value)
    except RecursionError:
        return b"0"  # A malformed field.


def _extract_strings(data: ByteArray, spans: IntArray, start_column: int) -> StringArray:
    offsets = np.empty(len(spans) + 1, np.int64)
    size = _accumulate_span_lengths(spans, start_column, offsets)
    result = np.empty(size, np.uint8)
    if size:
        _copy_spans(data, spans, start_column, offsets, result)
    return StringArray(result, offsets)


@kernel
def _accumulate_span_lengths(spans: IntArray, start_column: int, offsets: IntArray) -> int:
    offsets[0] = size = 0
    for index in range(len(spans)):
        size += spans[index, start_column + 1] - spans[index, start_column]
        offsets[index + 1] = size
    return size


@kernel
def _copy_spans(
    data: ByteArray, spans: IntArray, start_column: int, offsets: IntArray, result: ByteArray
) -> None:
    for index in range(len(spans)):
        size = offsets[index + 1] - offsets[index]
        copy_bytes(result, offsets[index], data, spans[index, start_column], size)


@kernel
def _parse_games(
    parser: _Parser,
    field_offsets: IntArray,
    side_offsets: IntArray,
    participant_offsets: IntArray,
    offsets: IntArray,
    malformed_counts: IntArray,
) -> None:
    """Fill `parser.rows`, `parser.spans`, the games' `offsets`, and `malformed_counts` by kind."""
    row_count = 0
    for game_index in range(len(offsets) - 1):
        sides = participant_offsets[side_offsets[game_index] : side_offsets[game_index + 1] + 1]
        for kind in range(KIND_COUNT):
            field_index = game_index * KIND_COUNT + kind
            position = field_offsets[field_index]
            if position == field_offsets[field_index + 1] or parser.data[position] == _NULL_START:
                continue
            if sides[-1] - sides[0] > MAX_FEATURE_PLAYERS or parser.data[position] != (
                _ARRAY_START if kind == PARTY_KIND else _OBJECT_START
            ):
                malformed_counts[kind] += 1
                continue
            parser.is_listed[: sides[-1] - sides[0]] = False
            if kind == CONTEXT_KIND:
                _, row_count, is_valid = _parse_entries(parser, position + 1, row_count, kind, 0)
                _sort_by_key(parser, offsets[game_index], row_count)
            elif kind == PARTY_KIND:
                row_count, is_valid = _parse_parties(parser, position + 1, row_count, sides)
            else:
                row_count, is_valid = _parse_players(parser, position + 1, row_count, kind, sides)
            malformed_counts[kind] += not is_valid
        offsets[game_index + 1] = row_count


@inline_function
def _parse_players(
    parser: _Parser, position: int, row_count: int, kind: int, sides: IntArray
) -> tuple[int, bool]:
    """Parse an object by player id. Return the new row count, and whether nothing is ignored.

    `sides` are the participant offsets of the game's sides.
    """
    is_valid, participant = True, NOT_FOUND
    for _item_index in range(_MAX_FIELD_ITEMS):
        token, start, stop, position = read_token(parser.data, position)
        if token == Token.END:
            return row_count, is_valid
        participant = _find_participant(parser, token, start, stop, sides, participant + 1)
        token, _, _, position = read_token(parser.data, position)
        if participant == NOT_FOUND or token != Token.OBJECT_START:
            position, is_valid = skip_contents(parser.data, token, position), False
            continue
        parser.is_listed[participant] = True
        position, row_count, are_valid = _parse_entries(
            parser, position, row_count, kind, participant
        )
        is_valid &= are_valid
    return row_count, False


@inline_function
def _parse_entries(
    parser: _Parser, position: int, row_count: int, kind: int, participant: int
) -> tuple[int, int, bool]:
    """Parse an object of features. Return its end, the row count, and whether none is ignored."""
    data, first_row, is_valid = parser.data, row_count, True
    max_count = MAX_CONTEXT_KEYS if kind == CONTEXT_KIND else MAX_PLAYER_FEATURES
    while True:
        key_token, key_start, key_stop, position = read_token(data, position)
        if key_token == Token.END:
            return position, row_count, is_valid
        token, start, stop, position = read_token(data, position)
        position = skip_contents(data, token, position)
        if kind == STAT_KIND:
            number = np.float32(parse_number(data, token, start, stop))
            is_valid_value, stop = bool(np.isfinite(number)), start
        elif start == stop:
            continue  # An empty string means that the entry is absent.
        else:
            number = np.float32(0)
            is_valid_value = (
                token.value <= Token.BOOLEAN.value and stop - start <= MAX_FEATURE_STRING_BYTES
            )
        if (
            is_valid_value
            and key_token == Token.STRING
            and 0 < key_stop - key_start <= MAX_FEATURE_STRING_BYTES
            and row_count - first_row < max_count
            and not _has_key(parser, first_row, row_count, key_start, key_stop)
        ):
            _write_row(parser, row_count, kind, participant, (key_start, key_stop, start, stop))
            parser.rows[row_count].number = number
            row_count += 1
        else:
            is_valid = False


@inline_function
def _parse_parties(
    parser: _Parser, position: int, row_count: int, sides: IntArray
) -> tuple[int, bool]:
    """Parse an array of parties. Return the new row count, and whether none is ignored."""
    is_valid = True
    for _item_index in range(_MAX_FIELD_ITEMS):
        token, _, _, position = read_token(parser.data, position)
        if token == Token.END:
            return row_count, is_valid
        if token != Token.ARRAY_START:
            position, is_valid = skip_contents(parser.data, token, position), False
            continue
        position, stop_row, is_valid_party = _parse_members(parser, position, row_count, sides)
        is_valid &= is_valid_party
        size = stop_row - row_count
        is_kept = is_valid_party and size > 1  # A party of one is a player who queued alone.
        for row in parser.rows[row_count:stop_row]:
            row.number, parser.is_listed[row.participant] = size, is_kept
        if is_kept:
            row_count = stop_row
    return row_count, False


@inline_function
def _parse_members(
    parser: _Parser, position: int, row_count: int, sides: IntArray
) -> tuple[int, int, bool]:
    """Parse a party. Return its end, the row count, and whether it has only unlisted teammates."""
    is_valid, party_side, participant = True, NOT_FOUND, NOT_FOUND
    while True:
        token, start, stop, position = read_token(parser.data, position)
        if token == Token.END:
            return position, row_count, is_valid
        position = skip_contents(parser.data, token, position)
        if is_valid:
            participant = _find_participant(parser, token, start, stop, sides, participant + 1)
        if not is_valid or participant == NOT_FOUND:
            is_valid = False
            continue
        side = 0
        while sides[side + 1] <= sides[0] + participant:
            side += 1
        is_valid &= party_side in (NOT_FOUND, side)
        party_side, parser.is_listed[participant] = side, True
        _write_row(parser, row_count, PARTY_KIND, participant, (start, start, start, start))
        row_count += 1


@inline_function
def _write_row(
    parser: _Parser, index: int, kind: int, participant: int, span: tuple[int, int, int, int]
) -> None:
    parser.rows[index].kind, parser.rows[index].participant = kind, participant
    for column in range(len(span)):
        parser.spans[index, column] = span[column]


@inline_function
def _find_participant(
    parser: _Parser, token: Token, start: int, stop: int, sides: IntArray, likely_participant: int
) -> int:
    """Return the unlisted participant whose id is the token, searching from the likely one."""
    if token.value > Token.INTEGER.value:
        return NOT_FOUND
    offsets, count = parser.player_id_offsets, sides[-1] - sides[0]
    for unwrapped_index in range(likely_participant, likely_participant + count):
        participant = unwrapped_index - count if unwrapped_index >= count else unwrapped_index
        id_start, id_stop = offsets[sides[0] + participant], offsets[sides[0] + participant + 1]
        if _are_equal(parser.data, start, stop, parser.player_id_data, id_start, id_stop):
            return NOT_FOUND if parser.is_listed[participant] else participant
    return NOT_FOUND


@inline_function
def _has_key(parser: _Parser, start_row: int, stop_row: int, start: int, stop: int) -> bool:
    data, spans = parser.data, parser.spans
    for row in range(start_row, stop_row):
        if _are_equal(data, start, stop, data, spans[row, _KEY_START], spans[row, _KEY_STOP]):
            return True
    return False


@inline_function
def _are_equal(
    left: ByteArray, left_start: int, left_stop: int, right: ByteArray, start: int, stop: int
) -> bool:
    if left_stop - left_start != stop - start:
        return False
    # Backwards, because ids often have a common prefix.
    for distance in range(1, stop - start + 1):
        if left[np.uint64(left_stop - distance)] != right[np.uint64(stop - distance)]:
            return False
    return True


@inline_function
def _sort_by_key(parser: _Parser, start_row: int, stop_row: int) -> None:
    """Sort the spans of the context by insertion. Its `rows` are all equal."""
    data, spans = parser.data, parser.spans
    for unsorted_row in range(start_row + 1, stop_row):
        for row in range(unsorted_row, start_row, -1):
            if sorts_before(
                data[spans[row - 1, _KEY_START] : spans[row - 1, _KEY_STOP]],
                data[spans[row, _KEY_START] : spans[row, _KEY_STOP]],
            ):
                break
            for column in range(spans.shape[1]):
                spans[row - 1, column], spans[row, column] = (
                    spans[row, column],
                    spans[row - 1, column],
                )
