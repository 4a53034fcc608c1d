"""`Model`, through which a pool rates games with one algorithm and reads the resulting state."""

import copy
import threading
from typing import Any

import numpy as np

from stream_rater.batches.game_features import MAX_FEATURE_PLAYERS
from stream_rater.columnar.allocation import ensure_capacity
from stream_rater.events.learned_features import LearnedFeatures
from stream_rater.jit.array_types import FloatArray, IntArray, StructuredArray
from stream_rater.jit.decorators import bind_signature, kernel
from stream_rater.models import elo, glicko, glicko2
from stream_rater.models.adaptive import algorithm as adaptive
from stream_rater.models.adaptive.anchor_outliers import (
    reweight_after_command,
    shift_anchor_ratings_equally,
)
from stream_rater.models.adaptive.diagnostics import compute_skill_ratings, describe_parameters
from stream_rater.models.features.diagnostics import describe_features
from stream_rater.models.features.feature_state import FeatureState, create_empty_tables
from stream_rater.models.features.game_state import FeatureInput
from stream_rater.models.kernels.interface import ESTABLISHED_DEVIATION, RatingAlgorithm
from stream_rater.models.kernels.model_input import MAX_FULLY_PAIRED_SIDES, ModelInput
from stream_rater.models.kernels.participant_update import ModelTables
from stream_rater.models.kernels.rate_duels import rate_duels
from stream_rater.models.kernels.rate_team_games import (
    KernelCall,
    create_team_dtype,
    rate_team_games,
)
from stream_rater.models.kernels.rating_scale import (
    RATING_SCALE_DTYPE,
    apply_rating_rules,
    build_floor_table,
    initialize_published_rating,
    record_imported_ratings,
    set_published_rating,
)
from stream_rater.models.settings import (
    AdaptiveSettings,
    EloSettings,
    Glicko2Settings,
    GlickoSettings,
    ModelSettings,
    RatingRules,
)

RATING_UPDATE_DTYPE = np.dtype(
    [
        ("before", "f8"),  # `before` and `after` are published ratings, after any lower limit.
        ("after", "f8"),
        ("deviation", "f8"),
        # The expected and the actual score of the participant's side, averaged over its opponents.
        ("expected", "f8"),
        ("score", "f8"),
    ]
)
# Each module defines `PLAYER_STATE_DTYPE`, `create_algorithm`, and `INTERMEDIATE_VALUE_DTYPE`.
_ALGORITHM_MODULES: dict[type, Any] = {
    AdaptiveSettings: adaptive,
    EloSettings: elo,
    GlickoSettings: glicko,
    Glicko2Settings: glicko2,
}
# `bind_signature` fixes the argument types, so each algorithm needs its own pair of bound kernels.
_KERNELS = {
    module: (bind_signature(rate_duels), bind_signature(rate_team_games))
    for module in _ALGORITHM_MODULES.values()
}


class _ScratchBuffers(threading.local):
    """The temporary arrays of one thread, shared by all pools that the thread rates."""

    def __init__(self) -> None:
        self.teams = {
            module: np.zeros(
                MAX_FULLY_PAIRED_SIDES, create_team_dtype(module.INTERMEDIATE_VALUE_DTYPE)
            )
            for module in _ALGORITHM_MODULES.values()
        }
        self.updates = np.zeros(0, RATING_UPDATE_DTYPE)

    def reserve_teams(self, module: Any, side_count: int) -> StructuredArray:
        self.teams[module] = ensure_capacity(self.teams[module], side_count)
        return self.teams[module]


_scratch = _ScratchBuffers()


