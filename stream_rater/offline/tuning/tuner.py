"""Tuning of each model's settings per pool, with a chronological training and test split."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from stream_rater.batches.game_batch import NEUTRAL_UNSPECIFIED
from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.string_index import StringIndex
from stream_rater.engine.config.settings import Configuration, PoolSettings
from stream_rater.engine.config.toml_file import FIRST_REVISION
from stream_rater.errors import UserError
from stream_rater.events.calibration_metric import Advice
from stream_rater.events.calibration_summary import Estimate, Quality, summarize
from stream_rater.files.dataset import GameDataset
from stream_rater.files.game_chunk import GameChunk
from stream_rater.files.read_context import InvalidRowHandler
from stream_rater.models.settings import EloSettings, ModelSettings
from stream_rater.offline.evaluation.comparison import SIGNIFICANCE_Z_SCORE, get_qualities
from stream_rater.offline.model_selection import build_comparison_configuration
from stream_rater.offline.replay import (
    ReplayResult,
    create_rejection_callback,
    fraction_to_game_count,
    replay_dataset,
)
from stream_rater.offline.tuning.k_curves import KCurve, KCurves, compute_k_curves
from stream_rater.offline.tuning.parameter_search import (
    ADVANTAGE_PARAMETER,
    SEARCH_SPACES,
    ParameterSearch,
)
from stream_rater.progress import ProgressCallback, ignore_progress

MIN_TUNING_GAMES = 100
MAX_TUNED_POOLS = 12
SELF_TUNING_MODEL = "adaptive"
"""This model learns its parameters online, so it is evaluated, but its settings are not tuned."""
MIN_LARGE_POOL_GAMES = 200_000
"""A pool with at least this many games gets fewer search iterations, because each iteration
replays the training set."""
LARGE_POOL_ITERATION_COUNT = 4
SMALL_POOL_ITERATION_COUNT = 8


class TunedModel(Struct, frozen=True):
    """One model's best settings and their quality. The fields are keys of `tune --json`."""

    settings: ModelSettings
    earlier: Quality
    """The quality on the training set."""
    later: Quality
    """The quality on the test set.

    Its `gains` are the reductions in log-loss relative to the tuned Elo and to `adaptive`.
    """
    later_untuned: Quality
    """The quality of the default settings on the test set."""


class PoolTuning(Struct, frozen=True):
    """The tuning results of one pool. The fields are keys of `tune --json`."""

    models: dict[str, TunedModel]
    choice: str
    """The live model: `adaptive`, unless another is significantly better on the test set."""
    k: KCurves
    """The log-loss of Elo as a function of its K factor."""
    advice: Advice | None
    """The measured skill drift per game and the recommended K factor."""


@dataclass(frozen=True)
class TuningResult:
    pools: dict[str, PoolTuning]
    configuration: Configuration
    """The input configuration, with the next revision and the tuned models."""
    notes: list[str]


class _DatasetSplit(NamedTuple):
    """The game indices that separate the warm-up, the training set and the test set."""

    training_start: int
    test_start: int


