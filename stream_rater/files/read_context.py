"""Logic that all game readers share: converting rows to chunks, and reporting skipped rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain, compress, islice
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from stream_rater.batches.game_decoder import build_game_batch, validate_games
from stream_rater.batches.game_event_decoder import IgnoredField
from stream_rater.errors import UserError
from stream_rater.events.game_finished import GameFinished
from stream_rater.files.game_chunk import GameChunk
from stream_rater.files.generated_ids import GameIdGenerator
from stream_rater.files.options import FileOptions
from stream_rater.files.row_errors import InvalidRowError, SkippedRow
from stream_rater.files.source import TextSource, is_valid_unicode

ROWS_PER_CHUNK = 1 << 10
"""Parsing is fastest when one chunk's Python objects fit in the CPU cache."""
MAX_REPORTED_INVALID_ROWS = 10
MISSING_GAME_ID = ""
INVALID_ENCODING_MESSAGE = (
    "the row is not valid UTF-8; pass the file's encoding, as in --encoding cp1252"
)


class ParsedGame(Struct, gc=False):
    """A game that has been parsed from one row, but not yet validated."""

    event: GameFinished
    reference_ratings: Sequence[float] = ()
    """Each side's pre-game rating in the file, or NaN if missing. Empty is the same as all NaN."""


class ParsedChunk(NamedTuple):
    """Parsed games as columns. Each game's `source_offset` is its index in the chunk."""

    chunk: GameChunk
    id_salts: Sequence[str]
    """One string per game, such as its tournament round, for the hash of a generated id."""

    @staticmethod
    def from_parsed_games(
        parsed_games: list[ParsedGame], ignored_field_counts: Counter[IgnoredField] | None = None
    ) -> ParsedChunk:
        events = [game.event for game in parsed_games]
        chunk = GameChunk.from_games(build_game_batch(events, ignored_field_counts))
        set_reference_ratings(chunk, [game.reference_ratings for game in parsed_games])
        return ParsedChunk(chunk, [""] * len(parsed_games))


class InvalidRowHandler:
    """Raises `UserError` for the first invalid row or, if `skip` is true, counts all of them."""

    def __init__(self, skip: bool) -> None:
        self.skipped_count = 0
        self._skip = skip
        self._notes: list[str] = []

    def handle_row(self, file_name: str, line_number: int, error_message: str) -> None:
        message = f"{file_name}, line {line_number}: {error_message}"
        if not self._skip:
            raise UserError(f"{message} (pass --skip-bad-rows to skip invalid rows)")
        self.skipped_count += 1
        if self.skipped_count <= MAX_REPORTED_INVALID_ROWS:
            self._notes.append(f"skipped {message}")

    def format_notes(self) -> list[str]:
        if unreported_count := self.skipped_count - len(self._notes):
            return [*self._notes, f"skipped {unreported_count:,} more invalid rows"]
        return self._notes.copy()


