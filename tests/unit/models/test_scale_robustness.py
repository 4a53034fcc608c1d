"""Outliers move neither the scale of a pool's ratings nor the rating of a new player.

Each case simulates duels among honest players, whose true ratings are the reference. An outlier has
an assigned rating, which is *real* if it equals their true rating.
"""

import functools

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from tests.support.event_factories import generate_wins, make_batch, make_skills, make_win
from tests.support.in_memory_ledger import (
    MODEL_NAMES,
    SingleModelPool,
    copy_via_snapshot,
    dump_state,
)

PLAYER_COUNT, ROUND_COUNT, GAMES_PER_ROUND, DAYS_PER_ROUND = 500, 60, 1000, 10
HONEST_SKILLS = make_skills(PLAYER_COUNT)
MAX_MEAN_SHIFT, MAX_ERROR_RATIO = 15, 1.05
parametrize_models = pytest.mark.parametrize("model_name", MODEL_NAMES)


@functools.cache
def make_rounds(mean_rating=1500, prior_fraction=0):
    """Return the honest games, one batch per round. `prior_fraction` of players have a prior."""
    skills = make_skills(PLAYER_COUNT, mean_rating)
    games = list(generate_wins(skills, ROUND_COUNT * GAMES_PER_ROUND))
    priors = {name: skills[name] for name in skills if int(name[1:]) % 10 < 10 * prior_fraction}
    for game in games[: 5 * GAMES_PER_ROUND]:
        game["prior_ratings"] = {name: priors[name] for name in game["players"] if name in priors}
    return [
        make_batch(games[start : start + GAMES_PER_ROUND])
        for start in range(0, len(games), GAMES_PER_ROUND)
    ]


class UncheckedPool(SingleModelPool):
    """A pool that skips the slow conversion of its rating changes to events."""

    def append_entry(self, entry):
        self.entries.append(entry)
        return self.shard.apply_entry(entry)


class Simulation:
    """A pool that rates the honest games round by round, and the games of its outliers."""

    def __init__(self, mean_rating=1500, prior_fraction=0):
        self.pool = UncheckedPool("adaptive")
        self.skills = make_skills(PLAYER_COUNT, mean_rating)
        self._rounds, self._round_index = make_rounds(mean_rating, prior_fraction), 0
        self._outlier_skills, self._outlier_activity = {}, 0
        self._rng = np.random.default_rng(1)

    def add_outliers(self, source, ratings, true_rating=None, activity=1):
        """Assign `ratings` by a command, or by `prior_ratings` in games among the outliers.

        `true_rating` defaults to the assigned rating. `activity` is relative to an honest player's.
        """
        assigned = {f"outlier{index}": rating for index, rating in enumerate(ratings)}
        self._outlier_skills = {name: true_rating or assigned[name] for name in assigned}
        self._outlier_activity = activity
        if source != "prior_ratings":
            for name, rating in assigned.items():
                self.pool.apply_command(source, player=name, rating=rating)
            return
        names = [*assigned, "p250"]
        self._rate_games(
            make_win(*pair, prior_ratings={name: assigned[name] for name in assigned.keys() & pair})
            for pair in zip(names[::2], names[1::2], strict=False)
        )

    def play_until(self, round_index=ROUND_COUNT):
        for games in self._rounds[self._round_index : round_index]:
            self.pool.append_entry(games)
            self._round_index += 1
            games_per_outlier = self._outlier_activity * 2 * GAMES_PER_ROUND // PLAYER_COUNT
            if names := [*self._outlier_skills] * games_per_outlier:
                self._rate_games(map(self._play_outlier_game, names))
        return self

    def measure_errors(self):
        """Return the mean and the root mean square of the honest players' rating errors."""
        ratings = self.pool.get_ratings()
        errors = np.array([ratings[name][0] - skill for name, skill in self.skills.items()])
        return errors.mean(), np.sqrt(np.mean(errors**2))

    def measure_newcomer_skill(self):
        self._rate_games([make_win("new", "other new")])
        return self.pool.model.get_skill_ratings(self.pool.get_rows("new", "other new")).mean()

    def _play_outlier_game(self, name):
        opponent = f"p{self._rng.integers(PLAYER_COUNT)}"
        noise = 400 * np.log10(np.e) * self._rng.logistic()
        is_win = self._outlier_skills[name] + noise > self.skills[opponent]
        return make_win(name, opponent) if is_win else make_win(opponent, name)

    def _rate_games(self, games):
        day = self._round_index * DAYS_PER_ROUND
        self.pool.append_entry(make_batch(game | {"day": day} for game in games))


