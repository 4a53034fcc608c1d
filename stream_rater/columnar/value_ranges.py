"""Range checks on the fields of untrusted structured arrays."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from stream_rater.jit.array_types import StructuredArray


class ValueRange(NamedTuple):
    """An inclusive range."""

    minimum: float
    maximum: float
    unset_value: float | None = None
    """A value outside the range that is also valid. It may be NaN."""


DEFAULT_FLOAT_RANGE = ValueRange(-1e18, 1e18)


def validate_fields(table: StructuredArray, ranges: Mapping[str, ValueRange]) -> None:
    """Raise `ValueError` if a field of `table` is outside its range.

    `ranges` is keyed by a field's path, such as `mean.value`. By default, a float must be in
    `DEFAULT_FLOAT_RANGE`, the byte of a boolean must be 0 or 1, and an integer may have any value.
    """
    for path, values in _iter_fields(table, ()):
        if values.dtype == bool:
            validate_range(path, values.view(np.uint8), ValueRange(0, 1))
        elif path in ranges or values.dtype.kind == "f":
            validate_range(path, values, ranges.get(path, DEFAULT_FLOAT_RANGE))


def validate_range(field_name: str, values: StructuredArray, value_range: ValueRange) -> None:
    """Raise `ValueError` if one of `values` is outside `value_range`, or is an unexpected NaN."""
    minimum, maximum, unset_value = value_range
    is_valid = (values >= minimum) & (values <= maximum)
    if unset_value is not None:
        is_valid |= np.isnan(values) if np.isnan(unset_value) else values == unset_value
    if not is_valid.all():
        raise ValueError(
            f"field {field_name!r}: expected {minimum:g} to {maximum:g}, "
            f"found {values.flat[is_valid.argmin()]}"
        )


def _iter_fields(
    values: StructuredArray, path: tuple[str, ...]
) -> Iterator[tuple[str, StructuredArray]]:
    if not values.dtype.names:
        yield ".".join(path), values
    for name in values.dtype.names or ():
        yield from _iter_fields(values[name], (*path, name))
