"""The `forget` command, which erases a player's rating and history from a pool.

The pool keeps the player's id and `version` (their count of rating changes), so that their changes
stay consecutively numbered if they play again. It also keeps any ban, so that an erasure request
cannot remove one.
"""

from stream_rater.engine.commands.rating_changes import ChangeCause, reset_ratings
from stream_rater.engine.commands.result import (
    CommandEffect,
    CommandRejectedError,
    require_player_rows,
)
from stream_rater.engine.pool.pool import Pool
from stream_rater.events.commands import ForgetPlayer


def forget_player(pool: Pool, command: ForgetPlayer, cause: ChangeCause) -> CommandEffect:
    """Reset a player's rating, and remove them from the recent games and the past seasons."""
    player_rows = require_player_rows(pool, command.player, must_be_rated=False)
    if pool.players["forgotten"][player_rows[0]]:
        raise CommandRejectedError("the player is already forgotten")
    pool.players["forgotten"][player_rows] = True
    pool.recent_games.remove_player(player_rows[0])
    pool.season_archive.remove_player(player_rows[0])
    for model in pool.models.values():
        if model.feature_state:
            model.feature_state.erase_players(player_rows)
    return CommandEffect("the player is forgotten", [reset_ratings(pool, player_rows, cause)])
