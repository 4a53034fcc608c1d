"""Copies a ledger to a new topic prefix, under which the service continues from the same state.

- The source ledger is never modified, and nothing is written until all of it has been inspected.
- The target checkpoints are written last. Until then, a worker rejects every target partition.
- The target state is the source state as a worker would recover it, not the result of a replay.
- The target has the entries in the order in which they were applied, so it needs no halts. Entries
  that are still deferred follow its checkpoint, and halt their pool again if they still fail.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Iterable

from aiokafka.admin import RecordsToDelete
from msgspec.structs import replace

from stream_rater.admin.copy_ledger.input_forwarding import initialize_forwarding_offsets
from stream_rater.admin.copy_ledger.inspection import (
    InspectionResult,
    inspect_partition,
    read_original_partition_count,
)
from stream_rater.admin.copy_ledger.repartitioning import (
    PartitionSplitter,
    TargetRecord,
    build_target_shard,
)
from stream_rater.engine.entries import TickEntry
from stream_rater.engine.shard import Shard
from stream_rater.errors import UserError
from stream_rater.events.raw_record import OffsetRange, RawRecord
from stream_rater.events.topics import INTERNAL_TOPICS, OUTPUT_TOPICS, Topic
from stream_rater.kafka.client.connections import (
    count_group_members,
    open_admin_client,
    open_consumer,
)
from stream_rater.kafka.client.throttling import timeout_excluding_throttle
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.producer.producer import open_producer
from stream_rater.kafka.producer.topic_writer import TopicWriter
from stream_rater.kafka.topics import (
    MetadataByTopic,
    describe_existing_topics,
    ensure_topics,
    find_topic_errors,
    require_topics,
)
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.checkpoint import Checkpoint, LedgerCursor, Recalculation
from stream_rater.ledger.halts import HaltLog, MicroBatch
from stream_rater.ledger.interfaces import LedgerReader
from stream_rater.ledger.kafka_storage import KafkaLedgerReader, KafkaPartitionStorage
from stream_rater.ledger.records import (
    IncompatibleLedgerError,
    LedgerError,
    LedgerRecord,
    encode_entry,
)
from stream_rater.ledger.recovery import recover_shard
from stream_rater.ledger.replay import (
    decode_entries,
    iterate_entries,
    iterate_micro_batches,
    iterate_with_recalculations,
)
from stream_rater.ledger.snapshot_io import save_snapshot
from stream_rater.progress import ProgressCallback

REPAIR_DOCS_LINK = "docs/copy-ledger.md#repairing-a-partition"


async def copy_ledger(
    source_cluster: ClusterConfig,
    target_prefix: str,
    target_partition_count: int | None,
    repair: bool,
    progress: ProgressCallback,
) -> list[str]:
    """Copy the ledger to `target_prefix`, and return the lines of a report.

    `target_partition_count` defaults to the source's. The caller must then call `forward_input`.
    Raises `UserError` if a worker is running, if the target is not empty, or if a partition is
    corrupt and `repair` is not set.
    """
    topics = await require_topics(source_cluster, [*INTERNAL_TOPICS, Topic.GAMES, Topic.COMMANDS])
    topics |= await describe_existing_topics(source_cluster, OUTPUT_TOPICS)
    await _require_workers_stopped(source_cluster)
    # Inspection reads every output topic, so create the missing topics, as a worker does.
    if missing_topics := [topic for topic in OUTPUT_TOPICS if topic not in topics]:
        topics |= await ensure_topics(source_cluster, missing_topics)
    existing_partition_count = min(topics[topic].partition_count for topic in INTERNAL_TOPICS)
    for partition in range(existing_partition_count):
        async with KafkaPartitionStorage(source_cluster, topics, partition).fence_and_open_writer():
            pass  # After this, a paused worker cannot write any more output.
    async with open_consumer(source_cluster, isolation_level="read_uncommitted") as consumer:
        readers: list[LedgerReader] = [
            KafkaLedgerReader(source_cluster, consumer, partition)
            for partition in range(existing_partition_count)
        ]
        source_count = await read_original_partition_count(readers)
        target_count = target_partition_count or source_count
        target_cluster = dataclasses.replace(
            source_cluster, topic_prefix=target_prefix, partition_count=target_count
        )
        _validate_partition_counts(source_count, existing_partition_count, target_count)
        readers = readers[:source_count]
        can_start_worker = not any(find_topic_errors(topics))
        inspections = await _inspect_partitions(readers, repair, can_start_worker, progress)
        async with open_producer(target_cluster) as producer:
            target_topics = await _create_target_topics(target_cluster)
            writer = TopicWriter(producer, target_topics)
            copier = _LedgerCopier(target_cluster, target_topics, source_count, writer, progress)
            await copier.write_first_records()
            needs_repair = any(inspection.errors for inspection in inspections)
            await initialize_forwarding_offsets(
                source_cluster, target_cluster, from_start=needs_repair
            )
            checkpoints: dict[int, Checkpoint] = {}
            for partition, inspection in enumerate(inspections):
                checkpoints |= await copier.copy_partition(
                    partition, readers[partition], inspection
                )
        await _require_ledger_unchanged(readers, inspections)
    await _require_workers_stopped(source_cluster)
    await copier.write_checkpoints(checkpoints)
    return [
        *_describe_repairs(inspections),
        f"copied {source_count} partitions to {target_count} under the prefix {target_prefix!r}",
    ]


async def _require_workers_stopped(cluster: ClusterConfig) -> None:
    """Raise `UserError` unless the ledger and ingest consumer groups become empty.

    Waits slightly longer than the session timeout, for which a killed worker remains a member.
    """
    async with open_admin_client(cluster) as admin_client:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(cluster.timeouts.session_seconds + 2):
                for group_id in (cluster.ledger_group_id, cluster.ingest_group_id):
                    while await count_group_members(admin_client, group_id, cluster.timeouts):
                        await asyncio.sleep(cluster.timeouts.heartbeat_interval_seconds)
                return
    raise UserError(
        f"workers are running under the prefix {cluster.topic_prefix!r}; stop them first"
    )


def _validate_partition_counts(
    source_count: int, existing_partition_count: int, target_count: int
) -> None:
    """Raise `UserError` if a source partition is missing, or cannot be split evenly.

    `source_count` is the partition count with which the ledger was created, and
    `existing_partition_count` is the lowest current one among its internal topics.
    """
    if source_count > existing_partition_count:
        raise UserError(
            f"the ledger was created with {source_count} partitions, but an internal topic has "
            f"{existing_partition_count}; increase its partition count to {source_count}"
        )
    if target_count % source_count:
        raise UserError(
            f"--to-partitions must be a multiple of {source_count}, the ledger's partition count, "
            f"but is {target_count}"
        )


async def _inspect_partitions(
    readers: list[LedgerReader], repair: bool, can_start_worker: bool, progress: ProgressCallback
) -> list[InspectionResult]:
    """Inspect each source partition, and raise `UserError` for one that cannot be copied."""
    inspections = []
    for partition, reader in enumerate(readers):
        progress("inspecting the source ledger", partition, len(readers))
        try:
            inspection = await inspect_partition(reader, len(readers))
        except IncompatibleLedgerError as error:
            raise UserError(f"partition {partition} cannot be copied: {error}") from error
        # A worker can publish the rest of this output without duplicates, whereas `--repair` would
        # publish every rating change again.
        if inspection.needs_worker and can_start_worker:
            raise UserError(f"partition {partition} cannot be copied: {inspection.errors[0]}")
        if inspection.errors and not repair:
            raise UserError(
                f"partition {partition} cannot be copied without --repair: "
                f"{'; '.join(inspection.errors)}. See {REPAIR_DOCS_LINK}"
            )
        inspections.append(inspection)
    return inspections


async def _create_target_topics(cluster: ClusterConfig) -> MetadataByTopic:
    """Create the missing topics, and raise `UserError` if an existing one is unusable."""
    topics = await ensure_topics(cluster)
    ledger_topic = topics[Topic.LEDGER]
    if ledger_topic.partition_count != cluster.partition_count:
        raise UserError(
            f"topic {ledger_topic.name} has {ledger_topic.partition_count} partitions, "
            f"expected {cluster.partition_count}"
        )
    async with open_consumer(cluster, isolation_level="read_uncommitted") as consumer:
        for metadata in (topics[topic] for topic in INTERNAL_TOPICS):
            if any((await consumer.end_offsets(metadata.topic_partitions)).values()):
                raise UserError(
                    f"topic {metadata.name} is not empty. After a completed copy, pass "
                    "--input-only; after an interrupted copy, delete the target topics or choose "
                    "another --to-prefix"
                )
    return topics


async def _require_ledger_unchanged(
    readers: list[LedgerReader], inspections: list[InspectionResult]
) -> None:
    """Raise `UserError` if a source partition's end offset has changed since its inspection."""
    for partition, (reader, inspection) in enumerate(zip(readers, inspections, strict=True)):
        end_offset = (await reader.get_ledger_offsets()).end
        if end_offset != inspection.offset_range.end:
            raise UserError(
                f"the end offset of source partition {partition} changed from "
                f"{inspection.offset_range.end} to {end_offset} during the copy; stop all workers"
            )


