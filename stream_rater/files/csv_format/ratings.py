"""Reads another system's ratings from a CSV file, validating every row before any is imported.

Each row becomes a `LadderRow`, which is the public schema of one player in an import command.
A role is the meaning of a column, such as "rating".
"""

import functools
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec

from stream_rater.errors import UserError
from stream_rater.events.commands import (
    DEFAULT_IMPORTED_GAME_COUNT,
    MAX_COMMAND_BYTES,
    MAX_COMMAND_ITEMS,
    MAX_DEVIATION,
    MAX_GAMES_PLAYED,
    LadderRow,
)
from stream_rater.events.game_finished import MAX_CLOCK_SKEW
from stream_rater.events.rating_range import MAX_INPUT_RATING
from stream_rater.events.timestamps import validate_datetime
from stream_rater.files.csv_format.dates import DateParser
from stream_rater.files.csv_format.numbers import MISSING_VALUE_MARKERS, parse_number
from stream_rater.files.csv_format.table import ROUNDED_ID_PATTERN, SUMMARY_ROW_PATTERN, CsvTable
from stream_rater.files.options import DecimalMark, FileOptions
from stream_rater.files.row_errors import InvalidRowError, quote_value
from stream_rater.files.similar_names import normalize_name
from stream_rater.files.source import TextSource, is_valid_unicode

IMPORT_COLUMN_ALIASES = {
    "player": ("playerid", "playername", "id", "user", "userid", "username", "name"),
    "rating": ("elo", "elorating", "mmr", "glicko", "glicko2"),
    "deviation": ("rd", "ratingdeviation"),
    "games": ("gamesplayed", "played", "matches", "matchesplayed", "gamecount"),
    "peak": ("peakrating", "highest", "highestrating", "best", "bestrating", "maxrating"),
    "last-game": ("lastgameat", "lastgamedate", "lastplayed", "lastplayedat", "lastmatch"),
}
"""For each role, the normalized column names that match if no column has the role's own name."""
REQUIRED_IMPORT_COLUMNS = ("player", "rating")
MAX_REPORTED_ROW_ERRORS = 10
_MAX_CHUNK_BYTES = MAX_COMMAND_BYTES - 50_000  # The rest is for the command's other fields.
# Matches an integer, or a number whose point cannot be a thousands separator.
_UNAMBIGUOUS_NUMBER_PATTERN = re.compile(r"\d{1,6}|\d{4,6}\.\d+|\d{1,3}\.(\d\d?|\d{4,})", re.ASCII)
# Matches a point or comma that cannot be a thousands separator.
_DECIMAL_MARK_PATTERN = re.compile(r"\d{4}([.,])\d|\d([.,])(?:\d\d?|\d{4,})$", re.ASCII)
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f]")


@dataclass
class RatingImport:
    """The valid rows of a ratings file, in chunks of one command each, and their statistics."""

    column_name_by_role: dict[str, str]
    """The column name of each role that the file has."""
    unused_columns: list[str]
    player_count: int = 0
    min_rating: float = MAX_INPUT_RATING
    max_rating: float = -MAX_INPUT_RATING
    invalid_row_count: int = 0
    row_errors: list[str] = field(default_factory=list)
    """The error messages of the first `MAX_REPORTED_ROW_ERRORS` invalid rows."""
    summary_line_numbers: list[int] = field(default_factory=list)
    """The lines that contain a total or an average."""
    _rating_sum: float = 0
    _encoded_chunks: list[list[bytes]] = field(default_factory=list)
    _remaining_chunk_bytes: int = 0

    def add_row(self, row: LadderRow) -> None:
        encoded_row = msgspec.json.encode(row)
        if (
            len(encoded_row) >= self._remaining_chunk_bytes
            or len(self._encoded_chunks[-1]) == MAX_COMMAND_ITEMS
        ):
            self._encoded_chunks.append([])
            self._remaining_chunk_bytes = _MAX_CHUNK_BYTES
        self._encoded_chunks[-1].append(encoded_row)
        self._remaining_chunk_bytes -= len(encoded_row) + 1  # Includes the separating comma.
        self.player_count += 1
        self._rating_sum += row.rating
        self.min_rating = min(self.min_rating, row.rating)
        self.max_rating = max(self.max_rating, row.rating)

    def is_summary_row(self, row: LadderRow) -> bool:
        """Return whether `row` has a label such as "Total", and the sum or mean of earlier rows.

        The label alone is not sufficient, because a player may be named "Total".
        """
        if not (self.player_count and SUMMARY_ROW_PATTERN.fullmatch(str(row.player).rstrip(":"))):
            return False
        aggregates = self._rating_sum, self._rating_sum / self.player_count
        # The tolerance allows for a value that was rounded to an integer.
        return any(abs(row.rating - aggregate) <= 0.5 for aggregate in aggregates)

    def iter_chunks(self) -> Iterator[list[LadderRow]]:
        """Yield the rows in chunks that each fit in one command."""
        return map(_decode_chunk, self._encoded_chunks)

    def format_notes(self) -> Iterator[str]:
        """Yield lines that describe the column mapping and the skipped rows."""
        yield "columns: " + ", ".join(
            f"{role}={name}" for role, name in self.column_name_by_role.items()
        )
        if self.unused_columns:
            yield f"columns not used: {', '.join(self.unused_columns)}"
        for line_number in self.summary_line_numbers:
            yield f"skipped the summary row on line {line_number}"
        if self.invalid_row_count:
            yield f"invalid rows skipped: {self.invalid_row_count:,}"
            yield from (f"  {message}" for message in self.row_errors)

    def compute_digest(self) -> str:
        """Return a hash of the parsed rows, which does not depend on the file's formatting."""
        digest = hashlib.sha256()
        for encoded_chunk in self._encoded_chunks:
            digest.update(b"".join(encoded_chunk))
        return digest.hexdigest()[:16]


