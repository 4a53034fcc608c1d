"""The learned features in events, queries, metrics, `replay` and `Rater`."""

import json

import msgspec
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stream_rater import Rater
from stream_rater.engine.config.settings import Configuration, PoolSettings
from stream_rater.engine.entries import TickEntry
from stream_rater.engine.queries.parameters import PoolQuery
from stream_rater.engine.queries.pools import query_calibration
from stream_rater.engine.shard import Shard
from stream_rater.events.calibration_metric import CalibrationMetric
from stream_rater.events.learned_features import KeyEffect, LearnedFeatures, StatWeight
from stream_rater.kafka.topics import MAX_RECORD_BATCH_BYTES
from stream_rater.metrics.exposition import format_exposition
from stream_rater.metrics.pool_labels import MAX_FEATURE_SERIES, PoolMetrics
from stream_rater.metrics.quality_metrics import ATTRIBUTE_EFFECT_POINTS, IGNORED_FEATURES
from stream_rater.models.model import Model
from tests.support.cli_runner import run_cli
from tests.support.event_factories import make_batch, make_duel

MARKUP_NAME = '</script><b>"\\\n\x1b[2J'
SMALL_FEATURES = LearnedFeatures(
    stats=[StatWeight("kills", None, 9, 12.5, 3.0), StatWeight("deaths", "tank", 4, -2.0, -1.0)],
    keys=[
        KeyEffect("context", "map", 3, 40.0, 5.0, {}),
        KeyEffect("attributes", "hero", 2, 20.0, 8.0, {MARKUP_NAME: -30.0, "lux": 10.0}),
    ],
    parties={2: 15.0},
    ignored=7,
)


def make_largest_features(prefix=""):
    """Return features at their limits, with the names that are longest in JSON."""

    def make_name(index):
        return f"{prefix}{index}".ljust(64, "\x01")

    stats = [StatWeight(make_name(i), make_name(0), 10**9, -i / 3, 1 / 3) for i in range(200)]
    effects = [
        {make_name(i): (-1) ** i * i / 3 for i in range(start, 1024, 16)} for start in range(16)
    ]
    keys = [KeyEffect("attributes", make_name(i), 64, 1 / 3, 1 / 3, effects[i]) for i in range(16)]
    return LearnedFeatures(stats, keys, dict.fromkeys(range(2, 257), 1 / 3), ignored=5)


@pytest.fixture
def set_features(monkeypatch):
    """A function that sets the result of every model's `describe_features`."""
    return lambda features: monkeypatch.setattr(Model, "describe_features", lambda _: features)


def rate_duels(shard, game_count):
    """Rate new duels in `shard`, and return the calibration metric of their window."""
    first_id = shard.sequence_number
    shard.apply_entry(make_batch(make_duel(first_id + index) for index in range(game_count)))
    [window] = shard.apply_entry(TickEntry(0)).calibration_metrics
    return window


def test_pool_without_features_reports_none():
    shard = Shard()
    assert rate_duels(shard, 5).features is None
    assert query_calibration(shard.pools["default"], PoolQuery(pool="default")).features is None
    assert Rater().describe_features() is None


@pytest.mark.parametrize("live_model", ["adaptive", "elo"])
def test_event_has_stat_weight_that_live_or_shadow_model_learned(live_model):
    rng = np.random.default_rng(0)
    skills, games = rng.normal(size=40), []
    for _ in range(1500):
        players = rng.choice(40, 4, replace=False)
        deaths = (rng.normal(size=4) - skills[players]).tolist()
        games.append(
            {
                "teams": players.reshape(2, 2).tolist(),
                "result": "1-0" if sum(deaths[:2]) + rng.normal() < sum(deaths[2:]) else "0-1",
                "stats": {str(p): {"deaths": d} for p, d in zip(players, deaths, strict=True)},
            }
        )
    shard = Shard(Configuration(defaults=PoolSettings(model=live_model, shadows=("adaptive",))))
    shard.apply_entry(make_batch(games))
    [weight] = shard.apply_entry(TickEntry(0)).calibration_metrics[0].features.stats
    assert (weight.stat, weight.role) == ("deaths", None)
    assert weight.player_weight < 0


