"""The limit on the size of a rebuild's parts."""

import tracemalloc

import pytest

from stream_rater.engine.commands import rebuild_limit
from stream_rater.engine.config.toml_file import parse_configuration
from stream_rater.engine.entries import ConfigEntry
from stream_rater.engine.shard import Shard
from stream_rater.events.commands import MAX_REBUILD_PART_BYTES
from tests.support.event_factories import generate_duels, make_duel
from tests.support.in_memory_ledger import InMemoryLedger

SHARED_BYTES = 20_000
GAMES = list(generate_duels(2000, player_count=500))


@pytest.fixture
def small_shared_limit(monkeypatch):
    monkeypatch.setattr(rebuild_limit, "SHARED_PART_BYTES", SHARED_BYTES)


def begin_rebuild(ledger, pool="default"):
    """Begin the rebuild `r` of `pool`, and return its reservation in bytes."""
    ledger.apply_command("rebuild-begin", pool=pool, command_id="r")
    return ledger.shard.pools[pool].rebuild_buffer.metadata.reserved_bytes


def submit_part(ledger, number, size, pool="default"):
    fields = {"pool": pool, "rebuild": "r", "number": number, "data": bytes(size)}
    return ledger.submit_command("rebuild-part", **fields)


def test_parts_of_small_pool_are_rejected_beyond_32_mebibytes():
    ledger = InMemoryLedger()
    ledger.apply_games(make_duel())
    ledger.apply_command("rebuild-begin", command_id="r")
    statuses = [submit_part(ledger, n, MAX_REBUILD_PART_BYTES).status for n in range(52)]
    assert statuses == ["applied"] * 51 + ["refused"]


@pytest.mark.usefixtures("small_shared_limit")
@pytest.mark.parametrize("restart_after_entry", [False, True])
def test_rebuilds_of_one_shard_share_bytes_beyond_their_reservations(restart_after_entry):
    ledger = InMemoryLedger(restart_after_entry=restart_after_entry)
    ledger.apply_games(make_duel(), make_duel(pool="other"))
    reserved_bytes = begin_rebuild(ledger)
    assert begin_rebuild(ledger, "other") == reserved_bytes
    assert submit_part(ledger, 0, reserved_bytes + 5000, "other").status == "applied"
    max_bytes = reserved_bytes + SHARED_BYTES - 5000
    for _ in range(2):  # A replaced part counts once.
        assert submit_part(ledger, 0, max_bytes).status == "applied"
    assert submit_part(ledger, 1, 1).message.startswith(
        f"the parts would total {max_bytes + 1} bytes, and this rebuild's limit is {max_bytes}: "
    )
    ledger.apply_command("rebuild-abandon", pool="other", rebuild="r")
    assert submit_part(ledger, 1, 5000).status == "applied"


def test_reservation_is_independent_of_batches_and_restarts():
    ledger, restarted_ledger = InMemoryLedger(), InMemoryLedger(restart_after_entry=True)
    ledger.apply_games(*GAMES)
    for start in range(0, len(GAMES), 300):
        restarted_ledger.apply_games(*GAMES[start : start + 300])
    assert begin_rebuild(ledger) == begin_rebuild(restarted_ledger)


@pytest.mark.usefixtures("small_shared_limit")
def test_rebuild_with_all_standard_models_and_fivefold_window_is_within_limit():
    ledger = InMemoryLedger("[defaults]\nmodel = 'elo'\nshadows = []\nremembered_games = 400")
    ledger.apply_games(*GAMES)
    configuration = parse_configuration("defaults.shadows = ['elo', 'glicko', 'glicko2']")
    ledger.rebuild_pool(configuration.defaults)
    assert (len(ledger.pool.models), len(ledger.pool.recent_games.games)) == (4, len(GAMES))


@pytest.mark.usefixtures("small_shared_limit")
def test_rebuild_beyond_limit_fits_after_live_window_is_raised():
    ledger = InMemoryLedger("defaults.remembered_games = 10")
    ledger.apply_games(*generate_duels(2000, player_count=4))
    with pytest.raises(AssertionError, match="this rebuild's limit is"):
        ledger.rebuild_pool(parse_configuration("").defaults)
    ledger.apply_configuration("")
    ledger.rebuild_pool(ledger.pool.settings)
    assert len(ledger.pool.recent_games.games) == 2000


@pytest.mark.usefixtures("small_shared_limit")
@pytest.mark.parametrize("restart_after_entry", [False, True])
def test_rebuild_begun_by_first_release_has_no_limit(restart_after_entry):
    ledger = InMemoryLedger(restart_after_entry=restart_after_entry)
    ledger.shard = Shard()
    ledger.append_entry(ConfigEntry(parse_configuration(""), 0))
    ledger.apply_games(make_duel())
    begin_rebuild(ledger)
    ledger.apply_configuration("")
    assert submit_part(ledger, 0, MAX_REBUILD_PART_BYTES).status == "applied"


def test_joined_parts_are_held_once():
    ledger = InMemoryLedger()
    ledger.apply_games(make_duel())
    begin_rebuild(ledger)
    buffer = ledger.pool.rebuild_buffer
    tracemalloc.start()
    try:
        for number in (1, 0):
            buffer.store_part(number, bytes([number]) * 1_000_000)
        data = buffer.join_parts()
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated_bytes < 2_100_000
    assert data == buffer.join_parts() == b"\0" * 1_000_000 + b"\1" * 1_000_000
