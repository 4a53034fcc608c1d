"""The core of the `replay` command: rate a dataset, and score every model's forecasts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from stream_rater.engine.calibration.windows import describe_learned_features
from stream_rater.engine.config.settings import Configuration
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.pool.pool import Pool
from stream_rater.events.calibration_metric import CalibrationMetric
from stream_rater.events.learned_features import LearnedFeatures
from stream_rater.files.dataset import GameDataset
from stream_rater.files.read_context import InvalidRowHandler
from stream_rater.offline.evaluation.comparison import (
    GLICKO_BASELINE_MODEL,
    ModelComparison,
    compare_models,
    compute_live_log_loss,
    compute_relative_gain,
    get_qualities,
)
from stream_rater.offline.evaluation.feature_tables import build_feature_tables
from stream_rater.offline.evaluation.reference_ratings import FileForecastScorer
from stream_rater.offline.evaluation.tables import (
    MAX_DISPLAYED_POOLS,
    build_comparison_tables,
    build_leaderboard_table,
)
from stream_rater.offline.replay import (
    ReplayCallback,
    ReplayResult,
    create_rejection_callback,
    fraction_to_game_count,
    replay_dataset,
)
from stream_rater.offline.standings import (
    Standing,
    get_leaderboard_rows,
    iter_standings,
    sort_player_rows_by_rating,
)
from stream_rater.progress import ProgressCallback, ignore_progress
from stream_rater.reporting.tables import TextTable

_SKIPPED_STATUS_LABELS = {
    GameStatus.UNRATED: "unrated games",
    GameStatus.REPEATED: "duplicate games",
}


@dataclass(frozen=True)
class Evaluation:
    replay_result: ReplayResult
    scored_windows: list[CalibrationMetric]
    """The calibration windows (sums of forecast scores) after the unscored warm-up games."""
    comparison: ModelComparison
    notes: list[str]

    @property
    def rated_game_count(self) -> int:
        return int(self.replay_result.status_counts[GameStatus.RATED])

    @property
    def pools_by_size(self) -> list[Pool]:
        """The pools that have players, sorted by descending participant count."""
        pools = [pool for pool in self.replay_result.shard.pools.values() if len(pool.players)]
        return sorted(pools, key=lambda pool: -int(pool.players["games"].sum()))

    def iter_all_standings(self) -> Iterator[Standing]:
        for pool in self.pools_by_size:
            yield from iter_standings(pool, sort_player_rows_by_rating(pool))

    def build_tables(
        self, leader_count: int, active_days: int | None = None
    ) -> Iterator[TextTable]:
        """Yield the leaderboards, unless `leader_count` is 0, the comparison and the features."""
        for pool in self.pools_by_size[:MAX_DISPLAYED_POOLS] if leader_count else ():
            yield build_leaderboard_table(pool, leader_count, active_days)
        yield from build_comparison_tables(self.comparison)
        for pool_name, features in islice(self._iter_learned_features(), MAX_DISPLAYED_POOLS):
            yield from build_feature_tables(pool_name, features)

    def _iter_learned_features(self) -> Iterator[tuple[str, LearnedFeatures]]:
        for pool in self.pools_by_size:
            if features := describe_learned_features(pool.models, pool.player_index):
                yield pool.name, features

    def to_json_object(self, leader_count: int, active_days: int | None = None) -> dict[str, Any]:
        """Return the output of `replay --json`, whose keys are public."""
        qualities = get_qualities(self.comparison.overall)
        return {
            "games": self.rated_game_count,
            "log_loss": compute_live_log_loss(self.scored_windows),
            "scored_games": self.comparison.overall.games,
            "model": self.replay_result.shard.configuration.defaults.model,
            # `verdicts` is the public name of the game counts by status.
            "verdicts": {
                status.name.lower(): int(self.replay_result.status_counts[status])
                for status in GameStatus
            },
            # Each model's log-loss reduction from a constant 50% forecast, divided by Glicko's.
            "share_of_glicko_gain": {
                name: compute_relative_gain(quality, qualities.get(GLICKO_BASELINE_MODEL))
                for name, quality in qualities.items()
            },
            "comparison": self.comparison,
            "features": dict(self._iter_learned_features()),
            "leaders": {
                pool.name: list(
                    iter_standings(pool, get_leaderboard_rows(pool, leader_count, active_days))
                )
                for pool in self.pools_by_size
            },
            "notes": self.notes,
        }


def evaluate_models(
    dataset: GameDataset,
    configuration: Configuration,
    *,
    warm_up_fraction: float = 0,
    period_count: int = 1,
    skip_bad_rows: bool = False,
    callbacks: Iterable[ReplayCallback] = (),
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Rate `dataset`, and score the models on the games after the first `warm_up_fraction`.

    The whole dataset, including the warm-up, is split into `period_count` periods of equal game
    counts. No calibration window spans two periods.
    """
    warm_up_game_count = fraction_to_game_count(warm_up_fraction, dataset, "--warm-up")
    invalid_row_handler, file_forecast_scorer = (
        InvalidRowHandler(skip_bad_rows),
        FileForecastScorer(warm_up_game_count),
    )
    replay_result = replay_dataset(
        dataset,
        configuration,
        period_boundaries=[warm_up_game_count, *compute_period_boundaries(dataset, period_count)],
        callbacks=[
            create_rejection_callback(invalid_row_handler, dataset),
            file_forecast_scorer,
            *callbacks,
        ],
        progress=progress,
    )
    skipped_notes = [
        f"skipped {label}: {replay_result.status_counts[status]:,}"
        for status, label in _SKIPPED_STATUS_LABELS.items()
        if replay_result.status_counts[status]
    ]
    scored_windows = replay_result.get_windows(warm_up_game_count)
    comparison = compare_models(scored_windows, file_forecast_scorer.get_calibration_sums())
    notes = dataset.notes + invalid_row_handler.format_notes() + skipped_notes
    return Evaluation(replay_result, scored_windows, comparison, notes)


def compute_period_boundaries(dataset: GameDataset, period_count: int) -> list[int]:
    """Return the `period_count + 1` game indices that split `dataset` into equal periods."""
    return [dataset.game_count * index // period_count for index in range(period_count + 1)]
