"""The limits on inbound HTTP connections: their number, their duration and their buffered bytes.

aiohttp has none of these but an idle timeout, so `LimitedConnection` wraps its protocol.
"""

import asyncio
import resource
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import web

from stream_rater.worker.stats import CloseReason, WorkerStats

MAX_CONNECTIONS = 4096
MAX_BUFFERED_BYTES = 32 << 20
"""The limit for the unanswered requests and the unsent responses of all connections together."""
REQUEST_TIMEOUT_SECONDS = 10
"""The time to receive a request's headers and body, from its first byte or from the accept."""
RESPONSE_TIMEOUT_SECONDS = 30
"""The time for a client to read a response."""
IDLE_TIMEOUT_SECONDS = 620
"""Longer than the idle timeouts of common load balancers, which expect to close first."""
TIMEOUT_CHECK_INTERVAL_SECONDS = 1

type RequestHandler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
type ConnectionQueue = OrderedDict[LimitedConnection, None]
"""Not a `dict`, whose iterator skips every deleted entry to find the first key."""


def compute_max_connections() -> int:
    """Return half of the open-file limit, up to `MAX_CONNECTIONS`.

    The other half is for Kafka, request forwarding, the history database and snapshots.
    """
    file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if file_limit == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(file_limit // 2, MAX_CONNECTIONS)


class ConnectionLimiter:
    """Tracks the open connections, and aborts those that exceed a limit.

    An eviction takes constant time, because an unauthenticated client can cause one per accept.
    """

    def __init__(
        self, max_connections: int, stats: WorkerStats, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.clock = clock
        self._max_connections, self._stats = max_connections, stats
        self._buffered_bytes: dict[LimitedConnection, int] = {}
        """Has a key for each open connection."""
        self._total_buffered_bytes = 0
        self._waiting_connections: ConnectionQueue = OrderedDict()
        self._handling_connections: ConnectionQueue = OrderedDict()
        self._connections_by_size_class: dict[int, ConnectionQueue] = defaultdict(OrderedDict)
        """A connection's size class is the bit length of its buffered byte count."""

    def add_connection(self, connection: LimitedConnection) -> None:
        """Add `connection`. At the limit, abort another, so that a probe is always served.

        That is the one that has waited longest for its client, or else the oldest request's.
        """
        if len(self._buffered_bytes) >= self._max_connections:
            queue = self._waiting_connections or self._handling_connections
            self._abort_connection(next(iter(queue)), CloseReason.CONNECTION_LIMIT)
        self._buffered_bytes[connection] = 0
        self._connections_by_size_class[0][connection] = None
        self.requeue_connection(connection)

    def remove_connection(self, connection: LimitedConnection) -> None:
        byte_count = self._buffered_bytes.pop(connection, 0)
        self._total_buffered_bytes -= byte_count
        self._connections_by_size_class[byte_count.bit_length()].pop(connection, None)
        self._dequeue_connection(connection)

    def requeue_connection(self, connection: LimitedConnection) -> None:
        """Move `connection` to the end of the eviction queue for its `is_handling` value."""
        if connection not in self._buffered_bytes:
            return
        self._dequeue_connection(connection)
        queue = self._handling_connections if connection.is_handling else self._waiting_connections
        queue[connection] = None

    def set_buffered_bytes(self, connection: LimitedConnection, byte_count: int) -> None:
        """Record `byte_count`. Above `MAX_BUFFERED_BYTES`, evict from the largest size class."""
        if (previous_byte_count := self._buffered_bytes.get(connection)) is None:
            return
        self._total_buffered_bytes += byte_count - previous_byte_count
        self._buffered_bytes[connection] = byte_count
        queues = self._connections_by_size_class
        del queues[previous_byte_count.bit_length()][connection]
        queues[byte_count.bit_length()][connection] = None
        while self._total_buffered_bytes > MAX_BUFFERED_BYTES:
            largest_size_class = max(size_class for size_class, queue in queues.items() if queue)
            self._abort_connection(next(iter(queues[largest_size_class])), CloseReason.MEMORY_LIMIT)

    def abort_expired_connections(self) -> None:
        now = self.clock()
        for connection in list(self._buffered_bytes):
            if reason := connection.get_expired_timeout(now):
                self._abort_connection(connection, reason)

    async def enforce_timeouts(self) -> None:
        """Call `abort_expired_connections` periodically, until cancelled."""
        while True:
            await asyncio.sleep(TIMEOUT_CHECK_INTERVAL_SECONDS)
            self.abort_expired_connections()

    def _dequeue_connection(self, connection: LimitedConnection) -> None:
        self._waiting_connections.pop(connection, None)
        self._handling_connections.pop(connection, None)

    def _abort_connection(self, connection: LimitedConnection, reason: CloseReason) -> None:
        self.remove_connection(connection)
        self._stats.closed_connection_counts[reason] += 1
        # `close` would keep the file descriptor until the client has read the write buffer.
        connection.transport.abort()


class LimitedConnection(asyncio.Protocol):
    """Passes a connection's events to `http_protocol`, and reports its state to `limiter`."""

    transport: asyncio.Transport

    def __init__(self, limiter: ConnectionLimiter, http_protocol: asyncio.Protocol) -> None:
        self._limiter, self._http_protocol = limiter, http_protocol
        self._phase_start_time = limiter.clock()
        """The time of the accept, of the current request's first byte, or of the last response."""
        self._is_idle = False
        self._is_pipelining = False
        self._request: web.BaseRequest | None = None
        self._request_bytes = 0
        self._unsent_bytes = 0

    @property
    def is_handling(self) -> bool:
        """Whether a complete request is waiting for its response."""
        return self._request is not None and self._request.content.is_eof()

    def get_expired_timeout(self, now: float) -> CloseReason | None:
        if self.is_handling:
            return None  # Each wait of a handler has its own timeout.
        if self._unsent_bytes:
            timeout_seconds, reason = RESPONSE_TIMEOUT_SECONDS, CloseReason.RESPONSE_TIMEOUT
        elif self._is_idle:
            timeout_seconds, reason = IDLE_TIMEOUT_SECONDS, CloseReason.IDLE_TIMEOUT
        else:
            timeout_seconds, reason = REQUEST_TIMEOUT_SECONDS, CloseReason.REQUEST_TIMEOUT
        return reason if now - self._phase_start_time >= timeout_seconds else None

    async def handle_request(
        self, request: web.BaseRequest, handler: RequestHandler
    ) -> web.StreamResponse:
        """Return `handler(request)`, and update the connection's state."""
        self._is_pipelining |= self._is_idle
        self._request, self._is_idle = request, False
        request.content.on_eof(lambda: self._limiter.requeue_connection(self))
        try:
            response = await handler(request)
        except web.HTTPException as error_response:
            self._close_unless_reusable(request, error_response)
            raise
        finally:
            self._request, self._request_bytes = None, 0
            self._start_phase(is_idle=True)
            self._report_buffered_bytes()
        self._close_unless_reusable(request, response)
        return response

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # With a limit of 0, `pause_writing` reports every response that the socket does not take.
        self.transport.set_write_buffer_limits(0)
        self._limiter.add_connection(self)
        self._http_protocol.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.remove_connection(self)
        self._http_protocol.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._is_pipelining |= self.is_handling
        if self._is_idle:
            self._start_phase(is_idle=False)
        self._request_bytes += len(data)
        self._report_buffered_bytes()
        self._http_protocol.data_received(data)

    def pause_writing(self) -> None:
        self._unsent_bytes = self.transport.get_write_buffer_size()
        self._report_buffered_bytes()
        self._http_protocol.pause_writing()

    def resume_writing(self) -> None:
        self._unsent_bytes = 0
        self._report_buffered_bytes()
        self._http_protocol.resume_writing()

    def _close_unless_reusable(
        self, request: web.BaseRequest, response: web.StreamResponse
    ) -> None:
        """Set `Connection: close` if the client pipelines or the body of `request` is incomplete.

        aiohttp would handle any number of pipelined requests without yielding to the event loop.
        The client retries the unanswered ones (RFC 9112, section 9.3.2).

        The rest of a body would start the timeout of a next request. aiohttp discards it before
        the close, so that no TCP reset precedes the response (RFC 9112, section 9.6).
        """
        if self._is_pipelining or not request.content.is_eof():
            response.force_close()

    def _start_phase(self, is_idle: bool) -> None:
        self._is_idle, self._phase_start_time = is_idle, self._limiter.clock()
        self._limiter.requeue_connection(self)

    def _report_buffered_bytes(self) -> None:
        self._limiter.set_buffered_bytes(self, self._request_bytes + self._unsent_bytes)