class ReadContext:
    """The state of reading one file: its source, its options, and the notes for the user."""

    def __init__(
        self, source: TextSource, options: FileOptions, invalid_row_handler: InvalidRowHandler
    ) -> None:
        self.source, self.options = source, options
        self.started_at = datetime.now(UTC)
        self.game_counts_by_note: Counter[str] = Counter()
        """The number of games that each note applies to."""
        self.file_notes: list[str] = []
        """Notes that apply to the entire file."""
        self._invalid_row_handler = invalid_row_handler
        self._id_generator = GameIdGenerator()

    def parse_rows[RawRow](
        self,
        rows: Iterable[tuple[int, RawRow]],
        parse_row: Callable[[RawRow], Any],
        get_line_number: Callable[[int], int] = int,
        build_chunk: Callable[[list[Any]], ParsedChunk] = ParsedChunk.from_parsed_games,
    ) -> Iterator[GameChunk]:
        """Parse and validate `rows`, and yield their games in chunks.

        Each of `rows` is `(row_number, row)`. The row number becomes the game's `source_offset`,
        and `get_line_number` converts it to a line number for messages. `build_chunk` converts a
        list of `parse_row`'s results to columns.

        `parse_row` raises `ValueError` for an invalid row, `SkippedRow` for a valid row that
        cannot be rated, and `UserError` for an error that only a CLI option can resolve.
        """
        rows = iter(rows)
        for first_row in rows:
            row_numbers, parsed_rows, row_errors = [], [], []
            for row_number, row in chain([first_row], islice(rows, ROWS_PER_CHUNK - 1)):
                try:
                    parsed_rows.append(parse_row(row))
                    row_numbers.append(row_number)
                except SkippedRow as reason:
                    self.game_counts_by_note[f"skipped: {reason}"] += 1
                except ValueError as error:
                    row_errors.append((row_number, str(error)))
                except UserError as error:
                    raise UserError(
                        f"{self.source.name}, line {get_line_number(row_number)}: {error}"
                    ) from error
            chunk = self._finalize_chunk(build_chunk(parsed_rows), row_numbers, row_errors)
            for row_number, message in sorted(row_errors):
                line_number = get_line_number(row_number)
                self._invalid_row_handler.handle_row(self.source.name, line_number, message)
            yield chunk

    def record_ignored_fields(self, counts: Counter[IgnoredField]) -> None:
        """Add a note for each near miss and each malformed field in `counts`."""
        for field, count in counts.items():
            if field.expected_name:
                subject = "entry" if field.is_malformed else "field"
                self.game_counts_by_note[f"with an ignored {subject}: {field.format_hint()}"] += (
                    count
                )

    def format_notes(self) -> list[str]:
        game_counts = self.game_counts_by_note.copy()
        game_counts["identical to an earlier game, read as a rematch"] = (
            self._id_generator.rematch_count
        )
        game_notes = [
            f"{_format_game_count(count)} {note}" for note, count in game_counts.items() if count
        ]
        return [f"{self.source.name}: {note}" for note in self.file_notes + game_notes]

    def _finalize_chunk(
        self, parsed_chunk: ParsedChunk, row_numbers: list[int], row_errors: list[tuple[int, str]]
    ) -> GameChunk:
        """Return the valid games with row numbers and ids. Append the rest to `row_errors`."""
        chunk, id_salts = parsed_chunk
        valid_games, rejections = validate_games(chunk.games, self.started_at)
        valid_indices = valid_games.game_attributes["source_offset"].copy()
        if rejections:
            row_errors += [
                (row_numbers[rejection.input_index], rejection.message) for rejection in rejections
            ]
            chunk = chunk.take(valid_indices)
            id_salts = [id_salts[index] for index in valid_indices]
        valid_row_numbers = np.array(row_numbers, np.int64).take(valid_indices)
        chunk.games.game_attributes["source_offset"] = valid_row_numbers
        return chunk._replace(games=self._id_generator.fill_missing_ids(chunk.games, id_salts))


def set_reference_ratings(
    chunk: GameChunk, ratings_by_game: Sequence[Sequence[float | None]]
) -> None:
    """Set the reference ratings of each game that has one value per side in `ratings_by_game`."""
    side_counts = np.diff(chunk.games.side_offsets)
    has_ratings = np.fromiter(map(len, ratings_by_game), np.int64, len(side_counts)) == side_counts
    ratings = list(chain.from_iterable(compress(ratings_by_game, has_ratings.tolist())))
    side_mask = has_ratings.repeat(side_counts)
    chunk.reference_values["rating"][side_mask] = np.array(ratings, np.float64)


def validate_text(text: str) -> str:
    """Return `text`, or raise `InvalidRowError` if it contains undecodable bytes."""
    if not (text.isascii() or is_valid_unicode(text)):
        raise InvalidRowError(INVALID_ENCODING_MESSAGE)
    return text


def _format_game_count(game_count: int) -> str:
    return "1 game" if game_count == 1 else f"{game_count:,} games"
