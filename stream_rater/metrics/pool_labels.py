"""The quality metrics of all pools, with a bound on the cardinality of their labels."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from stream_rater.engine.calibration.windows import describe_learned_features
from stream_rater.engine.pool.pool import Pool
from stream_rater.events.calibration_metric import CalibrationMetric, CalibrationSums
from stream_rater.events.calibration_summary import sum_windows
from stream_rater.metrics.exposition import Sample, Series
from stream_rater.metrics.quality_metrics import (
    collect_feature_gauges,
    collect_pool_gauges,
    compute_counter_increments,
    create_zero_sums,
)

OVERFLOW_POOL_LABEL = "(other)"
"""The label value shared by all pools that exceed the limits below."""
MAX_UNRESERVED_POOL_LABELS = 20
"""The number of label values that any pool may get, in order of first appearance."""
MAX_POOL_LABELS = 60
"""The total number of label values. Those beyond `MAX_UNRESERVED_POOL_LABELS` are reserved."""
MIN_GAMES_FOR_RESERVED_LABEL = 10_000
"""The game count from which a pool may get a reserved value. A configured pool always may."""
MAX_FEATURE_SERIES = 1024
"""The number of distinct feature series that one pool may export while the process runs.

Senders choose their label values, and the largest effects change, so a limit on each scrape alone
would not bound the series that Prometheus stores.
"""
MAX_PENDING_WINDOWS = 500
"""The number of calibration windows to buffer, because adding each separately is much slower."""


class PoolMetrics:
    def __init__(self, configured_pools: Container[str]) -> None:
        self._configured_pools = configured_pools
        self._labeled_pools: set[str] = set()
        self._feature_series: dict[str, set[Series]] = defaultdict(set)
        """The feature series that each pool has exported."""
        self._counter_values: dict[Series, float] = defaultdict(float)
        self._initialized_keys: set[tuple[str, ...]] = set()
        """The `(pool label, *model names)` tuples whose counters have been created."""
        self._pending_windows: list[tuple[str, CalibrationMetric]] = []

    def record_windows(self, windows: Iterable[CalibrationMetric]) -> None:
        """Add committed calibration windows to the counters, by the next scrape at the latest."""
        for window in windows:
            # `first_game` is a 1-based game number, so this is the pool's game count so far.
            label = self._assign_label(window.pool, window.first_game + window.games - 1)
            self._pending_windows.append((label, window))
        if len(self._pending_windows) >= MAX_PENDING_WINDOWS:
            self._flush_pending_windows()

    def collect_samples(self, pools: Sequence[Pool]) -> Iterator[Sample]:
        """Yield the gauges of those `pools` that have their own label value, and all counters."""
        self._flush_pending_windows()
        if len(self._labeled_pools) < MAX_UNRESERVED_POOL_LABELS:
            # Give the remaining unreserved label values to the largest pools.
            pools = sorted(pools, key=lambda pool: -pool.calibration_windows.closed_game_count)
        for pool in pools:
            label = self._assign_label(pool.name, pool.calibration_windows.closed_game_count)
            if label != OVERFLOW_POOL_LABEL:
                self._initialize_counters(label, tuple(pool.models))
                yield from collect_pool_gauges(pool)
                yield from self._collect_feature_samples(pool)
        yield from self._counter_values.items()

    def _collect_feature_samples(self, pool: Pool) -> Iterator[Sample]:
        if not (features := describe_learned_features(pool.models, pool.player_index)):
            return
        exported_series = self._feature_series[pool.name]
        for series, value in collect_feature_gauges(pool.name, features):
            if len(exported_series) < MAX_FEATURE_SERIES:
                exported_series.add(series)
            if series in exported_series:
                yield series, value

    def _assign_label(self, pool_name: str, game_count: int) -> str:
        """Return the pool's label value: `pool_name` within the limits, else the overflow one."""
        may_use_reserved = (
            game_count >= MIN_GAMES_FOR_RESERVED_LABEL or pool_name in self._configured_pools
        )
        label_limit = MAX_POOL_LABELS if may_use_reserved else MAX_UNRESERVED_POOL_LABELS
        if len(self._labeled_pools) < label_limit:
            self._labeled_pools.add(pool_name)
        return pool_name if pool_name in self._labeled_pools else OVERFLOW_POOL_LABEL

    def _flush_pending_windows(self) -> None:
        groups: dict[tuple[str, tuple[str, ...]], list[CalibrationMetric]] = defaultdict(list)
        for label, window in self._pending_windows:
            groups[label, tuple(window.models)].append(window)
        self._pending_windows = []
        for (label, model_names), windows in groups.items():
            self._initialize_counters(label, model_names)
            self._increment_counters(label, sum_windows(windows))

    def _initialize_counters(self, label: str, model_names: tuple[str, ...]) -> None:
        """Create each series at 0, because `rate()` ignores a counter's first value."""
        if (label, *model_names) not in self._initialized_keys:
            self._initialized_keys.add((label, *model_names))
            self._increment_counters(label, create_zero_sums(model_names))

    def _increment_counters(self, label: str, sums: CalibrationSums) -> None:
        for series, increment in compute_counter_increments(label, sums):
            self._counter_values[series] += increment
