"""The cost of a single `void` must not grow with the window or with the earlier voids.

The tests measure allocated bytes instead of time: a scan, a sort or a copy of a table allocates.
"""

import tracemalloc

from tests.support.event_factories import make_duel
from tests.support.in_memory_ledger import ELO_CONFIG, InMemoryLedger


def measure_void_bytes(game_count):
    """Return the peak allocation of one void, in a pool where half of the games are void."""
    ledger = InMemoryLedger(ELO_CONFIG)
    ledger.apply_games(*(make_duel(index) for index in range(game_count)))
    ledger.apply_command("void", game_ids=list(range(game_count // 2)))
    ledger.apply_command("void", game_ids=[game_count - 1])  # May double a table's capacity.
    tracemalloc.start()
    try:
        result = ledger.apply_command("void", game_ids=[game_count - 2])
        assert result.counts["games"] == 1
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_single_void_allocates_no_more_in_larger_pool():
    measure_void_bytes(100)  # Loads the kernels.
    assert measure_void_bytes(10_000) < measure_void_bytes(100) + 4000
