"""Reads PGN files from lichess, chess.com and tournaments. White is the first side."""

import functools
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from math import nan
from typing import NamedTuple, NoReturn

import numpy as np
from msgspec import Struct

from stream_rater.batches.game_batch import GAME_ATTRIBUTES_DTYPE, GameBatch
from stream_rater.batches.timestamp_column import build_timestamp_column
from stream_rater.columnar.string_array import StringArray
from stream_rater.events.game_finished import RANKS_BY_RESULT
from stream_rater.events.timestamps import validate_datetime
from stream_rater.files.chess_pools import (
    classify_time_control,
    get_chess_pool_name,
    infer_speed_from_event,
)
from stream_rater.files.game_chunk import GameChunk
from stream_rater.files.pgn_format.tag_scanner import TagValues, scan_pgn_tags
from stream_rater.files.read_context import (
    MISSING_GAME_ID,
    ParsedChunk,
    ReadContext,
    validate_text,
)
from stream_rater.files.row_errors import InvalidRowError, SkippedRow, quote_value

PGN_BLOCK_CHARACTERS = 1 << 18
"""A block of this size fits in the CPU cache."""
_TAG_NAMES = (
    "White", "Black", "Result", "Termination", "WhiteElo", "BlackElo",
    "GameId", "Link", "Site", "Event", "Round", "TimeControl", "Variant",
    "EndDate", "EndTime", "UTCDate", "UTCTime", "Date", "Time", "EventDate",
)  # fmt: skip
_RANKS_BY_PGN_RESULT = RANKS_BY_RESULT | dict.fromkeys(("½-½", "1/2"), RANKS_BY_RESULT["1/2-1/2"])
_SKIP_REASON_BY_RESULT = {"*": "unfinished"} | dict.fromkeys(
    ("+/-", "-/+", "-/-", "+--", "--+", "+:-", "-:+", "0-0", "1-0 ff", "0-1 ff"), "forfeited"
)
_PLACEHOLDER_NAMES = {"", "?", "-", "NN", "N.N.", "Anonymous", "BYE", "Bye", "bye"}
_GAME_URL_PATTERN = re.compile(
    r"chess\.(?:(?<=lichess\.)org/(\w{8})(?:\w{4})?\b|com/(?:\w+/)*?(\w+/\d+))"
)
_DATE_PATTERN = re.compile(r"(\d{4})(?:[-./](\d\d?|\?\??)(?:[-./](\d\d?|\?\??))?)?")
_TIME_PATTERN = re.compile(r"(\d\d?):(\d\d)(?::(\d\d))?(?: *(?:GMT|UTC|Z)? *([+-]\d\d:?\d\d)?)?")


class _PgnGame(Struct, gc=False):
    """The few fields that a chess game needs, which are cheaper to build than `GameFinished`."""

    game_id: str
    finished_at: datetime
    pool_name: str
    players: tuple[str, str]
    ranks: tuple[int, int]
    reference_ratings: tuple[float, float]
    """The `WhiteElo` and `BlackElo` tags. Evaluation compares the models with them."""
    is_rated: bool
    id_salt: str
    """The round, which is hashed into a generated id to distinguish otherwise equal games."""


class _PgnDate(NamedTuple):
    iso_date: str
    is_complete: bool
    """False if the month or the day is unknown, in which case `iso_date` has 01 for it."""


def read_pgn_games(context: ReadContext) -> Iterator[GameChunk]:
    rows = scan_pgn_tags(
        context.source.read_blocks(PGN_BLOCK_CHARACTERS), _TAG_NAMES, context.source.name
    )
    return context.parse_rows(
        rows, functools.partial(_parse_game, context), build_chunk=_build_chunk
    )


def _parse_game(context: ReadContext, tag_values: TagValues) -> _PgnGame:
    if tag_values is None:
        raise InvalidRowError('a tag must be a line of the form [Name "value"]')
    (
        white, black, result, termination, white_elo, black_elo,
        game_id, link, site, event_name, round_name, time_control, variant,
        end_date, end_time, utc_date, utc_time, date, time, event_date,
    ) = tag_values  # fmt: skip
    white, black = white.strip(), black.strip()
    validate_text(white + black + game_id)
    if result not in _RANKS_BY_PGN_RESULT or not white or not black:
        _raise_skipped_or_invalid(result, white, black)
    if "abandoned" in termination.lower() or termination == "Unterminated":
        raise SkippedRow("unfinished" if termination == "Unterminated" else "abandoned")
    if white in _PLACEHOLDER_NAMES or black in _PLACEHOLDER_NAMES:
        raise SkippedRow("unnamed player")
    pool_name, is_casual = _classify_event(
        event_name, time_control, variant, "chess.com" in site.lower()
    )
    timestamp = None
    if end_date and (parsed_date := _parse_date(end_date)):
        timestamp = _combine_date_and_time(parsed_date.iso_date, end_time)
    if timestamp is None:
        timestamp, is_date_complete = _parse_start_timestamp(
            utc_date, utc_time, date, time, event_date
        )
        if not is_date_complete:
            context.game_counts_by_note["with a partial date, read as the earliest day"] += 1
    game_id = game_id or _extract_game_id(link or site)
    return _PgnGame(
        game_id,
        timestamp,
        pool_name,
        (white, black),
        _RANKS_BY_PGN_RESULT[result],
        (_parse_rating(white_elo), _parse_rating(black_elo)),
        not (is_casual and "lichess" in site),
        "" if game_id else validate_text(round_name),
    )