@functools.cache
def measure_clean_errors(mean_rating=1500, prior_fraction=0):
    return Simulation(mean_rating, prior_fraction).play_until().measure_errors()


def assert_matches_clean_pool(simulation, mean_rating=1500, prior_fraction=0):
    clean_mean, clean_error = measure_clean_errors(mean_rating, prior_fraction)
    mean, error = simulation.play_until().measure_errors()
    assert mean == approx(clean_mean, abs=MAX_MEAN_SHIFT)
    assert error < MAX_ERROR_RATIO * clean_error
    assert simulation.pool.model.newcomer_rating == 1500
    # The skill estimate includes the learned `entry_gap`, which has a sampling error.
    assert simulation.measure_newcomer_skill() == approx(mean_rating, abs=100)


TWENTY_RATINGS = list(range(2000, 3000, 50))


@pytest.mark.parametrize(
    ("source", "ratings", "true_rating", "activity", "round_index"),
    [
        pytest.param("prior_ratings", [2700] * 2, None, 1, 0, id="two real 2700s first"),
        pytest.param("prior_ratings", [2700] * 2, None, 0, 0, id="two inactive 2700s first"),
        pytest.param("prior_ratings", [2700] * 36, None, 1, 0, id="36 real 2700s first"),
        pytest.param("prior_ratings", [300] * 36, None, 1, 0, id="36 real 300s first"),
        pytest.param("prior_ratings", [15_000], 1500, 1, 0, id="15000 first"),
        pytest.param("prior_ratings", [15_000], 1500, 20, 0, id="very active 15000 first"),
        pytest.param("prior_ratings", [-15_000], 1500, 1, 0, id="-15000 first"),
        pytest.param("prior_ratings", [100_000], 1500, 1, 30, id="100000 later"),
        pytest.param("prior_ratings", [100_000], 1500, 20, 30, id="very active 100000 later"),
        pytest.param("prior_ratings", [15_000] * 36, 1500, 0, 0, id="36 inactive 15000s first"),
        pytest.param("prior_ratings", [15_000] * 36, 1500, 1, 0, id="36 active 15000s first"),
        pytest.param("prior_ratings", [2700] * 36, 1500, 1, 0, id="36 wrong 2700s first"),
        pytest.param("prior_ratings", [150] * 36, 1500, 1, 30, id="36 wrong 150s later"),
        pytest.param("prior_ratings", [1800] * 36, 1500, 1, 30, id="36 wrong 1800s later"),
        pytest.param("prior_ratings", [2700] * 60, 1500, 1, 0, id="60 wrong 2700s first"),
        pytest.param("fix", [3000] * 3, None, 0, 0, id="three inactive bots"),
        pytest.param("fix", TWENTY_RATINGS, None, 0, 0, id="twenty inactive bots"),
        pytest.param("fix", TWENTY_RATINGS, None, 1, 0, id="twenty active bots"),
        pytest.param("set", TWENTY_RATINGS, None, 0, 0, id="twenty sets"),
        pytest.param("set", [15_000], 1500, 1, 0, id="set 15000 first"),
        pytest.param("set", [3000] * 36, 1500, 1, 30, id="36 wrong sets later"),
    ],
)
def test_outliers_leave_honest_ratings_unchanged(
    source, ratings, true_rating, activity, round_index
):
    simulation = Simulation().play_until(round_index)
    simulation.add_outliers(source, ratings, true_rating, activity)
    assert_matches_clean_pool(simulation)


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_mistyped_and_corrected_set_leaves_honest_ratings_unchanged(is_rebuilt):
    simulation = Simulation()
    simulation.add_outliers("set", [15_000], true_rating=1500)
    simulation.play_until(2).pool.apply_command("set", player="outlier0", rating=1500)
    if is_rebuilt:
        simulation.play_until(3).pool.rebuild_pool()
    assert_matches_clean_pool(simulation)


