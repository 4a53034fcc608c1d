"""The client that waits for a pool's earlier input, sends commands, and awaits their results."""

import asyncio
import contextlib
import re
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from stream_rater.admin.lag import open_lag_monitor
from stream_rater.columnar.string_array import StringArray
from stream_rater.errors import UserError
from stream_rater.events.commands import (
    Command,
    CommandResult,
    ResumePool,
    decode_command,
    validate_ratings,
)
from stream_rater.events.envelopes import decode_events
from stream_rater.events.normalization import convert_fields
from stream_rater.events.topics import Topic
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.errors import KAFKA_ERRORS
from stream_rater.kafka.producer.partitioner import compute_partition
from stream_rater.kafka.producer.topic_writer import EventSender
from stream_rater.kafka.subscription import subscribe_to_topic
from stream_rater.kafka.topics import describe_existing_topics
from stream_rater.ledger.checkpoint import Halt
from stream_rater.ledger.kafka_storage import KafkaLedgerReader
from stream_rater.progress import ProgressCallback

MAX_IN_FLIGHT_COMMANDS = 4
"""The most commands that may have been sent without a result yet.

This keeps the partition processor busy. More would delay the games queued behind the commands.
"""
HALT_POLL_INTERVAL_SECONDS = 2
"""The interval at which a client that lacks a result checks whether the pool is halted."""

_VALIDATION_ERROR_PATTERN = re.compile(r"(.*) - at `\$\.(\w+).*", re.DOTALL)
"""Captures the description and the top-level field name in a msgspec validation error."""

_decode_result = msgspec.json.Decoder(CommandResult).decode


@dataclass(frozen=True)
class CommandContext:
    """The target pool and the fields that all commands of one CLI invocation share."""

    cluster: ClusterConfig
    pool: str
    asked_by: str
    """The requester."""
    why: str
    """The reason for the commands."""
    timeout_seconds: float
    """How long to wait for a result, or for consumer lag that is not decreasing."""

    def create_command(
        self, command_type: str, command_id: str | None = None, **fields: Any
    ) -> Command:
        """Return a validated command, with a random id if `command_id` is None.

        Raises `UserError` for a command that the ingest consumer would reject, because a rejected
        command becomes a dead letter and gets no result.
        """
        fields |= {
            "type": command_type,
            "command_id": uuid.uuid4().hex if command_id is None else command_id,
            "pool": self.pool,
            "asked_by": self.asked_by,
            "why": self.why,
        }
        try:
            # Validate before encoding: JSON encodes NaN as null, which an optional field accepts.
            validate_ratings(command := convert_fields(fields, Command))
            return decode_command(msgspec.json.encode(command))
        except msgspec.ValidationError as error:
            raise UserError(_VALIDATION_ERROR_PATTERN.sub(r"\2: \1", str(error))) from error
        except UnicodeError as error:
            raise UserError("a command-line argument is not valid UTF-8") from error


