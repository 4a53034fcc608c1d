"""The properties of the adaptive model that features must not break."""

import random

import numpy as np
import pytest

from stream_rater.engine.commands.rebuilt_pool import deserialize_pool, serialize_pool
from stream_rater.engine.commands.result import CommandRejectedError
from stream_rater.engine.pool.validation import flatten_state
from stream_rater.engine.queries.prediction import preview_rating_updates
from stream_rater.models.features.validation import validate_feature_values
from tests.support.event_factories import make_batch, make_ranked_game, make_win
from tests.support.in_memory_ledger import InMemoryLedger, SingleModelPool, copy_via_snapshot
from tests.support.team_league import TeamLeague

FEATURE_FIELDS = "context", "attributes", "stats", "parties"


def generate_games(game_count=300):
    """Return games of every form. Some lack features, and some have values past the limits."""
    league = TeamLeague(FEATURE_FIELDS, 30, 4, 0.5, 0.3, 0.1, {2: 0.3})
    rng, games = random.Random(0), league.generate_games(game_count)
    for index, game in enumerate(games):
        first_team, second_team = game["teams"]
        game["scores"] = [rng.randrange(9), rng.randrange(9)]
        for name in first_team + second_team:
            game["attributes"][name]["connection"] = rng.randrange(5000)
            game["stats"][name][f"rare{rng.randrange(60)}"] = rng.random()
        if index % 5 == 1:
            del game["result"], game["scores"], game["parties"]
            game |= make_ranked_game([*first_team, second_team], rng.choices(range(4), k=5))
        elif index % 5 == 2:
            game["shares"] = {first_team[0]: 0.5}
            del game["stats"][second_team[0]]
        elif index % 5 == 3:
            games[index] = make_win(first_team[0], second_team[0], game_id=index, day=game["day"])
    return [make_win("p0", "p1", game_id="first"), *games]


def export_bytes(pool):
    return {key: table.tobytes() for key, table in flatten_state(pool.export_state()).items()}


@pytest.mark.parametrize("replaced_field", ["result", "scores", "stats"])
def test_forecast_does_not_depend_on_own_outcome(replaced_field):
    *history, game = generate_games()
    reversed_stats = dict(zip(game["stats"], reversed(game["stats"].values()), strict=True))
    outcomes = {"result": "1/2-1/2", "scores": [900, 0], "stats": reversed_stats}
    next_game = make_win(game["teams"][0][0], game["teams"][1][0], day=game["day"])
    forecasts = [
        SingleModelPool("adaptive").rate_games([*history, variant, next_game]).expected
        for variant in (game, game | {replaced_field: outcomes[replaced_field]})
    ]
    assert forecasts[0][:-2].tolist() == forecasts[1][:-2].tolist()
    assert forecasts[0][-1] != forecasts[1][-1]  # The outcome does affect later forecasts.


def test_preview_equals_forecast_and_leaves_pool_unchanged():
    pool, games = SingleModelPool("adaptive"), generate_games()
    pool.rate_games(games[:250])
    for game in [*games[250:], make_win("new", "p1", context={"map": "m0"}, day=2)]:
        state = export_bytes(pool.pool)
        previewed_updates = preview_rating_updates(pool.pool, make_batch([game]))[0].rating_updates
        assert export_bytes(pool.pool) == state
        assert previewed_updates["expected"].tolist() == pool.rate_games([game]).expected.tolist()


@pytest.mark.parametrize("batch_size", [1, 37])
def test_batching_and_snapshots_do_not_affect_state(batch_size):
    games, pool, reference = generate_games(), *(SingleModelPool("adaptive") for _ in range(2))
    expected_ratings = reference.rate_games(games).after.tolist()
    ratings = []
    for start in range(0, len(games), batch_size):
        ratings += pool.rate_games(games[start : start + batch_size]).after.tolist()
        pool.shard = copy_via_snapshot(pool.shard)
    assert ratings == expected_ratings
    assert reference.model.describe_features().ignored
    assert pool.model.describe_features() == reference.model.describe_features()


