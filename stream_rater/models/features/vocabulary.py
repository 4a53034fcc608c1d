"""The terms that a pool tracks: its keys, values, stats and party sizes.

Each kind has a limit. Once it is reached, each lookup of an unknown term lowers the frequency of
one tracked term, in rotation, and replaces it at 0. The most frequent terms therefore stay.
"""

from typing import Any

import numpy as np

from stream_rater.columnar.hash_index import clear_slot, find_slot, get_slot_row, set_slot
from stream_rater.columnar.string_array import mix_hash, write_bytes
from stream_rater.jit.array_types import ByteArray, StructuredRow
from stream_rater.jit.decorators import inline_function, shared_function
from stream_rater.models.features.parameters import FIRST_PARAMETER_KINDS, reset_parameter
from stream_rater.models.features.tables import TERM_LIMITS, TERM_PARAMETER_COUNTS, FeatureTables

MAX_FREQUENCY = 255
"""The number of rotations after which even a frequent term is replaced, if it is no longer used."""
MIN_AGING_INTERVAL = 4
"""In games. A term that is in more than one of this many games is never replaced."""
MIN_EARLIER_GAMES = 2
"""A term is used after this many games, so that unique values such as ids cost no player rows."""
MAX_TERMS_PER_GAME = 512
"""The number of terms that one game can add. Its other new terms wait for later games."""


@inline_function
def compute_term_key(kind: int, parent: Any, name_hash: Any) -> Any:
    return mix_hash(name_hash + np.uint64(kind), parent)


@inline_function
def find_term(tables: FeatureTables, key: Any) -> int:
    """Return the row of the term with `key`, or -1."""
    return get_slot_row(tables.term_slots, find_slot(tables.terms, tables.term_slots, key))


@inline_function
def is_established(term: StructuredRow, game_number: int) -> bool:
    """Return whether the term had `MIN_EARLIER_GAMES` before game `game_number`."""
    return bool(term.game_count - (term.last_game == game_number) >= MIN_EARLIER_GAMES)


@inline_function
def count_game(term: StructuredRow, game_number: int) -> bool:
    """Count game `game_number` for the term, and return whether it had not been counted."""
    if term.last_game == game_number:
        return False
    term.last_game, term.frequency = game_number, min(term.frequency + 1, MAX_FREQUENCY)
    term.game_count += 1
    return True


@shared_function
def add_term(
    tables: FeatureTables, max_row_count: int, kind: int, key: Any, parent: Any, name: ByteArray
) -> int:
    """Track a new term and return its row, or return -1 if the vocabulary has no room for it."""
    totals, slots = tables.totals[0], tables.term_slots
    if totals.terms_by_kind[kind] < TERM_LIMITS[kind]:
        row = totals.terms
        if row == max_row_count:
            return -1
        term = tables.terms[row]
        term.kind, term.ordinal = kind, totals.terms_by_kind[kind]
        term.first_parameter = totals.parameters
        totals.terms += 1
        totals.terms_by_kind[kind] += 1
        totals.parameters += TERM_PARAMETER_COUNTS[kind]
    else:
        totals.ignored += 1
        row = _advance_eviction_row(tables, kind)
        term = tables.terms[row]
        if totals.games - term.last_aging_game >= MIN_AGING_INTERVAL:
            term.frequency, term.last_aging_game = max(0, term.frequency - 1), totals.games
        # A term of the previous game is kept too, since a later feature is likely to use it.
        if term.frequency or term.last_game >= totals.games - 1:
            return -1
        clear_slot(slots, find_slot(tables.terms, slots, term.key))
    term.key, term.parent, term.last_game, term.game_count = key, parent, -1, 0
    term.player_count = 0
    term.name_length = write_bytes(term.name, 0, name)
    term.effect.gradient = term.effect.information = 0.0
    for index in range(3):
        term.moments.previous[index] = term.moments.current[index] = 0.0
    for index in range(TERM_PARAMETER_COUNTS[kind]):
        reset_parameter(tables, term.first_parameter + index, FIRST_PARAMETER_KINDS[kind] + index)
    set_slot(slots, find_slot(tables.terms, slots, key), key, row)
    return int(row)


@inline_function
def _advance_eviction_row(tables: FeatureTables, kind: int) -> int:
    totals = tables.totals[0]
    row = totals.eviction_rows[kind]
    while True:
        row = row + 1 if row + 1 < totals.terms else 0
        if tables.terms[row].kind == kind:
            totals.eviction_rows[kind] = row
            return int(row)
