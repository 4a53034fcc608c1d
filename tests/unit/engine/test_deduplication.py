"""Classification of duplicate, conflicting and late games, and the bounds of a shard's state."""

import random

import pytest

from stream_rater.engine.config.settings import Configuration, PoolSettings
from stream_rater.engine.entries import ConfigEntry
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.shard import Shard
from tests.support.event_factories import make_batch, make_duel
from tests.support.in_memory_ledger import InMemoryLedger, copy_via_snapshot, dump_state

FIFTY_AGAINST_FIFTY = {"players": None, "teams": [list(range(50)), list(range(50, 100))]}


def make_shard(window_size, **configuration_fields):
    settings = PoolSettings(remembered_games=window_size)
    return Shard(Configuration(defaults=settings, **configuration_fields))


def apply_games(shard, *events):
    """Apply `events` as one batch, and return the status of each."""
    result = shard.apply_entry(make_batch(events))
    return list(map(GameStatus, result.batch_context.game_headers["status"]))


def make_duels(indices, **fields):
    """Return one game for each of `indices`, which is its id and its time in seconds."""
    return [make_duel(index, seconds=index, **fields) for index in indices]


def test_game_sent_three_times_is_rated_once():
    result = Shard().apply_entry(make_batch([make_duel()] * 3))
    assert [change.version for change in result.change_batches[0].to_events()] == [1, 1]
    assert result.count_game_statuses()[GameStatus.REPEATED] == 2


def test_game_resent_with_neutral_sides_swapped_is_duplicate():
    swapped_game = make_duel(first_player="bo", second_player="ana", result="0-1")
    statuses = apply_games(Shard(), make_duel(), swapped_game)
    assert statuses == [GameStatus.RATED, GameStatus.REPEATED]


def test_game_with_same_id_and_different_content_is_rejected_as_conflict():
    conflicting_games = [
        make_duel(result="0-1"),
        make_duel(second_player="cy"),
        make_duel(seconds=1),
        make_duel(scores=[1, 0]),
        make_duel(neutral=False),
    ]
    result = Shard().apply_entry(make_batch([make_duel(), *conflicting_games]))
    assert [(rejection.input_index, rejection.reason) for rejection in result.rejections] == [
        (index, "conflict") for index in range(1, 6)
    ]


def test_games_with_same_id_in_different_pools_are_both_rated():
    assert apply_games(Shard(), make_duel(pool="a"), make_duel(pool="b")) == [GameStatus.RATED] * 2


def test_unrated_game_is_deduplicated_and_adds_no_player():
    shard = Shard()
    statuses = apply_games(shard, *[make_duel(rated=False)] * 2)
    assert statuses == [GameStatus.UNRATED, GameStatus.REPEATED]
    assert len(shard.pools["default"].players) == 0


def test_game_older_than_every_fingerprint_is_rejected_unless_rate_if_late():
    shard = make_shard(window_size=10)
    apply_games(shard, *make_duels(range(200)))
    # Eviction starts when the window holds 1.25 times `window_size` games.
    assert len(shard.pools["default"].recent_games.games) <= 13
    statuses = apply_games(
        shard,
        make_duel(0),
        make_duel(190, seconds=190),
        make_duel("new", seconds=5, rate_if_late=True),
    )
    assert statuses == [GameStatus.TOO_LATE, GameStatus.REPEATED, GameStatus.RATED]


