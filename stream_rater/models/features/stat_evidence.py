"""The evidence of stats on skill. A *performance* is a sum of z-scores with learned weights.

A player's performance minus the mean of their side's observes their skill minus its mean. A side's
mean performance, with other weights, minus the other sides' observes the same difference in skill
as the result does. The weights are learned from the forecasts of later games, so a stat that only
restates its own game's result, or that shows only a style of play, gets none.
"""

import math

import numpy as np

from stream_rater.jit.array_types import FloatArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_function, shared_function
from stream_rater.jit.dual_numbers import FloatOrDual, add_to_cell, clamp_magnitude, read_cell
from stream_rater.models.adaptive.algorithm import MAX_SKILL_DIFFERENCE
from stream_rater.models.features.game_state import CurrentGame
from stream_rater.models.features.gradient_arrays import (
    add_scaled,
    combine_arrays,
    fill_zeros,
    sum_products,
)
from stream_rater.models.features.parameters import SIDE_WEIGHT_INDEX, ParameterKind
from stream_rater.models.features.tables import FeatureTables, Workspace
from stream_rater.models.kernels.interface import Evidence

PLAYER_INFORMATION_INDEX = ParameterKind.PLAYER_STAT_INFORMATION.value
SIDE_INFORMATION_INDEX = ParameterKind.SIDE_STAT_INFORMATION.value
_UNSCALED_STAT_COUNT, _SCALE_RATE = 3, 0.01
_MAX_REVEALED_FRACTION = 0.9
"""Of the opponents' variance. With over two sides the fraction is approximate, and can pass 1."""


@shared_function
def sum_performances(
    tables: FeatureTables,
    workspace: Workspace,
    game: CurrentGame,
    player_states: StructuredArray,
    stat_count: int,
) -> None:
    """Compute each player's and each side's performance, and the gradients of the sides'."""
    stat_player_count = 0
    for index in range(stat_count):
        participant = workspace.participants[workspace.stats[index].participant]
        if not participant.has_stats:
            side, participant.has_stats = workspace.sides[participant.side], True
            side.stat_player_count += 1
            stat_player_count += 1
            side.stat_player_fraction = 1 / side.stat_player_count
    if stat_count:
        _update_z_score_scale(tables.totals[0], stat_count / stat_player_count)
    means, scale = workspace.parameter_means, tables.totals[0].z_score_scale
    for index in range(stat_count):
        stat = workspace.stats[index]
        participant, z_score = workspace.participants[stat.participant], stat.z_score * scale
        side = workspace.sides[participant.side]
        side_gradient = workspace.side_performance_gradients[participant.side]
        teammate_gradient = workspace.teammate_gradients[participant.side]
        weight, mean_term = means[stat.stat_parameter], z_score * side.stat_player_fraction
        teammate_gradient[stat.stat_parameter] += mean_term
        side_gradient[np.uint32(stat.stat_parameter + SIDE_WEIGHT_INDEX)] += mean_term
        if stat.role_parameter >= 0 and side.stat_player_count > 1:
            weight += means[stat.role_parameter]
            teammate_gradient[stat.role_parameter] += mean_term
        elif stat.role_parameter >= 0:
            side_gradient[stat.role_parameter] += mean_term
        participant.performance += weight * z_score
    # A performance is linear in the weights.
    for index in range(game.side_count):
        side, count = workspace.sides[index], game.parameter_count
        side.player_performance = sum_products(means, workspace.teammate_gradients[index], count)
        side.side_performance = sum_products(
            means, workspace.side_performance_gradients[index], count
        )
    information = game.player_stat_information
    for index in range(game.participant_count):
        participant = workspace.participants[index]
        if participant.has_stats:
            side, row = workspace.sides[participant.side], participant.player_row
            fraction = side.stat_player_fraction
            skill = read_cell(player_states[row].mean) + participant.offset
            add_to_cell(side.mean_skill, skill * fraction)
            add_scaled(
                workspace.teammate_gradients[participant.side],
                tables.skill_gradients[row],
                -information * fraction,
                game.parameter_count,
            )


