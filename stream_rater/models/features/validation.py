"""Validation of stored feature tables. Each function raises `ValueError`."""

import numpy as np

from stream_rater.batches.game_features import MAX_FEATURE_STRING_BYTES
from stream_rater.columnar.value_ranges import ValueRange, validate_fields, validate_range
from stream_rater.jit.array_types import StructuredArray
from stream_rater.models.features.feature_state import create_empty_tables
from stream_rater.models.features.gradient_arrays import (
    compute_gradient_width,
)
from stream_rater.models.features.parameters import PRIORS
from stream_rater.models.features.tables import (
    POOL_PARAMETER_COUNT,
    TERM_LIMITS,
    TERM_PARAMETER_COUNTS,
    TermKind,
)
from stream_rater.models.state_validation import (
    COUNT_RANGE,
    SKILL_RANGE,
    validate_covariance,
)

_MOMENT_RANGE = ValueRange(-1e90, 1e90)
"""Holds the sum of a window's squared float32 samples."""
_VALUE_RANGES = {
    "games": COUNT_RANGE,
    "ignored": COUNT_RANGE,
    "game_count": COUNT_RANGE,
    "replaced_offsets": COUNT_RANGE,
    "z_score_scale": ValueRange(0, 1),
    "mean_gain": SKILL_RANGE,
    "variance_reduction": ValueRange(0, 1e6),
    "variance_gradient": SKILL_RANGE,
    "linearization_point": SKILL_RANGE,
    "effect.gradient": SKILL_RANGE,
    "effect.information": COUNT_RANGE,
    "moments.previous": _MOMENT_RANGE,
    "moments.current": _MOMENT_RANGE,
    "moments.mean": _MOMENT_RANGE,
    "moments.inverse_deviation": _MOMENT_RANGE._replace(minimum=0),
}


def validate_feature_layout(tables: dict[str, StructuredArray], player_count: int) -> None:
    """Check the dtypes and shapes of `tables`, and each field that a kernel uses as an index."""
    expected_types, actual_types = (
        {name: (table.dtype, table.ndim) for name, table in items.items()}
        for items in (create_empty_tables(), tables)
    )
    if actual_types != expected_types or len(tables["totals"]) != 1:
        raise ValueError("table names or dtypes differ from the expected ones")
    totals, terms = tables["totals"][0], tables["terms"]
    validate_range("kind", terms["kind"], ValueRange(0, len(TermKind) - 1))
    term_counts = np.bincount(terms["kind"], minlength=len(TermKind))
    parameter_count = POOL_PARAMETER_COUNT + int(term_counts @ TERM_PARAMETER_COUNTS)
    width = compute_gradient_width(parameter_count)
    for subject, actual, expected in (
        ("terms by kind", totals["terms_by_kind"].tolist(), term_counts.tolist()),
        ("terms within the limits", np.minimum(term_counts, TERM_LIMITS).sum(), len(terms)),
        ("distinct terms", len(np.unique(terms["key"])), len(terms)),
        ("terms", totals["terms"], len(terms)),
        ("offsets", totals["offsets"], len(tables["offsets"])),
        ("parameters", (totals["parameters"], len(tables["parameters"])), (parameter_count,) * 2),
        ("players", len(tables["players"]), player_count),
        ("covariances", tables["covariance_reduction"].shape, (width, width)),
        ("skill gradients", tables["skill_gradients"].shape, (player_count, width)),
    ):
        if actual != expected:
            raise ValueError(f"number of {subject}: expected {expected}, found {actual}")
    for kind in TermKind:
        rows = terms[terms["kind"] == kind]
        max_index = parameter_count - TERM_PARAMETER_COUNTS[kind]
        validate_range("first_parameter", rows["first_parameter"], ValueRange(0, max_index))
        validate_range("ordinal", rows["ordinal"], ValueRange(0, len(rows) - 1))
    validate_range("name_length", terms["name_length"], ValueRange(0, MAX_FEATURE_STRING_BYTES))
    validate_range("eviction_rows", totals["eviction_rows"], ValueRange(0, len(terms)))
    validate_range("kind", tables["parameters"]["kind"], ValueRange(0, len(PRIORS) - 1))


def validate_feature_values(tables: dict[str, StructuredArray]) -> None:
    """Check that no value could make a later rating non-finite. The layout must be valid."""
    for name in ("totals", "terms", "parameters", "players", "offsets"):
        validate_fields(tables[name], _VALUE_RANGES)
    validate_range("skill_gradients", tables["skill_gradients"], SKILL_RANGE)
    means, kinds = tables["parameters"]["mean"], tables["parameters"]["kind"]
    if kinds[:POOL_PARAMETER_COUNT].tolist() != list(range(POOL_PARAMETER_COUNT)):
        raise ValueError("the pool's own parameters have other kinds")
    for kind, (_, _, minimum, maximum) in enumerate(PRIORS.tolist()):
        validate_range("mean", means[kinds == kind], ValueRange(minimum, maximum))
    reduction = tables["covariance_reduction"]
    validate_range("covariance_reduction", reduction, ValueRange(-10, 10))
    prior_variances = np.zeros(len(reduction))
    prior_variances[: len(kinds)] = PRIORS[kinds, 1] ** 2
    validate_covariance("covariance_reduction", np.diag(prior_variances) - reduction)
