"""A set of 64-bit keys that kernels can query."""

from typing import NamedTuple

import numpy as np

from stream_rater.columnar.allocation import ensure_capacity
from stream_rater.columnar.hash_index import (
    build_hash_index,
    ensure_index_capacity,
    find_slot,
    get_slot_row,
    set_slot,
)
from stream_rater.jit.array_types import HashArray, StructuredArray
from stream_rater.jit.decorators import inline_function, kernel

_KEY_DTYPE = np.dtype([("key", "<u8")])


class KeyTable(NamedTuple):
    """The arrays of a `KeySet`, as a kernel's argument."""

    rows: StructuredArray
    """The keys in insertion order, followed by unused capacity."""
    slots: HashArray
    """The hash table from a key to its index in `rows`."""


class KeySet:
    """A set of keys, with amortized constant time for each insertion and lookup.

    >>> keys = KeySet(np.array([7], np.uint64))
    >>> keys.add_keys(np.array([3, 7, 3], np.uint64))
    >>> keys.sorted_keys.tolist(), np.uint64(3) in keys, np.uint64(4) in keys
    ([3, 7], True, False)
    """

    def __init__(self, distinct_keys: HashArray | None = None) -> None:
        self.table: KeyTable
        self._key_count: int
        self._replace_keys(np.zeros(0, np.uint64) if distinct_keys is None else distinct_keys)

    def __len__(self) -> int:
        return self._key_count

    def __contains__(self, key: np.uint64) -> bool:
        return _contains_key(self.table, key)

    @property
    def sorted_keys(self) -> HashArray:
        """A sorted copy of the keys."""
        return np.sort(self.table.rows[: self._key_count].view(np.uint64))

    def add_keys(self, keys: HashArray) -> None:
        max_count = self._key_count + len(keys)
        self.table = KeyTable(
            ensure_capacity(self.table.rows, max_count),
            ensure_index_capacity(self.table.slots, max_count),
        )
        self._key_count = _insert_missing_keys(self.table, self._key_count, keys)

    def remove_keys(self, keys: HashArray) -> None:
        """Remove `keys`, in a time that grows with the size of the set."""
        self._replace_keys(np.setdiff1d(self.sorted_keys, keys, assume_unique=True))

    def _replace_keys(self, distinct_keys: HashArray) -> None:
        self.table = KeyTable(distinct_keys.view(_KEY_DTYPE), build_hash_index(distinct_keys))
        self._key_count = len(distinct_keys)


@inline_function
def has_key(table: KeyTable, key: np.uint64) -> bool:
    return get_slot_row(table.slots, find_slot(table.rows, table.slots, key)) >= 0


@kernel
def _contains_key(table: KeyTable, key: np.uint64) -> bool:
    return has_key(table, key)


@kernel
def _insert_missing_keys(table: KeyTable, key_count: int, keys: HashArray) -> int:
    """Append those of `keys` that `table` lacks, and return the new `key_count`."""
    for key in keys:
        slot = find_slot(table.rows, table.slots, key)
        if get_slot_row(table.slots, slot) < 0:
            table.rows[key_count].key = key
            set_slot(table.slots, slot, key, key_count)
            key_count += 1
    return key_count
