"""The `replay` command."""

import csv
import gzip
import json
import math

import pytest

from stream_rater.errors import UserError
from tests.support.cli_runner import run_cli
from tests.support.event_factories import START_MS, make_duel


def compute_reference_elo(games, k=32):
    """Rate decisive duels with a plain Elo loop. Return the ratings and each game's log-loss."""
    ratings, losses = {}, []
    for game in games:
        first, second = (ratings.setdefault(player, 1500) for player in game["players"])
        expected, score = 1 / (1 + 10 ** ((second - first) / 400)), float(game["result"] == "1-0")
        losses.append(-math.log(expected if score else 1 - expected))
        ratings[game["players"][0]] += k * (score - expected)
        ratings[game["players"][1]] -= k * (score - expected)
    return ratings, losses


def make_duel_line(number, *players, **fields):
    """Return a JSON line with the game id `number`, finished `number` ms after `START_MS`."""
    return json.dumps(make_duel(number, *players, finished_at=START_MS + number, **fields)) + "\n"


def run_replay(*arguments, **options):
    """Run `replay --json`, and return its decoded output."""
    return json.loads(run_cli("replay", *arguments, "--json", **options).stdout)


def test_replay_with_elo_matches_reference_implementation(league_file, tmp_path):
    with gzip.open(league_file) as file:
        ratings, losses = compute_reference_elo(map(json.loads, file))
    changes_path, ratings_path = tmp_path / "changes.jsonl", tmp_path / "ratings.json"
    output_options = "--changes", changes_path, "--ratings", ratings_path
    output = run_replay(league_file, "--model=elo", "--warm-up=0.25", *output_options)

    assert (output["games"], output["scored_games"]) == (30_000, 22_500)
    assert output["log_loss"] == pytest.approx(sum(losses[7500:]) / 22_500, abs=1e-9)
    standings = json.loads(ratings_path.read_text())
    # Output ratings are rounded to two decimal places.
    assert {row["player"]: row["rating"] for row in standings} == pytest.approx(ratings, abs=0.006)
    assert [row["player"] for row in standings] == sorted(ratings, key=ratings.get, reverse=True)
    changes = list(map(json.loads, changes_path.read_text().splitlines()))
    assert len(changes) == 60_000
    final_ratings = {change["player"]: change["after"] for change in changes}
    assert final_ratings == pytest.approx(ratings, abs=0.006)


def test_reference_ratings_are_scored_only_on_games_that_have_them(write_file):
    # A difference of 400 points predicts odds of 10 to 1, but the favourite wins 3 games in 4.
    reference = {"ratings": [1900, 1500]}
    lines = [
        make_duel_line(number, result="1-0" if number % 4 else "0-1", reference=reference)
        for number in range(100)
    ]
    output = run_replay(write_file("".join(lines) + make_duel_line(100)))
    label = "file's ratings"
    quality = output["comparison"]["references"][label]["models"][label]["all"]
    assert quality["games"] == 100
    assert quality["log_loss"]["value"] == pytest.approx(0.75 * math.log(1.1) + 0.25 * math.log(11))
    # The calibration slope is the actual log-odds divided by the predicted log-odds.
    assert quality["slope"]["value"] == pytest.approx(math.log(3) / math.log(10), abs=1e-4)


def test_new_players_start_at_initial_rating_unless_seeded_from_file(write_file):
    path = write_file(make_duel_line(1, reference={"ratings": [1900, 1400]}))
    for options, expected_ratings in (([], [1500, 1500]), (["--seed-from-file"], [1900, 1400])):
        lines = run_cli("replay", path, "--model=elo", "--changes=-", *options).stdout.splitlines()
        assert [json.loads(line)["before"] for line in lines] == expected_ratings


def test_replay_with_pools_file_uses_per_pool_settings_and_scores(write_file):
    pools_path = write_file("pools.blitz = { model = 'elo', models.elo.k = 10 }")
    lines = [
        make_duel_line(1, pool="blitz"),
        make_duel_line(2, pool="blitz"),
        make_duel_line(3, pool="rapid"),
    ]
    output = run_replay("-", "--pools", pools_path, input="".join(lines))
    summaries = output["comparison"]["pools"]
    game_counts = {pool: summary["games"] for pool, summary in summaries.items()}
    assert game_counts == {"blitz": 2, "rapid": 1}
    ratings, _ = compute_reference_elo(map(json.loads, lines[:2]), k=10)
    assert output["leaders"]["blitz"][0]["rating"] == round(ratings["ana"], 2)


def test_duplicate_game_is_counted_and_not_rated(write_file):
    output = run_replay(
        write_file(make_duel_line(1) + make_duel_line(2)),
        write_file(make_duel_line(2) + make_duel_line(3)),
    )
    # `verdicts` has the game counts by status, and `repeated` is the status of a duplicate.
    assert (output["games"], output["verdicts"]["repeated"]) == (3, 1)


def test_game_id_conflict_is_invalid_row_and_leaves_output_file_unchanged(write_file, tmp_path):
    games_path = write_file(make_duel_line(1) + make_duel_line(1, "ana", "cy"))
    changes_path = write_file("previous content", "changes.jsonl")
    with pytest.raises(UserError, match=r"line 2: game '1': .*same `game_id`"):
        run_cli("replay", games_path, "--changes", changes_path)
    assert changes_path.read_text() == "previous content"
    # No temporary output file remains.
    assert not list(tmp_path.glob(".*"))
    assert run_replay(games_path, "--skip-bad-rows")["games"] == 1


def test_ids_with_formulas_or_control_characters_are_escaped(write_file, tmp_path):
    path = write_file(make_duel_line(1, '=HYPERLINK("x")', "[red]\x1b[2J", pool="@pool"))
    stdout = run_cli("replay", path, "--ratings", tmp_path / "ratings.csv").stdout
    assert "[red]\\u001b[2J" in stdout
    assert "\x1b" not in stdout
    with (tmp_path / "ratings.csv").open(newline="") as file:
        leader = next(csv.DictReader(file))
    assert (leader["pool"], leader["player"]) == ("'@pool", '\'=HYPERLINK("x")')


def test_leaderboard_omits_players_inactive_for_active_days(write_file):
    path = write_file(
        make_duel_line(1, "old")
        + make_duel_line(2, "old")
        + make_duel_line(100 * 86_400_000, "new")
    )
    for options, expected_players in (
        ([], {"new", "bo"}),
        (["--active-days=365"], {"old", "new", "bo"}),
    ):
        leaders = run_replay(path, *options)["leaders"]["default"]
        assert {leader["player"] for leader in leaders} == expected_players


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("--model=trueskill", "no model is named 'trueskill'; expected one of adaptive"),
        ("--warm-up=1", "--warm-up"),
        ("--warm-up=nan", "--warm-up"),
        ("--encoding=klingon", "--encoding"),
        ("--column=winner", "ROLE=NAME"),
        ("--changes={}", "it is an input"),
        ("--report={}/absent/report.html", "cannot write"),
    ],
)
def test_replay_with_invalid_option_raises_user_error(write_file, option, expected_message):
    path = write_file(make_duel_line(1))
    with pytest.raises(UserError, match=expected_message):
        run_cli("replay", path, option.format(path))


def test_replay_help_lists_choices_of_file_options():
    help_text = run_cli("replay", "--help").stdout
    for choices in ("json|pgn|csv", "dmy|mdy|ymd", "point|comma"):
        assert choices in help_text
