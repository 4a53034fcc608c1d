"""One pool: a set of players who are rated against each other."""

from functools import partial

import numpy as np

from stream_rater.batches.game_batch import GameBatch
from stream_rater.columnar.allocation import ensure_capacity
from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.string_index import StringIndex
from stream_rater.engine.calibration.windows import CalibrationWindows, find_advice_model
from stream_rater.engine.config.settings import PoolSettings
from stream_rater.engine.entries import CommandEntry
from stream_rater.engine.pool.batch_context import BatchContext
from stream_rater.engine.pool.command_results import CommandResults
from stream_rater.engine.pool.components import (
    Component,
    StateTables,
    export_components,
    restore_components,
)
from stream_rater.engine.pool.exclusions import Exclusions
from stream_rater.engine.pool.leaderboard_index import LeaderboardCache
from stream_rater.engine.pool.players import (
    PLAYER_DTYPE,
    apply_rating_updates,
    load_participant_states,
)
from stream_rater.engine.pool.rebuild_buffer import RebuildBuffer
from stream_rater.engine.pool.recent_games import RecentGames
from stream_rater.engine.pool.season_archive import SeasonArchive
from stream_rater.engine.pool.validation import (
    validate_calibration,
    validate_command_results,
    validate_feature_state,
    validate_fingerprints,
    validate_model,
    validate_player_ids,
    validate_rebuild_buffer,
    validate_recent_games,
    validate_seasons,
)
from stream_rater.events.calibration_metric import CalibrationMetric
from stream_rater.jit.array_types import FloatArray, HashArray, IntArray, StructuredArray
from stream_rater.models.kernels.rating_scale import flag_outliers
from stream_rater.models.model import Model
from stream_rater.models.settings import AdaptiveSettings

MIN_PARALLEL_GAMES = 1000
"""Below this number of games, submitting the models to threads costs more than it saves."""


