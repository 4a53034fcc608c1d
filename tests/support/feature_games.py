"""A game with `context`, `attributes`, `stats` and `parties`, and a reader for those fields."""

from stream_rater.batches.game_encoder import to_game_events
from stream_rater.batches.game_features import FEATURE_FIELD_NAMES
from tests.support.event_factories import START_MS

FEATURES = {
    "context": {"map": "砂漠", "mode": "ctf"},
    "attributes": {"鈴木": {"hero": "lux"}},
    "stats": {"ana": {"kills": 7, "accuracy": 0.1}, "7": {"kills": -2}},
    "parties": [["di", "鈴木"]],
}


def make_team_game(game_id="g1", **fields):
    game = {"game_id": game_id, "finished_at": START_MS, "result": "1-0"}
    return game | {"teams": [["ana", 7], ["鈴木", "di"]]} | fields


def read_features(games):
    """Return the feature fields that each game of the batch `games` has."""
    return [
        {name: getattr(event, name) for name in FEATURE_FIELD_NAMES if getattr(event, name)}
        for event in to_game_events(games)
    ]
