"""Validation of a pool's tables from a snapshot or a rebuild, before they are restored.

Kernels do not check array bounds, so every length, offset and row that they use is checked here.
Each function raises `InvalidStateError` for inconsistent tables, or `KeyError` for a missing one.

Among the stored table names, `payments` are rating deltas and `places` are offsets.
"""

import numpy as np

from stream_rater.batches.feature_validation import validate_features
from stream_rater.batches.game_batch import GAME_ATTRIBUTES_DTYPE, PARTICIPANT_DTYPE, SIDE_DTYPE
from stream_rater.batches.game_features import FEATURE_DTYPE
from stream_rater.columnar.ragged import offsets_to_lengths
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.calibration.windows import CalibrationWindows, upgrade_calibration_tables
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.pool.components import (
    Component,
    StateTables,
    export_components,
    filter_stored_components,
)
from stream_rater.engine.pool.fingerprints import (
    FINGERPRINT_DTYPE,
    FINGERPRINT_TOTALS_DTYPE,
    format_generation_name,
)
from stream_rater.engine.pool.rebuild_buffer import has_games, restore_games
from stream_rater.engine.pool.recent_games import REMOVED_PLAYER_ROW, compute_delta_offsets
from stream_rater.engine.pool.season_archive import (
    END_TIMESTAMPS_TABLE,
    SEASON_STANDING_DTYPE,
    STANDING_OFFSETS_TABLE,
)
from stream_rater.jit.array_types import StructuredArray
from stream_rater.models.features.validation import validate_feature_layout
from stream_rater.models.model import Model

type FlatStateTables = dict[tuple[str, str], StructuredArray]
"""Arrays by `(component name, table name)`."""


class InvalidStateError(ValueError):
    """Stored tables are inconsistent with each other, or with the dtypes of this release."""


def validate_pool_state(state: StateTables, components: list[Component]) -> None:
    """Validate a snapshot's `state` against the `components` of a new pool with its settings."""
    rebuilt_components = [component for component in components if component.is_rebuilt]
    rating_state = {
        component.name: state[component.name]
        for component in filter_stored_components(rebuilt_components, state)
    }
    _validate_dtypes(rating_state, rebuilt_components)
    _validate_components(state, components)


def validate_rating_state(
    state: StateTables, components: list[Component], live_player_count: int
) -> None:
    """Validate the tables `state` of a rebuilt pool, which has at most `live_player_count` players.

    `components` are those of an empty pool with the rebuild's settings.
    """
    _validate_dtypes(state, components)
    if (player_count := _count_players(state)) > live_player_count:
        raise InvalidStateError(
            f"player count {player_count} exceeds the live pool's {live_player_count}"
        )
    _validate_components(state, components)


def flatten_state(state: StateTables) -> FlatStateTables:
    return {
        (component_name, table_name): table
        for component_name, tables in state.items()
        for table_name, table in tables.items()
    }


def _validate_dtypes(state: StateTables, components: list[Component]) -> None:
    # An optional component has no tables to compare with, so its own validation checks them.
    optional_names = {component.name for component in components if component.is_optional}
    required_state = {name: tables for name, tables in state.items() if name not in optional_names}
    if _describe_tables(required_state) != _describe_tables(export_components(components)):
        raise InvalidStateError(
            "table names or dtypes differ from the expected ones; "
            "the tables were written by another release than the workers run"
        )


def _validate_components(state: StateTables, components: list[Component]) -> None:
    player_count = _count_players(state)
    # Reverse order checks the models before the recent games, so that a wrong player count is
    # reported as a table shape and not as an out-of-range player row.
    for component in reversed(filter_stored_components(components, state)):
        if component.validate_tables:
            try:
                component.validate_tables(state[component.name], player_count)
            except InvalidStateError as error:
                raise InvalidStateError(f"component {component.name!r}: {error}") from error


def _count_players(state: StateTables) -> int:
    return len(state["players"]["rows"])


def _describe_tables(state: StateTables) -> dict[tuple[str, str], object]:
    return {key: (table.dtype, table.ndim) for key, table in flatten_state(state).items()}


def validate_recent_games(tables: dict[str, StructuredArray], player_count: int) -> None:
    """Check that the games' offsets and player rows are in range."""
    games, player_rows = tables["games"], tables["payments"]["row"]
    stored_counts = tables["totals"][["games", "payments"]].tolist()
    _require_equal("game and rating delta counts", [(len(games), len(player_rows))], stored_counts)
    if (offsets_to_lengths(compute_delta_offsets(games, len(player_rows))) < 0).any():
        raise InvalidStateError("rating delta offsets are not in ascending order")
    _validate_player_rows(player_rows, REMOVED_PLAYER_ROW, player_count)


def validate_fingerprints(tables: dict[str, StructuredArray], player_count: int) -> None:
    """Check the dtypes and the statuses, and that each generation is sorted and not empty."""
    generation_names = list(map(format_generation_name, range(tables["max_finished_at"].size)))
    dtypes: dict[str, object] = dict.fromkeys(["pinned", *generation_names], FINGERPRINT_DTYPE)
    dtypes |= {"totals": FINGERPRINT_TOTALS_DTYPE, "max_finished_at": np.dtype(np.int64)}
    _require_equal(
        "dtypes and dimensions of the tables",
        {name: (dtype, 1) for name, dtype in dtypes.items()},
        {name: (table.dtype, table.ndim) for name, table in tables.items()},
    )
    _require_equal("row count of table 'totals'", 1, len(tables["totals"]))
    for name in ("pinned", *generation_names):
        if (tables[name]["verdict"] >= GameStatus.REPEATED).any():
            raise InvalidStateError(f"table {name!r} has a status that no accepted game has")
    for name in generation_names:
        keys = tables[name]["key"]
        if not len(keys) or (keys[1:] < keys[:-1]).any():
            raise InvalidStateError(f"table {name!r} is empty, or is not sorted by key")


