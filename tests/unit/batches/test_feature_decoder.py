"""Well-formed features are kept, and the others are counted without invalidating their game."""

import json
import logging
import random
from collections import Counter

import numpy as np
import pytest

from stream_rater.batches import game_event_decoder
from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_decoder import convert_game_events, decode_games
from stream_rater.batches.game_encoder import encode_games
from stream_rater.batches.game_event_decoder import IgnoredField
from stream_rater.batches.game_features import FEATURE_FIELD_NAMES, FeatureKind
from stream_rater.events.game_finished import GameFinished
from stream_rater.worker.ignored_fields import IgnoredFieldTracker
from tests.support.event_factories import START_MS, make_batch
from tests.support.feature_games import FEATURES, make_team_game, read_features

LONGEST_TEXT = "é" * 32


def decode_values(*values):
    """Return the features of each of `values`, and the count of each malformed field."""
    counts = Counter()
    games, rejections = decode_games(values, None, counts)
    assert not rejections
    return read_features(games), {name: count for (name, _), count in counts.items() if name}


def encode_with_raw_field(name, raw_value, **fields):
    return json.dumps(make_team_game(**fields, **{name: "?"})).encode().replace(b'"?"', raw_value)


def test_features_are_decoded_to_columns():
    features = make_batch([make_team_game(), make_team_game(**FEATURES)]).features
    assert features.offsets.tolist() == [0, 0, 8]
    columns = features.rows.tolist(), features.keys.to_strings(), features.values.to_strings()
    assert list(zip(*columns, strict=True)) == [
        ((FeatureKind.CONTEXT, 0, 0), "map", "砂漠"),
        ((FeatureKind.CONTEXT, 0, 0), "mode", "ctf"),
        ((FeatureKind.ATTRIBUTE, 2, 0), "hero", "lux"),
        ((FeatureKind.STAT, 0, 7), "kills", ""),
        ((FeatureKind.STAT, 0, float(np.float32(0.1))), "accuracy", ""),
        ((FeatureKind.STAT, 1, -2), "kills", ""),
        ((FeatureKind.PARTY, 3, 2), "", ""),
        ((FeatureKind.PARTY, 2, 2), "", ""),
    ]


def test_context_is_sorted_by_key():
    keys = ["mode", "é", "map", "ma", "z", "a"]
    features = make_batch([make_team_game(context={key: key * 2 for key in keys})]).features
    assert features.keys.to_strings() == sorted(keys)
    assert features.values.to_strings() == [key * 2 for key in sorted(keys)]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        dict.fromkeys(FEATURE_FIELD_NAMES),
        {"context": {}, "attributes": {"ana": {}}, "stats": {}, "parties": [[], ["ana"]]},
        {"context": {"map": ""}, "attributes": {"ana": {"hero": ""}}},
    ],
)
def test_unset_or_empty_fields_give_no_features_and_are_not_counted(fields):
    counts = Counter()
    games, _ = decode_games([json.dumps(make_team_game(**fields)).encode()], None, counts)
    assert (games.game_count, games.features, counts) == (1, None, {})


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("context", {"a": 7, "b": True, "c": False}, {"a": "7", "b": "true", "c": "false"}),
        ("context", {LONGEST_TEXT: LONGEST_TEXT}, {LONGEST_TEXT: LONGEST_TEXT}),
        ("attributes", {7: {"hero": -12}}, {"7": {"hero": "-12"}}),
        ("stats", {"di": {"mvp": True, "afk": False}}, {"di": {"mvp": 1, "afk": 0}}),
        ("stats", {"di": {"a": 3.4e38, "b": 1e-300}}, {"di": {"a": 3.4e38, "b": 0}}),
        ("parties", [["di", "鈴木"], [7, "ana"]], [["di", "鈴木"], ["7", "ana"]]),
        ("parties", [["ana"], ["7", "ana"]], [["7", "ana"]]),
    ],
)
def test_well_formed_value_is_converted(name, value, expected):
    value = json.dumps(make_team_game(**{name: value})).encode()
    assert decode_values(value) == ([{name: expected}], {})


@pytest.mark.parametrize("name", FEATURE_FIELD_NAMES)
@pytest.mark.parametrize("raw_value", [b'"text"', b'""', b"0", b"1e999", b"false", b'[{"a": "]"}]'])
def test_field_of_another_type_is_counted_and_other_fields_are_kept(name, raw_value):
    other_features = {key: value for key, value in FEATURES.items() if key != name}
    value = encode_with_raw_field(name, raw_value, **other_features)
    assert decode_values(value, value) == ([other_features] * 2, {name: 2})


