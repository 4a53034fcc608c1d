"""Every reader of a timestamp applies the same rule."""

import json
from datetime import UTC, datetime

import msgspec
import pytest

from stream_rater import Rater, UserError
from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_encoder import encode_games
from stream_rater.cli.commands.resend import _parse_since_option
from stream_rater.engine.entries import CommandEntry, ControlEntry
from stream_rater.events.commands import VoidGames, decode_command
from stream_rater.events.timestamps import EPOCH, to_datetime
from stream_rater.files.csv_format.dates import DateParser
from stream_rater.files.loader import load_dataset
from stream_rater.files.options import FileOptions
from tests.support.event_factories import make_duel

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
COMMAND = {"command_id": "c1", "pool": "blitz", "asked_by": "support", "why": "a test"}


def decode_command_fields(**fields):
    return decode_command(json.dumps(COMMAND | fields).encode())


def read_game_timestamp(value, _):
    values = [json.dumps(game).encode() for game in (make_duel(), make_duel(finished_at=value))]
    games, rejections = decode_games(values)
    if rejections:
        assert [(index, reason) for index, reason, _ in rejections] == [(1, "invalid")]
        raise UserError(rejections[0].message)
    return to_datetime(games.game_attributes["finished_at"][1])


def read_file_timestamp(text, path):
    path.write_text(text)
    rater = Rater()
    rater.rate_files(path)
    return rater.table()[0].last_game_at


def read_json_timestamp(value, directory):
    return read_file_timestamp(json.dumps(make_duel(finished_at=value)), directory / "games.jsonl")


def read_json_timestamp_without_id(value, directory):
    game = {"finished_at": value, "players": ["ana", "bo"], "result": "1-0"}
    return read_file_timestamp(json.dumps(game), directory / "games.jsonl")


def read_import_timestamp(value, _):
    row = {"player": "ana", "rating": 1500, "last_game_at": value}
    return decode_command_fields(type="import", players=[row]).players[0].last_game_at


READERS = {
    "game": read_game_timestamp,
    "void-since": lambda value, _: decode_command_fields(type="void", since=value).since,
    "void-until": lambda value, _: (
        decode_command_fields(type="void", since="1500-01-01T00:00:00Z", until=value).until
    ),
    "ban": lambda value, _: decode_command_fields(type="ban", player="ana", since=value).since,
    "import": read_import_timestamp,
    "python-api": lambda value, _: Rater().rate([make_duel(finished_at=value)])[0].finished_at,
    "json-file": read_json_timestamp,
    "json-file-without-id": read_json_timestamp_without_id,
    "resend-option": lambda value, _: datetime.fromtimestamp(_parse_since_option(str(value)), UTC),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1772366400, NOON),
        (1772366400.123, NOON.replace(microsecond=123_000)),
        (1772366400.123456, NOON.replace(microsecond=123_456)),
        (1772366400123, NOON.replace(microsecond=123_000)),
        ("1772366400", NOON),
        ("1772366400123", NOON.replace(microsecond=123_000)),
        (100_000_000, datetime(1973, 3, 3, 9, 46, 40, tzinfo=UTC)),
        (31_536_000_000, datetime(1971, 1, 1, tzinfo=UTC)),
        (-63_158_400_000, datetime(1968, 1, 1, tzinfo=UTC)),
        (-3_063_744_000_000, datetime(1872, 11, 30, tzinfo=UTC)),
        ("2026-03-01 13:00:00+01", NOON),
        ("2026-03-01 07:00:00.25-05", NOON.replace(microsecond=250_000)),
        ("2026-03-01 17:30:00+05:30", NOON),
        ("2026-03-01 12:00:00 UTC", NOON),
        ("1872-11-30 00:53:28+00:53:28", datetime(1872, 11, 30, tzinfo=UTC)),
        ("1900-01-01T00:00:00Z", datetime(1900, 1, 1, tzinfo=UTC)),
        ("1970-01-19T14:30:00Z", datetime(1970, 1, 19, 14, 30, tzinfo=UTC)),
    ],
)
def test_plausible_timestamp_is_read_as_intended(reader, value, expected, tmp_path):
    assert READERS[reader](value, tmp_path) == expected


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("value", "expected_cause"),
    [
        (0, "0 is the default of an unset time"),
        ("0", "0 is the default of an unset time"),
        (86_400, "would be in 1970"),
        (17_723_664_000, "would be in 1970"),
        (-1, "would be in 1969"),
        (-(2**31), "would be in 1969"),
        (20260301, "digits of a calendar date"),
        (1772366400123456, "microseconds"),
        (1772366400123456789, "nanoseconds"),
        (-62135596800, "zero or minimum time"),
        (-62135596800000, "zero or minimum time"),
        (-(2**63), "zero or minimum time"),
        (-11644473600000, "zero time of Windows"),
        ("0001-01-01T00:00:00Z", "zero or minimum time"),
        ("0001-01-01T00:00:00+10:00", "zero or minimum time"),
        ("0001-01-01 00:00:00+00", "zero or minimum time"),
        ("1970-01-01T00:00:00Z", "Unix epoch"),
        ("1969-12-31T19:00:00-05:00", "Unix epoch"),
        ("1601-01-01T00:00:00Z", "zero time of Windows"),
        ("1677-09-21T00:12:43.145224Z", "minimum 64-bit"),
        ("1970-01-21T12:19:26.400Z", "converted as milliseconds"),
        ("2026-03-01 12:00:00", "timezone"),
        ("null", "RFC3339"),
        ("", "RFC3339"),
    ],
)
def test_implausible_timestamp_is_rejected_with_cause(reader, value, expected_cause, tmp_path):
    with pytest.raises((UserError, msgspec.ValidationError), match=expected_cause):
        READERS[reader](value, tmp_path)


