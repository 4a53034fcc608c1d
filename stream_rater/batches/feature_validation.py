"""Validation of stored features, on whose limits kernels rely without checking bounds."""

import numpy as np

from stream_rater.batches.game_features import (
    ATTRIBUTE_KIND,
    CONTEXT_KIND,
    KIND_COUNT,
    MAX_CONTEXT_KEYS,
    MAX_FEATURE_PLAYERS,
    MAX_FEATURE_STRING_BYTES,
    MAX_PLAYER_FEATURES,
    PARTY_KIND,
    GameFeatures,
    sorts_before,
)
from stream_rater.columnar.string_array import StringArray, get_string_bytes
from stream_rater.jit.array_types import IntArray, StructuredArray
from stream_rater.jit.decorators import inline_function, kernel

_ERROR_MESSAGES = (
    f"its game has more than {MAX_FEATURE_PLAYERS} participants",
    "its kind is unknown",
    "its participant index is out of range",
    "its participant has too many features of that kind",
    "the length of its key or value is out of range",
    "its number is out of range",
    "its key does not sort after the previous context key",
)
_TOO_MANY_PLAYERS, _BAD_KIND, _BAD_PARTICIPANT, _TOO_MANY, _BAD_LENGTH, _BAD_NUMBER, _UNSORTED = (
    range(len(_ERROR_MESSAGES))
)


def validate_features(features: GameFeatures, game_participant_offsets: IntArray) -> None:
    """Raise `ValueError` unless each feature is as `game_features` describes it.

    The caller must have validated the offsets of `features` and of its strings.
    """
    counts = np.empty((MAX_FEATURE_PLAYERS, KIND_COUNT), np.int64)
    index, error_code = _find_invalid_feature(*features, game_participant_offsets, counts)
    if index >= 0:
        raise ValueError(
            f"feature {index} (kind, participant, number: {features.rows[index].tolist()}) "
            f"is invalid: {_ERROR_MESSAGES[error_code]}"
        )


@kernel
def _find_invalid_feature(
    offsets: IntArray,
    rows: StructuredArray,
    keys: StringArray,
    values: StringArray,
    game_participant_offsets: IntArray,
    counts: IntArray,
) -> tuple[int, int]:
    """Return the index of the first invalid feature, or -1, and an index of `_ERROR_MESSAGES`."""
    for game_index in range(len(offsets) - 1):
        start, stop = offsets[game_index], offsets[game_index + 1]
        if start == stop:
            continue
        size = game_participant_offsets[game_index + 1] - game_participant_offsets[game_index]
        if size > MAX_FEATURE_PLAYERS:
            return start, _TOO_MANY_PLAYERS
        counts[:size] = 0
        previous_context_index = -1
        for index in range(start, stop):
            kind, participant, number = (
                rows[index].kind,
                rows[index].participant,
                rows[index].number,
            )
            if kind >= KIND_COUNT:
                return index, _BAD_KIND
            if participant >= (1 if kind == CONTEXT_KIND else size):
                return index, _BAD_PARTICIPANT
            counts[participant, kind] += 1
            if counts[participant, kind] > _get_max_count(kind):
                return index, _TOO_MANY
            if not (
                _has_valid_length(keys, index, kind != PARTY_KIND)
                and _has_valid_length(values, index, kind <= ATTRIBUTE_KIND)
            ):
                return index, _BAD_LENGTH
            if not np.isfinite(number) or (
                kind == PARTY_KIND and not (2 <= number <= size and number == int(number))
            ):
                return index, _BAD_NUMBER
            if kind == CONTEXT_KIND:
                if previous_context_index >= 0 and not sorts_before(
                    get_string_bytes(keys, previous_context_index), get_string_bytes(keys, index)
                ):
                    return index, _UNSORTED
                previous_context_index = index
    return -1, 0


@inline_function
def _get_max_count(kind: int) -> int:
    if kind == CONTEXT_KIND:
        return MAX_CONTEXT_KEYS
    return 1 if kind == PARTY_KIND else MAX_PLAYER_FEATURES


@inline_function
def _has_valid_length(strings: StringArray, index: int, is_required: bool) -> bool:
    length: int = strings.offsets[index + 1] - strings.offsets[index]
    return 0 < length <= MAX_FEATURE_STRING_BYTES if is_required else length == 0
