"""The conversion of a pool's feature state into rating points, for reports."""

import math
from collections import defaultdict

import numpy as np

from stream_rater.batches.game_features import FeatureKind
from stream_rater.events.learned_features import KeyEffect, LearnedFeatures, StatWeight
from stream_rater.jit.array_types import FloatArray, StructuredArray, StructuredRow
from stream_rater.models.adaptive.diagnostics import read_points_per_logit
from stream_rater.models.features.parameters import (
    EFFECT_VARIANCE_INDEX,
    FAMILIARITY_INDEX,
    SIDE_WEIGHT_INDEX,
)
from stream_rater.models.features.tables import TermKind
from stream_rater.models.features.vocabulary import MIN_EARLIER_GAMES

MIN_REPORTED_PLAYERS = 5
"""An attribute's value is named only if this many players have had it.

A rarer one could identify a player, and the metrics that show it need no token.
"""


def describe_features(tables: dict[str, StructuredArray], pool: StructuredRow) -> LearnedFeatures:
    """Describe the stored feature `tables`. `pool` is a row of the adaptive `POOL_STATE_DTYPE`."""
    terms = tables["terms"]
    terms = terms[
        (terms["game_count"] >= MIN_EARLIER_GAMES) & (terms["kind"] != TermKind.VALUE_STAT)
    ]
    means, points_per_logit = tables["parameters"]["mean"], read_points_per_logit(pool)
    key_terms = terms[terms["kind"] == TermKind.KEY]
    party_sizes = terms[terms["kind"] == TermKind.PARTY_SIZE]
    advantages = means[party_sizes["first_parameter"]] * points_per_logit
    stat_scale = tables["totals"]["z_score_scale"][0]
    return LearnedFeatures(
        stats=_describe_stats(terms, means * points_per_logit * stat_scale),
        keys=[
            _describe_key(key, key_term, terms, means, points_per_logit)
            for key, key_term in zip(_read_names(key_terms), key_terms, strict=True)
        ],
        parties=dict(sorted(zip(party_sizes["parent"].tolist(), advantages.tolist(), strict=True))),
        ignored=int(tables["totals"]["ignored"][0]),
    )


def _describe_stats(terms: StructuredArray, points: FloatArray) -> list[StatWeight]:
    """Return the weights of each stat, followed by those of its roles."""
    role_terms_by_stat = defaultdict(list)
    role_terms = terms[terms["kind"] == TermKind.ROLE_STAT]
    values = terms[np.isin(terms["key"], role_terms["parent"])]
    values = values[values["player_count"] >= MIN_REPORTED_PLAYERS]
    roles = dict(zip(values["key"].tolist(), _read_names(values), strict=True))
    for stat, role_term in zip(_read_names(role_terms), role_terms, strict=True):
        if role := roles.get(int(role_term["parent"])):
            role_terms_by_stat[stat].append((role, role_term))
    weights = []
    stat_terms = terms[terms["kind"] == TermKind.STAT]
    for stat, term in zip(_read_names(stat_terms), stat_terms, strict=True):
        index = term["first_parameter"]
        player_weight, side_weight = points[[index, index + SIDE_WEIGHT_INDEX]].tolist()
        weights.append(StatWeight(stat, None, int(term["game_count"]), player_weight, side_weight))
        for role, role_term in role_terms_by_stat[stat]:
            role_weight = float(points[role_term["first_parameter"]])
            game_count = int(role_term["game_count"])
            weights.append(
                StatWeight(stat, role, game_count, player_weight + role_weight, side_weight)
            )
    return weights


def _describe_key(
    key: str,
    key_term: StructuredRow,
    terms: StructuredArray,
    means: FloatArray,
    points_per_logit: float,
) -> KeyEffect:
    index, is_attribute = key_term["first_parameter"], key_term["parent"] == FeatureKind.ATTRIBUTE
    values = terms[(terms["kind"] == TermKind.VALUE) & (terms["parent"] == key_term["key"])]
    value_count, effects = len(values), {}
    if is_attribute:
        values = values[values["player_count"] >= MIN_REPORTED_PLAYERS]
        precisions = (
            math.exp(-means[index + EFFECT_VARIANCE_INDEX]) + values["effect"]["information"]
        )
        points = values["effect"]["gradient"] / precisions * points_per_logit
        effects = dict(zip(_read_names(values), points.tolist(), strict=True))
    return KeyEffect(
        field="attributes" if is_attribute else "context",
        key=key,
        values=value_count,
        offset_deviation=math.exp(means[index] / 2) * points_per_logit,
        familiarity=float(means[index + FAMILIARITY_INDEX]) * math.log(2) * points_per_logit,
        effects=effects,
    )


def _read_names(terms: StructuredArray) -> list[str]:
    names = zip(terms["name"], terms["name_length"].tolist(), strict=True)
    return [str(name[:length], errors="replace") for name, length in names]
