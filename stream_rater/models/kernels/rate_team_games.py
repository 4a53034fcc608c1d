"""The general rating loop of all algorithms, which handles teams, shares, rankings and bots.

A side's skill is the share-weighted mean skill of its players, times the algorithm's team scale,
plus the side's advantage. Pairs of sides are compared as in a duel: all pairs, or a sample in a
*large game*, which has more than `MAX_FULLY_PAIRED_SIDES` sides. The evidence on a side is summed
over its comparisons, and is then marginalized for each of its players, so a player with a larger
share or variance gets a larger update. Elo ignores the evidence, and uses the side's mean score.

A *share* is the fraction of the game that a player played, and a side's size is its sum of shares.
*Evidence* is the gradient and the Fisher information of the result's log-likelihood. To marginalize
it for one player is to reduce it by the uncertainty of the teammates' skills.

A `team` is a scratch row with one side's intermediate values. A *cell* is a field of that row
which holds a float or a dual number, depending on the algorithm.
"""

from typing import NamedTuple

import numpy as np

from stream_rater.batches.game_batch import get_participant_range
from stream_rater.jit.array_types import FloatArray, IntArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_before_typing, inline_function, kernel
from stream_rater.jit.dual_numbers import add_to_cell, read_cell, write_cell
from stream_rater.jit.intrinsics import prefetch_row
from stream_rater.models.kernels.interface import (
    Evidence,
    PairComparison,
    PlayerResult,
    RatingAlgorithm,
    marginalize_evidence,
)
from stream_rater.models.kernels.model_input import (
    MAX_FULLY_PAIRED_SIDES,
    SAMPLED_PAIRS_PER_SIDE,
    ModelInput,
)
from stream_rater.models.kernels.participant_update import (
    ModelTables,
    apply_update,
    clamp_probability,
    compute_score_margin,
    has_first_side_advantage,
    is_duel,
    prefetch_game,
    prepare_participant,
)

REFERENCE_OPPONENT_COUNT = 48
"""The number of sides, evenly spaced by rank, against which each side of a large game is rated.

The sampled pairs of such a game serve only for forecasts and for learning pool parameters.
"""


class KernelCall(NamedTuple):
    """The arguments of `rate_team_games`."""

    algorithm: RatingAlgorithm
    tables: ModelTables
    teams: StructuredArray
    model_input: ModelInput
    game_indices: IntArray
    updates: StructuredArray
    forecasts: FloatArray


def create_team_dtype(cell_dtype: np.dtype[np.void]) -> np.dtype[np.void]:
    """Return the dtype of one side's intermediate values, each of which has `cell_dtype`."""
    cell_names = "mean", "variance", "gradient", "information"
    float_names = "size", "scale", "comparison_count", "score_sum", "expected_score_sum"
    return np.dtype(
        [(name, cell_dtype) for name in cell_names] + [(name, "f8") for name in float_names]
    )


@kernel
def rate_team_games(
    algorithm: RatingAlgorithm,
    tables: ModelTables,
    teams: StructuredArray,
    model_input: ModelInput,
    game_indices: IntArray,
    updates: StructuredArray,
    forecasts: FloatArray,
) -> int:
    """Rate a prefix of `game_indices`, and return its length.

    Stops at a duel, or at a game with more sides than the scratch array `teams` has rows.
    """
    for rated_count, game_index in enumerate(game_indices):
        first_side = model_input.side_offsets[game_index]
        side_count = model_input.side_offsets[game_index + 1] - first_side
        if side_count > len(teams) or is_duel(model_input, game_index):
            return rated_count
        for index in prefetch_game(model_input, game_indices, rated_count, updates):
            prefetch_row(tables.player_states, model_input.participant_states[index].player_row)
        prepare_teams(algorithm, tables, teams, model_input, game_index)
        compare_teams(algorithm, teams, model_input, game_index, forecasts)
        for side in range(side_count):
            _update_team(algorithm, tables, teams[side], model_input, first_side + side, updates)
        algorithm.finish_game()
    return len(game_indices)


