"""Resends dead letters to their source topic, each exactly once.

Each dead letter has an idempotency key, and a run skips the keys in the resend log (see
`resend_log`). A pool's deduplication cannot replace that: a record that is rejected again would
add a dead letter with every run, and release 0.1.0 stored no fingerprints of resent games.
"""

import hashlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec
from aiokafka import TopicPartition, errors

from stream_rater.admin.resend_log import (
    IDEMPOTENCY_KEY_BYTES,
    PartitionIntent,
    ResendIntent,
    ResendLog,
    ResendOutcome,
    read_intent_outcome,
)
from stream_rater.errors import UserError
from stream_rater.events.dead_letter import Refusal, parse_dead_letter
from stream_rater.events.event_key import read_event_key
from stream_rater.events.game_finished import GameFinished
from stream_rater.events.raw_record import RawRecord, UnreadableRecord
from stream_rater.events.rejection import Reason
from stream_rater.events.topics import INPUT_TOPICS, Topic
from stream_rater.kafka.client.batch_reader import get_offset_ranges
from stream_rater.kafka.client.broker_router import BrokerRouter
from stream_rater.kafka.client.connections import MAX_MESSAGE_BYTES, open_client, open_consumer
from stream_rater.kafka.client.partition_reader import get_offset_range, read_offset_range
from stream_rater.kafka.client.throttling import timeout_excluding_throttle
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.producer.fencing import (
    MarkerOffsets,
    fence_earlier_producers,
    require_markers_in_range,
    write_epoch,
)
from stream_rater.kafka.producer.producer import Producer, open_producer
from stream_rater.kafka.producer.topic_writer import TopicWriter
from stream_rater.kafka.topics import MetadataByTopic, list_topic_partitions, require_topics

logger = logging.getLogger(__name__)

MAX_DEAD_LETTERS_PER_BATCH = 1000
"""The write-ahead record of a batch (`ResendIntent`) then fits in `MIN_MESSAGE_LIMIT_BYTES`, even
if each dead letter goes to a different partition."""
LEASE_SECONDS = 3600
"""A run stops if it has written nothing for this long, as when it was suspended.

A broker expires the epoch that fences this run after `producer.id.expiration.ms` (default: 1 day).
"""

_REQUIRED_TOPICS = (*INPUT_TOPICS, Topic.DEAD_LETTERS, Topic.RESENT_KEYS)


class ResendStatus(StrEnum):
    """The status of a dead letter. The values are the labels that `resend` prints."""

    PENDING = "pending"
    ALREADY_RESENT = "already resent"
    TRUNCATED = "truncated"
    """Cannot be resent: the record is truncated, or exceeds the size limit of its source topic."""
    UNCONFIRMED = "unconfirmed"
    """An interrupted run may have resent it, but those offsets of its source topic are deleted."""


class DeadLetterFilter(NamedTuple):
    """The conditions that a dead letter must meet to be selected."""

    reasons: Collection[Reason]
    pool: str | None = None
    min_timestamp_seconds: float = 0
    """The earliest time of rejection, in seconds since the Unix epoch."""


class DeadLetter(NamedTuple):
    """A rejected input record, with the details of its rejection."""

    original_record: RawRecord
    rejection: Refusal
    """The dead letter's headers: the source position, the reason and the message."""
    source_topic: Topic

    @property
    def idempotency_key(self) -> bytes:
        """A hash of the source position and the value. It is stored, so its formula is fixed.

        Duplicates written after a crash have the same key. The key of a `too_late` game omits the
        source position, so that a game that was produced twice is resent once.
        """
        rejection = self.rejection
        is_late = rejection.reason is Reason.TOO_LATE
        position = None if is_late else (self.source_topic, rejection.partition, rejection.offset)
        identity = msgspec.msgpack.encode((position, self.original_record.value))
        return hashlib.blake2b(identity, digest_size=IDEMPOTENCY_KEY_BYTES).digest()


async def read_dead_letters(
    cluster: ClusterConfig, selection: DeadLetterFilter
) -> AsyncIterator[tuple[DeadLetter, ResendStatus]]:
    """Yield the existing dead letters that match `selection`, once per idempotency key.

    Writes nothing. The statuses are those that `resend_dead_letters` would find.
    """
    topics = await require_topics(cluster, _REQUIRED_TOPICS)
    log = await _read_resend_log(cluster, topics, {})
    if log.open_intent:
        async with open_client(cluster) as client:
            router = BrokerRouter(client, None, cluster.timeouts)
            log.apply_outcome(await read_intent_outcome(router, topics, log.open_intent, {}))
    async for dead_letter, status in _classify_dead_letters(cluster, topics, selection, log):
        yield dead_letter, status


