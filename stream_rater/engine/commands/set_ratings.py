"""The `set`, `adjust`, `fix`, `unfix` and `import` commands. Each applies to all of the models."""

from math import log

import numpy as np

from stream_rater.batches.change_batch import ChangeBatch
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.commands.rating_changes import ChangeCause, create_rating_changes
from stream_rater.engine.commands.result import (
    CommandEffect,
    CommandRejectedError,
    format_count,
    require_player_rows,
)
from stream_rater.engine.pool.pool import Pool
from stream_rater.events.commands import (
    AdjustRating,
    FixRating,
    ImportPlayers,
    SetRating,
    UnfixRating,
)
from stream_rater.events.game_finished import MAX_RATING
from stream_rater.events.timestamps import event_timestamp_to_microseconds
from stream_rater.jit.array_types import FloatArray, IntArray

FIXED_RATING_DEVIATION = 30.0
"""The deviation that the `fix` command assigns."""
STEADY_STATE_DEVIATION = 60.0
"""An active player's approximate deviation: games lower it as fast as skill drift raises it."""
_GLICKO_INITIAL_DEVIATION = 350.0
_PRECISION_PER_GAME = (log(10) / 400) ** 2 / 4
"""The increase of 1 / deviation**2 from a game with an expected score of 0.5 (Glickman, 1999)."""


def set_rating(pool: Pool, command: SetRating, cause: ChangeCause) -> CommandEffect:
    """Set a player's rating, creating the player if necessary."""
    player_rows = pool.add_players(StringArray.from_strings([str(command.player)]))
    # "known" is the stored flag that a player has a rating, and "peak" is their highest rating.
    was_rated, ratings = pool.players["known"][player_rows[0]], np.full(1, command.rating)
    peaks = pool.players["peak"][player_rows] if was_rated else ratings
    peaks = np.maximum(ratings, peaks if command.peak is None else command.peak)
    deviations = None
    if command.deviation or not was_rated:
        deviations = np.full(1, command.deviation or pool.settings.prior_deviation)
    _assign_ratings(pool, player_rows, ratings, deviations, peaks)
    changes = create_rating_changes(pool, player_rows, cause)
    if was_rated:
        return _build_single_change_effect(changes)
    # The message reports the new player, because a mistyped id also creates one.
    return CommandEffect(f"created a new player with rating {ratings[0]:.2f}", [changes])


def adjust_rating(pool: Pool, command: AdjustRating, cause: ChangeCause) -> CommandEffect:
    """Add `command.points` to a player's rating, clamped to plus or minus `MAX_RATING`."""
    player_rows = require_player_rows(pool, command.player)
    for model in pool.models.values():
        ratings, _ = model.get_published_ratings(player_rows)
        model.shift_ratings(
            player_rows,
            np.clip(command.points, -MAX_RATING - ratings, MAX_RATING - ratings),
            pool.players["fixed"][player_rows],
        )
    return _build_single_change_effect(create_rating_changes(pool, player_rows, cause))


def fix_rating(pool: Pool, command: FixRating, cause: ChangeCause) -> CommandEffect:
    """Set a rating that games do not change, creating the player if necessary."""
    player_rows = pool.add_players(StringArray.from_strings([str(command.player)]))
    ratings = np.full(1, command.rating)
    pool.players["fixed"][player_rows] = True
    _assign_ratings(pool, player_rows, ratings, np.full(1, FIXED_RATING_DEVIATION), ratings)
    changes = create_rating_changes(pool, player_rows, cause)
    return CommandEffect(f"the rating is fixed at {command.rating:.2f}", [changes])


def unfix_rating(pool: Pool, command: UnfixRating, cause: ChangeCause) -> CommandEffect:
    """Let games change a fixed rating again."""
    player_rows = require_player_rows(pool, command.player)
    if not pool.players["fixed"][player_rows[0]]:
        raise CommandRejectedError(f"the rating of {command.player!r} is not fixed")
    pool.players["fixed"][player_rows] = False
    changes = create_rating_changes(pool, player_rows, cause)
    return CommandEffect("unfixed; games move the rating again", [changes])


