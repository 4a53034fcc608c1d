"""The contract between a pool and its model, tested on every algorithm."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from stream_rater.models.model import RATING_UPDATE_DTYPE, Model
from tests.support.event_factories import (
    generate_wins,
    make_batch,
    make_draw,
    make_ranked_game,
    make_skills,
    make_win,
)
from tests.support.in_memory_ledger import MODEL_NAMES, SingleModelPool

pytestmark = pytest.mark.parametrize("model_name", MODEL_NAMES)


def prepare_model_input(games):
    """Return the model input of `games`, with the participant states filled in by a pool."""
    return SingleModelPool("elo").shard.apply_entry(make_batch(games)).batch_context.model_input


def allocate_outputs(model_input):
    """Return zeroed `updates` and `forecasts` arrays for `model_input`."""
    updates = np.zeros(len(model_input.participants), RATING_UPDATE_DTYPE)
    return updates, np.zeros(len(model_input.pairs))


def create_model(model_name):
    """Return a model with default settings, no games, and capacity for 100 players."""
    pool = SingleModelPool(model_name)
    pool.rate_games([make_win("ana", "bo")])
    model = Model(pool.model.settings, pool.model.rules)
    model.reserve_players(100)
    return model


def dump_model_state(model):
    return {name: table.tobytes() for name, table in model.export_state(100).items()}


def generate_extreme_games(seed, game_count):
    """Yield games with extreme values in every field, all of which the decoder accepts."""
    rng, day = random.Random(seed), -700_000
    for _ in range(game_count):
        side_count = rng.choice([2] * 30 + [3, 8, 66])
        players = rng.sample(range(100), min(100, side_count + rng.choice([0, 0, 1, 30])))
        teams = [players[side::side_count] for side in range(side_count)]
        day = min(2_000_000, day + rng.choice([0, 0, 0, 0.01, 1, 3000]))
        optional_fields = {
            "scores": [rng.choice([0, 1, 1e-300, 1e15, -1e15]) for _ in teams],
            "shares": {str(players[0]): rng.choice([5e-324, 0.01, 1])},
            "prior_ratings": {str(players[1]): rng.choice([-1e5, 0, 1e5, 1600])},
            "neutral": False,
        }
        ranks = [rng.choice([min(team), -(2**31), 2**31 - 1]) for team in teams]
        fields = {key: value for key, value in optional_fields.items() if rng.random() < 0.3}
        yield make_ranked_game(teams, ranks, day=day - rng.choice([0, 0, 500]), **fields)


@pytest.mark.parametrize("seed", range(3))
def test_extreme_games_give_bounded_updates_and_forecasts(model_name, seed):
    context = (
        SingleModelPool(model_name)
        .shard.apply_entry(make_batch(generate_extreme_games(seed, 1500)))
        .batch_context
    )
    updates, forecasts = context.rating_updates, context.forecasts[0]
    rating_deltas = updates["after"] - updates["before"]
    assert (np.abs(updates["after"]) <= 1e7).all()
    assert (np.abs(rating_deltas) < 1e4).all()
    assert ((updates["deviation"] >= 0) & (updates["deviation"] < 2000)).all()
    assert ((forecasts > 0) & (forecasts < 1)).all()
    assert (rating_deltas[updates["score"] == 1] >= 0).all()
    assert (rating_deltas[updates["score"] == 0] <= 0).all()


def test_batch_splits_and_state_restores_give_identical_bytes(model_name):
    model_input = prepare_model_input(generate_extreme_games(7, 300))
    reference, restored = create_model(model_name), create_model(model_name)
    expected_outputs, outputs = allocate_outputs(model_input), allocate_outputs(model_input)
    reference.rate_games(model_input, np.arange(300), *expected_outputs)
    for game_indices in np.split(np.arange(300), [0, 1, 2, 50, 51, 170]):
        tables, restored = restored.export_state(100), create_model(model_name)
        restored.restore_state({name: table.copy() for name, table in tables.items()})
        restored.rate_games(model_input, game_indices, *outputs)
    assert dump_model_state(restored) == dump_model_state(reference)
    assert [array.tobytes() for array in outputs] == [array.tobytes() for array in expected_outputs]


def test_models_rated_in_parallel_threads_match_single_threaded_state(model_name):
    model_input = prepare_model_input(generate_extreme_games(8, 2000))
    models = [create_model(model_name) for _ in range(4)]

    def rate_all_games(model):
        model.rate_games(model_input, np.arange(2000), *allocate_outputs(model_input))
        return dump_model_state(model)

    with ThreadPoolExecutor(4) as executor:
        states = list(executor.map(rate_all_games, models))
    assert states == [rate_all_games(create_model(model_name))] * 4


def test_preview_matches_rated_game_and_leaves_state_unchanged(model_name):
    history = list(generate_wins(make_skills(10), 200))
    final_games = [
        make_ranked_game([["p1", "newcomer"], ["p2", "p3"]], ranks, day=9)
        for ranks in ([1, 2], [2, 1])
    ]
    for final_game in final_games:
        model_input, model = prepare_model_input([*history, final_game]), create_model(model_name)
        updates, forecasts = allocate_outputs(model_input)
        preview_updates, preview_forecasts = allocate_outputs(model_input)
        model.rate_games(model_input, np.arange(200), updates, forecasts)
        expected_state, states = dump_model_state(model), model_input.participant_states.copy()
        states["player_row"][states["is_new"]] = -1  # The row of a player who is not in the pool.
        preview_input = model_input._replace(participant_states=states)
        model.preview_games(
            preview_input, np.array([199, 200, 200]), preview_updates, preview_forecasts
        )
        assert dump_model_state(model) == expected_state
        model.rate_games(model_input, np.array([200]), updates, forecasts)
        assert preview_updates[-4:].tolist() == updates[-4:].tolist()
        assert preview_forecasts[-1] == forecasts[-1]


def test_duel_kernel_matches_team_kernel(model_name):
    """The team kernel rates a duel if a player's share, the fraction played, is below 1."""
    rng, duels, team_games = random.Random(0), [], []
    for game in generate_wins(make_skills(20), 300, games_per_day=3):
        first_player = game["players"][0]
        game |= {"neutral": rng.random() < 0.5, "scores": [rng.randint(2, 9), 1]}
        game |= {"prior_ratings": {first_player: 1700}} if rng.random() < 0.5 else {}
        duels.append(game)
        team_games.append(game | {"shares": {first_player: 1 - 1e-12}})
    duel_updates = SingleModelPool(model_name).rate_games(duels)
    team_updates = SingleModelPool(model_name).rate_games(team_games)
    for column in RATING_UPDATE_DTYPE.names:
        assert duel_updates[column] == approx(team_updates[column], abs=1e-3)


