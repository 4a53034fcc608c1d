"""The `void`, `ban`, `unban` and `forget` commands.

Most tests use Elo with K = 32, so a game between equal ratings has a rating delta of 16.
"""

import pytest

from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.pool.recent_games import REMOVED_PLAYER_ROW
from tests.support.event_factories import START_MS, generate_duels, make_duel
from tests.support.in_memory_ledger import ELO_CONFIG, MODEL_NAMES, InMemoryLedger


@pytest.fixture
def ledger():
    return InMemoryLedger(ELO_CONFIG, restart_after_entry=True)


def get_statuses(result):
    return result.batch_context.game_headers["status"].tolist()


def test_void_after_later_game_reverts_original_rating_deltas(ledger):
    ledger.apply_games(make_duel("g1", "ana", "bo"), make_duel("g2", "ana", "cy", minutes=1))
    live_rating, shadow_rating = ledger.get_rating("ana"), ledger.get_rating("ana", "glicko")
    ledger.apply_command("void", game_ids=["g1"])
    assert [
        (change.player, change.reason, change.game_id) for change in ledger.published_changes[-2:]
    ] == [("ana", "void", "g1"), ("bo", "void", "g1")]
    assert (ledger.get_rating("ana"), ledger.get_rating("bo")) == (live_rating - 16, 1500)
    assert ledger.get_rating("ana", "glicko") == pytest.approx(shadow_rating - 16)
    assert (ledger.get_player("ana")["games"], ledger.get_player("bo")["games"]) == (1, 0)


def test_voided_game_is_reverted_once_and_not_rated_when_resent(ledger):
    ledger.apply_games(make_duel("g1", "ana", "bo"))
    ledger.apply_command("void", game_ids=["g1", "g1"])
    second_result = ledger.apply_command("void", game_ids=["g1"])
    assert (second_result.changes, second_result.counts["already_void"]) == (0, 1)
    assert get_statuses(ledger.apply_games(make_duel("g1", "ana", "bo"))) == [GameStatus.REPEATED]
    assert ledger.get_rating("ana") == 1500


def test_void_of_future_game_persists_beyond_deduplication_window():
    ledger = InMemoryLedger("defaults.remembered_games = 10", restart_after_entry=True)
    assert ledger.apply_command("void", game_ids=[99]).counts["not_seen"] == 1
    ledger.apply_games(*generate_duels(60))
    result = ledger.apply_games(make_duel("99", "ana", "bo", minutes=10_000))
    assert (get_statuses(result), result.rejections) == ([GameStatus.VOIDED], [])
    assert "ana" not in ledger.get_ratings()


def test_void_range_includes_since_and_excludes_until(ledger):
    ledger.apply_games(
        *(make_duel(index, f"winner{index}", f"loser{index}", minutes=index) for index in range(4))
    )
    ledger.apply_command("void", since=START_MS + 60_000, until=START_MS + 180_000)
    assert [ledger.get_rating(f"winner{index}") for index in range(4)] == [1516, 1500, 1500, 1516]


def test_void_range_that_starts_before_deduplication_window_is_rejected():
    ledger = InMemoryLedger("defaults.remembered_games = 10")
    ledger.apply_games(*generate_duels(60))
    assert "`since` must be after" in ledger.submit_command("void", since=START_MS).message


@pytest.mark.parametrize(
    ("command_type", "fields", "player_count"),
    [("void", {"since": 1e9}, 2), ("ban", {"player": "ana"}, 1)],
)
def test_dry_run_returns_counts_and_has_no_effect(ledger, command_type, fields, player_count):
    ledger.apply_games(make_duel("g1", "ana", "bo"))
    result = ledger.apply_command(command_type, dry_run=True, **fields)
    assert (result.counts["games"], result.counts["players"]) == (1, player_count)
    assert result.changes == 0
    assert get_statuses(ledger.apply_games(make_duel("g2", "ana", "cy"))) == [GameStatus.RATED]
    assert ledger.apply_command(command_type, **fields).counts["games"] == 2