def import_players(pool: Pool, command: ImportPlayers, cause: ChangeCause) -> CommandEffect:
    """Import ratings, skipping players who have one already unless `command.overwrite` is set."""
    player_ids = StringArray.from_strings([str(record.player) for record in command.players])
    listed_rows = pool.add_players(player_ids)
    # "known" is the stored flag that a player has a rating.
    imported_indices = np.flatnonzero(~pool.players["known"][listed_rows] | command.overwrite)
    player_rows = listed_rows[imported_indices]
    records = [command.players[index] for index in imported_indices.tolist()]
    ratings = np.array([record.rating for record in records], float)
    game_counts = np.array([record.games for record in records], np.int64)
    # NumPy converts an omitted `deviation` or `peak` (None) to NaN, which `np.fmax` ignores.
    deviations = np.array([record.deviation for record in records], float)
    deviations = np.where(np.isnan(deviations), estimate_deviations(game_counts), deviations)
    peaks = np.fmax(ratings, np.array([record.peak for record in records], float))
    _assign_ratings(pool, player_rows, ratings, deviations, peaks)
    pool.players["games"][player_rows] = game_counts
    # A `last_game_at` in the future would prevent the deviation from growing with inactivity.
    pool.players["last_game_at"][player_rows] = [
        min(cause.timestamp_microseconds, event_timestamp_to_microseconds(record.last_game_at))
        if record.last_game_at
        else cause.timestamp_microseconds
        for record in records
    ]
    counts = {"imported": len(records), "kept": len(command.players) - len(records)}
    message = (
        f"imported {format_count(len(records), 'player')}, "
        f"and kept {counts['kept']:,} already rated"
    )
    changes = create_rating_changes(pool, player_rows, cause)
    pool.record_import(len(player_rows))
    return CommandEffect(message, [changes], counts)


def estimate_deviations(game_counts: IntArray) -> FloatArray:
    """Return a newcomer's Glicko deviation after `game_counts` games with an expected score of 0.5.

    The result is at least `STEADY_STATE_DEVIATION`.

    >>> estimate_deviations(np.array([0, 5, 30, 5000])).round()
    array([350., 142.,  62.,  60.])
    """
    precisions = _GLICKO_INITIAL_DEVIATION**-2 + game_counts * _PRECISION_PER_GAME
    return np.maximum(STEADY_STATE_DEVIATION, precisions**-0.5)


def _assign_ratings(
    pool: Pool,
    player_rows: IntArray,
    ratings: FloatArray,
    deviations: FloatArray | None,
    peaks: FloatArray,
) -> None:
    """Set `ratings`, `peaks` and, unless it is None, `deviations` in every model."""
    for model in pool.models.values():
        model.set_ratings(
            player_rows,
            ratings,
            model.get_published_ratings(player_rows)[1] if deviations is None else deviations,
            peaks,
            pool.players["fixed"][player_rows],
        )
    players = pool.players
    # `version` counts a player's rating changes. At 0 no rating is published, so the next
    # change's `before` is the initial rating.
    unpublished_rows = player_rows[players["version"][player_rows] == 0]
    players["rating"][unpublished_rows] = pool.settings.initial_rating
    players["peak"][player_rows] = peaks
    # `known` is the stored name of the flag that a player has a rating. `forgotten` marks a
    # player whom the `forget` command removed.
    players["known"][player_rows], players["forgotten"][player_rows] = True, False


def _build_single_change_effect(changes: ChangeBatch) -> CommandEffect:
    """Return the effect of a command whose `changes` has exactly one row."""
    before, after = changes.rows[["before", "after"]].item()
    return CommandEffect(f"the rating changed from {before:.2f} to {after:.2f}", [changes])