def test_first_game_of_pool_has_even_forecast_and_opposite_deltas(model_name):
    updates = SingleModelPool(model_name).rate_game(make_win("ana", "bo"))
    assert (updates["ana"].before, updates["ana"].expected) == (1500, 0.5)
    assert updates["ana"].rating_delta == approx(-updates["bo"].rating_delta)


def test_draw_raises_lower_rated_player(model_name):
    updates = (
        SingleModelPool(model_name)
        .import_players(ana=1400, bo=1600)
        .rate_game(make_draw("ana", "bo"))
    )
    assert updates["ana"].rating_delta > 0 > updates["bo"].rating_delta


def test_win_against_stronger_opponent_gives_larger_delta(model_name):
    pool = SingleModelPool(model_name)
    for difference in (-300, 0, 300):
        pool.import_players(**{f"ana{difference}": 1500, f"bo{difference}": 1500 + difference})
    rating_deltas = pool.rate_games(
        [make_win(f"ana{difference}", f"bo{difference}") for difference in (-300, 0, 300)]
    ).rating_delta[::2]
    assert 0 < rating_deltas[0] < rating_deltas[1] < rating_deltas[2]


@pytest.mark.parametrize(
    ("pool_neutral", "game_neutral", "has_advantage"),
    [("true", None, False), ("true", False, True), ("false", None, True), ("false", True, False)],
)
def test_first_side_advantage_applies_only_to_non_neutral_games(
    model_name, pool_neutral, game_neutral, has_advantage
):
    pool = SingleModelPool(
        model_name, f"neutral = {pool_neutral}\nmodels.{model_name}.advantage = 100"
    )
    updates = pool.import_players(deviation=1, ana=1500, bo=1500).rate_game(
        make_win("ana", "bo", neutral=game_neutral)
    )
    # 0.64 is Elo's expected score for a lead of 100 points.
    assert updates["ana"].expected == approx(0.64 if has_advantage else 0.5, abs=0.002)


