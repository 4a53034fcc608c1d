"""The request handlers of the query API.

Any worker serves any query: from a local shard, or by forwarding it to the partition's owner.
"""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Container
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec
from aiohttp import web

from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.queries.games import GameQuery
from stream_rater.engine.queries.parameters import NotFoundError
from stream_rater.engine.queries.pools import Pools, list_pools, merge_pool_pages
from stream_rater.engine.queries.prediction import AboutSides, PlayersPredictionQuery
from stream_rater.history.config import HistoryDatabaseError
from stream_rater.history.pages import HistoryQuery, StoredChanges
from stream_rater.history.sink.supervisor import SinkSupervisor
from stream_rater.web.forwarding import RequestForwarder, parse_requested_partitions
from stream_rater.web.query_budget import QueryBudget
from stream_rater.web.request_parsing import parse_query
from stream_rater.web.responses import ServiceUnavailableError, create_json_response
from stream_rater.web.routes import HISTORY_ROUTE, POOL_LIST_ROUTE, POOL_ROUTES, Route
from stream_rater.worker.worker import Worker

# Larger requests and predictions have their own query classes, so they do not throttle small ones.
MAX_SMALL_REQUEST_BYTES = 2048
MAX_SMALL_PREDICTION_SIDES = 16


class QueryHandlers:
    def __init__(
        self,
        worker: Worker,
        forwarder: RequestForwarder,
        sink_supervisor: SinkSupervisor | None,
        budget: QueryBudget,
    ) -> None:
        self._worker, self._forwarder, self._sink_supervisor = worker, forwarder, sink_supervisor
        self._budget = budget

    def register_routes(self, router: web.UrlDispatcher) -> None:
        router.add_get(POOL_LIST_ROUTE.path, self._handle_pool_list)
        for route in (*POOL_ROUTES, HISTORY_ROUTE):
            # aiohttp's default pattern for a path parameter excludes braces, which ids may contain.
            # So give each parameter a pattern that excludes only the slash.
            path = route.path.replace("}", ":[^/]+}")
            router.add_route(route.method, path, functools.partial(self._handle_pool_query, route))

    async def _handle_pool_query(self, route: Route, request: web.Request) -> web.Response:
        query = await self._parse_query(request, route)
        self._require_topic_metadata()
        partition = self._worker.get_pool_partition(query.pool)
        is_large = _count_predicted_sides(query) > MAX_SMALL_PREDICTION_SIDES
        query_class = "large prediction" if is_large else route.operation_id
        extra_arguments: list[object] = []
        if route is HISTORY_ROUTE:
            async with self._admit_query(query_class, [partition]):
                is_local = self._worker.get_shard(partition) is not None
            if not is_local:
                return await self._forward_query(request, partition, query_class)
            extra_arguments.append(await self._read_stored_changes(query))
        elif isinstance(query, GameQuery):
            cache = self._worker.rejection_cache
            extra_arguments.append(cache.get_rejection(query.pool, query.game_id))
        async with self._admit_query(query_class, [partition]):
            # Get the shard after the last await, during which the partition may have been revoked.
            if shard := self._worker.get_shard(partition):
                self._require_pool_not_halted(partition, query.pool)
                return create_json_response(route.execute_query(shard, query, *extra_arguments))
        return await self._forward_query(request, partition, query_class)

    async def _parse_query(self, request: web.Request, route: Route) -> Any:
        # `request` caches the body, so `parse_query` does not suspend.
        byte_count = len(request.raw_path) + len(await request.read())
        query_class = "large request" if byte_count > MAX_SMALL_REQUEST_BYTES else "small request"
        async with self._budget.admit_query(query_class):
            return await parse_query(request, route.query_type)

    def _admit_query(
        self, query_class: str, partitions: Container[int]
    ) -> AbstractAsyncContextManager[None]:
        return self._budget.admit_query(
            query_class, lambda: self._worker.wait_for_busy_shards(partitions)
        )

    async def _forward_query(
        self, request: web.Request, partition: int, query_class: str
    ) -> web.Response:
        owner_address = self._forwarder.get_owner_address(partition, request)
        return await self._forwarder.forward_request(
            request, owner_address, [partition], query_class
        )

    async def _read_stored_changes(self, query: HistoryQuery) -> StoredChanges:
        if not self._sink_supervisor:
            raise NotFoundError("the history is off; set STREAM_RATER_HISTORY to enable it")
        try:
            return await self._sink_supervisor.reader.read_changes(query)
        except HistoryDatabaseError as error:
            raise ServiceUnavailableError(str(error)) from error

    async def _handle_pool_list(self, request: web.Request) -> web.Response:
        """Merge one page of pools from all partition owners.

        The request fails if any partition is unavailable, because a client could not distinguish
        a partial list from a complete one.
        """
        query = await self._parse_query(request, POOL_LIST_ROUTE)
        self._require_topic_metadata()
        partitions = parse_requested_partitions(request, self._worker.partition_count)
        local_pools: list[Pool] = []
        partitions_by_owner = defaultdict(list)
        query_class = POOL_LIST_ROUTE.operation_id
        async with self._admit_query(query_class, partitions):
            for partition in partitions:
                if shard := self._worker.get_shard(partition):
                    local_pools += shard.pools.values()
                else:
                    owner_address = self._forwarder.get_owner_address(partition, request)
                    partitions_by_owner[owner_address].append(partition)
            local_page = list_pools(local_pools, query)
        forwarded_requests = (
            self._forwarder.forward_request(request, owner_address, owned_partitions, query_class)
            for owner_address, owned_partitions in partitions_by_owner.items()
        )
        responses = await asyncio.gather(*forwarded_requests)
        for response in responses:
            if response.status != 200:
                return response
        async with self._budget.admit_query("pool list merge"):
            pages = [msgspec.json.decode(response.text or "", type=Pools) for response in responses]
            return create_json_response(merge_pool_pages([local_page, *pages], query.limit))

    def _require_pool_not_halted(self, partition: int, pool: str) -> None:
        if halt := self._worker.processors[partition].checkpoint.get_open_halt(pool):
            raise ServiceUnavailableError(
                f"pool {pool!r} is halted at ledger offset {halt.offset}, "
                "so its ratings are out of date"
            )

    def _require_topic_metadata(self) -> None:
        if not self._worker.partition_count:
            raise ServiceUnavailableError("this worker has not connected to Kafka yet")


def _count_predicted_sides(query: Any) -> int:
    """Return the number of sides in `query`, or 0 if it is not a prediction."""
    if isinstance(query, AboutSides):
        return len(query.players or query.teams or ())
    return len(query.player) if isinstance(query, PlayersPredictionQuery) else 0