class Pool:
    """The players, models and other state of one pool, and the procedure that rates its games."""

    def __init__(self, name: str, settings: PoolSettings) -> None:
        self.name = name
        self.settings = settings
        self.player_index = StringIndex()
        self.recent_games = RecentGames()
        self.exclusions = Exclusions()
        self.season_archive = SeasonArchive()
        self.command_results = CommandResults()
        self.leaderboard_cache = LeaderboardCache()
        self.rebuild_buffer: RebuildBuffer | None = None
        """None unless a rebuild is in progress."""
        self.models = {
            model_name: Model(model_settings, settings)
            for model_name, model_settings in settings.get_enabled_models().items()
        }
        """The live model, followed by the shadow models."""
        self.calibration_windows = CalibrationWindows(self.models)
        self._players = np.zeros(0, PLAYER_DTYPE)

    @property
    def live_model_name(self) -> str:
        return self.settings.model

    @property
    def players(self) -> StructuredArray:
        """The player table, with one `PLAYER_DTYPE` row for each id in `player_index`."""
        # A rebuilt pool shares the live pool's index, which grows without a call of `add_players`.
        self._ensure_player_capacity()
        return self._players[: self.player_index.string_count]

    @property
    def provisional_thresholds(self) -> tuple[int, float]:
        return self.settings.provisional_games, self.settings.provisional_deviation

    def rate_games(self, context: BatchContext, game_indices: IntArray) -> list[CalibrationMetric]:
        """Classify and rate the games at `game_indices` in order, with `context` as the output.

        Returns the metrics of the calibration windows that these games have filled.
        """
        metrics: list[CalibrationMetric] = []
        context.reserve_forecasts(len(self.models))
        self.exclusions.flag_excluded_games(context, game_indices)
        pending_indices = game_indices
        # An iteration ends early when the calibration window or the deduplication window is full.
        while len(pending_indices):
            capacity = self.calibration_windows.remaining_capacity
            classified_count, rated_indices, participant_indices, rating_deltas = (
                self.recent_games.classify_and_insert(
                    context.game_headers, pending_indices[:capacity], self.settings.remembered_games
                )
            )
            self._rate_classified_games(context, rated_indices, participant_indices, rating_deltas)
            if len(rated_indices) == capacity:
                metrics += self.close_calibration_window()
            pending_indices = pending_indices[classified_count:]
        if self.rebuild_buffer:
            self.buffer_entry(context.get_accepted_games(game_indices))
        return metrics

    def _rate_classified_games(
        self,
        context: BatchContext,
        game_indices: IntArray,
        participant_indices: IntArray,
        rating_deltas: StructuredArray,
    ) -> None:
        """Rate games that have the status `RATED`, and fill in their `rating_deltas`."""
        model_input, game_headers = context.model_input, context.game_headers
        player_rows = self.add_players(
            context.games.player_ids, context.player_hashes, participant_indices
        )
        load_participant_states(
            self._players, game_headers, game_indices, player_rows, model_input.participant_states
        )
        self._run_models(context, game_indices, participant_indices)
        apply_rating_updates(
            self._players,
            self.provisional_thresholds,
            context.first_sequence_number,
            game_headers,
            game_indices,
            model_input.participant_states,
            context.rating_updates,
            context.change_rows,
            rating_deltas,
        )
        self.leaderboard_cache.record_updated_players(player_rows)
        self.calibration_windows.score_games(
            model_input, game_indices, context.forecasts, self.settings.neutral
        )

    def _run_models(
        self, context: BatchContext, game_indices: IntArray, participant_indices: IntArray
    ) -> None:
        live_model, *shadow_models = self.models.values()
        model_input, executor = context.model_input, context.executor
        features = context.feature_input
        advice_model = find_advice_model(self.models)
        advice_updates = context.rating_updates
        if advice_model and advice_model is not live_model:
            advice_updates = np.empty_like(advice_updates)

        def run_shadow_model(model: Model, forecasts: FloatArray) -> None:
            if model is advice_model:
                model.rate_games(model_input, game_indices, advice_updates, forecasts, features)
            else:
                model.rate_games_as_shadow(model_input, game_indices, forecasts, features)

        map_models = executor.map if executor and len(game_indices) >= MIN_PARALLEL_GAMES else map
        shadow_calls = map_models(run_shadow_model, shadow_models, context.forecasts[1:])
        live_model.rate_games(
            model_input, game_indices, context.rating_updates, context.forecasts[0], features
        )
        list(shadow_calls)  # Runs the shadow models, or waits for their threads.
        if advice_model:
            self.calibration_windows.record_rating_updates(
                model_input, participant_indices, advice_updates
            )

    def add_players(
        self,
        player_ids: StringArray,
        hashes: HashArray | None = None,
        indices: IntArray | None = None,
    ) -> IntArray:
        """Return the row of each player, adding zeroed rows to the pool and its models for new ids.

        `indices` selects some of `player_ids`; the default is all. `hashes` are those of all
        `player_ids`, if the caller has computed them already.
        """
        player_rows = self.player_index.get_or_insert_selected(
            player_ids,
            player_ids.compute_hashes() if hashes is None else hashes,
            np.arange(player_ids.string_count) if indices is None else indices,
        )
        self._ensure_player_capacity()
        return player_rows

    def _ensure_player_capacity(self) -> None:
        if self.player_index.string_count > len(self._players):
            self._players = ensure_capacity(self._players, self.player_index.string_count)
            for model in self.models.values():
                model.reserve_players(len(self._players))

    def close_calibration_window(self) -> list[CalibrationMetric]:
        """Close the open calibration window, and return its metric if it has any games."""
        return self.calibration_windows.close_window(
            self.name, self.models, self.players, self.player_index, self.settings.initial_rating
        )

    def apply_settings(self, settings: PoolSettings) -> None:
        """Switch to `settings`, and cancel any rebuild in progress.

        A new model starts from the published ratings. The caller must first close the calibration
        window, or its metric is lost.
        """
        rated_rows = self.players["known"].nonzero()[0]  # The players who have a rating.
        models = {}
        for name, model_settings in settings.get_enabled_models().items():
            model = self.models.get(name)
            if model and type(model.settings) is type(model_settings):
                model.apply_settings(model_settings, settings)
            else:
                model = Model(model_settings, settings)
                model.reserve_players(len(self._players))
                players = self.players
                fields = ("rating", "deviation", "peak", "fixed")
                model.set_ratings(rated_rows, *(players[field][rated_rows] for field in fields))
                excluded_rows = self._find_bots_and_outliers()
                model.record_import(len(rated_rows) - len(excluded_rows), excluded_rows)
            models[name] = model
        self.settings, self.models, self.rebuild_buffer = settings, models, None
        # This resets the calibration sums if the list of models has changed.
        self.close_calibration_window()

    def record_import(self, imported_count: int) -> None:
        """Apply `follow_imports` in every model, after `imported_count` ratings are published."""
        excluded_rows = self._find_bots_and_outliers()
        for model in self.models.values():
            model.record_import(imported_count, excluded_rows)

    def _find_bots_and_outliers(self) -> IntArray:
        """Return the rows of the rated players who are not part of the pool's mean rating."""
        players = self.players
        is_excluded = players["fixed"] & players["known"]
        human_rows = np.flatnonzero(players["known"] & ~is_excluded)
        is_excluded[human_rows] = flag_outliers(players["rating"][human_rows])
        return np.flatnonzero(is_excluded)

    def buffer_entry(self, entry: GameBatch | CommandEntry) -> None:
        """Buffer `entry` for the rebuild in progress, or cancel the rebuild on overflow."""
        assert self.rebuild_buffer
        # The flag is off in the entries of release 0.1.0, which must replay with its limit.
        self.rebuild_buffer.buffer_entry(entry, counts_bytes=self.recent_games.keeps_fingerprints)
        if self.rebuild_buffer.has_overflowed:
            self.rebuild_buffer = None

    def switch_to_rebuilt_pool(self, rebuilt_pool: Pool) -> None:
        """Adopt the settings, the models and the rating state of `rebuilt_pool`.

        Each player keeps their published rating and `version` (their count of rating changes), so
        that their next change continues from the last one. The caller must first close the
        calibration window, or its metric is lost.
        """
        # The stored field `changed_in_turn` is the sequence number of the player's last change.
        for field in ("rating", "deviation", "version", "changed_in_turn", "forgotten"):
            rebuilt_pool.players[field] = self.players[field]
        self.settings, self.models = rebuilt_pool.settings, rebuilt_pool.models
        self.rebuild_buffer = None
        self.recent_games.prepare_replacement(
            rebuilt_pool.recent_games, self.settings.remembered_games
        )
        self.restore_rating_state(rebuilt_pool.export_rating_state())
        # This resets the calibration sums if the list of models has changed.
        self.close_calibration_window()

    def list_components(self) -> list[Component]:
        """Return the pool's state, except its name and settings, as components in stored order.

        Export, restore, validation and rebuild all iterate over this list, so new state needs only
        an entry here. The entries are valid until the pool next changes.

        The component names are stored, so some differ from the attribute names: `memory` is
        `recent_games`, `bars` is `exclusions`, `roster` is `player_index`, `answers` is
        `command_results` and `staging` is `rebuild_buffer`.
        """
        return [
            Component("players", self._export_players, self._restore_players, is_rebuilt=True),
            Component(
                "memory",
                self.recent_games.export_state,
                self.recent_games.restore_state,
                validate_recent_games,
                is_rebuilt=True,
            ),
            Component(
                "bars", self.exclusions.export_state, self.exclusions.restore_state, is_rebuilt=True
            ),
            *(
                Component(
                    f"model {name}",
                    partial(model.export_state, self.player_index.string_count),
                    model.restore_state,
                    partial(validate_model, model),
                    is_rebuilt=True,
                )
                for name, model in self.models.items()
            ),
            *(
                Component(
                    f"features {name}",
                    partial(model.export_features, self.player_index.string_count),
                    model.restore_features,
                    validate_feature_state,
                    is_rebuilt=True,
                    is_optional=True,
                )
                for name, model in self.models.items()
                if isinstance(model.settings, AdaptiveSettings)
            ),
            Component(
                "roster",
                self.player_index.export_state,
                self._restore_player_ids,
                validate_player_ids,
            ),
            Component(
                "calibration",
                self.calibration_windows.export_state,
                self.calibration_windows.restore_state,
                partial(validate_calibration, self.calibration_windows),
            ),
            Component(
                "seasons",
                self.season_archive.export_state,
                self.season_archive.restore_state,
                validate_seasons,
                is_optional=True,
            ),
            Component(
                "answers",
                self.command_results.export_state,
                self.command_results.restore_state,
                validate_command_results,
                is_optional=True,
            ),
            Component(
                "staging",
                self._export_rebuild_buffer,
                self._restore_rebuild_buffer,
                validate_rebuild_buffer,
                is_optional=True,
            ),
            Component(
                "fingerprints",
                self.recent_games.export_fingerprints,
                self.recent_games.restore_fingerprints,
                validate_fingerprints,
                is_optional=True,
            ),
        ]

    def list_rebuilt_components(self) -> list[Component]:
        """Return the components that a rebuild replaces."""
        return [component for component in self.list_components() if component.is_rebuilt]

    def export_state(self) -> StateTables:
        """Return the tables of all components, for a snapshot."""
        return export_components(self.list_components())

    def export_rating_state(self) -> StateTables:
        """Return the tables of the components that a rebuild replaces."""
        return export_components(self.list_rebuilt_components())

    def restore_state(self, state: StateTables) -> None:
        """Restore all components from `state`, which may omit the optional ones."""
        restore_components(self.list_components(), state)

    def restore_rating_state(self, state: StateTables) -> None:
        """Restore the components that a rebuild replaces from `state`."""
        restore_components(self.list_rebuilt_components(), state)

    def _export_players(self) -> dict[str, StructuredArray]:
        return {"rows": self.players}

    def _restore_players(self, tables: dict[str, StructuredArray]) -> None:
        self._players = tables["rows"]

    def _restore_player_ids(self, tables: dict[str, StructuredArray]) -> None:
        self.player_index = StringIndex(StringArray.from_tables(tables))

    def _export_rebuild_buffer(self) -> dict[str, StructuredArray]:
        return self.rebuild_buffer.export_state() if self.rebuild_buffer else {}

    def _restore_rebuild_buffer(self, tables: dict[str, StructuredArray]) -> None:
        self.rebuild_buffer = RebuildBuffer.from_state(tables)
