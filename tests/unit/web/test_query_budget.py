"""The query budget: its shares in virtual time, and the routes to which it applies."""

import asyncio
from collections import Counter

import pytest

from stream_rater.web import query_budget
from stream_rater.web.query_budget import MAX_LOOP_SHARE, QUEUE_TIMEOUT_SECONDS, QueryBudget
from stream_rater.web.responses import ServiceUnavailableError
from stream_rater.web.routes import ROUTES
from stream_rater.worker.stats import WorkerStats
from tests.faults.simulation.clock import VirtualTimeLoop
from tests.unit.web.test_server import LOOPBACK_POLICY, make_worker, send_request


class BudgetSimulation:
    def __init__(self):
        self.loop, self.stats = VirtualTimeLoop(), WorkerStats()
        self.budget = QueryBudget(self.stats, self.loop.time)
        self.used_seconds, self.rejection_counts = Counter(), Counter()

    async def run_query(self, query_class, cost_seconds, wait_for_data=None):
        try:
            async with self.budget.admit_query(query_class, wait_for_data):
                self.loop.block(cost_seconds)
                self.used_seconds[query_class] += cost_seconds
        except ServiceUnavailableError:
            self.rejection_counts[query_class] += 1

    async def repeat_query(self, query_class, cost_seconds, interval_seconds=0.0):
        while self.loop.time() < 100:
            await self.run_query(query_class, cost_seconds)
            await asyncio.sleep(interval_seconds)

    def run_clients(self, *clients):
        async def gather_clients():
            await asyncio.gather(*clients)

        self.loop.run_until_complete(gather_clients())


@pytest.fixture
def simulation():
    simulation = BudgetSimulation()
    yield simulation
    simulation.loop.close()


@pytest.mark.parametrize("costs_seconds", [[0.6], [0.01], [3.0], [0.6, 0.2, 0.05, 0.01]], ids=str)
def test_saturating_classes_divide_max_loop_share_equally(simulation, costs_seconds):
    simulation.run_clients(
        *(simulation.repeat_query(str(cost), cost) for cost in costs_seconds for _ in range(20))
    )
    for cost in costs_seconds:
        share = simulation.used_seconds[str(cost)] / simulation.loop.time()
        assert share == pytest.approx(MAX_LOOP_SHARE / len(costs_seconds), abs=0.02)
    assert simulation.stats.rejected_query_count == simulation.rejection_counts.total()


def test_cheap_queries_are_not_rejected_while_expensive_queries_saturate_budget(simulation):
    simulation.run_clients(
        *(simulation.repeat_query("expensive", 0.6) for _ in range(50)),
        *(simulation.repeat_query("cheap", 0.001, 0.1) for _ in range(20)),
    )
    assert set(simulation.rejection_counts) == {"expensive"}
    assert simulation.used_seconds["cheap"] > 5


@pytest.mark.parametrize("cost_seconds", [0.01, 0.6])
def test_single_sequential_client_is_delayed_but_not_rejected(simulation, cost_seconds):
    simulation.run_clients(simulation.repeat_query("query", cost_seconds))
    assert not simulation.rejection_counts
    share = simulation.used_seconds["query"] / simulation.loop.time()
    assert share == pytest.approx(MAX_LOOP_SHARE, abs=0.01)


def test_queries_that_waited_for_busy_shard_do_not_run_in_one_burst(simulation):
    async def wait_for_shard():
        if simulation.loop.time() < 1:
            await asyncio.sleep(1)

    simulation.run_clients(*(simulation.run_query("query", 0.6, wait_for_shard) for _ in range(50)))
    assert simulation.rejection_counts["query"] == 48


def test_query_over_budget_is_rejected_after_queue_timeout(simulation):
    simulation.run_clients(simulation.run_query("query", 2), simulation.run_query("query", 0))
    assert simulation.rejection_counts == {"query": 1}
    assert simulation.loop.time() == pytest.approx(2 + QUEUE_TIMEOUT_SECONDS)


def test_budget_recovers_within_seconds_after_process_was_suspended_in_query(simulation):
    simulation.run_clients(simulation.run_query("query", 3600))
    simulation.loop.block(4)
    simulation.run_clients(simulation.run_query("query", 0))
    assert not simulation.rejection_counts


@pytest.fixture
def exhaust_budget(monkeypatch):
    """`exhaust_budget(worker, query_class)` keeps that class over its budget on `worker`."""

    def exhaust_budget(worker, exhausted_class):
        def get_excess_seconds(budget, query_class):
            return float(budget._stats is worker.stats and query_class == exhausted_class)

        monkeypatch.setattr(query_budget, "QUEUE_TIMEOUT_SECONDS", 0)
        monkeypatch.setattr(QueryBudget, "_get_excess_seconds", get_excess_seconds)

    return exhaust_budget


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.operation_id)
def test_route_over_budget_on_owner_returns_503_through_forwarding(route, exhaust_budget):
    owner = make_worker()
    exhaust_budget(owner, route.operation_id)
    path = route.path.format(pool="default", player="ana", game_id="1", season="1")
    if route.operation_id in ("players", "match"):
        path += "?player=ana&player=bo"
    response = send_request(
        path,
        make_worker(owner.advertised_address),
        method=route.method,
        peers=[(owner, LOOPBACK_POLICY)],
        json={"players": [1, 2]} if route.method == "POST" else None,
    )
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert f"overloaded: `{route.operation_id}`" in response.text
    assert owner.stats.rejected_query_count == 1


@pytest.mark.parametrize(
    ("exhausted_class", "path", "expected_status"),
    [
        (
            "large prediction",
            f"/pools/a/prediction?{'&'.join(f'player={n}' for n in range(17))}",
            503,
        ),
        (
            "large prediction",
            f"/pools/a/prediction?{'&'.join(f'player={n}' for n in range(16))}",
            200,
        ),
        ("large request", f"/pools/default/players?{'player=ana&' * 200}", 503),
        ("large request", "/pools/default/players?player=ana", 200),
        ("metrics", "/metrics", 503),
        ("small request", "/healthz", 200),
    ],
    ids=lambda value: str(value)[:30],
)
def test_exhausted_class_rejects_only_its_requests(
    exhausted_class, path, expected_status, exhaust_budget
):
    worker = make_worker()
    exhaust_budget(worker, exhausted_class)
    assert send_request(path, worker).status == expected_status