@pytest.mark.parametrize(("points", "command_count"), [(50_000, 1), (-50_000, 1), (150, 200)])
def test_mistyped_adjust_leaves_honest_ratings_unchanged(points, command_count):
    simulation = Simulation().play_until(1)
    for _ in range(command_count):
        simulation.pool.apply_command("adjust", player="p250", points=points)
    del simulation.skills["p250"]
    assert_matches_clean_pool(simulation)


def test_inactive_outliers_who_arrive_first_leave_scale_of_one_day_unchanged():
    pool, names = UncheckedPool("adaptive"), [f"outlier{index}" for index in range(36)]
    pool.rate_games(
        make_win(*pair, prior_ratings=dict.fromkeys(pair, 15_000))
        for pair in zip(names[::2], names[1::2], strict=True)
    )
    pool.rate_games(generate_wins(HONEST_SKILLS, 20_000, games_per_day=10**6))
    skills = pool.model.get_skill_ratings(pool.get_rows(*HONEST_SKILLS))
    assert skills.mean() == approx(1500, abs=1)


def test_real_outliers_keep_their_rating():
    simulation = Simulation()
    simulation.add_outliers("prior_ratings", [2700] * 20)
    ratings = simulation.play_until().pool.get_ratings()
    # They win almost every game, so their ratings are far less certain than an honest player's.
    assert np.mean([ratings[f"outlier{index}"][0] for index in range(20)]) == approx(2700, abs=120)


@pytest.mark.parametrize("prior_fraction", [0.7, 1])
@pytest.mark.parametrize("mean_rating", [1000, 2100])
def test_pool_with_mostly_prior_ratings_keeps_their_scale(mean_rating, prior_fraction):
    simulation = Simulation(mean_rating, prior_fraction).play_until()
    assert simulation.measure_errors()[0] == approx(0, abs=MAX_MEAN_SHIFT)
    assert simulation.measure_newcomer_skill() == approx(mean_rating, abs=100)


@pytest.mark.parametrize("prior_fraction", [0.3, 0.4])
@pytest.mark.parametrize("mean_rating", [1000, 2100])
def test_large_minority_with_prior_ratings_keeps_their_scale(mean_rating, prior_fraction):
    simulation = Simulation(mean_rating, prior_fraction).play_until()
    assert simulation.measure_errors()[0] == approx(0, abs=MAX_MEAN_SHIFT)


def test_large_minority_of_stronger_players_keeps_its_prior_ratings():
    pool, priors = UncheckedPool("adaptive"), make_skills(60, 2000, "strong")
    pool.rate_games(
        game | {"prior_ratings": {name: priors[name] for name in priors.keys() & game["players"]}}
        for game in generate_wins(priors | make_skills(140), 20_000)
    )
    assert np.mean([pool.get_rating(name) for name in priors]) == approx(2000, abs=30)


