"""The terms that `context`, `attributes` and `parties` add to a player's skill in one game.

    offset          the player's own strength with a value, such as a map or a hero
    effect          the strength that an attribute's value gives to every player
    familiarity     FAMILIARITY·log((1 + games with the value)/√(1 + all games))
    party           PARTY_ADVANTAGE of the party's size

An offset or an effect has a Gaussian prior with a mean of 0 and the learned variance of its key.
Only its evidence is stored, so a change of that variance applies to all earlier games.
"""

import math

import numpy as np

from stream_rater.batches.game_features import FeatureKind
from stream_rater.columnar.hash_index import clear_slot, find_slot, get_slot_row, set_slot
from stream_rater.columnar.string_array import StringArray, get_string_bytes, mix_hash
from stream_rater.jit.array_types import FloatArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_before_typing, inline_function, shared_function
from stream_rater.jit.dual_numbers import add_to_cell
from stream_rater.models.features.game_state import CurrentGame, FeatureInput, find_or_add_term
from stream_rater.models.features.parameters import EFFECT_VARIANCE_INDEX, FAMILIARITY_INDEX
from stream_rater.models.features.tables import (
    MAX_OFFSETS,
    MAX_PARTY_SIZE,
    FeatureTables,
    TermKind,
    Workspace,
)
from stream_rater.models.features.vocabulary import count_game, is_established

OFFSET_DRIFT_DAYS, EFFECT_DRIFT_DAYS = 1800.0, 365.0
"""The times in which an offset and an effect drift by their prior variance."""
ROLE_KEY = "role"
"""The attribute whose values have their own stat weights."""
_ROLE_HASH = StringArray.from_strings([ROLE_KEY]).compute_hashes()[0]


@shared_function
def add_effects(
    tables: FeatureTables,
    workspace: Workspace,
    features: FeatureInput,
    game: CurrentGame,
    teams: StructuredArray,
) -> None:
    """Add all terms to the skills in `teams`, and to their gradients in `workspace`."""
    for index in range(game.first_feature, game.feature_end):
        feature = features.rows[index]
        if feature.kind == FeatureKind.PARTY:
            _add_party_advantage(tables, workspace, features, game, teams, index)
        elif feature.kind != FeatureKind.STAT:
            _assign_value(tables, workspace, features, game, index)
    for index in range(game.participant_count):
        participant = workspace.participants[index]
        gradient = workspace.side_skill_gradients[participant.side]
        skill = 0.0
        for ordinal in range(game.key_count):
            value = participant.values[ordinal]
            if value.term_row >= 0:
                skill += _estimate_value(tables, game, participant, value, gradient)
                sums = workspace.attribute_sums[tables.terms[value.term_row].ordinal]
                sums.side, sums.gradient = -1, 0.0
                sums.weighted_information = sums.square_weighted_information = 0.0
        team = teams[participant.side]
        add_to_cell(team.mean, skill * participant.weight)
        workspace.sides[participant.side].mean_gain += participant.offset * participant.weight
        add_to_cell(team.variance, participant.offset_variance * participant.weight**2)


@inline_before_typing
def _add_party_advantage(
    tables: FeatureTables,
    workspace: Workspace,
    features: FeatureInput,
    game: CurrentGame,
    teams: StructuredArray,
    index: int,
) -> None:
    feature, no_name = features.rows[index], get_string_bytes(features.keys, index)
    size = np.uint64(min(feature.number, MAX_PARTY_SIZE))
    row = find_or_add_term(tables, game, TermKind.PARTY_SIZE.value, size, np.uint64(0), no_name)
    if _use_term(tables, game, row):
        participant = workspace.participants[feature.participant]
        parameter_index = tables.terms[row].first_parameter
        advantage = tables.parameters[parameter_index].mean
        add_to_cell(teams[participant.side].mean, advantage * participant.weight)
        workspace.side_skill_gradients[participant.side, parameter_index] += participant.weight


