"""No value of a game's `context`, `attributes`, `stats` or `parties` stops it from being rated."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_encoder import encode_games
from stream_rater.events.topics import Topic
from tests.fuzz.feature_generators import generate_feature_fields
from tests.fuzz.test_input_fuzzing import check_final_state, create_pipeline, limit_examples
from tests.support.feature_games import make_team_game, read_features

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TEAMS = [["p0", 7, '"\\\n'], ["p1", "😀", "\x00"]]
feature_fields = st.fixed_dictionaries({}, optional=generate_feature_fields(TEAMS))


@limit_examples(15)
@given(fields_by_game=st.lists(feature_fields, min_size=3, max_size=10))
def test_game_with_any_features_is_rated_and_survives_encoding(fields_by_game):
    values = [
        json.dumps(make_team_game(index, teams=TEAMS, **fields)).encode()
        for index, fields in enumerate(fields_by_game)
    ]
    games = decode_games(values).games
    decoded_games = decode_games(encode_games(games).to_byte_strings()).games
    assert read_features(decoded_games) == read_features(games)

    pipeline = create_pipeline("", game_count=4)
    change_count = len(pipeline.published_changes)
    pipeline.send_records(Topic.GAMES, values)
    assert len(pipeline.published_changes) - change_count == 6 * len(values)
    check_final_state(pipeline)
