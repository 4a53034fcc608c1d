"""Runs the CLI with patches applied: `python -m tests.faults.launcher PATCH,PATCH run ...`.

Each PATCH is the name of a function in this module or in `injected_bugs`.
"""

import asyncio
import functools
import os
import signal
import sys
from contextvars import ContextVar
from pathlib import Path

from stream_rater.cli import main
from stream_rater.cli.commands import run
from stream_rater.engine.pool import pool
from stream_rater.events.topics import Topic
from stream_rater.history.sink.pause_policy import PausePolicy
from stream_rater.kafka.config import Timeouts
from stream_rater.kafka.producer import fencing, producer
from stream_rater.kafka.producer.producer import Producer
from stream_rater.ledger import kafka_output
from stream_rater.ledger.kafka_storage import KafkaLedgerReader
from stream_rater.worker.partition import output_splitter, snapshot_scheduler
from stream_rater.worker.worker import CLEANUP_SECONDS, Worker
from tests.faults import algorithm_versions, failing_entries, injected_bugs


def use_short_timeouts(patch):
    """Shorten the session timeout, and the delay before a rejected ledger is validated again."""
    patch(
        run,
        "Timeouts",
        functools.partial(
            Timeouts, session_seconds=3, heartbeat_interval_seconds=0.3, rejected_backoff_seconds=1
        ),
    )


def time_out_while_leaving_group(patch):
    """Make the shutdown time out after 0.5 s, while the worker is leaving the consumer group."""
    patch(run, "Timeouts", functools.partial(Timeouts, shutdown_seconds=CLEANUP_SECONDS + 0.5))
    patch(Worker, "_shut_down", lambda self: asyncio.sleep(0))


def use_next_algorithm_version(patch):
    patch(pool, "load_participant_states", algorithm_versions.load_versioned_states)
    patch(algorithm_versions, "current_version", ContextVar("current_version", default=1))


def fail_bad_games(patch):
    failing_entries.fail_games(patch)


def use_small_writes(patch):
    patch(output_splitter, "MAX_WRITE_BYTES", 20_000)


def use_frequent_fence_renewals(patch):
    patch(kafka_output, "FENCE_RENEWAL_INTERVAL_SECONDS", 0.5)


def use_frequent_offset_refreshes(patch):
    patch(kafka_output, "OFFSET_REFRESH_INTERVAL_SECONDS", 0.5)


def use_frequent_snapshots(patch):
    patch(snapshot_scheduler, "MIN_REPLAY_COST_BYTES", 50_000)


def simulate_backlog_on_demand(patch):
    """Make `PausePolicy` detect a backlog while the working directory has a file `backlog`."""
    patch(PausePolicy, "_has_backlog", lambda self, now: Path("backlog").exists())


def interrupt_output_on_demand(patch):
    """Make the worker signal itself after it has sent rating changes to only one partition.

    A file `SIGKILL` or `SIGSTOP` in the working directory requests that signal once.
    """
    send_next_batches = Producer._send_next_batches

    async def send_with_interruption(self, end_offsets):
        partitions = [key for key in self._queues if key.topic.endswith(Topic.CHANGES)]
        if len(partitions) > 1 and (path := next(Path().glob("SIG*"), None)):
            path.unlink()
            (leader_id,) = self.broker_router.group_by_leader(partitions[:1])
            await self._send_produce_request(leader_id, partitions[:1], end_offsets)
            os.kill(os.getpid(), signal.Signals[path.name])
        await send_next_batches(self, end_offsets)

    patch(Producer, "_send_next_batches", send_with_interruption)


def omit_markers(patch):
    """Simulate a broker whose markers do not fence: it accepts writes with the previous epoch."""
    patch(fencing, "write_epoch", lambda *_: asyncio.sleep(0))


def disable_fence(patch):
    patch(kafka_output, "fence_earlier_producers", lambda *_: asyncio.sleep(0, result={}))


def disable_lease(patch):
    patch(producer, "require_lease", lambda lease: None)


def disable_output_tail(patch):
    patch(KafkaLedgerReader, "read_output_tail", lambda *_: asyncio.sleep(0, result={}))


def _replace_attribute(target, name, value):
    assert hasattr(target, name), f"{target} has no attribute {name}"
    setattr(target, name, value)


if __name__ == "__main__":
    for patch_name in filter(None, sys.argv.pop(1).split(",")):
        apply_patch = globals().get(patch_name) or getattr(injected_bugs, patch_name)
        apply_patch(_replace_attribute)
    main()
