"""A shard whose update fails is discarded, so that no game is lost or published twice."""

import asyncio
import errno

import pytest
from msgspec.structs import replace

from stream_rater.engine.shard import Shard
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.checkpoint import encode_checkpoint
from stream_rater.worker.partition.processor import PartitionState
from tests.faults.simulation.fault_free import (
    IDLE_SECONDS,
    append_game,
    create_processor,
    get_published_versions,
    run_until_idle,
)

ALLOCATION_ERROR = OSError(errno.ENOMEM, "Cannot allocate memory")
RETRIED_ERRORS = [ALLOCATION_ERROR, MemoryError(), TimeoutError()]


@pytest.fixture(params=["event loop", "thread"])
def update_location(request, monkeypatch):
    """Run the test with shard updates on the event loop, and again with them in a thread."""
    monkeypatch.setattr(
        LedgerApplier, "_needs_thread", lambda self, entry: request.param == "thread"
    )


def intercept_next_change(monkeypatch, method_name, callback):
    """Call `callback` once, after `Shard.<method_name>` has next changed a rating."""
    method = getattr(Shard, method_name)

    def call_method(shard, *arguments):
        result = method(shard, *arguments)
        if result.change_batches:
            monkeypatch.setattr(Shard, method_name, method)
            callback()
        return result

    monkeypatch.setattr(Shard, method_name, call_method)


def fail_next_change(monkeypatch, method_name, error):
    def raise_error():
        raise error

    intercept_next_change(monkeypatch, method_name, raise_error)


@pytest.mark.usefixtures("update_location")
@pytest.mark.parametrize("error", RETRIED_ERRORS, ids=repr)
def test_processor_after_failed_apply_publishes_game(
    runner, simulated_broker, processor, error, monkeypatch
):
    fail_next_change(monkeypatch, "apply_entry", error)
    append_game(simulated_broker, 2)
    served_shard = runner.run(run_until_idle(processor))
    assert get_published_versions(simulated_broker) == [(1, "game"), (2, "game")]
    assert simulated_broker.checkpoint.halts == ()
    assert served_shard.pools["default"].players["version"].tolist() == [2, 2]
    assert processor._stats.processor_error_count == 1


def change_ratings_digest(broker):
    """Store a digest that differs from the shard's, so that the next recovery recalculates."""
    checkpoint = broker.checkpoint
    checkpoint = replace(checkpoint, position=replace(checkpoint.position, ratings_digest=1))
    broker.append_checkpoint(broker.producer, encode_checkpoint(checkpoint))


def test_unexpected_recalculation_error_rejects_partition(
    runner, simulated_broker, processor, monkeypatch
):
    change_ratings_digest(simulated_broker)
    monkeypatch.setattr(Shard, "recalculate_ratings", lambda *_: 1 / 0)
    processor = create_processor(simulated_broker)
    runner.run(run_until_idle(processor))
    assert processor.state is PartitionState.REJECTED
    assert get_published_versions(simulated_broker) == [(1, "game")]


@pytest.mark.usefixtures("update_location")
@pytest.mark.parametrize("error", RETRIED_ERRORS, ids=repr)
def test_processor_after_failed_recalculation_skips_no_version(
    runner, simulated_broker, processor, error, monkeypatch
):
    change_ratings_digest(simulated_broker)
    fail_next_change(monkeypatch, "recalculate_ratings", error)
    processor = create_processor(simulated_broker)
    runner.run(run_until_idle(processor))
    assert get_published_versions(simulated_broker) == [(1, "game"), (2, "recalculated")]
    assert processor._stats.processor_error_count == 1


@pytest.mark.usefixtures("update_location")
def test_processor_after_unreproducible_error_halts_no_pool(
    runner, simulated_broker, processor, monkeypatch
):
    fail_next_change(monkeypatch, "apply_entry", ZeroDivisionError())
    append_game(simulated_broker, 2)
    runner.run(run_until_idle(processor))
    assert not processor.is_busy
    assert simulated_broker.checkpoint.halts == ()
    assert get_published_versions(simulated_broker) == [(1, "game"), (2, "game")]


def test_processor_cancelled_during_threaded_apply_discards_shard(
    runner, simulated_broker, processor, monkeypatch
):
    async def cancel_during_apply():
        task = asyncio.create_task(processor.run())
        intercept_next_change(monkeypatch, "apply_entry", task.cancel)
        await asyncio.wait([task], timeout=IDLE_SECONDS)
        assert task.cancelled()

    monkeypatch.setattr(LedgerApplier, "_needs_thread", lambda self, entry: True)
    append_game(simulated_broker, 2)
    runner.run(cancel_during_apply())
    assert not processor.is_busy
    runner.run(run_until_idle(processor))
    assert get_published_versions(simulated_broker) == [(1, "game"), (2, "game")]
