"""The query handlers, called on a pool without an HTTP server."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from stream_rater.engine.config.settings import Configuration, PoolSettings
from stream_rater.engine.entries import CommandEntry
from stream_rater.engine.queries.games import GameQuery, GameRejection, Payment, query_game
from stream_rater.engine.queries.matchmaking import query_matchmaking_window
from stream_rater.engine.queries.parameters import NotFoundError
from stream_rater.engine.queries.players import query_leaderboard, query_player, query_players
from stream_rater.engine.queries.pools import query_calibration, query_pool_overview, query_season
from stream_rater.engine.queries.prediction import (
    Stakes,
    query_players_prediction,
    query_prediction,
)
from stream_rater.engine.shard import Shard
from stream_rater.errors import UserError
from stream_rater.events.commands import Command
from stream_rater.events.rejection import Reason
from stream_rater.web.routes import ROUTES
from tests.support.event_factories import (
    START_MS,
    make_batch,
    make_command,
    make_duel,
    make_mixed_games,
)
from tests.support.in_memory_ledger import MODEL_NAMES

START_TIME = datetime.fromtimestamp(START_MS / 1000, UTC)


class QueryHarness:
    """A shard whose pool `default` has `settings`, with methods to modify and query that pool."""

    def __init__(self, **settings):
        self.shard = Shard(Configuration(defaults=PoolSettings(**settings)))

    def apply_games(self, *events):
        """Apply `events` as one batch, and return the rating changes."""
        return self.shard.apply_entry(make_batch(events)).change_batches[0].to_events()

    def apply_command(self, command_type, **fields):
        command = msgspec.convert(make_command(command_type, **fields), Command)
        result = self.shard.apply_entry(CommandEntry(command, START_MS * 1000))
        assert result.command_results[0].status == "applied"

    def import_players(self, **ratings):
        players = [
            {"player": player_id, "rating": rating, "deviation": 50}
            for player_id, rating in ratings.items()
        ]
        self.apply_command("import", players=players)

    def run_query(self, handler, *extra_arguments, **fields):
        """Call `handler` with a query of its route's type that has `fields`."""
        (route,) = (route for route in ROUTES if route.handler is handler)
        query = route.query_type(pool="default", **fields)
        return handler(self.shard.pools["default"], query, *extra_arguments)

    def get_leaderboard(self, **fields):
        """Return the rank and the id of each player on a leaderboard page."""
        page = self.run_query(query_leaderboard, **fields)
        return [(player.rank, player.player) for player in page.players]


@pytest.fixture
def harness():
    harness = QueryHarness()
    harness.import_players(ana=1900, bo=1700, cy=1700, di=1500, ed=-20)
    return harness


def test_players_with_equal_ratings_share_rank_and_percentile(harness):
    response = harness.run_query(query_players, player=["ed", "nobody", "cy", "bo", "ana"])
    ranks_and_percentiles = [(player.rank, player.percentile) for player in response.players]
    assert ranks_and_percentiles == [(5, 0), (2, 40), (2, 40), (1, 80)]
    assert response.unknown == ["nobody"]


def test_leaderboard_page_starts_at_offset_or_is_centred_on_player(harness):
    assert harness.get_leaderboard(offset=2, limit=2) == [(2, "cy"), (4, "di")]
    assert harness.get_leaderboard(offset=9) == []
    assert harness.get_leaderboard(around="cy", limit=3) == [(2, "bo"), (2, "cy"), (4, "di")]
    assert harness.get_leaderboard(around="ana", limit=2) == [(1, "ana"), (2, "bo")]
    assert harness.get_leaderboard(around="ed", limit=3) == [(2, "cy"), (4, "di"), (5, "ed")]


def test_provisional_player_has_percentile_and_page_but_no_rank(harness):
    harness.apply_games(make_duel("g", "new", "newer"))
    player = harness.run_query(query_player, player="new")
    assert (player.provisional, player.rank, player.percentile) == (True, None, 40)
    assert harness.get_leaderboard(around="new", limit=2) == [(2, "cy"), (4, "di")]


def test_cached_leaderboard_is_updated_after_commands(harness):
    assert len(harness.get_leaderboard()) == 5
    harness.apply_command("ban", player="ana")
    harness.apply_command("forget", player="bo")
    harness.apply_command("fix", player="cy", rating=2500)
    harness.apply_command("adjust", player="ed", points=2000)
    expected = [(1, "ed"), (2, "di")]
    assert harness.get_leaderboard() == expected
    assert harness.get_leaderboard(provisional=True, inactive=True) == expected
    with pytest.raises(NotFoundError):
        harness.run_query(query_player, player="bo")
    harness.apply_command("unban", player="ana")
    assert harness.get_leaderboard() == [(1, "ed"), (2, "ana"), (3, "di")]


def test_game_query_returns_status_and_original_rating_changes(harness):
    published_changes = harness.apply_games(
        make_duel("rated", "di", "ana"), make_duel("unrated", rated=False), make_duel("voided")
    )
    harness.apply_command("void", game_ids=["voided", "future"])
    game_ids = ["rated", "unrated", "voided", "future", "unknown"]
    games = [harness.run_query(query_game, game_id=game_id) for game_id in game_ids]
    assert [game.status for game in games] == ["rated", "unrated", "voided", "voided", "not_seen"]
    # A `Payment` is one player's rating change in a game.
    assert games[0].changes == [
        Payment(change.player, change.before, change.after) for change in published_changes[:2]
    ]
    assert [len(game.changes) for game in games] == [2, 0, 2, 0, 0]
    harness.apply_command("forget", player="di")
    remaining_changes = harness.run_query(query_game, game_id="rated").changes
    assert [change.player for change in remaining_changes] == ["ana"]


