"""The gauges that a worker computes from its pools."""

from types import SimpleNamespace

from stream_rater.metrics.worker_metrics import WorkerMetrics
from stream_rater.worker.stats import WorkerStats
from tests.support.event_factories import make_duel
from tests.support.in_memory_ledger import InMemoryLedger


def test_permanent_fingerprints_gauge_counts_distinct_ids_of_all_pools():
    ledger = InMemoryLedger()
    late_game = make_duel("late", rate_if_late=True)
    ledger.apply_games(make_duel("g1"), late_game, late_game, late_game | {"pool": "blitz"})
    worker = SimpleNamespace(
        is_ready=True,
        is_configuration_ignored=False,
        processors={},
        ingest_consumer=None,
        stats=WorkerStats(),
    )
    samples = WorkerMetrics(worker).collect_samples(list(ledger.shard.pools.values()))
    values = {family.full_name: value for (family, _), value in samples}
    assert values["stream_rater_permanent_fingerprints"] == 2
