"""The public Python API: the service's state machine in-process, without a broker."""

import uuid
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_event_decoder import IgnoredField
from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.string_index import NOT_FOUND
from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.calibration.draw_model import compute_draw_probabilities
from stream_rater.engine.calibration.windows import describe_learned_features
from stream_rater.engine.config.toml_file import read_configuration_or_default
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.queries.prediction import (
    ResultProbabilities,
    preview_rating_updates,
    reject_malformed_features,
    split_expected_score,
)
from stream_rater.engine.shard import Shard
from stream_rater.errors import UserError
from stream_rater.events.calibration_summary import Summary, summarize
from stream_rater.events.game_finished import GameFinished
from stream_rater.events.learned_features import LearnedFeatures
from stream_rater.events.rating_changed import RatingChanged
from stream_rater.events.rejection import Rejection
from stream_rater.events.timestamps import mark_as_explicit, to_datetime
from stream_rater.files.loader import load_dataset
from stream_rater.files.options import FileOptions
from stream_rater.files.read_context import InvalidRowHandler
from stream_rater.offline.model_selection import select_models
from stream_rater.offline.replay import create_rejection_callback
from stream_rater.offline.standings import Standing, iter_standings, sort_player_rows_by_rating

PlayerId = str | int

_MAX_POOLS_IN_MESSAGE = 20


class InconsistentStateError(RuntimeError):
    """An earlier update of a `Rater` was interrupted, so its ratings are invalid.

    It is not a `UserError`, which callers catch in order to skip a game and continue.
    """


