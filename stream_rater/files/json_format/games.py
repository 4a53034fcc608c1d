"""Reads `game-finished` events or lichess games from JSON Lines, indented JSON or a JSON array.

The `source_offset` of each returned game is its line number.
"""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_decoder import convert_game_events, decode_games
from stream_rater.batches.game_event_decoder import (
    IgnoredField,
    decode_game_lines,
    inspect_unknown_fields,
)
from stream_rater.errors import UserError
from stream_rater.events.game_finished import MAX_RECORD_BYTES, GameFinished, Rating
from stream_rater.events.normalization import convert_fields
from stream_rater.events.rejection import Reason, Rejection
from stream_rater.events.timestamps import normalize_timestamp
from stream_rater.files.game_chunk import GameChunk
from stream_rater.files.json_format.lichess import LichessGame
from stream_rater.files.read_context import (
    INVALID_ENCODING_MESSAGE,
    MISSING_GAME_ID,
    ROWS_PER_CHUNK,
    ParsedChunk,
    ParsedGame,
    ReadContext,
    set_reference_ratings,
)
from stream_rater.files.row_errors import InvalidRowError
from stream_rater.jit.array_types import IntArray

JSON_BLOCK_CHARACTERS = 1 << 18
"""Decoding is fastest when one block's Python objects fit in the CPU cache."""
_REFERENCE_KEY = b'"reference"'
_MULTILINE_JSON_PATTERN = re.compile(r"\s*(\[|\{\s*\n)")
_OBJECT_SEPARATOR_PATTERN = re.compile(r"[\s,\[\]]*")


class _Reference(Struct, gc=False):
    """An event's optional `reference`: another system's ratings and first-side expected score."""

    ratings: list[Rating | None] | None = None
    expected_score: Annotated[float, Meta(ge=0, le=1)] | None = msgspec.field(
        default=None, name="p"
    )


class _EventWithReference(Struct, gc=False):
    reference: _Reference | None = None


_decode_event_with_reference = msgspec.json.Decoder(_EventWithReference).decode
_decode_object = msgspec.json.Decoder(
    dict[str, Any], float_hook=lambda text: int(text[:-2]) if text.endswith(".0") else float(text)
).decode


def read_json_games(context: ReadContext, file_prefix: str) -> Iterator[GameChunk]:
    """Yield the file's games. `file_prefix`, the start of its text, determines the layout."""
    if _MULTILINE_JSON_PATTERN.match(file_prefix):
        return _read_multiline_json(context)
    return _read_json_lines(context)


def _read_json_lines(context: ReadContext) -> Iterator[GameChunk]:
    next_line_number = 1
    for block in context.source.read_blocks(JSON_BLOCK_CHARACTERS):
        line_count = block.count(b"\n", 0, -1) + 1
        line_numbers = np.arange(next_line_number, next_line_number + line_count)
        next_line_number += line_count
        has_references = _REFERENCE_KEY in block
        if not has_references and (games := _try_decode_block(context, block, line_numbers)):
            yield GameChunk.from_games(games)
        else:
            json_objects = block.removesuffix(b"\n").split(b"\n")
            yield _decode_chunk(context, json_objects, line_numbers, has_references)


def _try_decode_block(
    context: ReadContext, block: bytes, line_numbers: IntArray
) -> GameBatch | None:
    """Return the games of `block`, or None if it is too large or a line is not a strict event.

    One decoder call per block is a fifth faster than one per line, but cannot locate an error.
    """
    if len(block) > MAX_RECORD_BYTES:
        return None
    ignored_field_counts: Counter[IgnoredField] = Counter()
    try:
        events = decode_game_lines(block)
        games, rejections = convert_game_events(events, context.started_at, ignored_field_counts)
    except ValueError, RecursionError:
        return None
    if rejections or games.game_count != len(line_numbers):
        return None
    games.game_attributes["source_offset"] = line_numbers
    context.record_ignored_fields(ignored_field_counts)
    return games


def _read_multiline_json(context: ReadContext) -> Iterator[GameChunk]:
    numbered_objects = _iter_json_objects(context)
    while batch := list(islice(numbered_objects, ROWS_PER_CHUNK)):
        line_numbers, json_objects = zip(*batch, strict=True)
        has_references = _REFERENCE_KEY in b"".join(json_objects)
        yield _decode_chunk(context, json_objects, np.array(line_numbers), has_references)


