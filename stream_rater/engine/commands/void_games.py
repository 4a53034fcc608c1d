"""The `void` and `ban` commands, which revert games by id, time range or player, and `unban`.

Voiding a game reverts exactly its rating deltas. Later games were rated from ratings that included
those deltas, and they are not recomputed. Only a rebuild corrects them.

In `RecentGames.games`, the stored field `verdict` is a `GameStatus`, and `key` is the id's hash.
In `Pool.players`, the stored field `known` means that the player has a rating.
"""

import numpy as np

from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.commands.rating_changes import ChangeCause, create_rating_changes
from stream_rater.engine.commands.result import (
    CommandEffect,
    CommandRejectedError,
    format_count,
    require_player_rows,
)
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.pool.players import FIXED_POINT_SCALE
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.pool.recent_games import REMOVED_PLAYER_ROW
from stream_rater.events.commands import BanPlayer, UnbanPlayer, VoidGames
from stream_rater.events.timestamps import event_timestamp_to_microseconds, to_datetime
from stream_rater.jit.array_types import HashArray, IntArray


def void_games(pool: Pool, command: VoidGames, cause: ChangeCause) -> CommandEffect:
    """Revert the selected games, and exclude their ids from later rating and from rebuilds."""
    recent_games = pool.recent_games
    id_hashes = StringArray.from_strings(list(map(str, command.game_ids))).compute_hashes()
    if command.game_ids:
        requested_indices = recent_games.find_games(id_hashes)
        not_in_window_hashes = id_hashes[requested_indices < 0]
    else:
        requested_indices = _find_games_in_range(pool, command)
        not_in_window_hashes = id_hashes  # Empty, because the command has no `game_ids`.
    game_indices = requested_indices[requested_indices >= 0]
    game_indices = game_indices[recent_games.games["verdict"][game_indices] != GameStatus.VOIDED]
    if len(command.game_ids) == 1:
        cause = cause._replace(game_id=str(command.game_ids[0]))
    effect = _revert_games(pool, game_indices, cause, command.dry_run)
    not_in_window_count = len(not_in_window_hashes)
    if already_void_count := len(requested_indices) - len(game_indices) - not_in_window_count:
        effect.message += f"; {already_void_count:,} already void"
    if not_in_window_count:
        effect.message += (
            f"; {not_in_window_count:,} not in the deduplication window, "
            "to be excluded on arrival and from rebuilds"
        )
    effect.counts |= {"already_void": already_void_count, "not_seen": not_in_window_count}
    if not command.dry_run:
        pool.exclusions.voided_games.add_keys(not_in_window_hashes)
    return effect


def ban_player(pool: Pool, command: BanPlayer, cause: ChangeCause) -> CommandEffect:
    """Revert a player's games for all other participants, and exclude the player's later games.

    Only games in the deduplication window are reverted, from `command.since` if it is set. A player
    can be banned again, because the second ban may have an earlier `since`.
    """
    player_rows = require_player_rows(pool, command.player, must_be_rated=False)
    game_indices = pool.recent_games.find_player_games(player_rows[0])
    games = pool.recent_games.games[game_indices]
    is_selected = games["verdict"] == GameStatus.RATED
    if command.since:
        is_selected &= games["finished_at"] >= event_timestamp_to_microseconds(command.since)
    effect = _revert_games(pool, game_indices[is_selected], cause, command.dry_run, player_rows[0])
    if not command.dry_run:
        pool.players["banned"][player_rows] = True
        id_hashes = _compute_player_hashes(pool, player_rows)
        pool.exclusions.banned_players.add_keys(id_hashes)
        rated_rows = player_rows[pool.players["known"][player_rows]]
        effect.change_batches.append(create_rating_changes(pool, rated_rows, cause))
        effect.message = f"banned the player, and {effect.message}"
    return effect


def unban_player(pool: Pool, command: UnbanPlayer, cause: ChangeCause) -> CommandEffect:
    """Rate a banned player's future games again. The games that the ban voided stay void."""
    player_rows = require_player_rows(pool, command.player, must_be_rated=False)
    if not pool.players["banned"][player_rows[0]]:
        raise CommandRejectedError(f"{command.player!r} is not banned")
    pool.players["banned"][player_rows] = False
    id_hashes = _compute_player_hashes(pool, player_rows)
    pool.exclusions.banned_players.remove_keys(id_hashes)
    changes = create_rating_changes(pool, player_rows[pool.players["known"][player_rows]], cause)
    return CommandEffect("the player's new games count again; voided games stay void", [changes])


def _find_games_in_range(pool: Pool, command: VoidGames) -> IntArray:
    """Return the indices of the games in `[command.since, command.until)`, except unrated ones.

    Raises `CommandRejectedError` if the range starts before the deduplication window.
    """
    assert command.since
    since_microseconds, games = (
        event_timestamp_to_microseconds(command.since),
        pool.recent_games.games,
    )
    if since_microseconds <= pool.recent_games.eviction_horizon:
        horizon = to_datetime(pool.recent_games.eviction_horizon).isoformat()
        raise CommandRejectedError(
            f"`since` must be after {horizon}, where the pool's deduplication window starts; "
            "void older games by id, then rebuild"
        )
    is_selected = games["finished_at"] >= since_microseconds
    is_selected &= games["verdict"] != GameStatus.UNRATED
    if command.until:
        is_selected &= games["finished_at"] < event_timestamp_to_microseconds(command.until)
    return np.flatnonzero(is_selected)


def _revert_games(
    pool: Pool,
    game_indices: IntArray,
    cause: ChangeCause,
    dry_run: bool,
    banned_row: int = REMOVED_PLAYER_ROW,
) -> CommandEffect:
    """Void the games at `game_indices`, and revert their deltas with one change for each player.

    The player at `banned_row` keeps their rating and gets no change. The default matches no player.
    Fixed ratings are not shifted. With `dry_run`, the games and players are only counted.
    """
    recent_games = pool.recent_games
    deltas = recent_games.take_rating_deltas(game_indices)
    deltas = deltas[deltas["row"] != REMOVED_PLAYER_ROW]
    player_rows, player_index_by_delta, game_counts = np.unique(
        deltas["row"], return_inverse=True, return_counts=True
    )
    player_rows = player_rows.astype(np.int64)
    is_reverted = player_rows != banned_row
    counts = {"games": len(game_indices), "players": int(is_reverted.sum())}
    summary = (
        f"{format_count(counts['games'], 'game')} for {format_count(counts['players'], 'player')}"
    )
    if dry_run:
        return CommandEffect(f"would void {summary}", counts=counts)
    fixed_point_shifts = np.bincount(
        player_index_by_delta, deltas["before"] - deltas["after"], len(player_rows)
    )
    shifts = fixed_point_shifts / FIXED_POINT_SCALE
    is_shifted = is_reverted & ~pool.players["fixed"][player_rows]
    for model in pool.models.values():
        model.shift_ratings(player_rows[is_shifted], shifts[is_shifted])
    remaining_game_counts = pool.players["games"][player_rows] - game_counts
    pool.players["games"][player_rows] = np.maximum(0, remaining_game_counts)
    recent_games.games["verdict"][game_indices] = GameStatus.VOIDED
    pool.exclusions.voided_games.add_keys(recent_games.games["key"][game_indices])
    changes = create_rating_changes(pool, player_rows[is_reverted], cause)
    return CommandEffect(f"voided {summary}", [changes], counts)


def _compute_player_hashes(pool: Pool, player_rows: IntArray) -> HashArray:
    return pool.player_index.strings.take(player_rows).compute_hashes()
