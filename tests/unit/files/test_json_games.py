"""Reading games from JSON, JSON Lines and lichess API exports."""

import gzip
import json
import random
from compression import zstd

import pytest

from stream_rater.errors import UserError
from stream_rater.files import dataset
from stream_rater.files.json_format import games as json_games
from tests.support.event_factories import make_duel

GAMES = [
    {
        "game_id": "g1",
        "finished_at": "1969-03-01T12:00:00.250000Z",
        "pool": "blitz",
        "players": ["ana", "zoë"],
        "result": "1-0",
        "neutral": False,
    },
    {
        "game_id": "g2",
        "finished_at": "2026-03-01T12:05:00Z",
        "pool": "duos",
        "teams": [["ana", "bo"], ["cy"], ["di"]],
        "ranks": [2, 1, 2],
        "scores": [3, 10.5, 3],
        "prior_ratings": {"cy": 1800},
        "shares": {"bo": 0.5},
        "rated": False,
        "rate_if_late": True,
    },
]


def to_json_lines(games):
    return "".join(json.dumps(game, ensure_ascii=False) + "\n" for game in games)


def make_blitz_duel(game_number, seconds=0):
    fields = {"seconds": seconds, "pool": "blitz", "neutral": False}
    return make_duel(f"g{game_number}", "ana", "zoë", **fields)


CANONICAL_JSON_LINES = to_json_lines(GAMES)
EQUIVALENT_FILES = {
    "plain": CANONICAL_JSON_LINES,
    "newest first": to_json_lines(GAMES[::-1]),
    "bom and crlf": "\ufeff" + CANONICAL_JSON_LINES.replace("\n", "\r\n"),
    "utf-16": CANONICAL_JSON_LINES.encode("utf-16"),
    "blank lines, no last newline": "\n" + CANONICAL_JSON_LINES.replace("\n", "\n \n").rstrip(),
    "gzip": gzip.compress(CANONICAL_JSON_LINES.encode()),
    "zstd, two frames": b"".join(zstd.compress(to_json_lines([game]).encode()) for game in GAMES),
    "array": json.dumps(GAMES),
    "indented": "\n".join(json.dumps(game, indent=2) for game in GAMES),
}


@pytest.mark.parametrize("content", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_json_format_variants_preserve_every_field(read_games, content):
    assert read_games(content) == GAMES


@pytest.mark.parametrize(
    ("row", "error_pattern"),
    [
        ('{"game_id": "g3"', "truncated"),
        (json.dumps(make_blitz_duel(3) | {"result": "2-0"}), "result"),
        (json.dumps(make_blitz_duel(3) | {"players": ["bo", "bo"]}), "'bo' is in the game twice"),
        (json.dumps(make_blitz_duel(3) | {"finished_at": "2999-01-01T00:00:00Z"}), "finished_at"),
        (json.dumps(make_blitz_duel(3) | {"finished_at": "2020-01-01T00:00:00"}), "timezone"),
    ],
)
def test_invalid_row_raises_with_line_number_unless_skipped(read_games, row, error_pattern):
    content = f"{to_json_lines(GAMES[:1])}\n{row}\n{to_json_lines(GAMES[1:])}"
    with pytest.raises(UserError, match=f"line 3: .*{error_pattern}.*--skip-bad-rows"):
        read_games(content)
    assert read_games(content, skip_bad_rows=True) == GAMES
    assert "line 3" in read_games.notes


def test_null_fields_and_integral_floats_are_normalized(read_games):
    game = make_blitz_duel(1) | {"game_id": 7, "result": None, "ranks": [2, 1]}
    data_frame_game = game | {"game_id": 7.0, "ranks": [2.0, 1.0], "rated": None, "teams": None}
    assert read_games(to_json_lines([data_frame_game])) == read_games(to_json_lines([game]))


def test_similar_player_and_pool_names_are_reported_across_files(read_games):
    first_game = make_blitz_duel(1) | {"pool": "blitz", "players": ["Jos\xe9", "bo"]}
    second_game = make_blitz_duel(2) | {"pool": "Blitz ", "players": ["Jose\u0301", "bo"]}
    assert len(read_games(to_json_lines([first_game]), to_json_lines([second_game]))) == 2
    assert "'Jos\xe9' and 'Jose\u0301'" in read_games.notes
    assert "'blitz' and 'Blitz '" in read_games.notes


def test_error_line_number_is_correct_across_blocks(read_games, monkeypatch):
    monkeypatch.setattr(json_games, "JSON_BLOCK_CHARACTERS", 300)
    with pytest.raises(UserError, match="line 21: "):
        read_games(to_json_lines(map(make_blitz_duel, range(20))) + "not json\n")


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-20], lambda data: data[:12] + b"\xff" * 30 + data[42:]],
    ids=["truncated", "overwritten"],
)
def test_corrupt_archive_raises_despite_skip_bad_rows(read_games, compress, corrupt):
    with pytest.raises(UserError, match="cannot read"):
        read_games(corrupt(bytes(compress(CANONICAL_JSON_LINES.encode()))), skip_bad_rows=True)


