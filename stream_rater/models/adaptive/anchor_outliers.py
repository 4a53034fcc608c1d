"""The discounts that bound each player's influence on the anchor of `scale_anchor.py`.

The anchor is a redescending M-estimator of location (Hampel, 1974). An assigned rating loses its
weight if it is far from the majority's ratings, or if games move the player's skill far from it.
The games of a player without weight are rated normally, but no parameters are learned from them.
A newcomer loses weight if their skill is far from their anchor rating and `learning_weight.py`
finds their games atypical: the mean skill of a closed ring of colluders can move without limit.

`pool` is a row of `POOL_STATE_DTYPE`, and `player` is a row of `PLAYER_STATE_DTYPE`. In their
stored field names, "home" means anchor rating.
"""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from stream_rater.jit.array_types import FloatArray, IntArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_function, kernel, shared_function
from stream_rater.models.adaptive.learning_weight import compute_influence_weight
from stream_rater.models.adaptive.player_skill import compute_points_above_anchor
from stream_rater.models.adaptive.scale_anchor import (
    ASSIGNED_ORIGIN,
    FULL_DISCOUNT,
    INHERITED_ORIGIN,
    NEWCOMER_ORIGIN,
    UNCOUNTED_ORIGIN,
    get_anchor_weight,
    is_on_assigned_scale,
    reclassify_player,
    shift_anchor_rating,
    shift_skill_mean,
    update_anchor_means,
)
from stream_rater.models.adaptive.state import get_points_per_logit

# Distances in points. A weight falls linearly to 0 between a limit and twice that limit.
MINORITY_DISTANCE_LIMIT = 200.0
"""The limit on the Euclidean norm of two distances of an anchor rating in the minority: from that
of a new player, and from the player's skill estimate."""
SKILL_DISTANCE_LIMIT = 300.0
"""The limit on the distance of a skill estimate from the player's anchor rating."""
MIN_CLUSTER_RADIUS = 1000.0
"""The minimum of the limit on the distance of an assigned rating from the majority's cluster."""
UNESTABLISHED_DISTANCE_LIMIT = 1500.0
"""Until a scale is established, the limit on an assigned rating's distance from the anchor's mean.

A player who never returns keeps their weight for months. Meanwhile, each change in the points per
logit moves the scale in proportion to this distance.
"""
MAX_CORRECTION = 200.0
"""A command that moves a newcomer's rating by more points makes it an assigned rating."""
FOLLOW_RATE = 0.2
"""On an assigned scale, the fraction of the distance from a newcomer's anchor rating to their skill
estimate that each game removes. A higher rate adds the noise of their first games to the scale."""
MIN_BOT_GAME_SHARE = 0.05
"""The gain of `shift_scale_toward_bots` rises from 0 at this share of games to full at twice it."""
PLAYERS_PER_BOT_GAIN = 15.0
"""That gain is at most the pool's weight divided by this.

In a small pool, a higher gain would add the noise of each player's games to every rating.
"""
BOT_DISTANCE_LIMIT = 500.0
"""The distance from a new player's anchor rating up to which that gain moves an anchor rating."""


@inline_function
def classify_newcomer(anchor: StructuredRow, player: StructuredRow) -> None:
    """Count a newcomer who started on a scale that is not yet established with that scale."""
    if anchor.has_assigned_majority and not anchor.is_established:
        reclassify_player(anchor, player, INHERITED_ORIGIN, 0)


@inline_function
def resolve_inherited_rating(pool: StructuredRow, player: StructuredRow) -> None:
    """Before a game, move a newcomer to the newcomers' scale, if theirs has lost the majority."""
    if player.origin == INHERITED_ORIGIN:
        _resolve_inherited_rating(pool, player)


@shared_function
def _resolve_inherited_rating(pool: StructuredRow, player: StructuredRow) -> None:
    anchor = pool.anchor
    if anchor.is_established:
        reclassify_player(anchor, player, NEWCOMER_ORIGIN, player.discount)
    elif not anchor.has_assigned_majority:
        rating_delta = anchor.newcomers_home - player.home
        shift_skill_mean(anchor, player, rating_delta / get_points_per_logit(pool))
        shift_anchor_rating(anchor, player, rating_delta)
        reclassify_player(anchor, player, NEWCOMER_ORIGIN, 0)