def test_evicted_game_is_recognized_and_new_game_of_same_time_is_rated():
    shard, games = make_shard(window_size=1000), make_duels(range(9000))
    apply_games(shard, *games)
    assert set(apply_games(shard, *games)) == {GameStatus.REPEATED}
    statuses = apply_games(
        shard, make_duel(0, result="0-1"), make_duel(1, seconds=2), make_duel("new")
    )
    assert statuses == [GameStatus.CONFLICT, GameStatus.CONFLICT, GameStatus.RATED]


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_game_with_rate_if_late_is_rated_once_when_input_is_consumed_again(is_rebuilt):
    ledger = InMemoryLedger("defaults.remembered_games = 4", restart_after_entry=True)
    late_game = make_duel("late", "cy", "di")
    games = [*make_duels(range(1, 100)), late_game, late_game | {"rate_if_late": True}]
    games += make_duels(range(100, 200))
    for _ in range(3):
        ledger.apply_games(*games)
        if is_rebuilt:
            ledger.rebuild_pool()
    assert (ledger.get_player("cy")["games"], ledger.get_player("ana")["games"]) == (1, 199)
    statuses = apply_games(ledger.shard, late_game, make_duel("late", "cy", "di", seconds=500))
    assert statuses == [GameStatus.REPEATED, GameStatus.CONFLICT]


@pytest.mark.parametrize("later_game_count", [0, 20], ids=["in window", "evicted"])
def test_duplicate_with_rate_if_late_stays_duplicate_after_original_is_dropped(later_game_count):
    shard, duplicate = make_shard(window_size=4), make_duel(0, rate_if_late=True)
    apply_games(shard, *make_duels(range(1 + later_game_count)))
    statuses = apply_games(shard, duplicate, make_duel(0, seconds=500))
    assert statuses == [GameStatus.REPEATED, GameStatus.CONFLICT]
    apply_games(shard, *make_duels(range(100, 200)))
    assert apply_games(shard, duplicate) == [GameStatus.REPEATED]


def test_game_with_rate_if_late_is_not_rated_again_after_pool_deletion():
    ledger, game = InMemoryLedger(restart_after_entry=True), make_duel(rate_if_late=True)
    ledger.apply_games(game)
    ledger.apply_command("delete-pool")
    assert apply_games(ledger.shard, game) == [GameStatus.REPEATED]


def make_backlog(game_count, first_partition_share, fetch_size):
    """Return games that are split over two ordered partitions, which are fetched in turn."""
    rng, partitions = random.Random(0), ([], [])
    for game in make_duels(range(game_count)):
        partitions[rng.random() >= first_partition_share].append(game)
    return [
        game
        for start in range(0, game_count, fetch_size)
        for partition in partitions
        for game in partition[start : start + fetch_size]
    ]


@pytest.mark.parametrize(
    ("game_count", "first_partition_share", "fetch_size"),
    [(1600, 0.75, 20), (1600, 0.99, 20), (1800, 0.9, 1800), (4000, 0.75, 20)],
)
def test_backlog_in_skewed_partitions_is_rated_once(game_count, first_partition_share, fetch_size):
    shard = make_shard(window_size=200)
    games = make_backlog(game_count, first_partition_share, fetch_size)
    assert set(apply_games(shard, *games)) == {GameStatus.RATED}
    assert set(apply_games(shard, *games)) <= {GameStatus.REPEATED, GameStatus.TOO_LATE}


def test_deduplication_of_large_games_covers_remembered_games():
    shard = make_shard(window_size=100)
    games = make_duels(range(100), **FIFTY_AGAINST_FIFTY)
    apply_games(shard, *games)
    assert set(apply_games(shard, *games)) == {GameStatus.REPEATED}
    statuses = apply_games(shard, make_duel(0, seconds=500, **FIFTY_AGAINST_FIFTY))
    assert statuses == [GameStatus.CONFLICT]
    assert apply_games(shard, make_duel("new", **FIFTY_AGAINST_FIFTY)) == [GameStatus.RATED]


def count_fingerprints(pool):
    tables = pool.export_state()["fingerprints"]
    return sum(len(table) for name, table in tables.items() if name.startswith("generation"))


