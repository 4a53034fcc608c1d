"""The steps that duels and team games share: prefetching, preparing and updating participants.

`updates` is the output, with one row of `model.RATING_UPDATE_DTYPE` per participant. A bot is a
player whose rating is fixed. A participant's `share` is the fraction of the game that they played.
"""

from typing import NamedTuple

import numpy as np

from stream_rater.batches.game_batch import NEUTRAL_UNSPECIFIED, get_participant_range
from stream_rater.jit.array_types import IntArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_function
from stream_rater.jit.intrinsics import PREFETCH_DISTANCE, prefetch_row
from stream_rater.models.kernels.interface import PlayerResult, RatingAlgorithm
from stream_rater.models.kernels.model_input import ModelInput
from stream_rater.models.kernels.rating_scale import (
    apply_rating_floor,
    initialize_published_rating,
    set_published_rating,
)

MIN_PROBABILITY = 1e-9
"""The minimum distance of a forecast from 0 and from 1."""


class ModelTables(NamedTuple):
    """The arrays of one model in one pool that the rating kernels use."""

    rating_scale: StructuredArray
    floors: StructuredArray
    player_states: StructuredArray


@inline_function
def is_duel(model_input: ModelInput, game_index: int) -> bool:
    """Return whether the game has two participants, both with a share of 1 and neither a bot."""
    participant_range = get_participant_range(
        model_input.side_offsets, model_input.participant_offsets, game_index
    )
    qualifies = participant_range.stop - participant_range.start == 2
    for index in (participant_range.start, participant_range.start + 1):
        has_full_share = model_input.participants[index].share == 1
        qualifies &= has_full_share & (not model_input.participant_states[index].is_fixed)
    return bool(qualifies)


@inline_function
def prefetch_game(
    model_input: ModelInput, game_indices: IntArray, position: int, updates: StructuredArray
) -> range:
    """Prefetch `game_indices[position + PREFETCH_DISTANCE]`, and return its participant range.

    A pool's games are not contiguous in the batch. The range is empty if there is no such game.
    """
    if position + PREFETCH_DISTANCE >= len(game_indices):
        return range(0)
    game_index = game_indices[position + PREFETCH_DISTANCE]
    participant_range = get_participant_range(
        model_input.side_offsets, model_input.participant_offsets, game_index
    )
    prefetch_row(model_input.game_attributes, game_index)
    prefetch_row(model_input.sides, model_input.side_offsets[game_index])
    prefetch_row(model_input.pairs, model_input.pair_offsets[game_index])
    prefetch_row(model_input.participants, participant_range.start)
    prefetch_row(updates, participant_range.start)
    prefetch_row(updates, participant_range.start + 1)
    return participant_range


@inline_function
def has_first_side_advantage(rating_scale: StructuredRow, attributes: StructuredRow) -> bool:
    """Return whether the game is not neutral. Its `neutral` defaults to the pool's setting."""
    is_unspecified = attributes.neutral == NEUTRAL_UNSPECIFIED
    return not (rating_scale.neutral if is_unspecified else attributes.neutral)


@inline_function
def prepare_participant(
    algorithm: RatingAlgorithm,
    rating_scale: StructuredRow,
    player: StructuredRow,
    participant_state: StructuredRow,
    prior_rating: float,
) -> None:
    """Apply drift to an existing player, or initialize a new player at `prior_rating`.

    Drift is the growth of a rating's uncertainty with the time since the player's last game.
    A NaN `prior_rating` selects the newcomer rating, which is stored as `rating_scale.entry`.
    """
    if not participant_state.is_new:
        if not participant_state.is_fixed:
            algorithm.apply_time_drift(player, participant_state)
    elif np.isnan(prior_rating):
        initialize_published_rating(rating_scale, player, rating_scale.entry, rating_scale.entry)
        algorithm.initialize_player(player)
    else:
        initialize_published_rating(rating_scale, player, prior_rating, prior_rating)
        algorithm.initialize_from_rating(player, rating_scale.prior_deviation)


@inline_function
def compute_score_margin(sides: StructuredArray, pair: StructuredRow) -> float:
    """Return the absolute difference between the two sides' in-game points, such as goals."""
    return float(abs(sides[pair.first_side].score - sides[pair.second_side].score))


@inline_function
def clamp_probability(probability: float) -> float:
    return min(max(probability, MIN_PROBABILITY), 1 - MIN_PROBABILITY)


@inline_function
def apply_update(
    algorithm: RatingAlgorithm,
    tables: ModelTables,
    participant_state: StructuredRow,
    result: PlayerResult,
    update: StructuredRow,
) -> None:
    """Apply `result` to the player unless their rating is fixed, and fill in `update`."""
    player = tables.player_states[participant_state.player_row]
    rating, is_fixed = player.rating, participant_state.is_fixed
    if not is_fixed:
        rating = algorithm.update_player(player, participant_state, result)
    publish_update(algorithm, tables, player, result, rating, is_fixed, update)


@inline_function
def publish_update(
    algorithm: RatingAlgorithm,
    tables: ModelTables,
    player: StructuredRow,
    result: PlayerResult,
    rating: float,
    is_fixed: bool,
    update: StructuredRow,
) -> None:
    """Publish `rating`, subject to the floors, unless the player is a bot, and fill in `update`."""
    update.before = player.rating
    # Here, a score is the game's outcome, from 0 for a loss to 1 for a win.
    update.score, update.expected = result.score, result.expected_score
    if not is_fixed:
        floored_rating = apply_rating_floor(tables.floors, player, rating)
        set_published_rating(tables.rating_scale[0], player, floored_rating)
    update.after, update.deviation = player.rating, algorithm.get_deviation(player)
