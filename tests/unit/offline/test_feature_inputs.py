"""Files and the Python API pass a game's features to the engine."""

import json

import numpy as np
import pytest

from stream_rater import GameFinished, Rater
from stream_rater.batches.game_batch import GameBatch
from stream_rater.engine.pool import batch_context
from stream_rater.engine.shard import Shard
from stream_rater.files import dataset
from stream_rater.files.loader import load_dataset
from tests.support.event_factories import START_MS
from tests.support.feature_games import FEATURES, make_team_game, read_features


def write_games(directory, games):
    path = directory / "games.jsonl"
    path.write_text("".join(json.dumps(game) + "\n" for game in games))
    return path


@pytest.mark.parametrize("max_uncompressed_games", [0, 100])
def test_sorted_dataset_keeps_features(tmp_path, monkeypatch, max_uncompressed_games):
    monkeypatch.setattr(dataset, "MAX_UNCOMPRESSED_GAMES", max_uncompressed_games)
    monkeypatch.setattr(dataset, "SORT_BUCKET_GAME_COUNT", 2)
    fields = [{"context": {"day": str(day)}} if day % 3 == 0 else {} for day in range(7)]
    games = [make_team_game(day, finished_at=START_MS + day, **fields[day]) for day in range(7)]
    chunks = load_dataset([write_games(tmp_path, games[::-1])])
    assert read_features(GameBatch.concatenate([chunk.games for chunk in chunks])) == fields


@pytest.mark.parametrize("variant", ["strict", "unknown field", "no id"])
def test_malformed_feature_in_file_gives_note(tmp_path, variant):
    game = make_team_game(**FEATURES | {"parties": [["ana", "di"], *FEATURES["parties"]]})
    if variant == "unknown field":
        game["region"] = "eu"
    elif variant == "no id":
        del game["game_id"]
    games = load_dataset([write_games(tmp_path, [game])])
    assert [read_features(chunk.games) for chunk in games] == [[FEATURES]]
    (note,) = games.notes
    assert "1 game with an ignored entry: `parties` must be an array of arrays" in note


def test_rater_passes_features_of_mappings_and_events(monkeypatch):
    results, apply_entry = [], Shard.apply_entry

    def record_result(*arguments):
        results.append(apply_entry(*arguments))
        return results[-1]

    rater = Rater()
    monkeypatch.setattr(Shard, "apply_entry", record_result)
    rater.rate([make_team_game("plain")])
    rater.rate(
        [
            make_team_game("mapping", stats={7: {"kills": np.int64(3), "damage": np.nan}}),
            GameFinished(**make_team_game("event", **FEATURES)),
        ]
    )
    expected = [{"stats": {"7": {"kills": 3}}}, FEATURES]
    assert read_features(results[-1].batch_context.games) == expected
    assert len(batch_context._write_game_headers.signatures) == 1
