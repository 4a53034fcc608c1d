"""`FeatureState`, which owns a pool's feature tables, grows them and exports them."""

import copy
import threading
from collections.abc import Callable

import numpy as np

from stream_rater.batches.game_features import (
    MAX_FEATURE_PLAYERS,
)
from stream_rater.columnar.allocation import allocate_zeros, ensure_capacity
from stream_rater.columnar.hash_index import build_hash_index, ensure_index_capacity
from stream_rater.jit.array_types import IntArray, StructuredArray
from stream_rater.jit.decorators import bind_signature
from stream_rater.models.features.game_state import NO_FEATURES, FeatureInput
from stream_rater.models.features.gradient_arrays import (
    compute_gradient_width,
)
from stream_rater.models.features.parameters import PRIORS
from stream_rater.models.features.rate_games import rate_games_with_features
from stream_rater.models.features.tables import (
    MAX_KEYS,
    MAX_PARAMETERS,
    OFFSET_DTYPE,
    PARAMETER_DTYPE,
    PLAYER_DTYPE,
    POOL_PARAMETER_COUNT,
    TERM_DTYPE,
    TOTALS_DTYPE,
    FeatureTables,
    create_workspace,
)
from stream_rater.models.features.vocabulary import MAX_TERMS_PER_GAME
from stream_rater.models.kernels.rate_team_games import KernelCall

_BOUND_KERNEL: Callable[..., int] = bind_signature(rate_games_with_features)
_thread_state = threading.local()


class FeatureState:
    """What the adaptive model has learned in one pool from its games' features."""

    def __init__(self, stored_tables: dict[str, StructuredArray]) -> None:
        """Take ownership of `stored_tables`, from `create_empty_tables` or `export_state`."""
        terms, offsets = stored_tables["terms"], stored_tables["offsets"]
        parameters: StructuredArray = np.zeros(MAX_PARAMETERS, PARAMETER_DTYPE)
        parameters[: len(stored_tables["parameters"])] = stored_tables["parameters"]
        self.tables = FeatureTables(
            **stored_tables | {"parameters": parameters},
            term_slots=build_hash_index(terms["key"].copy()),
            offset_slots=build_hash_index(offsets["key"].copy()),
        )
        self._is_preview = False

    def rate_games(self, call: KernelCall, features: FeatureInput | None) -> int:
        """Rate a prefix of `call.game_indices`, up to the first game that has too many players."""
        if not hasattr(_thread_state, "workspace"):
            _thread_state.workspace = create_workspace()
        game_indices, model_input = call.game_indices, call.model_input
        while len(game_indices):
            rated_count = _BOUND_KERNEL(
                *call._replace(game_indices=game_indices),
                self.tables,
                _thread_state.workspace,
                features or NO_FEATURES,
                self._is_preview,
            )
            self._reserve_parameters()
            if len(game_indices := game_indices[rated_count:]):
                side_range = model_input.side_offsets[game_indices[0] : game_indices[0] + 2]
                start, stop = model_input.participant_offsets[side_range].tolist()
                if stop - start > MAX_FEATURE_PLAYERS:
                    break
                self._reserve_game(stop - start)
        return len(call.game_indices) - len(game_indices)

    def create_preview(self, player_rows: IntArray) -> FeatureState:
        """Return a state with copies of `player_rows`, whose games leave this one unchanged.

        A negative row is a player without a rating.
        """
        preview, is_rated = copy.copy(self), player_rows >= 0
        copies = {}
        for name in ("players", "skill_gradients"):
            table = getattr(self.tables, name)
            copies[name] = np.zeros((len(player_rows), *table.shape[1:]), table.dtype)
            copies[name][is_rated] = table[player_rows[is_rated]]
        preview.tables, preview._is_preview = self.tables._replace(**copies), True
        return preview

    def reset_skills(self, player_rows: IntArray) -> None:
        """Forget how stats have moved these players' skills, which a command has replaced."""
        self.tables.skill_gradients[player_rows] = 0
        for field in PLAYER_DTYPE.names or ():
            if field not in ("key", "game_count"):
                self.tables.players[field][player_rows] = 0

    def erase_players(self, player_rows: IntArray) -> None:
        """Zero these players' rows and offsets."""
        offsets = self.tables.offsets[: self.tables.totals[0]["offsets"]]
        is_erased = np.isin(offsets["player_key"], self.tables.players["key"][player_rows])
        for field in ("player_key", "value_key", "game_count", "effect"):
            offsets[field][is_erased] = 0
        self.tables.skill_gradients[player_rows] = self.tables.players[player_rows] = 0

    def export_state(self, player_count: int) -> dict[str, StructuredArray]:
        """Return the stored tables without copying them, with the first `player_count` players."""
        tables, totals = self.tables, self.tables.totals[0]
        return {
            "totals": tables.totals,
            "terms": tables.terms[: totals["terms"]],
            "parameters": tables.parameters[: totals["parameters"]],
            "covariance_reduction": tables.covariance_reduction,
            "players": tables.players[:player_count],
            "skill_gradients": tables.skill_gradients[:player_count],
            "offsets": tables.offsets[: totals["offsets"]],
        }

    def reserve_players(self, player_count: int) -> None:
        self.tables = self.tables._replace(
            players=ensure_capacity(self.tables.players, player_count),
            skill_gradients=ensure_capacity(self.tables.skill_gradients, player_count),
        )

    def _reserve_game(self, participant_count: int) -> None:
        """Grow the tables so that they have room for all that one game can add."""
        tables, totals = self.tables, self.tables.totals[0]
        term_count = int(totals["terms"]) + MAX_TERMS_PER_GAME
        offset_count = int(totals["offsets"]) + participant_count * MAX_KEYS
        self.tables = tables._replace(
            terms=ensure_capacity(tables.terms, term_count),
            term_slots=ensure_index_capacity(tables.term_slots, term_count),
            offsets=ensure_capacity(tables.offsets, offset_count),
            offset_slots=ensure_index_capacity(tables.offset_slots, offset_count),
        )

    def _reserve_parameters(self) -> None:
        tables, parameter_count = self.tables, int(self.tables.totals[0]["parameters"])
        if parameter_count > len(tables.covariance_reduction):
            width = compute_gradient_width(parameter_count)
            self.tables = tables._replace(
                covariance_reduction=_pad_matrix(tables.covariance_reduction, width, width),
                skill_gradients=_pad_matrix(tables.skill_gradients, len(tables.players), width),
            )


def create_empty_tables() -> dict[str, StructuredArray]:
    totals, width = np.zeros(1, TOTALS_DTYPE), compute_gradient_width(POOL_PARAMETER_COUNT)
    totals["parameters"] = POOL_PARAMETER_COUNT
    parameters = np.zeros(POOL_PARAMETER_COUNT, PARAMETER_DTYPE)
    parameters["kind"] = np.arange(POOL_PARAMETER_COUNT)
    parameters["mean"] = PRIORS[:POOL_PARAMETER_COUNT, 0]
    return {
        "totals": totals,
        "terms": np.zeros(0, TERM_DTYPE),
        "parameters": parameters,
        "covariance_reduction": np.zeros((width, width)),
        "players": np.zeros(0, PLAYER_DTYPE),
        "skill_gradients": np.zeros((0, width), np.float32),
        "offsets": np.zeros(0, OFFSET_DTYPE),
    }


def _pad_matrix(matrix: StructuredArray, row_count: int, column_count: int) -> StructuredArray:
    padded_matrix = allocate_zeros((row_count, column_count), matrix.dtype)
    padded_matrix[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded_matrix