async def resend_dead_letters(
    cluster: ClusterConfig, selection: DeadLetterFilter
) -> Counter[ResendStatus]:
    """Resend the pending dead letters that match `selection`; `too_late` games get `rate_if_late`.

    Returns the counts by status before the call, so `PENDING` counts those that were resent.
    Raises `UserError` if a later run has fenced this one.
    """
    topics = await require_topics(cluster, _REQUIRED_TOPICS)
    try:
        async with open_producer(cluster, cluster.get_transactional_id("resend")) as producer:
            return await _ResendRun(cluster, producer, topics).resend_selection(selection)
    except errors.ProducerFenced as error:
        raise UserError(
            "this `resend` was fenced, probably by another one; run it again after that ends"
        ) from error


class _ResendRun:
    """Writes the input records and the resend log, with one producer epoch."""

    def __init__(self, cluster: ClusterConfig, producer: Producer, topics: MetadataByTopic) -> None:
        self._cluster, self._producer, self._topics = cluster, producer, topics
        self._writer = TopicWriter(producer, topics, cluster.compression)
        self._end_offsets: dict[TopicPartition, int] = {}
        # Unlike the monotonic clock, the wall clock advances while the machine is suspended.
        self._last_write_time = time.time()
        producer.lease = self._validate_lease_age

    async def resend_selection(self, selection: DeadLetterFilter) -> Counter[ResendStatus]:
        log = await self._recover_log()
        counts = Counter[ResendStatus]()
        batch: list[DeadLetter] = []
        batch_bytes = 0
        async for dead_letter, status in _classify_dead_letters(
            self._cluster, self._topics, selection, log
        ):
            counts[status] += 1
            if status is ResendStatus.PENDING:
                batch.append(dead_letter)
                batch_bytes += dead_letter.original_record.size_bytes
            if len(batch) == MAX_DEAD_LETTERS_PER_BATCH or batch_bytes > MAX_MESSAGE_BYTES:
                await self._resend_batch(batch)
                batch, batch_bytes = [], 0
        if batch:
            await self._resend_batch(batch)
        return counts

    async def _recover_log(self) -> ResendLog:
        """Fence the earlier runs, and return the resend log after closing any open intent."""
        producer, router = self._producer, self._producer.broker_router
        log_partition = self._topics[Topic.RESENT_KEYS].topic_partitions[0]
        partitions = list_topic_partitions(self._topics, INPUT_TOPICS)
        marker_offsets = await fence_earlier_producers(
            producer, [log_partition, *partitions], log_partition
        )
        log = await _read_resend_log(self._cluster, self._topics, marker_offsets)
        if intent := log.open_intent:
            # The intent may name partitions that were added after this run listed them.
            topics = await require_topics(self._cluster, INPUT_TOPICS)
            if added_partitions := {*list_topic_partitions(topics, INPUT_TOPICS)} - {*partitions}:
                async with timeout_excluding_throttle(producer.timeouts.bulk_request_seconds):
                    await write_epoch(producer, added_partitions)
            outcome = await read_intent_outcome(router, topics, intent, marker_offsets)
            await self._append_to_log(outcome.to_records())
            log.apply_outcome(outcome)
        offset_ranges = await get_offset_ranges(router, partitions)
        self._end_offsets = {partition: end for partition, (_, end) in offset_ranges.items()}
        return log

    async def _resend_batch(self, dead_letters: list[DeadLetter]) -> None:
        groups: dict[tuple[Topic, int], list[DeadLetter]] = defaultdict(list)
        for dead_letter in dead_letters:
            topic = dead_letter.source_topic
            partition = dead_letter.rejection.partition % self._topics[topic].partition_count
            groups[topic, partition].append(dead_letter)
        # 1. Record where the input records will be, in case this run stops before step 3.
        await self._append_to_log([self._create_intent(groups).to_record()])
        # 2. Write the input records.
        for (topic, partition), group in groups.items():
            self._writer.add_records(topic, partition, list(map(_create_input_record, group)))
        await self._flush()
        # 3. Record their keys, which closes the intent.
        await self._append_to_log(ResendOutcome(_join_keys(dead_letters)).to_records())

    def _create_intent(self, groups: dict[tuple[Topic, int], list[DeadLetter]]) -> ResendIntent:
        partitions = []
        for (topic, partition), group in groups.items():
            start_offset = self._end_offsets[TopicPartition(self._topics[topic].name, partition)]
            partitions.append(PartitionIntent(topic, partition, start_offset, _join_keys(group)))
        return ResendIntent(self._producer.producer_id, self._producer.epoch, partitions)

    async def _append_to_log(self, records: list[RawRecord]) -> None:
        self._writer.add_records(Topic.RESENT_KEYS, 0, records)
        await self._flush()

    async def _flush(self) -> None:
        start_time = time.time()
        async with timeout_excluding_throttle(self._cluster.timeouts.bulk_request_seconds):
            self._end_offsets |= await self._writer.flush()
        self._last_write_time = start_time

    def _validate_lease_age(self) -> bool:
        """Return True, or raise `UserError`: an expired lease is never renewed."""
        if time.time() - self._last_write_time > LEASE_SECONDS:
            raise UserError(
                f"`resend` has written nothing for {LEASE_SECONDS} s, and another run may have "
                "replaced it; run it again"
            )
        return True


