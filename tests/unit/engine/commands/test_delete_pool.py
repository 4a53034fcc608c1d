"""The `delete-pool` command, and the pool that later takes the same name."""

import random

import pytest

from stream_rater.events.rejection import Reason
from tests.support.event_factories import make_duel
from tests.support.in_memory_ledger import ELO_CONFIG, InMemoryLedger


@pytest.fixture(params=[False, True], ids=["in_memory", "restarted"])
def ledger(request):
    """A ledger with `max_pools = 2`, and one game of ana against bo in the default pool."""
    ledger = InMemoryLedger(f"max_pools = 2\n{ELO_CONFIG}", restart_after_entry=request.param)
    ledger.apply_games(make_duel("first"))
    return ledger


def get_reasons(result):
    return [rejection.reason for rejection in result.rejections]


def test_deleted_pool_does_not_count_towards_max_pools(ledger):
    result = ledger.apply_games(make_duel(pool="junk"), make_duel(pool="blitz"))
    assert get_reasons(result) == [Reason.TOO_MANY_POOLS]
    ledger.apply_command("delete-pool", pool="junk")
    result = ledger.apply_games(make_duel(pool="blitz"), make_duel("second", minutes=1))
    assert get_reasons(result) == []
    game_counts = {
        name: pool.players["games"].tolist() for name, pool in ledger.shard.pools.items()
    }
    assert game_counts == {"default": [2, 2], "blitz": [1, 1]}


def test_dry_run_counts_players_and_games_and_deletes_nothing(ledger):
    ratings = ledger.get_ratings()
    result = ledger.apply_command("delete-pool", dry_run=True)
    assert result.message == "would delete pool 'default' with 2 players and 1 rated game"
    assert (result.changes, ledger.get_ratings()) == (0, ratings)


def test_deletion_publishes_one_forget_change_per_player(ledger):
    ledger.apply_command("forget", player="ana")
    assert ledger.apply_command("delete-pool").changes == 1
    forgotten = [change.player for change in ledger.published_changes if change.reason == "forget"]
    assert (forgotten, ledger.shard.pools) == (["ana", "bo"], {})


def test_later_game_starts_new_ratings_and_continues_versions(ledger):
    first_ratings = ledger.get_ratings()
    ledger.apply_command("ban", player="ana")
    ledger.apply_command("delete-pool")
    ledger.apply_games(make_duel("second", minutes=1))
    assert ledger.get_ratings() == first_ratings
    # The two games, the ban and the deletion.
    assert ledger.latest_changes["default", "ana"].version == 4


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_redelivered_game_of_deleted_pool_is_not_rated_again(ledger, is_rebuilt):
    ledger.apply_command("delete-pool")
    ledger.apply_games(make_duel("second", "ana", "cy", minutes=1))
    ratings = ledger.get_ratings()
    if is_rebuilt:
        ledger.rebuild_pool()
    assert get_reasons(ledger.apply_games(make_duel("first"))) == [Reason.TOO_LATE]
    assert (ledger.get_ratings(), sorted(ratings)) == (ratings, ["ana", "cy"])


def test_redelivered_commands_neither_recreate_nor_delete_pool(ledger):
    set_fields = {"command_id": "set", "player": "cy", "rating": 1800}
    ledger.apply_command("set", **set_fields)
    ledger.apply_command("delete-pool", command_id="delete")
    assert ledger.submit_command("set", **set_fields).repeated
    assert ledger.shard.pools == {}
    ledger.apply_games(make_duel("second", minutes=1))
    assert ledger.submit_command("delete-pool", command_id="delete").repeated
    assert sorted(ledger.get_ratings()) == ["ana", "bo"]


def test_redelivered_deletion_of_unknown_pool_does_not_delete_later_pool(ledger):
    fields = {"command_id": "delete", "pool": "blitz"}
    assert ledger.submit_command("delete-pool", **fields).message == "there is no pool 'blitz'"
    ledger.apply_games(make_duel(pool="blitz"))
    result = ledger.submit_command("delete-pool", **fields)
    assert (result.status, result.repeated) == ("refused", True)
    assert "blitz" in ledger.shard.pools


@pytest.mark.parametrize(("rate_if_late", "reasons"), [(False, [Reason.TOO_LATE]), (True, [])])
def test_redelivered_game_does_not_recreate_deleted_pool(ledger, rate_if_late, reasons):
    junk_game = make_duel(pool="junk", rate_if_late=rate_if_late)
    ledger.apply_games(junk_game)
    ledger.apply_command("delete-pool", pool="junk")
    assert get_reasons(ledger.apply_games(junk_game, make_duel(pool="blitz"))) == reasons
    assert list(ledger.shard.pools) == ["default", "blitz"]


@pytest.mark.parametrize("seed", range(20))
def test_games_of_deleted_pools_get_same_statuses_in_any_batches(seed):
    rng = random.Random(seed)
    games = [
        make_duel(rng.randrange(4), pool=rng.choice("abcd"), minutes=rng.randrange(2))
        for _ in range(12)
    ]

    def apply_batches(batches):
        ledger = InMemoryLedger(f"max_pools = 2\n{ELO_CONFIG}")
        for pool in "abc":
            ledger.apply_games(make_duel(0, pool=pool, rate_if_late=pool == "a"))
            ledger.apply_command("delete-pool", pool=pool)
        contexts = [ledger.apply_games(*batch).batch_context for batch in batches]
        statuses = [status for item in contexts for status in item.game_headers["status"]]
        return statuses, list(ledger.shard.pools)

    assert apply_batches([games]) == apply_batches([[game] for game in games])
