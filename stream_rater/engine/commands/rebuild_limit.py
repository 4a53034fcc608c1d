"""The limit on the total size of the `rebuild-part` commands that a shard holds in memory.

Each rebuild has a reservation that is proportional to its pool. The bytes beyond the reservations
share `SHARED_PART_BYTES`, so that the fixed allowance does not grow with the number of pools.
"""

from collections.abc import Iterable

from msgspec import UNSET

from stream_rater.engine.commands.result import CommandRejectedError
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.pool.rebuild_buffer import RebuildBuffer
from stream_rater.engine.pool.recent_games import (
    PARTICIPANT_BUDGET_PER_GAME,
    RATING_DELTA_DTYPE,
    RECENT_GAME_DTYPE,
)
from stream_rater.engine.pool.validation import flatten_state
from stream_rater.events.commands import RebuildPart

SHARED_PART_BYTES = 32 << 20
"""Covers the manifest, the archive's headers and the fixed-size tables of added models."""
STATE_GROWTH_FACTOR = 2
"""A rebuilt pool's tables may be this many times as large as the live pool's."""
ADDED_BYTES_PER_PLAYER = 512
"""Covers the player rows of models that only the rebuilt pool has."""
_WINDOW_BYTES_PER_PARTICIPANT = RATING_DELTA_DTYPE.itemsize + (RECENT_GAME_DTYPE.itemsize + 1) // 2
"""The maximum, which is that of a duel."""


def compute_reserved_bytes(pool: Pool) -> int:
    """Return the reservation of a rebuild of `pool` that begins now.

    It uses exported sizes, because the capacities of arrays depend on batch boundaries.
    """
    state_bytes = sum(table.nbytes for table in flatten_state(pool.export_rating_state()).values())
    # A larger window can hold evicted games again. Each of their participants got a `version`.
    participant_count = min(
        int(pool.players["version"].sum()),
        PARTICIPANT_BUDGET_PER_GAME * pool.settings.remembered_games,
    )
    return (
        STATE_GROWTH_FACTOR * state_bytes
        + ADDED_BYTES_PER_PLAYER * len(pool.players)
        + _WINDOW_BYTES_PER_PARTICIPANT * participant_count
    )


def require_part_in_limit(
    buffer: RebuildBuffer, part: RebuildPart, shard_pools: Iterable[Pool]
) -> None:
    """Raise `CommandRejectedError` if `buffer` would exceed its limit with `part`."""
    reserved_bytes = buffer.metadata.reserved_bytes
    total_bytes = buffer.total_part_bytes + len(part.data) - len(buffer.parts.get(part.number, b""))
    if reserved_bytes is UNSET or total_bytes <= reserved_bytes:
        return
    used_bytes = sum(
        _count_shared_bytes(pool.rebuild_buffer)
        for pool in shard_pools
        if pool.rebuild_buffer and pool.rebuild_buffer is not buffer
    )
    if total_bytes > (max_bytes := reserved_bytes + SHARED_PART_BYTES - used_bytes):
        raise CommandRejectedError(
            f"the parts would total {total_bytes} bytes, and this rebuild's limit is {max_bytes}: "
            f"{reserved_bytes} for the pool's size, plus {SHARED_PART_BYTES} per partition, of "
            f"which other rebuilds use {used_bytes}; wait for those, or first apply the added "
            "models or the larger `remembered_games` in the pools file"
        )


def _count_shared_bytes(buffer: RebuildBuffer) -> int:
    reserved_bytes = buffer.metadata.reserved_bytes
    return 0 if reserved_bytes is UNSET else max(0, buffer.total_part_bytes - reserved_bytes)
