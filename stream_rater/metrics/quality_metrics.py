"""The rating quality metrics, derived from calibration windows.

A counter must not decrease. A log-loss gain can be negative, so it is exported as the two losses
whose difference it is. The calibration slope is exported as the three sums of one Newton step from
a slope of 1.
"""

import math
from collections.abc import Iterator

from msgspec.structs import asdict

from stream_rater.engine.calibration.windows import collect_learned_parameters
from stream_rater.engine.pool.pool import Pool
from stream_rater.events.calibration_metric import (
    BASELINE_MODEL,
    BIN_COUNT,
    BUCKET_WIDTH_POINTS,
    COHORTS,
    Bins,
    CalibrationSums,
    Gain,
    Scores,
)
from stream_rater.events.learned_features import LearnedFeatures, select_largest_effects
from stream_rater.metrics.exposition import Sample, define_counter, define_gauge

_MODEL_LABELS = "pool model role cohort"
_COMPARISON_LABELS = f"{_MODEL_LABELS} over"
_BIN_LABELS = "pool model role bin"
# Ranges of the favourite's expected score, from "0.50-0.55" to "0.95-1.00".
_BIN_NAMES = [
    f"{index / (2 * BIN_COUNT):.2f}-{(index + 1) / (2 * BIN_COUNT):.2f}"
    for index in range(BIN_COUNT, 2 * BIN_COUNT)
]

SCORED_GAMES_TOTAL = define_counter(
    "scored_games_total", "pool", "Games in published calibration windows."
)
DRAWS_TOTAL = define_counter("draws_total", "pool", "Scored games that were drawn.")
EXPECTED_DRAWS_TOTAL = define_counter(
    "expected_draws_total", "pool", "Sum of the scored games' predicted draw probabilities."
)
FIRST_SIDE_GAMES_TOTAL = define_counter(
    "first_side_games_total", "pool", "Scored games that were not neutral."
)
FIRST_SIDE_SCORE_TOTAL = define_counter(
    "first_side_score_total", "pool", "Sum of the first side's scores in non-neutral games."
)

FORECASTS_TOTAL = define_counter(
    "forecasts_total", _MODEL_LABELS, "Games that the model predicted."
)
LOG_LOSS_TOTAL = define_counter(
    "log_loss_total", _MODEL_LABELS, "Sum of the model's log-losses, in nats."
)
LOG_LOSS_SQUARES_TOTAL = define_counter(
    "log_loss_squares_total", _MODEL_LABELS, "Sum of the model's squared log-losses."
)
BRIER_TOTAL = define_counter("brier_total", _MODEL_LABELS, "Sum of the model's Brier scores.")
DECISIVE_FORECASTS_TOTAL = define_counter(
    "decisive_forecasts_total", _MODEL_LABELS, "Predicted games that were not drawn."
)
CORRECT_FORECASTS_TOTAL = define_counter(
    "correct_forecasts_total", _MODEL_LABELS, "Predicted games that the model's favourite won."
)
SLOPE_ACTUAL_SCORE_TOTAL = define_counter(
    "slope_scored_total", _MODEL_LABELS, "Sum of the favourite's actual score times its log-odds."
)
SLOPE_EXPECTED_SCORE_TOTAL = define_counter(
    "slope_expected_total",
    _MODEL_LABELS,
    "Sum of the favourite's expected score times its log-odds.",
)
SLOPE_INFORMATION_TOTAL = define_counter(
    "slope_information_total", _MODEL_LABELS, "Fisher information of the calibration slope."
)

# `rival` in a metric name means the model that the `over` label selects: `baseline` or `live`.
COMPARED_GAMES_TOTAL = define_counter(
    "compared_games_total",
    _COMPARISON_LABELS,
    "Games predicted by both the model and the model that `over` selects.",
)
COMPARED_OWN_LOG_LOSS_TOTAL = define_counter(
    "compared_own_log_loss_total",
    _COMPARISON_LABELS,
    "Sum of the model's log-losses in the compared games.",
)
COMPARED_RIVAL_LOG_LOSS_TOTAL = define_counter(
    "compared_rival_log_loss_total",
    _COMPARISON_LABELS,
    "Sum of the `over` model's log-losses in the compared games.",
)
COMPARED_SQUARES_TOTAL = define_counter(
    "compared_squares_total",
    _COMPARISON_LABELS,
    "Sum of the squared log-loss differences in the compared games.",
)

RELIABILITY_GAMES_TOTAL = define_counter(
    "reliability_games_total", _BIN_LABELS, "Games, binned by the favourite's expected score."
)
RELIABILITY_EXPECTED_SCORE_TOTAL = define_counter(
    "reliability_expected_total", _BIN_LABELS, "Sum of the favourites' expected scores in the bin."
)
RELIABILITY_ACTUAL_SCORE_TOTAL = define_counter(
    "reliability_scored_total", _BIN_LABELS, "Sum of the favourites' actual scores in the bin."
)

