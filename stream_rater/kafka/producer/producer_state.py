"""A producer's state: in the header of a record batch, and on a broker."""

from collections.abc import Collection
from typing import NamedTuple

from aiokafka import TopicPartition

from stream_rater.kafka.client.broker_router import BrokerRouter, group_by_topic
from stream_rater.kafka.client.protocol_requests import DescribeProducersRequest

SEQUENCE_MODULUS = 2**31
"""Kafka's sequence numbers wrap to 0 at this value."""


class ProducerSequence(NamedTuple):
    """The producer fields of a record batch.

    `sequence` counts the records that the producer wrote to the partition earlier in this `epoch`.
    """

    producer_id: int
    epoch: int
    sequence: int


class ProducerState(NamedTuple):
    """A broker's state for one producer id in one partition."""

    epoch: int
    """The broker rejects batches with a lower epoch."""
    has_open_transaction: bool
    """Whether transactional records lack a commit or abort marker."""


async def describe_producers(
    router: BrokerRouter, producer_id: int, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, ProducerState]:
    """Return the state of `producer_id` in those of `partitions` that have one."""
    responses = await router.send_to_leaders(
        partitions,
        lambda leader_partitions: DescribeProducersRequest(group_by_topic(leader_partitions)),
    )
    return {
        partition: ProducerState(epoch, has_open_transaction=transaction_start_offset >= 0)
        for partition, (_, producers) in responses.items()
        for listed_id, epoch, *_, transaction_start_offset in producers
        if listed_id == producer_id
    }
