"""The commands with which a live pool is replaced by a rebuilt pool.

1. `rebuild-begin`: the live pool continues to rate, and buffers the games that it accepts and
   the replayable commands that it applies.
2. `rebuild-part`: the client that began the rebuild replays the ledger up to `rebuild-begin`,
   without the voided games, and sends the resulting pool in parts.
3. `rebuild-switch`: the rebuilt pool applies the buffered entries and replaces the live pool. Each
   player gets one rating change, to the rebuilt rating.
"""

from collections.abc import Iterable

import numpy as np

from stream_rater.engine.commands.rating_changes import (
    ChangeCause,
    create_rating_changes,
    reset_ratings,
)
from stream_rater.engine.commands.rebuild_limit import compute_reserved_bytes, require_part_in_limit
from stream_rater.engine.commands.rebuilt_pool import apply_to_rebuilt_pool, deserialize_pool
from stream_rater.engine.commands.result import (
    CommandEffect,
    CommandRejectedError,
    format_count,
    get_rated_player_rows,
)
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.pool.rebuild_buffer import RebuildBuffer
from stream_rater.events.commands import AbandonRebuild, BeginRebuild, RebuildPart, SwitchToRebuild


def begin_rebuild(pool: Pool, command: BeginRebuild, cause: ChangeCause) -> CommandEffect:
    """Start a rebuild. It replaces any rebuild in progress, whose client may have crashed."""
    pool.rebuild_buffer = RebuildBuffer(command.command_id, cause.timestamp_microseconds)
    # The flag is off in the entries of release 0.1.0, which must replay without a limit.
    if pool.recent_games.keeps_fingerprints:
        pool.rebuild_buffer.metadata.reserved_bytes = compute_reserved_bytes(pool)
    return CommandEffect("the rebuild has begun")


def add_rebuild_part(
    pool: Pool, command: RebuildPart, cause: ChangeCause, shard_pools: Iterable[Pool]
) -> CommandEffect:
    """Store one part of the serialized rebuilt pool, and restart the rebuild's timeout."""
    buffer = _require_rebuild_buffer(pool, command.rebuild)
    require_part_in_limit(buffer, command, shard_pools)
    buffer.store_part(command.number, command.data)
    buffer.metadata.last_activity_at = cause.timestamp_microseconds
    return CommandEffect(f"received part {command.number}")


def abandon_rebuild(pool: Pool, command: AbandonRebuild, cause: ChangeCause) -> CommandEffect:
    """Cancel the rebuild, and discard its buffer."""
    _require_rebuild_buffer(pool, command.rebuild)
    pool.rebuild_buffer = None
    return CommandEffect("the rebuild is abandoned")


def switch_to_rebuild(pool: Pool, command: SwitchToRebuild, cause: ChangeCause) -> CommandEffect:
    """Replace the settings, the models and the ratings of `pool` with the rebuilt ones.

    A player who has a live rating but no rebuilt rating is reset.
    """
    buffer = _require_rebuild_buffer(pool, command.rebuild)
    if buffer.parts.keys() != set(range(command.parts)):
        raise CommandRejectedError(
            f"rebuild {command.rebuild!r} has {format_count(len(buffer.parts), 'part')}; "
            f"expected exactly the parts numbered 0 to {command.parts - 1}"
        )
    rebuilt_pool = deserialize_pool(pool, buffer.join_parts())
    for entry in buffer.iter_entries():
        apply_to_rebuilt_pool(rebuilt_pool, entry)
    # The stored field `known` is true if the player has a rating.
    unrated_rows = np.flatnonzero(pool.players["known"] & ~rebuilt_pool.players["known"])
    calibration_metrics = pool.close_calibration_window()
    pool.switch_to_rebuilt_pool(rebuilt_pool)
    rated_rows, buffered_game_count = get_rated_player_rows(pool), buffer.metadata.game_count
    # Public keys: `unrated` counts the reset players, and `caught_up` the buffered games.
    counts = {
        "players": len(rated_rows),
        "unrated": len(unrated_rows),
        "caught_up": buffered_game_count,
    }
    message = (
        f"rebuilt {format_count(len(rated_rows), 'rating')}, "
        f"with {format_count(buffered_game_count, 'game')} that arrived during the rebuild"
    )
    cause = cause._replace(reason="rebuild")
    change_batches = [
        create_rating_changes(pool, rated_rows, cause),
        reset_ratings(pool, unrated_rows, cause),
    ]
    return CommandEffect(message, change_batches, counts, calibration_metrics)


def _require_rebuild_buffer(pool: Pool, rebuild_id: str) -> RebuildBuffer:
    """Return the buffer of the rebuild `rebuild_id`, or raise `CommandRejectedError`."""
    if not pool.rebuild_buffer or pool.rebuild_buffer.metadata.rebuild_id != rebuild_id:
        raise CommandRejectedError(
            f"rebuild {rebuild_id!r} is not in progress, because of a timeout, a buffer overflow, "
            "a newer rebuild or a change of the pool's settings; start a new rebuild"
        )
    return pool.rebuild_buffer