@inline_before_typing
def prepare_teams(
    algorithm: RatingAlgorithm,
    tables: ModelTables,
    teams: StructuredArray,
    model_input: ModelInput,
    game_index: int,
) -> None:
    """Begin the game, and store the skill distribution of each side in `teams`."""
    first_side = model_input.side_offsets[game_index]
    side_count = model_input.side_offsets[game_index + 1] - first_side
    attributes = model_input.game_attributes[game_index]
    total_share, has_bot = _summarize_participants(model_input, game_index)
    algorithm.begin_game(attributes.finished_at, has_bot)
    for side in range(side_count):
        has_advantage = side == 0 and has_first_side_advantage(tables.rating_scale[0], attributes)
        _prepare_team(
            algorithm,
            tables,
            teams[side],
            model_input,
            first_side + side,
            total_share / side_count,
            has_advantage,
        )


@inline_before_typing
def compare_teams(
    algorithm: RatingAlgorithm,
    teams: StructuredArray,
    model_input: ModelInput,
    game_index: int,
    forecasts: FloatArray,
) -> None:
    """Forecast the game, and add its result to `teams`."""
    first_side = model_input.side_offsets[game_index]
    side_count = model_input.side_offsets[game_index + 1] - first_side
    algorithm.update_pool_means()
    _compare_pairs(algorithm, teams, model_input, game_index, first_side, side_count, forecasts)
    if side_count > MAX_FULLY_PAIRED_SIDES:
        _compare_with_reference_opponents(
            algorithm, teams, model_input.side_rankings, first_side, side_count
        )


@inline_before_typing
def _summarize_participants(model_input: ModelInput, game_index: int) -> tuple[float, bool]:
    """Return the sum of the participants' shares, and whether any participant is a bot."""
    total_share, has_bot = 0.0, False
    for index in get_participant_range(
        model_input.side_offsets, model_input.participant_offsets, game_index
    ):
        total_share += model_input.participants[index].share
        has_bot |= model_input.participant_states[index].is_fixed
    return total_share, has_bot


@inline_before_typing
def _prepare_team(
    algorithm: RatingAlgorithm,
    tables: ModelTables,
    team: StructuredRow,
    model_input: ModelInput,
    side_index: int,
    mean_side_size: float,
    has_advantage: bool,
) -> None:
    """Prepare the side's participants, and store its size and its skill distribution in `team`."""
    participant_range = range(
        model_input.participant_offsets[side_index], model_input.participant_offsets[side_index + 1]
    )
    team.size, team.scale = 0.0, algorithm.get_team_scale(max(1.0, mean_side_size))
    for index in participant_range:
        team.size += model_input.participants[index].share
    write_cell(team.mean, algorithm.get_side_advantage(has_advantage, team.size / mean_side_size))
    write_cell(team.variance, 0.0)
    _clear_results(team)
    for index in participant_range:
        state, participant = model_input.participant_states[index], model_input.participants[index]
        player = tables.player_states[state.player_row]
        prepare_participant(
            algorithm, tables.rating_scale[0], player, state, participant.prior_rating
        )
        mean, variance = algorithm.get_skill(player, state.is_fixed)
        weight = get_player_weight(team, participant.share)
        add_to_cell(team.mean, mean * weight)
        add_to_cell(team.variance, variance * (0.0 if state.is_fixed else weight * weight))


@inline_before_typing
def _compare_pairs(
    algorithm: RatingAlgorithm,
    teams: StructuredArray,
    model_input: ModelInput,
    game_index: int,
    first_side: int,
    side_count: int,
    forecasts: FloatArray,
) -> None:
    """Forecast each of the game's pairs, and add its result to both teams."""
    # In a large game, a side is in the pairs that it samples, and in as many that others sample.
    weight = compute_comparison_weight(
        side_count - 1 if side_count <= MAX_FULLY_PAIRED_SIDES else 2 * SAMPLED_PAIRS_PER_SIDE
    )
    for pair_index in range(
        model_input.pair_offsets[game_index], model_input.pair_offsets[game_index + 1]
    ):
        pair = model_input.pairs[pair_index]
        team, opponent = teams[pair.first_side - first_side], teams[pair.second_side - first_side]
        margin = compute_score_margin(model_input.sides, pair)
        comparison = _create_comparison(team, opponent, pair.score, margin, weight)
        expected_score, evidence, opponent_evidence = algorithm.compare_pair(comparison)
        forecasts[pair_index] = expected_score = clamp_probability(expected_score)
        _add_result(team, pair.score, expected_score, evidence)
        _add_result(opponent, 1 - pair.score, 1 - expected_score, opponent_evidence)