def _describe_repairs(inspections: list[InspectionResult]) -> Iterable[str]:
    """Yield one line for each error that was found, and for each of its consequences."""
    for partition, inspection in enumerate(inspections):
        yield from (f"partition {partition}: {error}" for error in inspection.errors)
        if corrupt_count := len(inspection.corrupt_offsets):
            yield f"partition {partition}: skipped {corrupt_count:,} corrupt records"
        for halt in inspection.checkpoint.open_halts if inspection.checkpoint else ():
            action = "retries" if halt.can_retry else "has skipped"
            entry = f"{halt.entry} of halted pool {halt.pool!r}"
            yield f"partition {partition}: the copy {action} {entry}"
        if not inspection.checkpoint:
            yield f"partition {partition}: all pools will be republished from version 1"
    if any(inspection.errors for inspection in inspections):
        yield "all retained input is forwarded, so a `too_late` dead letter may be a duplicate"


def _skip_record(record: LedgerRecord, error: LedgerError) -> None:
    """Ignore a corrupt record, which the inspection has already reported."""


class _LedgerCopier:
    """Writes the records, the snapshots and the checkpoints of the target partitions."""

    def __init__(
        self,
        target_cluster: ClusterConfig,
        target_topics: MetadataByTopic,
        source_partition_count: int,
        writer: TopicWriter,
        progress: ProgressCallback,
    ) -> None:
        self._cluster = target_cluster
        self._topics = target_topics
        self._source_count = source_partition_count
        self._target_count = target_cluster.partition_count
        self._writer = writer
        self._progress = progress
        self._first_record = encode_entry(TickEntry(time.time_ns() // 1000), self._target_count)
        self._next_offsets: Counter[int] = Counter()
        """The expected offset of the next record, by target partition."""

    async def write_first_records(self) -> None:
        """Write a tick, an entry that carries only the time, to every target partition.

        A worker rejects a ledger that has records but no checkpoint, so no worker can start on an
        incomplete copy.
        """
        await self._write_records(
            (partition, self._first_record) for partition in range(self._target_count)
        )

    async def copy_partition(
        self, source_partition: int, reader: LedgerReader, inspection: InspectionResult
    ) -> dict[int, Checkpoint]:
        """Write the records and snapshots of the target partitions of `source_partition`.

        Returns their checkpoints, which are not written yet, by target partition.
        """
        target_partitions = range(source_partition, self._target_count, self._source_count)
        checkpoint = inspection.checkpoint or Checkpoint(partition_count=self._source_count)
        splitter = PartitionSplitter(target_partitions, self._first_record, checkpoint)
        await self._copy_records(
            source_partition, reader, inspection.offset_range, checkpoint, splitter
        )
        if not checkpoint.position.offset:  # Nothing is published, so no snapshot is needed.
            return dict.fromkeys(target_partitions, Checkpoint(partition_count=self._target_count))
        target_states = splitter.build_checkpoints()
        del splitter  # Free its shards before another one is recovered.
        if inspection.is_missing_published_records:
            await self._delete_first_records(target_partitions)
        source_shard = (await recover_shard(reader, checkpoint)).applier.shard
        return {
            partition: await self._save_snapshot(partition, source_shard, *target_states[partition])
            for partition in target_partitions
        }

    async def write_checkpoints(self, checkpoints: dict[int, Checkpoint]) -> None:
        """Write each target partition's checkpoint, after which workers accept the partition."""
        for partition, checkpoint in checkpoints.items():
            storage = KafkaPartitionStorage(self._cluster, self._topics, partition)
            async with storage.fence_and_open_writer() as writer:
                await writer.write_checkpoint(checkpoint)

    async def _copy_records(
        self,
        source_partition: int,
        reader: LedgerReader,
        offsets: OffsetRange,
        checkpoint: Checkpoint,
        splitter: PartitionSplitter,
    ) -> None:
        """Write the entries in `offsets` to the target partitions, skipping corrupt records."""
        task_name = f"copying partition {source_partition}"
        published_end, halt_log = checkpoint.position.cursor, HaltLog(checkpoint.halts)
        async for item in iterate_with_recalculations(
            reader, LedgerCursor(offsets.start), published_end, checkpoint.recalculations, halt_log
        ):
            if isinstance(item, Recalculation):
                splitter.apply_recalculation(item)
                continue
            for entry, next_offset in decode_entries(
                item, halt_log, self._source_count, _skip_record
            ):
                await self._write_records(splitter.split_published_entry(entry))
                self._progress(task_name, next_offset, offsets.end)
        for deferred_range, deferred_offsets in halt_log.list_unapplied_ranges(published_end):
            async for records in iterate_micro_batches(
                reader, max(offsets.start, deferred_offsets.start), deferred_offsets.stop
            ):
                micro_batch = MicroBatch(records, deferred_range)
                for entry, _ in decode_entries(
                    micro_batch, halt_log, self._source_count, _skip_record
                ):
                    await self._write_records(splitter.split_unpublished_entry(entry))
        unpublished_offset = max(offsets.start, published_end.offset)
        async for entry, next_offset in iterate_entries(
            reader, unpublished_offset, offsets.end, self._source_count, _skip_record
        ):
            await self._write_records(splitter.split_unpublished_entry(entry))
            self._progress(task_name, next_offset, offsets.end)

    async def _write_records(self, records: Iterable[TargetRecord]) -> None:
        """Append `records` to the target ledger. Raises `UserError` at an unexpected offset."""
        for partition, value in records:
            self._writer.add_records(Topic.LEDGER, partition, [RawRecord(None, value)])
            self._next_offsets[partition] += 1
        async with timeout_excluding_throttle(self._cluster.timeouts.bulk_request_seconds):
            end_offsets = await self._writer.flush()
        for (_, partition), end_offset in end_offsets.items():
            if end_offset != self._next_offsets[partition]:
                raise UserError(
                    f"another producer is writing to target partition {partition}: expected end "
                    f"offset {self._next_offsets[partition]}, got {end_offset}; stop all workers "
                    f"under the prefix {self._cluster.topic_prefix!r}"
                )

    async def _save_snapshot(
        self, partition: int, source_shard: Shard, checkpoint: Checkpoint, sequence_number: int
    ) -> Checkpoint:
        """Save the snapshot of a target partition, and return `checkpoint` with its location."""
        shard = build_target_shard(source_shard, partition, self._target_count, sequence_number)
        location = await save_snapshot(
            LedgerApplier(self._target_count, shard, checkpoint.position),
            KafkaPartitionStorage(self._cluster, self._topics, partition),
            self._topics[Topic.SNAPSHOTS].max_batch_bytes,
        )
        return replace(checkpoint, snapshots=(location,))

    async def _delete_first_records(self, partitions: range) -> None:
        """Trim offset 0 of the target `partitions`, to mark that they lack published records.

        Their state can then be recovered only from a snapshot, not by a replay from offset 0.
        """
        topic_partitions = self._topics[Topic.LEDGER].topic_partitions
        async with open_admin_client(self._cluster) as admin_client:
            await admin_client.delete_records(
                {topic_partitions[partition]: RecordsToDelete(1) for partition in partitions}
            )
