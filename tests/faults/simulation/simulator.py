"""Runs real partition processors on one simulated partition, under a seeded schedule of faults."""

import asyncio
import contextlib
import contextvars
import json
import random
from collections import Counter
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from stream_rater.engine.config.settings import Configuration, PoolSettings
from stream_rater.engine.entries import CommandEntry, ConfigEntry
from stream_rater.events.commands import decode_command
from stream_rater.events.topics import OUTPUT_TOPICS, Topic
from stream_rater.kafka.config import Timeouts
from stream_rater.kafka.topics import TopicMetadata
from stream_rater.worker.partition.processor import PartitionProcessor, PartitionState
from stream_rater.worker.stats import WorkerStats
from tests.faults import algorithm_versions
from tests.faults.audit import audit_output
from tests.faults.simulation.broker import PartitionLog, SimulatedBroker
from tests.faults.simulation.clock import VirtualTimeLoop
from tests.faults.simulation.format_1 import publish_with_format_1
from tests.faults.simulation.kafka import (
    SimulatedLedgerBuffer,
    SimulatedStorage,
    copy_snapshot_in_process,
)
from tests.faults.simulation.outcomes import find_rare_outcomes
from tests.support.event_factories import make_batch, make_mixed_games
from tests.support.rating_changes import group_by_player

TIMEOUTS = Timeouts(tick_interval_seconds=3.0)
TOPICS = {topic: TopicMetadata(topic, 1, 1, {"max.message.bytes": "16000"}) for topic in Topic}
POOLS = ("blitz", "duos")
WAIT_TIMEOUT_SECONDS = 300
"""The virtual time allowed for a shutdown, or for publishing the backlog after the last fault."""

# The base probability of each fault per request. A seed multiplies each by 0, 1 or 3.
FAULT_PROBABILITIES = {
    "kill": 0.01,
    "stop": 0.005,
    "pause": 0.005,  # The worker exceeds its session timeout, and resumes as a zombie.
    "reassignment": 0.005,
    "unconfirmed assignment": 0.01,
    "failed request": 0.01,
    "lost response": 0.02,
    "delayed request": 0.01,  # The request takes effect after the client's timeout.
    "corrupt snapshot": 0.01,
    "unreadable snapshot": 0.12,
    "added partition": 0.005,
    "stale lease": 0.3,  # Per pause: the zombie's clock stood still, so its lease seems valid.
    "new producer id": 0.002,
    "expired output": 0.01,
}
MAX_PAUSE_SECONDS = 8


@dataclass
class Scenario:
    fault_probabilities: dict
    algorithm_version_count: int = 1
    starts_with_format_1: bool = False

    @classmethod
    def choose(cls, rng):
        """Return a random scenario, without the combinations for which there is no guarantee."""
        probabilities = {
            fault: probability * rng.choice([0, 1, 3])
            for fault, probability in FAULT_PROBABILITIES.items()
        }
        algorithm_version_count = rng.choice([1, 1, 2, 3])
        # Only the lease stops a writer with another producer id.
        probabilities[rng.choice(["stale lease", "new producer id"])] = 0
        if algorithm_version_count > 1:  # Another version cannot reproduce an expired record.
            probabilities["expired output"] = 0
        return cls(probabilities, algorithm_version_count, rng.random() < 0.2)

    @property
    def max_request_delay_seconds(self):
        """After a new producer id, a recovery waits only `request_seconds` for earlier writes."""
        if self.fault_probabilities.get("new producer id"):
            return TIMEOUTS.request_seconds - MAX_PAUSE_SECONDS
        return 2 * TIMEOUTS.request_seconds


