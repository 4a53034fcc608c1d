"""The operational metrics of one worker: readiness, throughput, lag and errors."""

import platform
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata

from prometheus_client import Histogram

from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.pool.pool import Pool
from stream_rater.events.game_finished import GameFinished
from stream_rater.events.rejection import Reason
from stream_rater.kafka.client.throttling import throttle_reporter
from stream_rater.ledger.records import LedgerRecord
from stream_rater.metrics.exposition import MetricFamily, Sample, define_counter, define_gauge
from stream_rater.metrics.input_age import InputAgeTracker
from stream_rater.worker.partition.processor import PartitionProcessor, PartitionState
from stream_rater.worker.stats import CloseReason
from stream_rater.worker.worker import Worker

BUILD_INFO = define_gauge(
    "build_info", "version python", "Always 1. The labels give the package and Python versions."
)
WORKER_READY = define_gauge("ready", "", "1 if `/readyz` returns status 200, otherwise 0.")
SETTINGS_IGNORED = define_gauge(
    "settings_ignored", "", "1 if the ledger's settings override this worker's pools file."
)
WORKER_PARTITIONS = define_gauge("partitions", "state", "Ledger partitions assigned to the worker.")
POOL_HALTED = define_gauge(
    "pool_halted", "pool partition offset", "1 for each ledger entry at which a pool is halted."
)
WORKER_POOLS = define_gauge("pools", "", "Pools in the partitions that the worker is rating.")
WORKER_PLAYERS = define_gauge("players", "", "Players in the pools that the worker is rating.")
PERMANENT_FINGERPRINTS = define_gauge(
    "permanent_fingerprints",
    "",
    "Ids that arrived with `rate_if_late`, in the pools that the worker is rating. "
    "They are never dropped.",
)

GAMES_RECEIVED_TOTAL = define_counter(
    "games_received_total", "", "Records consumed from `game-finished`, valid or not."
)
GAMES_TOTAL = define_counter("games_total", "outcome", "Games that were not rejected, by status.")
GAMES_REJECTED_TOTAL = define_counter(
    "games_rejected_total", "reason", "Games rejected as dead letters."
)
IGNORED_FIELDS_TOTAL = define_counter(
    "ignored_fields_total",
    "resembles",
    "Unknown fields in games, and fields with a malformed entry. The label is that field, the "
    "field of which an unknown one is a near miss, or `none`.",
)
INPUT_EXPIRED_TOTAL = define_counter(
    "input_expired_total", "", "Input records that Kafka deleted before they were consumed."
)

INPUT_LAG_GAMES = define_gauge(
    "input_lag_games", "", "Input records that are not yet in the ledger."
)
INPUT_WAITING_SINCE_TIMESTAMP_SECONDS = define_gauge(
    "input_waiting_since_timestamp_seconds",
    "",
    "Time of the first scrape that observed the oldest unconsumed input record, "
    "or the current time if there is no lag.",
)
LEDGER_LAG_GAMES = define_gauge(
    "ledger_lag_games",
    "partition",
    "Games in the ledger and not yet published, estimated from the size of recent records.",
)
PUBLISHED_UNTIL_TIMESTAMP_SECONDS = define_gauge(
    "published_until_timestamp_seconds",
    "partition",
    "Watermark: every ledger record appended before this time is published.",
)
COMMIT_LATENCY_SECONDS = MetricFamily(
    "histogram",
    "commit_latency_seconds",
    (),
    "Time from a ledger record's timestamp to the acknowledgement of its output.",
)