POOL_PLAYERS = define_gauge("pool_players", "pool", "Players with a rating.")
POOL_PROVISIONAL_PLAYERS = define_gauge(
    "pool_provisional_players", "pool", "Players with a provisional rating."
)
POOL_ACTIVE_PLAYERS = define_gauge(
    "pool_active_players", "pool", "Players with a game in the 30 days up to the pool's last game."
)
POOL_MEAN_ACTIVE_RATING = define_gauge(
    "pool_mean_active_rating", "pool", "Mean rating of the active players."
)
POOL_PLAYERS_BY_RATING = define_gauge(
    "pool_players_by_rating",
    "pool rating",
    "Players in the 100-point bucket that starts at `rating`.",
)
LEARNED_PARAMETER = define_gauge(
    "learned_parameter", "pool model parameter", "Current value of a parameter that a model learns."
)
DRAW_PARAMETER = define_gauge(
    "draw_parameter", "pool", "The learned v in draw = v * sqrt(win * loss)."
)
ADVICE_POINTS = define_gauge(
    "advice_points",
    "pool advice",
    "Measured `drift` per game, and the recommended `k` and `k_floor`, in rating points.",
)

# A feature is an entry of a game's `stats`, `context`, `attributes` or `parties`.
STAT_WEIGHT_POINTS = define_gauge(
    "stat_weight_points",
    "pool stat player_role against",
    "Evidence on skill from one standard deviation of a stat, `against` `teammates` or `sides`.",
)
KEY_VALUES = define_gauge(
    "key_values", "pool field key", "Tracked values of a key of `context` or `attributes`."
)
KEY_OFFSET_DEVIATION_POINTS = define_gauge(
    "key_offset_deviation_points",
    "pool field key",
    "Standard deviation of a player's own offset for a value of the key.",
)
KEY_FAMILIARITY_POINTS = define_gauge(
    "key_familiarity_points",
    "pool field key",
    "Effect of twice the experience with a value of the key.",
)
ATTRIBUTE_EFFECT_POINTS = define_gauge(
    "attribute_effect_points", "pool key value", "Effect of one value of a key of `attributes`."
)
PARTY_ADVANTAGE_POINTS = define_gauge(
    "party_advantage_points", "pool size", "Advantage of a member of a party of `size` players."
)
IGNORED_FEATURES = define_gauge(
    "ignored_features",
    "pool",
    "Features ever ignored because the pool was past a limit on keys or distinct values.",
)


def compute_counter_increments(pool_label: str, sums: CalibrationSums) -> Iterator[Sample]:
    """Yield the increment of each counter for `sums`, whose first model is the live one."""
    yield (SCORED_GAMES_TOTAL, (pool_label,)), sums.games
    yield (DRAWS_TOTAL, (pool_label,)), sums.draws
    yield (EXPECTED_DRAWS_TOTAL, (pool_label,)), sums.expected_draws
    yield (FIRST_SIDE_GAMES_TOTAL, (pool_label,)), sums.first_side_games
    yield (FIRST_SIDE_SCORE_TOTAL, (pool_label,)), sums.first_side_score
    live_model = next(iter(sums.models))
    for model, scores_by_cohort in sums.models.items():
        model_labels = pool_label, model, "live" if model == live_model else "shadow"
        for cohort, scores in scores_by_cohort.items():
            labels = *model_labels, cohort
            yield from _iter_score_samples(labels, scores)
            yield from _iter_comparison_samples((*labels, "baseline"), scores, BASELINE_MODEL)
            yield from _iter_comparison_samples((*labels, "live"), scores, live_model)
            yield from _iter_slope_samples(labels, scores.bins)
            yield from _iter_reliability_samples(model_labels, scores.bins)


def _iter_score_samples(labels: tuple[str, ...], scores: Scores) -> Iterator[Sample]:
    yield (FORECASTS_TOTAL, labels), scores.games
    yield (LOG_LOSS_TOTAL, labels), scores.log_loss
    yield (LOG_LOSS_SQUARES_TOTAL, labels), scores.log_loss_squares
    yield (BRIER_TOTAL, labels), scores.brier
    yield (DECISIVE_FORECASTS_TOTAL, labels), scores.decisive
    yield (CORRECT_FORECASTS_TOTAL, labels), scores.correct


def _iter_comparison_samples(
    labels: tuple[str, ...], scores: Scores, compared_model: str
) -> Iterator[Sample]:
    if gain := scores.gains.get(compared_model):
        yield (COMPARED_GAMES_TOTAL, labels), gain.games
        yield (COMPARED_OWN_LOG_LOSS_TOTAL, labels), scores.log_loss
        # The clamp keeps a rounding error from decreasing the counter.
        yield (COMPARED_RIVAL_LOG_LOSS_TOTAL, labels), max(0.0, scores.log_loss + gain.sum)
        yield (COMPARED_SQUARES_TOTAL, labels), gain.squares