@inline_before_typing
def _assign_value(
    tables: FeatureTables,
    workspace: Workspace,
    features: FeatureInput,
    game: CurrentGame,
    index: int,
) -> None:
    """Give the value of feature `index` to its participant or, for a context, to all of them."""
    feature, key_hash = features.rows[index], features.key_hashes[index]
    name = get_string_bytes(features.keys, index)
    key_row = find_or_add_term(
        tables, game, TermKind.KEY.value, np.uint64(feature.kind), key_hash, name
    )
    is_key_usable = _use_term(tables, game, key_row)
    if key_row >= 0:
        key_term, name = tables.terms[key_row], get_string_bytes(features.values, index)
        row = find_or_add_term(
            tables, game, TermKind.VALUE.value, key_term.key, features.value_hashes[index], name
        )
        if _use_term(tables, game, row) and is_key_usable:
            is_attribute = feature.kind == FeatureKind.ATTRIBUTE
            start = np.int64(feature.participant) if is_attribute else 0
            for participant_index in range(
                start, start + 1 if is_attribute else game.participant_count
            ):
                value = workspace.participants[participant_index].values[key_term.ordinal]
                value.term_row, value.first_parameter = row, key_term.first_parameter
                value.is_attribute = is_attribute
                value.is_role = is_attribute and key_hash == _ROLE_HASH


@inline_function
def _use_term(tables: FeatureTables, game: CurrentGame, row: int) -> bool:
    """Count the game for the term in `row`, if any, and return whether it affects forecasts."""
    if row >= 0 and not game.is_preview:
        count_game(tables.terms[row], game.number)
    return row >= 0 and is_established(tables.terms[row], game.number)


@inline_before_typing
def _estimate_value(
    tables: FeatureTables,
    game: CurrentGame,
    participant: StructuredRow,
    value: StructuredRow,
    side_gradient: FloatArray,
) -> float:
    """Fill in the participant's `value`, and return the sum of its terms."""
    term, first_index = tables.terms[value.term_row], value.first_parameter
    value.offset_row, value.offset, value.offset_variance, value.effect = -1, 0.0, 0.0, 0.0
    if value.is_attribute:
        index = first_index + EFFECT_VARIANCE_INDEX
        value.effect_prior_variance = prior_variance = math.exp(tables.parameters[index].mean)
        value.effect, shrinkage = _estimate_effect(
            term.effect, prior_variance, game.date, EFFECT_DRIFT_DAYS
        )
        side_gradient[index] += participant.weight * value.effect * shrinkage
    familiarity_term = 0.0
    if not participant.is_fixed:  # A bot is equally strong everywhere.
        player, game_count = tables.players[participant.player_row], 0.0
        prior_variance, shrinkage = math.exp(tables.parameters[first_index].mean), 1.0
        value.offset_row = _find_or_add_offset(tables, game, player, value.term_row)
        if value.offset_row >= 0:
            offset = tables.offsets[value.offset_row]
            value.offset, shrinkage = _estimate_effect(
                offset.effect, prior_variance, game.date, OFFSET_DRIFT_DAYS
            )
            game_count = offset.game_count
        value.offset_prior_variance, value.offset_variance = (
            prior_variance,
            prior_variance * shrinkage,
        )
        side_gradient[first_index] += participant.weight * value.offset * shrinkage
        participant.offset += value.offset
        participant.offset_variance += value.offset_variance
        familiarity = math.log((1 + game_count) / math.sqrt(1.0 + player.game_count))
        side_gradient[first_index + FAMILIARITY_INDEX] += participant.weight * familiarity
        familiarity_term = tables.parameters[first_index + FAMILIARITY_INDEX].mean * familiarity
    return float(value.offset + value.effect + familiarity_term)


@inline_function
def _find_or_add_offset(
    tables: FeatureTables, game: CurrentGame, player: StructuredRow, term_row: int
) -> int:
    """Return the row of the player's offset for a value. In a preview it may be -1."""
    key = mix_hash(0, np.int64(player.key) << 32 | term_row)
    value_key = np.uint32(tables.terms[term_row].key)
    slot = find_slot(tables.offsets, tables.offset_slots, key)
    row = get_slot_row(tables.offset_slots, slot)
    if row >= 0 and tables.offsets[row].value_key == value_key:
        return row
    if game.is_preview:
        return -1
    if row < 0:
        row = _allocate_offset_row(tables)
        set_slot(tables.offset_slots, find_slot(tables.offsets, tables.offset_slots, key), key, row)
    offset = tables.offsets[row]
    offset.key, offset.player_key, offset.value_key = key, player.key, value_key
    offset.game_count = 0.0
    tables.terms[term_row].player_count += 1
    offset.effect.gradient = offset.effect.information = 0.0
    return row


