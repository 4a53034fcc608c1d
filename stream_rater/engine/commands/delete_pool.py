"""The `delete-pool` command. Its handler forgets the players, and the shard then drops the pool."""

import numpy as np

from stream_rater.engine.commands.rating_changes import ChangeCause, reset_ratings
from stream_rater.engine.commands.result import CommandEffect, format_count, get_rated_player_rows
from stream_rater.engine.pool.pool import Pool
from stream_rater.events.commands import DeletePool


def delete_pool(pool: Pool, command: DeletePool, cause: ChangeCause) -> CommandEffect:
    """Emit a `forget` change for each player, on which subscribers delete their copy."""
    windows = pool.calibration_windows
    counts = {
        "players": len(get_rated_player_rows(pool)),
        "games": windows.closed_game_count + windows.open_game_count,
    }
    summary = (
        f"pool {pool.name!r} with {format_count(counts['players'], 'player')} "
        f"and {format_count(counts['games'], 'rated game')}"
    )
    if command.dry_run:
        return CommandEffect(f"would delete {summary}", counts=counts)
    metrics = pool.close_calibration_window()
    player_rows = np.flatnonzero(~pool.players["forgotten"])
    changes = reset_ratings(pool, player_rows, cause._replace(reason="forget"))
    return CommandEffect(f"deleted {summary}", [changes], counts, metrics)
