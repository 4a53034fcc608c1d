"""The names and limits in the operator's pages match the code."""

from stream_rater.engine.config.settings import Configuration
from stream_rater.events.commands import MAX_COMMAND_BYTES, MAX_COMMAND_ITEMS
from stream_rater.events.game_finished import MAX_ID_LENGTH, MAX_PLAYERS, MAX_RECORD_BYTES
from stream_rater.events.rejection import Reason
from stream_rater.events.topics import Topic
from stream_rater.ledger.records import compute_game_byte_offsets
from tests.support.event_factories import make_batch, make_duel
from tests.support.paths import PROJECT_ROOT


def read_page(name):
    return (PROJECT_ROOT / "docs" / name).read_text()


def test_operations_page_states_ledger_bytes_per_duel():
    _, size_bytes = compute_game_byte_offsets(make_batch([make_duel("g", "a", "b", pool="p")]))
    id_bytes = 4  # The game, the pool and both players each have a one-byte id.
    assert f"{size_bytes - id_bytes} bytes and its four ids" in read_page("operations.md")


def test_topics_page_lists_every_topic():
    page = read_page("topics.md")
    assert [topic for topic in Topic if f"`{topic}`" not in page] == []


def test_dead_letters_page_has_row_for_every_reason():
    page = read_page("dead-letters.md")
    assert [reason for reason in Reason if f"\n| `{reason}` |" not in page] == []


def test_limits_page_states_input_limits():
    page = read_page("limits.md")
    for limit in (
        f"| {MAX_RECORD_BYTES >> 20} MiB |",
        f"| {MAX_PLAYERS:,} |",
        f"| {MAX_ID_LENGTH} characters |",
        f"by default {Configuration().max_pools:,}",
        f"{MAX_COMMAND_BYTES:,} bytes, and {MAX_COMMAND_ITEMS:,} players",
    ):
        assert limit in page