@inline_function
def classify_assigned_rating(player: StructuredRow) -> None:
    """Give a new row no weight, until the end of the game or command that assigns its rating."""
    if not player.variance.value:  # Only a new player's row has a variance of 0.
        player.origin, player.discount = UNCOUNTED_ORIGIN, FULL_DISCOUNT


@shared_function
def shift_scale_toward_bots(pool: StructuredRow, player: StructuredRow, skill_delta: float) -> None:
    """Count a game with a bot, and move a newcomer's anchor rating by a gain times `skill_delta`.

    Such a game is also evidence of an offset between all humans and the bots. Games among humans
    reduce each skill's variance but not that offset, so skill updates alone remove it very slowly.
    The limit on each player's distance means that only many players together can move the scale.
    """
    anchor = pool.anchor
    anchor.recent_bot_games += 1
    share = anchor.recent_bot_games / (pool.recent_games + 1)
    ramp = min(share / MIN_BOT_GAME_SHARE - 1, 1.0)
    if ramp > 0 and player.origin == NEWCOMER_ORIGIN and not anchor.has_assigned_majority:
        # At the full gain, the offset decays as if every game had a bot.
        gain = ramp * min(anchor.weight / PLAYERS_PER_BOT_GAIN, 1 / share - 1)
        distance = player.home - anchor.newcomers_home
        limit = max(BOT_DISTANCE_LIMIT, abs(distance))
        new_distance = distance + gain * skill_delta * get_points_per_logit(pool)
        shift_anchor_rating(anchor, player, min(max(new_distance, -limit), limit) - distance)


@inline_function
def reweight_after_game(pool: StructuredRow, player: StructuredRow) -> None:
    anchor = pool.anchor
    is_atypical = _is_distant(anchor, player) | (pool.learning_weight < 1)
    if player.origin | player.discount | anchor.has_assigned_majority | is_atypical:
        _reweight_player(pool, player)


@shared_function
def _reweight_player(pool: StructuredRow, player: StructuredRow) -> None:
    anchor = pool.anchor
    if player.origin == UNCOUNTED_ORIGIN or _is_distant(anchor, player):
        _count_assigned_rating(anchor, player)
    anchor.assigned_games += player.origin == ASSIGNED_ORIGIN
    if _follows_assigned_scale(anchor, player):
        shift_anchor_rating(anchor, player, FOLLOW_RATE * compute_points_above_anchor(pool, player))
    reclassify_player(anchor, player, player.origin, _compute_discount(pool, player))


@kernel
def reweight_after_command(
    pool_state: StructuredArray,
    rating_scale: StructuredArray,
    players: StructuredArray,
    rows: IntArray,
    rating_deltas: FloatArray,
    is_fixed: StructuredArray,
) -> None:
    """Update the weights of `rows`, whose ratings a command has moved by `rating_deltas`.

    The anchor's `correction` offsets the change of the weights, so no skill estimate changes.
    """
    pool, anchor = pool_state[0], pool_state[0].anchor
    update_anchor_means(anchor, rating_scale[0])
    for index, row in enumerate(rows):
        player = players[row]
        is_assigned = abs(rating_deltas[index]) > MAX_CORRECTION or _is_distant(anchor, player)
        if not is_fixed[index] and (is_assigned or player.origin == UNCOUNTED_ORIGIN):
            _count_assigned_rating(anchor, player)
    # All rows are counted first, so that the order of an import does not decide its outliers.
    update_anchor_means(anchor, rating_scale[0])
    for index, row in enumerate(rows):
        player = players[row]
        previous_weight = get_anchor_weight(player)
        if is_fixed[index]:
            reclassify_player(anchor, player, UNCOUNTED_ORIGIN, FULL_DISCOUNT)
        else:
            reclassify_player(anchor, player, player.origin, _compute_discount(pool, player))
        weight_change = get_anchor_weight(player) - previous_weight
        anchor.correction += weight_change * compute_points_above_anchor(pool, player)