def tune_models(
    dataset: GameDataset,
    configuration: Configuration,
    *,
    warm_up_fraction: float = 0.1,
    test_fraction: float = 1 / 3,
    skip_bad_rows: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> TuningResult:
    """Tune every model of `SEARCH_SPACES` on each of the largest pools of `dataset`.

    The first `warm_up_fraction` of a pool's games is rated but not evaluated, the last
    `test_fraction` is the test set, and the rest is the training set. Raises `UserError` if there
    are too few games.
    """
    if not (test_fraction > 0 and warm_up_fraction + test_fraction < 1):
        raise UserError("--later must be above 0, and its sum with --warm-up must be below 1")
    notes, invalid_row_handler = dataset.notes.copy(), InvalidRowHandler(skip_bad_rows)
    tunings, tuned_pool_settings = {}, {}
    for pool_name, pool_dataset in _iter_pool_datasets(dataset, notes):
        split = _DatasetSplit(
            fraction_to_game_count(warm_up_fraction, pool_dataset, "--warm-up"),
            fraction_to_game_count(1 - test_fraction, pool_dataset, "--later"),
        )
        pool_settings = configuration.get_pool_settings(pool_name)
        tuning = _tune_pool(
            pool_name, pool_dataset, pool_settings, split, invalid_row_handler, progress
        )
        tunings[pool_name] = tuning
        tuned_pool_settings[pool_name] = _apply_tuning(pool_settings, tuning)
    tuned_configuration = replace(
        configuration,
        revision=max(FIRST_REVISION, configuration.revision + 1),
        pools=configuration.pools | tuned_pool_settings,
    )
    return TuningResult(tunings, tuned_configuration, notes + invalid_row_handler.format_notes())


def _iter_pool_datasets(
    dataset: GameDataset, notes: list[str]
) -> Iterator[tuple[str, GameDataset]]:
    """Yield the name and the rated games of each pool to tune, the largest first.

    Appends to `notes` if any pool is skipped.
    """
    pool_index, game_counts = StringIndex(), Counter[int]()
    for chunk in dataset:
        chunk_counts = np.bincount(
            pool_index.get_or_insert(chunk.games.pool_names), chunk.games.game_attributes["rated"]
        )
        game_counts.update(dict(enumerate(map(int, chunk_counts))))
    pool_rows = [
        pool_row
        for pool_row, game_count in game_counts.most_common(MAX_TUNED_POOLS)
        if game_count >= MIN_TUNING_GAMES
    ]
    if not pool_rows:
        raise UserError(
            f"no pool has the {MIN_TUNING_GAMES} games that tuning needs; "
            "--pool NAME merges all pools into one"
        )
    if skipped_count := pool_index.string_count - len(pool_rows):
        notes.append(
            f"pools not tuned: {skipped_count:,}; the limit is the {MAX_TUNED_POOLS} largest "
            f"pools with at least {MIN_TUNING_GAMES} games"
        )
    needs_filter = pool_index.string_count > 1 or game_counts.total() != dataset.game_count
    for pool_name in map(pool_index.strings.get_string, pool_rows):
        yield pool_name, _filter_rated_games(dataset, pool_name) if needs_filter else dataset


def _filter_rated_games(dataset: GameDataset, pool_name: str) -> GameDataset:
    pool_hash = StringArray.from_strings([pool_name]).compute_hashes()

    def filter_chunk(chunk: GameChunk) -> GameChunk:
        is_in_pool = chunk.games.pool_names.compute_hashes() == pool_hash
        return chunk.take(np.flatnonzero(is_in_pool & chunk.games.game_attributes["rated"]))

    return GameDataset(map(filter_chunk, dataset), dataset.file_names)


def _tune_pool(
    pool_name: str,
    dataset: GameDataset,
    pool_settings: PoolSettings,
    split: _DatasetSplit,
    invalid_row_handler: InvalidRowHandler,
    progress: ProgressCallback,
) -> PoolTuning:
    def label_progress(task: str) -> ProgressCallback:
        return lambda _, completed, total: progress(f"{pool_name}: {task}", completed, total)

    # 1. Search for each model's settings on the training set.
    tuned_settings = {SELF_TUNING_MODEL: pool_settings.models[SELF_TUNING_MODEL]}
    tuned_settings |= _search_settings(dataset, pool_settings, split, label_progress("searching"))

    # 2. Evaluate the tuned and the default settings on both sets.
    default_settings = {
        f"{name} untuned": space.default_settings for name, space in SEARCH_SPACES.items()
    }
    replay_result = replay_dataset(
        dataset,
        build_comparison_configuration(pool_settings, tuned_settings | default_settings),
        period_boundaries=split,
        callbacks=[create_rejection_callback(invalid_row_handler, dataset)],
        progress=label_progress("scoring"),
    )
    training_qualities = _compute_qualities(replay_result, split.training_start, split.test_start)
    test_qualities = _compute_qualities(replay_result, split.test_start, dataset.game_count)
    models = {
        name: TunedModel(
            settings,
            earlier=training_qualities[name],
            later=test_qualities[name],
            later_untuned=test_qualities.get(f"{name} untuned", test_qualities[name]),
        )
        for name, settings in tuned_settings.items()
    }

    # 3. Measure the sensitivity of the tuned Elo to its K factor.
    elo_settings = tuned_settings["elo"]
    assert isinstance(elo_settings, EloSettings)
    k_curves = compute_k_curves(
        dataset,
        pool_settings,
        elo_settings,
        replay_result.shard.pools[pool_name].players["games"],
        split.training_start,
        split.test_start,
        label_progress("comparing K factors"),
    )
    advice = _build_advice(replay_result.get_windows()[-1].advice, k_curves.known)
    return PoolTuning(models, _select_live_model(models), k_curves, advice)


def _build_advice(estimated_advice: Advice | None, known_curve: KCurve | None) -> Advice | None:
    """Return `estimated_advice` with the measured best K, which a live pool can only estimate."""
    if not (estimated_advice and known_curve):
        return None
    k = known_curve.best
    return replace(estimated_advice, k=k, k_floor=min(estimated_advice.k_floor, k))


def _search_settings(
    dataset: GameDataset,
    pool_settings: PoolSettings,
    split: _DatasetSplit,
    progress: ProgressCallback,
) -> dict[str, ModelSettings]:
    """Return each model's settings with the lowest log-loss found on the training set."""
    # Tune the first side's advantage only if some game has one. A game that does not specify
    # `neutral` takes the pool's setting.
    non_neutral_values = [False] if pool_settings.neutral else [False, NEUTRAL_UNSPECIFIED]
    has_non_neutral_games = any(
        np.isin(chunk.games.game_attributes["neutral"], non_neutral_values).any()
        for chunk in dataset
    )
    extra_parameters = [ADVANTAGE_PARAMETER] if has_non_neutral_games else []
    searches = {
        name: ParameterSearch(space._replace(parameters=[*space.parameters, *extra_parameters]))
        for name, space in SEARCH_SPACES.items()
    }
    is_large_pool = dataset.game_count >= MIN_LARGE_POOL_GAMES
    iteration_count = LARGE_POOL_ITERATION_COUNT if is_large_pool else SMALL_POOL_ITERATION_COUNT
    for iteration in range(iteration_count):
        progress("", iteration, iteration_count)
        candidates_by_model = {
            name: {
                f"{name} {index}": settings
                for index, settings in enumerate(search.propose_candidates())
            }
            for name, search in searches.items()
        }
        all_candidates = {
            label: settings
            for candidates in candidates_by_model.values()
            for label, settings in candidates.items()
        }
        replay_result = replay_dataset(
            dataset,
            build_comparison_configuration(pool_settings, all_candidates),
            period_boundaries=split,
            max_game_count=split.test_start,
        )
        qualities = _compute_qualities(replay_result, split.training_start, split.test_start)
        for name, search in searches.items():
            search.record_losses(
                [qualities[label].log_loss.value for label in candidates_by_model[name]]
            )
    return {name: search.best_settings for name, search in searches.items()}


def _compute_qualities(replay_result: ReplayResult, start: int, stop: int) -> dict[str, Quality]:
    """Return each model's quality on the games from index `start` to `stop`."""
    if not (summary := summarize(replay_result.get_windows(start, stop))).games:
        raise UserError("the training or test set has no games; change --warm-up or --later")
    return get_qualities(summary)


def _select_live_model(models: Mapping[str, TunedModel]) -> str:
    """Return the best model on the test set, or `adaptive` if that model's gain over `adaptive`
    is not significant.
    """
    best_name = min(models, key=lambda name: models[name].later.log_loss.value)
    gain = models[best_name].later.gains.get(SELF_TUNING_MODEL, Estimate(0, None))
    # `error` is the standard error of the log-loss reduction, or None if it is unknown.
    is_significant = gain.error and gain.value > SIGNIFICANCE_Z_SCORE * gain.error
    return best_name if is_significant else SELF_TUNING_MODEL


def _apply_tuning(pool_settings: PoolSettings, tuning: PoolTuning) -> PoolSettings:
    tuned_settings = {name: model.settings for name, model in tuning.models.items()}
    return replace(pool_settings, model=tuning.choice, models=pool_settings.models | tuned_settings)
