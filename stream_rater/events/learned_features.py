"""What a model has learned about the optional inputs of games, in rating points.

The inputs are a game's `stats`, `context`, `attributes` and `parties`. Senders choose their names.
"""

import heapq
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from stream_rater.events.rating_changed import RATING_DECIMALS

MAX_LISTED_FEATURES = 32
"""The limit on stat weights, on effects of values, and on party sizes in an event or a scrape."""


class StatWeight(Struct, gc=False):
    """The evidence on a player's skill, in points, from one standard deviation of a stat."""

    stat: str
    role: Annotated[str | None, Meta(description="Null for the players without a role.")]
    games: int
    player_weight: Annotated[float, Meta(description="The weight against teammates.")]
    side_weight: Annotated[float, Meta(description="The weight against the other sides.")]


class KeyEffect(Struct, gc=False):
    """The effects of one key of `context` or `attributes`, in points."""

    field: Literal["context", "attributes"]
    key: str
    values: Annotated[int, Meta(description="The number of tracked values.")]
    offset_deviation: Annotated[
        float, Meta(description="The standard deviation of a player's own offset for a value.")
    ]
    familiarity: Annotated[
        float, Meta(description="The effect of twice the experience with a value.")
    ]
    effects: Annotated[
        dict[str, float], Meta(description="The effect of each value. Empty for `context`.")
    ]


class LearnedFeatures(Struct, gc=False):
    """What a model has learned about `stats`, `context`, `attributes` and `parties`."""

    stats: list[StatWeight]
    keys: list[KeyEffect]
    parties: Annotated[
        dict[int, float], Meta(description="A party member's advantage in points, by party size.")
    ]
    ignored: Annotated[
        int,
        Meta(description="The number of features ignored past a limit on keys or distinct values."),
    ]


def select_largest_effects(
    features: LearnedFeatures, max_count: int = MAX_LISTED_FEATURES
) -> LearnedFeatures:
    """Return the `max_count` largest stat weights, effects of values and party advantages, rounded.

    Stat weights and effects are sorted by descending magnitude. All keys are kept.
    """
    stats = [
        replace(
            weight,
            player_weight=_round_points(weight.player_weight),
            side_weight=_round_points(weight.side_weight),
        )
        for weight in heapq.nlargest(max_count, features.stats, key=_get_stat_magnitude)
    ]
    keys = [
        replace(
            key,
            offset_deviation=_round_points(key.offset_deviation),
            familiarity=_round_points(key.familiarity),
            effects={},
        )
        for key in features.keys
    ]
    effects = [
        (key_index, value, effect)
        for key_index, key in enumerate(features.keys)
        for value, effect in key.effects.items()
    ]
    for key_index, value, effect in heapq.nlargest(max_count, effects, key=_get_last_magnitude):
        keys[key_index].effects[value] = _round_points(effect)
    largest_parties = heapq.nlargest(max_count, features.parties.items(), key=_get_last_magnitude)
    parties = {size: _round_points(advantage) for size, advantage in sorted(largest_parties)}
    return LearnedFeatures(stats, keys, parties, features.ignored)


def _get_stat_magnitude(weight: StatWeight) -> float:
    return max(abs(weight.player_weight), abs(weight.side_weight))


def _get_last_magnitude(row: tuple[*tuple[object, ...], float]) -> float:
    return abs(row[-1])


def _round_points(points: float) -> float:
    return round(points, RATING_DECIMALS)