class CommandClient:
    """Sends commands, and matches them with the records of the result topic."""

    def __init__(
        self,
        pool: str,
        create_ledger_reader: Callable[[str], KafkaLedgerReader],
        sender: EventSender,
        result_fetches: AsyncIterator[list[Any]],
        timeout_seconds: float,
    ) -> None:
        self.ledger_reader = create_ledger_reader(pool)
        """Reads the ledger partition of `pool`."""
        self._create_ledger_reader = create_ledger_reader
        self._sender = sender
        self._result_fetches = result_fetches
        self._timeout_seconds = timeout_seconds
        self._in_flight: dict[tuple[str | int, str], CommandResult | None] = {}
        """The results by pool and command id, in send order. None until the result arrives."""
        self._resume_command_ids: set[str] = set()
        """The commands that a halt does not defer."""

    async def execute_command(self, command: Command) -> CommandResult:
        """Send `command`, and return its result. Raises as `execute_commands` does."""
        (result,) = [result async for result in self.execute_commands([command])]
        return result

    async def execute_commands(self, commands: Iterable[Command]) -> AsyncGenerator[CommandResult]:
        """Send `commands`, and yield their results in order.

        Raises `UserError` on timeout, or if a halt defers a command.
        """
        self._in_flight = {}
        for command in commands:
            self._in_flight[command.pool, command.command_id] = None
            if isinstance(command, ResumePool):
                self._resume_command_ids.add(command.command_id)
            await self.send_command(command)
            if len(self._in_flight) == MAX_IN_FLIGHT_COMMANDS:
                yield await self._wait_for_oldest_result()
        while self._in_flight:
            yield await self._wait_for_oldest_result()

    async def send_command(self, command: Command) -> None:
        """Produce `command` without waiting for its result.

        The record key is the pool, so that each pool's commands stay in order.
        """
        value = msgspec.json.encode(command)
        await self._sender.send_events(
            StringArray.from_strings([str(command.pool)]), StringArray.from_bytes([value])
        )

    async def _wait_for_oldest_result(self) -> CommandResult:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._timeout_seconds
        halt_poll_time = min(loop.time() + HALT_POLL_INTERVAL_SECONDS, deadline)
        pool, command_id = oldest_key = next(iter(self._in_flight))
        halt = None
        while not (oldest_result := self._in_flight[oldest_key]):
            # One fetch follows the poll, to read a result that was published before the halt.
            if halt:
                raise UserError(
                    f"command {command_id!r} was sent, and waits for `resume`, because "
                    f"{halt.describe_failure()}"
                )
            if loop.time() > halt_poll_time and command_id not in self._resume_command_ids:
                halt = await self._read_open_halt(str(pool))
                halt_poll_time = min(loop.time() + HALT_POLL_INTERVAL_SECONDS, deadline)
            if not halt and loop.time() > deadline:
                raise UserError(
                    f"command {command_id!r} was sent, but no result arrived within "
                    f"{self._timeout_seconds:g} s (--timeout); it will be applied when a worker "
                    "consumes it, and a retry with the same id is safe"
                )
            values = [record.value for record in await anext(self._result_fetches)]
            results, _ = decode_events(values, _decode_result)
            for result in results:
                key = result.pool, result.command_id
                if key in self._in_flight and self._in_flight[key] is None:
                    self._in_flight[key] = result
        del self._in_flight[oldest_key]
        return oldest_result

    async def _read_open_halt(self, pool: str) -> Halt | None:
        """Return the first open halt of `pool`, or None if it has none or Kafka is unavailable."""
        try:
            checkpoint = await self._create_ledger_reader(pool).read_checkpoint()
        except KAFKA_ERRORS:
            return None
        return checkpoint.get_open_halt(pool) if checkpoint else None


@contextlib.asynccontextmanager
async def open_command_client(
    context: CommandContext, progress: ProgressCallback, other_pools: Iterable[str] = ()
) -> AsyncIterator[CommandClient]:
    """Wait until the pool has published the output of all earlier input, and yield a client.

    Also waits for `other_pools`. Raises `UserError` if a topic is missing, or if the consumer lag
    stops decreasing.
    """
    cluster = context.cluster
    required_topics = Topic.GAMES, Topic.COMMANDS, Topic.RESULTS, Topic.LEDGER, Topic.CHECKPOINTS
    topics = await describe_existing_topics(cluster, required_topics)
    for topic in required_topics:
        if topic not in topics:
            raise UserError(
                f"topic {cluster.add_prefix(topic)} does not exist; "
                "start a worker, or check --topic-prefix"
            )
    partition_count = topics[Topic.LEDGER].partition_count
    partitions = {compute_partition(pool, partition_count) for pool in (context.pool, *other_pools)}
    async with open_lag_monitor(cluster, topics) as lag_monitor:
        await lag_monitor.wait_until_published(partitions, context.timeout_seconds, progress)
        async with (
            EventSender(cluster, Topic.COMMANDS) as sender,
            contextlib.aclosing(subscribe_to_topic(cluster, Topic.RESULTS)) as result_fetches,
        ):
            # The first iteration seeks to the end offsets, so it must precede the first command.
            await anext(result_fetches)

            def create_ledger_reader(pool: str) -> KafkaLedgerReader:
                return lag_monitor.create_ledger_reader(compute_partition(pool, partition_count))

            yield CommandClient(
                context.pool, create_ledger_reader, sender, result_fetches, context.timeout_seconds
            )


def require_applied(result: CommandResult) -> CommandResult:
    """Return `result`, or raise `UserError` if its command was rejected."""
    if result.status != "applied":
        raise UserError(f"the command was rejected: {result.message}")
    return result
