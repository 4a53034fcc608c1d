"""Conversion of a model's stored tables from an earlier dtype to the current one.

A model's dtypes only gain fields, at any position and depth. A stored table that lacks some of the
added fields gets zeros in them, so zero must be a valid value in a pool of any size. Adding a field
therefore needs no code here, and no new snapshot format: a release skips a snapshot, and rejects a
rebuilt pool, that has a field unknown to it.
"""

from typing import Any

import numpy as np

from stream_rater.columnar.allocation import allocate_zeros
from stream_rater.engine.pool.components import Component, StateTables
from stream_rater.jit.array_types import StructuredArray

_ORIGINAL_FIELDS = {
    "rows": """
        rating peak mean mean.value mean.slopes variance variance.value variance.slopes mean_seen
        variance_seen home day deviation games_known recent_games drift
    """,
    "ladder": "players total placed imported_mean entry prior_deviation neutral",
    "pool": """
        belief belief.covariance belief.mean belief.pending belief.pending_games belief.positives
        belief.games anchor anchor.skills anchor.skills.value anchor.skills.slopes anchor.homes
        anchor.weight anchor.level anchor.level.value anchor.level.slopes anchor.home
        anchor.newcomers_home anchor.day margins margins.square margins.count
        margins.pending_squares margins.pending_count date recent_games busiest fewest_games has_bot
    """,
}
"""By table name, the paths of the fields in release 0.1.0, which no stored table may lack."""


def migrate_model_tables(state: StateTables, components: list[Component]) -> None:
    """Replace each model table in `state` that has an earlier dtype with a converted copy.

    `components` are those of a new pool. Validation accepts or rejects any other table.
    """
    for component in components:
        if not component.name.startswith("model "):
            continue
        tables, current_tables = state.get(component.name, {}), component.export_tables()
        for name in tables.keys() & current_tables.keys():
            table, dtype = tables[name], current_tables[name].dtype
            if table.dtype == dtype:
                continue
            required_paths = _ORIGINAL_FIELDS.get(name, "").split()
            if table.dtype == _drop_absent_fields(dtype, table.dtype, required_paths):
                tables[name] = allocate_zeros(table.shape, dtype)
                _copy_fields(table, tables[name])


def _drop_absent_fields(
    dtype: np.dtype[Any], stored_dtype: np.dtype[Any], required_paths: list[str], prefix: str = ""
) -> np.dtype[Any]:
    """Return `dtype` without the fields that `stored_dtype` lacks, except `required_paths`."""
    if not (dtype.names and stored_dtype.names):
        return dtype
    fields = []
    for name in dtype.names:
        field_dtype, path = dtype[name], prefix + name
        if name in stored_dtype.names:
            field_dtype = _drop_absent_fields(
                field_dtype, stored_dtype[name], required_paths, f"{path}."
            )
        elif path not in required_paths:
            continue
        fields.append((name, field_dtype))
    return np.dtype(fields)


def _copy_fields(source: StructuredArray, target: StructuredArray) -> None:
    """Copy by field name. NumPy's assignment of structured arrays is by position."""
    if not source.dtype.names:
        target[...] = source
    for name in source.dtype.names or ():
        _copy_fields(source[name], target[name])
