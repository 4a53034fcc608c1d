"""Conversion of a game batch back to game-finished events."""

from itertools import pairwise

import msgspec
import numpy as np

from stream_rater.batches.feature_encoder import set_feature_fields
from stream_rater.batches.game_batch import NEUTRAL_UNSPECIFIED, GameBatch
from stream_rater.columnar.ragged import get_list_indices
from stream_rater.columnar.string_array import StringArray
from stream_rater.events.game_finished import RANKS_BY_RESULT, GameFinished
from stream_rater.events.timestamps import mark_as_explicit, to_datetime
from stream_rater.jit.array_types import FloatArray, IntArray

_RESULT_BY_RANKS: dict[tuple[int, ...], str] = {
    ranks: result for result, ranks in RANKS_BY_RESULT.items()
}
_NEUTRAL_BY_CODE = {NEUTRAL_UNSPECIFIED: None, 0: False, 1: True}


def encode_games(games: GameBatch, terminator: bytes = b"") -> StringArray:
    """Return each game as JSON that decodes to an identical game, followed by `terminator`."""
    encode = msgspec.json.Encoder().encode
    events = to_game_events(games)
    finished_at = games.game_attributes["finished_at"]
    # The latest default value is the first second of 1970.
    for index in np.flatnonzero(finished_at < 1_000_000).tolist():
        events[index].finished_at = mark_as_explicit(to_datetime(finished_at[index]))
    return StringArray.from_bytes([encode(event) + terminator for event in events])


def to_game_events(games: GameBatch) -> list[GameFinished]:
    """Return `games` as events, with `players` and `result` wherever those can express the game."""
    # The offsets here are array indices at which each game's or side's elements start.
    player_ids, game_offsets = games.player_ids.to_strings(), games.game_participant_offsets
    teams = [player_ids[start:stop] for start, stop in pairwise(games.participant_offsets.tolist())]
    ranks, scores = games.sides["rank"].tolist(), games.sides["score"].tolist()
    # `share` is the fraction of the game played. The defaults (1, and NaN for `prior_rating`) are
    # omitted from the events.
    shares, prior_ratings = games.participants["share"], games.participants["prior_rating"]
    shares_by_game = _group_by_game(player_ids, game_offsets, shares, np.flatnonzero(shares != 1))
    prior_ratings_by_game = _group_by_game(
        player_ids, game_offsets, prior_ratings, np.flatnonzero(~np.isnan(prior_ratings))
    )
    events = []
    game_rows = zip(
        games.game_ids.to_strings(),
        games.pool_names.to_strings(),
        games.game_attributes[["finished_at", "neutral", "rated", "rate_if_late"]].tolist(),
        pairwise(games.side_offsets.tolist()),
        pairwise(game_offsets.tolist()),
        strict=True,
    )
    for game_index, game_row in enumerate(game_rows):
        game_id, pool, attributes, (side_start, side_stop), (start, stop) = game_row
        finished_at, neutral_code, rated, rate_if_late = attributes
        has_teams = stop - start != side_stop - side_start
        has_scores = scores[side_start] == scores[side_start]  # False for NaN
        result = _RESULT_BY_RANKS.get(tuple(ranks[side_start:side_stop]))
        event = GameFinished(
            game_id,
            to_datetime(finished_at),
            pool,
            players=None if has_teams else player_ids[start:stop],  # type: ignore[arg-type]
            teams=teams[side_start:side_stop] if has_teams else None,  # type: ignore[arg-type]
            result=result,  # type: ignore[arg-type]
            ranks=None if result else ranks[side_start:side_stop],
            scores=scores[side_start:side_stop] if has_scores else None,
            prior_ratings=prior_ratings_by_game.get(game_index),
            shares=shares_by_game.get(game_index),
            neutral=_NEUTRAL_BY_CODE[neutral_code],
            rated=rated,
            rate_if_late=rate_if_late,
        )
        events.append(event)
    if games.features:
        set_feature_fields(events, games.features, game_offsets, player_ids)
    return events


def _group_by_game(
    player_ids: list[str], game_offsets: IntArray, values: FloatArray, participant_indices: IntArray
) -> dict[int, dict[str, float]]:
    """Return the `values` at `participant_indices`, by game index and then by player id."""
    values_by_game: dict[int, dict[str, float]] = {}
    game_indices = get_list_indices(game_offsets).take(participant_indices).tolist()
    for game_index, participant_index, value in zip(
        game_indices,
        participant_indices.tolist(),
        values[participant_indices].tolist(),
        strict=True,
    ):
        values_by_game.setdefault(game_index, {})[player_ids[participant_index]] = value
    return values_by_game
