"""Conversion of features back to the fields of game-finished events."""

from collections.abc import Sequence

import numpy as np

from stream_rater.batches.game_features import FeatureKind, GameFeatures
from stream_rater.columnar.ragged import get_list_indices
from stream_rater.events.game_finished import GameFinished
from stream_rater.jit.array_types import IntArray, StructuredArray

_MAX_EXACT_INTEGER = 1 << 24


def set_feature_fields(
    events: Sequence[GameFinished],
    features: GameFeatures,
    game_participant_offsets: IntArray,
    player_ids: list[str],
) -> None:
    """Set the `context`, `attributes`, `stats` and `parties` of `events`, which have none."""
    game_indices = get_list_indices(features.offsets)
    participant_indices = game_participant_offsets.take(game_indices) + features.rows["participant"]
    missing_member_count = 0
    for event, kind, player_id, key, value, number in zip(
        map(events.__getitem__, game_indices.tolist()),
        features.rows["kind"].tolist(),
        map(player_ids.__getitem__, participant_indices.tolist()),
        features.keys.to_strings(),
        features.values.to_strings(),
        _convert_to_shortest_numbers(features.rows["number"]),
        strict=True,
    ):
        if kind == FeatureKind.STAT:
            event.stats = event.stats or {}
            event.stats.setdefault(player_id, {})[key] = number
        elif kind == FeatureKind.ATTRIBUTE:
            event.attributes = event.attributes or {}
            event.attributes.setdefault(player_id, {})[key] = value
        elif kind == FeatureKind.CONTEXT:
            event.context = event.context or {}
            event.context[key] = value
        else:
            # The decoder writes the members of a party consecutively.
            event.parties = event.parties or []
            if not missing_member_count or not event.parties:
                event.parties.append([])
                missing_member_count = int(number)
            event.parties[-1].append(player_id)
            missing_member_count -= 1


def _convert_to_shortest_numbers(numbers: StructuredArray) -> list[float]:
    """Return the numbers with the fewest digits that round to the single-precision `numbers`.

    >>> _convert_to_shortest_numbers(np.array([7, 0.1, 1e30], np.float32))
    [7, 0.1, 1e+30]
    """
    result = np.empty(len(numbers), object)
    is_integer = (numbers == numbers.round()) & (abs(numbers) <= _MAX_EXACT_INTEGER)
    result[is_integer] = numbers[is_integer].astype(np.int64)
    others = numbers[~is_integer]
    shortest = others.astype(str).astype(np.float64)
    # Rounding twice, to double and then to single precision, changes a few values.
    result[~is_integer] = np.where(shortest.astype(np.float32) == others, shortest, others)
    return list(result)
