"""`context`, `attributes`, `parties` and `stats` in predictions, by query and by `Rater`."""

from datetime import UTC, datetime

import msgspec
import pytest

from stream_rater import Rater, UserError
from stream_rater.batches.game_encoder import to_game_events
from stream_rater.engine.config.settings import PoolSettings
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.queries import prediction
from stream_rater.engine.queries.prediction import AboutSides, PlayersPredictionQuery
from stream_rater.offline import rater

NOW = datetime(2024, 1, 1, tzinfo=UTC)
TEAMS = [["ana", "bo"], ["cy", "di"]]
FEATURES = {
    "context": {"map": "dust"},
    "attributes": {"ana": {"hero": "lux"}},
    "parties": [["cy", "di"]],
}
MALFORMED_FEATURES = [
    ("context", "dust"),
    ("context", {"map": ["dust"]}),
    ("context", {"map": "x" * 65}),
    ("context", {str(index): "x" for index in range(17)}),
    ("attributes", {"ana": "lux"}),
    ("attributes", {"stranger": {"hero": "lux"}}),
    ("parties", ["ana", "bo"]),
    ("parties", [["ana", "cy"]]),
    ("parties", [["ana", "stranger"]]),
]


@pytest.fixture
def previewed_games(monkeypatch):
    """The hypothetical games that predictions pass to the live model."""
    events, preview_rating_updates = [], prediction.preview_rating_updates

    def record_and_preview(pool, games):
        events.extend(to_game_events(games))
        return preview_rating_updates(pool, games)

    for module in (prediction, rater):
        monkeypatch.setattr(module, "preview_rating_updates", record_and_preview)
    return events


def predict_by_post(**fields):
    query = msgspec.convert({"pool": "default"} | fields, AboutSides)
    return prediction.query_prediction(Pool("default", PoolSettings()), query, NOW)


def predict_by_get(*context):
    query = PlayersPredictionQuery(pool="default", player=["ana", "bo"], context=list(context))
    return prediction.query_players_prediction(Pool("default", PoolSettings()), query, NOW)


def get_features(event):
    return {name: value for name in (*FEATURES, "stats") if (value := getattr(event, name))}


@pytest.mark.parametrize("stats", [None, {"ana": {"kills": 7}}, "malformed"])
def test_every_hypothetical_game_has_features_but_no_stats(previewed_games, stats):
    predict_by_post(teams=TEAMS, stats=stats, **FEATURES)
    assert list(map(get_features, previewed_games)) == [FEATURES] * 5


def test_context_parameters_are_split_at_first_colon(previewed_games):
    predict_by_get("map:dust", "clock:3:2")
    assert previewed_games[0].context == {"map": "dust", "clock": "3:2"}


def test_rater_passes_features_to_model(previewed_games):
    Rater().predict_probabilities(*TEAMS, **FEATURES)
    assert list(map(get_features, previewed_games)) == [FEATURES]


def test_rater_probabilities_have_expected_score_and_learned_draw_rate():
    elo_rater = Rater(model="elo")
    elo_rater.rate(
        {"players": ["ana", "bo"], "result": result} for result in ["1-0", "1/2-1/2"] * 200
    )
    probabilities = elo_rater.predict_probabilities("ana", "bo")
    expected_score = elo_rater.predict("ana", "bo")
    assert probabilities.win + probabilities.draw / 2 == pytest.approx(expected_score)
    assert msgspec.structs.astuple(probabilities) == pytest.approx((0.5, 0.48, 0.02), abs=0.05)


@pytest.mark.parametrize(("name", "value"), MALFORMED_FEATURES)
def test_malformed_feature_raises_error_that_names_its_field(name, value):
    # The HTTP server answers 400 for both types.
    with pytest.raises((UserError, msgspec.ValidationError), match=name):
        predict_by_post(teams=TEAMS, **{name: value})
    with pytest.raises(UserError, match=f"`{name}` must be"):
        Rater().predict(*TEAMS, **{name: value})


@pytest.mark.parametrize(
    ("context", "message"),
    [(["dust"], "must be `key:value`"), (["a:1", "a:2"], "'a' twice"), ([":1"], "1 to 64 bytes")],
)
def test_malformed_context_parameter_raises_user_error(context, message):
    with pytest.raises(UserError, match=message):
        predict_by_get(*context)


def test_prediction_above_feature_limit_raises_user_error():
    players = list(map(str, range(16)))
    attributes = dict.fromkeys(players, dict.fromkeys(map(str, range(64)), "x"))
    assert len(predict_by_post(players=players, attributes=attributes).sides) == 16
    with pytest.raises(UserError, match=r"up to 1024 entries .* got 1025"):
        predict_by_post(players=players, attributes=attributes, context={"map": "dust"})


def test_prediction_uses_learned_context_offset():
    context_rater = Rater()
    context_rater.rate(
        {"players": ["ana", "bo"], "result": result, "context": {"map": map_name}}
        for map_name, result in [("dust", "1-0"), ("nuke", "0-1")] * 200
    )
    assert context_rater.predict("ana", "bo", context={"map": "dust"}) > 0.7
    assert context_rater.predict("ana", "bo", context={"map": "nuke"}) < 0.3
