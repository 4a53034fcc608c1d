"""The queries that predict a game: each side's result probabilities and rating deltas."""

from collections import Counter
from datetime import datetime
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import astuple

from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_decoder import convert_game_events
from stream_rater.batches.game_event_decoder import IgnoredField
from stream_rater.columnar.string_index import NOT_FOUND
from stream_rater.engine.calibration.draw_model import compute_draw_probabilities
from stream_rater.engine.pool.batch_context import BatchContext
from stream_rater.engine.pool.players import PLAYER_DTYPE, load_participant_states
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.queries.parameters import PoolQuery
from stream_rater.errors import UserError
from stream_rater.events.commands import Name
from stream_rater.events.game_finished import GameFinished, Id, Share, Team, Timestamp
from stream_rater.events.rating_changed import RATING_DECIMALS, SCORE_DECIMALS
from stream_rater.events.rating_range import InputRating
from stream_rater.jit.array_types import FloatArray

MAX_PREDICTED_PLAYERS = 128
"""A win and a loss are simulated for every side, so the cost is cubic in the number of players."""
MAX_PREDICTED_FEATURES = 1024
"""The limit on the entries of `context`, `attributes` and `parties`: each simulation reads all."""

FeatureValue = str | int | bool


class PlayersPredictionQuery(PoolQuery, kw_only=True):
    player: Annotated[list[Name], Meta(min_length=2, description="One player for each side.")]
    neutral: Annotated[
        bool | None, Meta(description="False if the first player has the home advantage.")
    ] = None
    context: Annotated[
        list[str], Meta(description="The game's conditions, each as `key:value`.")
    ] = []  # noqa: RUF012 (msgspec copies the default)


# The query type of `query_prediction`. The class name is a public OpenAPI schema title.
class AboutSides(PoolQuery, kw_only=True):
    """A game as its game-finished event would describe it, without the result."""

    players: list[Id] | None = None
    teams: list[Team] | None = None
    neutral: bool | None = None
    shares: dict[str, Share] | None = None
    prior_ratings: dict[str, InputRating] | None = None
    finished_at: Annotated[Timestamp | None, Meta(description="By default, the current time.")] = (
        None
    )
    context: dict[str, FeatureValue] | None = None
    attributes: dict[str, dict[str, FeatureValue]] | None = None
    parties: list[list[Id]] | None = None
    stats: Annotated[Any, Meta(description="Ignored, because stats are part of a result.")] = None


# The class name is a public OpenAPI component name.
class Stakes(Struct):
    """A player's rating delta for each result. With more than two sides, a win means finishing
    ahead of all the other sides, which tie, and a loss means finishing behind them."""

    player: str
    rating: float
    newcomer: bool
    win: float
    draw: float
    loss: float


class ResultProbabilities(Struct, frozen=True):
    """The probabilities of a side's results against one opponent, who is chosen at random if there
    are more than two sides. `win + draw / 2` is the side's expected score."""

    win: float
    draw: float
    loss: float


class Side(Struct):
    expected: Annotated[float, Meta(description="The expected score, from 0 to 1.")]
    probabilities: ResultProbabilities
    players: list[Stakes]


class Prediction(Struct):
    pool: str
    model: str
    sides: list[Side]


def query_players_prediction(
    pool: Pool, query: PlayersPredictionQuery, now: datetime
) -> Prediction:
    """Predict a game in which each side is one player."""
    player_ids: list[Id] = [*query.player]
    context: dict[str, FeatureValue] = {}
    for entry in query.context:
        key, separator, value = entry.partition(":")
        if not separator:
            raise UserError(f"`context` must be `key:value`, but got {entry[:100]!r}")
        if key in context:
            raise UserError(f"`context` has the key {key[:100]!r} twice")
        context[key] = value
    game = AboutSides(pool=pool.name, players=player_ids, neutral=query.neutral, context=context)
    return query_prediction(pool, game, now)


def query_prediction(pool: Pool, query: AboutSides, now: datetime) -> Prediction:
    """Predict a game with the live model. Raises `UserError` if `query` is not a valid game."""
    games, teams = _build_hypothetical_games(query, now)
    context, forecasts = preview_rating_updates(pool, games)
    draw_probabilities = compute_side_draw_probabilities(pool, context, forecasts)
    updates = context.rating_updates.reshape(games.game_count, -1)
    # `updates` has a row per game and a column per participant. `before` is equal in all rows.
    ratings = updates["before"][0].round(RATING_DECIMALS)
    deltas = (updates["after"].round(RATING_DECIMALS) - ratings).round(RATING_DECIMALS)
    sides, participant_index = [], 0
    for side_index, team in enumerate(teams):
        expected_score = float(updates["expected"][0, participant_index])
        probabilities = split_expected_score(expected_score, draw_probabilities[side_index])
        rounded_values = (round(value, SCORE_DECIMALS) for value in astuple(probabilities))
        side = Side(round(expected_score, SCORE_DECIMALS), ResultProbabilities(*rounded_values), [])
        # The order of `games` is a draw, then each side's win, then each side's loss.
        win_draw_loss_indices = [1 + side_index, 0, 1 + len(teams) + side_index]
        for player_id in team:
            rating = float(ratings[participant_index])
            is_new = bool(context.model_input.participant_states["is_new"][participant_index])
            player_deltas = deltas[win_draw_loss_indices, participant_index].tolist()
            side.players.append(Stakes(player_id, rating, is_new, *player_deltas))
            participant_index += 1
        sides.append(side)
    return Prediction(pool.name, pool.live_model_name, sides)