class Rater:
    """An in-memory set of pools that computes the same ratings as the service.

    >>> rater = Rater(model="elo")
    >>> changes = rater.rate([{"players": ["ana", "bo"], "result": "1-0"}])
    >>> [(row.player, row.rating) for row in rater.table()]
    [('ana', 1516.0), ('bo', 1484.0)]
    >>> round(rater.predict("ana", "bo"), 3)
    0.546

    The `pool` argument of a method is optional while there is at most one pool.

    If an exception such as `MemoryError` or `KeyboardInterrupt` interrupts an update, every later
    call raises `InconsistentStateError`. A malformed or rejected game does not have this effect.
    """

    def __init__(self, model: str | None = None, pools: Path | str | None = None) -> None:
        """Load the pool settings from the TOML file `pools`. `model` overrides the live model."""
        configuration = read_configuration_or_default(Path(pools) if pools else None)
        self._shard: Shard | None = Shard(select_models(configuration, model))
        """None permanently after an exception has interrupted an update."""

    @property
    def pools(self) -> list[str]:
        """The names of the pools."""
        return list(self._get_shard().pools)

    def rate(self, games: Iterable[GameFinished | Mapping[str, Any]]) -> list[RatingChanged]:
        """Rate `games` in order, and return the rating changes.

        In a mapping, `game_id` and `finished_at` are optional. If a game is malformed, `UserError`
        is raised and no game is rated. If a game is rejected, for example because another game has
        its id, `UserError` is raised after the other games are rated.
        """
        result = self._apply_games(_build_game_batch(games))
        _raise_first_rejection(result.rejections)
        return [event for changes in result.change_batches for event in changes.to_events()]

    def rate_files(self, *paths: Path | str, options: FileOptions | None = None) -> list[str]:
        """Rate game files as `replay` does, and return the notes on how they were read."""
        dataset = load_dataset(paths, options)
        invalid_row_handler = InvalidRowHandler(bool(options and options.skip_bad_rows))
        handle_rejections = create_rejection_callback(invalid_row_handler, dataset)
        for end_index, chunk in dataset.iter_chunks(()):
            result = self._apply_games(chunk.games)
            handle_rejections(self._get_shard(), chunk, result, end_index)
        return dataset.notes + invalid_row_handler.format_notes()

    def predict(
        self,
        first: PlayerId | Sequence[PlayerId],
        second: PlayerId | Sequence[PlayerId],
        *,
        pool: str | None = None,
        neutral: bool | None = None,
        context: Mapping[str, Any] | None = None,
        attributes: Mapping[Any, Mapping[str, Any]] | None = None,
        parties: Sequence[Sequence[PlayerId]] | None = None,
    ) -> float:
        """Return the expected score of `first` against `second`, as of the pool's last game.

        A win scores 1, a draw 0.5 and a loss 0. A side is a player or a team. An unknown id is
        treated as a new player. `context`, `attributes` and `parties` are as in a game, except that
        a malformed one raises `UserError`.
        """
        pool_state = self._get_pool(pool)
        last_game_at = to_datetime(max(pool_state.players["last_game_at"], default=0))
        game = {
            "teams": [_to_team(first), _to_team(second)],
            "result": "1/2-1/2",  # A draw, as a placeholder: the forecast ignores the result.
            "neutral": neutral,
            "finished_at": mark_as_explicit(last_game_at),
            "context": context,
            "attributes": attributes,
            "parties": parties,
        }
        ignored_field_counts = Counter[IgnoredField]()
        games = _build_game_batch([game], ignored_field_counts)
        reject_malformed_features(ignored_field_counts)
        _, forecasts = preview_rating_updates(pool_state, games)
        return float(forecasts[0])

    def predict_probabilities(
        self,
        first: PlayerId | Sequence[PlayerId],
        second: PlayerId | Sequence[PlayerId],
        *,
        pool: str | None = None,
        neutral: bool | None = None,
        context: Mapping[str, Any] | None = None,
        attributes: Mapping[Any, Mapping[str, Any]] | None = None,
        parties: Sequence[Sequence[PlayerId]] | None = None,
    ) -> ResultProbabilities:
        """Return the probabilities of a win, a draw and a loss for `first`. See `predict`."""
        expected_score = self.predict(
            first, second, pool=pool, neutral=neutral,
            context=context, attributes=attributes, parties=parties,
        )  # fmt: skip
        draw_parameter = self._get_pool(pool).calibration_windows.draw_parameter
        draw_probabilities = compute_draw_probabilities(np.array([expected_score]), draw_parameter)
        return split_expected_score(expected_score, float(draw_probabilities[0]))

    def table(self, pool: str | None = None) -> list[Standing]:
        """Return every player, highest rating first, as a list that pandas and polars accept."""
        pool_state = self._get_pool(pool)
        return list(iter_standings(pool_state, sort_player_rows_by_rating(pool_state)))

    def rating(self, player: PlayerId, pool: str | None = None) -> float:
        """Return the rating of `player`. Raises `KeyError` if the player has no games."""
        pool_state = self._get_pool(pool)
        player_row = pool_state.player_index.find_rows(StringArray.from_strings([str(player)]))[0]
        if player_row == NOT_FOUND:
            raise KeyError(player)
        return next(iter_standings(pool_state, np.array([player_row]))).rating

    def scores(self, pool: str | None = None) -> Summary:
        """Return each model's prediction quality on the pool's games so far."""
        return summarize([self._get_pool(pool).calibration_windows.get_total_sums()])

    def describe_features(self, pool: str | None = None) -> LearnedFeatures | None:
        """Return what was learned about `stats`, `context`, `attributes` and `parties`, if any."""
        rated_pool = self._get_pool(pool)
        return describe_learned_features(rated_pool.models, rated_pool.player_index)

    def _apply_games(self, games: GameBatch) -> ApplyResult:
        """Apply `games` to the shard, and discard the shard if any exception interrupts that.

        A partially applied batch is already in the deduplication window, so a retry would drop its
        games as duplicates without rating them.
        """
        try:
            return self._get_shard().apply_entry(games)
        except BaseException:
            self._shard = None
            raise

    def _get_shard(self) -> Shard:
        if self._shard is None:
            raise InconsistentStateError(
                "an exception interrupted an earlier call of rate() or rate_files(), so the "
                "ratings are incomplete; create a new Rater and rate all games again"
            )
        return self._shard

    def _get_pool(self, name: str | None) -> Pool:
        """Return the named pool. For None, return the only pool, or an empty one if none exists."""
        shard = self._get_shard()
        if name is None and not shard.pools:
            return Pool("default", shard.configuration.get_pool_settings("default"))
        if name is None and len(shard.pools) == 1:
            return next(iter(shard.pools.values()))
        if name not in shard.pools:
            valid_names = ", ".join(map(repr, self.pools[:_MAX_POOLS_IN_MESSAGE]))
            raise UserError(f"`pool` is {name!r}, but must be one of {valid_names}")
        return shard.pools[name]


def _build_game_batch(
    games: Iterable[GameFinished | Mapping[str, Any]],
    ignored_field_counts: Counter[IgnoredField] | None = None,
) -> GameBatch:
    """Convert `games` to a batch via JSON, so that the service's own decoder validates them."""
    now = datetime.now(UTC)
    events = (
        {"game_id": uuid.uuid4().hex, "finished_at": now, **game}
        if isinstance(game, Mapping)
        else game
        for game in games
    )
    batch, rejections = decode_games(
        list(map(_JSON_ENCODER.encode, events)), now, ignored_field_counts=ignored_field_counts
    )
    _raise_first_rejection(rejections)
    return batch


def _raise_first_rejection(rejections: Sequence[Rejection]) -> None:
    if rejections:
        raise UserError(f"game {rejections[0].input_index}: {rejections[0].message}")


def _to_team(side: PlayerId | Sequence[PlayerId]) -> list[PlayerId]:
    return list(side) if isinstance(side, Iterable) and not isinstance(side, str) else [side]


def _to_builtin(value: object) -> object:
    """Convert a data frame's value (a NumPy scalar or array, or a pandas timestamp) for JSON."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise UserError(f"a game has a value of the unsupported type {type(value).__name__}")


_JSON_ENCODER = msgspec.json.Encoder(enc_hook=_to_builtin)
