"""The limit on the share of the event loop that queries use.

Each query class, such as a route, has a leaky bucket that holds the seconds for which its queries
blocked the loop. Together the buckets drain at `MAX_LOOP_SHARE` seconds per second, divided equally
among those that are not empty. So a class that saturates its bucket does not throttle the others.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable

from stream_rater.web.responses import ServiceUnavailableError
from stream_rater.worker.fair_shares import allocate_fair_shares
from stream_rater.worker.stats import WorkerStats

MAX_LOOP_SHARE = 0.5
BURST_SECONDS = 0.1
"""The bucket level from which the queries of a class wait."""
MAX_LEVEL_SECONDS = 2.0
"""Limits the charge for a query during which the process was suspended."""
QUEUE_TIMEOUT_SECONDS = 1.0
"""How long a query waits for its bucket to drain. An immediate rejection would let a client that
retries at once occupy the loop with rejections."""
_MIN_SLEEP_SECONDS = 0.002


class QueryBudget:
    def __init__(self, stats: WorkerStats, clock: Callable[[], float] = time.monotonic) -> None:
        self._stats, self._clock = stats, clock
        self._levels: dict[str, float] = {}
        self._drain_time = clock()
        self._queue_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextlib.asynccontextmanager
    async def admit_query(
        self, query_class: str, wait_for_data: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncIterator[None]:
        """Wait until `query_class` is within its budget, and charge it for the `with` block.

        The block must not suspend. It starts directly after a call of `wait_for_data` returns.
        Raises `ServiceUnavailableError` after `QUEUE_TIMEOUT_SECONDS` over the budget.
        """
        deadline = None
        while True:
            if wait_for_data:
                await wait_for_data()
            if self._get_excess_seconds(query_class) <= 0:
                break
            deadline = deadline or self._clock() + QUEUE_TIMEOUT_SECONDS
            await self._wait_for_drain(query_class, deadline)
        start_time = self._clock()
        try:
            yield
        finally:
            elapsed_seconds = self._clock() - start_time
            self._levels[query_class] = self._levels.get(query_class, 0.0) + elapsed_seconds
            self._drain_buckets()

    async def _wait_for_drain(self, query_class: str, deadline: float) -> None:
        try:
            # The lock is a FIFO queue, of which only the head polls the bucket.
            async with asyncio.timeout(deadline - self._clock()), self._queue_locks[query_class]:
                while (excess_seconds := self._get_excess_seconds(query_class)) > 0:
                    await asyncio.sleep(max(excess_seconds / MAX_LOOP_SHARE, _MIN_SLEEP_SECONDS))
        except TimeoutError:
            self._stats.rejected_query_count += 1
            raise ServiceUnavailableError(
                f"the worker is overloaded: `{query_class}` queries exceed their share of its time"
            ) from None

    def _get_excess_seconds(self, query_class: str) -> float:
        self._drain_buckets()
        return self._levels.get(query_class, 0.0) - BURST_SECONDS

    def _drain_buckets(self) -> None:
        now = self._clock()
        drained_seconds, self._drain_time = (now - self._drain_time) * MAX_LOOP_SHARE, now
        for query_class, share in allocate_fair_shares(self._levels, drained_seconds).items():
            self._levels[query_class] = min(self._levels[query_class] - share, MAX_LEVEL_SECONDS)
