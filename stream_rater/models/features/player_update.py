"""The update of one participant in a pool with features.

The evidence on the side and the comparison with teammates both concern the *total*: the sum of the
player's skill and offsets. Each part of it is updated with the other parts marginalized out.
"""

import math
from typing import NamedTuple

from stream_rater.jit.array_types import FloatArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_before_typing, inline_function
from stream_rater.jit.dual_numbers import read_cell
from stream_rater.models.adaptive.algorithm import AdaptiveAlgorithm, update_skill
from stream_rater.models.adaptive.published_rating import compute_published_rating
from stream_rater.models.adaptive.state import get_points_per_logit
from stream_rater.models.features.effects import update_offsets
from stream_rater.models.features.game_state import CurrentGame
from stream_rater.models.features.gradient_arrays import (
    add_scaled,
    combine_arrays,
)
from stream_rater.models.features.stat_evidence import (
    PLAYER_INFORMATION_INDEX,
    compute_player_evidence,
)
from stream_rater.models.features.tables import POOL_PARAMETER_COUNT, FeatureTables, Workspace
from stream_rater.models.kernels.interface import Evidence, marginalize_evidence
from stream_rater.models.kernels.participant_update import ModelTables, publish_update
from stream_rater.models.kernels.rate_team_games import create_player_result

_MAX_LOGIT = 5.0


class SideEvidence(NamedTuple):
    evidence: Evidence
    """Of the result and the stats, on the side's skill."""
    parameter_gradient: FloatArray
    """The derivatives of `evidence.gradient`."""
    result_gradient: float
    result_information: float
    """This and `result_gradient` are the result's evidence on the skill by results alone."""
    information_slope: float
    """The derivative of the information with respect to `SIDE_STAT_INFORMATION`."""


@inline_before_typing
def update_participant(
    algorithm: AdaptiveAlgorithm,
    model_tables: ModelTables,
    team: StructuredRow,
    share: float,
    update: StructuredRow,
    tables: FeatureTables,
    workspace: Workspace,
    game: CurrentGame,
    participant: StructuredRow,
    side_evidence: SideEvidence,
) -> None:
    """Update the participant's skill, its gradient, their effects and their published rating."""
    pool, side, weight = (
        algorithm.pool_state[0],
        workspace.sides[participant.side],
        participant.weight,
    )
    player = model_tables.player_states[participant.player_row]
    team_evidence, rating = side_evidence.evidence, player.rating
    result = create_player_result(team, share, team_evidence)
    if not participant.is_fixed:
        features = tables.players[participant.player_row]
        skill, variance = player.mean.value, player.variance.value
        total_variance = read_cell(player.variance) + participant.offset_variance
        teammate_variance = read_cell(team.variance) - total_variance * (weight * weight)
        side_factor = weight / (1.0 + team_evidence.information * teammate_variance)
        gradient = team_evidence.gradient * side_factor
        information = team_evidence.information * side_factor * weight
        has_teammate_stats = participant.has_stats and side.stat_player_count > 1
        stat_information = skill_lead = 0.0
        if has_teammate_stats:
            stat_gradient, skill_lead = compute_player_evidence(game, participant, side, player)
            stat_information = game.player_stat_information
            gradient, information = gradient + stat_gradient, information + stat_information
        if not game.is_preview:
            update_offsets(
                tables, game, participant, gradient.value, information.value, total_variance.value
            )
        evidence = marginalize_evidence(
            Evidence(gradient, information), participant.offset_variance
        )
        skill_delta = update_skill(pool, player, evidence)

        # The change in skill is `gain` times the gradient on the total.
        gain = variance / (1 + information.value * total_variance.value)
        participant.stat_gain = gain if has_teammate_stats else 0.0
        skill_gradient = tables.skill_gradients[participant.player_row]
        side_gradient = side_evidence.parameter_gradient
        teammate_gradient = workspace.teammate_gradients[participant.side]
        side_gain, retention = gain * side_factor.value, 1 - gain * stat_information
        count = game.parameter_count
        combine_arrays(skill_gradient, retention, side_gradient, side_gain, count)
        add_scaled(skill_gradient, teammate_gradient, -participant.stat_gain, count)
        skill_gradient[PLAYER_INFORMATION_INDEX] -= gain * skill_lead
        information_slopes = (
            1.0 if has_teammate_stats else 0.0,
            side_evidence.information_slope * side_factor.value**2,
        )
        _update_variance_gradient(
            features.variance_gradient,
            skill_gradient,
            information_slopes,
            (variance, player.variance.value),
            evidence.gradient.value,
        )

        result_variance = variance + features.variance_reduction
        result_delta, result_variance = _update_result_estimate(
            side_evidence, side, team.variance.value, weight, result_variance
        )
        rating = compute_published_rating(
            pool, player, result, skill - features.mean_gain, result_delta, result_variance
        )
        features.mean_gain += skill_delta - result_delta
        features.variance_reduction = max(0.0, result_variance - player.variance.value)
        features.game_count += 1
        player.deviation = get_points_per_logit(pool) * math.sqrt(result_variance)
    publish_update(algorithm, model_tables, player, result, rating, participant.is_fixed, update)


@inline_function
def _update_variance_gradient(
    variance_gradient: StructuredArray,
    skill_gradient: StructuredArray,
    information_slopes: tuple[float, float],
    variances: tuple[float, float],
    evidence_gradient: float,
) -> None:
    """Add the effect of the pool's own parameters on the variance, and through it on the skill.

    `variances` are from before and after the game.
    """
    old_variance, variance = variances
    for index in range(POOL_PARAMETER_COUNT):
        variance_gradient[index] = (variance * variance) * (
            variance_gradient[index] / (old_variance * old_variance) - information_slopes[index]
        )
        skill_gradient[index] += variance_gradient[index] * evidence_gradient


@inline_function
def remove_mean_gain(evidence: Evidence, side: StructuredRow) -> tuple[float, float]:
    """Return the gradient and the information of the result's `evidence` without `mean_gain`."""
    logit = min(max(side.attenuation * side.skill_difference, -_MAX_LOGIT), _MAX_LOGIT)
    forecast = 1 / (1 + math.exp(-logit))
    logit_gain = min(max(side.attenuation * side.mean_gain, -_MAX_LOGIT), _MAX_LOGIT)
    result_forecast = 1 / (1 + math.exp(logit_gain - logit))
    scale = evidence.information.value / (forecast * (1 - forecast))
    gradient = evidence.gradient.value + scale * (forecast - result_forecast) / side.attenuation
    return gradient, scale * result_forecast * (1 - result_forecast)


@inline_function
def _update_result_estimate(
    side_evidence: SideEvidence,
    side: StructuredRow,
    side_variance: float,
    weight: float,
    variance: float,
) -> tuple[float, float]:
    """Return the change in the skill by results alone, and its variance after the game."""
    information = side_evidence.result_information
    gain = variance * weight / (1 + information * (side_variance + side.variance_reduction))
    return gain * side_evidence.result_gradient, variance * (1 - gain * weight * information)