def test_prior_rating_applies_only_to_new_player(model_name):
    pool = SingleModelPool(model_name)
    updates = pool.rate_game(make_draw("ana", "bo", prior_ratings={"ana": 2000}))
    assert (updates["ana"].before, updates["bo"].before) == (2000, 1500)
    assert updates["ana"].expected > 0.7
    # 180 is the default `prior_deviation`.
    assert updates["ana"].deviation <= min(180, updates["bo"].deviation)
    next_updates = pool.rate_game(make_draw("ana", "bo", prior_ratings={"ana": 100}))
    assert next_updates["ana"].before == updates["ana"].after


def test_new_player_is_provisional_until_enough_games(model_name):
    pool = SingleModelPool(model_name)
    pool.rate_games([make_win("ana", "bo")])
    assert pool.get_player("ana")["provisional"]
    pool.rate_games([make_win("ana", "bo"), make_win("bo", "ana")] * 20)
    assert not pool.get_player("ana")["provisional"]


def test_participant_with_zero_playing_time_has_no_delta_and_no_weight(model_name):
    pool = SingleModelPool(model_name).import_players(ana=1500, star=2500, bo=1500)
    updates = pool.rate_game(make_ranked_game([["ana", "star"], ["bo"]], shares={"star": 0}))
    assert (updates["star"].rating_delta, updates["ana"].expected) == (0, approx(0.5))


def test_uneven_team_forecast_is_independent_of_mean_rating(model_name):
    def compute_expected_score(base_rating):
        pool = SingleModelPool(model_name).import_players(
            a=base_rating, b=base_rating + 100, c=base_rating + 200
        )
        return pool.rate_game(make_ranked_game([["a", "b"], ["c"]]))["a"].expected

    assert compute_expected_score(800) == approx(compute_expected_score(2400))


@pytest.mark.parametrize(
    ("settings", "floor"),
    [
        ("floor = 1450", 1450),
        ("earned_floors = [{peak=1480, floor=1440}, {peak=1900, floor=1800}]", 1440),
    ],
)
def test_floor_limits_losses_and_win_still_raises_rating(model_name, settings, floor):
    """A floor is a minimum rating. An earned floor applies once a player has reached its `peak`."""
    pool = SingleModelPool(model_name, settings)
    assert pool.rate_games([make_win(f"p{index}", "ana") for index in range(20)]).after[-1] == floor
    assert pool.rate_game(make_win("ana", "p0"))["ana"].rating_delta > 0


def test_floor_does_not_raise_rating_imported_below_it(model_name):
    pool = SingleModelPool(model_name, "floor = 1000").import_players(ana=900, bo=900)
    assert pool.rate_game(make_win("bo", "ana"))["ana"].after == 900


@pytest.mark.parametrize(("prior_ratings", "rating"), [(None, 1500), ({"0": 1900}, 1900)])
def test_new_fixed_player_keeps_initial_rating(model_name, prior_ratings, rating):
    model_input = prepare_model_input([make_win(0, 1, prior_ratings=prior_ratings), make_win(0, 1)])
    model_input.participant_states["is_fixed"][::2] = True
    updates, forecasts = allocate_outputs(model_input)
    create_model(model_name).rate_games(model_input, np.arange(2), updates, forecasts)
    assert updates["after"][::2].tolist() == [rating, rating]
    assert updates["after"][3] < 1500


