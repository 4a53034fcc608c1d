"""Routing of requests to partition leaders and the transaction coordinator, with retries."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.client import AIOKafkaClient, CoordinationType
from aiokafka.protocol.metadata import MetadataRequest

from stream_rater.errors import TransientError
from stream_rater.kafka.client.throttling import timeout_excluding_throttle
from stream_rater.kafka.config import Timeouts
from stream_rater.kafka.errors import raise_for_error_code
from stream_rater.kafka.retry import Backoff

logger = logging.getLogger(__name__)

_ATTEMPTS_BEFORE_WARNING = 20


class NoBrokersAvailableError(TransientError):
    """The client's cluster metadata lists no broker."""


class LeaseExpiredError(TransientError):
    """A request was not sent, because another process may have replaced this one."""


class BrokerRouter:
    """Finds partition leaders and the transaction coordinator of `transactional_id`."""

    def __init__(
        self, client: AIOKafkaClient, transactional_id: str | None, timeouts: Timeouts
    ) -> None:
        self.timeouts = timeouts
        self.client, self._transactional_id = client, transactional_id
        self._coordinator_id: int | None = None

    async def retry_request[Response](
        self, send_request: Callable[[], Awaitable[Response]]
    ) -> Response:
        """Call `send_request` until it succeeds or raises an error that is not retriable.

        Refreshes the metadata between attempts. Retries are unlimited, so the caller must set a
        timeout.
        """
        backoff = Backoff(
            self.timeouts.request_initial_backoff_seconds,
            self.timeouts.request_max_backoff_seconds,
        )
        failure_count = 0
        while True:
            try:
                return await send_request()
            # These errors do not indicate stale metadata.
            except errors.ConcurrentTransactions, LeaseExpiredError:
                await backoff.wait()
            except errors.KafkaError as error:
                if not error.retriable:
                    raise
                failure_count += 1
                if failure_count == _ATTEMPTS_BEFORE_WARNING:  # the caller sees only a timeout
                    logger.warning(
                        "Kafka request failed %d times; retrying: %s", failure_count, error
                    )
                await backoff.wait()
                self._coordinator_id = None
                await self.client.force_metadata_update()

    def group_by_leader(
        self, partitions: Iterable[TopicPartition]
    ) -> dict[int, list[TopicPartition]]:
        """Return `partitions` by the node id of their leader.

        Raises the retriable `LeaderNotAvailableError` if the metadata lacks a leader, or
        `TopicAuthorizationFailedError` if an ACL is the cause.
        """
        partitions_by_leader = defaultdict(list)
        for partition in partitions:
            leader_id = self.client.cluster.leader_for_partition(partition)
            partitions_by_leader[leader_id].append(partition)
        # The leader id is None for an unknown partition, and -1 for one without a leader.
        if leaderless_partitions := [
            *partitions_by_leader.get(None, ()),
            *partitions_by_leader.get(-1, ()),
        ]:
            for topic, _ in leaderless_partitions:
                if topic in self.client.cluster.unauthorized_topics:
                    raise errors.TopicAuthorizationFailedError(topic)
                self.client.add_topic(topic)
            raise errors.LeaderNotAvailableError(leaderless_partitions[0].topic)
        return partitions_by_leader

    async def send_to_leaders(
        self,
        partitions: Collection[TopicPartition],
        create_request: Callable[[list[TopicPartition]], Any],
    ) -> dict[TopicPartition, list[Any]]:
        """Send one request per leader of `partitions`, with the retries of `retry_request`.

        Returns each partition's response fields after the error code.
        """

        async def send_requests() -> dict[TopicPartition, list[Any]]:
            responses = {}
            for leader_id, leader_partitions in self.group_by_leader(partitions).items():
                response = await self.client.send(leader_id, create_request(leader_partitions))
                for topic, partition_responses in response.topics:
                    for partition, error_code, *fields in partition_responses:
                        raise_for_error_code(error_code, topic)
                        responses[TopicPartition(topic, partition)] = fields
            return responses

        return await self.retry_request(send_requests)

    async def get_partition_counts(self, topic_names: Collection[str]) -> dict[str, int]:
        """Return the partition count of each of `topic_names`, or 0 for a missing topic.

        With a `transactional_id`, asks its coordinator. Another broker's metadata may still lack a
        partition that an earlier transaction included.
        """

        async def send_request() -> dict[str, int]:
            response = await self.send_to_coordinator(MetadataRequest(list(topic_names)))
            partition_counts = {}
            for error_code, name, *_, partitions in response.topics:
                if error_code != errors.UnknownTopicOrPartitionError.errno:
                    raise_for_error_code(error_code, name)
                partition_counts[name] = len(partitions)
            return partition_counts

        async with timeout_excluding_throttle(self.timeouts.request_seconds):
            return await self.retry_request(send_request)

    async def send_to_coordinator(self, request: Any) -> Any:
        """Send `request` to the coordinator, or to any broker if `transactional_id` is None."""
        if self._coordinator_id is None:
            self._coordinator_id = await self._find_coordinator()
        return await self.client.send(self._coordinator_id, request)

    async def _find_coordinator(self) -> int:
        if (node_id := self.client.get_random_node()) is None:
            raise NoBrokersAvailableError("the cluster metadata lists no broker")
        if not (transactional_id := self._transactional_id):
            return int(node_id)
        try:
            return int(
                await self.client.coordinator_lookup(CoordinationType.TRANSACTION, transactional_id)
            )
        except errors.TransactionalIdAuthorizationFailed:
            # Raise the error again with the id as its argument, so that the message names it.
            raise errors.TransactionalIdAuthorizationFailed(transactional_id) from None


def group_by_topic(
    partitions: Iterable[TopicPartition],
    get_item: Callable[[TopicPartition], Any] = lambda partition: partition.partition,
) -> list[tuple[str, list[Any]]]:
    """Return `(topic, items)` pairs, as in Kafka requests, with one item for each partition."""
    items_by_topic = defaultdict(list)
    for partition in partitions:
        items_by_topic[partition.topic].append(get_item(partition))
    return list(items_by_topic.items())


def format_partitions(partitions: Iterable[TopicPartition]) -> str:
    """Return `partitions` as `topic[0], topic[1]`."""
    return ", ".join(f"{topic}[{partition}]" for topic, partition in sorted(partitions))