@contextlib.contextmanager
def shift_anchor_ratings_equally(
    pool: StructuredRow, players: StructuredArray, rows: IntArray
) -> Iterator[None]:
    """Replace the changes that the block makes to the anchor ratings of `rows` with their mean.

    The scale stays as the block left it. Games undo a season's soft reset, so anchor ratings that
    followed each one would diverge from the skills until every player was an outlier.
    """
    previous_homes = players["home"][rows]
    yield
    anchor, deltas = pool["anchor"], players["home"][rows] - previous_homes
    weights = 1 - players["discount"][rows] / FULL_DISCOUNT
    mean_delta = np.average(deltas, weights=weights if weights.any() else None)
    players["home"][rows] = previous_homes + mean_delta
    is_assigned = np.isin(players["origin"][rows], (ASSIGNED_ORIGIN, INHERITED_ORIGIN))
    anchor["assigned_homes"] += (weights * (mean_delta - deltas))[is_assigned].sum()
    anchor["cluster_rating"] += mean_delta if anchor["cluster_votes"] else 0


@inline_function
def _follows_assigned_scale(anchor: StructuredRow, player: StructuredRow) -> bool:
    """Return whether the player is a newcomer on an established scale of assigned ratings."""
    is_scale_assigned = anchor.has_assigned_majority and anchor.is_established
    return bool(is_scale_assigned and player.origin == NEWCOMER_ORIGIN)


@inline_function
def _is_distant(anchor: StructuredRow, player: StructuredRow) -> bool:
    """Return whether a newcomer's anchor rating has moved too far to count as one."""
    distance = abs(player.home - anchor.newcomers_home)
    return bool(distance > MIN_CLUSTER_RADIUS and player.origin == NEWCOMER_ORIGIN)


@inline_function
def _count_assigned_rating(anchor: StructuredRow, player: StructuredRow) -> None:
    """Give the player `ASSIGNED_ORIGIN`, and a vote for a cluster (Boyer and Moore, 1991)."""
    if player.origin == ASSIGNED_ORIGIN:
        return
    reclassify_player(anchor, player, ASSIGNED_ORIGIN, player.discount)
    distance = player.home - anchor.cluster_rating
    if not anchor.cluster_votes or abs(distance) <= _get_cluster_radius(anchor.cluster_rating):
        anchor.cluster_votes += 1
        anchor.cluster_rating += distance / anchor.cluster_votes
    else:
        anchor.cluster_votes -= 1


@inline_function
def _get_cluster_radius(cluster_rating: float) -> float:
    # A ladder whose ratings are large numbers is also wide.
    return max(MIN_CLUSTER_RADIUS, abs(cluster_rating) / 2)


@inline_function
def _compute_discount(pool: StructuredRow, player: StructuredRow) -> int:
    anchor = pool.anchor
    distance = abs(player.home - anchor.newcomers_home)
    skill_distance = abs(compute_points_above_anchor(pool, player))
    # `ratio` is the largest of the player's distances, relative to its limit.
    if _follows_assigned_scale(anchor, player):
        ratio = 0.0
    elif is_on_assigned_scale(player) != bool(anchor.has_assigned_majority):
        ratio = math.hypot(distance, skill_distance) / MINORITY_DISTANCE_LIMIT
    elif player.origin == NEWCOMER_ORIGIN:
        ratio = 0.0
    else:
        distance = min(distance, abs(player.home - anchor.cluster_center))
        ratio = distance / _get_cluster_radius(anchor.cluster_center)
    skill_ratio = skill_distance / SKILL_DISTANCE_LIMIT
    if is_on_assigned_scale(player):
        ratio = max(ratio, skill_ratio)
        if not anchor.is_established:
            ratio = max(ratio, abs(player.home - anchor.home) / UNESTABLISHED_DISTANCE_LIMIT)
    else:
        # The skills of honest newcomers can be far apart, so distance alone is no evidence.
        weight = compute_influence_weight(
            pool.typical_values, player.recent_games, player.streakiness
        )
        ratio = max(ratio, min(skill_ratio, 2 - weight))
    return int(FULL_DISCOUNT * min(max(ratio - 1, 0.0), 1.0))
