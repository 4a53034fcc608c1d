"""The default algorithm: a Gaussian filter, like Glicko, that learns its pool's parameters online.

A player's skill has a mean m and a variance v, in logits. Names in capitals are the learned
parameters of `parameters.py`.

Before a game, for a player with t idle days and n games:

    v += DRIFT_PER_DAY·t + DRIFT_PER_GAME
    m += EARLY_IMPROVEMENT/(n + 2) + LATE_IMPROVEMENT/(n + 30) - INACTIVITY_DECAY·t/(t + 20)
         - MEAN_REVERSION·(m - pool mean)·t/(t + 365)

The player's skill in the game is m + PRACTICE_EFFECT·log(1 + recent games). Two sides have a skill
difference d and a total variance V. u = (V/(V + 1))² is near 0 unless a player is new.

    g = 1/√(1 + πV/8)
    z = g·d·(1 - UNCERTAINTY_DISCOUNT·u)
    forecast = sigmoid(FORECAST_SLOPE·z·(1 - shrinkage))
    e = sigmoid(z)      gradient = g·(score - e)      information = g²·e·(1 - e)

Each side's evidence is marginalized over the other side's variance. Its gradient is then reduced by
PAIRING_EFFECT·d·u/(V + 1)/(1 + (n/30)²), where n is the lowest game count of any participant. Each
player's posterior is:

    v = v/(1 + v·information)      m += v·gradient

m and v are dual numbers, so the forecast includes its gradient with respect to the parameters,
through all earlier games. The published rating follows m, by deltas that always have the sign of
score - forecast. `learning_weight.py` bounds each player's influence on the parameters, and
`forecast_shrinkage.py` defines the shrinkage, which is 0 unless the pool shows no skill.

In this module, `pool` is a row of `POOL_STATE_DTYPE`. The fields of `pool.belief` are described in
`parameter_filter.py`, and those of `pool.anchor` in `scale_anchor.py`. A bot is a player whose
rating is fixed.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from stream_rater.batches.game_batch import MICROSECONDS_PER_DAY
from stream_rater.jit.array_types import FloatArray, IntArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_function
from stream_rater.jit.dual_numbers import (
    DUAL_DTYPE,
    FloatOrDual,
    clamp_magnitude,
    compute_inverse_sqrt,
    compute_sigmoid,
    create_constant,
    read_cell,
    write_cell,
)
from stream_rater.jit.simd import compute_dot_product, load_vector
from stream_rater.models.adaptive import state
from stream_rater.models.adaptive.anchor_outliers import (
    classify_assigned_rating,
    classify_newcomer,
    resolve_inherited_rating,
    reweight_after_game,
    shift_scale_toward_bots,
)
from stream_rater.models.adaptive.diagnostics import add_idle_drift
from stream_rater.models.adaptive.forecast_shrinkage import record_forecast, update_shrinkage
from stream_rater.models.adaptive.learning_weight import (
    compute_learning_weight,
    downweight_dominant_player,
    update_streakiness,
    update_typical_values,
)
from stream_rater.models.adaptive.parameter_filter import (
    GAMES_PER_PARAMETER_STEP,
    apply_parameter_step,
    get_parameter,
    initialize_posterior,
    update_posterior,
)
from stream_rater.models.adaptive.parameters import (
    DRIFT_PER_DAY,
    DRIFT_PER_GAME,
    EARLY_IMPROVEMENT,
    FIRST_SIDE_ADVANTAGE,
    FORECAST_SLOPE,
    INACTIVITY_DECAY,
    LATE_IMPROVEMENT,
    MEAN_REVERSION,
    NEWCOMER_SKILL_GAP,
    PAIRING_EFFECT,
    PRACTICE_EFFECT,
    TEAM_SIZE_EFFECT,
    UNCERTAINTY_DISCOUNT,
    build_priors,
)
from stream_rater.models.adaptive.player_skill import (
    MAX_VARIANCE,
    add_to_skill,
    rating_to_skill,
    record_linearization_point,
    refresh_player,
    reset_player,
    update_derived_fields,
)
from stream_rater.models.adaptive.published_rating import compute_published_rating
from stream_rater.models.adaptive.scale_anchor import (
    FULL_DISCOUNT,
    advance_anchor_day,
    shift_anchor_rating,
    shift_skill_mean,
    update_anchor_means,
)
from stream_rater.models.adaptive.score_margins import (
    compute_margin_residual,
    update_margin_stats,
)
from stream_rater.models.adaptive.state import POOL_STATE_DTYPE, get_points_per_logit
from stream_rater.models.kernels.interface import (
    Evidence,
    PairComparison,
    PlayerResult,
    marginalize_evidence,
    register_algorithm,
)
from stream_rater.models.settings import AdaptiveSettings

MAX_SKILL_DIFFERENCE = 5.0
"""The limit, in logits, on a skill difference in the mean reversion and pairing terms."""
MAX_PLAUSIBLE_DISTANCE = 600.0
"""The distance from the pool's mean, in points, beyond which a rating may be mistyped.