def run_simulation(seed, scenario=None):
    """Run the schedule of `seed`, and return the counts of injected faults and rare outcomes.

    By default, `seed` also selects `scenario`. Raises `AssertionError` if a guarantee is violated.
    """
    simulation = Simulation(seed, scenario)
    rng, broker = simulation.rng, simulation.broker
    patches = {
        "worker.partition.output_splitter.MAX_WRITE_BYTES": rng.choice([4_000, 12_000, 16 << 20]),
        "worker.partition.output_splitter.MAX_SLICE_BYTES": rng.choice([3_000, 4 << 20]),
        "worker.partition.output_publisher.CHECKPOINT_INTERVAL_SECONDS": rng.choice([1, 5]),
        "worker.partition.snapshot_scheduler.MIN_REPLAY_COST_BYTES": rng.choice(
            [8_000, 30_000, 64 << 20]
        ),
        "ledger.applier.MAX_PLAYERS_ON_EVENT_LOOP": rng.choice([0, 1000]),
        "ledger.snapshot_io.fork_snapshot_process": copy_snapshot_in_process,
        "engine.pool.pool.load_participant_states": algorithm_versions.load_versioned_states,
    }
    with contextlib.ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(patch(f"stream_rater.{target}", value))
        stack.enter_context(asyncio.Runner(loop_factory=VirtualTimeLoop)).run(simulation.run())
    audit_output(
        simulation.games,
        [broker.ledger],
        broker.output,
        same_algorithm_version=simulation.scenario.algorithm_version_count == 1,
    )
    _assert_command_results_follow_changes(broker)
    return simulation.fault_counts + Counter(find_rare_outcomes(broker))


def _assert_command_results_follow_changes(broker):
    expected_count = 0
    for result, actual_count in zip(
        broker.output.command_results, broker.season_change_counts, strict=True
    ):
        expected_count += result["changes"]
        assert actual_count == expected_count, f"{result} was appended before its changes"


