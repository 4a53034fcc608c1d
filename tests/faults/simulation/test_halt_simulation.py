"""Under seeded faults, resumed pools publish the same changes as a run without skipped games."""

import json
import os
from unittest.mock import patch

import pytest

from stream_rater.engine.entries import CommandEntry
from stream_rater.engine.shard import Shard
from stream_rater.events.commands import decode_command
from stream_rater.ledger.records import decode_entry
from stream_rater.worker.partition import output_splitter
from tests.faults.failing_entries import fail_change_encoding, fail_games
from tests.faults.simulation import simulator
from tests.support.event_factories import make_command
from tests.support.rating_changes import assert_consecutive_changes, group_by_player

SEED_COUNT = int(os.environ.get("FAULTS_HALT_SEEDS", "20"))
FIXABLE_GAME_IDS = {f"g{index}" for index in (4, 30, 31, 50)}
SKIPPED_GAME_IDS = {f"g{index}" for index in (0, 12, 13, 33, 60)}


class SimulationWithOperator(simulator.Simulation):
    """Retries each failed game, sometimes before its fix, or skips it if it has no fix."""

    def __init__(self, seed, scenario, failing_game_ids):
        super().__init__(seed, scenario)
        self.scenario.starts_with_format_1 = False
        self._failing_game_ids, self._handled_halt_indices = failing_game_ids, set()

    def _append_input(self):
        for _ in super()._append_input():
            if self.rng.random() < 0.4:
                self._resume_pools()
            yield

    def _make_control_entry(self, entry_id):
        # Settings are not deferred, so they would reach a halted pool before its earlier games.
        while not isinstance(entry := super()._make_control_entry(entry_id), CommandEntry):
            pass
        return entry

    def _is_idle(self):
        self._resume_pools()
        return super()._is_idle() and not self.broker.checkpoint.open_halts

    def _resume_pools(self):
        for index, halt in enumerate(
            self.broker.checkpoint.halts if self.broker.checkpoint else ()
        ):
            if index not in self._handled_halt_indices:
                self._handled_halt_indices.add(index)
                game_id = halt.entry.split("'")[1]
                if game_id in FIXABLE_GAME_IDS and self.rng.random() < 0.7:
                    self._failing_game_ids.discard(game_id)
                skip = game_id in SKIPPED_GAME_IDS
                command = make_command("resume", halt.pool, offset=halt.offset, skip=skip)
                command["command_id"] = f"resume-{index}"
                self.broker.append_entry(
                    CommandEntry(decode_command(json.dumps(command).encode()), 0)
                )


class SingleWriteSimulation(SimulationWithOperator):
    """Encodes all changes of a result before it sends any, so that a failure can halt the pool."""

    async def run(self):
        with patch.object(output_splitter, "MAX_WRITE_BYTES", 16 << 20):
            await super().run()


def replay_without_skipped_games(ledger):
    shard, changes = Shard(), []
    for record in ledger:
        entry = decode_entry([record], None)
        entries = [entry]
        if record.has_games:
            entries = [
                entry.take(entry.side_offsets[:1] + index)
                for index, game_id in enumerate(entry.game_ids.to_strings())
                if game_id not in SKIPPED_GAME_IDS
            ]
        for entry in entries:
            for batch in shard.apply_entry(entry).change_batches:
                changes += map(json.loads, batch.encode_json().to_strings())
    return changes


def group_causes_by_player(changes):
    return group_by_player(
        {name: change[name] for name in ("pool", "player", "reason", "game_id")}
        for change in changes
        if change["reason"] != "recalculated"
    )


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_simulation_with_halts_publishes_each_unskipped_game_once_in_order(seed, monkeypatch):
    failing_game_ids = FIXABLE_GAME_IDS | SKIPPED_GAME_IDS
    inject_failure, simulation_type = (
        (fail_change_encoding, SingleWriteSimulation)
        if seed % 4 == 3
        else (fail_games, SimulationWithOperator)
    )
    inject_failure(monkeypatch.setattr, failing_game_ids.__contains__)

    def audit_output(games, ledgers, output, same_algorithm_version):
        assert_consecutive_changes(output.changes, same_algorithm_version)
        group_changes = group_by_player if same_algorithm_version else group_causes_by_player
        assert group_changes(output.changes) == group_changes(
            replay_without_skipped_games(*ledgers)
        )
        statuses = [r["status"] for r in output.command_results if r["type"] == "resume"]
        assert set(statuses) == {"applied"}

    monkeypatch.setattr(simulator, "audit_output", audit_output)
    monkeypatch.setattr(
        simulator,
        "Simulation",
        lambda *arguments: simulation_type(*arguments, failing_game_ids),
    )
    simulator.run_simulation(seed)
