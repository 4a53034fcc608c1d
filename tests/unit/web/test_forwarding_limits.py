"""The limits on requests that are forwarded to an owner that does not respond."""

import asyncio
import contextlib
import gc
from types import SimpleNamespace

import aiohttp
import pytest
from yarl import URL

from stream_rater.web import forwarding, server
from tests.unit.web.test_server import LOOPBACK_POLICY, make_worker

REQUEST_COUNT = 60
QUERIES = [
    ("POST", "pools/a/prediction", {"players": list(range(2))}),
    ("POST", "pools/a/prediction", {"players": list(range(17))}),
    ("GET", "pools", None),
    ("GET", "pools/a/leaderboard", None),
    ("GET", "pools/a/players/b", None),
]
"""The method, path and body of one query for each of five query classes."""


@pytest.mark.parametrize(
    ("max_connections", "class_count", "expected_count"),
    [(512, 1, 8), (512, 2, 16), (512, 3, 24), (512, 5, 32), (80, 5, 20)],
)
def test_concurrent_forwarded_requests_are_limited(
    max_connections, class_count, expected_count, monkeypatch
):
    monkeypatch.setattr(server, "compute_max_connections", lambda: max_connections)
    monkeypatch.setattr(forwarding, "FORWARD_TIMEOUT_SECONDS", 60)
    started_requests, owner_writers = [], []
    forward_request = forwarding.RequestForwarder.forward_request

    def record_request(*arguments):
        started_requests.append(arguments)
        return forward_request(*arguments)

    monkeypatch.setattr(forwarding.RequestForwarder, "forward_request", record_request)

    async def count_owner_connections():
        owner = await asyncio.start_server(
            lambda _, writer: owner_writers.append(writer), "127.0.0.1"
        )
        worker = make_worker(f"http://127.0.0.1:{owner.sockets[0].getsockname()[1]}")
        url = URL(worker.advertised_address)
        async with (
            server.serve_http(worker, None, LOOPBACK_POLICY, url.port),
            aiohttp.ClientSession() as session,
            asyncio.TaskGroup() as task_group,
        ):
            tasks = [
                task_group.create_task(session.request(method, url / path, json=body))
                for method, path, body in QUERIES[:class_count]
                for _ in range(REQUEST_COUNT // class_count)
            ]
            for _ in range(50):  # Lets any connection beyond the limit reach the owner.
                while len(started_requests) < REQUEST_COUNT or len(owner_writers) < expected_count:
                    await asyncio.sleep(0.01)
                await asyncio.sleep(0)
            connection_count = len(owner_writers)
            owner.close()
            for task in tasks:
                task.cancel()
        for writer in owner_writers:
            writer.close()
        return connection_count

    assert asyncio.run(count_owner_connections()) == expected_count


def test_saturated_query_class_blocks_no_other_class_or_owner():
    sent_urls, response_event = [], asyncio.Event()

    @contextlib.asynccontextmanager
    async def send_request(_, url, **options):
        sent_urls.append(str(url))
        await response_event.wait()
        yield SimpleNamespace(status=200, content_type="application/json", read=read_body)

    async def read_body():
        return b"{}"

    forwarder = forwarding.RequestForwarder(None, SimpleNamespace(request=send_request))

    async def forward_queries():
        queries = [("http://a", "slow")] * 100 + [("http://a", "fast"), ("http://b", "slow")]
        async with asyncio.TaskGroup() as task_group:
            for address, query_class in queries:
                url = URL(f"/{query_class}")
                request = SimpleNamespace(method="GET", rel_url=url, read=read_body)
                task_group.create_task(
                    forwarder.forward_request(request, address, [0], query_class)
                )
            await asyncio.sleep(0)
            assert sent_urls == ["http://a/slow"] * 8 + ["http://a/fast", "http://b/slow"]
            response_event.set()

    asyncio.run(forward_queries())
    assert len(sent_urls) == 102
    gc.collect()
    assert not forwarder._semaphores
