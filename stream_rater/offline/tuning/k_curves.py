"""Log-loss as a function of a fixed K factor, by data split and by player activity.

The K factor is Elo's step size: the largest rating change that one game can cause.
"""

from itertools import pairwise

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from stream_rater.columnar.ragged import group_by_label
from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.calibration.forecast_scores import ForecastScores
from stream_rater.engine.calibration.k_factor import MIN_ADVICE_GAMES
from stream_rater.engine.config.settings import PoolSettings
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.shard import Shard
from stream_rater.events.calibration_metric import CalibrationSums
from stream_rater.events.calibration_summary import Summary, summarize
from stream_rater.files.dataset import GameDataset
from stream_rater.files.game_chunk import GameChunk
from stream_rater.jit.array_types import IntArray
from stream_rater.models.settings import EloSettings
from stream_rater.offline.model_selection import build_comparison_configuration
from stream_rater.offline.replay import replay_dataset
from stream_rater.progress import ProgressCallback

K_CURVE_GRID = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
LOG_LOSS_TOLERANCE = 0.001
"""The excess log-loss up to which a K factor counts as near-optimal, in nats per game."""
_FINE_K_GRID = np.geomspace(K_CURVE_GRID[0], K_CURVE_GRID[-1], 400)


class KCurve(Struct, frozen=True):
    """The log-loss of each K factor on one set of games. The fields are keys of `tune --json`."""

    games: int
    log_losses: dict[int, float]
    best: float
    """The interpolated K with the lowest log-loss."""
    as_good: tuple[float, float]
    """The lowest and the highest K whose log-loss is within `LOG_LOSS_TOLERANCE` of the minimum."""
    cost_of_half: float
    """The excess log-loss at half the best K, in nats per game."""
    cost_of_double: float
    """The excess log-loss at twice the best K, in nats per game."""


class KCurves(Struct, frozen=True):
    """The curves of one pool. The fields are keys of `tune --json`."""

    earlier: KCurve
    """The curve of the training set."""
    later: KCurve
    """The curve of the test set."""
    by_activity: dict[str, KCurve]
    """The curves by the total game count of each game's least active player."""
    known: KCurve | None
    """The curve of the cohort `known` in both sets, if it has `MIN_ADVICE_GAMES` games."""


def compute_k_curves(
    dataset: GameDataset,
    pool_settings: PoolSettings,
    elo_settings: EloSettings,
    player_game_counts: IntArray,
    training_start: int,
    test_start: int,
    progress: ProgressCallback,
) -> KCurves:
    """Replay the single pool in `dataset` with `elo_settings` and each K of `K_CURVE_GRID`.

    `player_game_counts` is indexed by player row. `training_start` and `test_start` are game
    indices, and the games before `training_start` are rated but excluded from the log-loss.
    """
    activity_scorer = _ActivityGroupScorer(player_game_counts, training_start)
    models = {str(k): replace(elo_settings, k=float(k)) for k in K_CURVE_GRID}
    replay_result = replay_dataset(
        dataset,
        build_comparison_configuration(pool_settings, models),
        period_boundaries=(training_start, test_start),
        callbacks=[activity_scorer],
        progress=progress,
    )
    overall = summarize(replay_result.get_windows(training_start))
    known_quality = overall.models[str(K_CURVE_GRID[0])].get("known")
    has_known_curve = known_quality and known_quality.games >= MIN_ADVICE_GAMES
    return KCurves(
        earlier=_compute_k_curve(summarize(replay_result.get_windows(training_start, test_start))),
        later=_compute_k_curve(summarize(replay_result.get_windows(test_start))),
        by_activity={
            label: _compute_k_curve(summarize([sums]))
            for label, sums in activity_scorer.get_calibration_sums().items()
            if sums.games
        },
        known=_compute_k_curve(overall, "known") if has_known_curve else None,
    )


def _compute_k_curve(summary: Summary, cohort: str = "all") -> KCurve:
    qualities = [summary.models[str(k)][cohort] for k in K_CURVE_GRID]
    losses = [quality.log_loss.value for quality in qualities]
    # Select the grid's best K and both neighbours, shifted inward at either end of the grid.
    centre_index = min(max(int(np.argmin(losses)), 1), len(K_CURVE_GRID) - 2)
    start, stop = centre_index - 1, centre_index + 2
    best_k = _interpolate_best_k(K_CURVE_GRID[start:stop], losses[start:stop])

    def compute_excess_loss(k: float) -> float:
        return float(np.interp(np.log(k), np.log(K_CURVE_GRID), losses)) - min(losses)

    near_optimal_k_factors = [
        round(k) for k in _FINE_K_GRID.tolist() if compute_excess_loss(k) <= LOG_LOSS_TOLERANCE
    ] or [round(best_k)]
    return KCurve(
        games=qualities[0].games,
        log_losses=dict(zip(K_CURVE_GRID, losses, strict=True)),
        best=round(best_k, 1),
        as_good=(min(near_optimal_k_factors), max(near_optimal_k_factors)),
        cost_of_half=compute_excess_loss(best_k / 2),
        cost_of_double=compute_excess_loss(best_k * 2),
    )


def _interpolate_best_k(k_factors: tuple[int, ...], losses: list[float]) -> float:
    """Return the K, within `k_factors`' range, that minimizes a parabola fitted in log K."""
    candidates = np.geomspace(k_factors[0], k_factors[-1], 100)
    coefficients = np.polyfit(np.log(k_factors), losses, 2)
    return float(candidates[np.polyval(coefficients, np.log(candidates)).argmin()])


class _ActivityGroupScorer:
    """A `ReplayCallback` that scores each game in the activity group of its least active player.

    Players are split by game count into at most three groups, each with about a third of all
    participations.
    """

    def __init__(self, player_game_counts: IntArray, warm_up_game_count: int) -> None:
        self._player_game_counts, self._warm_up_game_count = player_game_counts, warm_up_game_count
        sorted_counts = np.sort(player_game_counts)
        total = sorted_counts.sum()
        tertile_indices = sorted_counts.cumsum().searchsorted([total / 3, 2 * total / 3])
        self._group_upper_bounds = np.unique([*sorted_counts[tertile_indices], sorted_counts[-1]])
        self._group_scores = [
            ForecastScores(list(map(str, K_CURVE_GRID))) for _ in self._group_upper_bounds
        ]

    def __call__(self, shard: Shard, chunk: GameChunk, result: ApplyResult, end_index: int) -> None:
        if not (batch_context := result.batch_context) or end_index <= self._warm_up_game_count:
            return
        rated_indices = np.flatnonzero(batch_context.game_headers["status"] == GameStatus.RATED)
        player_rows = batch_context.model_input.participant_states["player_row"]
        min_game_counts = np.minimum.reduceat(
            self._player_game_counts.take(player_rows), chunk.games.game_participant_offsets[:-1]
        )
        groups = self._group_upper_bounds.searchsorted(min_game_counts.take(rated_indices))
        for group, group_indices in group_by_label(groups):
            self._group_scores[group].score_games(
                batch_context.model_input,
                rated_indices.take(group_indices),
                batch_context.forecasts,
                True,  # The default for games that do not specify `neutral`.
            )

    def get_calibration_sums(self) -> dict[str, CalibrationSums]:
        """Return the sums of each group, labelled with its range of game counts."""
        count_ranges = pairwise([0, *self._group_upper_bounds.tolist()])
        return {
            f"{low + 1:,} to {high:,} games": scores.to_calibration_sums()
            for (low, high), scores in zip(count_ranges, self._group_scores, strict=True)
        }
