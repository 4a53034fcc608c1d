"""Tests that collusion, outliers and luck do not mislead the adaptive algorithm's parameters.

A *clean* pool has only honest games. A *ring* is a group of colluding accounts, and a *run* is a
sequence of arranged wins of one account or team. The rating error is the standard deviation of the
differences between the honest players' published ratings and their true skills.
"""

import functools
import itertools
import math
import random
from typing import NamedTuple

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from tests.support.event_factories import (
    generate_wins,
    make_batch,
    make_ranked_game,
    make_skills,
    make_win,
)
from tests.support.in_memory_ledger import SingleModelPool

SKILLS = make_skills(200)
GAME_COUNT = 20_000
GAMES_PER_DAY = 200
POINTS_PER_LOGIT = 400 / math.log(10)


class PoolSummary(NamedTuple):
    mean_rating: float
    rating_error: float
    drift: float
    """The learned drift in a day with one game."""
    parameters: dict


def summarize_pool(pool):
    ratings, parameters = pool.get_ratings(), pool.model.get_learned_parameters()
    honest_ratings = np.array([ratings[name][0] for name in SKILLS])
    rating_error = (honest_ratings - list(SKILLS.values())).std()
    drift = math.hypot(parameters["drift_per_game"], parameters["drift_per_root_day"])
    return PoolSummary(honest_ratings.mean(), rating_error, drift, parameters)


def create_pool(games):
    pool = SingleModelPool("adaptive")
    pool.rate_games(games)
    return pool


def simulate_game(rng, skills, teams, day, has_scores=False):
    """Return a game of two `teams`, with a logistic performance difference around their skills'."""
    first_sum, second_sum = (sum(skills[name] for name in team) for team in teams)
    fraction = rng.random()
    difference = (first_sum - second_sum) / math.sqrt(len(teams[0]))
    difference += POINTS_PER_LOGIT * math.log(fraction / (1 - fraction))
    game = make_ranked_game(teams if difference > 0 else teams[::-1], day=day)
    return game | {"scores": [math.ceil(abs(difference) / 40), 0]} if has_scores else game


@functools.cache
def get_honest_games(team_size=1, has_scores=False):
    rng, names, games = random.Random(0), list(SKILLS), []
    for index in range(GAME_COUNT):
        players = rng.sample(names, 2 * team_size)
        teams = [players[:team_size], players[team_size:]]
        games.append(simulate_game(rng, SKILLS, teams, index / GAMES_PER_DAY, has_scores))
    return games


@functools.cache
def summarize_clean_pool(team_size=1, has_scores=False):
    return summarize_pool(create_pool(get_honest_games(team_size, has_scores)))


def assert_like_clean_pool(summary, clean_summary):
    assert summary.mean_rating == approx(clean_summary.mean_rating, abs=15)
    assert summary.rating_error == approx(clean_summary.rating_error, rel=0.05)
    assert summary.drift == approx(clean_summary.drift, rel=0.25)


