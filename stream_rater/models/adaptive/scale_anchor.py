"""The anchor, which maps the adaptive algorithm's skills to the scale of published ratings.

Games identify only skill differences, so the mean skill is arbitrary and drifts. Each player has an
*anchor rating*: at first, the rating with which they entered the pool. The weighted mean skill of
the players maps to the weighted mean of their anchor ratings. A player's weight is 1 after a game,
regardless of their game count, and decays over months. So the scale does not depend on which
players are active, and imported ratings keep their mean.

When a command or a game with a bot changes an existing player's skill, their anchor rating moves
by the same number of points, so that no other player's rating is affected.

An *assigned* rating comes from `prior_ratings` or from a command. Assigned ratings have the
*majority* if most players have one, or if a large minority does:

- Without that majority, a new player starts at the newcomers' mean anchor rating, which no assigned
  rating affects.
- With it, a new player starts at the mean of the assigned ratings. Until that scale is
  *established*, the new player still counts as a vote for the newcomer rating, so the first few
  players cannot define the scale of all later ones. From then on, a newcomer's anchor rating
  follows their skill, so the assigned ratings keep their mean however strong the newcomers are.

`anchor_outliers.py` discounts the weight of players who do not fit the majority's scale.
"""

import math

import numpy as np

from stream_rater.jit.array_types import StructuredRow
from stream_rater.jit.decorators import inline_function, shared_function
from stream_rater.jit.dual_numbers import (
    DUAL_DTYPE,
    FloatOrDual,
    add_to_cell,
    read_cell,
    write_cell,
)

ANCHOR_DECAY_DAYS = 60
"""The time constant of an inactive player's weight, in days on which the pool has games."""
NEWCOMER_RATING_WEIGHT = 10
"""The weight, in players, of the newcomer rating in a new player's anchor rating."""
IGNORED_BOT_SHIFT = 3000.0
"""In a pool with bot games, the total shift of anchor ratings, in points, that new players ignore.

Later players inherit the mean of the first few, who may have played against a mistyped bot.
"""
MIN_ANCHOR_WEIGHT = 1e-3
MIN_ASSIGNED_PRESENCE = 2.5
"""The decayed player count above which assigned ratings can define the scale: three players."""
MIN_LARGE_MINORITY_COUNT = 12
"""The number of assigned ratings in one cluster from which a minority can define the scale."""
MAX_LARGE_MINORITY_DISTANCE = 1500.0
"""The limit on that cluster's distance from the newcomer rating, in points."""
ASSIGNED_SHARE_TO_GAIN = 0.25
ASSIGNED_SHARE_TO_KEEP = 0.2
"""The shares of the pool at which that minority gains and keeps the scale, with hysteresis."""
ESTABLISHED_PLAYER_COUNT = 64
ESTABLISHED_GAME_COUNT = 400
"""A scale of assigned ratings is established by this many players, or by this sum of their game
counts, or by an import."""

# The stored values of a player's `origin`.
NEWCOMER_ORIGIN = 0
ASSIGNED_ORIGIN = 1
UNCOUNTED_ORIGIN = 2  # A bot, or an assigned rating that is not yet counted. Its weight is 0.
INHERITED_ORIGIN = 3  # A newcomer on a scale of assigned ratings that is not established.
FULL_DISCOUNT = 1024
"""The value of a player's `discount` at which their weight is 0."""