def read_rating_import(source: TextSource, options: FileOptions) -> RatingImport:
    """Read and validate all rows of `source`.

    Raises `UserError` if a column is missing or ambiguous, if the file has no players, or if a
    row is invalid and `options.skip_bad_rows` is not set.
    """
    if unknown_roles := options.columns.keys() - IMPORT_COLUMN_ALIASES.keys():
        raise UserError(
            f"--column: unknown role {min(unknown_roles)!r}; "
            f"expected one of {', '.join(IMPORT_COLUMN_ALIASES)}"
        )

    def is_header(row: Sequence[str]) -> bool:
        return all(_find_columns(row, role, options.columns) for role in REQUIRED_IMPORT_COLUMNS)

    table = CsvTable(source, is_header)
    index_by_role = _map_columns(source.name, table.header, options.columns)
    rating_import = RatingImport(
        column_name_by_role={role: table.header[index] for role, index in index_by_role.items()},
        unused_columns=[
            name
            for index, name in enumerate(table.header)
            if name and index not in index_by_role.values()
        ],
    )
    row_parser = _RatingRowParser(table, index_by_role, options)
    line_number_by_player: dict[str | int, int] = {}
    for line_number, cells in table.iter_rows():
        try:
            row = row_parser.parse_row(table.pad_row(cells))
            if rating_import.is_summary_row(row):
                rating_import.summary_line_numbers.append(line_number)
                continue
            first_line_number = line_number_by_player.setdefault(row.player, line_number)
            if first_line_number != line_number:
                raise InvalidRowError(f"player {row.player!r} is also on line {first_line_number}")
            rating_import.add_row(row)
        except ValueError as error:
            rating_import.invalid_row_count += 1
            if len(rating_import.row_errors) < MAX_REPORTED_ROW_ERRORS:
                rating_import.row_errors.append(f"line {line_number}: {error}")
        except UserError as error:
            raise UserError(f"{source.name}, line {line_number}: {error}") from error
    if rating_import.invalid_row_count and not options.skip_bad_rows:
        raise UserError(
            f"{source.name} has invalid rows ({rating_import.invalid_row_count:,}), so nothing was "
            "imported; correct them, or pass --skip-bad-rows\n  "
            + "\n  ".join(rating_import.row_errors)
        )
    if not rating_import.player_count:
        raise UserError(f"{source.name} has no players")
    return rating_import


def _decode_chunk(encoded_chunk: list[bytes]) -> list[LadderRow]:
    return msgspec.json.decode(b"[%b]" % b",".join(encoded_chunk), type=list[LadderRow])


def _map_columns(
    file_name: str, header: list[str], overrides: Mapping[str, Sequence[str]]
) -> dict[str, int]:
    """Return the column index of each role in `header`. `overrides` comes from `--column`."""
    index_by_role = {}
    for role in IMPORT_COLUMN_ALIASES:
        indices = _find_columns(header, role, overrides)
        if len(indices) == 1:
            index_by_role[role] = indices[0]
        elif indices or role in REQUIRED_IMPORT_COLUMNS or overrides.get(role):
            names = ", ".join(repr(header[index]) for index in indices or range(len(header)))
            raise UserError(
                f"{file_name} has {'several columns' if indices else 'no column'} for `{role}` "
                f"among {names}; select one with --column {role}=NAME"
            )
    return index_by_role