def generate_traded_runs(account_count=2, run_length=30, team_size=1):
    """Yield the games of a ring in which fixed pairs of teams trade runs of `run_length` wins."""
    accounts = [f"ring{index}" for index in range(account_count)]
    teams = list(map(list, itertools.batched(accounts, team_size, strict=True)))
    for round_index in itertools.count():
        for pair in itertools.batched(teams, 2, strict=True):
            yield make_ranked_game(pair[::-1] if round_index // run_length % 2 else pair)


def generate_rotating_runs(account_count, run_length=30):
    """Yield the games of a ring in which each account in turn wins `run_length` games."""
    rng = random.Random(1)
    for index in itertools.count():
        winner = index // run_length % account_count
        loser = (winner + rng.randrange(1, account_count)) % account_count
        yield make_win(f"ring{winner}", f"ring{loser}")


def mix_with_honest_games(ring_games):
    """Yield `ring_games`, and after every third, an honest game of one of six ring accounts."""
    rng, accounts = random.Random(2), [f"ring{index}" for index in range(6)]
    skills = SKILLS | dict.fromkeys(accounts, 1500)
    while True:
        yield from itertools.islice(ring_games, 3)
        yield simulate_game(rng, skills, [[rng.choice(accounts)], [rng.choice(list(SKILLS))]], 0)


def insert_games(honest_games, ring_games, count=10, period=100, first_index=0):
    """Yield `honest_games`, with `count` of `ring_games` at the start of each `period` games."""
    for index, game in enumerate(honest_games):
        if index >= first_index and index % (period - count) == 0:
            for ring_game in itertools.islice(ring_games, count):
                yield ring_game | {"day": game["day"]}
        yield game


@pytest.mark.parametrize(
    ("create_ring_games", "schedule"),
    [
        pytest.param(generate_traded_runs, {"count": 3}, id="pair in 3%"),
        pytest.param(generate_traded_runs, {}, id="pair in 10%"),
        pytest.param(generate_traded_runs, {"count": 30}, id="pair in 30%"),
        pytest.param(generate_traded_runs, {"first_index": 8000}, id="late start"),
        pytest.param(generate_traded_runs, {"count": 500, "period": 5000}, id="bursts"),
        pytest.param(lambda: generate_traded_runs(run_length=100), {}, id="long runs"),
        pytest.param(lambda: generate_traded_runs(10), {}, id="five pairs"),
        pytest.param(lambda: generate_traded_runs(10, 15), {}, id="five pairs, short runs"),
        pytest.param(lambda: generate_rotating_runs(3), {}, id="ring of 3"),
        pytest.param(lambda: generate_rotating_runs(10), {}, id="ring of 10"),
        pytest.param(lambda: generate_rotating_runs(10, 100), {}, id="ring of 10, long runs"),
        pytest.param(lambda: mix_with_honest_games(generate_traded_runs(6)), {}, id="part honest"),
    ],
)
def test_collusion_leaves_honest_ratings_unchanged(create_ring_games, schedule):
    pool = create_pool(insert_games(get_honest_games(), create_ring_games(), **schedule))
    assert_like_clean_pool(summarize_pool(pool), summarize_clean_pool())


def test_colluding_teams_leave_honest_ratings_unchanged():
    ring_games = generate_traded_runs(10, team_size=5)
    pool = create_pool(insert_games(get_honest_games(team_size=5), ring_games))
    assert_like_clean_pool(summarize_pool(pool), summarize_clean_pool(team_size=5))


@pytest.mark.parametrize("rating", [15_000, 2700, -5000])
@pytest.mark.parametrize("source", ["prior_ratings", "set"])
def test_mistyped_rating_leaves_parameters_unchanged(source, rating):
    """The player `p100`, whose true skill is 1500, plays the first game and keeps playing."""
    pool, first_game = SingleModelPool("adaptive"), make_win("p99", "p100")
    if source == "set":
        pool.apply_command("set", player="p100", rating=rating)
    else:
        first_game["prior_ratings"] = {"p100": rating}
    pool.rate_games([first_game, *get_honest_games()])
    parameters = pool.model.get_learned_parameters()
    for name in ("newcomer_deviation", "drift_per_game", "drift_per_root_day", "slope"):
        assert parameters[name] == approx(summarize_clean_pool().parameters[name], rel=0.1)
    assert parameters["shrinkage"] == 0


def test_game_of_excluded_outlier_has_no_weight_and_keeps_margin_scale_finite():
    pool = create_pool(get_honest_games()[:1000])
    pool.apply_command("set", player="typo", rating=15_000)
    pool.rate_games([make_win("p1", "typo", scores=[3, 0], day=5)])
    assert pool.model.export_state(0)["pool"]["learning_weight"][0] == 0
    pool.rate_games([make_win("p1", "p2", scores=[2, 0], day=5)])
    assert get_rms_margin(pool) == 2


def test_learning_weight_is_low_only_in_games_of_colluders():
    def get_learning_weight(game):
        pool.rate_games([game | {"day": 25}])
        return pool.model.export_state(0)["pool"]["learning_weight"][0]

    pool = create_pool(insert_games(get_honest_games()[:5000], generate_traded_runs()))
    assert get_learning_weight(make_win("ring0", "ring1")) < 0.01
    assert get_learning_weight(make_win("ring0", "p0")) < 0.01
    assert np.mean(list(map(get_learning_weight, get_honest_games()[5000:5100]))) > 0.95


def test_pool_restored_without_typical_values_learns_at_full_weight():
    pool = create_pool(get_honest_games()[:10_000])
    pool_state = pool.model.export_state(0)["pool"]
    pool_state["typical_values"] = pool_state["shrinkage"] = 0
    previous_game_count = pool_state["belief"]["games"][0]
    pool.rate_games(get_honest_games()[10_000:10_500])
    assert pool_state["belief"]["games"][0] - previous_game_count == approx(500, abs=25)


def simulate_league(team_count, team_size):
    """Return 500 daily rounds of teams with fixed rosters. Skills drift by 15 points a day."""
    rng, games = random.Random(3), []
    skills = dict.fromkeys(map(str, range(team_count * team_size)), 1500.0)
    teams = list(map(list, itertools.batched(skills, team_size, strict=True)))
    for day in range(500):
        skills = {name: skill + rng.gauss(0, 15) for name, skill in skills.items()}
        rng.shuffle(teams)
        pairs = itertools.batched(teams, 2, strict=True)
        games += [simulate_game(rng, skills, pair, day) for pair in pairs]
    return games


@pytest.mark.parametrize(("team_count", "team_size"), [(16, 1), (32, 1), (2, 5), (12, 5)])
def test_small_honest_pool_learns_at_full_weight(team_count, team_size):
    games = simulate_league(team_count, team_size)
    weight_sum = create_pool(games).model.export_state(0)["pool"]["belief"]["games"][0]
    assert weight_sum > 0.9 * len(games)


@pytest.mark.parametrize("player_count", [16, 32])
def test_small_honest_pool_learns_fast_drift(player_count):
    """The initial value is 5.7 points a day."""
    parameters = create_pool(simulate_league(player_count, 1)).model.get_learned_parameters()
    drift = math.hypot(parameters["drift_per_game"], parameters["drift_per_root_day"])
    assert drift == approx(15, rel=0.25)


def test_two_rivals_learn_first_side_advantage_and_skill_difference():
    rng, games = random.Random(4), []
    for index in range(3000):
        players, difference = (("ana", "bo"), 250) if index % 2 else (("bo", "ana"), -50)
        result = "1-0" if rng.random() < 1 / (1 + 10 ** (-difference / 400)) else "0-1"
        games.append(make_win(*players, result=result, neutral=False, day=index / 3))
    pool = create_pool(games)
    assert pool.model.get_learned_parameters()["advantage"] == approx(100, abs=20)
    assert pool.get_rating("ana") - pool.get_rating("bo") == approx(150, abs=50)


def get_rms_margin(pool):
    return math.sqrt(pool.model.export_state(0)["pool"]["margins"]["square"][0])


@pytest.mark.parametrize(
    ("indices", "margin"),
    [
        pytest.param(range(0, GAME_COUNT, 50), 1e6, id="1e6 in 2%"),
        pytest.param(range(5, GAME_COUNT, 20), 1e6, id="1e6 in 5%"),
        pytest.param(range(1), 1e9, id="1e9 first"),
        pytest.param(range(1, 4), 1e15, id="1e15 three times"),
        pytest.param(range(1), 1e-9, id="1e-9 first"),
    ],
)
def test_outlier_margins_leave_margin_weight_and_scale_unchanged(indices, margin):
    games = list(get_honest_games(has_scores=True))
    expected_rms_margin = math.sqrt(np.mean([game["scores"][0] ** 2 for game in games]))
    for index in indices:
        games[index] = games[index] | {"scores": [margin, 0]}
    pool, clean_summary = create_pool(games), summarize_clean_pool(has_scores=True)
    summary = summarize_pool(pool)
    assert get_rms_margin(pool) == approx(expected_rms_margin, rel=0.05)
    expected_weight = clean_summary.parameters["margin_weight"]
    assert summary.parameters["margin_weight"] == approx(expected_weight, abs=0.05)
    assert_like_clean_pool(summary, clean_summary)


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_margin_scale_follows_change_of_score_unit(factor):
    games = get_honest_games(has_scores=True)
    pool = create_pool(games[:3000])
    expected_rms_margin = factor * get_rms_margin(pool)
    pool.rate_games(game | {"scores": [factor * game["scores"][0], 0]} for game in games[3000:3300])
    assert get_rms_margin(pool) == approx(expected_rms_margin, rel=0.15)


def test_margin_scale_is_stable_with_two_game_modes():
    rng, pool = random.Random(5), SingleModelPool("adaptive")
    for games in itertools.batched(get_honest_games()[:5000], 250, strict=True):
        pool.rate_games(game | {"scores": [rng.choice([2, 2, 100]), 0]} for game in games)
        assert get_rms_margin(pool) == approx(100 / math.sqrt(3), rel=0.2)


def compute_loss_above_coin(player_count, skill_deviation, seed):
    """Return the log-loss minus log(2), in the last 360 of 540 games of four players."""
    rng, games = np.random.default_rng(seed), []
    skills = rng.normal(0, skill_deviation / POINTS_PER_LOGIT, player_count)
    for index in range(540):
        players = rng.choice(player_count, 4, replace=False)
        ranking = players[np.argsort(-skills[players] - rng.gumbel(size=4))]
        games.append(make_ranked_game(ranking.tolist(), day=index / 3))
    pool = create_pool(games[:180])
    context = pool.shard.apply_entry(make_batch(games[180:])).batch_context
    # The sides are in rank order, so the first side of each pair is its winner.
    return -np.log(2 * context.forecasts[0]).mean()


@pytest.mark.parametrize("player_count", [5, 70, 400])
@pytest.mark.parametrize("skill_deviation", [0, 20])
def test_forecasts_in_game_of_luck_are_as_good_as_coin(player_count, skill_deviation):
    losses = [compute_loss_above_coin(player_count, skill_deviation, seed) for seed in range(20)]
    assert np.mean(losses) < 0.0003


def test_forecasts_are_not_shrunk_once_results_depend_on_skill():
    skills = make_skills(20)
    pool = create_pool(generate_wins(dict.fromkeys(skills, 1500), 2000))
    assert pool.model.get_learned_parameters()["shrinkage"] > 0.5
    pool.rate_games(generate_wins(skills, 2000, seed=1, first_day=20))
    assert pool.model.get_learned_parameters()["shrinkage"] == 0