def test_order_of_sides_and_teammates_does_not_affect_ratings():
    games = TeamLeague(FEATURE_FIELDS, 30, party_advantages={2: 0.3}).generate_games(300)
    reversed_games = [
        game
        | {"teams": [team[::-1] for team in game["teams"][::-1]], "result": game["result"][::-1]}
        for game in games
    ]
    pool, reversed_pool = SingleModelPool("adaptive"), SingleModelPool("adaptive")
    pool.rate_games(games)
    reversed_pool.rate_games(reversed_games)
    for name, rating in pool.get_ratings().items():
        assert reversed_pool.get_ratings()[name] == pytest.approx(rating, abs=0.01)


def test_one_game_with_features_does_not_affect_games_without():
    games = TeamLeague(player_count=30).generate_games(500)
    games.insert(100, make_ranked_game([f"p{index}" for index in range(300)], game_id="large"))
    expected_ratings = SingleModelPool("adaptive").rate_games(games).after
    games[10] = games[10] | {"context": {"map": "dust"}}
    pool = SingleModelPool("adaptive")
    assert pool.rate_games(games).after == pytest.approx(expected_ratings, abs=0.01)
    assert pool.model.feature_state


def test_rebuild_reproduces_ratings_and_learned_features():
    games, ledger, reference = generate_games(), InMemoryLedger(), InMemoryLedger()
    ledger.apply_games(*games[:200])
    ledger.apply_command("void", game_ids=[50])
    ledger.rebuild_pool(between_parts=lambda: ledger.apply_games(*games[200:250]))
    ledger.apply_games(*games[250:])
    reference.apply_games(*(game for game in games if game["game_id"] != 50))
    assert ledger.get_ratings("adaptive") == reference.get_ratings("adaptive")
    model, reference_model = ledger.pool.models["adaptive"], reference.pool.models["adaptive"]
    assert model.describe_features() == reference_model.describe_features()


@pytest.mark.parametrize("command_type", ["set", "fix"])
def test_assigned_rating_replaces_skill_from_stats(command_type):
    pool = SingleModelPool("adaptive")
    pool.apply_games(*TeamLeague(("stats",), 30).generate_games(500))
    for name in ("p0", "p1"):
        pool.apply_command(command_type, player=name, rating=1700)
    forecast = pool.rate_games([make_win("p0", "p1", day=2.5)]).expected[0]
    assert forecast == pytest.approx(0.5, abs=0.02)


def test_forgotten_player_returns_as_newcomer():
    pool = SingleModelPool("adaptive")
    pool.apply_games(*generate_games())
    pool.apply_command("forget", player="p0")
    tables, row = pool.model.export_features(len(pool.pool.players)), pool.get_rows("p0")
    assert not np.any(tables["players"][row].view(np.uint8))
    game = make_win("p0", "new", context={"map": "m0"}, day=2)
    assert pool.rate_games([game]).expected[0] == pytest.approx(0.5)


def test_state_with_stat_that_is_nearly_always_zero_is_valid():
    pool, teams = SingleModelPool("adaptive"), [[f"{side}{n}" for n in range(128)] for side in "ab"]
    stats = {name: {"aces": float(name == "a0")} for team in teams for name in team}
    pool.rate_games([make_ranked_game(teams, stats=stats)] * 1200)
    tables = pool.model.export_features(256)
    validate_feature_values(tables)
    assert tables["terms"]["game_count"].tolist() == [1200]


@pytest.mark.parametrize(
    ("table_name", "field", "value"),
    [
        ("terms", "ordinal", 5000),
        ("terms", "first_parameter", 5000),
        ("terms", "key", 1),
        ("parameters", "kind", 9),
        ("parameters", "mean", -20),
        ("players", "mean_gain", np.nan),
        ("totals", "offsets", 10**6),
    ],
)
def test_invalid_feature_table_is_rejected(table_name, field, value):
    pool = SingleModelPool("adaptive")
    pool.rate_games(generate_games(20))
    live_pool = copy_via_snapshot(pool.shard).pools["default"]
    deserialize_pool(live_pool, serialize_pool(pool.pool))
    pool.model.export_features(30)[table_name][field] = value
    with pytest.raises(CommandRejectedError, match="component 'features adaptive'"):
        deserialize_pool(live_pool, serialize_pool(pool.pool))


def test_forget_erases_offsets_of_only_that_player():
    pool = SingleModelPool("adaptive")
    pool.apply_games(*[make_win("ana", "bo", context={"map": "dust"})] * 5)
    pool.apply_command("forget", player="ana")
    # A value is used from its third game on.
    assert pool.model.export_features(2)["offsets"]["game_count"].tolist() == [0, 3]