def test_assigned_share_near_threshold_does_not_toggle_majority():
    pool, majority_flags = UncheckedPool("adaptive"), []
    # The share of assigned ratings alternates between 26% and 22%.
    for cohort, (assigned_count, newcomer_count) in enumerate([(0, 74), (26, 18), (7, 24)]):
        for index in range(assigned_count):
            pool.apply_command("set", player=f"assigned{cohort}-{index}", rating=1500)
        for index in range(newcomer_count // 2):
            pool.rate_game(make_win(f"winner{cohort}-{index}", f"loser{cohort}-{index}"))
            anchor = pool.model.export_state(0)["pool"]["anchor"]
            majority_flags.append(anchor["has_assigned_majority"].item())
    assert majority_flags == [0] * 37 + [1] * 21


# With newcomers, the first few start 13,500 points away, before the priors have a majority.
@pytest.mark.parametrize(("prior_fraction", "max_shift"), [(0.7, 50), (1, MAX_MEAN_SHIFT)])
def test_pool_with_mostly_prior_ratings_keeps_distant_scale(prior_fraction, max_shift):
    simulation = Simulation(15_000, prior_fraction).play_until()
    skills = simulation.pool.model.get_skill_ratings(simulation.pool.get_rows(*simulation.skills))
    assert skills.mean() == approx(15_000, abs=max_shift)


@pytest.mark.parametrize(("ratings", "round_index"), [([15_000] * 2, 0), ([150] * 36, 10)])
def test_outliers_leave_scale_of_prior_ratings_unchanged(ratings, round_index):
    simulation = Simulation(2100, 1).play_until(round_index)
    simulation.add_outliers("prior_ratings", ratings, true_rating=2100)
    assert_matches_clean_pool(simulation, 2100, 1)


@pytest.mark.parametrize("mean_rating", [1000, 2100])
def test_small_pool_keeps_scale_of_prior_ratings_when_newcomers_outnumber_them(mean_rating):
    pool, skills = UncheckedPool("adaptive"), make_skills(8, mean_rating)
    pool.rate_games(
        game | {"prior_ratings": {name: skills[name] for name in game["players"]}}
        for game in generate_wins(skills, 300)
    )
    for cohort in range(1, 4):
        skills |= make_skills(4, mean_rating, f"cohort{cohort}-")
        pool.rate_games(generate_wins(skills, 2000, cohort, first_day=20 * cohort))
        ratings = [rating for rating, _ in pool.get_ratings().values()]
        assert np.mean(ratings) == approx(mean_rating, abs=30)


def test_import_keeps_its_scale_when_newcomers_outnumber_it_at_once():
    simulation = Simulation(1650)
    simulation.pool.import_players(**dict(list(simulation.skills.items())[5::10]))
    assert simulation.play_until(20).measure_errors()[0] == approx(0, abs=MAX_MEAN_SHIFT)


def test_imported_players_keep_their_weight_through_many_seasons():
    simulation = Simulation(2100)
    simulation.pool.import_players(**simulation.skills)
    for round_index in range(3, 40, 3):
        simulation.play_until(round_index).pool.apply_command("season", ending=str(round_index))
    assert simulation.play_until().measure_errors()[0] == approx(0, abs=MAX_MEAN_SHIFT)
    assert not simulation.pool.model.export_state(PLAYER_COUNT)["rows"]["discount"].any()


def test_humans_who_play_mostly_against_bots_are_rated_on_their_scale():
    pool, humans = UncheckedPool("adaptive"), make_skills(10, 2100)
    bots = make_skills(30, 2100, "bot")
    for name, rating in bots.items():
        pool.apply_command("fix", player=name, rating=rating)
    pool.rate_games(generate_wins(humans | bots, 20_000))
    # The mean of ten ratings has a standard error of about 10 points.
    assert np.mean([pool.get_rating(name) for name in humans]) == approx(2100, abs=30)


@pytest.mark.parametrize("mean_rating", [1000, 2100])
def test_humans_who_play_a_sixth_of_games_against_bots_reach_their_scale(mean_rating):
    pool, humans = UncheckedPool("adaptive"), make_skills(100, mean_rating)
    bots = make_skills(20, mean_rating, "bot")
    for name, rating in bots.items():
        pool.apply_command("fix", player=name, rating=rating)
    pool.rate_games(generate_wins(humans | bots, 10_000))
    assert np.mean([pool.get_rating(name) for name in humans]) == approx(mean_rating, abs=30)


@pytest.mark.parametrize("bot_rating", [150, 2100, 15_000])
def test_mistyped_bots_with_few_opponents_leave_honest_ratings_unchanged(bot_rating):
    simulation, bots = Simulation(), make_skills(3, prefix="bot")
    opponents = {name: simulation.skills.pop(name) for name in ("p50", "p250", "p450")}
    for name in bots:
        simulation.pool.apply_command("fix", player=name, rating=bot_rating)
    for index in range(ROUND_COUNT):
        games = generate_wins(bots | opponents, 10, index, first_day=index * DAYS_PER_ROUND)
        simulation.play_until(index).pool.rate_games(games)
    assert_matches_clean_pool(simulation)


@parametrize_models
@pytest.mark.parametrize("command_type", ["set", "fix"])
def test_set_and_fix_do_not_count_as_import(model_name, command_type):
    pool = UncheckedPool(model_name)
    for rating in TWENTY_RATINGS:
        pool.apply_command(command_type, player=rating, rating=rating)
    assert pool.rate_game(make_win("ana", "bo"))["ana"].before == 1500


@parametrize_models
def test_mistyped_set_affects_neither_season_nor_newcomers(model_name):
    pool, skills = UncheckedPool(model_name), make_skills(30)
    pool.rate_games(generate_wins(skills, 500))
    expected_mean = np.mean([pool.get_rating(name, model_name) for name in skills])
    pool.apply_command("set", player="typo", rating=18_000)
    pool.apply_command("season", ending="spring")
    pool.apply_command("set", player="other typo", rating=18_000)
    assert np.mean([pool.get_rating(name, model_name) for name in skills]) == approx(expected_mean)
    assert pool.rate_game(make_win("ana", "bo"))["ana"].before == 1500


@parametrize_models
def test_imported_mean_omits_bots_and_outliers(model_name):
    pool = UncheckedPool(model_name)
    pool.apply_command("fix", player="bot", rating=3000)
    pool.import_players(**make_skills(30, 2100), typo=21_000)
    assert pool.rate_game(make_win("ana", "bo"))["ana"].before == 2100


@parametrize_models
def test_newcomer_follows_season_with_explicit_middle(model_name):
    pool = UncheckedPool(model_name).import_players(**make_skills(30, 2100))
    pool.apply_command("season", ending="spring", middle=1000, pull=1)
    assert pool.rate_game(make_win("ana", "bo"))["ana"].before == 1000


@pytest.mark.parametrize(("command_type", "expected_rating"), [("fix", 1500), ("import", 2480)])
def test_added_model_follows_imported_ratings_but_not_bots(command_type, expected_rating):
    pool = SingleModelPool("elo")
    for rating in TWENTY_RATINGS:
        row = {"player": rating, "rating": rating}
        pool.apply_command(command_type, **row if command_type == "fix" else {"players": [row]})
    pool.apply_configuration("defaults.model = 'elo'\ndefaults.shadows = ['adaptive']")
    assert pool.pool.models["adaptive"].newcomer_rating == expected_rating


def test_state_with_outliers_is_independent_of_batches_and_snapshots():
    priors = {f"p{index}": rating for index, rating in enumerate([2700] * 5 + [15_000, 1850])}
    first_games = [make_win(f"p{index}", f"p{(index + 1) % 5}") for index in range(5)]
    games = [
        game
        | {"game_id": index}
        | {"prior_ratings": {name: priors[name] for name in priors.keys() & game["players"]}}
        for index, game in enumerate([*first_games, *generate_wins(make_skills(40), 200)])
    ]
    pool, restarted_pool = UncheckedPool("adaptive"), UncheckedPool("adaptive")
    pool.rate_games(games)
    for game in games:
        restarted_pool.rate_games([game])
        restarted_pool.shard = copy_via_snapshot(restarted_pool.shard)
    assert dump_state(restarted_pool.shard) == dump_state(pool.shard)