class Model:
    """The state of one rating algorithm in one pool.

    Snapshots store the state as the tables `rows` (one row per player), `ladder` (the rating
    scale) and, for the adaptive algorithm only, `pool` (the learned parameters and the anchor).
    """

    _algorithm: RatingAlgorithm
    _kernel_tables: ModelTables
    feature_state: FeatureState | None = None
    """None until the adaptive algorithm rates a game with features."""

    def __init__(self, settings: ModelSettings, rules: RatingRules) -> None:
        self.settings, self.rules = settings, rules
        self._module = _ALGORITHM_MODULES[type(settings)]
        tables = {
            "rows": np.zeros(0, self._module.PLAYER_STATE_DTYPE),
            "ladder": np.zeros(1, RATING_SCALE_DTYPE),
        }
        tables["ladder"]["imported_mean"] = np.nan
        if isinstance(settings, AdaptiveSettings):
            tables["pool"] = adaptive.get_initial_pool_state(settings).copy()
        self.restore_state(tables)

    def apply_settings(self, settings: ModelSettings, rules: RatingRules) -> None:
        """Switch to `settings`, which must be for the same algorithm, and keep the state."""
        self.settings, self.rules = settings, rules
        self.restore_state(self._tables)

    def reserve_players(self, player_count: int) -> None:
        """Grow the player table to at least `player_count` rows."""
        self._tables["rows"] = ensure_capacity(self._tables["rows"], player_count)
        self._kernel_tables = self._kernel_tables._replace(player_states=self._tables["rows"])
        if self.feature_state:
            self.feature_state.reserve_players(len(self._tables["rows"]))

    def rate_games(
        self,
        model_input: ModelInput,
        game_indices: IntArray,
        updates: StructuredArray,
        forecasts: FloatArray,
        features: FeatureInput | None = None,
    ) -> None:
        """Forecast each game in `game_indices`, then update the state from its result.

        Writes a row of `updates` for each participant, and the first side's expected score to
        `forecasts` for each pair. Every array must be contiguous. `features` is per batch.
        """
        if features and self._module is adaptive and not self.feature_state:
            # The state begins at a game, and not at a batch, so that batching has no effect.
            has_features = features.offsets[game_indices + 1] > features.offsets[game_indices]
            if has_features.any():
                plain_indices, game_indices = np.split(game_indices, [has_features.argmax()])
                self._rate_without_features(model_input, plain_indices, updates, forecasts)
                self.restore_features(create_empty_tables())
        if not self.feature_state:
            self._rate_without_features(model_input, game_indices, updates, forecasts)
            return
        while len(game_indices):
            tables, teams = (
                self._kernel_tables,
                _scratch.reserve_teams(adaptive, MAX_FEATURE_PLAYERS),
            )
            call = KernelCall(
                self._algorithm, tables, teams, model_input, game_indices, updates, forecasts
            )
            game_indices = game_indices[self.feature_state.rate_games(call, features) :]
            if len(game_indices):  # The next game has too many players to have features.
                self._rate_without_features(model_input, game_indices[:1], updates, forecasts)
                game_indices = game_indices[1:]

    def _rate_without_features(
        self,
        model_input: ModelInput,
        game_indices: IntArray,
        updates: StructuredArray,
        forecasts: FloatArray,
    ) -> None:
        duel_kernel, team_kernel = _KERNELS[self._module]
        algorithm, tables = self._algorithm, self._kernel_tables
        # Each kernel stops at the first game that it cannot rate, so the two alternate.
        while True:
            rated_count = duel_kernel(
                algorithm, tables, model_input, game_indices, updates, forecasts
            )
            if rated_count == len(game_indices):
                return
            game_indices = game_indices[rated_count:]
            start, stop = model_input.side_offsets[game_indices[0] : game_indices[0] + 2].tolist()
            teams = _scratch.reserve_teams(self._module, stop - start)
            rated_count = team_kernel(
                algorithm, tables, teams, model_input, game_indices, updates, forecasts
            )
            game_indices = game_indices[rated_count:]

    def rate_games_as_shadow(
        self,
        model_input: ModelInput,
        game_indices: IntArray,
        forecasts: FloatArray,
        features: FeatureInput | None,
    ) -> None:
        """Call `rate_games` and discard the updates, which a shadow model does not publish."""
        _scratch.updates = ensure_capacity(_scratch.updates, len(model_input.participants))
        self.rate_games(model_input, game_indices, _scratch.updates, forecasts, features)

    def preview_games(
        self,
        model_input: ModelInput,
        game_indices: IntArray,
        updates: StructuredArray,
        forecasts: FloatArray,
        features: FeatureInput | None = None,
    ) -> None:
        """Rate each game as `rate_games` does, but on a separate copy of the current state.

        A participant with `is_new` needs no valid `player_row`. Stats are ignored.
        """
        states = model_input.participant_states.copy()
        model_input = model_input._replace(participant_states=states)
        has_rating, original_rows = ~states["is_new"], states["player_row"].copy()
        states["player_row"] = np.arange(len(states))
        players = np.zeros(len(states), self._module.PLAYER_STATE_DTYPE)
        feature_state = self.feature_state and self.feature_state.create_preview(
            np.where(has_rating, original_rows, -1)
        )
        features = features if feature_state else None  # A pool's first features have no effect.
        for game_index in game_indices.tolist():
            side_range = model_input.side_offsets[[game_index, game_index + 1]]
            participant_indices = np.arange(*model_input.participant_offsets[side_range])
            rated_indices = participant_indices[has_rating[participant_indices]]
            players[participant_indices] = 0
            players[rated_indices] = self._tables["rows"][original_rows[rated_indices]]
            table_copies = {name: table.copy() for name, table in self.export_state(0).items()}
            model_copy = copy.copy(self)
            model_copy.restore_state(table_copies | {"rows": players})
            model_copy.feature_state = feature_state
            model_copy.rate_games(model_input, np.array([game_index]), updates, forecasts, features)

    def set_ratings(
        self,
        rows: IntArray,
        ratings: FloatArray,
        deviations: FloatArray,
        peaks: FloatArray,
        is_fixed: StructuredArray | bool = False,
    ) -> None:
        """Reset the players in `rows` to these published ratings. `is_fixed` is true for a bot.

        A NaN deviation selects the newcomer deviation. A deviation of 0, which Elo publishes,
        selects `ESTABLISHED_DEVIATION`. Any other deviation below 1 is raised to 1.
        """
        rating_deltas = ratings - self._tables["rows"]["rating"][rows]
        self._reset_players(rows, ratings, deviations, peaks)
        self._reweight_players(rows, rating_deltas, is_fixed)

    def set_season_ratings(
        self, rows: IntArray, ratings: FloatArray, deviations: FloatArray, peaks: FloatArray
    ) -> None:
        """Like `set_ratings`, for a soft reset of all players, which makes nobody an outlier."""
        if "pool" not in self._tables:
            self._reset_players(rows, ratings, deviations, peaks)
            return
        with shift_anchor_ratings_equally(self._tables["pool"][0], self._tables["rows"], rows):
            self._reset_players(rows, ratings, deviations, peaks)

    def _reset_players(
        self, rows: IntArray, ratings: FloatArray, deviations: FloatArray, peaks: FloatArray
    ) -> None:
        deviations = np.where(deviations == 0, ESTABLISHED_DEVIATION, np.maximum(deviations, 1.0))
        columns = (np.array(column, float) for column in (ratings, deviations, peaks))
        _set_ratings(self._algorithm, self._kernel_tables, np.array(rows, np.int64), *columns)
        if self.feature_state:
            self.feature_state.reset_skills(rows)

    def _reweight_players(
        self, rows: IntArray, rating_deltas: FloatArray, is_fixed: StructuredArray | bool
    ) -> None:
        if "pool" in self._tables:
            reweight_after_command(
                self._tables["pool"],
                self._tables["ladder"],
                self._tables["rows"],
                np.array(rows, np.int64),
                np.array(rating_deltas, float),
                np.full(len(rows), is_fixed),
            )

    def record_import(self, imported_count: int, excluded_rows: IntArray) -> None:
        """Count imported ratings for `follow_imports`, whose mean omits `excluded_rows`."""
        rating_scale = self._kernel_tables.rating_scale[0]
        excluded_ratings = self._tables["rows"]["rating"][excluded_rows]
        record_imported_ratings(rating_scale, imported_count, excluded_ratings)
        apply_rating_rules(rating_scale, self.rules)

    def shift_ratings(
        self, rows: IntArray, rating_deltas: FloatArray, is_fixed: StructuredArray | bool = False
    ) -> None:
        """Add `rating_deltas` to the ratings of the distinct `rows`. Deviations are unchanged."""
        _shift_ratings(
            self._algorithm,
            self._kernel_tables,
            np.array(rows, np.int64),
            np.array(rating_deltas, float),
        )
        self._reweight_players(rows, rating_deltas, is_fixed)

    def get_published_ratings(self, rows: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the ratings and the deviations as of each player's last change."""
        return self._tables["rows"]["rating"][rows], self.compute_idle_deviations(rows, 0.0)

    def compute_idle_deviations(self, rows: IntArray, idle_days: FloatArray | float) -> FloatArray:
        """Return the deviations of the players in `rows` after `idle_days` without a game."""
        idle_days = np.maximum(idle_days, 0.0)
        return self._algorithm.compute_idle_deviations(self._tables["rows"], rows, idle_days)

    def compute_newcomer_deviation(self) -> float:
        """Return a new player's deviation in points, from the settings and not from learned state.

        The player is added to a new model with the same settings, so this model is unchanged.
        """
        model, rows = Model(self.settings, self.rules), np.zeros(1, np.int64)
        ratings = np.full(1, self.rules.initial_rating)
        model.reserve_players(1)
        model.set_ratings(rows, ratings, np.full(1, np.nan), ratings)
        return float(model.get_published_ratings(rows)[1][0])

    def get_skill_ratings(self, rows: IntArray) -> FloatArray:
        """Return the skill estimates in points. Except in `adaptive`, they equal the ratings."""
        if "pool" in self._tables:
            return compute_skill_ratings(self._tables["pool"][0], self._tables["rows"][rows])
        return self._tables["rows"]["rating"][rows]

    def get_learned_parameters(self) -> dict[str, float]:
        """Return the learned parameters by public name. Only `adaptive` has any."""
        return describe_parameters(self._tables["pool"][0]) if "pool" in self._tables else {}

    def describe_features(self) -> LearnedFeatures | None:
        """Return what the model has learned from features, or None if it has used none."""
        if not self.feature_state:
            return None
        return describe_features(self.feature_state.export_state(0), self._tables["pool"][0])

    def export_features(self, player_count: int) -> dict[str, StructuredArray]:
        return self.feature_state.export_state(player_count) if self.feature_state else {}

    def restore_features(self, tables: dict[str, StructuredArray]) -> None:
        self.feature_state = FeatureState(tables)
        self.feature_state.reserve_players(len(self._tables["rows"]))

    @property
    def newcomer_rating(self) -> float:
        """The initial published rating of a new player who has no prior rating."""
        return float(self._kernel_tables.rating_scale[0]["entry"])  # `entry` is its stored name.

    def export_state(self, player_count: int) -> dict[str, StructuredArray]:
        """Return the state tables without copying them, with the first `player_count` players."""
        return self._tables | {"rows": self._tables["rows"][:player_count]}

    def restore_state(self, tables: dict[str, StructuredArray]) -> None:
        """Replace the state with `tables` from `export_state`, without copying them."""
        self._tables, rating_scale = dict(tables), tables["ladder"]
        # The bound kernels do not check the dtypes of their arguments.
        assert tables["rows"].dtype == self._module.PLAYER_STATE_DTYPE
        apply_rating_rules(rating_scale[0], self.rules)
        floors = build_floor_table(self.rules.floor, self.rules.earned_floors)
        self._kernel_tables = ModelTables(rating_scale, floors, tables["rows"])
        state_arguments = (tables["pool"], rating_scale) if "pool" in tables else ()
        self._algorithm = self._module.create_algorithm(self.settings, *state_arguments)


@kernel
def _set_ratings(
    algorithm: RatingAlgorithm,
    tables: ModelTables,
    rows: IntArray,
    ratings: FloatArray,
    deviations: FloatArray,
    peaks: FloatArray,
) -> None:
    algorithm.update_pool_means()
    for index, row in enumerate(rows):
        player = tables.player_states[row]
        initialize_published_rating(tables.rating_scale[0], player, ratings[index], peaks[index])
        algorithm.initialize_from_rating(player, deviations[index])


@kernel
def _shift_ratings(
    algorithm: RatingAlgorithm, tables: ModelTables, rows: IntArray, rating_deltas: FloatArray
) -> None:
    for index, row in enumerate(rows):
        player = tables.player_states[row]
        previous_rating = player.rating
        set_published_rating(tables.rating_scale[0], player, previous_rating + rating_deltas[index])
        algorithm.shift_skill(player, player.rating - previous_rating)
