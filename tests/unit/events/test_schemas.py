"""The files in schemas/ are current, and agree with what the service reads and writes."""

import gzip
import itertools
import json

import msgspec
import pytest
from jsonschema import Draft7Validator

from scripts.generate_schemas import SCHEMA_DIRECTORY, TOPIC_SCHEMAS, build_schema_files
from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_encoder import encode_games
from stream_rater.engine.entries import CommandEntry, TickEntry
from stream_rater.engine.shard import Shard
from stream_rater.events.commands import decode_command
from stream_rater.events.dead_letter import Refusal, create_dead_letter
from stream_rater.events.raw_record import RawRecord
from stream_rater.events.topics import INTERNAL_TOPICS, Topic
from stream_rater.offline.simulation.league import League, LeagueSettings
from tests.support.feature_games import FEATURES, make_team_game

ABSENT = object()
GAME = {"game_id": "g1", "finished_at": "2026-03-01T12:00:00Z"}
DUEL = {**GAME, "players": ["ana", "bo"], "result": "1-0"}
COMMAND = {"command_id": "c1", "pool": "league", "asked_by": "support", "why": "a test"}


def load_validator(topic):
    return Draft7Validator(json.loads((SCHEMA_DIRECTORY / f"{topic}.json").read_bytes()))


def generate_combinations(base, **choices):
    for values in itertools.product(*choices.values()):
        yield base | {
            field: value
            for field, value in zip(choices, values, strict=True)
            if value is not ABSENT
        }


def is_valid_game(event):
    return not decode_games([json.dumps(event).encode()]).rejections


def is_valid_command(event):
    try:
        return bool(decode_command(json.dumps(event).encode()))
    except msgspec.DecodeError:
        return False


def encode_rejection_headers(value):
    (rejection,) = decode_games([value]).rejections
    # `Refusal` is the public schema name of a dead letter's headers.
    headers = Refusal("game-finished", 0, 7, rejection.reason, rejection.message)
    dead_letter = create_dead_letter(RawRecord(None, value), headers, max_bytes=65_536)
    return json.dumps({name: text.decode() for name, text in dead_letter.headers})


def test_schema_files_match_generator_output():
    actual = {path.name: path.read_bytes() for path in SCHEMA_DIRECTORY.glob("[!.]*")}
    del actual["openapi.json"]  # The tests of the web package check this file.
    expected = build_schema_files()
    stale_names = [name for name in {*actual, *expected} if actual.get(name) != expected.get(name)]
    assert not stale_names, "run `make generate`"


def test_every_public_topic_has_schema():
    assert {topic.name for topic in TOPIC_SCHEMAS} == set(Topic) - {
        *INTERNAL_TOPICS,
        Topic.RESENT_KEYS,
    }


@pytest.mark.parametrize(
    "path",
    [SCHEMA_DIRECTORY / f"{topic.name}.json" for topic in TOPIC_SCHEMAS],
    ids=lambda path: path.name,
)
def test_schema_file_is_valid_draft_7_and_rejects_empty_event(path):
    Draft7Validator.check_schema(json.loads(path.read_bytes()))
    assert not load_validator(path.stem).is_valid({})


def test_consumed_and_published_events_match_schemas():
    shard, games = Shard(), League(LeagueSettings(player_count=20)).play_rounds(round_count=10)
    command = {**COMMAND, "type": "adjust", "player": "bold-bear", "points": 25}
    entries = [
        games,
        CommandEntry(decode_command(json.dumps(command).encode()), timestamp_microseconds=0),
        TickEntry(timestamp_microseconds=0),
    ]
    results = [shard.apply_entry(entry) for entry in entries]
    records = {
        "game-finished": encode_games(games).to_strings(),
        "rating-command": [json.dumps(command)],
        "rating-changed": [
            event
            for result in results
            for batch in result.change_batches
            for event in batch.encode_json().to_strings()
        ],
        "calibration-metric": [
            msgspec.json.encode(event) for result in results for event in result.calibration_metrics
        ],
        "command-result": [
            msgspec.json.encode(event) for result in results for event in result.command_results
        ],
        "dead-letter": [
            encode_rejection_headers(b"{"),
            encode_rejection_headers(b"too long" * 10_000),
        ],
    }
    for topic in TOPIC_SCHEMAS:
        validator = load_validator(topic.name)
        assert records[topic.name], topic.name
        for record in records[topic.name]:
            validator.validate(json.loads(record))