No parameters are learned from a game that assigns such a prior rating, or that has such a bot.
"""
ACTIVITY_DECAY_DAYS = 30
"""The time constant of the exponentially decayed counts of recent games."""
PAIRING_DECAY_GAMES = 30
"""The game count at which the pairing term is halved.

Without this decay, the term would keep shifting the skill of a player who is much stronger than all
opponents. Near-certain wins carry little information, so that player's variance stays high.
"""

PLAYER_STATE_DTYPE = state.PLAYER_STATE_DTYPE
INTERMEDIATE_VALUE_DTYPE = DUAL_DTYPE
"""The dtype of the team kernel's intermediate values: dual numbers, which carry a gradient."""


@register_algorithm
class AdaptiveAlgorithm(NamedTuple):
    """The adaptive algorithm, bound to the state of one pool.

    Each array has one row, because numba unboxes an array ten times faster than a record.
    """

    pool_state: StructuredArray
    rating_scale: StructuredArray
    priors: StructuredArray
    uses_margins: bool

    def begin_game(self, finished_at: int, has_bot: bool) -> None:
        pool, date = self.pool_state[0], finished_at // MICROSECONDS_PER_DAY
        if date > pool.date:
            decay = math.exp((pool.date - date) / ACTIVITY_DECAY_DAYS)
            pool.recent_games *= decay
            pool.anchor.recent_bot_games *= decay
            pool.date = date
            advance_anchor_day(pool.anchor)
        update_anchor_means(pool.anchor, self.rating_scale[0])
        pool.has_bot, pool.busiest, pool.fewest_games = has_bot, 0.0, np.inf
        pool.max_streakiness = 0.0
        pool.has_outlier = False

    def get_side_advantage(self, has_advantage: bool, relative_size: float) -> FloatOrDual:
        posterior = self.pool_state[0].belief
        advantage = get_parameter(posterior, FIRST_SIDE_ADVANTAGE) * (1.0 if has_advantage else 0.0)
        if relative_size != 1:
            # The lower limit bounds the term for a side whose shares are all near 0.
            log_size = math.log(max(relative_size, 0.1))
            advantage = advantage + get_parameter(posterior, TEAM_SIZE_EFFECT) * log_size
        return advantage

    def get_team_scale(self, mean_side_size: float) -> float:
        return math.sqrt(mean_side_size)

    def initialize_player(self, player: StructuredRow) -> None:
        pool = self.pool_state[0]
        reset_player(pool, player, pool.anchor.newcomers_home, np.nan)
        add_to_skill(pool, player, get_parameter(pool.belief, NEWCOMER_SKILL_GAP) * -1.0)
        classify_newcomer(pool.anchor, player)
        player.recent_games = pool.fewest_games = 0.0

    def initialize_from_rating(self, player: StructuredRow, deviation: float) -> None:
        pool = self.pool_state[0]
        classify_assigned_rating(player)
        reset_player(pool, player, player.rating, deviation)
        pool.fewest_games = 0.0
        pool.has_outlier |= abs(player.rating - pool.anchor.home) > MAX_PLAUSIBLE_DISTANCE

    def apply_time_drift(self, player: StructuredRow, participant_state: StructuredRow) -> None:
        pool, posterior = self.pool_state[0], self.pool_state[0].belief
        idle_days = participant_state.idle_days
        refresh_player(pool, player)
        resolve_inherited_rating(pool, player)
        pool.has_outlier |= player.discount == FULL_DISCOUNT
        idle_drift = get_parameter(posterior, DRIFT_PER_DAY) * idle_days
        drift = idle_drift + get_parameter(posterior, DRIFT_PER_GAME)
        variance = clamp_magnitude(read_cell(player.variance) + drift, MAX_VARIANCE)
        write_cell(player.variance, variance)
        game_count = max(participant_state.game_count, player.games_known)
        relative_skill = clamp_magnitude(
            read_cell(player.mean) - read_cell(pool.anchor.level), MAX_SKILL_DIFFERENCE
        )
        reversion_fraction = idle_days / (idle_days + 365)
        skill_delta = (
            get_parameter(posterior, EARLY_IMPROVEMENT) / (game_count + 2.0)
            + get_parameter(posterior, LATE_IMPROVEMENT) / (game_count + 30.0)
            - get_parameter(posterior, INACTIVITY_DECAY) * (idle_days / (idle_days + 20))
            - get_parameter(posterior, MEAN_REVERSION) * relative_skill * reversion_fraction
        )
        add_to_skill(pool, player, skill_delta)
        player.recent_games *= math.exp(-idle_days / ACTIVITY_DECAY_DAYS)
        pool.busiest = max(pool.busiest, player.recent_games)
        pool.max_streakiness = max(pool.max_streakiness, player.streakiness)
        pool.fewest_games = min(pool.fewest_games, game_count)

    def get_skill(self, player: StructuredRow, is_fixed: bool) -> tuple[FloatOrDual, FloatOrDual]:
        pool = self.pool_state[0]
        if is_fixed:
            pool.has_outlier |= abs(player.rating - pool.anchor.home) > MAX_PLAUSIBLE_DISTANCE
            return rating_to_skill(pool, player.rating), create_constant(0.0)
        # A bot has no practice term, so its opponents' term would be confounded with their skill.
        practice = 0.0 if pool.has_bot else math.log(1.0 + player.recent_games)
        mean = read_cell(player.mean) + get_parameter(pool.belief, PRACTICE_EFFECT) * practice
        return mean, read_cell(player.variance)

    def update_pool_means(self) -> None:
        update_anchor_means(self.pool_state[0].anchor, self.rating_scale[0])
        self.pool_state[0].learning_weight = compute_learning_weight(self.pool_state[0])

    def compare_pair(self, comparison: PairComparison) -> tuple[float, Evidence, Evidence]:
        # g, u, z and e are defined in the module docstring.
        pool, posterior = self.pool_state[0], self.pool_state[0].belief
        difference = comparison.skill_difference
        variance = comparison.variance + comparison.opponent_variance
        precision = 1.0 / (variance + 1.0)
        g = compute_inverse_sqrt(1.0 + variance * (math.pi / 8))
        u = (variance * precision) * (variance * precision)
        z = g * difference * (1.0 - get_parameter(posterior, UNCERTAINTY_DISCOUNT) * u)
        logit = get_parameter(posterior, FORECAST_SLOPE) * z
        forecast = 1 / (1 + math.exp(-logit.value))
        # A skill difference beyond this limit indicates a mistyped rating. Learning from such a
        # pair would let one upset move every parameter to its bound.
        is_plausible = abs(difference.value) < 2 * MAX_SKILL_DIFFERENCE
        if comparison.weight and is_plausible:
            weight = comparison.weight * pool.learning_weight
            logit_gradient = downweight_dominant_player(pool, self.priors[0], logit.gradient)
            update_posterior(posterior, logit_gradient, forecast, comparison.score, weight)
            record_forecast(pool.shrinkage, logit.value, forecast, comparison.score, weight)
        if pool.shrinkage.fraction:
            forecast = 1 / (1 + math.exp(logit.value * (pool.shrinkage.fraction - 1)))

        e = compute_sigmoid(z)
        residual = comparison.score - e
        if self.uses_margins and not np.isnan(comparison.margin):
            residual = compute_margin_residual(pool.margins, posterior, comparison, z, e)
        gradient, information = g * residual, g * g * e * (1.0 - e)
        first_evidence = marginalize_evidence(
            Evidence(gradient, information), comparison.opponent_variance
        )
        second_evidence = marginalize_evidence(
            Evidence(gradient * -1.0, information), comparison.variance
        )
        pairing_decay = 1 / (1 + (pool.fewest_games / PAIRING_DECAY_GAMES) ** 2)
        pairing_term = (
            get_parameter(posterior, PAIRING_EFFECT)
            * pairing_decay
            * clamp_magnitude(difference, MAX_SKILL_DIFFERENCE)
            * u
            * precision
        )
        return (
            forecast,
            Evidence(first_evidence.gradient - pairing_term, first_evidence.information),
            Evidence(second_evidence.gradient + pairing_term, second_evidence.information),
        )

    def update_player(
        self, player: StructuredRow, participant_state: StructuredRow, result: PlayerResult
    ) -> float:
        pool, skill = self.pool_state[0], player.mean.value
        skill_delta = update_skill(pool, player, result.evidence)
        return compute_published_rating(
            pool, player, result, skill, skill_delta, player.variance.value
        )

    def get_deviation(self, player: StructuredRow) -> float:
        return np.float64(player.deviation)

    def finish_game(self) -> None:
        pool, skill_sum = self.pool_state[0], self.pool_state[0].anchor.skills
        if pool.belief.pending_games >= GAMES_PER_PARAMETER_STEP:
            # Correct the anchor's sum of skills, to first order, for the parameter step.
            skill_sum.value += compute_dot_product(
                load_vector(skill_sum.slopes), apply_parameter_step(pool.belief, self.priors[0])
            )
        update_margin_stats(pool.margins, pool.learning_weight)
        update_shrinkage(pool.shrinkage)
        update_typical_values(pool)
        pool.has_bot = False

    def shift_skill(self, player: StructuredRow, rating_delta: float) -> None:
        pool = self.pool_state[0]
        refresh_player(pool, player)
        shift_skill_mean(pool.anchor, player, rating_delta / get_points_per_logit(pool))
        shift_anchor_rating(pool.anchor, player, rating_delta)
        record_linearization_point(pool, player)

    def compute_idle_deviations(
        self, players: StructuredArray, rows: IntArray, idle_days: FloatArray | float
    ) -> FloatArray:
        return add_idle_drift(self.pool_state[0], players["deviation"][rows], idle_days)