@pytest.mark.parametrize("is_rebuilt", [False, True])
@pytest.mark.parametrize("window_size", [2, 30, 100])
def test_change_of_window_size_bounds_fingerprints_and_rates_no_game_again(window_size, is_rebuilt):
    ledger, games = InMemoryLedger("defaults.remembered_games = 40"), make_duels(range(1500))
    ledger.apply_games(*games[:300])
    if is_rebuilt:
        ledger.rebuild_pool(PoolSettings(remembered_games=window_size))
    else:
        ledger.apply_configuration(f"defaults.remembered_games = {window_size}")
    ledger.apply_games(*games)
    assert ledger.get_player("ana")["games"] == 1500
    assert 8 * window_size <= count_fingerprints(ledger.pool) < 9 * window_size


def test_pool_without_evicted_games_stores_no_fingerprints():
    shard = make_shard(window_size=10)
    apply_games(shard, *make_duels(range(10)))
    assert shard.pools["default"].export_state()["fingerprints"] == {}


@pytest.mark.parametrize("seed", range(5))
def test_statuses_and_state_with_random_redelivery_are_independent_of_batching(seed):
    rng, games = random.Random(seed), []
    for index in range(400):
        game_id = max(0, index - rng.choice([0, 0, rng.randrange(60)]))
        seconds = index if rng.random() < 0.2 else game_id
        games.append(make_duel(game_id, seconds=seconds, rate_if_late=rng.random() < 0.2))
    batch_shard, shard, statuses = make_shard(window_size=12), make_shard(window_size=12), []
    for game in games:
        statuses += apply_games(shard, game)
        shard = copy_via_snapshot(shard) if rng.random() < 0.05 else shard
    assert apply_games(batch_shard, *games) == statuses
    assert dump_state(batch_shard) == dump_state(shard)


@pytest.mark.parametrize("has_snapshot", [False, True])
def test_entries_before_keeps_fingerprints_replay_to_published_statuses(has_snapshot):
    shard, configuration = Shard(), Configuration(defaults=PoolSettings(remembered_games=4))
    shard.apply_entry(ConfigEntry(configuration, 0))
    apply_games(shard, *make_duels(range(1, 20)))
    shard = copy_via_snapshot(shard) if has_snapshot else shard
    assert apply_games(shard, make_duel(0)) == [GameStatus.TOO_LATE]
    shard.apply_entry(ConfigEntry(configuration, 0, keeps_fingerprints=True))
    shard.apply_entry(ConfigEntry(configuration, 0))  # from a worker of release 0.1.0
    apply_games(shard, *make_duels(range(21, 40)))
    # Game 1 was evicted without a fingerprint, and game 19 with one. Games 0 and 20 are new.
    assert apply_games(shard, *make_duels([0, 1, 19, 20])) == [
        GameStatus.TOO_LATE,
        GameStatus.TOO_LATE,
        GameStatus.REPEATED,
        GameStatus.RATED,
    ]


def test_backfill_larger_than_window_is_rated_without_evicting_newer_game():
    newest_game = make_duel("live", seconds=10_000)
    backfill = [make_duel(index, seconds=index) for index in range(100)]
    shard = make_shard(window_size=10)
    *statuses, resend_status = apply_games(shard, newest_game, *backfill, newest_game)
    assert (set(statuses), resend_status) == ({GameStatus.RATED}, GameStatus.REPEATED)


def test_window_with_large_games_is_bounded_by_participant_count():
    shard = make_shard(window_size=10)
    fields = {"players": list(range(50)), "result": None, "ranks": list(range(50))}
    apply_games(shard, *(make_duel(index, seconds=index, **fields) for index in range(30)))
    # There is one delta per participant. The limit is 10 times `window_size`, and is exceeded
    # between evictions. A limit on games alone would keep at least 500.
    assert len(shard.pools["default"].recent_games.rating_deltas) <= 200


def test_game_beyond_max_pools_is_rejected_and_existing_pools_continue():
    games = (make_duel(index, pool=pool_name) for index, pool_name in enumerate("abca"))
    assert apply_games(make_shard(window_size=10, max_pools=2), *games) == [
        GameStatus.RATED,
        GameStatus.RATED,
        GameStatus.TOO_MANY_POOLS,
        GameStatus.RATED,
    ]
