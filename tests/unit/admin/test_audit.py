"""The audit of `check --audit`, on rating changes that have been tampered with."""

import asyncio
import json

import pytest

from stream_rater.admin.check.audit import AuditState
from stream_rater.engine.shard import Shard
from tests.support.event_factories import make_batch, make_duel
from tests.support.in_memory_ledger import InMemoryLedger

GAMES = [make_duel(f"g{index}", seconds=index) for index in range(3)]


def audit_modified_changes(modify_changes, precedes_checkpoint=True):
    """Audit the changes that `modify_changes` returns, given the three changes of player ana."""
    shard, state = Shard(), AuditState()
    lines = shard.apply_entry(make_batch(GAMES)).change_batches[0].encode_json().to_strings()
    changes = [change for change in map(json.loads, lines) if change["player"] == "ana"]
    state.add_replayed_shard(shard, is_fully_published=True)
    values = [json.dumps(change).encode() for change in modify_changes(*changes)]
    state.check_published_changes(values, precedes_checkpoint)
    return state.build_result()


def make_next_change(change):
    return change | {"game_id": "next", "version": change["version"] + 1, "before": change["after"]}


# The parameters v1, v2 and v3 are the changes with those versions.
INVALID_SEQUENCES = {
    "version gap": (lambda v1, v2, v3: [v1, v3], "version 3 does not follow"),
    "duplicate": (
        lambda v1, v2, v3: [v1, v2, v2, v3],
        "version 2 does not follow",
    ),
    "missing last change": (lambda v1, v2, v3: [v1, v2], "version 3 was never published"),
    "wrong intermediate rating": (
        lambda v1, v2, v3: [v1, v2 | {"after": 1}, v3],
        "version 3 has a `before` that differs",
    ),
    "wrong final rating": (
        lambda v1, v2, v3: [v1, v2, v3 | {"after": v3["after"] + 0.01}],
        "different rating in the replay",
    ),
    "extra change": (
        lambda v1, v2, v3: [v1, v2, v3, make_next_change(v3)],
        "version 4 is not in the ledger",
    ),
    "unknown player": (
        lambda v1, v2, v3: [v1, v2, v3, v1 | {"player": "cy"}],
        "'cy' of pool 'default'",
    ),
    "invalid record": (lambda v1, v2, v3: [v1, v2, v3, {}], "not a rating change"),
}


@pytest.mark.parametrize(
    ("modify_changes", "expected_message"), INVALID_SEQUENCES.values(), ids=INVALID_SEQUENCES
)
def test_audit_of_invalid_sequence_reports_one_error(modify_changes, expected_message):
    (error,) = audit_modified_changes(modify_changes).errors
    assert expected_message in error


def test_audit_accepts_expired_recalculated_and_post_checkpoint_changes():
    result = audit_modified_changes(
        lambda v1, v2, v3: [v2, v3 | {"before": None}, make_next_change(v3)],
        precedes_checkpoint=False,
    )
    assert not result.errors
    assert "no change on the topic" in result.warnings[0]  # The opponent's changes are omitted.


DUPLICATE_ERROR = "game 'g0' of pool 'default' was rated more than once; "
VOID_ERROR = DUPLICATE_ERROR + "void it, then rebuild the pool"
REBUILD_ERROR = DUPLICATE_ERROR + "it is voided, but counts until you rebuild the pool"
parametrize_sources = pytest.mark.parametrize(
    "sources", [["ledger"], ["changes"], ["ledger", "changes"]], ids="+".join
)


def audit_ledger(ledger, sources):
    """Audit `ledger`. Without the source "ledger", the audit has only the final shard."""
    shard, state, values = Shard(), AuditState(), []
    for entry in ledger.entries:
        result = shard.apply_entry(entry)
        if "ledger" in sources:
            asyncio.run(state.check_replayed_result(result, shard))
        values.append(
            [
                value
                for changes in result.change_batches
                for value in changes.encode_json().to_byte_strings()
            ]
        )
    state.add_replayed_shard(shard, is_fully_published=True)
    for entry_values in values if "changes" in sources else ():
        state.check_published_changes(entry_values, precedes_checkpoint=True)
    return state.build_result()


def create_ledger_with_duplicate(batch_size=100):
    ledger = InMemoryLedger("defaults.remembered_games = 2")
    games = [make_duel(f"g{index}", seconds=index) for index in range(50)]
    # The fingerprint of "g0" has been dropped. "g1" is a new game in another pool.
    games += [games[0] | {"rate_if_late": True}, games[1] | {"pool": "blitz"}, games[49]]
    for start in range(0, len(games), batch_size):
        ledger.apply_games(*games[start : start + batch_size])
    return ledger


def void_duplicate(ledger):
    ledger.apply_command("void", game_ids=["g0"])


@parametrize_sources
@pytest.mark.parametrize("batch_size", [7, 100])
def test_audit_reports_game_rated_twice(sources, batch_size):
    assert audit_ledger(create_ledger_with_duplicate(batch_size), sources).errors == [VOID_ERROR]


@parametrize_sources
def test_audit_reports_voided_duplicate_until_rebuild(sources):
    ledger = create_ledger_with_duplicate()
    void_duplicate(ledger)
    assert audit_ledger(ledger, sources).errors == [REBUILD_ERROR]
    ledger.rebuild_pool()
    assert ledger.get_player("ana")["games"] == 49
    result = audit_ledger(ledger, sources)
    assert result.errors == []
    has_warning = any("game 'g0'" in warning for warning in result.warnings)
    assert has_warning == ("ledger" not in sources)


@pytest.mark.parametrize("is_during_rebuild", [False, True])
def test_audit_reports_duplicate_voided_after_rebuild_began(is_during_rebuild):
    ledger = create_ledger_with_duplicate()
    if is_during_rebuild:
        ledger.rebuild_pool(between_parts=lambda: void_duplicate(ledger))
    else:
        ledger.rebuild_pool()
        void_duplicate(ledger)
    assert ledger.get_player("ana")["games"] > 49
    assert audit_ledger(ledger, ["ledger", "changes"]).errors == [REBUILD_ERROR]


@parametrize_sources
def test_audit_reports_duplicate_until_pool_deletion(sources):
    ledger = create_ledger_with_duplicate()
    ledger.apply_command("delete-pool", dry_run=True)
    ledger.apply_command("forget", player="ana")
    assert audit_ledger(ledger, sources).errors == [VOID_ERROR]
    ledger.apply_command("delete-pool")
    assert audit_ledger(ledger, sources).errors == []


@parametrize_sources
@pytest.mark.parametrize("fields", [{"seconds": 60}, {"rate_if_late": True}], ids=str)
def test_audit_accepts_id_reused_after_pool_deletion(sources, fields):
    ledger = InMemoryLedger()
    ledger.apply_games(make_duel("1"))
    ledger.apply_command("delete-pool")
    ledger.apply_games(make_duel("1", **fields))
    assert ledger.get_player("ana")["games"] == 1
    assert audit_ledger(ledger, sources).errors == []


@parametrize_sources
def test_audit_accepts_evicted_id_reused_with_new_timestamp(sources):
    ledger = InMemoryLedger("defaults.remembered_games = 2")
    ledger.apply_games(*(make_duel(f"g{index % 10}", seconds=index) for index in range(11)))
    assert ledger.get_player("ana")["games"] == 11
    assert audit_ledger(ledger, sources).errors == []
