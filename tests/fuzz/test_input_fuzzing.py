"""No game, command or rebuild archive raises an exception or produces invalid output.

`CheckedPipeline` asserts the properties. docs/development.md says how to run more examples.
"""

import functools
import os
from typing import get_args

import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_encoder import encode_games
from stream_rater.engine.entries import TickEntry
from stream_rater.events.commands import Command
from stream_rater.events.topics import Topic
from tests.fuzz import generators
from tests.fuzz.checked_pipeline import CheckedPipeline
from tests.support.event_factories import generate_duels, make_ranked_game
from tests.support.in_memory_ledger import DEFAULT_POOL

EXAMPLE_MULTIPLIER = int(os.environ.get("STREAM_RATER_FUZZ_MULTIPLIER", 1))

# NumPy reports an overflow or a division by zero only as a warning.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def limit_examples(example_count):
    """Return settings for `example_count` seeded examples, or for a multiple that is random."""
    return settings(
        max_examples=example_count * EXAMPLE_MULTIPLIER,
        derandomize=EXAMPLE_MULTIPLIER == 1,
        print_blob=True,
        suppress_health_check=list(HealthCheck),
    )


def create_pipeline(configuration, game_count):
    pipeline = CheckedPipeline(configuration)
    pipeline.apply_games(*generate_duels(game_count, player_count=4))
    return pipeline


def check_final_state(pipeline):
    pipeline.append_entry(TickEntry(pipeline.now_microseconds))
    pipeline.run_queries(generators.GAME_IDS[::4])
    pipeline.restart_from_snapshot()


def assert_games_are_not_rated_again(pipeline, game_values):
    """Consume `game_values` a second time, as after a crash, and assert that none counts twice."""

    def collect_rated_games(changes):
        return {
            (change.pool, change.game_id, change.finished_at)
            for change in changes
            if change.reason == "game"
        }

    changes = pipeline.published_changes
    change_count, rated_games = len(changes), collect_rated_games(changes)
    pipeline.send_records(Topic.GAMES, game_values)
    assert not rated_games & collect_rated_games(changes[change_count:])


fetches = st.tuples(
    st.just(Topic.GAMES), st.lists(generators.game_values, min_size=1, max_size=6)
) | st.tuples(st.just(Topic.COMMANDS), st.lists(generators.command_values, min_size=1, max_size=3))


def test_generators_cover_every_command_type():
    command_types = {struct.__struct_config__.tag for struct in get_args(Command.__value__)}
    assert {command_type for command_type, _, _ in generators.COMMAND_FIELDS} == command_types


@limit_examples(20)
@given(game=generators.games, rng=st.randoms(use_true_random=True))
def test_mutated_game_decodes_equally_in_any_batch_and_after_encoding(game, rng):
    def decode_and_encode(values):
        games, rejections = decode_games(values)
        assert games.game_count + len(rejections) == len(values)
        return encode_games(games).to_byte_strings()

    values = [generators.encode_mutated_event(rng, game) for _ in range(50)]
    encoded_games = decode_and_encode(values)
    assert encoded_games == [game for value in values for game in decode_and_encode([value])]
    assert decode_and_encode(encoded_games) == encoded_games


@limit_examples(20)
@given(
    topic_and_event=st.tuples(st.just(Topic.GAMES), generators.games)
    | st.tuples(st.just(Topic.COMMANDS), generators.commands),
    rng=st.randoms(use_true_random=True),
)
def test_mutated_event_is_applied_or_rejected(topic_and_event, rng):
    topic, valid_event = topic_and_event
    values = [generators.encode_mutated_event(rng, valid_event) for _ in range(50)]
    create_pipeline("", game_count=4).send_records(topic, values)


@limit_examples(10)
@given(
    configuration=generators.configurations,
    game_count=st.sampled_from([8, 1]),
    steps=st.lists(st.tuples(fetches, st.integers(0, 5)), min_size=3, max_size=12),
    concurrent_fetch=fetches,
)
def test_sequence_of_games_and_commands_is_applied_or_rejected(
    configuration, game_count, steps, concurrent_fetch
):
    pipeline = create_pipeline(configuration, game_count)
    for (topic, values), action in steps:
        pipeline.send_records(topic, values)
        if action == 1:
            pipeline.restart_from_snapshot()
        elif action == 2:
            pipeline.run_queries(game_ids=[])
    check_final_state(pipeline)
    assert_games_are_not_rated_again(
        pipeline,
        [value for (topic, values), _ in steps if topic is Topic.GAMES for value in values],
    )
    if DEFAULT_POOL in pipeline.shard.pools:
        rebuild_id, data = pipeline.begin_rebuild()
        pipeline.apply_command("rebuild-part", rebuild=rebuild_id, number=0, data=data)
        pipeline.send_records(*concurrent_fetch)
        pipeline.restart_from_snapshot()
        result = pipeline.submit_command("rebuild-switch", rebuild=rebuild_id, parts=1)
        # A concurrent command may cancel the rebuild, but its archive is always valid.
        assert "unreadable" not in result.message
        pipeline.run_queries(game_ids=[])


@functools.cache
def begin_rebuild(model):
    """Return a pipeline with a rebuild in progress, the rebuild's id, and a valid archive."""
    pipeline = create_pipeline(
        f"defaults.model = '{model}'\ndefaults.shadows = {generators.MODEL_NAMES}\n"
        "defaults.remembered_games = 10",
        game_count=20,
    )
    pipeline.apply_command("void", game_ids=["g0", "g19"])
    return pipeline, *pipeline.begin_rebuild()


@limit_examples(40)
@given(model=st.sampled_from(generators.MODEL_NAMES), rng=st.randoms(use_true_random=True))
def test_mutated_rebuild_archive_is_rejected_or_leaves_pool_usable(model, rng):
    cached_pipeline, rebuild_id, data = begin_rebuild(model)
    pipeline = cached_pipeline.copy_state()
    data = generators.mutate_archive(rng, data)
    pipeline.apply_command("rebuild-part", rebuild=rebuild_id, number=0, data=data)
    expected_ratings = pipeline.get_ratings()
    result = pipeline.submit_command("rebuild-switch", rebuild=rebuild_id, parts=1)
    event(result.status)
    if result.status == "refused":
        assert pipeline.get_ratings() == expected_ratings
        return
    pipeline.run_queries(generators.GAME_IDS[8:20])
    pipeline.submit_command("void", game_ids=["g17", "g18"])
    pipeline.apply_games(
        *generate_duels(20, player_count=5, first_index=20),
        make_ranked_game([["p0", "p1"], "p2", "p3"], game_id="teams", scores=[9, 2, 1], day=2),
    )
    pipeline.submit_command("set", player="p0", rating=2000)
    pipeline.submit_command("ban", player="p1")
    pipeline.submit_command("season", ending="spring")
    pipeline.apply_games(*generate_duels(20, player_count=5, first_index=40))
    check_final_state(pipeline)