@inline_function
def _allocate_offset_row(tables: FeatureTables) -> int:
    totals, slots = tables.totals[0], tables.offset_slots
    if totals.offsets < MAX_OFFSETS:
        totals.offsets += 1
        return int(totals.offsets - 1)
    row = totals.replaced_offsets % MAX_OFFSETS
    totals.replaced_offsets += 1
    clear_slot(slots, find_slot(tables.offsets, slots, tables.offsets[row].key))
    return int(row)


@inline_function
def _estimate_effect(
    effect: StructuredRow, prior_variance: float, date: float, drift_days: float
) -> tuple[float, float]:
    """Return the posterior mean of `effect`, and its posterior variance over `prior_variance`."""
    retention = _compute_retention(effect, prior_variance, date, drift_days)
    shrinkage = 1 / (1 + prior_variance * retention * effect.information)
    return prior_variance * retention * effect.gradient * shrinkage, shrinkage


@inline_function
def _compute_retention(
    effect: StructuredRow, prior_variance: float, date: float, drift_days: float
) -> float:
    """Return the fraction of the effect's evidence that the drift until `date` leaves."""
    drift_variance = prior_variance * max(0.0, date - effect.date) / drift_days
    return float(1 / (1 + drift_variance * effect.information))


@inline_function
def _add_evidence(
    effect: StructuredRow,
    prior_variance: float,
    date: float,
    drift_days: float,
    evidence: tuple[float, float],
) -> None:
    retention = _compute_retention(effect, prior_variance, date, drift_days)
    effect.gradient = effect.gradient * retention + evidence[0]
    effect.information = effect.information * retention + evidence[1]
    effect.date = date


@inline_function
def update_offsets(
    tables: FeatureTables,
    game: CurrentGame,
    participant: StructuredRow,
    gradient: float,
    information: float,
    total_variance: float,
) -> None:
    """Update the participant's offsets from the evidence on the sum of their skill and offsets."""
    for ordinal in range(game.key_count):
        value = participant.values[ordinal]
        if value.term_row >= 0 and value.offset_row >= 0:
            offset = tables.offsets[value.offset_row]
            damping = 1 / (1 + information * (total_variance - value.offset_variance))
            evidence = (gradient + information * value.offset) * damping, information * damping
            _add_evidence(
                offset.effect, value.offset_prior_variance, game.date, OFFSET_DRIFT_DAYS, evidence
            )
            offset.game_count += 1


@shared_function
def update_attribute_effects(
    tables: FeatureTables, workspace: Workspace, game: CurrentGame, learning_weight: float
) -> None:
    """Update the effect of each attribute value in the game once, however many players have it."""
    total_information = 0.0
    for index in range(game.side_count):
        total_information += workspace.sides[index].constant_information
    for index in range(game.participant_count):
        participant = workspace.participants[index]
        for ordinal in range(game.key_count):
            value = participant.values[ordinal]
            if value.term_row >= 0 and value.is_attribute:
                sums = workspace.attribute_sums[tables.terms[value.term_row].ordinal]
                _add_participant(sums, participant, workspace.sides[participant.side])
    for index in range(game.participant_count):
        for ordinal in range(game.key_count):
            value = workspace.participants[index].values[ordinal]
            if value.term_row < 0 or not value.is_attribute:
                continue
            term = tables.terms[value.term_row]
            sums = workspace.attribute_sums[term.ordinal]
            if sums.side < 0:
                continue
            # Only the differences between the sides' weights are informative.
            common_part = sums.weighted_information**2 / max(total_information, 1e-300)
            information = max(0.0, sums.square_weighted_information - common_part)
            information *= learning_weight * game.side_count / (game.side_count - 1)
            evidence = learning_weight * sums.gradient + information * value.effect, information
            prior_variance = value.effect_prior_variance
            _add_evidence(term.effect, prior_variance, game.date, EFFECT_DRIFT_DAYS, evidence)
            sums.side = -1


@inline_function
def _add_participant(sums: StructuredRow, participant: StructuredRow, side: StructuredRow) -> None:
    """Add a participant to their value's `sums`. Participants must come in the order of sides."""
    if sums.side != participant.side:
        sums.side, sums.weight = participant.side, 0.0
    weight = participant.weight
    sums.gradient += weight * side.constant_gradient
    sums.weighted_information += weight * side.constant_information
    sums.square_weighted_information += (
        (2 * sums.weight + weight) * weight * side.constant_information
    )
    sums.weight += weight