def _find_columns(
    header: Sequence[str], role: str, overrides: Mapping[str, Sequence[str]]
) -> list[int]:
    """Return the indices of all columns in `header` that match `role`."""
    column_names = list(map(normalize_name, header))
    default_names = [role] if normalize_name(role) in column_names else IMPORT_COLUMN_ALIASES[role]
    accepted_names = set(map(normalize_name, overrides.get(role, default_names)))
    return [index for index, name in enumerate(column_names) if name in accepted_names]


class _RatingRowParser:
    def __init__(
        self, table: CsvTable, index_by_role: dict[str, int], options: FileOptions
    ) -> None:
        self._table, self._index_by_role, self._options = table, index_by_role, options
        self._date_parser = DateParser(
            options.date_order, options.timezone, lambda: self._read_columns("last-game")
        )
        self._max_timestamp = datetime.now(UTC) + MAX_CLOCK_SKEW

    def parse_row(self, cells: list[str]) -> LadderRow:
        """Parse one row. Raises `ValueError` if it is invalid, and `UserError` if ambiguous."""
        player_id = cells[self._index_by_role["player"]]
        if not player_id:
            raise InvalidRowError("the player id is empty")
        if not is_valid_unicode(player_id):
            raise InvalidRowError("the player id has undecodable bytes; pass --encoding")
        if _CONTROL_CHARACTER_PATTERN.search(player_id):
            raise InvalidRowError(f"the player id {quote_value(player_id)} has a control character")
        # A spreadsheet exports a long numeric id in scientific notation, which loses digits.
        if ROUNDED_ID_PATTERN.fullmatch(player_id):
            raise InvalidRowError(
                f"a spreadsheet has rounded the id to {player_id!r}; export ids as text"
            )
        if (rating := self._parse_number(cells, "rating", MAX_INPUT_RATING)) is None:
            raise InvalidRowError("the rating is missing")
        deviation = self._parse_number(cells, "deviation", MAX_DEVIATION)
        if deviation is not None and deviation <= 0:
            raise InvalidRowError(f"the deviation must be above 0 or empty, got {deviation:g}")
        game_count = self._parse_number(cells, "games", MAX_GAMES_PLAYED)
        if game_count is not None and (game_count < 0 or not game_count.is_integer()):
            raise InvalidRowError(
                f"the game count must be a non-negative integer, got {game_count:g}"
            )
        game_count = DEFAULT_IMPORTED_GAME_COUNT if game_count is None else int(game_count)
        peak_rating = self._parse_number(cells, "peak", MAX_INPUT_RATING)
        last_game_at = self._parse_last_game_timestamp(cells)
        return LadderRow(player_id, rating, deviation, game_count, peak_rating, last_game_at)

    def _parse_number(self, cells: list[str], role: str, max_magnitude: float) -> float | None:
        if role not in self._index_by_role:
            return None
        cell = cells[self._index_by_role[role]]
        # This fast path also avoids the extra pass over the file that infers the decimal mark.
        if _UNAMBIGUOUS_NUMBER_PATTERN.fullmatch(cell) and (number := float(cell)) <= max_magnitude:
            return number
        return parse_number(cell, self._decimal_mark, max_magnitude)

    def _parse_last_game_timestamp(self, cells: list[str]) -> datetime | None:
        index = self._index_by_role.get("last-game")
        if index is None or cells[index].lower() in MISSING_VALUE_MARKERS:
            return None
        if (timestamp := self._date_parser.parse_timestamp(cells[index])) > self._max_timestamp:
            raise InvalidRowError(f"the last game's date {cells[index]!r} is in the future")
        return validate_datetime(timestamp)

    @functools.cached_property
    def _decimal_mark(self) -> DecimalMark | None:
        """The `--decimal-mark` option, or else the mark of the first unambiguous fraction."""
        if self._options.decimal_mark:
            return self._options.decimal_mark
        for cell in self._read_columns("rating", "deviation", "peak"):
            if match := _DECIMAL_MARK_PATTERN.search(cell):
                return "point" if "." in match.groups() else "comma"
        return None

    def _read_columns(self, *roles: str) -> Iterator[str]:
        """Yield the cells of `roles`, row by row, in a separate pass over the file."""
        indices = [self._index_by_role[role] for role in roles if role in self._index_by_role]
        for _, cells in self._table.iter_rows(suppress_progress=True):
            yield from (cells[index] for index in indices if index < len(cells))