RECOVERIES_TOTAL = define_counter(
    "recoveries_total", "", "Partition recoveries, after an assignment or an error."
)
RECOVERY_SECONDS_TOTAL = define_counter(
    "recovery_seconds_total", "", "Time spent in partition recoveries."
)
SNAPSHOTS_TOTAL = define_counter("snapshots_total", "", "Snapshots written.")
ERRORS_TOTAL = define_counter("errors_total", "stage", "Failed Kafka operations. Each is retried.")
THROTTLE_SECONDS_TOTAL = define_counter(
    "throttle_seconds_total",
    "request",
    "Delays that brokers imposed for exceeded quotas, summed over the worker's connections.",
)
HISTORY_ERRORS_TOTAL = define_counter(
    "history_errors_total", "", "Failed attempts to write to the history database."
)
HISTORY_RECORDED_UNTIL_TIMESTAMP_SECONDS = define_gauge(
    "history_recorded_until_timestamp_seconds",
    "",
    "Watermark: the last time at which the history database had every published change. "
    "Initially the worker's start time.",
)
HTTP_REQUESTS_REJECTED_TOTAL = define_counter(
    "http_requests_rejected_total",
    "",
    "Requests that got status 503 because queries exceeded their share of the worker's time.",
)
HTTP_CONNECTIONS_CLOSED_TOTAL = define_counter(
    "http_connections_closed_total",
    "reason",
    "HTTP connections that the worker closed at a limit or a timeout.",
)

LATENCY_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_NON_REJECTED_STATUSES = [status for status in GameStatus if status.name not in Reason.__members__]
"""The `outcome` label values. They include `repeated`, the public name of a duplicate."""


@dataclass
class _PartitionProgress:
    publish_watermark: float = field(default_factory=time.time)
    """The time before which every ledger record is published."""
    games_per_record: float = 1.0
    """The mean in the last micro-batch that had games. It converts a lag in records to games."""