def preview_rating_updates(pool: Pool, games: GameBatch) -> tuple[BatchContext, FloatArray]:
    """Rate each of `games` as if it were the pool's next game, without modifying `pool`.

    Returns a context with the live model's `rating_updates`, and that model's expected score for
    each pair of sides.
    """
    context = BatchContext(games, first_sequence_number=0)
    model_input, game_indices = context.model_input, np.arange(games.game_count)
    player_rows = pool.player_index.find_rows(games.player_ids)
    is_present = player_rows != NOT_FOUND
    # `load_participant_states` modifies the players, so each participant gets a copy.
    player_copies = np.zeros(len(player_rows), PLAYER_DTYPE)
    player_copies[is_present] = pool.players[player_rows[is_present]]
    load_participant_states(
        player_copies,
        context.game_headers,
        game_indices,
        np.arange(len(player_rows)),
        model_input.participant_states,
    )
    model_input.participant_states["player_row"] = player_rows
    forecasts = np.empty(len(model_input.pairs))
    pool.models[pool.live_model_name].preview_games(
        model_input, game_indices, context.rating_updates, forecasts, context.feature_input
    )
    return context, forecasts


def compute_side_draw_probabilities(
    pool: Pool, context: BatchContext, forecasts: FloatArray
) -> list[float]:
    """Return each side's draw probability in the first game of `context`: the mean of its pairs."""
    pair_count = context.model_input.pair_offsets[1]
    pairs = context.model_input.pairs[:pair_count]
    probabilities = compute_draw_probabilities(
        forecasts[:pair_count], pool.calibration_windows.draw_parameter
    )
    sides = np.concatenate([pairs["first_side"], pairs["second_side"]])
    means = np.bincount(sides, np.tile(probabilities, 2)) / np.bincount(sides)
    return list(map(float, means))


def split_expected_score(expected_score: float, draw_probability: float) -> ResultProbabilities:
    """Return the probabilities that have this `expected_score` and `draw_probability`.

    >>> split_expected_score(0.75, 0.25)
    ResultProbabilities(win=0.625, draw=0.25, loss=0.125)
    """
    # In a game with sampled pairs, the two arguments are means over different opponents.
    draw = min(draw_probability, 2 * expected_score, 2 * (1 - expected_score))
    return ResultProbabilities(expected_score - draw / 2, draw, 1 - expected_score - draw / 2)


def reject_malformed_features(ignored_field_counts: Counter[IgnoredField]) -> None:
    """Raise `UserError` for a malformed feature, which a rated game would only ignore."""
    for field in ignored_field_counts:
        if field.is_malformed:
            raise UserError(field.format_hint())


def _build_hypothetical_games(
    query: AboutSides, now: datetime
) -> tuple[GameBatch, list[list[str]]]:
    """Return one game for each result, and the player ids of each side.

    The games are a draw, then a win for each side, then a loss for each side.
    """
    side_count = len(query.players or query.teams or ())
    player_count = len(query.players or ()) or sum(map(len, query.teams or ()))
    if player_count > MAX_PREDICTED_PLAYERS:
        raise UserError(
            f"a prediction takes up to {MAX_PREDICTED_PLAYERS} players, but got {player_count}"
        )
    game_fields = {field: getattr(query, field) for field in query.__struct_fields__}
    game_fields["finished_at"] = now if query.finished_at is None else query.finished_at
    game_fields["stats"] = None
    try:
        draw = GameFinished(game_id="?", ranks=[0] * side_count, **game_fields)
    except ValueError as error:
        raise UserError(str(error)) from error
    ignored_field_counts = Counter[IgnoredField]()
    games, rejections = convert_game_events([draw], None, ignored_field_counts)
    if rejections:
        raise UserError(rejections[0].message)
    reject_malformed_features(ignored_field_counts)
    if games.features and (feature_count := len(games.features.rows)) > MAX_PREDICTED_FEATURES:
        raise UserError(
            f"a prediction takes up to {MAX_PREDICTED_FEATURES} entries in `context`, "
            f"`attributes` and `parties`, but got {feature_count}"
        )
    games = games.take(np.zeros(1 + 2 * side_count, np.int64))
    identity = np.eye(side_count, dtype=int)
    # A lower rank is better: -1 is ahead of the other sides' 0, and 1 is behind it.
    games.sides["rank"][side_count:] += np.concatenate([-identity, identity]).ravel()
    return games, draw.get_sides()