MALFORMED_ENTRIES = [
    *(b'"x": null', b'"x": [1, {"y": "}\\"]"}]', b'"x": {"y": {"z": 1}}', b'"x": 1e999'),
    *(b'"x": ' + b"9" * 5000, b'"x": "\xff"', b'"\xff": 1', b'"": 1', b'"%b": 1' % (b"k" * 65)),
    b'"a": 3',  # A repeated key.
]


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        *((name, entry) for name in FEATURE_FIELD_NAMES[:3] for entry in MALFORMED_ENTRIES),
        *(("stats", b'"x": ' + value) for value in (b'"7"', b'""', b"3.5e38", b"-1e39")),
        *(("context", b'"x": ' + value) for value in (b"1.5", f'"{LONGEST_TEXT}e"'.encode())),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_malformed_entry_is_counted_and_its_neighbors_are_kept(name, entry):
    raw_value = b'{"a": 1, %b, "b": 2}' % entry
    expected = {"a": 1, "b": 2} if name == "stats" else {"a": "1", "b": "2"}
    if name != "context":
        raw_value, expected = b'{"di": %b}' % raw_value, {"di": expected}
    assert decode_values(encode_with_raw_field(name, raw_value)) == ([{name: expected}], {name: 1})


@pytest.mark.parametrize(
    "entry",
    [b'"zed": {"a": 1}', b'"7": 1', b'"7": null', b'"7": [{"a": 1}]', b'"ana": {"b": 2}'],
)
def test_unknown_repeated_or_malformed_player_is_counted_and_others_are_kept(entry):
    value = encode_with_raw_field("stats", b'{"ana": {"a": 1}, %b, "di": {"a": 2}}' % entry)
    assert decode_values(value) == ([{"stats": {"ana": {"a": 1}, "di": {"a": 2}}}], {"stats": 1})


@pytest.mark.parametrize(
    "party",
    [
        *(["ana", "zed"], ["ana", "ana"], ["ana", "ed"], ["ana", "cy"], ["ana", 7.0]),
        *(["ana", None], ["ana", [7]], ["ana", True], "ana", None, {"ana": 7}),
    ],
    ids=str,
)
def test_malformed_party_is_counted_and_others_are_kept(party):
    teams = [["ana", 7, "bo", "cy", "true"], ["di", "ed"]]
    game = make_team_game(teams=teams, parties=[["bo", "cy"], party, [7, "ana"]])
    expected = {"parties": [["bo", "cy"], ["7", "ana"]]}
    assert decode_values(json.dumps(game).encode()) == ([expected], {"parties": 1})


@pytest.mark.parametrize(("name", "limit"), [("context", 16), ("attributes", 64), ("stats", 64)])
def test_entries_beyond_limit_are_counted(name, limit):
    def make_fields(count):
        entries = {f"key {index}": 1 if name == "stats" else "a" for index in range(count)}
        return {name: entries if name == "context" else {"ana": entries, "di": entries}}

    values = [json.dumps(make_team_game(**make_fields(limit + extra))).encode() for extra in (0, 1)]
    assert decode_values(*values) == ([make_fields(limit)] * 2, {name: 1})


def test_features_of_game_with_too_many_players_are_counted():
    fields = {"context": {"a": "b"}, "stats": {"255": {"a": 1}}, "parties": [["1", "255"]]}
    games = [make_team_game(teams=[[0], [*range(1, count)]], **fields) for count in (256, 257)]
    values = [json.dumps(game).encode() for game in games]
    assert decode_values(*values) == ([fields, {}], dict.fromkeys(fields, 1))


def test_malformed_features_need_only_strict_decoder(monkeypatch):
    monkeypatch.delattr(game_event_decoder, "_decode_with_extra_fields")
    value = encode_with_raw_field("stats", b'{"ana": {"a": 1e999}}', context="eu", parties=3)
    assert decode_values(value) == ([{}], {"context": 1, "stats": 1, "parties": 1})


@pytest.mark.parametrize(
    "encode_game",
    [
        lambda game: json.dumps(game, indent="\t", ensure_ascii=False),
        lambda game: json.dumps(game | {"region": "eu"}),
        lambda game: json.dumps(game | {"finished_at": str(START_MS)}),
        lambda game: json.dumps({"specversion": "1.0", "data": game}),
    ],
    ids=["indented", "unknown field", "number as a string", "CloudEvent"],
)
def test_every_decoder_keeps_features(encode_game):
    game = make_team_game(**FEATURES | {"context": FEATURES["context"] | {"x": []}})
    assert decode_values(encode_game(game).encode()) == ([FEATURES], {"context": 1})