def test_missing_or_empty_file_raises_error(read_games, tmp_path):
    with pytest.raises(UserError, match=r"cannot read .*absent: No such file"):
        read_games(tmp_path / "absent")
    with pytest.raises(UserError, match="no games in"):
        read_games("\n")


def test_dataset_with_multiple_sort_buckets_is_stably_sorted_by_timestamp(read_games, monkeypatch):
    monkeypatch.setattr(json_games, "JSON_BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(dataset, "SORT_BUCKET_GAME_COUNT", 64)
    monkeypatch.setattr(dataset, "TARGET_CHUNK_GAME_COUNT", 25)
    monkeypatch.setattr(dataset, "MAX_UNCOMPRESSED_GAMES", 100)
    games = [
        make_blitz_duel(index, seconds)
        for index, seconds in enumerate(random.Random(1).choices(range(9), k=300))
    ]
    expected_games = sorted(games, key=lambda game: game["finished_at"])
    actual_games = read_games(to_json_lines(games[:120]), to_json_lines(games[120:]))
    assert [game["game_id"] for game in actual_games] == [
        game["game_id"] for game in expected_games
    ]


def test_events_without_ids_get_generated_ids_and_keep_input_order(read_games):
    game_without_id = {key: value for key, value in make_blitz_duel(0).items() if key != "game_id"}
    generated_id, explicit_id, rematch_id = (
        game["game_id"]
        for game in read_games(
            to_json_lines([game_without_id, make_blitz_duel(1), game_without_id])
        )
    )
    assert (explicit_id, rematch_id) == ("g1", generated_id.replace("-1", "-2"))


def test_lichess_games_are_pooled_by_speed_with_white_first(read_games):
    """`speed` is a category of chess time limits, and `variant` is a rule set."""

    def make_lichess_game(status, **overrides):
        white, black = ({"user": {"name": name}, "rating": 1700} for name in ("Ana", "Bo"))
        timestamps = {"createdAt": 1_700_000_001_000, "lastMoveAt": 1_700_000_061_000}
        players = {"players": {"white": white, "black": black}}
        return {
            "id": status,
            "speed": "ultraBullet",
            "status": status,
            **timestamps,
            **players,
            **overrides,
        }

    players_with_ai = {"white": {"aiLevel": 3}, "black": {"user": {"name": "Bo"}}}
    games = [
        make_lichess_game("mate", winner="black"),
        make_lichess_game("stalemate", variant="atomic", rated=False),
    ]
    decisive_game, drawn_game = read_games(
        to_json_lines(
            [
                *games,
                make_lichess_game("aborted"),
                make_lichess_game("started"),
                make_lichess_game("draw", players=players_with_ai),
            ]
        )
    )
    assert decisive_game == {
        "game_id": "mate",
        "finished_at": "2023-11-14T22:14:21Z",
        "pool": "ultrabullet",
        "players": ["Ana", "Bo"],
        "result": "0-1",
        "neutral": False,
    }
    assert (drawn_game["pool"], drawn_game["result"], drawn_game["rated"]) == (
        "atomic-ultrabullet",
        "1/2-1/2",
        False,
    )
    for reason in ("abandoned", "unfinished", "unnamed player"):
        assert f"1 game skipped: {reason}" in read_games.notes