@inline_function
def _update_z_score_scale(totals: StructuredRow, stats_per_player: float) -> None:
    """Track the factor that gives a sum of many stats the prior variance of a sum of a few.

    Otherwise the noise in their weights would outweigh their evidence in a young pool.
    """
    scale = math.sqrt(min(1.0, _UNSCALED_STAT_COUNT / stats_per_player))
    rate = _SCALE_RATE if totals.z_score_scale else 1.0
    totals.z_score_scale += rate * (scale - totals.z_score_scale)


@inline_function
def compute_player_evidence(
    game: CurrentGame, participant: StructuredRow, side: StructuredRow, player: StructuredRow
) -> tuple[FloatOrDual, float]:
    """Return the gradient of the comparison with teammates, and their difference in skill."""
    skill = read_cell(player.mean) + participant.offset
    difference = clamp_magnitude(skill - read_cell(side.mean_skill), MAX_SKILL_DIFFERENCE)
    performance = participant.performance - side.player_performance
    return performance - difference * game.player_stat_information, difference.value


@inline_function
def add_side_evidence(
    tables: FeatureTables,
    result_evidence: Evidence,
    differences: tuple[float, FloatOrDual],
    opponent_variance: FloatOrDual,
    attenuation: FloatOrDual,
) -> tuple[Evidence, float, float, float]:
    """Return `result_evidence` on a side's skill, combined with that of its performance.

    `differences` are the side's performance and skill, minus the other sides' means, and
    `opponent_variance` is that of the others' mean. The three floats are the derivatives of
    the new gradient with respect to the performance and to `SIDE_STAT_INFORMATION`, and that of the
    new information with respect to the latter.
    """
    performance, skill_difference = differences
    # The result has already revealed part of the opponents' error, and moved their mean.
    remaining = 1.0 - clamp_magnitude(
        result_evidence.information * opponent_variance, _MAX_REVEALED_FRACTION
    )
    skill_difference = skill_difference + opponent_variance * result_evidence.gradient
    skill_difference = clamp_magnitude(skill_difference, MAX_SKILL_DIFFERENCE)
    information = attenuation * attenuation * tables.parameters[SIDE_INFORMATION_INDEX].mean
    factor = remaining / (1.0 + information * opponent_variance * remaining)
    gradient = factor * (attenuation * performance - information * skill_difference)
    evidence = Evidence(
        result_evidence.gradient + gradient,
        result_evidence.information + factor * remaining * information,
    )
    slope = factor.value * attenuation.value
    information_slope = slope * attenuation.value
    residual = skill_difference.value + gradient.value * opponent_variance.value
    return evidence, slope, -information_slope * residual, information_slope * factor.value


@shared_function
def add_own_stat_gradients(tables: FeatureTables, workspace: Workspace, stat_count: int) -> None:
    """Add the effect of each player's own z-scores to their skill gradient."""
    scale = tables.totals[0].z_score_scale
    for index in range(stat_count):
        stat = workspace.stats[index]
        participant = workspace.participants[stat.participant]
        gradient = tables.skill_gradients[participant.player_row]
        term = participant.stat_gain * stat.z_score * scale
        gradient[stat.stat_parameter] += term
        if stat.role_parameter >= 0:
            gradient[stat.role_parameter] += term


@inline_function
def subtract_other_rows(rows: FloatArray, total: FloatArray, game: CurrentGame) -> None:
    """Subtract from each side's row the mean of the other sides' rows. `total` is overwritten."""
    fill_zeros(total, game.parameter_count)
    for side in range(game.side_count):
        add_scaled(total, rows[side], 1.0, game.parameter_count)
    inverse_count = 1 / (game.side_count - 1)
    for side in range(game.side_count):
        combine_arrays(rows[side], 1 + inverse_count, total, -inverse_count, game.parameter_count)
