"""The parameters that are learned from features, and their extended Kalman filter.

The filter is that of `adaptive/parameter_filter.py`, for a number of parameters that grows with the
vocabulary. Its gradients are therefore arrays, and not dual numbers.
"""

import math
from enum import IntEnum

import numpy as np

from stream_rater.jit.array_types import FloatArray
from stream_rater.jit.decorators import inline_function
from stream_rater.models.adaptive.parameter_filter import DAMPING, compute_noise_rate
from stream_rater.models.features.gradient_arrays import (
    add_scaled,
    combine_arrays,
    fill_zeros,
    sum_products,
)
from stream_rater.models.features.tables import FeatureTables


class ParameterKind(IntEnum):
    """The kinds of parameter. Snapshots store the values. Those of one term are consecutive."""

    # The pool's own parameters, whose kinds are also their indices.
    PLAYER_STAT_INFORMATION = 0
    """The information on a player's skill in their stats, compared with their teammates'."""
    SIDE_STAT_INFORMATION = 1
    """The information on a side's skill in its stats, compared with the other sides'."""
    # A key.
    LOG_OFFSET_VARIANCE = 2
    FAMILIARITY = 3
    LOG_EFFECT_VARIANCE = 4
    # A stat.
    PLAYER_STAT_WEIGHT = 5
    SIDE_STAT_WEIGHT = 6
    # A stat of one role.
    ROLE_STAT_WEIGHT = 7
    """Added to the player's weight, or to the side's if they are the only one with stats on it."""
    # A party size.
    PARTY_ADVANTAGE = 8


FIRST_PARAMETER_KINDS = (2, -1, 5, 7, -1, 8)
"""The `ParameterKind` of the first parameter of each `TermKind`."""
FAMILIARITY_INDEX, EFFECT_VARIANCE_INDEX, SIDE_WEIGHT_INDEX = 1, 2, 1
"""Indices among the parameters of one term."""

PRIORS = np.array(
    [
        # The mean, the standard deviation, the minimum and the maximum of each `ParameterKind`.
        (0.0, 0.05, 0.0, 4.0),
        (0.0, 0.075, 0.0, 1.0),
        (-3.5, 1.2, -9.5, 1.0),
        (0.0, 0.07, -0.5, 0.5),
        (-4.5, 1.2, -10.5, 1.0),
        (0.0, 0.15, -2.0, 2.0),
        (0.0, 0.15, -2.0, 2.0),
        (0.0, 0.07, -2.0, 2.0),
        (0.0, 0.2, -2.0, 2.0),
    ]
)


@inline_function
def reset_parameter(tables: FeatureTables, index: int, kind: int) -> None:
    """Give parameter `index` the prior of `kind`."""
    parameter, reduction = tables.parameters[index], tables.covariance_reduction
    parameter.mean, parameter.game_count, parameter.kind = PRIORS[kind, 0], 0.0, kind
    if index < len(reduction):  # The matrix grows, with zeros, before the next game.
        for other_index in range(len(reduction)):
            reduction[index, other_index] = reduction[other_index, index] = 0.0


@inline_function
def add_forecast_error(
    tables: FeatureTables,
    step: FloatArray,
    direction: FloatArray,
    gradient: FloatArray,
    count: int,
    observation: tuple[float, float, float, float],
) -> None:
    """Add the correction for one forecast to `step`, and reduce the covariance.

    `observation` is the forecast, the score, the fraction of a game that they count as, and the
    factor that turns `gradient` into that of the forecast's logit. `direction` is overwritten.
    """
    forecast, score, weight, factor = observation
    reduction = tables.covariance_reduction
    fill_zeros(direction, count)
    for index in range(count):
        add_scaled(direction, reduction[index], -gradient[index] * factor, count)
    for index in range(count):
        direction[index] += PRIORS[tables.parameters[index].kind, 1] ** 2 * gradient[index] * factor
    logit_variance = sum_products(gradient, direction, count) * factor
    corrected_logit = sum_products(gradient, step, count) * factor
    curvature, weight = forecast * (1 - forecast), weight * DAMPING
    step_scale = weight / (1 + weight * curvature * max(0.0, logit_variance))
    add_scaled(
        step, direction, step_scale * (score - forecast - curvature * corrected_logit), count
    )
    combine_arrays(direction, math.sqrt(step_scale * curvature), direction, 0.0, count)
    for index in range(count):
        add_scaled(reduction[index], direction, direction[index], count)


@inline_function
def apply_step(tables: FeatureTables, step: FloatArray, count: int) -> None:
    """Apply `step` within each parameter's bounds, and add the process noise of one game."""
    for index in range(count):
        parameter = tables.parameters[index]
        prior = PRIORS[parameter.kind]
        parameter.mean = min(max(parameter.mean + step[index], prior[2]), prior[3])
        parameter.game_count += 1
        fraction = compute_noise_rate(parameter.game_count)
        reduction = tables.covariance_reduction
        reduction[index, index] -= fraction * max(0.0, reduction[index, index])