class WorkerMetrics:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._build_labels = _get_package_version(), platform.python_version()
        self._status_counts: Counter[int] = Counter()
        self._rejection_counts: Counter[Reason] = Counter()
        self.latency_histogram = Histogram(
            COMMIT_LATENCY_SECONDS.full_name,
            COMMIT_LATENCY_SECONDS.help_text,
            registry=None,
            buckets=LATENCY_BUCKETS_SECONDS,
        )
        self._progress_by_partition: dict[int, _PartitionProgress] = defaultdict(_PartitionProgress)
        self._input_age = InputAgeTracker()

    def record_commit(
        self, partition: int, result: ApplyResult, records: Sequence[LedgerRecord]
    ) -> None:
        """Update the counters after `result`, the output of `records`, has been committed."""
        progress = self._progress_by_partition[partition]
        progress.publish_watermark = records[-1].timestamp_seconds
        if not result.batch_context:
            return
        progress.games_per_record = result.batch_context.games.game_count / len(records)
        for status, game_count in enumerate(result.count_game_statuses().tolist()):
            self._status_counts[status] += game_count
        for rejection in result.rejections:
            self._rejection_counts[rejection.reason] += 1
        now = time.time()
        for record in records:
            self.latency_histogram.observe(max(0.0, now - record.timestamp_seconds))

    def collect_samples(self, pools: Sequence[Pool]) -> Iterator[Sample]:
        """Yield every sample except the histogram's. `pools` are those of the readable shards."""
        worker = self._worker
        yield (BUILD_INFO, self._build_labels), 1
        yield (WORKER_READY, ()), worker.is_ready
        yield (SETTINGS_IGNORED, ()), worker.is_configuration_ignored
        state_counts = Counter(processor.state for processor in worker.processors.values())
        for state in PartitionState:
            yield (WORKER_PARTITIONS, (state.value,)), state_counts[state]
        for partition, processor in worker.processors.items():
            for halt in processor.checkpoint.open_halts:
                yield (POOL_HALTED, (halt.pool, str(partition), str(halt.offset))), 1
        yield (WORKER_POOLS, ()), len(pools)
        yield (WORKER_PLAYERS, ()), sum(pool.player_index.string_count for pool in pools)
        fingerprint_count = sum(len(pool.recent_games.pinned_fingerprints) for pool in pools)
        yield (PERMANENT_FINGERPRINTS, ()), fingerprint_count
        yield from self._collect_game_counts()
        yield from self._collect_input_lag()
        yield from self._collect_ledger_lag()
        yield from self._collect_operation_counts()

    def _collect_game_counts(self) -> Iterator[Sample]:
        stats = self._worker.stats
        yield (GAMES_RECEIVED_TOTAL, ()), stats.received_game_count
        yield (INPUT_EXPIRED_TOTAL, ()), stats.expired_input_count
        for status in _NON_REJECTED_STATUSES:
            yield (GAMES_TOTAL, (status.name.lower(),)), self._status_counts[status]
        for reason in Reason:
            rejected_count = stats.ingest_rejection_counts[reason] + self._rejection_counts[reason]
            yield (GAMES_REJECTED_TOTAL, (reason.value,)), rejected_count
        for field_name in ("", *GameFinished.__struct_fields__):
            ignored_count = stats.ignored_fields.counts_by_expected_name[field_name]
            yield (IGNORED_FIELDS_TOTAL, (field_name or "none",)), ignored_count

    def _collect_input_lag(self) -> Iterator[Sample]:
        consumer = self._worker.ingest_consumer
        lag = consumer.get_lag() if consumer else 0
        yield (INPUT_LAG_GAMES, ()), lag
        oldest_arrival = self._input_age.estimate_oldest_arrival(
            time.time(), self._worker.stats.received_game_count, lag
        )
        yield (INPUT_WAITING_SINCE_TIMESTAMP_SECONDS, ()), oldest_arrival

    def _collect_ledger_lag(self) -> Iterator[Sample]:
        processors = self._worker.processors
        for revoked_partition in self._progress_by_partition.keys() - processors:
            del self._progress_by_partition[revoked_partition]
        for partition, processor in processors.items():
            progress, labels = self._progress_by_partition[partition], (str(partition),)
            if watermark := _get_publish_watermark(processor):
                progress.publish_watermark = watermark
            yield (PUBLISHED_UNTIL_TIMESTAMP_SECONDS, labels), progress.publish_watermark
            game_lag = round(_get_record_lag(processor) * progress.games_per_record)
            yield (LEDGER_LAG_GAMES, labels), game_lag

    def _collect_operation_counts(self) -> Iterator[Sample]:
        stats = self._worker.stats
        yield (RECOVERIES_TOTAL, ()), stats.recovery_count
        yield (RECOVERY_SECONDS_TOTAL, ()), stats.recovery_seconds
        yield (SNAPSHOTS_TOTAL, ()), stats.snapshot_count
        # The public label value `intake` means the ingest consumer.
        yield (ERRORS_TOTAL, ("intake",)), stats.ingest_error_count
        yield (ERRORS_TOTAL, ("publishing",)), stats.processor_error_count
        yield (ERRORS_TOTAL, ("snapshot",)), stats.snapshot_error_count
        for request_kind, seconds in throttle_reporter.seconds_by_request_kind.items():
            yield (THROTTLE_SECONDS_TOTAL, (request_kind,)), seconds
        yield (HTTP_REQUESTS_REJECTED_TOTAL, ()), stats.rejected_query_count
        for reason in CloseReason:
            closed_count = stats.closed_connection_counts[reason]
            yield (HTTP_CONNECTIONS_CLOSED_TOTAL, (reason.value,)), closed_count
        if stats.history_watermark:
            yield (HISTORY_ERRORS_TOTAL, ()), stats.history_error_count
            yield (HISTORY_RECORDED_UNTIL_TIMESTAMP_SECONDS, ()), stats.history_watermark


def _get_publish_watermark(processor: PartitionProcessor) -> float | None:
    """Return the time before which every ledger record is published, or None if it is unknown.

    The time is unknown during an outage, for example. The caller then keeps the previous
    watermark, so the reported lag grows.
    """
    if not processor.readable_shard:
        return None
    oldest_timestamp = (
        processor.oldest_unpublished_timestamp or processor.ledger_buffer.oldest_buffered_timestamp
    )
    if oldest_timestamp:
        return oldest_timestamp
    return None if _get_record_lag(processor) else time.time()


def _get_record_lag(processor: PartitionProcessor) -> int:
    """Return the number of ledger offsets after the checkpoint."""
    return max(0, (processor.ledger_buffer.end_offset or 0) - processor.checkpoint.position.offset)


def _get_package_version() -> str:
    try:
        return metadata.version("stream-rater")
    except metadata.PackageNotFoundError:
        return "uninstalled"
