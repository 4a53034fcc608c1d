"""An unexpected exception halts one pool, until a `resume` command retries or skips the entry."""

import json
from unittest.mock import AsyncMock, Mock

import pytest
from msgspec.structs import replace

from stream_rater.admin.copy_ledger.inspection import inspect_partition
from stream_rater.admin.lag import LagMonitor
from stream_rater.engine.commands import dispatcher
from stream_rater.engine.config.settings import Configuration, PoolSettings
from stream_rater.engine.entries import CommandEntry, ConfigEntry, TickEntry
from stream_rater.engine.pool.pool import Pool
from stream_rater.events.commands import AdjustRating, decode_command
from stream_rater.events.raw_record import OffsetRange
from stream_rater.worker.partition import output_splitter
from stream_rater.worker.partition import processor as processor_module
from stream_rater.worker.partition.processor import PartitionState
from tests.faults.failing_entries import fail_change_encoding, fail_games
from tests.faults.simulation.fault_free import FaultFreeConnection, create_processor, run_until_idle
from tests.faults.simulation.kafka import SimulatedStorage
from tests.support.event_factories import make_batch, make_command, make_duel


class Partition:
    """A simulated partition, which a new processor recovers for each `run_processor` call."""

    def __init__(self, runner, broker):
        self.runner, self.broker = runner, broker
        self.run_processor()

    def run_processor(self):
        self.processor = create_processor(self.broker)
        return self.runner.run(run_until_idle(self.processor))

    def append_entry(self, entry):
        """Append `entry`, and return its offset."""
        self.broker.append_entry(entry)
        return len(self.broker.ledger) - 1

    def append_games(self, *game_ids):
        """Append one record. Ids that end with "x" belong to the pool `x`, the others to `y`."""
        games = [
            make_duel(game_id, pool="x" if game_id[-1] == "x" else "y") for game_id in game_ids
        ]
        return self.append_entry(make_batch(games))

    def append_command(self, command_type, **fields):
        command = decode_command(json.dumps(make_command(command_type, "x", **fields)).encode())
        return self.append_entry(CommandEntry(command, 0))

    def list_causes(self, pool):
        """Return the game id or the reason of each published change of one player of `pool`."""
        changes = [
            change
            for change in self.broker.output.changes
            if (change["pool"], change["player"]) == (pool, "ana")
        ]
        assert [change["version"] for change in changes] == list(range(1, len(changes) + 1))
        return [change["game_id"] or change["reason"] for change in changes]

    def list_open_halts(self):
        return [(halt.pool, halt.offset, halt.entry) for halt in self.broker.checkpoint.open_halts]

    def list_results(self):
        results = self.broker.output.command_results
        return [(result["type"], result["status"]) for result in results]


@pytest.fixture
def partition(runner, simulated_broker, monkeypatch):
    fail_games(monkeypatch.setattr)
    return Partition(runner, simulated_broker)


@pytest.fixture
def halt_offset(partition):
    """The offset at which the game `bad-x` has halted the pool `x`."""
    partition.append_games("1x", "1y")
    offset = partition.append_games("2x", "2y", "bad-x", "3x", "3y")
    partition.append_games("4x", "4y")
    partition.run_processor()
    return offset


def raise_error(*_):
    raise ZeroDivisionError("injected")


def test_failing_game_halts_only_its_pool_from_that_game_on(partition, halt_offset):
    assert partition.list_open_halts() == [("x", halt_offset, "game 'bad-x'")]
    assert partition.broker.checkpoint.halts[0].error == "ZeroDivisionError('injected')"
    assert partition.list_causes("x") == ["1x", "2x"]
    assert partition.list_causes("y") == ["1y", "2y", "3y", "4y"]


def test_failing_game_after_record_without_output_halts_pool(partition):
    partition.append_entry(TickEntry(0))
    offset = partition.append_games("bad-x")
    partition.run_processor()
    assert partition.list_open_halts() == [("x", offset, "game 'bad-x'")]
    assert partition.processor._stats.processor_error_count == 1


def test_skip_applies_later_games_and_commands_in_order(partition, halt_offset):
    partition.append_command("adjust", player="ana", points=5)
    partition.append_games("5x")
    partition.run_processor()
    assert partition.list_results() == []
    partition.append_command("resume", offset=halt_offset, skip=True)
    partition.append_games("6x")
    partition.run_processor()
    partition.run_processor()
    assert partition.list_causes("x") == ["1x", "2x", "3x", "4x", "adjust", "5x", "6x"]
    assert partition.list_results() == [("resume", "applied"), ("adjust", "applied")]
    result = partition.broker.output.command_results[0]
    assert (result["asked_by"], result["why"], result["message"]) == (
        "a test",
        "a test reason",
        f"skipped game 'bad-x' at ledger offset {halt_offset}; the pool resumes",
    )
    assert partition.list_open_halts() == []