def test_games_of_real_datasets_match_schema(shared_directory):
    validator, paths = (
        load_validator("game-finished"),
        sorted(shared_directory.glob("data/*.jsonl.gz")),
    )
    assert paths
    for path in paths:
        with gzip.open(path) as lines:
            for line in itertools.islice(lines, 50):
                validator.validate(json.loads(line))


def test_game_schema_and_decoder_agree_on_sides_and_results():
    validator, validation_results = load_validator("game-finished"), set()
    for game in generate_combinations(
        GAME,
        players=[ABSENT, None, [], ["ana"], ["ana", "bo"], ["ana", "ana"]],
        teams=[ABSENT, None, [], [["cy"]], [["cy", 7], ["di"]], [["cy", "cy"], ["di"]]],
        result=[ABSENT, None, "0-1"],
        ranks=[ABSENT, None, [1], [2, 1]],
        rated=[ABSENT, True, False],
    ):
        assert validator.is_valid(game) == is_valid_game(game), game
        validation_results.add(is_valid_game(game))
    assert validation_results == {True, False}


@pytest.mark.parametrize(
    "invalid_field",
    [
        {"game_id": ""},
        {"game_id": "x" * 257},
        {"game_id": 1.5},
        {"finished_at": None},
        {"finished_at": 1e18},
        {"finished_at": 0},
        {"finished_at": 20260301},
        {"finished_at": -1},
        {"pool": ""},
        {"result": "2-0"},
        {"players": ["ana", "bo", "cy"]},
        {"players": None, "teams": [["ana"], []]},
        {"players": None, "teams": [["ana"], ["bo"], ["cy"]]},
        {"scores": [1, 2, 3]},
        {"shares": {"ana": 1.5}},
        {"prior_ratings": {"ana": "high"}},
        {"neutral": "no"},
    ],
    ids=lambda invalid_field: str(invalid_field)[:50],
)
def test_invalid_game_field_is_rejected_by_schema_and_decoder(invalid_field):
    assert not is_valid_game(DUEL | invalid_field)
    assert not load_validator("game-finished").is_valid(DUEL | invalid_field)


def test_game_schema_accepts_well_formed_features():
    assert load_validator("game-finished").is_valid(make_team_game(**FEATURES))


@pytest.mark.parametrize(
    "field",
    [
        {"context": "eu"},
        {"context": {"map": {"name": "dust"}}},
        {"attributes": {"ana": "lux"}},
        {"stats": {"ana": {"kills": "7"}}},
        {"parties": ["ana", "bo"]},
    ],
)
def test_malformed_feature_is_rejected_by_schema_but_not_by_decoder(field):
    assert not load_validator("game-finished").is_valid(DUEL | field)
    assert is_valid_game(DUEL | field)


def test_unknown_field_is_valid_in_game_but_not_in_command():
    assert load_validator("game-finished").is_valid(DUEL | {"opening": "B12"})
    ban = {**COMMAND, "type": "ban", "player": "ana"}
    assert load_validator("rating-command").is_valid(ban)
    assert not load_validator("rating-command").is_valid(ban | {"dry-run": True})


def test_command_schema_and_decoder_agree_on_void_fields():
    validator, validation_results = load_validator("rating-command"), set()
    for command in generate_combinations(
        {**COMMAND, "type": "void"},
        game_ids=[ABSENT, [], ["g1"]],
        since=[ABSENT, None, 0, 1e9],
        until=[ABSENT, None, 1000, 2e12],
    ):
        assert validator.is_valid(command) == is_valid_command(command), command
        validation_results.add(is_valid_command(command))
    assert validation_results == {True, False}
