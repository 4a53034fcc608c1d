"""The worker's HTTP server."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import AsyncIterator
from typing import cast

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST
from yarl import URL

from stream_rater.errors import UserError
from stream_rater.history.sink.supervisor import SinkSupervisor
from stream_rater.metrics.collector import MetricsCollector
from stream_rater.web.auth import TOKEN_SETUP_HINT, AuthPolicy
from stream_rater.web.connections import (
    ConnectionLimiter,
    LimitedConnection,
    RequestHandler,
    compute_max_connections,
)
from stream_rater.web.forwarding import RequestForwarder, create_forwarding_session
from stream_rater.web.handlers import QueryHandlers
from stream_rater.web.query_budget import QueryBudget
from stream_rater.web.responses import create_error_response, handle_errors
from stream_rater.web.static_files import register_static_routes
from stream_rater.worker.worker import Worker

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 256 << 10
"""The limit for a request body, and for a request line, which may list hundreds of players."""
MAX_PATH_SEGMENTS = 32
"""aiohttp's router takes time proportional to a path's length times its segment count."""


@contextlib.asynccontextmanager
async def serve_http(
    worker: Worker, sink_supervisor: SinkSupervisor | None, auth_policy: AuthPolicy, port: int
) -> AsyncIterator[None]:
    """Serve HTTP on `port` until the context exits. Raises `UserError` if the bind fails.

    `sink_supervisor` is None if the history is off.
    """
    max_connections, budget = compute_max_connections(), QueryBudget(worker.stats)
    limiter = ConnectionLimiter(max_connections, worker.stats)
    async with contextlib.AsyncExitStack() as stack:
        session = create_forwarding_session(auth_policy.auth_headers, max_connections // 4)
        await stack.enter_async_context(session)
        handlers = QueryHandlers(worker, RequestForwarder(worker, session), sink_supervisor, budget)
        runner = web.AppRunner(
            _create_application(worker, auth_policy, handlers, budget),
            access_log=None,
            shutdown_timeout=1,
            max_line_size=MAX_REQUEST_BYTES,
            # A handler ends with its connection, so the connection limit also bounds the handlers.
            handler_cancellation=True,
            # `limiter` counts the bytes on the wire, which must not expand in memory.
            auto_decompress=False,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.callback(asyncio.create_task(limiter.enforce_timeouts()).cancel)
        listener = await _start_listening(runner, limiter, auth_policy, port)
        stack.callback(listener.close)
        logger.info("serving %s", worker.advertised_address)
        yield


def resolve_advertised_address(bind_host: str, port: int, advertise: str | None) -> str:
    """Return the URL at which other workers reach this worker.

    `advertise` is the value of `--advertise`, a host or a URL. The default is `bind_host`, or the
    machine's fully qualified name if `bind_host` is a wildcard address.
    """
    if advertise and "://" in advertise:
        return advertise.rstrip("/")
    host = advertise or (socket.getfqdn() if bind_host in ("0.0.0.0", "::") else bind_host)
    try:
        return str(URL.build(scheme="http", host=host, port=port))
    except ValueError as error:
        raise UserError(f"the advertised address {host!r} is neither a host nor a URL") from error


async def _start_listening(
    runner: web.AppRunner, limiter: ConnectionLimiter, auth_policy: AuthPolicy, port: int
) -> asyncio.Server:
    host, http_server = auth_policy.bind_host, runner.server
    assert http_server
    http_server.request_handler = functools.partial(_handle_request, http_server.request_handler)
    try:
        listener = await asyncio.get_running_loop().create_server(
            lambda: LimitedConnection(limiter, http_server()), host, port, backlog=128
        )
    except OSError as error:
        raise UserError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    if auth_policy.rejects_all_queries:
        logger.warning(
            "all queries are rejected, because %s is not a loopback address: %s",
            host,
            TOKEN_SETUP_HINT,
        )
    return listener


async def _handle_request(
    route_request: RequestHandler, request: web.BaseRequest
) -> web.StreamResponse:
    """Apply the limits that precede routing, and so every middleware, and call `route_request`."""
    if request.transport is None or request.transport.is_closing():
        raise asyncio.CancelledError  # As `handler_cancellation` does for a running handler.
    if request.rel_url.raw_path.count("/") > MAX_PATH_SEGMENTS:
        response = create_error_response(f"the path has over {MAX_PATH_SEGMENTS} segments", 404)
        response.force_close()
        return response
    connection = cast(LimitedConnection, request.transport.get_protocol())
    return await connection.handle_request(request, route_request)


def _create_application(
    worker: Worker, auth_policy: AuthPolicy, handlers: QueryHandlers, budget: QueryBudget
) -> web.Application:
    collector = MetricsCollector(worker)

    async def handle_metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        async with budget.admit_query(
            "metrics", lambda: worker.wait_for_busy_shards(worker.processors)
        ):
            return web.Response(body=collector.render_metrics(), headers=headers)

    async def handle_liveness_probe(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def handle_readiness_probe(_: web.Request) -> web.Response:
        if worker.is_ready:
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    middlewares = handle_errors, auth_policy.create_middleware(worker.advertised_address)
    application = web.Application(middlewares=middlewares, client_max_size=MAX_REQUEST_BYTES)
    handlers.register_routes(application.router)
    register_static_routes(application.router)
    application.router.add_get("/metrics", handle_metrics)
    application.router.add_get("/healthz", handle_liveness_probe)
    application.router.add_get("/readyz", handle_readiness_probe)
    return application