def test_fixed_release_keeps_pool_halted_until_retry(partition, halt_offset, monkeypatch):
    monkeypatch.undo()
    partition.run_processor()
    assert partition.list_causes("x") == ["1x", "2x"]
    partition.append_command("resume", offset=halt_offset)
    partition.run_processor()
    assert partition.list_causes("x") == ["1x", "2x", "bad-x", "3x", "4x"]


def test_fixed_release_does_not_rate_skipped_game(partition, halt_offset, monkeypatch):
    partition.append_command("resume", offset=halt_offset, skip=True)
    partition.run_processor()
    monkeypatch.undo()
    shard = partition.run_processor()
    assert partition.list_causes("x") == ["1x", "2x", "3x", "4x"]
    assert shard.pools["x"].players["version"].tolist() == [4, 4]


def test_retry_without_fix_halts_at_same_game(partition, halt_offset):
    partition.append_command("resume", offset=halt_offset)
    partition.run_processor()
    assert partition.list_open_halts() == [("x", halt_offset, "game 'bad-x'")]
    assert partition.list_causes("x") == ["1x", "2x"]


def test_duplicate_skip_does_not_skip_next_failing_game_of_record(partition):
    offset = partition.append_games("bad-1x", "bad-2x", "3x")
    for _ in range(2):
        partition.append_command("resume", offset=offset, skip=True, command_id="skip")
    partition.run_processor()
    assert partition.list_open_halts() == [("x", offset, "game 'bad-2x'")]


def test_resume_at_other_offset_is_rejected(partition, halt_offset):
    partition.append_command("resume", offset=halt_offset + 1, skip=True)
    partition.run_processor()
    assert partition.list_results() == [("resume", "refused")]
    assert len(partition.list_open_halts()) == 1


def test_skipped_command_and_its_duplicate_are_rejected(partition, monkeypatch):
    monkeypatch.setitem(dispatcher._COMMAND_HANDLERS, AdjustRating, raise_error)
    partition.append_games("1x")
    offset = partition.append_command("adjust", player="ana", points=5, command_id="c1")
    partition.append_command("adjust", player="ana", points=5, command_id="c1")
    partition.append_games("2x")
    partition.run_processor()
    assert partition.list_open_halts() == [("x", offset, "`adjust` command 'c1'")]
    partition.append_command("resume", offset=offset, skip=True)
    partition.run_processor()
    assert partition.list_results() == [("resume", "applied"), *[("adjust", "refused")] * 2]
    assert partition.list_causes("x") == ["1x", "2x"]


@pytest.mark.parametrize(
    ("method_name", "entry", "description"),
    [
        ("close_calibration_window", TickEntry(0), "the tick"),
        (
            "apply_settings",
            ConfigEntry(Configuration(revision=1, defaults=PoolSettings(model="glicko")), 0),
            "the new settings",
        ),
    ],
)
def test_failing_shard_wide_entry_halts_only_failing_pool(
    partition, monkeypatch, method_name, entry, description
):
    method = getattr(Pool, method_name)
    partition.append_games("1x", "1y")
    offset = partition.append_entry(entry)
    partition.append_games("2x", "2y")
    partition.append_entry(entry)
    with monkeypatch.context() as context:
        context.setattr(
            Pool,
            method_name,
            lambda pool, *arguments: (raise_error if pool.name == "x" else method)(
                pool, *arguments
            ),
        )
        partition.run_processor()
    assert partition.list_open_halts() == [("x", offset, description)]
    assert partition.list_causes("y")[-1] == "2y"
    partition.append_command("resume", offset=offset)
    partition.append_command("resume", offset=offset, skip=True)
    partition.run_processor()
    assert partition.list_results() == [("resume", "refused"), ("resume", "applied")]
    assert partition.list_causes("x") == ["1x", "2x"]


def test_failure_that_requires_several_games_halts_pool_at_first_game(partition, monkeypatch):
    rate_games = Pool.rate_games
    monkeypatch.setattr(
        Pool,
        "rate_games",
        lambda *arguments: (raise_error if len(arguments[2]) > 1 else rate_games)(*arguments),
    )
    offset = partition.append_games("1y", "1x", "2x")
    partition.run_processor()
    assert partition.list_open_halts() == [("x", offset, "game '1x'")]
    assert partition.list_causes("y") == ["1y"]


def test_failure_of_published_game_rejects_partition(partition, halt_offset, monkeypatch, caplog):
    fail_games(monkeypatch.setattr, lambda game_id: game_id == "1y")
    partition.run_processor()
    assert partition.processor.state is PartitionState.REJECTED
    assert "in a replay; run the release that published them" in caplog.text
    assert partition.list_open_halts() == [("x", halt_offset, "game 'bad-x'")]


def test_halt_beyond_size_limit_rejects_partition(partition, monkeypatch):
    monkeypatch.setattr(processor_module, "MAX_HALT_LOG_BYTES", 10)
    partition.append_games("bad-x")
    partition.run_processor()
    assert partition.processor.state is PartitionState.REJECTED
    assert partition.list_open_halts() == []


