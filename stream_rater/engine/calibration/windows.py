"""A pool's forecast scores: those of the open calibration window, and the sums of closed ones.

To score a game is to measure the error of each model's forecast of it, such as the log-loss.
"""

from collections.abc import Iterable, Mapping
from itertools import compress

import numpy as np
from msgspec.structs import asdict

from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.string_index import NOT_FOUND, StringIndex
from stream_rater.engine.calibration.draw_model import create_draw_sums, get_draw_parameter
from stream_rater.engine.calibration.forecast_scores import (
    MIN_TIMESTAMP,
    ForecastScores,
    add_draw_columns,
    compute_activity_stats,
    estimate_draw_sums,
)
from stream_rater.engine.calibration.k_factor import (
    add_rating_updates,
    compute_k_factor_advice,
    create_update_sums,
)
from stream_rater.engine.calibration.population import compute_population
from stream_rater.events.calibration_metric import (
    Advice,
    CalibrationMetric,
    CalibrationSums,
    Population,
)
from stream_rater.events.learned_features import LearnedFeatures, select_largest_effects
from stream_rater.events.timestamps import to_datetime
from stream_rater.jit.array_types import FloatArray, IntArray, StructuredArray
from stream_rater.models.kernels.model_input import ModelInput
from stream_rater.models.model import Model
from stream_rater.models.settings import AdaptiveSettings

GAMES_PER_WINDOW = 10_000
"""A window closes when the pool's rated game count reaches a multiple of this, or at a tick."""
GAMES_PER_FEATURE_REPORT = 100
"""After a pool's first games, its metrics list the learned features once in this many games.

Describing them can take milliseconds, and a tick can close a window in thousands of pools.
"""