# Snapshots store these field names. In them, "home" means anchor rating.
# A player's `mean` is their estimated skill. `DUAL_DTYPE` stores a value with its derivatives.
ANCHOR_DTYPE = np.dtype(
    [
        # Weighted sums over the players.
        ("skills", DUAL_DTYPE),
        ("homes", "<f8"),
        ("weight", "<f8"),
        # Means, which stay constant while a game's participants are updated.
        ("level", DUAL_DTYPE),  # The mean skill.
        ("home", "<f8"),  # The mean anchor rating.
        ("newcomers_home", "<f8"),  # The anchor rating of a new player.
        ("day", "<i8"),  # Not a mean: the number of dates on which the pool had games.
        # The sum that offsets a command's change of a player's `discount`, in points.
        ("correction", "<f8"),
        # The parts of `homes` and of `weight` for which `is_on_assigned_scale` is true.
        ("assigned_homes", "<f8"),
        ("assigned_weight", "<f8"),
        ("assigned_presence", "<f8"),  # `assigned_weight` without the discounts.
        ("assigned_games", "<i8"),  # The sum of the game counts with `ASSIGNED_ORIGIN`.
        ("inherited_presence", "<f8"),  # The part of `assigned_presence` with `INHERITED_ORIGIN`.
        # The mean of the largest cluster of assigned ratings, and its lead in votes.
        ("cluster_rating", "<f8"),
        ("cluster_votes", "<i8"),
        ("recent_bot_games", "<f8"),  # The part of the pool's `recent_games` that had a bot.
        # Like the means, these stay constant while a game's participants are updated.
        ("cluster_center", "<f8"),  # A copy of `cluster_rating`.
        ("has_assigned_majority", "<i4"),
        ("is_established", "<i4"),
    ]
)


@inline_function
def advance_anchor_day(anchor: StructuredRow) -> None:
    decay = math.exp(-1 / ANCHOR_DECAY_DAYS)
    write_cell(anchor.skills, read_cell(anchor.skills) * decay)
    anchor.homes *= decay
    anchor.weight *= decay
    anchor.correction *= decay
    anchor.assigned_homes *= decay
    anchor.assigned_weight *= decay
    anchor.assigned_presence *= decay
    anchor.inherited_presence *= decay
    anchor.day += 1


@inline_function
def update_anchor_means(anchor: StructuredRow, rating_scale: StructuredRow) -> None:
    """Recompute the means. `rating_scale.entry` is the stored name of the newcomer rating."""
    if anchor.assigned_presence or anchor.recent_bot_games:
        _update_majority(anchor, rating_scale)
    else:
        anchor.newcomers_home = _add_prior(anchor.homes, anchor.weight, rating_scale.entry)
    # With almost no weight left, the quotients would be inaccurate, so the previous means stay.
    if anchor.weight > MIN_ANCHOR_WEIGHT:
        inverse_weight = 1 / anchor.weight
        write_cell(anchor.level, read_cell(anchor.skills) * inverse_weight)
        anchor.home = anchor.homes * inverse_weight
        if anchor.correction:
            anchor.home += anchor.correction * min(inverse_weight, 1.0)
    elif not anchor.home:
        anchor.home = rating_scale.entry


@shared_function
def _update_majority(anchor: StructuredRow, rating_scale: StructuredRow) -> None:
    """Decide whether assigned ratings define the scale, and compute `newcomers_home`."""
    homes = anchor.homes - anchor.assigned_homes
    weight = max(anchor.weight - anchor.assigned_weight, 0.0)
    inherited_presence = 0.0 if anchor.is_established else anchor.inherited_presence
    presence = anchor.assigned_presence - inherited_presence
    min_share = 0.5
    is_plausible = abs(anchor.cluster_rating - rating_scale.entry) <= MAX_LARGE_MINORITY_DISTANCE
    if is_plausible and min(presence, anchor.cluster_votes) > MIN_LARGE_MINORITY_COUNT - 0.5:
        min_share = (
            ASSIGNED_SHARE_TO_KEEP if anchor.has_assigned_majority else ASSIGNED_SHARE_TO_GAIN
        )
    # The margin keeps rounding errors from deciding a tie.
    anchor.has_assigned_majority = presence > max(
        MIN_ASSIGNED_PRESENCE, min_share * (weight + anchor.assigned_presence) + 1e-6
    )
    anchor.cluster_center = anchor.cluster_rating
    if anchor.has_assigned_majority:
        anchor.newcomers_home = (anchor.assigned_homes + anchor.cluster_rating) / (
            max(anchor.assigned_weight, 0.0) + 1
        )
        anchor.is_established |= (
            presence >= ESTABLISHED_PLAYER_COUNT
            or anchor.assigned_games >= ESTABLISHED_GAME_COUNT
            or not math.isnan(rating_scale.imported_mean)
        )
    elif not anchor.is_established:
        if anchor.recent_bot_games:
            shift = homes - weight * rating_scale.entry
            homes -= min(max(shift, -IGNORED_BOT_SHIFT), IGNORED_BOT_SHIFT)
        anchor.newcomers_home = _add_prior(homes, weight, rating_scale.entry)
    elif weight > 1:
        anchor.newcomers_home = homes / weight


