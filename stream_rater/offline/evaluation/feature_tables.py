"""The text tables of what a pool has learned about stats, context, attributes and parties."""

from stream_rater.events.learned_features import (
    MAX_LISTED_FEATURES,
    LearnedFeatures,
    select_largest_effects,
)
from stream_rater.reporting.tables import EMPTY_CELL, TextTable

_TRUNCATION_NOTE = f"At most the {MAX_LISTED_FEATURES} largest are listed; --json has all."


def build_feature_tables(pool_name: str, features: LearnedFeatures) -> list[TextTable]:
    """Return the tables that have rows. The last one's caption has the count of ignored entries."""
    features = select_largest_effects(features)
    builders = _build_stat_table, _build_key_table, _build_effect_table, _build_party_table
    tables = [
        table._replace(title=f"{pool_name}: {table.title}")
        for build_table in builders
        if (table := build_table(features)).rows
    ]
    if tables and features.ignored:
        note = f"Entries ignored past a limit on keys or distinct values: {features.ignored:,}."
        tables[-1] = tables[-1]._replace(caption=f"{tables[-1].caption} {note}")
    return tables


def _build_stat_table(features: LearnedFeatures) -> TextTable:
    rows = [
        [
            weight.stat,
            weight.role or EMPTY_CELL,
            f"{weight.games:,}",
            f"{weight.player_weight:+.1f}",
            f"{weight.side_weight:+.1f}",
        ]
        for weight in features.stats
    ]
    header = ["stat", "role", "games", "against teammates", "against sides"]
    caption = f"Points of evidence on skill per standard deviation. {_TRUNCATION_NOTE}"
    return TextTable("stat weights", header, rows, caption, label_column_count=2)


def _build_key_table(features: LearnedFeatures) -> TextTable:
    rows = [
        [
            key.field,
            key.key,
            f"{key.values:,}",
            f"{key.offset_deviation:.1f}",
            f"{key.familiarity:+.1f}",
        ]
        for key in features.keys
    ]
    header = ["field", "key", "values", "offset deviation", "familiarity"]
    caption = (
        "In points: the standard deviation of a player's own offset for a value, "
        "and the effect of twice the experience with it."
    )
    return TextTable("context and attribute keys", header, rows, caption, label_column_count=2)


def _build_effect_table(features: LearnedFeatures) -> TextTable:
    rows = [
        [key.key, value, f"{effect:+.1f}"]
        for key in features.keys
        for value, effect in key.effects.items()
    ]
    header = ["key", "value", "points"]
    return TextTable("attribute effects", header, rows, _TRUNCATION_NOTE, label_column_count=2)


def _build_party_table(features: LearnedFeatures) -> TextTable:
    rows = [[str(size), f"{advantage:+.1f}"] for size, advantage in features.parties.items()]
    return TextTable("party advantage", ["size", "points"], rows, "The advantage of each member.")