@inline_function
def update_skill(pool: StructuredRow, player: StructuredRow, evidence: Evidence) -> float:
    """Apply one game's `evidence` to the player's skill, and return the change in its mean."""
    variance = read_cell(player.variance)
    variance = variance / (1.0 + variance * evidence.information)
    write_cell(player.variance, variance)
    skill_delta = variance * evidence.gradient
    add_to_skill(pool, player, skill_delta)
    if pool.has_bot:
        shift_scale_toward_bots(pool, player, skill_delta.value)
    update_derived_fields(pool, player)
    update_streakiness(player, evidence)
    reweight_after_game(pool, player)
    player.recent_games += 1
    pool.recent_games += 1
    return float(skill_delta.value)


@functools.lru_cache(maxsize=256)
def get_initial_pool_state(settings: AdaptiveSettings) -> StructuredArray:
    """Return the state of a pool without games. The array is cached, so callers must copy it."""
    pool_state = np.zeros(1, POOL_STATE_DTYPE)
    pool_state["date"] = -np.inf
    initialize_posterior(pool_state[0]["belief"], build_priors(settings)[0])
    return pool_state


def create_algorithm(
    settings: AdaptiveSettings, pool_state: StructuredArray, rating_scale: StructuredArray
) -> AdaptiveAlgorithm:
    return AdaptiveAlgorithm(pool_state, rating_scale, build_priors(settings), settings.margins)