class CalibrationWindows:
    """The scores of a pool's models, accumulated over consecutive windows of rated games.

    A block is the games between two multiples of `GAMES_PER_WINDOW`. A tick (a ledger entry with
    the current time) also closes the open window, so a block can consist of several windows.
    """

    def __init__(self, model_names: Iterable[str]) -> None:
        self.closed_game_count = 0
        """The number of games in all closed windows."""
        self.open_game_count = 0
        """The number of games in the open window."""
        self._latest_game_at = MIN_TIMESTAMP
        self._reset_scores(tuple(model_names), create_draw_sums())

    def _reset_scores(self, model_names: tuple[str, ...], draw_sums: FloatArray) -> None:
        self._open_scores = ForecastScores(model_names, draw_sums)
        self._update_sums = create_update_sums()
        self._closed_sums: FloatArray = np.zeros((0, *self._open_scores.sums.shape))
        """Up to three rows: the latest block, the block before it, and all older blocks."""

    @property
    def remaining_capacity(self) -> int:
        """The number of further games after which the open window must be closed."""
        return GAMES_PER_WINDOW - (self.closed_game_count + self.open_game_count) % GAMES_PER_WINDOW

    @property
    def draw_parameter(self) -> float:
        """The learned parameter of `draw_model`. It is kept when the list of models changes."""
        return get_draw_parameter(self._open_scores.draw_sums)

    def score_games(
        self,
        model_input: ModelInput,
        game_indices: IntArray,
        forecasts: FloatArray,
        default_neutral: bool,
    ) -> None:
        """Add rated games to the open window. See `ForecastScores.score_games`."""
        self.open_game_count += len(game_indices)
        latest_game_at = self._open_scores.score_games(
            model_input, game_indices, forecasts, default_neutral
        )
        self._latest_game_at = max(self._latest_game_at, latest_game_at)

    def record_rating_updates(
        self, model_input: ModelInput, participant_indices: IntArray, updates: StructuredArray
    ) -> None:
        """Add the `updates` by the model of `find_advice_model` to the evidence for the advice."""
        add_rating_updates(
            participant_indices, model_input.participant_states, updates, self._update_sums
        )

    def close_window(
        self,
        pool_name: str,
        models: Mapping[str, Model],
        players: StructuredArray,
        player_index: StringIndex,
        initial_rating: float,
    ) -> list[CalibrationMetric]:
        """Close the open window, and return its metric, or an empty list if it has no games.

        The next window scores `models`. If their names have changed, all sums are reset.
        """
        metrics = []
        if self.open_game_count:
            metrics.append(
                self.build_metric(pool_name, models, players, player_index, initial_rating)
            )
            self._merge_open_window()
        if (model_names := tuple(models)) != self._open_scores.model_names:
            self._reset_scores(model_names, self._open_scores.draw_sums)
        return metrics

    def build_metric(
        self,
        pool_name: str,
        models: Mapping[str, Model],
        players: StructuredArray,
        player_index: StringIndex,
        initial_rating: float,
    ) -> CalibrationMetric:
        """Return the metric of the open window, without closing it."""
        learned_parameters = collect_learned_parameters(models)
        features = (
            describe_learned_features(models, player_index)
            if self._is_feature_report_due()
            else None
        )
        return CalibrationMetric(
            pool=pool_name,
            first_game=self.closed_game_count + 1,
            until=to_datetime(self._latest_game_at),
            live=self._open_scores.model_names[0],
            population=self.get_population(players, initial_rating),
            learned=learned_parameters,
            advice=self.get_k_factor_advice(learned_parameters),
            draw_parameter=self.draw_parameter,
            features=select_largest_effects(features) if features else None,
            **asdict(self._open_scores.to_calibration_sums()),
        )

    def _is_feature_report_due(self) -> bool:
        report_count, game_count = divmod(self.closed_game_count, GAMES_PER_FEATURE_REPORT)
        return not report_count or game_count + self.open_game_count >= GAMES_PER_FEATURE_REPORT

    def get_population(self, players: StructuredArray, initial_rating: float) -> Population:
        """Return the statistics of `players`, with activity as of the latest scored game."""
        # Before the first game, subtracting days from `MIN_TIMESTAMP` itself would overflow.
        now_microseconds = max(self._latest_game_at, MIN_TIMESTAMP // 2)
        return compute_population(players, now_microseconds, initial_rating)

    def get_k_factor_advice(self, learned_parameters: dict[str, dict[str, float]]) -> Advice | None:
        """Return the recommended Elo K factor (the maximum rating delta of a game), or None.

        It is derived from the drift (the rate at which skills change) that the first model in
        `learned_parameters` has learned.
        """
        for model_name, parameters in learned_parameters.items():
            model_index = self._open_scores.model_names.index(model_name)
            activity = compute_activity_stats(self._sum_recent_blocks(), model_index)
            return compute_k_factor_advice(parameters, activity, self._update_sums)
        return None

    def get_total_sums(self) -> CalibrationSums:
        """Return the sums of all games since the list of models last changed."""
        total_sums = self._open_scores.sums + self._closed_sums.sum(axis=0)
        return self._open_scores.to_calibration_sums(total_sums)

    def get_recent_sums(self) -> CalibrationSums:
        """Return the part of `get_total_sums` that is in the latest two blocks."""
        return self._open_scores.to_calibration_sums(self._sum_recent_blocks())

    def _sum_recent_blocks(self) -> FloatArray:
        # An open window that starts a new block is itself the latest block.
        starts_block = self.open_game_count and not self.closed_game_count % GAMES_PER_WINDOW
        closed_block_count = 1 if starts_block else 2
        return sum(self._closed_sums[:closed_block_count], self._open_scores.sums)

    def _merge_open_window(self) -> None:
        """Move the sums and the game count of the open window to the closed ones."""
        open_sums, closed_sums = self._open_scores.sums, self._closed_sums
        if len(closed_sums) and self.closed_game_count % GAMES_PER_WINDOW:
            closed_sums[0] += open_sums
        else:
            older_sums = [closed_sums[1:].sum(axis=0)] if len(closed_sums) > 1 else []
            self._closed_sums = np.array([open_sums, *closed_sums[:1], *older_sums])
        open_sums.fill(0)
        self.closed_game_count += self.open_game_count
        self.open_game_count = 0

    def export_state(self) -> dict[str, StructuredArray]:
        counts = np.array([self.closed_game_count, self.open_game_count, self._latest_game_at])
        return {
            "counts": counts,
            "window": self._open_scores.sums,
            "closed": self._closed_sums,
            "draws": self._open_scores.draw_sums,
            "updates": self._update_sums,
        }

    def restore_state(self, tables: dict[str, StructuredArray]) -> None:
        has_draw_sums, tables = "draws" in tables, upgrade_calibration_tables(tables)
        counts = tables["counts"].tolist()
        self.closed_game_count, self.open_game_count, self._latest_game_at = counts
        self._open_scores.sums, self._closed_sums = tables["window"], tables["closed"]
        self._update_sums = tables["updates"]
        self._open_scores.draw_sums = (
            tables["draws"] if has_draw_sums else estimate_draw_sums(self._sum_recent_blocks())
        )


def upgrade_calibration_tables(tables: dict[str, StructuredArray]) -> dict[str, StructuredArray]:
    """Return `tables` with zeros in the tables and columns that an earlier release lacks."""
    if "draws" in tables:
        return tables
    new_tables = {"draws": create_draw_sums(), "updates": create_update_sums()}
    widened_tables = {name: add_draw_columns(tables[name]) for name in ("window", "closed")}
    return tables | new_tables | widened_tables


def describe_learned_features(
    models: Mapping[str, Model], player_index: StringIndex
) -> LearnedFeatures | None:
    """Return the features of the first of `models` that has learned from any, or None.

    Omits a key or a stat that is named after a player, because the metrics need no token.
    """
    features = next(filter(None, (model.describe_features() for model in models.values())), None)
    if features:
        names = [item.key for item in features.keys] + [item.stat for item in features.stats]
        rows = player_index.find_rows(StringArray.from_strings(names))
        player_ids = set(compress(names, rows != NOT_FOUND))
        features.keys = [item for item in features.keys if item.key not in player_ids]
        features.stats = [item for item in features.stats if item.stat not in player_ids]
    return features


def find_advice_model(models: Mapping[str, Model]) -> Model | None:
    """Return the model from which the recommended K factor is derived: the first adaptive one."""
    for model in models.values():
        if isinstance(model.settings, AdaptiveSettings):
            return model
    return None


def collect_learned_parameters(models: Mapping[str, Model]) -> dict[str, dict[str, float]]:
    """Return the learned parameters by model name, omitting models that learn none."""
    return {
        name: parameters
        for name, model in models.items()
        if (parameters := model.get_learned_parameters())
    }