def validate_model(model: Model, tables: dict[str, StructuredArray], player_count: int) -> None:
    """Check that `tables` have the shapes of the new, empty `model` with `player_count` players."""
    model.reserve_players(player_count)
    for name, expected in model.export_state(player_count).items():
        _require_equal(f"shape of table {name!r}", expected.shape, tables[name].shape)


def validate_feature_state(tables: dict[str, StructuredArray], player_count: int) -> None:
    try:
        validate_feature_layout(tables, player_count)
    except ValueError as error:
        raise InvalidStateError(str(error)) from error


def validate_player_ids(tables: dict[str, StructuredArray], player_count: int) -> None:
    """Check that `tables` hold exactly `player_count` strings."""
    _require_equal("player id count", player_count, _count_strings(StringArray.from_tables(tables)))


def validate_calibration(
    windows: CalibrationWindows, tables: dict[str, StructuredArray], player_count: int
) -> None:
    """Check that `tables` have the same dtypes and shapes as those of the new `windows`."""
    tables = upgrade_calibration_tables(tables)
    for name, expected in windows.export_state().items():
        first_fixed_axis = int(name == "closed")  # `closed` has a variable number of rows.
        actual = tables[name]
        _require_equal(
            f"dtype and shape of table {name!r}",
            (expected.dtype, expected.shape[first_fixed_axis:]),
            (actual.dtype, actual.shape[first_fixed_axis:]),
        )


def validate_seasons(tables: dict[str, StructuredArray], player_count: int) -> None:
    """Check that each season has a name, an end time and standings with valid player rows."""
    season_count, standings = _count_strings(StringArray.from_tables(tables)), tables["standings"]
    standings_count = _count_lists(standings, SEASON_STANDING_DTYPE, tables[STANDING_OFFSETS_TABLE])
    _require_equal("number of standings lists", season_count, standings_count)
    _require_equal(
        f"shape of table {END_TIMESTAMPS_TABLE!r}",
        (season_count,),
        tables[END_TIMESTAMPS_TABLE].shape,
    )
    _validate_player_rows(standings["row"], 0, player_count)


def validate_command_results(tables: dict[str, StructuredArray], player_count: int) -> None:
    """Check that `tables` hold as many results as command ids."""
    if (string_count := _count_strings(StringArray.from_tables(tables))) % 2:
        raise InvalidStateError(f"expected an even number of ids and results, found {string_count}")


def validate_rebuild_buffer(tables: dict[str, StructuredArray], player_count: int) -> None:
    """Check that the columns of the buffered games, if there are any, agree in length."""
    if not has_games(tables):
        return
    games = restore_games(tables)
    game_count = _count_lists(games.sides, SIDE_DTYPE, games.side_offsets, min_length=2)
    side_count = _count_lists(
        games.participants, PARTICIPANT_DTYPE, games.participant_offsets, min_length=1
    )
    _require_equal(
        "dtype and shape of the game attributes",
        (GAME_ATTRIBUTES_DTYPE, (game_count,)),
        (games.game_attributes.dtype, games.game_attributes.shape),
    )
    _require_equal(
        "counts of sides, game ids, pool names and player ids",
        (len(games.sides), game_count, game_count, len(games.participants)),
        (side_count, *map(_count_strings, (games.game_ids, games.pool_names, games.player_ids))),
    )
    if features := games.features:
        _require_equal(
            "counts of feature lists, keys and values",
            (game_count, len(features.rows), len(features.rows)),
            (
                _count_lists(features.rows, FEATURE_DTYPE, features.offsets),
                *map(_count_strings, (features.keys, features.values)),
            ),
        )
        try:
            validate_features(features, games.game_participant_offsets)
        except ValueError as error:
            raise InvalidStateError(str(error)) from error


def _validate_player_rows(player_rows: StructuredArray, min_row: int, player_count: int) -> None:
    if not ((player_rows >= min_row) & (player_rows < player_count)).all():
        raise InvalidStateError(f"a player row is outside the range [{min_row}, {player_count})")


def _count_strings(strings: StringArray) -> int:
    """Validate the offsets of `strings`, and return the number of strings."""
    return _count_lists(strings.data, np.dtype(np.uint8), strings.offsets)


def _count_lists(
    items: StructuredArray,
    item_dtype: np.dtype[np.generic],
    offsets: StructuredArray,
    min_length: int = 0,
) -> int:
    """Check that `offsets` divide `items` into lists of at least `min_length`, and count them."""
    _require_equal(
        "dtypes of list items and offsets",
        (item_dtype, np.dtype(np.int64)),
        (items.dtype, offsets.dtype),
    )
    _require_equal("dimensions of list items and offsets", (1, 1), (items.ndim, offsets.ndim))
    starts_at_zero = offsets[:1].tolist() == [0] and offsets.min() == 0
    if not (starts_at_zero and offsets.max() == offsets[-1] == len(items)):
        raise InvalidStateError(f"list offsets do not range from 0 to the item count {len(items)}")
    if (length := offsets_to_lengths(offsets).min(initial=min_length)) < min_length:
        raise InvalidStateError(f"list length: expected at least {min_length}, found {length}")
    return len(offsets) - 1


def _require_equal(subject: str, expected: object, actual: object) -> None:
    if actual != expected:
        raise InvalidStateError(f"{subject}: expected {expected}, found {actual}")