def test_event_has_largest_effects_and_query_has_all(set_features):
    shard, features = Shard(), make_largest_features()
    set_features(features)
    encoded_event = msgspec.json.encode(rate_duels(shard, 1))
    assert len(encoded_event) < MAX_RECORD_BATCH_BYTES / 10
    listed = msgspec.json.decode(encoded_event, type=CalibrationMetric).features
    assert [weight.player_weight for weight in listed.stats] == [
        round(-index / 3, 2) for index in range(199, 167, -1)
    ]
    assert sorted(abs(effect) for key in listed.keys for effect in key.effects.values()) == [
        round(index / 3, 2) for index in range(992, 1024)
    ]
    assert (len(listed.keys), len(listed.parties), listed.ignored) == (16, 32, 5)
    calibration = query_calibration(shard.pools["default"], PoolQuery(pool="default"))
    assert calibration.features == make_largest_features()


def test_small_windows_have_features_once_in_100_games(set_features):
    set_features(SMALL_FEATURES)
    shard = Shard()
    windows = [rate_duels(shard, game_count) for game_count in (1, 98, 1, 1, 98, 1, 1, 150)]
    first_games = [window.first_game for window in windows if window.features == SMALL_FEATURES]
    assert first_games == [1, 2, 100, 200, 202]


def test_metrics_have_every_feature_with_names_as_text(set_features):
    set_features(SMALL_FEATURES)
    shard = Shard()
    rate_duels(shard, 1)
    text = format_exposition(PoolMetrics(()).collect_samples(list(shard.pools.values()))).decode()
    samples = {
        (sample.name.removeprefix("stream_rater_"), *list(sample.labels.values())[1:]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    expected_samples = {
        ("stat_weight_points", "kills", "", "teammates"): 12.5,
        ("stat_weight_points", "deaths", "tank", "sides"): -1,
        ("key_values", "context", "map"): 3,
        ("key_offset_deviation_points", "context", "map"): 40,
        ("key_familiarity_points", "attributes", "hero"): 8,
        ("attribute_effect_points", "hero", MARKUP_NAME): -30,
        ("party_advantage_points", "2"): 15,
        ("ignored_features",): 7,
    }
    assert {series: samples[series] for series in expected_samples} == expected_samples


def test_feature_series_are_bounded_across_scrapes(set_features):
    shard, metrics = Shard(), PoolMetrics(())
    rate_duels(shard, 1)
    pools = list(shard.pools.values())
    other_series, feature_series = dict(metrics.collect_samples(pools)).keys(), set()
    for scrape_index in range(10):
        set_features(make_largest_features(prefix=f"{scrape_index} "))
        samples = dict(metrics.collect_samples(pools))
        feature_series |= samples.keys() - other_series
        assert sum(family is ATTRIBUTE_EFFECT_POINTS for family, _ in samples) <= 32
    assert len(feature_series) == MAX_FEATURE_SERIES
    assert samples[IGNORED_FEATURES, ("default",)] == 5


def test_replay_and_rater_show_features_with_names_as_text(set_features, write_file, tmp_path):
    set_features(SMALL_FEATURES)
    path, report_path = write_file(json.dumps(make_duel(0))), tmp_path / "report.html"
    output = json.loads(run_cli("replay", path, "--json").stdout)
    assert output["features"] == json.loads(msgspec.json.encode({"default": SMALL_FEATURES}))
    text = run_cli("replay", path, "--report", report_path).stdout
    rows = [line.split() for line in text.splitlines()]
    assert ["deaths", "tank", "4", "-2.0", "-1.0"] in rows
    assert ["context", "map", "3", "40.0", "+5.0"] in rows
    assert ["hero", '</script><b>"\\\\u000a\\u001b[2J', "-30.0"] in rows
    assert ["2", "+15.0"] in rows
    assert "distinct values: 7." in text
    html = report_path.read_text()
    assert "attribute effects" in html
    assert "</script><b>" not in html
    assert Rater().describe_features() == SMALL_FEATURES