def _build_chunk(games: list[_PgnGame]) -> ParsedChunk:
    game_attributes = np.zeros(len(games), GAME_ATTRIBUTES_DTYPE)  # `neutral` stays false.
    game_attributes["finished_at"] = build_timestamp_column([game.finished_at for game in games])
    game_attributes["rated"] = [game.is_rated for game in games]
    game_attributes["source_offset"] = np.arange(len(games))
    batch = GameBatch.from_duels(
        StringArray.from_strings([game.game_id for game in games]),
        StringArray.from_strings([game.pool_name for game in games]),
        game_attributes,
        StringArray.from_strings([player for game in games for player in game.players]),
        np.array([rank for game in games for rank in game.ranks], np.int64),
    )
    chunk = GameChunk.from_games(batch)
    chunk.reference_values["rating"] = [
        rating for game in games for rating in game.reference_ratings
    ]
    return ParsedChunk(chunk, [game.id_salt for game in games])


@functools.lru_cache(maxsize=4096)
def _classify_event(
    event_name: str, time_control: str, variant: str, on_chess_com: bool
) -> tuple[str, bool]:
    """Return the pool name, and whether `event_name` marks the game as casual."""
    speed = classify_time_control(time_control, on_chess_com) or infer_speed_from_event(event_name)
    return get_chess_pool_name(speed, variant), event_name.startswith(("Casual ", "casual "))


def _raise_skipped_or_invalid(result: str, white: str, black: str) -> NoReturn:
    """Raise `SkippedRow` for an unfinished or forfeited game, or else `InvalidRowError`."""
    if result in _SKIP_REASON_BY_RESULT:
        raise SkippedRow(_SKIP_REASON_BY_RESULT[result])
    for tag_name, value in (("White", white), ("Black", black), ("Result", result)):
        if not value:
            raise InvalidRowError(f"the game has no {tag_name} tag")
    raise InvalidRowError(f"the Result {quote_value(result)} is not 1-0, 0-1, 1/2-1/2 or *")


def _extract_game_id(url: str) -> str:
    """Return the id in the URL of a lichess or chess.com game, or else `MISSING_GAME_ID`.

    >>> _extract_game_id("https://lichess.org/a1b2c3d4")
    'a1b2c3d4'
    >>> _extract_game_id("https://www.chess.com/game/live/77")
    'live/77'
    """
    match = _GAME_URL_PATTERN.search(url)
    # A longer lichess URL identifies a broadcast or a study, which contains many games.
    if not match or (match[1] and not url.endswith((match[0], "/white", "/black"))):
        return MISSING_GAME_ID
    return match[1] or match[2]


@functools.lru_cache(maxsize=256)  # Games of one round, or on a busy server, share start times.
def _parse_start_timestamp(
    utc_date: str, utc_time: str, date: str, time: str, event_date: str
) -> tuple[datetime, bool]:
    """Return the game's start timestamp, and whether its date is complete.

    Uses the first of `utc_date`, `date` and `event_date` that has a year.
    """
    for date_text, time_text in ((utc_date, utc_time), (date, time), (event_date, "")):
        if date_text and (parsed_date := _parse_date(date_text)):
            iso_date, is_complete = parsed_date
            timestamp = _combine_date_and_time(iso_date, time_text)
            return timestamp or datetime.fromisoformat(f"{iso_date}T00Z"), is_complete
    raise InvalidRowError("the game has no date; UTCDate, Date or EventDate must have a year")


@functools.lru_cache(maxsize=4096)
def _parse_date(text: str) -> _PgnDate | None:
    """Parse a PGN date. Return None if its year is unknown.

    >>> _parse_date("1858.??.??"), _parse_date("????.??.??")
    (_PgnDate(iso_date='1858-01-01', is_complete=False), None)
    >>> _parse_date("2012.06.20")
    _PgnDate(iso_date='2012-06-20', is_complete=True)
    """
    if not text.strip(" ?.") or text.startswith("?"):
        return None
    try:
        parts = _DATE_PATTERN.fullmatch(text.strip()).groups("?")  # type: ignore[union-attr]
        year, month, day = (int(part) if part.isdigit() else 0 for part in parts)
        midnight = datetime(year, month or 1, day or 1, tzinfo=UTC)
    except AttributeError, ValueError:
        raise InvalidRowError(
            f"the date {quote_value(text)} is not a valid date of the form YYYY.MM.DD"
        ) from None
    # Chess programs write 00:00:00 for an unknown time, so a PGN's midnight is not a default value.
    validate_datetime(midnight, has_time_of_day=False)
    return _PgnDate(midnight.date().isoformat(), bool(month and day))


def _combine_date_and_time(iso_date: str, time_text: str) -> datetime | None:
    """Return the timestamp, or None if `time_text` is empty or has an unsupported format.

    A time without an offset is in UTC. Abbreviations such as PST are ambiguous, and unsupported.
    """
    if len(time_text) == 8 and time_text[2] == time_text[5] == ":":
        return datetime.fromisoformat(f"{iso_date}T{time_text}Z")
    if not (time_text and (match := _TIME_PATTERN.fullmatch(time_text))):
        return None
    iso_time = f"{match[1]:0>2}:{match[2]}:{match[3] or '00'}"
    return datetime.fromisoformat(f"{iso_date}T{iso_time}{match[4] or 'Z'}")


@functools.lru_cache(maxsize=8192)
def _parse_rating(text: str) -> float:
    """Return the rating, or NaN if `text` is not a positive integer of at most four digits."""
    return float(text) if text.isdecimal() and len(text) <= 4 and int(text) else nan
