"""The standardization of stats, so that their units and their typical values do not matter.

A stat is standardized over the whole pool, and then in turn over the players who share each of the
participant's values, such as a mode, a role or a hero. The moments come from two consecutive
windows of samples, which double in length up to a limit. So even an absurd first sample is soon
forgotten.
"""

import math

import numpy as np

from stream_rater.batches.game_features import FeatureKind
from stream_rater.columnar.string_array import get_string_bytes
from stream_rater.jit.array_types import StructuredRow
from stream_rater.jit.decorators import inline_function, shared_function
from stream_rater.models.features.game_state import CurrentGame, FeatureInput, find_or_add_term
from stream_rater.models.features.tables import FeatureTables, TermKind, Workspace
from stream_rater.models.features.vocabulary import count_game, is_established

MAX_Z_SCORE = 3.0
MAX_SAMPLE_Z_SCORE = 4.0
"""A sample that is further from the mean is recorded at this distance.

The variance then stays bounded unless over 1/16 of the samples are outliers.
"""
MIN_WINDOW_SAMPLES, MAX_WINDOW_SAMPLES = 16, 2048
PRIOR_SAMPLES = 150.0
"""The weight of a standard normal distribution in the moments for one value.

It also keeps a mode in which a stat barely varies from magnifying that stat's noise.
"""
_MIN_VARIANCE = 1e-60
"""The variance of a stat that is nearly always 0 keeps shrinking, and starts again from here."""


@shared_function
def standardize_stats(
    tables: FeatureTables, workspace: Workspace, features: FeatureInput, game: CurrentGame
) -> int:
    """Write the game's usable stats to `workspace.stats`, and return their number."""
    stat_count = 0
    for index in range(np.uint64(game.first_feature), np.uint64(game.feature_end)):
        feature = features.rows[index]
        participant = workspace.participants[feature.participant]
        if feature.kind != FeatureKind.STAT or not participant.can_have_stats:
            continue
        name, name_hash = (
            get_string_bytes(features.keys, int(np.int64(index))),
            features.key_hashes[index],
        )
        row = find_or_add_term(tables, game, TermKind.STAT.value, np.uint64(0), name_hash, name)
        if row < 0:
            continue
        term, stat = tables.terms[np.uint32(row)], workspace.stats[np.uint32(stat_count)]
        z_score = _standardize_sample(term, game.number, np.float64(feature.number), 0.0)
        if not (is_established(term, game.number) and term.moments.inverse_deviation):
            continue
        stat.stat_parameter, stat.role_parameter = term.first_parameter, -1
        for ordinal in range(game.key_count):
            value = participant.values[ordinal]
            if value.term_row < 0:
                continue
            kind = TermKind.ROLE_STAT.value if value.is_role else TermKind.VALUE_STAT.value
            parent = tables.terms[value.term_row].key
            row = find_or_add_term(tables, game, kind, parent, name_hash, name)
            if row >= 0:
                term = tables.terms[row]
                z_score = _standardize_sample(term, game.number, z_score, PRIOR_SAMPLES)
                if value.is_role and is_established(term, game.number):
                    stat.role_parameter = term.first_parameter
        stat.z_score = min(max(z_score, -MAX_Z_SCORE), MAX_Z_SCORE)
        stat.participant = feature.participant
        stat_count += 1
    return stat_count


@inline_function
def _standardize_sample(
    term: StructuredRow, game_number: int, sample: float, prior_count: float
) -> float:
    """Record `sample`, and return its z-score by the term's moments from earlier games."""
    moments = term.moments
    if count_game(term, game_number):
        _update_estimates(moments, prior_count)
    z_score = (sample - moments.mean) * moments.inverse_deviation
    if abs(z_score) > MAX_SAMPLE_Z_SCORE:
        z_score = math.copysign(MAX_SAMPLE_Z_SCORE, z_score)
        sample = moments.mean + z_score / moments.inverse_deviation
    moments.current[0] += 1
    moments.current[1] += sample
    moments.current[2] += sample * sample
    return float(z_score)


@inline_function
def _update_estimates(moments: StructuredRow, prior_count: float) -> None:
    previous, current = moments.previous, moments.current
    if current[0] >= min(max(2 * previous[0], MIN_WINDOW_SAMPLES), MAX_WINDOW_SAMPLES):
        for index in range(3):
            previous[index], current[index] = current[index], 0.0
    inverse_count = 1 / max(1.0, previous[0] + current[0] + prior_count)
    moments.mean = (previous[1] + current[1]) * inverse_count
    mean_square = (previous[2] + current[2] + prior_count) * inverse_count
    variance = mean_square - moments.mean * moments.mean
    # Below the relative bound, the variance is the rounding error of a constant stat.
    is_constant = variance <= max(1e-12 * mean_square, _MIN_VARIANCE)
    moments.inverse_deviation = 0.0 if is_constant else 1 / math.sqrt(variance)
