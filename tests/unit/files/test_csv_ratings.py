"""Reading a rating import from a CSV file."""

import gzip
from datetime import UTC, datetime

import msgspec
import pytest

from stream_rater.errors import UserError
from stream_rater.events.commands import ImportPlayers, LadderRow, decode_command
from stream_rater.files.csv_format.ratings import read_rating_import
from stream_rater.files.options import FileOptions
from stream_rater.files.source import open_source

CANONICAL_CSV = """player,rating,deviation,games,peak,last_game
Åsa,1523.5,61.25,1200,1700,2024-02-13
007,987.654,,3,,2024-03-01
"""
EXPECTED_ROWS = [
    LadderRow("Åsa", 1523.5, 61.25, 1200, 1700.0, datetime(2024, 2, 13, tzinfo=UTC)),
    LadderRow("007", 987.654, None, 3, None, datetime(2024, 3, 1, tzinfo=UTC)),
]
EUROPEAN_CSV = """Club ratings\r
\r
Rank;Name;Elo;RD;Games played;Peak rating;Last played\r
1; Åsa ;1.523,5;61,25;1.200;1700;13.02.2024\r
;;;;;;\r
2;007;987,654;N/A;3;;01.03.2024\r
"""


@pytest.fixture
def read_ratings(tmp_path):
    def read_ratings(content, **options):
        path = tmp_path / "ratings.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_source(path) as source:
            return read_rating_import(source, FileOptions(**options))

    return read_ratings


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_CSV,
        CANONICAL_CSV.encode("utf-8-sig"),
        CANONICAL_CSV.replace(",", "\t").encode("utf-16"),
        gzip.compress(CANONICAL_CSV.encode()),
        EUROPEAN_CSV,
        CANONICAL_CSV + "Total,2511.15,,1203,,\nAverage:,1256,,,,\n",
    ],
    ids=["canonical", "utf-8 bom", "utf-16 with tabs", "gzip", "european locale", "summary rows"],
)
def test_csv_format_variants_give_same_rows_and_digest(read_ratings, content):
    rating_import = read_ratings(content)
    assert list(rating_import.iter_chunks()) == [EXPECTED_ROWS]
    assert (
        rating_import.compute_digest()
        == read_ratings(CANONICAL_CSV).compute_digest()
        != read_ratings(CANONICAL_CSV.replace("1700", "1701")).compute_digest()
    )


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("", "has no CSV header"),
        ("player,rating\n", "has no players"),
        ("player,points\nana,5", "no column for `rating` among 'player', 'points'"),
        ("id,name,rating\n1,ana,5", "several columns for `player`"),
        ("player,rating\nana,1\nbo,2\nana,3", "line 4: player 'ana' is also on line 2"),
        ("player,rating\nana,", "line 2: the rating is missing"),
        ("player,rating\n,1500", "line 2: the player id is empty"),
        ("player,rating\nana,inf", "cannot read 'inf'"),
        ("player,rating\nana,100001", "maximum magnitude of 100,000"),
        ("player,rating\nLee, Ana,1500", "needs quotes"),
        ("player,rating\n7.65612E+16,1500", "rounded the id"),
        ("player,rating\nana\0\0,1500", "has a control character"),
        (f"player,rating\n{'x' * 257},1500", "more than 256 characters"),
        ("player,rating\nÅsa,1500".encode("cp1252"), "--encoding"),
        ("player,rating,rd\nana,1500,0", "above 0"),
        ("player,rating,rd\nana,1500,20000", "maximum magnitude of 10,000"),
        ("player,rating,games\nana,1500,2.5", "game count must be a non-negative integer"),
        ("player;rating\nana;1,500", "line 2: the number '1,500' could be"),
        ("player,rating,last_game\nana,1500,01/02/2024", "--date-order"),
        ("player,rating,last_game\nana,1500,2999-01-01", "in the future"),
    ],
)
def test_invalid_or_ambiguous_file_raises_specific_error(read_ratings, content, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        read_ratings(content)


def test_player_named_total_is_not_skipped_as_summary_row(read_ratings):
    assert read_ratings(CANONICAL_CSV + "Total,1400").player_count == 3


def test_column_overrides_and_skip_bad_rows_are_applied(read_ratings):
    content = "id,name,points\n1,ana,1500\n2,bo,unrated"
    rating_import = read_ratings(
        content, columns={"player": ["ID"], "rating": ["points"]}, skip_bad_rows=True
    )
    assert list(rating_import.iter_chunks()) == [[LadderRow("1", 1500.0)]]
    assert (rating_import.invalid_row_count, rating_import.unused_columns) == (1, ["name"])


# Both cases need three commands: the first by the item limit, the second by the byte limit.
@pytest.mark.parametrize(("player_count", "id_prefix"), [(25_000, ""), (3000, "鈴" * 250)])
def test_chunks_fit_in_commands_with_maximum_length_fields(read_ratings, player_count, id_prefix):
    rating_import = read_ratings(
        "player,rating\n" + "".join(f"{id_prefix}{index},1500\n" for index in range(player_count))
    )
    # JSON escapes NUL as six bytes, the most for any character.
    longest_fields = dict.fromkeys(("command_id", "pool", "asked_by"), "\0" * 256)
    longest_fields["why"] = "\0" * 2000
    commands = [
        decode_command(msgspec.json.encode(ImportPlayers(players=chunk, **longest_fields)))
        for chunk in rating_import.iter_chunks()
    ]
    assert (len(commands), sum(len(command.players) for command in commands)) == (3, player_count)
