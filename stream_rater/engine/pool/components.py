"""The interface through which a pool's state is exported, restored, validated and rebuilt."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from stream_rater.jit.array_types import StructuredArray

type StateTables = dict[str, dict[str, StructuredArray]]
"""Arrays by component name, then by table name."""


class Component(NamedTuple):
    """One entry of `Pool.list_components`, with functions that are bound to that pool."""

    name: str
    """Stored in snapshots and in `rebuild-part` commands, so it cannot change."""
    export_tables: Callable[[], dict[str, StructuredArray]]
    restore_tables: Callable[[dict[str, StructuredArray]], None]
    validate_tables: Callable[[dict[str, StructuredArray], int], None] | None = None
    """Checks stored tables against their pool's player count. Raises `InvalidStateError`."""
    is_rebuilt: bool = False
    """Whether a rebuild replaces it. If it is also required, validation checks its dtypes."""
    is_optional: bool = False
    """Whether the component exports no table while it is empty."""


def export_components(components: Iterable[Component]) -> StateTables:
    """Return the tables of `components`. They may be views of the pool's live arrays."""
    return {component.name: component.export_tables() for component in components}


def restore_components(components: Iterable[Component], state: StateTables) -> None:
    """Restore `components` from `state`, without copying its arrays."""
    for component in filter_stored_components(components, state):
        component.restore_tables(state[component.name])


def filter_stored_components(
    components: Iterable[Component], state: StateTables
) -> list[Component]:
    """Return `components` without the optional ones that have no table in `state`."""
    return [
        component
        for component in components
        if not component.is_optional or state.get(component.name)
    ]
