"""Measure the models' CPU time per game, in memory on one core, and compare it with OpenSkill's.

A model's result is its fastest of three runs from an empty pool. Player lookup is excluded, also
for OpenSkill, which rates only the first games of each workload.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from openskill.models import PlackettLuce

from stream_rater.batches.game_decoder import convert_game_events
from stream_rater.engine.config.settings import STANDARD_MODELS
from stream_rater.engine.shard import Shard
from stream_rater.events.game_finished import GameFinished
from stream_rater.models.kernels.model_input import ModelInput
from stream_rater.models.model import RATING_UPDATE_DTYPE, Model
from stream_rater.models.settings import ModelSettings, RatingRules

RUN_COUNT = 3
OPENSKILL_PARTICIPANT_COUNT = 20_000


class Workload(NamedTuple):
    title: str
    game_count: int
    player_count: int
    side_count: int = 2
    team_size: int = 1
    batch_size: int = 10_000


WORKLOADS = [
    Workload("duels, 10,000 players", 300_000, 10_000),
    Workload("duels, 1,000,000 players", 1_000_000, 1_000_000),
    Workload("duels, one game per call", 20_000, 1000, batch_size=1),
    Workload("5 against 5", 50_000, 10_000, team_size=5),
    Workload("free-for-all of 8", 20_000, 10_000, side_count=8),
    Workload("free-for-all of 20,000", 1, 20_000, side_count=20_000),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--no-openskill",
        action="store_true",
        help="skip OpenSkill, which takes minutes for 20,000 sides",
    )
    parser.add_argument(
        "--small", action="store_true", help="run a hundredth of each workload, as a smoke test"
    )
    options = parser.parse_args()
    for workload in map(scale_down_workload, WORKLOADS) if options.small else WORKLOADS:
        model_input = generate_model_input(workload)
        print(workload.title)
        for name, settings in STANDARD_MODELS.items():
            durations = [time_model(settings, model_input, workload) for _ in range(RUN_COUNT)]
            print_result(name, min(durations) / workload.game_count)
        if not options.no_openskill:
            print_result("OpenSkill", time_openskill(model_input, workload))


def scale_down_workload(workload: Workload) -> Workload:
    player_count = max(100, workload.player_count // 100)
    return workload._replace(
        game_count=max(1, workload.game_count // 100),
        player_count=player_count,
        side_count=min(workload.side_count, player_count),
    )


def generate_model_input(workload: Workload) -> ModelInput:
    """Return the input for games of random teams, a second apart, ranked by skill plus noise."""
    rng, participants_per_game = np.random.default_rng(0), workload.side_count * workload.team_size
    games_per_round = workload.player_count // participants_per_game
    round_count = math.ceil(workload.game_count / games_per_round)
    # A game must not span two rounds, because it could then have the same player twice.
    round_size = games_per_round * participants_per_game
    permutations = [rng.permutation(workload.player_count)[:round_size] for _ in range(round_count)]
    players = np.concatenate(permutations)[: workload.game_count * participants_per_game]
    teams = players.reshape(-1, workload.side_count, workload.team_size)
    team_skills = rng.normal(size=workload.player_count)[teams].mean(axis=2)
    ranks = (team_skills + rng.gumbel(size=team_skills.shape)).argsort().argsort()
    events = [
        GameFinished(index, 1_700_000_000 + index, teams=game_teams, ranks=game_ranks)
        for index, (game_teams, game_ranks) in enumerate(
            zip(teams.tolist(), ranks.tolist(), strict=True)
        )
    ]
    context = Shard().apply_entry(convert_game_events(events).games).batch_context
    assert context
    # The kernels do not check bounds, so a rejected game would crash the benchmark.
    assert len(context.model_input.game_attributes) == workload.game_count
    return context.model_input


def time_model(settings: ModelSettings, model_input: ModelInput, workload: Workload) -> float:
    model = Model(settings, RatingRules())
    model.reserve_players(workload.player_count)
    updates = np.ones(len(model_input.participants), RATING_UPDATE_DTYPE)
    forecasts = np.ones(len(model_input.pairs))
    batches = np.split(
        np.arange(workload.game_count), range(0, workload.game_count, workload.batch_size)[1:]
    )
    return measure_cpu_seconds(
        [
            partial(model.rate_games, model_input, game_indices, updates, forecasts)
            for game_indices in batches
        ]
    )


def time_openskill(model_input: ModelInput, workload: Workload) -> float:
    """Return OpenSkill's CPU time per game, in seconds."""
    model, game_shape = PlackettLuce(), (workload.side_count, workload.team_size)
    game_count = max(1, OPENSKILL_PARTICIPANT_COUNT // math.prod(game_shape))
    player_rows = model_input.participant_states["player_row"]
    teams_by_game = player_rows.reshape(-1, *game_shape)[:game_count]
    ranks = model_input.sides["rank"].reshape(-1, workload.side_count)[:game_count]
    ratings = {row: model.rating() for row in teams_by_game.ravel().tolist()}

    def rate_game(teams: list[list[int]], game_ranks: list[int]) -> None:
        rated_teams = model.rate(
            [[ratings[row] for row in team] for team in teams], ranks=game_ranks
        )
        for team, players in zip(teams, rated_teams, strict=True):
            ratings.update(zip(team, players, strict=True))

    calls = [
        partial(rate_game, *game)
        for game in zip(teams_by_game.tolist(), ranks.tolist(), strict=True)
    ]
    return measure_cpu_seconds(calls) / len(calls)


def measure_cpu_seconds(calls: list[Callable[[], None]]) -> float:
    start = time.process_time()
    for call in calls:
        call()
    return time.process_time() - start


def print_result(name: str, seconds: float) -> None:
    print(
        f"  {name:10} {seconds * 1e6:16,.3f} µs per game {1 / seconds:16,.2f} games/s", flush=True
    )


if __name__ == "__main__":
    main()
