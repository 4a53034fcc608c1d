"""Runs a partition processor on a simulated Kafka without random faults, for unit tests."""

import asyncio
import contextlib
import json
import random

from stream_rater.batches.game_decoder import decode_games
from stream_rater.worker.partition.processor import PartitionProcessor
from stream_rater.worker.stats import WorkerStats
from tests.faults.simulation.kafka import SimulatedLedgerBuffer, SimulatedStorage
from tests.faults.simulation.simulator import TIMEOUTS, TOPICS

IDLE_SECONDS = 10
"""Virtual seconds after which the processor is idle."""


class FaultFreeConnection:
    """A connection to the simulated Kafka that injects no faults."""

    is_assignment_confirmed = True

    def __init__(self):
        self.rng = random.Random(0)

    def should_inject_fault(self, fault):
        return False

    async def send_request(self, *operations):
        await asyncio.sleep(0.001)
        return [operation() for operation in operations][-1]


def create_processor(broker):
    connection = FaultFreeConnection()
    storage = SimulatedStorage(broker, connection)
    ledger_buffer = SimulatedLedgerBuffer(broker, connection)
    return PartitionProcessor(0, storage, ledger_buffer, TOPICS, TIMEOUTS, WorkerStats())


def append_game(broker, game_id):
    game = {
        "game_id": game_id,
        "finished_at": 1_700_000_000,
        "players": ["a", "b"],
        "result": "1-0",
    }
    broker.append_entry(decode_games([json.dumps(game).encode()]).games)


async def run_until_idle(processor):
    """Run `processor` until it is idle, and return the shard that it serves at that time."""
    task = asyncio.create_task(processor.run())
    await asyncio.wait([task], timeout=IDLE_SECONDS)
    shard = processor.readable_shard
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return shard


def get_published_versions(broker):
    """Return the version and the reason of each published rating change of player "a"."""
    changes = broker.output.changes
    return [(change["version"], change["reason"]) for change in changes if change["player"] == "a"]
