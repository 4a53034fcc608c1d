"""Validation of the values in a rebuilt pool, which any producer of commands can supply.

A snapshot needs no such check, because only a worker writes it. The ranges are keyed by stored
field names, which the dtypes in `engine/pool/` describe.
"""

from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np

from stream_rater.columnar.value_ranges import ValueRange, validate_fields
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.pool.components import StateTables
from stream_rater.engine.pool.players import FIXED_POINT_SCALE
from stream_rater.engine.pool.recent_games import REMOVED_PLAYER_ROW, compute_delta_offsets
from stream_rater.events.commands import MAX_GAMES_PLAYED
from stream_rater.events.timestamps import to_epoch_microseconds
from stream_rater.jit.array_types import HashArray, StructuredArray
from stream_rater.models.features.validation import validate_feature_values
from stream_rater.models.state_validation import (
    COUNT_RANGE,
    DEVIATION_RANGE,
    RATING_RANGE,
    validate_model_values,
)

_CLUSTER_KEY_COUNT = 4096
_MIN_CLUSTER_SPAN = 0.75
"""The minimum span of `_CLUSTER_KEY_COUNT` consecutive hashes, relative to their expected span.

Uniform hashes would need to deviate by 16 standard deviations. Denser hashes would make a
linear-probing table take quadratic time to build.
"""

_TIMESTAMP_RANGE = ValueRange(
    to_epoch_microseconds(datetime.min.replace(tzinfo=UTC)),
    to_epoch_microseconds(datetime.max.replace(tzinfo=UTC)),
)
_FIXED_POINT_RANGE = ValueRange(
    RATING_RANGE.minimum * FIXED_POINT_SCALE, RATING_RANGE.maximum * FIXED_POINT_SCALE
)
_PLAYER_RANGES = {
    "rating": RATING_RANGE,
    "deviation": DEVIATION_RANGE,
    "peak": RATING_RANGE,
    "last_game_at": _TIMESTAMP_RANGE,
    "version": COUNT_RANGE,
    "games": ValueRange(0, 2 * MAX_GAMES_PLAYED),  # Imported games, and those played since.
}
_RECENT_GAMES_RANGES = {
    "horizon": _TIMESTAMP_RANGE._replace(unset_value=np.iinfo(np.int64).min),
    "finished_at": _TIMESTAMP_RANGE,
    "verdict": ValueRange(GameStatus.RATED, GameStatus.VOIDED),
    "before": _FIXED_POINT_RANGE,
    "after": _FIXED_POINT_RANGE,
}

type _Tables = dict[str, StructuredArray]


def validate_rebuilt_values(state: StateTables) -> None:
    """Raise `ValueError` if a value in `state` could break a later game, command or query.

    `state` must have passed `validate_rating_state`, which checks its dtypes, shapes and offsets.
    """
    is_rated = state["players"]["rows"]["known"]  # The stored name of the "has a rating" flag.
    for component_name, tables in state.items():
        # The name of a model's component is `model` or `features`, a space, and the model's name.
        validate_values = _VALIDATORS[component_name.partition(" ")[0]]
        try:
            validate_values(tables, is_rated)
        except ValueError as error:
            raise ValueError(f"component {component_name!r}: {error}") from error


def _validate_players(tables: _Tables, is_rated: StructuredArray) -> None:
    validate_fields(tables["rows"], _PLAYER_RANGES)


def _validate_recent_games(tables: _Tables, is_rated: StructuredArray) -> None:
    for table in tables.values():
        validate_fields(table, _RECENT_GAMES_RANGES)
    # `payments` is the stored name of the rating deltas.
    games, player_rows = tables["games"], tables["payments"]["row"]
    _validate_hashes("games", np.sort(games["key"]))
    if first_offset := compute_delta_offsets(games[:1], len(player_rows))[0]:
        raise ValueError(f"the first {first_offset} rating deltas belong to no game")
    if not is_rated[player_rows[player_rows != REMOVED_PLAYER_ROW]].all():
        raise ValueError("a rating delta belongs to a player who has no rating")


def _validate_features(tables: _Tables, is_rated: StructuredArray) -> None:
    if tables:
        validate_feature_values(tables)
        _validate_hashes("offsets", np.sort(tables["offsets"]["key"]))


def _validate_exclusions(tables: _Tables, is_rated: StructuredArray) -> None:
    for table_name, hashes in tables.items():
        _validate_hashes(table_name, hashes)


def _validate_hashes(table_name: str, hashes: HashArray) -> None:
    """Check that `hashes` are strictly ascending, and spread as evenly as real hashes are."""
    if (hashes[1:] <= hashes[:-1]).any():
        raise ValueError(f"the hashes of table {table_name!r} are repeated or not sorted")
    spans = hashes[_CLUSTER_KEY_COUNT:] - hashes[:-_CLUSTER_KEY_COUNT]
    if len(spans) and spans.min() < _MIN_CLUSTER_SPAN * 2**64 * _CLUSTER_KEY_COUNT / len(hashes):
        raise ValueError(f"the hashes of table {table_name!r} are not uniformly distributed")


# `memory` and `bars` are the stored names of `Pool.recent_games` and `Pool.exclusions`.
_VALIDATORS: dict[str, Callable[[_Tables, StructuredArray], None]] = {
    "players": _validate_players,
    "memory": _validate_recent_games,
    "bars": _validate_exclusions,
    "model": validate_model_values,
    "features": _validate_features,
}
