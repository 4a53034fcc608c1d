"""The output of applying one ledger entry to a shard."""

from dataclasses import dataclass, field

import numpy as np

from stream_rater.batches.change_batch import ChangeBatch
from stream_rater.engine.pool.batch_context import BatchContext, GameStatus
from stream_rater.events.calibration_metric import CalibrationMetric
from stream_rater.events.commands import CommandResult
from stream_rater.events.rejection import Rejection
from stream_rater.jit.array_types import IntArray


@dataclass(slots=True)
class ApplyResult:
    change_batches: list[ChangeBatch] = field(default_factory=list)
    calibration_metrics: list[CalibrationMetric] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    """The games of the entry that were rejected."""
    command_results: list[CommandResult] = field(default_factory=list)
    """A command result must not be published before the last change of `change_batches`."""
    batch_context: BatchContext | None = None
    """The status and the forecasts of each game, if the entry was a game batch."""
    exceeds_max_pools: bool = False
    """Whether the entry was a command that was rejected because of `max_pools`."""
    exceeds_rebuild_limit: bool = False
    """Whether the entry cancelled all open rebuilds, because of `MAX_BUFFERED_BYTES`."""

    def count_game_statuses(self) -> IntArray:
        """Return the number of games with each status, indexed by `GameStatus`."""
        context = self.batch_context
        statuses = context.game_headers["status"] if context else np.zeros(0, np.uint8)
        return np.bincount(statuses, minlength=len(GameStatus))