async def _classify_dead_letters(
    cluster: ClusterConfig, topics: MetadataByTopic, selection: DeadLetterFilter, log: ResendLog
) -> AsyncIterator[tuple[DeadLetter, ResendStatus]]:
    seen_keys = set[bytes]()
    async for record in _read_committed_records(cluster, topics, Topic.DEAD_LETTERS, {}):
        dead_letter = _parse_if_selected(record, topics, selection)
        if not dead_letter or (key := dead_letter.idempotency_key) in seen_keys:
            continue
        seen_keys.add(key)
        max_bytes = topics[dead_letter.source_topic].max_message_bytes
        if dead_letter.rejection.truncated or dead_letter.original_record.size_bytes > max_bytes:
            yield dead_letter, ResendStatus.TRUNCATED
        elif key in log.resent_keys:
            yield dead_letter, ResendStatus.ALREADY_RESENT
        elif key in log.unconfirmed_keys:
            yield dead_letter, ResendStatus.UNCONFIRMED
        else:
            yield dead_letter, ResendStatus.PENDING


async def _read_resend_log(
    cluster: ClusterConfig, topics: MetadataByTopic, marker_offsets: MarkerOffsets
) -> ResendLog:
    """Read the resend log, without the aborted records that an earlier release may have left."""
    log = ResendLog()
    async for record in _read_committed_records(cluster, topics, Topic.RESENT_KEYS, marker_offsets):
        log.apply_record(RawRecord(record.key, record.value))
    return log


async def _read_committed_records(
    cluster: ClusterConfig, topics: MetadataByTopic, topic: Topic, marker_offsets: MarkerOffsets
) -> AsyncIterator[Any]:
    """Yield the committed records of `topic`, up to its current high watermarks."""
    async with (
        open_consumer(cluster, isolation_level="read_uncommitted") as uncommitted_consumer,
        open_consumer(cluster) as committed_consumer,
    ):
        # Fetch all end offsets first, or a record that is rejected again would be resent in a loop.
        offset_ranges = {
            partition: await get_offset_range(uncommitted_consumer, partition)
            for partition in topics[topic].topic_partitions
        }
        require_markers_in_range(offset_ranges, marker_offsets)
        for partition, offset_range in offset_ranges.items():
            async for records in read_offset_range(committed_consumer, partition, *offset_range):
                for record in records:
                    if isinstance(record, UnreadableRecord):
                        logger.warning(
                            "%s[%d], offset %d: %s", *partition, record.offset, record.message
                        )
                    yield record


def _parse_if_selected(
    record: Any, topics: MetadataByTopic, selection: DeadLetterFilter
) -> DeadLetter | None:
    """Parse `record`. Return None unless it is a dead letter of this service in `selection`."""
    original_record, rejection = parse_dead_letter(
        RawRecord(record.key, record.value, record.headers)
    )
    if (
        not rejection
        or rejection.reason not in selection.reasons
        or record.timestamp / 1000 < selection.min_timestamp_seconds
    ):
        return None
    source_topic = {topics[topic].name: topic for topic in INPUT_TOPICS}.get(rejection.topic)
    if not source_topic or (
        selection.pool is not None
        and read_event_key(original_record.value, source_topic).pool != selection.pool
    ):
        return None
    return DeadLetter(original_record, rejection, source_topic)


def _join_keys(dead_letters: list[DeadLetter]) -> bytes:
    return b"".join(dead_letter.idempotency_key for dead_letter in dead_letters)


def _create_input_record(dead_letter: DeadLetter) -> RawRecord:
    """Return the original record, with `rate_if_late` set if it was rejected as `too_late`."""
    if dead_letter.rejection.reason is not Reason.TOO_LATE:
        return dead_letter.original_record
    game = msgspec.json.decode(dead_letter.original_record.value or b"", type=GameFinished)
    game.rate_if_late = True
    return dead_letter.original_record._replace(value=msgspec.json.encode(game))