@inline_before_typing
def _compare_with_reference_opponents(
    algorithm: RatingAlgorithm,
    teams: StructuredArray,
    side_rankings: StructuredArray,
    first_side: int,
    side_count: int,
) -> None:
    """Recompute the results of each side of a large game, against the reference opponents.

    Every side has the same opponents, and its score against each of them is its `mean_score`.
    Of two sides that differ only in rank, the better one therefore never gets a smaller delta.
    """
    for side in range(side_count):
        team, score = teams[side], side_rankings[first_side + side].mean_score
        _clear_results(team)
        for opponent_index in range(REFERENCE_OPPONENT_COUNT):
            position = (2 * opponent_index + 1) * side_count // (2 * REFERENCE_OPPONENT_COUNT)
            opponent = teams[side_rankings[first_side + position].sorted_side - first_side]
            # No score margin (NaN), and a weight of 0 in learning the pool parameters.
            comparison = _create_comparison(team, opponent, score, np.nan, 0.0)
            expected_score, evidence, _ = algorithm.compare_pair(comparison)
            _add_result(team, score, expected_score, evidence)


@inline_before_typing
def _update_team(
    algorithm: RatingAlgorithm,
    tables: ModelTables,
    team: StructuredRow,
    model_input: ModelInput,
    side_index: int,
    updates: StructuredArray,
) -> None:
    """Divide the evidence on `team` among its participants, and apply it to each."""
    participant_range = range(
        model_input.participant_offsets[side_index], model_input.participant_offsets[side_index + 1]
    )
    for index in participant_range:
        state, share = model_input.participant_states[index], model_input.participants[index].share
        weight, evidence = get_player_weight(team, share), compute_team_evidence(team)
        if len(participant_range) > 1:
            player = tables.player_states[state.player_row]
            player_variance = algorithm.get_skill(player, False)[1] * (weight * weight)
            evidence = marginalize_evidence(evidence, read_cell(team.variance) - player_variance)
        evidence = Evidence(evidence.gradient * weight, evidence.information * (weight * weight))
        result = create_player_result(team, share, evidence)
        apply_update(algorithm, tables, state, result, updates[index])


@inline_function
def get_player_weight(team: StructuredRow, share: float) -> float:
    """Return the coefficient, in the skill of `team`, of a player with `share`."""
    return float(share / team.size * team.scale)


@inline_function
def compute_team_evidence(team: StructuredRow) -> Evidence:
    """Return the evidence of all comparisons of `team` on its skill."""
    weight = _compute_team_weight(team)
    return Evidence(read_cell(team.gradient) * weight, read_cell(team.information) * weight)


@inline_function
def create_player_result(team: StructuredRow, share: float, evidence: Evidence) -> PlayerResult:
    weight = get_player_weight(team, share) * _compute_team_weight(team) * team.comparison_count
    inverse_count = 1 / team.comparison_count
    score, expected_score = team.score_sum * inverse_count, team.expected_score_sum * inverse_count
    return PlayerResult(evidence, weight, share, score, expected_score)


@inline_function
def _compute_team_weight(team: StructuredRow) -> float:
    return float(compute_comparison_weight(team.comparison_count) * min(1.0, team.size))


@inline_function
def compute_comparison_weight(comparison_count: float) -> float:
    """Return the weight of each of a side's comparisons. The weights sum to less than 3.

    A side's results are correlated, because they come from one performance. Among equal sides, its
    win count against m others has (m + 2) / 3 times the variance of m independent duels.

    >>> compute_comparison_weight(1), compute_comparison_weight(4)
    (1.0, 0.5)
    """
    return 3 / (comparison_count + 2)


@inline_function
def _create_comparison(
    team: StructuredRow, opponent: StructuredRow, score: float, margin: float, weight: float
) -> PairComparison:
    difference = read_cell(team.mean) - read_cell(opponent.mean)
    return PairComparison(
        difference, read_cell(team.variance), read_cell(opponent.variance), score, margin, weight
    )


@inline_function
def _clear_results(team: StructuredRow) -> None:
    team.comparison_count = team.score_sum = team.expected_score_sum = 0.0
    write_cell(team.gradient, 0.0)
    write_cell(team.information, 0.0)


@inline_function
def _add_result(
    team: StructuredRow, score: float, expected_score: float, evidence: Evidence
) -> None:
    team.comparison_count += 1
    team.score_sum += score
    team.expected_score_sum += expected_score
    add_to_cell(team.gradient, evidence.gradient)
    add_to_cell(team.information, evidence.information)