@inline_function
def _add_prior(homes: float, weight: float, newcomer_rating: float) -> float:
    """Return the mean anchor rating of the sums `homes` and `weight`, and of `newcomer_rating`."""
    return (homes + NEWCOMER_RATING_WEIGHT * newcomer_rating) / (weight + NEWCOMER_RATING_WEIGHT)


def compute_anchor_means(anchor: StructuredRow) -> tuple[float, float]:
    """Return the mean skill and the mean anchor rating, without modifying `anchor`."""
    if (weight := anchor["weight"]) <= MIN_ANCHOR_WEIGHT:
        return anchor["level"]["value"], anchor["home"]
    mean_rating = anchor["homes"] / weight + anchor["correction"] / max(weight, 1.0)
    return anchor["skills"]["value"] / weight, mean_rating


@inline_function
def is_on_assigned_scale(player: StructuredRow) -> bool:
    return bool(player.origin in (ASSIGNED_ORIGIN, INHERITED_ORIGIN))


@inline_function
def get_anchor_weight(player: StructuredRow) -> float:
    """Return the player's weight on the day of their game: 1, less their discount."""
    return float(1.0 - player.discount * (1 / FULL_DISCOUNT))


@inline_function
def add_to_anchor(anchor: StructuredRow, player: StructuredRow, presence: float) -> None:
    """Add the player to the sums with the weight `presence`, less their discount."""
    weight = presence * get_anchor_weight(player)
    add_to_cell(anchor.skills, read_cell(player.mean) * weight)
    anchor.homes += player.home * weight
    anchor.weight += weight
    if is_on_assigned_scale(player):
        anchor.assigned_homes += player.home * weight
        anchor.assigned_weight += weight
        anchor.assigned_presence += presence
        anchor.inherited_presence += presence * (player.origin == INHERITED_ORIGIN)


@shared_function
def reclassify_player(
    anchor: StructuredRow, player: StructuredRow, origin: int, discount: int
) -> None:
    """Set the `origin` and the `discount` of a player whose weight has not decayed."""
    if origin != player.origin or discount != player.discount:
        add_to_anchor(anchor, player, -1.0)
        player.origin, player.discount = origin, discount
        add_to_anchor(anchor, player, 1.0)


@inline_function
def restore_anchor_weight(anchor: StructuredRow, player: StructuredRow) -> None:
    """Undo the decay of the player's weight."""
    if player.day != anchor.day:
        add_to_anchor(anchor, player, 1 - math.exp((player.day - anchor.day) / ANCHOR_DECAY_DAYS))
        player.day = anchor.day


@inline_function
def shift_skill_mean(
    anchor: StructuredRow, player: StructuredRow, skill_delta: FloatOrDual
) -> None:
    add_to_cell(player.mean, skill_delta)
    # The branch is cheaper than the product for the usual player, who has no discount.
    if player.discount:
        add_to_cell(anchor.skills, skill_delta * get_anchor_weight(player))
    else:
        add_to_cell(anchor.skills, skill_delta)


@inline_function
def shift_anchor_rating(anchor: StructuredRow, player: StructuredRow, rating_delta: float) -> None:
    player.home += rating_delta
    anchor.homes += rating_delta * get_anchor_weight(player)
    if is_on_assigned_scale(player):
        anchor.assigned_homes += rating_delta * get_anchor_weight(player)
