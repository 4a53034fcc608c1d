"""The patches to private parts of aiokafka."""

import asyncio
import weakref
from collections import OrderedDict
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition
from aiokafka.consumer import fetcher

from stream_rater.kafka.client.aiokafka_patches import BATCH_ITERATOR_OPTIONS, _BatchFilter
from tests.support.record_batches import encode_value_batch


def test_control_batch_emptied_by_compaction_is_not_abort_marker():
    unpatched_class = _BatchFilter.__base__
    with pytest.raises(Exception, match="did not contain any records"):
        unpatched_class._contains_abort_marker(None, iter(()))
    records = _BatchFilter(None, None, [], 0, None, None, False, 1)
    assert records._contains_abort_marker(iter(())) is False


@pytest.mark.parametrize("deserializer", [None, *BATCH_ITERATOR_OPTIONS.values()])
def test_unread_fetch_is_freed_without_garbage_collection(deserializer):
    unread_records = fetcher.PartitionRecords(None, None, [], 0, None, deserializer, False, 1)
    weak_reference = weakref.ref(unread_records)
    del unread_records
    assert weak_reference() is None


class FakePartitionState:
    paused, position = False, 0

    def consumed_to(self, offset):
        self.position = offset


async def poll_endless_backlog(record_count, batch_count, partition_count, max_records):
    """Return the positions after 120 polls, with an immediate fetch for each exhausted result."""
    batch = encode_value_batch("zstd", [bytes(100_000)] * record_count)
    states = {TopicPartition("games", n): FakePartitionState() for n in range(partition_count)}
    assignment = SimpleNamespace(active=True, state_value=states.get)
    instance = object.__new__(fetcher.Fetcher)
    instance._records, instance._wait_consume_future = OrderedDict(), None
    instance._subscriptions = SimpleNamespace(reassignment_in_progress=False)
    for _ in range(120):
        for partition, state in states.items():
            if partition in instance._records:
                continue
            offsets = (state.position + index * record_count for index in range(batch_count))
            data = fetcher.MemoryRecords(b"".join(n.to_bytes(8) + batch[8:] for n in offsets))
            records = fetcher.PartitionRecords(
                partition, data, [], state.position, None, None, True, 1
            )
            instance._records[partition] = fetcher.FetchResult(
                partition, assignment=assignment, partition_records=records, backoff=0
            )
        await instance.fetched_records((), max_records=max_records)
    return [state.position for state in states.values()]


@pytest.mark.parametrize("max_records", [None, 20])
@pytest.mark.parametrize(
    ("record_count", "batch_count", "partition_count"),
    [(10, 5, 2), (10, 4, 3), (15, 1, 3), (25, 3, 4), (45, 1, 3), (60, 1, 3), (60, 2, 4)],
)
def test_polls_share_backlog_evenly_among_partitions(
    record_count, batch_count, partition_count, max_records
):
    positions = asyncio.run(
        poll_endless_backlog(record_count, batch_count, partition_count, max_records)
    )
    assert min(positions) > max(positions) / 2
