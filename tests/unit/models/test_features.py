"""What the adaptive model learns from features, against the true effects of simulated leagues."""

import random

import numpy as np
import pytest

from stream_rater.engine.calibration.windows import describe_learned_features
from tests.support.event_factories import make_win
from tests.support.in_memory_ledger import SingleModelPool
from tests.support.team_league import POINTS_PER_LOGIT, TeamLeague

GAME_COUNT = 6000


def rate_league(game_count=GAME_COUNT, edit_game=lambda game: game, **league_settings):
    """Return the pool, and its log-loss over the last two thirds of the league's games."""
    league, pool = TeamLeague(**league_settings), SingleModelPool("adaptive")
    games = list(map(edit_game, league.generate_games(game_count)))
    updates = pool.rate_games(games)[:: 2 * league.team_size][game_count // 3 :]
    return pool, -np.log(np.where(updates.score, updates.expected, 1 - updates.expected)).mean()


@pytest.fixture(scope="module")
def plain_loss():
    return rate_league()[1]


@pytest.fixture(scope="module")
def stats_loss():
    return rate_league(fields=("stats",))[1]


def test_stats_lower_log_loss(plain_loss, stats_loss):
    assert stats_loss < plain_loss - 0.015


def test_stat_weights_have_true_signs_for_each_role():
    pool, _ = rate_league(fields=("stats", "attributes"))
    learned_stats = pool.model.describe_features().stats
    weights = {(item.stat, item.role): item.player_weight for item in learned_stats}
    assert weights["kills", None] > abs(weights["emotes", None])
    assert weights["deaths", None] < -abs(weights["emotes", None])
    assert weights["wards", "support"] > abs(weights["wards", "tank"])
    assert weights["wards", "carry"] < -abs(weights["wards", "tank"])


@pytest.mark.parametrize("outlier_interval", [50, GAME_COUNT])
def test_absurd_stats_do_not_raise_log_loss(stats_loss, outlier_interval):
    def add_outlier(game):
        if game["game_id"] % outlier_interval == 0:  # This includes the first game.
            game["stats"][game["teams"][0][0]] |= {"kills": 1e30, "deaths": -1e9}
        return game

    assert rate_league(edit_game=add_outlier, fields=("stats",))[1] < stats_loss + 0.001


def test_uninformative_features_barely_raise_log_loss(plain_loss):
    rng = random.Random(0)

    def add_noise(game):
        stats = {name: {f"s{n}": rng.random() for n in range(30)} for name in game["stats"]}
        context = {"trace": f"t{game['game_id']}", "server": f"s{rng.randrange(300)}"}
        return game | {"stats": stats, "context": context}

    assert rate_league(edit_game=add_noise, fields=("stats", "attributes"))[1] < plain_loss + 0.008


def measure_padding_gain(game_count, **league_settings):
    """Return the mean change in the published ratings of 30 players if they pad their stats."""
    padders = frozenset(range(30))
    padded_ratings, honest_ratings = (
        rate_league(game_count, padders=players, **league_settings)[0].get_ratings()
        for players in (padders, frozenset())
    )
    return np.mean([padded_ratings[f"p{n}"][0] - honest_ratings[f"p{n}"][0] for n in padders])


@pytest.mark.parametrize("game_count", [500, 3000])
@pytest.mark.parametrize("padding_cost", [0.1, 0.3])
def test_padding_stats_at_cost_of_team_lowers_rating(game_count, padding_cost):
    assert measure_padding_gain(game_count, fields=("stats",), padding_cost=padding_cost) < 0


@pytest.mark.parametrize("padded_kills", [-8, 8])
def test_manipulating_stats_at_no_cost_does_not_raise_rating(padded_kills):
    fields = "stats", "context", "attributes"
    # The bound allows for the noise of a mean over 30 players.
    assert measure_padding_gain(3000, fields=fields, padded_kills=padded_kills) < 3


def test_rating_change_has_sign_of_result_whatever_the_stats():
    games = TeamLeague(fields=("stats", "context", "attributes")).generate_games(2000)
    updates = SingleModelPool("adaptive").rate_games(games)
    assert (np.sign(updates.rating_delta) == np.sign(updates.score - 0.5)).all()


def test_context_offsets_are_learned_for_key_that_is_not_first():
    def add_first_key(game):
        return game | {"context": {"build": f"b{game['game_id'] % 2}"} | game["context"]}

    settings = {"map_deviation": 0.7, "team_size": 1, "player_count": 100}
    pool, loss = rate_league(edit_game=add_first_key, fields=("context",), **settings)
    assert loss < rate_league(**settings)[1] - 0.015
    deviations = {key.key: key.offset_deviation for key in pool.model.describe_features().keys}
    assert deviations["map"] == pytest.approx(0.7 * POINTS_PER_LOGIT, rel=0.3)
    assert deviations["build"] < 0.2 * POINTS_PER_LOGIT


def test_hero_effects_and_familiarity_are_learned():
    settings = {"hero_deviation": 0.3, "familiarity": 0.2}
    pool, loss = rate_league(fields=("attributes",), **settings)
    assert loss < rate_league(**settings)[1] - 0.01
    (hero_key,) = (key for key in pool.model.describe_features().keys if key.key == "hero")
    effects = [hero_key.effects[f"h{index}"] for index in range(12)]
    assert np.corrcoef(effects, TeamLeague(**settings).hero_effects)[0, 1] > 0.85
    assert hero_key.familiarity == pytest.approx(0.2 * POINTS_PER_LOGIT, rel=0.3)


def test_party_advantage_is_learned_by_size():
    advantages = {2: 0.2, 3: 0.5}
    pool, loss = rate_league(fields=("parties",), party_advantages=advantages)
    assert loss < rate_league(party_advantages=advantages)[1] - 0.02
    expected_points = {size: logits * POINTS_PER_LOGIT for size, logits in advantages.items()}
    assert pool.model.describe_features().parties == pytest.approx(expected_points, abs=20)


def test_rare_values_past_limit_are_ignored_and_frequent_ones_replace_them():
    def add_unique_values(game):
        for name, attributes in game["attributes"].items():
            attributes["connection"] = f"{name} {game['game_id']}"
            if game["game_id"] < 500:  # The unique values fill the vocabulary first.
                del attributes["hero"]
        return game

    pool, _ = rate_league(3000, add_unique_values, fields=("attributes",))
    learned = pool.model.describe_features()
    assert {key.key: key.values for key in learned.keys} == {"role": 3, "hero": 12, "connection": 0}
    assert learned.ignored >= 6 * 3000 - 1024
    assert len(pool.model.export_features(0)["offsets"]) <= 300 * (3 + 12)


def test_stats_past_limit_do_not_replace_frequent_stat():
    def add_excess_stats(game):
        for name, stats in game["stats"].items():
            stats |= {f"s{index}": len(name) + index for index in range(45)}
            if game["game_id"] % 3 == 2:
                del stats["kills"]
        return game

    learned = rate_league(300, add_excess_stats, fields=("stats",))[0].model.describe_features()
    assert {item.stat: item.games for item in learned.stats}["kills"] == 200
    assert len(learned.stats) == 40


def test_real_use_is_within_limits():
    rng = random.Random(0)

    def add_many_features(game):
        for name in game["stats"]:
            game["stats"][name] = {f"s{index}": rng.random() for index in range(30)}
            game["attributes"][name] = {"role": rng.randrange(6), "hero": rng.randrange(200)}
        return game | {"context": {"map": rng.randrange(50), "mode": rng.randrange(5)}}

    pool, _ = rate_league(600, add_many_features, fields=("stats", "attributes"))
    learned = pool.model.describe_features()
    values = {key.key: key.values for key in learned.keys}
    assert values == {"role": 6, "hero": 200, "map": 50, "mode": 5}
    assert (len(learned.stats), learned.ignored) == (30 * (1 + 6), 0)


def test_value_that_identifies_player_is_not_reported():
    def add_email(game):
        for name, attributes in game["attributes"].items():
            attributes["email"] = f"{name}@example.com"
        return game

    pool, _ = rate_league(300, add_email, fields=("attributes",), player_count=30)
    effect_counts = {key.key: len(key.effects) for key in pool.model.describe_features().keys}
    assert effect_counts == {"role": 3, "hero": 12, "email": 0}


def test_player_id_as_key_stat_or_role_is_not_reported():
    pool = SingleModelPool("adaptive")
    fields = {"context": {"ana": "white", "map": "dust"}, "attributes": {"ana": {"role": "ana's"}}}
    pool.rate_games(
        [make_win("ana", "bo", stats={"ana": {"bo": n, "kills": n}}, **fields) for n in range(9)]
    )
    learned = describe_learned_features(pool.pool.models, pool.pool.player_index)
    assert [item.key for item in learned.keys] == ["map", "role"]
    assert [(item.stat, item.role) for item in learned.stats] == [("kills", None)]