@pytest.mark.parametrize(("game_count", "expected_status"), [(10, "rated"), (50, "not_seen")])
def test_game_query_for_evicted_game_uses_fingerprint_until_it_is_dropped(
    game_count, expected_status
):
    harness = QueryHarness(remembered_games=2)
    harness.apply_games(*(make_duel(index, seconds=index) for index in range(game_count)))
    game = harness.run_query(query_game, game_id="0")
    assert (game.status, game.finished_at, game.changes) == (expected_status, None, [])
    assert START_TIME < game.remembered_since < START_TIME + timedelta(seconds=game_count - 1)


def test_game_query_reports_rejection_only_for_game_that_pool_lacks():
    harness = QueryHarness(remembered_games=2)
    harness.apply_games(make_duel("resent", rate_if_late=True))
    harness.apply_games(*(make_duel(index, seconds=1 + index) for index in range(50)))
    harness.apply_command("void", game_ids=["voided"])
    pool, rejection = harness.shard.pools["default"], GameRejection(Reason.TOO_LATE, "cause")
    games = [
        query_game(pool, GameQuery(pool="default", game_id=game_id), rejection)
        for game_id in ("49", "resent", "voided", "unknown")
    ]
    assert [(game.status, game.reason, game.message) for game in games] == [
        ("rated", None, None),
        ("rated", None, None),
        ("voided", None, None),
        ("rejected", "too_late", "cause"),
    ]


def test_prediction_with_elo_matches_formula():
    harness = QueryHarness(model="elo")
    harness.import_players(ana=1900, bo=1500)
    prediction = harness.run_query(query_players_prediction, START_TIME, player=["ana", "bo"])
    first_side, _ = prediction.sides
    # A lead of 400 points gives odds of 10 to 1.
    assert first_side.expected == round(10 / 11, 4)
    # `Stakes` ends with the deltas for a win, a draw and a loss: 32 * (score - 10 / 11).
    assert first_side.players == [Stakes("ana", 1900, False, 2.91, -13.09, -29.09)]


@pytest.mark.parametrize("model", MODEL_NAMES)
@pytest.mark.parametrize(
    ("ranks", "results_by_side"),
    [([1, 2, 2], {0: "win"}), ([1, 2, 1], {1: "loss"}), ([1, 1, 1], {0: "draw", 2: "draw"})],
    ids=["win", "loss", "draw"],
)
def test_prediction_equals_rating_changes_of_actual_game(model, ranks, results_by_side):
    harness, teams = QueryHarness(model=model), [["p1", "p2"], ["p3", "new"], ["p4"]]
    harness.apply_games(*make_mixed_games(1, 60, pools=["default"]))
    game_time = START_TIME + timedelta(days=9)
    prediction = harness.run_query(query_prediction, game_time, teams=teams, neutral=False)
    game = make_duel("next", seconds=9 * 86_400, players=None, result=None, neutral=False)
    changes = harness.apply_games(game | {"teams": teams, "ranks": ranks})
    changes_by_player = {change.player: change for change in changes}
    for side_index, result in results_by_side.items():
        side = prediction.sides[side_index]
        for player in side.players:
            change = changes_by_player[player.player]
            assert (player.rating, player.newcomer) == (change.before, player.player == "new")
            assert getattr(player, result) == pytest.approx(change.after - change.before)
            assert side.expected == change.expected


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"players": ["ana", "ana"]}, "twice"),
        ({"players": ["ana"]}, "two sides"),
        ({}, "two sides"),
        ({"players": list(range(129))}, "up to 128"),
        ({"players": [1, 2], "shares": {"3": 1}}, "not in the game"),
    ],
)
def test_prediction_of_invalid_game_raises_user_error(harness, fields, expected_message):
    with pytest.raises(UserError, match=expected_message):
        harness.run_query(query_prediction, START_TIME, **fields)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_matchmaking_window_narrows_as_deviation_decreases(model):
    harness, widths = QueryHarness(model=model), []
    harness.import_players(**{f"p{index}": 1300 + index for index in range(400)})
    for round_index in range(4):
        window = harness.run_query(query_matchmaking_window, START_TIME, player="new")
        assert window.min_rating < window.rating < window.max_rating
        widths.append(window.max_rating - window.min_rating)
        opponent_indices = range(190 + 6 * round_index, 196 + 6 * round_index)
        harness.apply_games(
            *(make_duel(index, "new", f"p{index}", result="1/2-1/2") for index in opponent_indices)
        )
    assert widths == sorted(set(widths), reverse=True)
    assert widths[0] > 1.5 * widths[-1]


def test_matchmaking_window_widens_to_include_requested_opponents(harness):
    def get_window(opponent_count):
        window = harness.run_query(
            query_matchmaking_window, START_TIME, player="bo", opponents=opponent_count
        )
        return window.min_rating, window.max_rating, window.opponents

    # The minimum radius is hypot(FAIR_RATING_GAP, DEVIATION_MULTIPLIER * deviation), here 103.
    assert get_window(1) == (1597, 1803, 1)
    assert get_window(3) == (1500, 1900, 3)
    # There are only 4 opponents, so the radius extends to the farthest: ed, at -20.
    assert get_window(20) == (-20, 3420, 4)


def test_season_page_that_starts_within_tie_has_shared_rank(harness):
    harness.apply_command("season", ending="spring")
    page = harness.run_query(query_season, season="spring", offset=2, limit=2)
    standings = [(player.rank, player.player, player.rating) for player in page.players]
    assert standings == [(2, "cy", 1700), (4, "di", 1500)]
    assert harness.run_query(query_pool_overview).seasons == ["spring"]


def test_calibration_query_on_pool_without_games_returns_zero_games(harness):
    assert harness.run_query(query_calibration).total.games == 0