@pytest.mark.parametrize("mean_rating", [800, 2200])
def test_imported_rating_scale_is_stable_over_years(model_name, mean_rating):
    """Only the stronger half of the imported players is active, and new players join each year."""
    skills = make_skills(200, mean_rating)
    pool = SingleModelPool(model_name).import_players(**skills)
    active_skills = dict(list(skills.items())[100:])
    assert np.abs(pool.rate_games(generate_wins(active_skills, 100)).rating_delta).max() < 32
    for year in range(3):
        newcomers = make_skills(10, mean_rating, f"year{year}-")
        updates = pool.rate_games(
            generate_wins(
                active_skills | newcomers, 5000, year, games_per_day=14, first_day=365 * year
            )
        )
        assert updates[updates.player == f"year{year}-0"][0].before == approx(mean_rating, abs=10)
    errors = [pool.get_rating(name) - skill for name, skill in active_skills.items()]
    assert np.mean(errors) == approx(0, abs=30)


@pytest.mark.parametrize(
    ("settings", "player_count", "expected_rating"),
    [("", 5, 1500), ("follow_imports = false", 50, 1500), ("initial_rating = 1000", 50, 1000)],
)
def test_newcomer_gets_initial_rating_when_imported_mean_does_not_apply(
    model_name, settings, player_count, expected_rating
):
    """The imported mean needs 20 players, `follow_imports` and the default `initial_rating`."""
    pool = SingleModelPool(model_name, settings).import_players(**make_skills(player_count, 2200))
    assert pool.rate_game(make_win("new", "p0"))["new"].before == expected_rating


def test_set_ratings_maps_zero_deviation_to_established_and_nan_to_newcomer(model_name):
    model, ratings = create_model(model_name), np.full(2, 1500.0)
    model.set_ratings(np.arange(2), ratings, np.array([0, np.nan]), ratings)
    established_deviation, newcomer_deviation = model.get_published_ratings(np.arange(2))[1]
    # 80 is `ESTABLISHED_DEVIATION`. Elo has no deviation.
    assert established_deviation == (0 if model_name == "elo" else approx(80))
    assert (newcomer_deviation > 200) == (model_name != "elo")


def test_shift_and_set_ratings_change_only_target_players(model_name):
    pool = SingleModelPool(model_name)
    pool.rate_games(generate_wins(make_skills(6), 300))
    rows = pool.get_rows(*make_skills(6))
    ratings, deviations = pool.model.get_published_ratings(rows)
    skills = pool.model.get_skill_ratings(rows)
    pool.model.shift_ratings(rows[:1], np.array([250.0]))
    pool.model.set_ratings(rows[1:2], np.array([2000.0]), deviations[1:2], np.array([2000.0]))
    assert pool.model.get_published_ratings(rows)[0] == approx(
        [ratings[0] + 250, 2000, *ratings[2:]]
    )
    assert pool.model.get_skill_ratings(rows) == approx(
        [skills[0] + 250, 2000, *skills[2:]], abs=1e-3
    )
    assert pool.model.get_published_ratings(rows)[1] == approx(deviations)


def test_published_rating_is_clamped_to_maximum(model_name):
    model = create_model(model_name)
    model.set_ratings(np.arange(2), np.array([1e9, 0]), np.full(2, 60.0), np.zeros(2))
    model.shift_ratings(np.arange(2), np.array([1e9, -1e9]))
    assert model.get_published_ratings(np.arange(2))[0].tolist() == [1e7, -1e7]


def test_idle_deviation_grows_up_to_maximum(model_name):
    pool = SingleModelPool(model_name).import_players(ana=1500)
    deviations = pool.model.compute_idle_deviations(
        pool.get_rows(*["ana"] * 4), np.array([-5, 0, 100, 1e6])
    )
    if model_name == "elo":
        assert not deviations.any()
    else:
        # 60 is the imported deviation, and 350 is the maximum.
        assert deviations[[0, 1, 3]] == approx([60, 60, 350])
        assert 70 < deviations[2] < 80