def test_inspection_reports_trimmed_deferred_entries(partition, halt_offset, monkeypatch):
    storage = SimulatedStorage(partition.broker, FaultFreeConnection())
    offset_ranges = iter([OffsetRange(halt_offset + 1, len(partition.broker.ledger))])
    get_ledger_offsets = storage.get_ledger_offsets

    async def get_trimmed_offsets_once():
        return next(offset_ranges, None) or await get_ledger_offsets()

    monkeypatch.setattr(storage, "get_ledger_offsets", get_trimmed_offsets_once)
    assert partition.runner.run(inspect_partition(storage, 1)).errors == [
        f"the entries that halted pool 'x' has deferred from offset {halt_offset} are trimmed"
    ]


def test_change_encoding_error_halts_only_its_pool(partition, monkeypatch):
    fail_change_encoding(monkeypatch.setattr, lambda game_id: game_id == "2x")
    partition.append_entry(TickEntry(0))
    offset = partition.append_games("1x", "1y", "2x", "3x", "2y")
    partition.run_processor()
    assert partition.list_open_halts() == [("x", offset, "game '2x'")]
    assert partition.broker.checkpoint.halts[0].error == "ZeroDivisionError('injected')"
    assert (partition.list_causes("x"), partition.list_causes("y")) == (["1x"], ["1y", "2y"])
    assert partition.processor._validation_end is None
    monkeypatch.undo()
    partition.append_command("resume", offset=offset)
    partition.run_processor()
    assert partition.list_causes("x") == ["1x", "2x", "3x"]


def test_dead_letter_encoding_error_halts_only_its_pool(partition, monkeypatch):
    monkeypatch.setattr(output_splitter, "create_dead_letter", raise_error)
    partition.append_games("1x")
    conflicting_game = make_duel("1x", pool="x") | {"players": ["ana", "cy"]}
    offset = partition.append_entry(make_batch([conflicting_game, make_duel("1y", pool="y")]))
    partition.run_processor()
    assert partition.list_open_halts() == [("x", offset, "game '1x'")]
    assert partition.list_causes("y") == ["1y"]


def test_encoding_error_after_first_write_rejects_partition_until_fix(
    partition, monkeypatch, caplog
):
    monkeypatch.setattr(output_splitter, "MAX_WRITE_BYTES", 1)
    fail_change_encoding(monkeypatch.setattr, lambda game_id: game_id == "2x")
    partition.append_games("1x", "2x", "3x")
    partition.run_processor()
    assert partition.processor.state is PartitionState.REJECTED
    assert "ZeroDivisionError('injected') after publishing had started" in caplog.text
    monkeypatch.undo()
    partition.run_processor()
    assert partition.list_causes("x") == ["1x", "2x", "3x"]


def test_publish_callback_error_is_logged_once_and_stops_nothing(partition, caplog):
    offsets = [partition.append_games("1x"), partition.append_entry(TickEntry(0))]
    processor, reported_offsets = create_processor(partition.broker), []
    processor._stats.publish_callbacks += [
        raise_error,
        lambda _, result, records: reported_offsets.append(records[0].offset),
    ]
    assert partition.runner.run(run_until_idle(processor))
    assert partition.list_causes("x") == ["1x"]
    assert reported_offsets[:2] == offsets
    assert processor._stats.processor_error_count == len(reported_offsets)
    assert caplog.text.count("rating continues") == 1


@pytest.mark.parametrize("applied_count", [0, 1])
def test_ledger_lag_includes_resumed_records(partition, halt_offset, monkeypatch, applied_count):
    resume_offset = partition.append_command("resume", offset=halt_offset, skip=True)
    partition.run_processor()
    checkpoint = partition.broker.checkpoint
    position = replace(
        checkpoint.position, offset=resume_offset + 1, deferred_offset=halt_offset + applied_count
    )
    reader = Mock(read_checkpoint=AsyncMock(return_value=replace(checkpoint, position=position)))
    monkeypatch.setattr(LagMonitor, "create_ledger_reader", lambda *_: reader)
    lag = partition.runner.run(LagMonitor(*[None] * 4).get_ledger_lag(0, resume_offset + 1))
    assert lag == resume_offset - halt_offset - applied_count


def test_deletion_of_halted_pool_follows_its_deferred_games(partition, halt_offset):
    partition.append_command("delete-pool")
    partition.append_command("resume", offset=halt_offset, skip=True, command_id="skip")
    partition.append_command("resume", offset=halt_offset, skip=True, command_id="skip")
    partition.run_processor()
    shard = partition.run_processor()
    assert partition.list_causes("x")[:4] == ["1x", "2x", "3x", "4x"]
    assert partition.list_results() == [
        (command_type, "applied") for command_type in ("resume", "delete-pool", "resume")
    ]
    assert (list(shard.pools), partition.list_open_halts()) == (["y"], [])
