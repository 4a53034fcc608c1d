"""Changes to one player's skill in the adaptive algorithm, which keep the anchor consistent.

`pool` is a row of `POOL_STATE_DTYPE`, and `player` is a row of `PLAYER_STATE_DTYPE`.
"""

import math

import numpy as np

from stream_rater.jit.array_types import StructuredRow
from stream_rater.jit.decorators import inline_function
from stream_rater.jit.dual_numbers import (
    FloatOrDual,
    read_cell,
    write_cell,
)
from stream_rater.jit.simd import compute_dot_product, load_vector
from stream_rater.models.adaptive.parameter_filter import (
    get_parameter,
)
from stream_rater.models.adaptive.parameters import (
    NEWCOMER_VARIANCE,
)
from stream_rater.models.adaptive.scale_anchor import (
    add_to_anchor,
    get_anchor_weight,
    restore_anchor_weight,
    shift_anchor_rating,
    shift_skill_mean,
)
from stream_rater.models.adaptive.state import (
    get_points_per_logit,
)
from stream_rater.models.kernels.interface import (
    compute_equivalent_game_count,
)

MAX_VARIANCE = 25.0
"""The limit on the variance of a player's skill, in squared logits."""


@inline_function
def reset_player(
    pool: StructuredRow, player: StructuredRow, rating: float, deviation: float
) -> None:
    """Set the player's skill to `rating` and `deviation`. NaN selects the newcomer deviation.

    An existing player's anchor rating moves by the change in skill, so no other rating changes.
    """
    anchor, points_per_logit, points_above_anchor = pool.anchor, get_points_per_logit(pool), 0.0
    if player.variance.value:  # Only a new player's row has a variance of 0.
        refresh_player(pool, player)
        add_to_anchor(anchor, player, -1.0)
        # Without weight, the player affects nobody, so a mistyped anchor rating can be discarded.
        if get_anchor_weight(player):
            points_above_anchor = compute_points_above_anchor(pool, player)
    write_cell(player.mean, rating_to_skill(pool, rating))
    player.home, player.day = rating - points_above_anchor, anchor.day
    add_to_anchor(anchor, player, 1.0)
    if np.isnan(deviation):
        write_cell(player.variance, get_parameter(pool.belief, NEWCOMER_VARIANCE))
    else:
        write_cell(player.variance, min((deviation / points_per_logit) ** 2, MAX_VARIANCE))
    player.games_known = compute_equivalent_game_count(deviation)
    update_derived_fields(pool, player)


@inline_function
def refresh_player(pool: StructuredRow, player: StructuredRow) -> None:
    """Correct `player`, to first order, for parameter changes since the row was written.

    Also restores the player's weight in the anchor.
    """
    parameters, variance = load_vector(pool.belief.mean), read_cell(player.variance)
    player.mean.value += (
        compute_dot_product(load_vector(player.mean.slopes), parameters) - player.mean_seen
    )
    v = variance.value
    delta = compute_dot_product(variance.gradient, parameters) - player.variance_seen
    delta = min(max(delta, -v), v)
    # The factor approximates exp(delta / v), and keeps the variance positive.
    write_cell(player.variance, variance * ((2 * v + delta) / (2 * v - delta)))
    restore_anchor_weight(pool.anchor, player)


@inline_function
def update_derived_fields(pool: StructuredRow, player: StructuredRow) -> None:
    record_linearization_point(pool, player)
    player.deviation = get_points_per_logit(pool) * math.sqrt(player.variance.value)


@inline_function
def record_linearization_point(pool: StructuredRow, player: StructuredRow) -> None:
    """Store the values from which `refresh_player` measures later parameter changes."""
    parameters = load_vector(pool.belief.mean)
    player.mean_seen = compute_dot_product(load_vector(player.mean.slopes), parameters)
    player.variance_seen = compute_dot_product(load_vector(player.variance.slopes), parameters)


@inline_function
def add_to_skill(pool: StructuredRow, player: StructuredRow, skill_delta: FloatOrDual) -> None:
    """Add `skill_delta` to the player's mean, and in a game with a bot to their anchor rating too.

    A bot's rating is constant, so a skill change against it is absolute. Shifting the anchor rating
    too keeps the other players' ratings unchanged.
    """
    shift_skill_mean(pool.anchor, player, skill_delta)
    if pool.has_bot:
        shift_anchor_rating(pool.anchor, player, skill_delta.value * get_points_per_logit(pool))


@inline_function
def compute_points_above_anchor(pool: StructuredRow, player: StructuredRow) -> float:
    """Return the player's skill estimate in points, less their anchor rating."""
    anchor_skill = rating_to_skill(pool, player.home).value
    return float((player.mean.value - anchor_skill) * get_points_per_logit(pool))


@inline_function
def rating_to_skill(pool: StructuredRow, rating: float) -> FloatOrDual:
    return read_cell(pool.anchor.level) + (rating - pool.anchor.home) / get_points_per_logit(pool)
