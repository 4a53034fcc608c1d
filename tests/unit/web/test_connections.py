"""The limits on HTTP connections, on loopback sockets and with a fake clock."""

import asyncio
import contextlib
import functools
from types import SimpleNamespace

import pytest
import uvloop
from yarl import URL

from stream_rater.web import connections, server
from stream_rater.web.connections import ConnectionLimiter
from stream_rater.worker.stats import CloseReason, WorkerStats
from tests.unit.web.test_server import LOOPBACK_POLICY, make_worker

PROBE_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
LARGE_RESPONSE_REQUEST = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"
LARGE_RESPONSE_BYTES = 20 << 20  # More than the socket buffers hold.
PARTIAL_POST_REQUEST = (
    b"POST /pools/default/prediction HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
)


class ServerHarness:
    def __init__(self):
        self.worker, self.now, self.writers = make_worker(), 0.0, []
        self.port = URL(self.worker.advertised_address).port
        self.closed_counts = self.worker.stats.closed_connection_counts

    def create_limiter(self, _, stats):
        self.limiter = ConnectionLimiter(4, stats, lambda: self.now)
        return self.limiter

    async def connect(self, data=b""):
        """Open a connection, send `data`, and wait until the server has read it."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers.append(writer)
        client = SimpleNamespace(reader=reader, writer=writer)
        await self.send(client, data)
        return client

    async def send(self, client, data):
        client.writer.write(data)
        for _ in range(50):  # The server runs on the same event loop.
            await asyncio.sleep(0)

    async def assert_probe_succeeds(self, client):
        await self.send(client, PROBE_REQUEST)
        assert (await client.reader.readuntil(b"alive\n")).startswith(b"HTTP/1.1 200")

    def advance_clock(self, seconds):
        self.now += seconds
        self.limiter.abort_expired_connections()


async def read_until_closed(client):
    with contextlib.suppress(ConnectionResetError):
        return await client.reader.read()
    return b""


def run_with_server(test):
    """Run the coroutine function `test` on uvloop, while the server of its `harness` runs."""

    @functools.wraps(test)
    def run_test(harness, **arguments):
        async def serve_and_test():
            async with server.serve_http(harness.worker, None, LOOPBACK_POLICY, harness.port):
                try:
                    await asyncio.wait_for(test(harness, **arguments), 60)
                finally:
                    for writer in harness.writers:
                        writer.transport.abort()

        uvloop.run(serve_and_test())

    return run_test


@pytest.fixture
def harness(monkeypatch, caplog):
    harness = ServerHarness()
    monkeypatch.setattr(server, "ConnectionLimiter", harness.create_limiter)
    monkeypatch.setattr(
        server.MetricsCollector, "render_metrics", lambda _: bytes(LARGE_RESPONSE_BYTES)
    )
    yield harness
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    ("file_limit", "expected_count"),
    [(1024, 512), (2**20, 4096), (connections.resource.RLIM_INFINITY, 4096)],
)
def test_max_connections_follows_open_file_limit(file_limit, expected_count, monkeypatch):
    monkeypatch.setattr(connections.resource, "getrlimit", lambda _: (file_limit, file_limit))
    assert connections.compute_max_connections() == expected_count


@pytest.mark.parametrize(
    ("data", "timeout_seconds", "expected_reason"),
    [
        (b"", 10, CloseReason.REQUEST_TIMEOUT),
        (PROBE_REQUEST[:-2], 10, CloseReason.REQUEST_TIMEOUT),
        (PARTIAL_POST_REQUEST, 10, CloseReason.REQUEST_TIMEOUT),
        (LARGE_RESPONSE_REQUEST, 30, CloseReason.RESPONSE_TIMEOUT),
        (PROBE_REQUEST, 620, CloseReason.IDLE_TIMEOUT),
    ],
    ids=["silent", "partial headers", "partial body", "unread response", "keep-alive"],
)
@run_with_server
async def test_inactive_connection_is_closed_at_timeout(
    harness, data, timeout_seconds, expected_reason
):
    client = await harness.connect(data)
    harness.advance_clock(timeout_seconds - 1)
    assert not harness.closed_counts
    harness.advance_clock(1)
    assert harness.closed_counts == {expected_reason: 1}
    assert len(await read_until_closed(client)) < LARGE_RESPONSE_BYTES


@run_with_server
async def test_request_timeout_starts_at_first_byte_and_is_not_extended(harness):
    client = await harness.connect()
    await harness.assert_probe_succeeds(client)
    harness.advance_clock(100)
    for byte in PROBE_REQUEST[:10]:
        assert not harness.closed_counts
        await harness.send(client, bytes([byte]))
        harness.advance_clock(1)
    assert harness.closed_counts == {CloseReason.REQUEST_TIMEOUT: 1}


@run_with_server
async def test_connection_at_limit_evicts_longest_inactive_connection(harness):
    harness.worker.processors[0].is_busy = True
    waiting_client = await harness.connect(b"GET /pools HTTP/1.1\r\nHost: localhost\r\n\r\n")
    clients = []
    for _ in range(3):
        harness.advance_clock(1)
        clients.append(await harness.connect())
    await harness.assert_probe_succeeds(clients[0])
    await harness.assert_probe_succeeds(await harness.connect())
    assert harness.closed_counts == {CloseReason.CONNECTION_LIMIT: 1}
    assert await read_until_closed(clients[1]) == b""
    harness.worker.processors[0].is_busy = False
    assert await waiting_client.reader.readline() == b"HTTP/1.1 200 OK\r\n"


@run_with_server
async def test_probe_is_served_when_every_connection_has_pending_query(harness):
    harness.worker.processors[0].is_busy = True
    for _ in range(4):
        await harness.connect(b"GET /pools HTTP/1.1\r\nHost: localhost\r\n\r\n")
    await harness.assert_probe_succeeds(await harness.connect())
    assert harness.closed_counts == {CloseReason.CONNECTION_LIMIT: 1}


@run_with_server
async def test_connection_with_late_body_is_not_evicted_before_inactive_connection(harness):
    harness.worker.processors[0].is_busy = True
    body = b'"players": ["a", "b"]}'.ljust(98)
    waiting_client = await harness.connect(PARTIAL_POST_REQUEST)
    await harness.send(waiting_client, body)
    clients = [await harness.connect() for _ in range(4)]
    assert await read_until_closed(clients[0]) == b""
    harness.worker.processors[0].is_busy = False
    assert (await waiting_client.reader.readline()).startswith(b"HTTP/1.1 ")


class AccessCountingConnection:
    """A connection stub that adds itself to `accessed_connections` when it is hashed or read."""

    transport = SimpleNamespace(abort=lambda: None)

    def __init__(self, accessed_connections):
        self.accessed_connections = accessed_connections

    def __hash__(self):
        self.accessed_connections.append(self)
        return id(self)

    @property
    def is_handling(self):
        self.accessed_connections.append(self)
        return False


@pytest.mark.parametrize(
    ("max_connections", "byte_count", "expected_reason"),
    [(1024, 1, CloseReason.CONNECTION_LIMIT), (2048, 32 << 10, CloseReason.MEMORY_LIMIT)],
)
def test_eviction_does_not_scan_connections(max_connections, byte_count, expected_reason):
    stats, accessed_connections = WorkerStats(), []
    limiter = ConnectionLimiter(max_connections, stats)
    for _ in range(1025):
        accessed_connections.clear()
        connection = AccessCountingConnection(accessed_connections)
        limiter.add_connection(connection)
        limiter.set_buffered_bytes(connection, byte_count)
    assert stats.closed_connection_counts == {expected_reason: 1}
    assert len(set(map(id, accessed_connections))) == 2  # The new one and the evicted one.


@pytest.mark.parametrize(
    ("path", "extra_header", "expected_status"),
    [
        (b"/unknown", b"", 404),
        (b"/healthz", b"", 405),
        (b"/pools/default/prediction", b"Expect: unknown\r\n", 417),
    ],
)
@run_with_server
async def test_response_before_request_body_closes_connection(
    harness, path, extra_header, expected_status
):
    request_head = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n%s\r\n"
    client = await harness.connect(request_head % (path, extra_header))
    response_head = await client.reader.readuntil(b"\r\n\r\n")
    assert response_head.startswith(b"HTTP/1.1 %d" % expected_status)
    assert b"Connection: close" in response_head
    await harness.send(client, b"{}")
    harness.advance_clock(connections.REQUEST_TIMEOUT_SECONDS)
    assert not harness.closed_counts
    assert await client.reader.read()  # Reads to EOF, and raises if the connection is reset.


@run_with_server
async def test_request_bytes_above_memory_limit_close_largest_buffer(harness, monkeypatch):
    monkeypatch.setattr(connections, "MAX_BUFFERED_BYTES", 1000)
    large_client = await harness.connect(b"GET /" + b"a" * 990)
    client = await harness.connect()
    for _ in range(100):  # Answered requests do not count.
        await harness.assert_probe_succeeds(client)
    assert harness.closed_counts == {CloseReason.MEMORY_LIMIT: 1}
    assert await read_until_closed(large_client) == b""


@run_with_server
async def test_unread_responses_count_towards_memory_limit(harness):
    for _ in range(3):
        await harness.connect(LARGE_RESPONSE_REQUEST)
    await harness.assert_probe_succeeds(await harness.connect())
    assert set(harness.closed_counts) == {CloseReason.MEMORY_LIMIT}


@run_with_server
async def test_pipelined_request_closes_connection_after_its_response(harness):
    responses = await read_until_closed(await harness.connect(PROBE_REQUEST * 1000))
    assert responses.count(b"alive\n") == 2
    assert responses.count(b"Connection: close") == 1


@run_with_server
async def test_path_with_too_many_segments_is_rejected_before_routing(harness):
    client = await harness.connect(PROBE_REQUEST.replace(b"/healthz", b"/a" * 100_000))
    response = await read_until_closed(client)
    assert response.startswith(b"HTTP/1.1 404")
    assert b"over 32 segments" in response
