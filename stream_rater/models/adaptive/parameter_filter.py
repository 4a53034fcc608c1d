"""The online estimation of the adaptive algorithm's parameters.

The parameters have a Gaussian posterior, updated as in an extended Kalman filter: each forecast is
linearized in the parameters, and its error gives a damped Gauss-Newton step. The steps accumulate,
and are applied between games, so the order of a game's pairs does not matter.

The posterior is the current estimate (mean) and its uncertainty (covariance), and the priors are
their initial values. Each parameter occupies one lane, or element, of a SIMD vector.
"""

import math

import numpy as np

from stream_rater.jit.array_types import StructuredRow
from stream_rater.jit.decorators import inline_function
from stream_rater.jit.dual_numbers import Dual, FloatOrDual
from stream_rater.jit.simd import (
    LANE_COUNT,
    Vector,
    clamp_vector,
    compute_dot_product,
    create_basis_vector,
    get_lane,
    load_vector,
    store_vector,
)
from stream_rater.models.adaptive.parameters import LOG_PARAMETER_COUNT

DAMPING = 0.6
"""The weight of a game relative to an independent observation. Games of a player are correlated."""
GAMES_PER_PARAMETER_STEP = 8
"""The sum of `PairComparison.weight`, which is 1 per duel, at which the pending step is applied.

More frequent steps cost time and do not improve accuracy.
"""

# Snapshots store these field names.
POSTERIOR_DTYPE = np.dtype(
    [
        ("covariance", "<f8", (LANE_COUNT, LANE_COUNT)),
        ("mean", "<f8", (LANE_COUNT,)),
        ("pending", "<f8", (LANE_COUNT,)),  # The sum of the steps that are not yet applied.
        ("pending_games", "<f8"),  # The sum of `PairComparison.weight` over those steps.
        ("positives", "<f8", (LOG_PARAMETER_COUNT,)),  # exp(mean) of the log-scale parameters.
        ("games", "<f8"),  # The sum of `PairComparison.weight` over all applied steps.
    ]
)


def initialize_posterior(posterior: StructuredRow, priors: StructuredRow) -> None:
    posterior["mean"], posterior["covariance"] = priors["mean"], np.diag(priors["variance"])
    posterior["positives"] = list(map(math.exp, priors["mean"][:LOG_PARAMETER_COUNT]))


@inline_function
def get_parameter(posterior: StructuredRow, lane: int) -> FloatOrDual:
    """Return the parameter in `lane` as a dual number, exponentiated if it is on a log scale.

    A dual number is a value together with its gradient with respect to all parameters.
    """
    if lane < LOG_PARAMETER_COUNT:
        return Dual(posterior.positives[lane], create_basis_vector(lane, posterior.positives[lane]))
    return Dual(posterior.mean[lane], create_basis_vector(lane, 1.0))


@inline_function
def update_posterior(
    posterior: StructuredRow, gradient: Vector, forecast: float, score: float, weight: float
) -> None:
    """Update the covariance and the pending step from a `forecast` whose logit has `gradient`.

    `forecast` is the expected score, its logit is log(forecast / (1 - forecast)), and `score` is
    the actual score. `weight` is the fraction of a game that this pair of sides counts as.
    """
    # The direction of the step is the product of the covariance matrix and `gradient`.
    direction = create_basis_vector(0, 0.0)
    for lane in range(LANE_COUNT):
        direction = direction + load_vector(posterior.covariance[lane]) * get_lane(gradient, lane)
    # `curvature` is the derivative of `forecast` with respect to its logit. `error` excludes the
    # part that the pending step already corrects.
    pending_step, curvature = load_vector(posterior.pending), forecast * (1 - forecast)
    error = score - forecast - curvature * compute_dot_product(gradient, pending_step)
    posterior.pending_games += weight
    weight *= DAMPING
    logit_variance = max(0.0, compute_dot_product(gradient, direction))
    step_scale = weight / (1 + weight * curvature * logit_variance)
    store_vector(posterior.pending, pending_step + direction * (step_scale * error))
    # The game reduces the covariance by the outer product of this vector with itself.
    update_vector = direction * math.sqrt(step_scale * curvature)
    for lane in range(LANE_COUNT):
        row = posterior.covariance[lane]
        store_vector(row, load_vector(row) - update_vector * get_lane(update_vector, lane))


@inline_function
def apply_parameter_step(posterior: StructuredRow, priors: StructuredRow) -> Vector:
    """Apply the pending step within the bounds of `priors`, and return the change in the means."""
    previous_means = load_vector(posterior.mean)
    new_means = clamp_vector(
        previous_means + load_vector(posterior.pending),
        load_vector(priors.lower_bound),
        load_vector(priors.upper_bound),
    )
    store_vector(posterior.mean, new_means)
    store_vector(posterior.pending, create_basis_vector(0, 0.0))
    for lane in range(LOG_PARAMETER_COUNT):
        posterior.positives[lane] = math.exp(posterior.mean[lane])
    _add_process_noise(posterior, priors)
    posterior.games += posterior.pending_games
    posterior.pending_games = 0.0
    return new_means - previous_means


@inline_function
def compute_noise_rate(game_count: float) -> float:
    """Return the process noise of one game. It falls from 0.002 in a new pool to 1e-6."""
    return 1e-6 + 2000 / (game_count + 1000.0) ** 2


@inline_function
def _add_process_noise(posterior: StructuredRow, priors: StructuredRow) -> None:
    """Move each parameter's variance a small fraction of the way back to its prior variance.

    Pools change over time, and the first games were rated with inaccurate parameters.
    """
    # Counting at most 100 games keeps the fraction well below 1 after a game with many sides.
    fraction = min(posterior.pending_games, 100.0) * compute_noise_rate(posterior.games)
    for lane in range(LANE_COUNT):
        variance_reduction = max(0.0, priors.variance[lane] - posterior.covariance[lane, lane])
        posterior.covariance[lane, lane] += fraction * variance_reduction
