"""A linear-probing hash table from 64-bit keys to row numbers, which kernels can read and write.

A slot holds the upper 32 bits of a key and a row number, so a lookup reads a row only when it
almost certainly matches. The caller stores the rows, and does the final comparison:

    slot = find_first_candidate(slots, key)
    while get_slot_row(slots, slot) >= 0 and not is_match(get_slot_row(slots, slot)):
        slot = find_next_candidate(slots, key, slot)
"""

from typing import Any

import numpy as np

from stream_rater.columnar.allocation import allocate_zeros
from stream_rater.jit.array_types import HashArray, StructuredArray
from stream_rater.jit.decorators import inline_function, kernel
from stream_rater.jit.intrinsics import PREFETCH_DISTANCE, prefetch_row

INITIAL_LOAD_FACTOR, MAX_LOAD_FACTOR = 0.5, 0.75
_HALF_WORD_BITS = np.uint64(32)
_ROW_MASK = np.uint64(0xFFFFFFFF)


def build_hash_index(keys: HashArray) -> HashArray:
    """Return the slots of an index that maps `keys[row]` to `row`."""
    slots = _allocate_slots(len(keys))
    _insert_keys(slots, keys)
    return slots


def rebuild_hash_index(slots: HashArray, keys: HashArray) -> None:
    """Replace the contents of `slots` with `keys`. The key count must not increase."""
    slots.fill(0)
    _insert_keys(slots, keys)


def ensure_index_capacity(slots: HashArray, row_count: int) -> HashArray:
    """Return `slots` if it has capacity for `row_count` keys, or else a larger copy."""
    if row_count < MAX_LOAD_FACTOR * len(slots):
        return slots
    new_slots = _allocate_slots(row_count)
    _rehash_slots(slots, new_slots)
    return new_slots


def _allocate_slots(row_count: int) -> HashArray:
    # The 16 extra slots ensure that even an index of no rows has an empty slot to end a probe.
    slots = allocate_zeros((int(row_count / INITIAL_LOAD_FACTOR) + 16,), np.dtype(np.uint64))
    # Write the zeros anyway: a page that is read before it is written causes two page faults.
    slots.fill(0)
    return slots


@inline_function
def find_first_candidate(slots: HashArray, key: Any) -> int:
    """Return the first slot in the probe sequence of `key` that is empty or may hold `key`."""
    return find_next_candidate(slots, key, get_initial_slot(slots, key) - 1)


@inline_function
def find_next_candidate(slots: HashArray, key: Any, slot: int) -> int:
    while True:
        slot = _get_next_slot(slots, slot)
        if not slots[slot] or slots[slot] >> _HALF_WORD_BITS == key >> _HALF_WORD_BITS:
            return slot


@inline_function
def get_initial_slot(slots: HashArray, key: Any) -> int:
    """Return the slot at which the probe sequence of `key` starts.

    The mapping is monotonic in `key`, so that rehashing reads and writes memory sequentially.
    """
    return int(np.int64((key >> _HALF_WORD_BITS) * np.uint64(len(slots)) >> _HALF_WORD_BITS))


@inline_function
def get_slot_row(slots: HashArray, slot: int) -> int:
    """Return the row number in `slot`, or -1 if the slot is empty."""
    return int(np.int64(slots[slot] & _ROW_MASK)) - 1


@inline_function
def set_slot(slots: HashArray, slot: int, key: Any, row: int) -> None:
    # The row number is stored plus 1, because 0 marks an empty slot.
    slots[slot] = key & ~_ROW_MASK | np.uint64(row + 1)


@inline_function
def clear_slot(slots: HashArray, slot: int) -> None:
    """Empty `slot`, and insert again the keys whose probe sequences may pass through it."""
    slots[slot] = 0
    slot = _get_next_slot(slots, slot)
    while slots[slot]:
        entry, row = slots[slot], get_slot_row(slots, slot)
        slots[slot] = 0
        _insert_key(slots, entry, row)
        slot = _get_next_slot(slots, slot)


@inline_function
def _get_next_slot(slots: HashArray, slot: int) -> int:
    return slot + 1 if slot + 1 < len(slots) else 0


@inline_function
def _insert_key(slots: HashArray, key: Any, row: int) -> None:
    slot = get_initial_slot(slots, key)
    while slots[slot]:
        slot = _get_next_slot(slots, slot)
    set_slot(slots, slot, key, row)


@kernel
def _insert_keys(slots: HashArray, keys: HashArray) -> None:
    for row in range(len(keys)):
        prefetch_key = keys[min(row + 2 * PREFETCH_DISTANCE, len(keys) - 1)]
        prefetch_row(slots, get_initial_slot(slots, prefetch_key))
        _insert_key(slots, keys[row], row)


@kernel
def _rehash_slots(slots: HashArray, new_slots: HashArray) -> None:
    for slot in range(len(slots)):
        if slots[slot]:
            _insert_key(new_slots, slots[slot], get_slot_row(slots, slot))


@inline_function
def find_slot(rows: StructuredArray, slots: HashArray, key: Any) -> int:
    """Return the slot of the row whose `key` field equals `key`, or the empty slot to insert at."""
    slot = find_first_candidate(slots, key)
    while get_slot_row(slots, slot) >= 0 and rows[get_slot_row(slots, slot)].key != key:
        slot = find_next_candidate(slots, key, slot)
    return slot
