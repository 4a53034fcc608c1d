"""The counters that a worker's components update and its metrics report."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

from stream_rater.engine.apply_result import ApplyResult
from stream_rater.events.rejection import Reason
from stream_rater.ledger.records import LedgerRecord
from stream_rater.worker.ignored_fields import IgnoredFieldTracker

PublishCallback = Callable[[int, ApplyResult, Sequence[LedgerRecord]], None]


class CloseReason(StrEnum):
    """The limit for which the HTTP server closed a connection. The values are metric labels."""

    CONNECTION_LIMIT = auto()
    MEMORY_LIMIT = auto()
    REQUEST_TIMEOUT = auto()
    RESPONSE_TIMEOUT = auto()
    IDLE_TIMEOUT = auto()


@dataclass
class WorkerStats:
    received_game_count: int = 0
    """Records of the games topic that were written to the ledger or to the dead letter topic."""
    ingest_rejection_counts: Counter[Reason] = field(default_factory=Counter)
    ignored_fields: IgnoredFieldTracker = field(default_factory=IgnoredFieldTracker)
    expired_input_count: int = 0
    """Input offsets that Kafka deleted before they were consumed. For a partition with no
    committed offset, all deleted offsets are counted."""
    ingest_error_count: int = 0
    recovery_count: int = 0
    recovery_seconds: float = 0.0
    """The total duration of the completed recoveries."""
    processor_error_count: int = 0
    """Errors of the partition processors and their publish callbacks, during recovery too."""
    snapshot_count: int = 0
    active_snapshot_count: int = 0
    """Snapshots that are being written. `snapshot_count` counts the committed ones."""
    snapshot_error_count: int = 0
    history_error_count: int = 0
    history_watermark: float | None = None
    """Every change published before this timestamp is in the database. None if history is off.
    Until the sink process first reports its progress, this is the worker's start time."""
    rejected_query_count: int = 0
    """HTTP requests that got status 503 because they exceeded the query budget."""
    closed_connection_counts: Counter[CloseReason] = field(default_factory=Counter)
    publish_callbacks: list[PublishCallback] = field(default_factory=list)
    """Called with the partition, the result and the records of each fully committed micro-batch.
    Not called for records that a recovery replays."""
