"""Splits one source partition of the ledger into its target partitions, without I/O.

The target partition count is a multiple of the source's, so each target partition has exactly one
source partition. A target partition receives the entries of its own pools, and all tick and
configuration entries, in source order.

A shard's sequence number counts the games and the control entries (commands, ticks and
configurations) that it has applied, so it differs between the source and each target.
"""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from stream_rater.batches.game_batch import GameBatch
from stream_rater.columnar.ragged import group_by_label
from stream_rater.engine.entries import CommandEntry, LedgerEntry, TickEntry
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.shard import Shard
from stream_rater.events.commands import RebuildPart
from stream_rater.jit.array_types import IntArray
from stream_rater.kafka.producer.partitioner import compute_partition, compute_partitions
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.checkpoint import Checkpoint, Recalculation
from stream_rater.ledger.records import LedgerRecord, encode_entry

type TargetRecord = tuple[int, bytes]
"""A target partition, and the value of its next ledger record."""

_CONTROL_ENTRY_INDICES = np.zeros(1, np.int64)
"""The indices of a control entry, which is routed like a batch of one game. `[:0]` omits it."""


class PartitionSplitter:
    """Routes source entries to the target partitions, and computes their checkpoints.

    Published entries are applied to one shard per target partition, so that the target
    checkpoints describe the same published output as the source checkpoint.
    """

    def __init__(
        self, target_partitions: range, first_record: bytes, source_checkpoint: Checkpoint
    ) -> None:
        """`target_partitions.stop` is the target partition count.

        Each target partition must already contain `first_record`.
        """
        self._partition_count = target_partitions.stop
        self._source_checkpoint = source_checkpoint
        self._source_shard = Shard()
        self._appliers = {
            partition: LedgerApplier(self._partition_count) for partition in target_partitions
        }
        self._recalculations: dict[int, list[Recalculation]] = {
            partition: [] for partition in target_partitions
        }
        self._sequence_number_map = {
            recalculation.since_sequence_number: dict.fromkeys(target_partitions, 0)
            for recalculation in source_checkpoint.recalculations
        }
        """Maps each source `since_sequence_number` to its equivalent in each target partition."""
        for partition in target_partitions:
            self._apply_record(partition, first_record)

    def split_published_entry(self, entry: LedgerEntry) -> Iterator[TargetRecord]:
        """Yield the target records of an entry before the checkpoint, and apply them.

        Omits the games and commands that the source rejected because of `max_pools`. A target
        partition has fewer pools, and might accept them. For the same reason, a rejected
        `rebuild-part` is copied with its result, and a cancellation of all rebuilds is explicit.
        """
        first_sequence_number = self._source_shard.sequence_number
        result = self._source_shard.apply_entry(entry)
        if result.batch_context:
            statuses = result.batch_context.game_headers["status"]
            retained_indices = (statuses != GameStatus.TOO_MANY_POOLS).nonzero()[0]
        elif result.exceeds_max_pools:
            retained_indices = _CONTROL_ENTRY_INDICES[:0]
        else:
            retained_indices = _CONTROL_ENTRY_INDICES
        if (
            isinstance(entry, CommandEntry)
            and isinstance(entry.command, RebuildPart)
            and entry.command.pool in self._source_shard.pools
            and (command_result := result.command_results[0]).status == "refused"
        ):
            entry = replace(entry, outcome=("refused", command_result.message))
        for partition, indices in self._group_by_partition(entry, retained_indices):
            self._map_sequence_numbers(partition, indices, first_sequence_number)
            record = self._encode_subset(entry, indices)
            self._apply_record(partition, record)
            yield partition, record
        if result.exceeds_rebuild_limit:
            record = encode_entry(TickEntry(0, only_cancels_rebuilds=True), self._partition_count)
            for partition in self._appliers:
                self._apply_record(partition, record)
                yield partition, record

    def split_unpublished_entry(self, entry: LedgerEntry) -> Iterator[TargetRecord]:
        """Yield the target records of an entry after the checkpoint, without applying them."""
        all_indices = (
            np.arange(entry.game_count) if isinstance(entry, GameBatch) else _CONTROL_ENTRY_INDICES
        )
        for partition, indices in self._group_by_partition(entry, all_indices):
            yield partition, self._encode_subset(entry, indices)

    def apply_recalculation(self, source_recalculation: Recalculation) -> None:
        """Apply the equivalent recalculation to each target partition, at its current offset."""
        sequence_numbers = self._sequence_number_map[source_recalculation.since_sequence_number]
        for partition, applier in self._appliers.items():
            recalculation = Recalculation(
                applier.position.offset,
                sequence_numbers[partition],
                source_recalculation.timestamp_microseconds,
            )
            self._recalculations[partition].append(recalculation)
            applier.recalculate_ratings(recalculation)

    def build_checkpoints(self) -> dict[int, tuple[Checkpoint, int]]:
        """Return `(checkpoint, sequence number)` by target partition. No snapshot is set yet."""
        source_digest = self._source_checkpoint.position.ratings_digest
        # A ratings digest is a sum of hashes modulo 2**32, so the targets' add up to the source's.
        digest_sum = sum(applier.position.ratings_digest for applier in self._appliers.values())
        checkpoints = {}
        for partition, applier in self._appliers.items():
            position = applier.position
            if digest_sum % 2**32 != source_digest:
                # The source was rated by another algorithm version. A mismatching digest makes
                # a replay of the target partition detect that too.
                position = replace(position, ratings_digest=source_digest)
            checkpoint = Checkpoint(
                partition_count=self._partition_count,
                position=position,
                recalculations=tuple(self._recalculations[partition]),
            )
            checkpoints[partition] = checkpoint, applier.shard.sequence_number
        return checkpoints

    def _group_by_partition(
        self, entry: LedgerEntry, indices: IntArray
    ) -> list[tuple[int, IntArray]]:
        """Return the target partitions of `entry`, each with its subset of `indices`."""
        if isinstance(entry, GameBatch):
            partitions = compute_partitions(entry.pool_names, self._partition_count).take(indices)
            return [
                (partition, indices.take(group)) for partition, group in group_by_label(partitions)
            ]
        if isinstance(entry, CommandEntry):
            partition = compute_partition(str(entry.command.pool), self._partition_count)
            return [(partition, indices)] if len(indices) else []
        return [(partition, indices) for partition in self._appliers]

    def _map_sequence_numbers(
        self, partition: int, indices: IntArray, first_sequence_number: int
    ) -> None:
        """Advance `_sequence_number_map` over the `indices` of an entry that `partition` receives.

        `first_sequence_number` is the source shard's sequence number before the entry.
        """
        target_sequence_number = self._appliers[partition].shard.sequence_number
        for source_number, target_numbers in self._sequence_number_map.items():
            if source_number > first_sequence_number:
                preceding_count = int(indices.searchsorted(source_number - first_sequence_number))
                target_numbers[partition] = target_sequence_number + preceding_count

    def _encode_subset(self, entry: LedgerEntry, indices: IntArray) -> bytes:
        subset = entry.take(indices) if isinstance(entry, GameBatch) else entry
        return encode_entry(subset, self._partition_count)

    def _apply_record(self, partition: int, value: bytes) -> None:
        applier = self._appliers[partition]
        applier.apply_records([LedgerRecord(applier.position.offset, 0, value)])


def build_target_shard(
    source_shard: Shard, partition: int, partition_count: int, sequence_number: int
) -> Shard:
    """Return a shard at `sequence_number` with the pools that belong to the target `partition`.

    The pools are shared with `source_shard`, not copied.
    """
    shard = Shard(source_shard.configuration)
    shard.keeps_fingerprints = source_shard.keeps_fingerprints
    shard.sequence_number = sequence_number
    for pool_name, pool in source_shard.pools.items():
        if compute_partition(pool_name, partition_count) == partition:
            # "changed_in_turn" is the stored name of the sequence number of a player's last change.
            # A value above `sequence_number` would mean that the player changed after the snapshot.
            last_change_numbers = pool.players["changed_in_turn"]
            last_change_numbers.clip(max=sequence_number, out=last_change_numbers)
            shard.add_pool(pool)
    shard.deleted_pools = {
        pool_name: deleted_pool
        for pool_name, deleted_pool in source_shard.deleted_pools.items()
        if compute_partition(pool_name, partition_count) == partition
    }
    return shard
