"""A `rebuild-switch` to a malformed archive is rejected, and leaves the pool unchanged."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from stream_rater.columnar.npz_archive import MAX_ARCHIVE_MEMBERS, read_npz_archive
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.commands.rebuilt_pool import MAX_MANIFEST_BYTES
from stream_rater.engine.pool.validation import flatten_state
from stream_rater.events.commands import MAX_REBUILD_PART_BYTES
from tests.support.event_factories import generate_duels
from tests.support.in_memory_ledger import InMemoryLedger
from tests.support.rebuild_archives import (
    encode_npy_header,
    list_fields,
    read_members,
    read_tables,
    write_members,
    write_tables,
)


def switch_to_archive(modify_archive):
    """Rebuild a pool from `modify_archive(valid_archive)`, and return the command's result.

    Asserts that a rejected command leaves the pool unchanged.
    """

    def dump_pool():
        tables = flatten_state(ledger.pool.export_rating_state())
        return ledger.pool.settings, {key: table.tobytes() for key, table in tables.items()}

    ledger = InMemoryLedger("defaults.shadows = ['elo', 'glicko', 'glicko2']")
    ledger.apply_games(*generate_duels(30, player_count=4))
    ledger.apply_command("void", game_ids=["g1", "g2"])
    rebuild_id, data = ledger.begin_rebuild()
    data, expected_pool = modify_archive(data), dump_pool()
    offsets = range(0, len(data), MAX_REBUILD_PART_BYTES)
    for number, offset in enumerate(offsets):
        part = data[offset : offset + MAX_REBUILD_PART_BYTES]
        ledger.apply_command("rebuild-part", rebuild=rebuild_id, number=number, data=part)
    result = ledger.submit_command("rebuild-switch", rebuild=rebuild_id, parts=len(offsets))
    assert result.status == "applied" or dump_pool() == expected_pool
    return result


def assert_archive_is_rejected(modify_archive, expected_message):
    result = switch_to_archive(modify_archive)
    assert result.status == "refused"
    assert expected_message in result.message
    assert len(result.message) < 600


def replace_voided_hashes(data, hashes):
    manifest, tables = read_tables(data)
    return write_tables(manifest, tables | {"bars/voided": hashes})


MEMBER_CASES = {
    "plain manifest": (lambda _: [("manifest", b"{}")], "'manifest' is not a `.npy` file"),
    "no members": (lambda _: [], "no member 'manifest.npy'"),
    "missing array": (lambda members: members[1:], "is in only one of"),
    "extra array": (lambda members: [*members, ("x.npy", members[0][1])], "'x' is in only one"),
    "repeated member": (lambda members: [*members, members[0]], "is in the archive twice"),
    "long name": (lambda _: [("x" * 60_000, b"")], "member 'xxx"),
    "too many members": (
        lambda _: [(f"{index}.npy", b"") for index in range(MAX_ARCHIVE_MEMBERS + 1)],
        "more than 1000 members",
    ),
}


@pytest.mark.parametrize("case_name", MEMBER_CASES)
def test_archive_with_wrong_members_is_rejected(case_name):
    modify_members, expected_message = MEMBER_CASES[case_name]

    def modify_archive(data):
        # Sorting moves `manifest.npy` to the end.
        return write_members(modify_members(sorted(read_members(data).items())))

    assert_archive_is_rejected(modify_archive, expected_message)


@pytest.mark.parametrize(
    "header",
    [
        pytest.param("-" * 9000 + "1", id="parser stack overflow"),
        pytest.param("{'descr': (", id="unclosed bracket"),
        pytest.param("{[]: 1}", id="unhashable key"),
        pytest.param("{'descr': '|O', 'fortran_order': False, 'shape': (0,), }", id="objects"),
        pytest.param("{'descr': ',', 'fortran_order': False, 'shape': (0,), }", id="bad dtype"),
        pytest.param(
            f"{{'descr': '|V0', 'fortran_order': False, 'shape': ({10**30},), }}", id="empty items"
        ),
    ],
)
def test_archive_with_invalid_npy_header_is_rejected(header):
    data = write_members([("manifest.npy", encode_npy_header(header))])
    assert_archive_is_rejected(lambda _: data, "has no `.npy` header of a numeric array")


def test_archive_whose_directory_declares_a_terabyte_is_rejected():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        header = f"{{'descr': '|u1', 'fortran_order': False, 'shape': ({10**12},), }}"
        archive.writestr("manifest.npy", content := encode_npy_header(header))
        (member,) = archive.infolist()
        member.file_size = member.compress_size = len(content) + 10**12
    assert_archive_is_rejected(lambda _: data.getvalue(), "the members declare 10000000000")


def test_archive_with_flipped_bit_in_large_array_fails_crc_check():
    np.savez(archive := io.BytesIO(), np.zeros(1 << 20, np.uint8))
    data = bytearray(archive.getvalue())
    data[len(data) // 2] ^= 1
    with pytest.raises(ValueError, match="Bad CRC-32"):
        read_npz_archive(bytes(data))


def test_reading_archive_allocates_one_copy_of_its_arrays():
    np.savez(archive := io.BytesIO(), np.zeros(16 << 20, np.uint8))
    data = archive.getvalue()
    tracemalloc.start()
    try:
        read_npz_archive(data)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * len(data)
    finally:
        tracemalloc.stop()


MANIFEST_CASES = {
    "repeated table": (
        lambda manifest: {"labels": [manifest["labels"][0]] * len(manifest["labels"])},
        "lists table 'rows' of 'players' twice",
    ),
    "unknown field": (lambda _: {"x" * 100_000: 1}, "unknown field"),
    "too large": (lambda _: {"x": "x" * MAX_MANIFEST_BYTES}, "more than 1048576 bytes"),
    "invalid settings": (lambda _: {"settings": {"remembered_games": 0}}, "remembered_games"),
}


@pytest.mark.parametrize("case_name", MANIFEST_CASES)
def test_archive_with_invalid_manifest_is_rejected(case_name):
    get_overrides, expected_message = MANIFEST_CASES[case_name]

    def modify_archive(data):
        manifest, tables = read_tables(data)
        return write_tables(manifest | get_overrides(manifest), tables)

    assert_archive_is_rejected(modify_archive, expected_message)


# The names of the tables and the fields are the stored ones.
@pytest.mark.parametrize(
    ("table_name", "field", "value", "expected_message"),
    [
        ("players/rows", "peak", np.inf, "'peak': expected -1e+07 to 1e+07, found inf"),
        ("players/rows", "last_game_at", 2**62, "'last_game_at'"),
        ("players/rows", "games", -2, "'games'"),
        ("players/rows", "fixed", 2, "'fixed': expected 0 to 1, found 2"),
        ("players/rows", "known", 0, "belongs to a player who has no rating"),
        ("memory/totals", "horizon", -(2**62), "'horizon'"),
        ("memory/games", "verdict", 3, "'verdict': expected 0 to 2, found 3"),
        ("memory/games", "finished_at", 2**62, "'finished_at'"),
        ("memory/games", "key", 1, "'games' are repeated"),
        ("memory/games", "first_payment", 2, "the first 2 rating deltas belong to no game"),
        ("memory/payments", "before", -(2**31), "'before'"),
        ("bars/voided", "", 1, "'voided' are repeated or not sorted"),
        ("model elo/rows", "rating", np.nan, "'model elo': field 'rating'"),
        ("model elo/ladder", "players", 0, "'players': expected 4 to"),
        ("model elo/ladder", "total", 1e12, "'total'"),
        ("model elo/ladder", "imported_mean", np.inf, "'imported_mean'"),
        ("model glicko/rows", "variance", -1, "'variance'"),
        ("model glicko2/rows", "drift", -1, "'drift'"),
        ("model adaptive/rows", "variance.value", 0, "'variance.value'"),
        ("model adaptive/rows", "mean.slopes", 1e30, "'mean.slopes'"),
        ("model adaptive/rows", "home", np.nan, "'home'"),
        ("model adaptive/rows", "recent_games", -2, "'recent_games'"),
        ("model adaptive/rows", "day", 1_000_000, "'day'"),
        ("model adaptive/pool", "belief.positives", 1e-9, "'belief.positives'"),
        ("model adaptive/pool", "belief.covariance", -1, "positive semidefinite"),
        ("model adaptive/pool", "anchor.weight", -10, "'anchor.weight'"),
        ("model adaptive/pool", "anchor.skills.slopes", 1e17, "'anchor.skills.slopes'"),
        ("model adaptive/pool", "margins.square", -1, "'margins.square'"),
    ],
)
def test_archive_with_invalid_value_is_rejected(table_name, field, value, expected_message):
    def modify_archive(data):
        manifest, tables = read_tables(data)
        list_fields(tables[table_name])[field][:] = value
        return write_tables(manifest, tables)

    assert_archive_is_rejected(modify_archive, expected_message)


def test_archive_with_clustered_hashes_is_rejected():
    """Inserting them into a hash table would take quadratic time."""
    assert_archive_is_rejected(
        lambda data: replace_voided_hashes(data, np.arange(10_000, dtype=np.uint64)),
        "not uniformly distributed",
    )


def test_archive_with_hashes_of_sequential_ids_is_applied():
    hashes = np.sort(StringArray.from_strings(list(map(str, range(200_000)))).compute_hashes())
    assert switch_to_archive(lambda data: replace_voided_hashes(data, hashes)).status == "applied"