def test_calendar_digits_as_upper_bound_are_rejected():
    """As milliseconds they are in the year 2612, so the range would include every later game."""
    with pytest.raises(msgspec.ValidationError, match=r"`until`: .* digits of a calendar date"):
        decode_command_fields(type="void", since=1772366400, until=20260301130000)


@pytest.mark.parametrize(
    ("text", "expected_cause"),
    [
        ("0", "unset time"),
        ("1772366400123456", "microseconds"),
        ("-62135596800", "zero or minimum time"),
        ("0001-01-01", "zero or minimum time"),
        ("1970-01-01T00:00:00Z", "Unix epoch"),
    ],
)
def test_implausible_csv_date_is_rejected_with_cause(text, expected_cause):
    with pytest.raises(ValueError, match=expected_cause):
        DateParser().parse_timestamp(text)


def make_pgn(date):
    return f'[White "ana"]\n[Black "bo"]\n[Result "1-0"]\n[Date "{date}"]\n\n1-0\n'


def test_zero_time_in_pgn_is_rejected(tmp_path):
    with pytest.raises(UserError, match="zero or minimum time"):
        read_file_timestamp(make_pgn("0001.01.01"), tmp_path / "games.pgn")


@pytest.mark.parametrize(
    ("file_name", "text", "columns"),
    [
        ("games.pgn", make_pgn("1970.??.??"), {}),
        ("games.csv", "date,winner,loser\n1970-01-01,ana,bo\n", {}),
        ("games.csv", "winner,loser\nana,bo\n", {"date": []}),
    ],
)
def test_file_game_at_unix_epoch_can_be_published_and_predicted(file_name, text, columns, tmp_path):
    (path := tmp_path / file_name).write_text(text)
    options = FileOptions(columns=columns)
    (chunk,) = load_dataset([path], options)
    games, rejections = decode_games(encode_games(chunk.games).to_byte_strings())
    assert (games.game_attributes["finished_at"].tolist(), rejections) == ([0], [])
    rater = Rater()
    rater.rate_files(path, options=options)
    assert rater.predict("ana", "bo") > 0.5


@pytest.mark.parametrize("since", [EPOCH, EPOCH.replace(day=21, second=26), EPOCH.replace(year=2)])
def test_stored_command_decodes_timestamp_that_input_validation_rejects(since):
    stored = msgspec.msgpack.encode(CommandEntry(VoidGames(**COMMAND, since=since), 0))
    assert msgspec.msgpack.decode(stored, type=ControlEntry).command.since == since