def test_ban_reverts_games_for_opponents_and_teammates(ledger):
    team_fields = {"teams": [["cheat", "mate"], ["ana", "bo"]], "players": None}
    ledger.apply_games(
        make_duel("old", "cheat", "cy"),
        make_duel("g1", "", "", minutes=5, **team_fields),
        make_duel("g2", "di", "ed"),
    )
    rating_before_ban = ledger.get_rating("cheat")
    result = ledger.apply_command("ban", player="cheat", since=START_MS + 1)
    assert result.counts == {"games": 1, "players": 3}
    for player, rating in {"mate": 1500, "ana": 1500, "bo": 1500, "cy": 1484, "di": 1516}.items():
        assert ledger.get_rating(player) == pytest.approx(rating, abs=0.005)
    assert ledger.get_rating("cheat") == rating_before_ban
    assert ledger.get_player("cheat")["banned"]
    assert ledger.latest_changes["default", "cheat"].reason == "ban"
    ledger.apply_command("ban", player="cheat")
    assert ledger.get_rating("cy") == 1500


def test_games_of_banned_player_are_voided_until_unban(ledger):
    ledger.apply_games(make_duel("g1", "cheat", "ana"))
    ledger.apply_command("ban", player="cheat")
    result = ledger.apply_games(make_duel("g2", "cheat", "ana"), make_duel("g3", "bo", "cy"))
    assert get_statuses(result) == [GameStatus.VOIDED, GameStatus.RATED]
    ledger.apply_command("unban", player="cheat")
    assert (ledger.get_rating("ana"), ledger.get_player("cheat")["banned"]) == (1500, False)
    assert get_statuses(ledger.apply_games(make_duel("g4", "cheat", "ana"))) == [GameStatus.RATED]


def test_forget_removes_player_from_games_standings_and_later_changes():
    ledger = InMemoryLedger(
        ELO_CONFIG + "\ndefaults.provisional_deviation = 9999", restart_after_entry=True
    )
    ledger.apply_games(*generate_duels(200))
    ledger.apply_command("season", ending="spring")
    player_row = ledger.pool.player_index.strings.to_strings().index("p3")
    assert player_row in ledger.pool.season_archive["spring"].standings["row"]

    ledger.apply_command("forget", player="p3")
    last_change = ledger.published_changes[-1]
    assert (last_change.reason, last_change.after) == ("forget", 1500)
    # `known` is the stored name of the "has a rating" flag.
    player_values = ledger.get_player("p3")[["known", "forgotten", "games", "peak"]].item()
    assert player_values == (False, True, 0, 1500)
    assert player_row not in ledger.pool.season_archive["spring"].standings["row"]
    assert player_row not in ledger.pool.recent_games.rating_deltas["row"]
    assert REMOVED_PLAYER_ROW in ledger.pool.recent_games.rating_deltas["row"]

    change_count = len(ledger.published_changes)
    ledger.apply_command("void", since=1e9)
    ledger.apply_command("season", ending="summer")
    ledger.apply_command("promote", model="glicko")
    ledger.rebuild_pool()
    recalculated_changes = ledger.shard.recalculate_ratings(0, 0).change_batches[0].to_events()
    later_changes = ledger.published_changes[change_count:] + recalculated_changes
    assert "p3" not in {change.player for change in later_changes}


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_forgotten_player_returns_as_newcomer_with_consecutive_version(model):
    ledger = InMemoryLedger(f"defaults.model = '{model}'")
    ledger.apply_games(*generate_duels(200))
    version = ledger.get_player("p11")["version"]
    ledger.apply_command("forget", player="p11")
    ledger.apply_games(make_duel("return", "p11", "newcomer", minutes=20_000, result="1/2-1/2"))
    assert ledger.get_ratings()["p11"] == pytest.approx(ledger.get_ratings()["newcomer"])
    player_values = ledger.get_player("p11")[["version", "games", "forgotten"]].item()
    # `forget` and the new game each increment the version.
    assert player_values == (version + 2, 1, False)


def test_forget_of_banned_player_keeps_ban(ledger):
    ledger.apply_games(make_duel("g1", "cheat", "ana"))
    ledger.apply_command("ban", player="cheat")
    ledger.apply_command("forget", player="cheat")
    assert get_statuses(ledger.apply_games(make_duel("g2", "cheat", "ana"))) == [GameStatus.VOIDED]


def test_void_of_first_game_after_forget_restores_prior_rating(ledger):
    ledger.apply_games(make_duel("g1", "ana", "bo"))
    ledger.apply_command("forget", player="ana")
    ledger.apply_games(make_duel("g2", "ana", "cy", minutes=1, prior_ratings={"ana": 2000}))
    ledger.apply_command("void", game_ids=["g2"])
    assert ledger.get_rating("ana") == pytest.approx(2000, abs=0.01)