@pytest.mark.parametrize("extra_fields", [{}, {"region": "eu"}])
@pytest.mark.parametrize("index", [0, 1, 38, 39])
def test_only_game_with_features_keeps_them_at_any_index(extra_fields, index):
    expected = [FEATURES if game_index == index else {} for game_index in range(40)]
    values = [json.dumps(make_team_game(**fields, **extra_fields)).encode() for fields in expected]
    assert decode_values(*values) == (expected, {})


def test_features_of_python_event_are_converted():
    games, _ = convert_game_events([GameFinished(**make_team_game(**FEATURES))])
    assert read_features(games) == [FEATURES]


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_strings_are_unescaped(ensure_ascii):
    text = '"\\/\b\f\n\r\t\0\x01\x7f\x80\u07ff\u0800\uffff\U00010000\U0010ffff{]'
    game = make_team_game(teams=[[text], ["bo"]], attributes={text: {text: text}})
    value = json.dumps(game, ensure_ascii=ensure_ascii).replace("/", "\\/").encode()
    assert decode_values(value) == ([{"attributes": {text: {text: text}}}], {})


def test_numbers_equal_those_of_standard_parser_and_survive_encoding():
    rng = random.Random(0)
    texts = ["-0", "0e999", "1E+2", "1e-999999999999999999999", "0." + "0" * 400 + "1e401"]
    texts += ["1" + "0" * 400 + "e-399", "16777217", "123456789012345678901234567890"]
    texts += [repr(rng.uniform(-1, 1) * 10 ** rng.randint(-46, 38)) for _ in range(2000)]
    values = [encode_with_raw_field("stats", b'{"7":{"a":%b}}' % text.encode()) for text in texts]
    expected = np.array(list(map(float, texts)), np.float32).tolist()
    games = decode_games(values).games
    assert games.features.rows["number"].tolist() == expected
    games = decode_games(encode_games(games).to_byte_strings()).games
    assert games.features.rows["number"].tolist() == expected


def test_features_stay_with_their_games_after_rejections():
    games = [
        make_team_game(teams=[["ana"], ["ana"]], context={"a": "b"}),
        {"context": {"c": "d"}},
        make_team_game(),
        make_team_game(**FEATURES),
    ]
    batch, _ = decode_games([json.dumps(game).encode() for game in games])
    assert read_features(batch) == [{}, FEATURES]


def test_take_and_concatenate_keep_features():
    plain, featured = make_batch([make_team_game()] * 2), make_batch([make_team_game(**FEATURES)])
    games = GameBatch.concatenate([plain, featured, plain])
    assert read_features(games) == [{}, {}, FEATURES, {}, {}]
    assert read_features(games.take(np.array([2, 0, 2]))) == [FEATURES, {}, FEATURES]
    assert games.take(np.array([1, 3])).features is None
    assert GameBatch.concatenate([plain, plain]).features is None


def test_malformed_field_is_logged_once_with_expected_shape(caplog):
    tracker = IgnoredFieldTracker()
    for _ in range(2):
        tracker.record_fields(Counter({IgnoredField("parties", "parties"): 3}))
    assert tracker.counts_by_expected_name == {"parties": 6}
    assert [record[1:] for record in caplog.record_tuples] == [
        (
            logging.WARNING,
            "ignoring a malformed entry of a game: `parties` must be an array of arrays of "
            "teammates' ids, with each player at most once, in a game of at most 256 players",
        )
    ]


@pytest.mark.parametrize(("unknown_id_count", "is_kept"), [(1023, True), (1024, False)])
def test_items_of_field_past_limit_are_ignored(unknown_id_count, is_kept):
    unknown_ids = [f"unknown-{index}" for index in range(unknown_id_count)]
    kept_fields = {"stats": {"ana": {"kills": 1}}, "parties": [["ana", "bo"]]}
    game = make_team_game(
        teams=[["ana", "bo"], ["cy"]],
        stats=dict.fromkeys(unknown_ids) | kept_fields["stats"],
        parties=[[player_id] for player_id in unknown_ids] + kept_fields["parties"],
    )
    (features,), counts = decode_values(json.dumps(game).encode())
    assert set(features) == (set(kept_fields) if is_kept else set())
    assert counts == {"stats": 1, "parties": 1}