class Simulation:
    """Simulates the ingest consumer and the group coordinator, and checks the final state."""

    def __init__(self, seed, scenario):
        self.rng = rng = random.Random(seed)
        self.scenario = scenario or Scenario.choose(rng)
        self.fault_probabilities = self.scenario.fault_probabilities
        self.broker, self.fault_counts = SimulatedBroker(rng.randint(1, 3)), Counter()
        self.games = make_mixed_games(seed, 70, POOLS)
        self.workers = []
        self.owner = None
        """The worker to which the partition is assigned."""

    async def run(self):
        try:
            appends = self._append_input()
            if self.scenario.starts_with_format_1:
                for _ in range(self.rng.randint(1, 5)):
                    next(appends)
                publish_with_format_1(self.broker, TOPICS, self.rng)
            self.assign_new_worker()
            await self._wait_until(lambda: self.broker.ledger, "the first ledger record")
            for _ in appends:
                await asyncio.sleep(self.rng.choice([0, 0.1, 1, 4]))
            await asyncio.sleep(self.rng.uniform(0, 10))
            self.fault_probabilities = {}
            await self._wait_until(self._is_idle, "the backlog to be published")
            self._assert_shard_matches_output()
            last_owner, self.owner = self.owner, None
            last_owner.processor.stop()
            await self._wait_until(last_owner.task.done, "the last processor to stop")
            self._assert_snapshots_are_retained()
        finally:
            self.owner = None  # Otherwise, cancelling the owner's task would start another worker.

    def assign_new_worker(self):
        algorithm_version = self.rng.randrange(self.scenario.algorithm_version_count)
        self.owner = SimulatedWorker(self, algorithm_version)
        self.workers.append(self.owner)

    def corrupt_snapshot_chunk(self):
        """Empty, truncate or flip a bit of one of the last eight snapshot chunks."""
        if chunks := self.broker.snapshot_chunks:
            offset = self.rng.randrange(max(0, len(chunks) - 8), len(chunks))
            snapshot_id, chunk = chunks[offset]
            flipped_chunk = bytearray(chunk or b"?")
            flipped_chunk[self.rng.randrange(len(flipped_chunk))] ^= 1 << self.rng.randrange(8)
            corrupt_chunks = [b"", chunk[: len(chunk) // 2], bytes(flipped_chunk)]
            chunks[offset] = snapshot_id, self.rng.choice(corrupt_chunks)

    def add_output_partition(self):
        for topic in (Topic.CHANGES, self.rng.choice(OUTPUT_TOPICS)):
            self.broker.output_logs[topic].append(PartitionLog())

    def expire_output(self):
        """Delete the oldest batches, or all batches, of each output partition."""
        for logs in self.broker.output_logs.values():
            for log in logs:
                retained_count = self.rng.choice([0, 0, 0, 1, 5])
                log.start_offset = max(log.start_offset, len(log.batches) - retained_count)

    def expire_transactional_id(self):
        # Without a checkpoint that names a producer id, a recovery cannot notice the change. Kafka
        # expires an id only after days, when no writer's first checkpoint is still in flight.
        if (checkpoint := self.broker.checkpoint) and checkpoint.output:
            self.broker.expire_transactional_id()

    def _append_input(self):
        """Append the games at least once, with settings and commands. Yields after each batch.

        Source offsets and command ids are unique, so equal output records are duplicates.
        """
        rng, broker, game_index, source_offset = self.rng, self.broker, 0, 0
        while game_index < len(self.games):
            games = make_batch(self.games[game_index : game_index + rng.randint(1, 9)])
            games.game_attributes["source_offset"] = source_offset + np.arange(games.game_count)
            broker.append_entry(games)
            source_offset += games.game_count
            # One batch in ten is appended again, as after a retry of the sender.
            game_index += games.game_count if rng.random() < 0.9 else 0
            if rng.random() < 0.2:
                broker.append_entry(self._make_control_entry(source_offset))
            yield

    def _make_control_entry(self, entry_id):
        if self.rng.random() < 0.3:
            model_name = self.rng.choice(["adaptive", "glicko"])
            # `remembered_games` is the size of the deduplication window.
            settings = PoolSettings(model=model_name, remembered_games=self.rng.choice([10, 1000]))
            configuration = Configuration(revision=entry_id, defaults=settings)
            return ConfigEntry(configuration, 0, keeps_fingerprints=True)
        # `season` moves all ratings toward a target. `ending` names the season that ends.
        command = {"type": "season", "ending": f"s{entry_id}", "pool": self.rng.choice(POOLS)}
        command |= {"command_id": f"c{entry_id}", "asked_by": "the simulation", "why": "new season"}
        return CommandEntry(decode_command(json.dumps(command).encode()), 0)

    async def _wait_until(self, predicate, description):
        for _ in range(WAIT_TIMEOUT_SECONDS):
            for worker in self.workers:
                worker.raise_if_crashed()
            if predicate():
                return
            await asyncio.sleep(1)
        raise AssertionError(f"timed out waiting for {description}")

    def _is_idle(self):
        """Return whether only the owner is running, and it has published the whole ledger."""
        running_workers = [worker for worker in self.workers if not worker.task.done()]
        shard, checkpoint = self.owner.processor.readable_shard, self.broker.checkpoint
        if running_workers != [self.owner] or self.owner.is_stopping or not shard:
            return False
        return (
            checkpoint.position.offset == len(self.broker.ledger)
            and not checkpoint.partial_publish
            and not any(pool.calibration_windows.open_game_count for pool in shard.pools.values())
            and replace(self.owner.processor.checkpoint, output=checkpoint.output) == checkpoint
        )

    def _assert_shard_matches_output(self):
        """Assert that each player's state in memory equals the player's last published change."""
        changes_by_player = group_by_player(self.broker.output.changes)
        for pool_name, pool in self.owner.processor.readable_shard.pools.items():
            player_ids = pool.player_index.strings.to_strings()
            for player_id, row in zip(player_ids, pool.players, strict=True):
                change = changes_by_player[pool_name, player_id][-1]
                assert change["version"] == row["version"], f"the shard differs from {change}"
                # A published rating is rounded to two decimals.
                rating_difference = abs(change["after"] - row["rating"])
                assert rating_difference < 0.0051, f"the shard differs from {change}"

    def _assert_snapshots_are_retained(self):
        for snapshot in self.broker.checkpoint.snapshots:
            assert snapshot.start_offset >= self.broker.snapshot_start_offset, (
                f"snapshot {snapshot.id} is in the checkpoint, but was deleted"
            )


class SimulatedWorker:
    """A worker with one partition processor. It is also the connection that injects the faults."""

    def __init__(self, simulation, algorithm_version):
        self._simulation, self.rng = simulation, simulation.rng
        self._loop = asyncio.get_running_loop()
        self._paused_until = self._unconfirmed_until = 0.0
        self.is_stopping = self._has_stale_lease = False
        storage = SimulatedStorage(simulation.broker, self)
        ledger_buffer = SimulatedLedgerBuffer(simulation.broker, self)
        self.processor = PartitionProcessor(
            0, storage, ledger_buffer, TOPICS, TIMEOUTS, WorkerStats()
        )
        context = contextvars.copy_context()
        context.run(algorithm_versions.current_version.set, algorithm_version)
        self.task = self._loop.create_task(self.processor.run(), context=context)
        self.task.add_done_callback(lambda _: self._reassign_partition())

    @property
    def is_assignment_confirmed(self):
        has_lease = self._simulation.owner is self or self._has_stale_lease
        return has_lease and self._loop.time() >= self._unconfirmed_until

    def raise_if_crashed(self):
        if self.task.done() and not self.task.cancelled():
            self.task.result()

    def should_inject_fault(self, fault):
        """Randomly decide whether `fault` occurs, and count it if so."""
        if is_injected := self.rng.random() < self._simulation.fault_probabilities.get(fault, 0):
            self._simulation.fault_counts[fault] += 1
        return is_injected

    async def send_request(self, *operations):
        """Run `operations` as brokers would, and return the last result, unless a fault occurs.

        The operations are independent: each may be delayed or rejected without the others.
        """
        assert self.processor.state is not PartitionState.REJECTED, "a valid ledger was rejected"
        await self._simulate_network_delay()
        if self.should_inject_fault("failed request"):
            raise ConnectionError("the request failed")
        if self.should_inject_fault("delayed request"):
            max_delay_seconds = self._simulation.scenario.max_request_delay_seconds
            for operation in operations:
                delay_seconds = max_delay_seconds * self.rng.random() ** 3
                self._loop.call_later(delay_seconds, _run_operation, operation)
            raise TimeoutError
        responses = [_run_operation(operation) for operation in operations]
        for response in responses:
            if isinstance(response, ConnectionError):
                raise response
        await self._simulate_network_delay()
        if self.should_inject_fault("lost response"):
            raise TimeoutError
        return responses[-1]

    async def _simulate_network_delay(self):
        """Wait for the one-way latency, and inject the faults that are independent of a request."""
        now = self._loop.time()
        if self.should_inject_fault("kill"):
            self.task.cancel()
        if self.should_inject_fault("stop"):
            self.is_stopping = True
            self.processor.stop()
        if self.should_inject_fault("pause"):
            self._paused_until = now + self.rng.uniform(1, MAX_PAUSE_SECONDS)
            self._has_stale_lease = self.should_inject_fault("stale lease")
            self._revoke_partition(cancel_time=self._paused_until + self.rng.uniform(0, 2))
        if self.should_inject_fault("reassignment"):
            self._revoke_partition(cancel_time=now + self.rng.uniform(0, 2))
        if self.should_inject_fault("unconfirmed assignment"):
            self._unconfirmed_until = now + self.rng.uniform(0, 2)
        if self.should_inject_fault("corrupt snapshot"):
            self._simulation.corrupt_snapshot_chunk()
        if self.should_inject_fault("added partition"):
            self._simulation.add_output_partition()
        if self.should_inject_fault("new producer id"):
            self._simulation.expire_transactional_id()
        if self.should_inject_fault("expired output"):
            self._simulation.expire_output()
        await asyncio.sleep(max(self._paused_until - now, self.rng.uniform(0, 0.02)))

    def _revoke_partition(self, cancel_time):
        """Reassign the partition now, but let this worker's processor run until `cancel_time`."""
        self._reassign_partition()
        self._loop.call_at(cancel_time, self.task.cancel)

    def _reassign_partition(self):
        has_crashed = self.task.done() and not self.task.cancelled() and self.task.exception()
        if self._simulation.owner is self and not has_crashed:
            self._simulation.assign_new_worker()


def _run_operation(operation):
    """Return the result of `operation`, or the error with which the broker rejects it."""
    try:
        return operation()
    except ConnectionError as error:
        return error