def _iter_json_objects(context: ReadContext) -> Iterator[tuple[int, bytes]]:
    """Yield the number of the first line and the bytes of each object, which may span lines."""
    with context.source.open_text() as file:
        text = file.read()
    decoder, line_number, start, end = json.JSONDecoder(), 1, 0, 0
    while (separator := _OBJECT_SEPARATOR_PATTERN.match(text, end)) and separator.end() < len(text):
        line_number += text.count("\n", start, separator.end())
        start = separator.end()
        try:
            _, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{context.source.name}, line {line_number}: invalid JSON: {error}"
            ) from error
        yield line_number, text[start:end].encode(errors="surrogateescape")


def _decode_chunk(
    context: ReadContext,
    json_objects: Sequence[bytes],
    line_numbers: IntArray,
    has_references: bool,
) -> GameChunk:
    """Decode `json_objects` with the service's decoder, and leniently reparse rejected ones."""
    ignored_field_counts: Counter[IgnoredField] = Counter()
    games, rejections = decode_games(json_objects, context.started_at, ignored_field_counts)
    rejected_rows = (
        (rejection.input_index, (json_object, rejection))
        for rejection in rejections
        if (json_object := json_objects[rejection.input_index]).strip()
    )
    reparsed_chunks = context.parse_rows(
        rejected_rows,
        functools.partial(_parse_rejected_object, ignored_field_counts),
        get_line_number=line_numbers.item,
        build_chunk=functools.partial(
            ParsedChunk.from_parsed_games, ignored_field_counts=ignored_field_counts
        ),
    )
    chunk = _merge_by_source_offset([GameChunk.from_games(games), *reparsed_chunks])
    context.record_ignored_fields(ignored_field_counts)
    # Up to here, `source_offset` is an index into `json_objects`.
    source_offsets = chunk.games.game_attributes["source_offset"]
    if has_references:
        _set_reference_values(chunk, [json_objects[index] for index in source_offsets.tolist()])
    source_offsets[:] = line_numbers.take(source_offsets)
    return chunk


def _merge_by_source_offset(chunks: Sequence[GameChunk]) -> GameChunk:
    nonempty_chunks = [chunk for chunk in chunks if chunk.games.game_count]
    if len(nonempty_chunks) <= 1:
        return (nonempty_chunks or chunks)[0]
    merged_chunk = GameChunk.concatenate(nonempty_chunks)
    source_offsets = merged_chunk.games.game_attributes["source_offset"]
    return merged_chunk.take(source_offsets.argsort(kind="stable"))


def _parse_rejected_object(
    ignored_field_counts: Counter[IgnoredField], row: tuple[bytes, Rejection]
) -> ParsedGame:
    """Parse a lichess game, an event without `game_id`, or one whose ids are floats."""
    json_object, rejection = row
    if rejection.reason == Reason.TOO_LARGE:
        raise InvalidRowError(rejection.message)
    try:
        fields = _decode_fields_leniently(json_object.decode().lstrip("\ufeff"))
    except UnicodeDecodeError:
        raise InvalidRowError(INVALID_ENCODING_MESSAGE) from None
    except ValueError, RecursionError:
        raise InvalidRowError(rejection.message) from None
    if "createdAt" in fields and "finished_at" not in fields:
        game = msgspec.convert(fields, LichessGame).to_parsed_game()
    else:
        # The schema requires an id, so validate with a placeholder. The id is generated later.
        game = ParsedGame(convert_fields({"game_id": 0} | fields, GameFinished))
        if "game_id" not in fields:
            game.event.game_id = MISSING_GAME_ID
        ignored_field_counts.update(inspect_unknown_fields(fields))
    game.event.finished_at = normalize_timestamp(game.event.finished_at, "finished_at")
    return game


def _decode_fields_leniently(text: str) -> dict[str, Any]:
    """Decode a JSON object, dropping null fields and converting floats such as 2.0 to integers.

    Data frame libraries write missing fields and integers in those forms.

    >>> _decode_fields_leniently('{"pool": null, "ranks": [2.0, 1.0], "scores": [0.5, 3]}')
    {'ranks': [2, 1], 'scores': [0.5, 3]}
    """
    return {name: value for name, value in _decode_object(text).items() if value is not None}


def _set_reference_values(chunk: GameChunk, json_objects: Sequence[bytes]) -> None:
    references = list(map(_parse_reference, json_objects))
    set_reference_ratings(chunk, [reference.ratings or () for reference in references])
    expected_scores = np.array([reference.expected_score for reference in references], np.float64)
    side_offsets = chunk.games.side_offsets
    chunk.reference_values["expected"][side_offsets[:-1]] = np.where(
        np.diff(side_offsets) == 2, expected_scores, np.nan
    )


def _parse_reference(json_object: bytes) -> _Reference:
    # The service ignores `reference`, so a producer may use it for other data, of any type.
    with suppress(ValueError):
        return _decode_event_with_reference(json_object).reference or _Reference()
    return _Reference()