def _iter_slope_samples(labels: tuple[str, ...], bins: Bins) -> Iterator[Sample]:
    """Yield the sums for: slope = 1 + (actual score - expected score) / Fisher information."""
    for game_count, expected_sum, actual_sum in zip(
        bins.games, bins.expected, bins.scored, strict=True
    ):
        probability = expected_sum / game_count if game_count else 0.5
        log_odds = max(0.0, math.log(probability / (1 - probability))) if probability < 1 else 0.0
        yield (SLOPE_ACTUAL_SCORE_TOTAL, labels), log_odds * actual_sum
        yield (SLOPE_EXPECTED_SCORE_TOTAL, labels), log_odds * expected_sum
        yield (SLOPE_INFORMATION_TOTAL, labels), log_odds**2 * expected_sum * (1 - probability)


def _iter_reliability_samples(model_labels: tuple[str, ...], bins: Bins) -> Iterator[Sample]:
    values_by_family = {
        RELIABILITY_GAMES_TOTAL: bins.games,
        RELIABILITY_EXPECTED_SCORE_TOTAL: bins.expected,
        RELIABILITY_ACTUAL_SCORE_TOTAL: bins.scored,
    }
    for family, values in values_by_family.items():
        for bin_name, value in zip(_BIN_NAMES, values, strict=True):
            yield (family, (*model_labels, bin_name)), value


def create_zero_sums(model_names: tuple[str, ...]) -> CalibrationSums:
    """Return sums that add 0 to every series of `model_names`, whose first is the live model."""
    zero_bins = Bins(*[[0.0] * BIN_COUNT] * 3)
    compared_models = {model_names[0], BASELINE_MODEL}.intersection(model_names)

    def create_zero_scores(model: str) -> Scores:
        gains = dict.fromkeys(compared_models - {model}, Gain(0, 0, 0))
        return Scores(0, 0, 0, 0, 0, 0, zero_bins, gains)

    models = {model: dict.fromkeys(COHORTS, create_zero_scores(model)) for model in model_names}
    return CalibrationSums(games=0, draws=0, first_side_games=0, first_side_score=0, models=models)


def collect_pool_gauges(pool: Pool) -> Iterator[Sample]:
    """Yield the population, the learned parameters and the recommended K factor of `pool`."""
    population = pool.calibration_windows.get_population(pool.players, pool.settings.initial_rating)
    yield (POOL_PLAYERS, (pool.name,)), population.players
    yield (POOL_PROVISIONAL_PLAYERS, (pool.name,)), population.provisional
    yield (POOL_ACTIVE_PLAYERS, (pool.name,)), population.active
    if population.mean_active_rating is not None:
        yield (POOL_MEAN_ACTIVE_RATING, (pool.name,)), population.mean_active_rating
    for bucket_index, player_count in enumerate(population.buckets):
        bucket_start = population.lowest_bucket + bucket_index * BUCKET_WIDTH_POINTS
        yield (POOL_PLAYERS_BY_RATING, (pool.name, str(bucket_start))), player_count
    yield (DRAW_PARAMETER, (pool.name,)), pool.calibration_windows.draw_parameter
    learned_parameters = collect_learned_parameters(pool.models)
    for model, parameters in learned_parameters.items():
        for parameter, value in parameters.items():
            yield (LEARNED_PARAMETER, (pool.name, model, parameter)), value
    if advice := pool.calibration_windows.get_k_factor_advice(learned_parameters):
        for field_name, points in asdict(advice).items():
            yield (ADVICE_POINTS, (pool.name, field_name)), points


def collect_feature_gauges(pool_name: str, features: LearnedFeatures) -> Iterator[Sample]:
    """Yield the ignored count, the party sizes, the keys, and the largest weights and effects."""
    features = select_largest_effects(features)
    yield (IGNORED_FEATURES, (pool_name,)), features.ignored
    for size, advantage in features.parties.items():
        yield (PARTY_ADVANTAGE_POINTS, (pool_name, str(size))), advantage
    for weight in features.stats:
        labels = pool_name, weight.stat, weight.role or ""
        yield (STAT_WEIGHT_POINTS, (*labels, "teammates")), weight.player_weight
        yield (STAT_WEIGHT_POINTS, (*labels, "sides")), weight.side_weight
    for key in features.keys:
        labels = pool_name, key.field, key.key
        yield (KEY_VALUES, labels), key.values
        yield (KEY_OFFSET_DEVIATION_POINTS, labels), key.offset_deviation
        yield (KEY_FAMILIARITY_POINTS, labels), key.familiarity
        for value, effect in key.effects.items():
            yield (ATTRIBUTE_EFFECT_POINTS, (pool_name, key.key, value)), effect
