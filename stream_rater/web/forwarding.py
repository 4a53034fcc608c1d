"""Forwarding of a request to the worker that owns its partition, with at most one hop."""

import asyncio
from weakref import WeakValueDictionary

import aiohttp
from aiohttp import web
from yarl import URL

from stream_rater.errors import UserError
from stream_rater.web.responses import JSON_CONTENT_TYPE, ServiceUnavailableError
from stream_rater.worker.partition.processor import PartitionState
from stream_rater.worker.worker import Worker

FORWARDED_PARTITIONS_HEADER = "Stream-Rater-Partitions"
"""Identifies a forwarded request, and lists the partitions that the receiver should own."""
FORWARD_TIMEOUT_SECONDS = 4
"""Includes the wait for a free connection."""
MAX_CONNECTIONS_PER_OWNER = 32
MAX_CONNECTIONS_PER_QUERY_CLASS = 8
"""Per owner. A class that is over its budget queues at the owner, and occupies its connections."""


def create_forwarding_session(
    headers: dict[str, str], max_connections: int
) -> aiohttp.ClientSession:
    """Return a session that sends `headers`, and at most `max_connections` requests at a time."""
    connector = aiohttp.TCPConnector(
        limit=max_connections, limit_per_host=MAX_CONNECTIONS_PER_OWNER
    )
    return aiohttp.ClientSession(headers=headers, connector=connector)


class RequestForwarder:
    def __init__(self, worker: Worker, session: aiohttp.ClientSession) -> None:
        self._worker, self._session = worker, session
        self._semaphores = WeakValueDictionary[tuple[str, str], asyncio.Semaphore]()
        """By owner address and query class. An entry exists only while a request uses it."""

    def get_owner_address(self, partition: int, request: web.Request) -> str:
        """Return the address to forward `request` to, for a partition with no readable local shard.

        Raises `ServiceUnavailableError` if this worker's assignment is unconfirmed, if the owner is
        unknown or has this worker's address, or if `request` has already been forwarded.
        """
        worker = self._worker
        if not (worker.membership and worker.membership.is_assignment_confirmed):
            raise ServiceUnavailableError(
                "this worker is not a confirmed member of its consumer group"
            )
        if processor := worker.processors.get(partition):
            is_rating = processor.state is PartitionState.RATING
            state = "busy with a correction or backlog" if is_rating else processor.state
            raise ServiceUnavailableError(f"partition {partition} is {state}")
        is_forwarded = FORWARDED_PARTITIONS_HEADER in request.headers
        if is_forwarded or not (owner_address := worker.membership.get_owner_address(partition)):
            raise ServiceUnavailableError(f"partition {partition} is moving to another worker")
        if owner_address == worker.advertised_address:
            raise ServiceUnavailableError(
                f"two workers advertise {owner_address}: set a distinct --advertise on each"
            )
        return owner_address

    async def forward_request(
        self,
        request: web.Request,
        owner_address: str,
        partitions: list[int],
        query_class: str,
    ) -> web.Response:
        """Send `request` to the owner of `partitions`, and return its JSON response.

        Raises `ServiceUnavailableError` if the owner is unreachable, rejects this worker's token,
        or responds with another content type.
        """
        url = URL(owner_address + request.rel_url.raw_path_qs, encoded=True)
        method = "POST" if request.method == "POST" else "GET"
        headers = {FORWARDED_PARTITIONS_HEADER: ",".join(map(str, partitions))}
        request_body = await request.read() or None
        owner = f"the partition owner at {owner_address}"
        semaphore = self._semaphores.setdefault(
            (owner_address, query_class), asyncio.Semaphore(MAX_CONNECTIONS_PER_QUERY_CLASS)
        )
        try:
            async with (
                asyncio.timeout(FORWARD_TIMEOUT_SECONDS),
                semaphore,
                self._session.request(
                    method, url, data=request_body, headers=headers, allow_redirects=False
                ) as response,
            ):
                response_body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServiceUnavailableError(f"{owner} did not respond") from error
        if response.status in (401, 403):
            raise ServiceUnavailableError(
                f"{owner} rejected the forwarded request with status {response.status}: "
                "give all workers the same token"
            )
        if response.content_type != JSON_CONTENT_TYPE:
            raise ServiceUnavailableError(
                f"{owner} responded with status {response.status} and {response.content_type}, "
                f"expected {JSON_CONTENT_TYPE}"
            )
        return web.Response(
            body=response_body, status=response.status, content_type=JSON_CONTENT_TYPE
        )


def parse_requested_partitions(request: web.Request, partition_count: int) -> list[int]:
    """Return the partitions that a forwarded request lists, or all for a client's request."""
    header_value = request.headers.get(FORWARDED_PARTITIONS_HEADER)
    if header_value is None:
        return list(range(partition_count))
    try:
        return sorted({int(partition) for partition in header_value.split(",")})
    except ValueError as error:
        raise UserError(
            f"the `{FORWARDED_PARTITIONS_HEADER}` header is reserved for requests between workers"
        ) from error
