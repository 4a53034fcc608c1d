"""The working arrays for one batch of games. Each pool fills in the rows of its own games."""

from concurrent.futures import Executor
from enum import IntEnum
from typing import Any

import numpy as np

from stream_rater.batches.change_batch import CHANGE_DTYPE, ChangeBatch
from stream_rater.batches.game_batch import GameBatch, get_participant_range
from stream_rater.columnar.string_array import mix_hash
from stream_rater.jit.array_types import (
    FloatArray,
    HashArray,
    IntArray,
    StructuredArray,
    StructuredRow,
)
from stream_rater.jit.decorators import inline_function, kernel
from stream_rater.models.features.game_state import build_feature_input
from stream_rater.models.kernels.model_input import build_model_input
from stream_rater.models.model import RATING_UPDATE_DTYPE


class GameStatus(IntEnum):
    """The classification of a game.

    Games with a status below `REPEATED` enter the deduplication window, and those with a status
    above `REPEATED` are rejected. The values are stored in snapshots and the names are metric
    labels, so neither can change.
    """

    RATED = 0
    UNRATED = 1
    VOIDED = 2
    REPEATED = 3
    """A duplicate: the id and the content equal those of an earlier game."""
    CONFLICT = 4
    """The id equals that of an earlier game, but the content differs."""
    TOO_LATE = 5
    """The game is older than the deduplication window, so it could be a duplicate."""
    TOO_MANY_POOLS = 6


GAME_HEADER_DTYPE = np.dtype(
    [
        ("game_id_hash", "u8"),
        ("content_hash", "u4"),  # of the timestamp, the participants and the result
        ("status", "u1"),
        ("finished_at", "i8"),
        ("first_participant", "i8"),
        ("participant_count", "i8"),
        ("rated", "?"),  # the event's `rated` field, whatever the status
        ("rate_if_late", "?"),  # rate the game even if it is older than the deduplication window
        ("is_excluded", "?"),  # the id is voided, or the game is `rated` and has a banned player
    ],
    align=True,
)


class BatchContext:
    """A game batch, with the inputs and outputs of rating it."""

    def __init__(
        self, games: GameBatch, first_sequence_number: int, executor: Executor | None = None
    ) -> None:
        self.games, self.executor = games, executor
        self.first_sequence_number = first_sequence_number
        self.model_input = build_model_input(games)
        self.feature_input = games.features and build_feature_input(games.features)
        self.player_hashes = games.player_ids.compute_hashes()
        self.game_headers = np.empty(games.game_count, GAME_HEADER_DTYPE)
        _write_game_headers(
            games.without_features(),
            games.game_ids.compute_hashes(),
            self.player_hashes,
            self.game_headers,
        )
        self.rating_updates = np.empty(len(games.participants), RATING_UPDATE_DTYPE)
        self.change_rows: StructuredArray = np.zeros(len(games.participants), CHANGE_DTYPE)
        """One row for each participant.

        `version`, the player's count of rating changes, stays 0 unless the row's game is rated.
        """
        self.forecasts: FloatArray = np.empty((0, len(self.model_input.pairs)))
        """Expected scores by model, in the order of `Pool.models`, and by pair of sides.

        They are uninitialized for games that are not rated.
        """

    def reserve_forecasts(self, model_count: int) -> None:
        """Extend `forecasts` to at least `model_count` rows, keeping its contents."""
        if model_count > len(self.forecasts):
            old_forecasts = self.forecasts
            self.forecasts = np.empty((model_count, len(self.model_input.pairs)))
            self.forecasts[: len(old_forecasts)] = old_forecasts

    def get_accepted_games(self, game_indices: IntArray) -> GameBatch:
        """Return the games at `game_indices` that are neither duplicates nor rejected."""
        is_accepted = self.game_headers["status"][game_indices] < GameStatus.REPEATED
        return self.games.take(game_indices[is_accepted])

    def build_change_batch(self) -> ChangeBatch:
        """Return the rating changes of all games that have been rated."""
        games, change_rows = self.games, self.change_rows
        _write_team_numbers(games.side_offsets, games.participant_offsets, change_rows)
        if not change_rows["version"].all():
            change_rows = change_rows.take(change_rows["version"].nonzero()[0])
        return ChangeBatch(
            change_rows,
            games.player_ids,
            games.pool_names,
            games.game_ids,
            games.game_attributes["finished_at"].copy(),
        )


@inline_function
def get_participant_indices(game_header: StructuredRow) -> range:
    """Return the indices, within the batch, of the participants of `game_header`'s game."""
    start = game_header.first_participant
    return range(start, start + game_header.participant_count)


@kernel
def _write_team_numbers(
    side_offsets: IntArray, participant_offsets: IntArray, changes: StructuredArray
) -> None:
    """Set `team` to the side's number, from 1, in games that have a side of several players.

    The offsets are array indices: each game's first side, and each side's first participant.
    """
    for game_index in range(len(side_offsets) - 1):
        start, stop = side_offsets[game_index], side_offsets[game_index + 1]
        if participant_offsets[stop] - participant_offsets[start] > stop - start:
            for side_index in range(start, stop):
                for participant_index in range(
                    participant_offsets[side_index], participant_offsets[side_index + 1]
                ):
                    changes[participant_index].team = side_index - start + 1


@kernel
def _write_game_headers(
    games: GameBatch,
    game_id_hashes: HashArray,
    player_hashes: HashArray,
    game_headers: StructuredArray,
) -> None:
    for game_index in range(len(game_headers)):
        header, attributes = game_headers[game_index], games.game_attributes[game_index]
        participants = get_participant_range(
            games.side_offsets, games.participant_offsets, game_index
        )
        header.game_id_hash = game_id_hashes[game_index]
        header.content_hash = _compute_content_hash(games, player_hashes, game_index)
        header.finished_at = attributes.finished_at
        header.status = GameStatus.TOO_MANY_POOLS.value  # `Pool.rate_games` overwrites it.
        header.first_participant, header.participant_count = participants.start, len(participants)
        header.rated, header.rate_if_late = attributes.rated, attributes.rate_if_late
        header.is_excluded = False


@inline_function
def _compute_content_hash(games: GameBatch, player_hashes: HashArray, game_index: int) -> Any:
    """Hash the content of a game. Snapshots store the result, so it must not change.

    The hashes of players and of sides are summed, so a resent game is a duplicate even if its
    teammates or sides are in another order. Only `neutral: false` makes the first side significant.
    """
    attributes, first_side = games.game_attributes[game_index], games.side_offsets[game_index]
    game_hash = np.uint64(0)
    for side_index in range(first_side, games.side_offsets[game_index + 1]):
        team_hash = np.uint64(side_index == first_side and attributes.neutral == 0)
        for participant_index in range(
            games.participant_offsets[side_index], games.participant_offsets[side_index + 1]
        ):
            participant = games.participants[participant_index]
            team_hash += mix_hash(
                player_hashes[participant_index] + _get_float_bits(participant.share),
                _get_float_bits(participant.prior_rating),
            )
        side = games.sides[side_index]
        game_hash += mix_hash(mix_hash(team_hash, side.rank), _get_float_bits(side.score))
    return mix_hash(mix_hash(game_hash, attributes.finished_at), attributes.rated)


@inline_function
def _get_float_bits(value: float) -> Any:
    """Return the bits of `value`, or 1 for any NaN, whose bits depend on the CPU."""
    return np.uint64(1) if np.isnan(value) else np.float64(value).view(np.uint64)
