"""aiokafka's consumer, extended with lag, heartbeat callbacks, a fetch interval and a stop timeout.

This module and `aiokafka_patches` use private names of aiokafka. Tests fail if those change.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import aiokafka
from aiokafka.errors import KafkaError


class Consumer(aiokafka.AIOKafkaConsumer):  # type: ignore[misc]
    @property
    def request_timeout_seconds(self) -> float:
        """The request timeout that this consumer was created with."""
        return float(self._request_timeout_ms / 1000)

    def get_throttle_end_time(self, partition: aiokafka.TopicPartition) -> float:
        """Return the `time.monotonic()` until which the leader of `partition` throttles."""
        leader_id = self._client.cluster.leader_for_partition(partition)
        return float(self._client.get_throttle_end_time(leader_id))

    @property
    def generation_id(self) -> int:
        """The generation of the consumer group that this consumer last joined."""
        return int(self._coordinator.generation)

    @property
    def has_unread_batches(self) -> bool:
        """Whether the last `getmany` has left fetched batches to the next one."""
        return bool(self._fetcher.last_poll.has_unread_batches)

    def get_positions(self) -> dict[aiokafka.TopicPartition, int]:
        """Return the next offset to read in each assigned partition that has a valid position."""
        subscription = self._subscription.subscription
        if not (subscription and subscription.assignment):
            return {}
        assignment = subscription.assignment
        return {
            partition: state.position
            for partition in assignment.tps
            if (state := assignment.state_value(partition)).has_valid_position
        }

    def get_partition_lags(self) -> dict[aiokafka.TopicPartition, int]:
        """Return each position's lag behind the last stable offset, as of the last fetch."""
        return {
            partition: max(0, (self.last_stable_offset(partition) or 0) - position)
            for partition, position in self.get_positions().items()
        }

    def get_lag(self) -> int:
        """Return the sum of `get_partition_lags`."""
        return sum(self.get_partition_lags().values())

    async def find_uncommitted_partitions(
        self, partitions: set[aiokafka.TopicPartition]
    ) -> set[aiokafka.TopicPartition]:
        """Return those of `partitions` for which the group has no offset, with one request."""
        committed_offsets = await self._coordinator.fetch_committed_offsets(partitions)
        return partitions.difference(committed_offsets)

    def set_heartbeat_callback(
        self, on_confirmed: Callable[[float], None], get_time: Callable[[], float]
    ) -> None:
        """Call `on_confirmed` for each heartbeat that confirms the membership.

        Its argument is the result of `get_time` just before the heartbeat was sent.
        """
        coordinator = self._coordinator
        send_heartbeat = coordinator._do_heartbeat

        async def send_and_report_heartbeat() -> bool:
            send_time = get_time()
            is_member = await send_heartbeat()
            # During a rebalance, a heartbeat does not extend the time within which to rejoin.
            if is_member and not coordinator._rejoin_needed_fut.done():
                on_confirmed(send_time)
            return bool(is_member)

        coordinator._do_heartbeat = send_and_report_heartbeat

    def set_fetch_interval(self, get_interval_seconds: Callable[[], float]) -> None:
        """Wait `get_interval_seconds()` between a broker's fetch response and its next request."""
        send_fetch, loop = self._fetcher._proc_fetch_request, asyncio.get_running_loop()
        response_times: dict[int, float] = {}

        async def send_delayed_fetch(assignment: Any, node_id: int, request: Any) -> bool:
            if node_id in response_times:
                delay_seconds = response_times[node_id] + get_interval_seconds() - loop.time()
                if delay_seconds > 0:
                    await asyncio.sleep(delay_seconds)
            needs_wakeup = await send_fetch(assignment, node_id, request)
            response_times[node_id] = loop.time()
            return bool(needs_wakeup)

        self._fetcher._proc_fetch_request = send_delayed_fetch

    def request_rejoin(self) -> None:
        self._coordinator.request_rejoin()

    async def send_heartbeat(self) -> None:
        await self._coordinator._do_heartbeat()

    async def stop_with_timeout(self, timeout_seconds: float = 1.0) -> None:
        """Try to leave the group within `timeout_seconds`, then close the client in any case."""
        stop_task = asyncio.ensure_future(self.stop())
        # Retrieve any exception, so that asyncio does not log it as unhandled.
        stop_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([stop_task], timeout=timeout_seconds)
        if not stop_task.done():
            stop_task.cancel()
            self._cancel_background_tasks()
        with contextlib.suppress(KafkaError):
            await self._client.close()

    def _cancel_background_tasks(self) -> None:
        for component, attribute_name in (
            (self._coordinator, "_coordination_task"),
            (self._coordinator, "_heartbeat_task"),
            (self._coordinator, "_commit_refresh_task"),
            (self._fetcher, "_fetch_task"),
        ):
            if task := getattr(component, attribute_name, None):
                task.cancel()
