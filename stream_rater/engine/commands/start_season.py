"""The `season` command, which ends one season and starts the next."""

import numpy as np

from stream_rater.engine.commands.rating_changes import ChangeCause, create_rating_changes
from stream_rater.engine.commands.result import (
    CommandEffect,
    CommandRejectedError,
    format_count,
    get_rated_player_rows,
)
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.pool.season_archive import SEASON_STANDING_DTYPE, ArchivedSeason
from stream_rater.events.commands import StartSeason
from stream_rater.jit.array_types import IntArray, StructuredArray
from stream_rater.models.kernels.rating_scale import flag_outliers
from stream_rater.models.model import Model


def start_season(pool: Pool, command: StartSeason, cause: ChangeCause) -> CommandEffect:
    """Archive the final standings, then move every rating that is not fixed towards a target."""
    if command.ending in pool.season_archive:
        raise CommandRejectedError(f"season {command.ending!r} has already ended")
    rated_rows = get_rated_player_rows(pool)
    player_rows = rated_rows[~pool.players["fixed"][rated_rows]]
    if not len(player_rows):
        raise CommandRejectedError(f"pool {pool.name!r} has no ratings to reset")
    standings = _compute_standings(pool.players)
    pool.season_archive.add_season(
        command.ending, ArchivedSeason(cause.timestamp_microseconds, standings)
    )
    for model in pool.models.values():
        _apply_soft_reset(model, player_rows, pool.players, command)
    message = (
        f"archived the standings of {format_count(len(standings), 'player')}, and pulled "
        f"{format_count(len(player_rows), 'rating')} {command.pull:.0%} of the way to `middle`"
    )
    counts = {"ranked": len(standings), "players": len(player_rows)}
    changes = create_rating_changes(pool, player_rows, cause)
    if command.middle is not None:
        # An explicit target moves the whole scale, as an import does.
        pool.record_import(len(player_rows))
    return CommandEffect(message, [changes], counts)


def _compute_standings(players: StructuredArray) -> StructuredArray:
    """Return the standings by descending rating, without provisional, banned or fixed players."""
    is_unranked = players["provisional"] | players["banned"] | players["fixed"]
    # The stored field `known` is true if the player has a rating.
    player_rows = np.flatnonzero(players["known"] & ~is_unranked)
    player_rows = player_rows[np.argsort(-players["rating"][player_rows], kind="stable")]
    standings = np.zeros(len(player_rows), SEASON_STANDING_DTYPE)
    standings["row"] = player_rows
    for field in ("games", "rating", "deviation"):
        standings[field] = players[field][player_rows]
    return standings


def _apply_soft_reset(
    model: Model, player_rows: IntArray, players: StructuredArray, command: StartSeason
) -> None:
    """Move `model`'s ratings towards `command.middle`, and increase their deviations.

    The default target is the mean rating of `player_rows` in this model, without outliers.
    `command.pull` is the fraction of the distance by which a rating moves. `command.widen` is added
    to each deviation in quadrature, but no deviation is increased beyond that of a newcomer.
    """
    ratings, deviations = model.get_published_ratings(player_rows)
    target_rating = command.middle
    if target_rating is None:
        target_rating = ratings[~flag_outliers(ratings)].mean()
    max_deviations = np.maximum(deviations, model.compute_newcomer_deviation())
    model.set_season_ratings(
        player_rows,
        ratings + command.pull * (target_rating - ratings),
        np.minimum(np.sqrt(deviations**2 + command.widen**2), max_deviations),
        players["peak"][player_rows],
    )
