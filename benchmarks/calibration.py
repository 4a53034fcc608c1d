"""Measure the CPU time of calibration and of the Prometheus metrics.

python benchmarks/calibration.py [--players 20 10000 1000000] [--pools 1 10000]
"""

import argparse
import gc
import time
from functools import partial

import msgspec
import numpy as np

from stream_rater.batches.game_decoder import decode_games
from stream_rater.engine.calibration.forecast_scores import ForecastScores
from stream_rater.engine.entries import TickEntry
from stream_rater.engine.shard import Shard
from stream_rater.metrics.exposition import format_exposition
from stream_rater.metrics.pool_labels import PoolMetrics
from stream_rater.offline.simulation.league import League, LeagueSettings

DUEL_COUNT = 10_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--players", type=int, nargs="*", default=[20, 10_000, 1_000_000])
    parser.add_argument("--pools", type=int, nargs="*", default=[1, 10_000])
    options = parser.parse_args()
    gc.disable()  # A worker rarely runs the garbage collector.
    for player_count in options.players:
        measure_calibration(player_count)
    for pool_count in options.pools:
        measure_metrics(pool_count)


def measure_calibration(player_count):
    """Time the scoring of forecasts and the building of a calibration event in one pool."""
    shard, league = Shard(), League(LeagueSettings(player_count=player_count))
    shard.apply_entry(league.play_rounds(round_count=1 if player_count > 100 else 100))
    # The 7 extra games leave a partly filled calibration window for `build_event`.
    context = shard.apply_entry(
        league.generate_games(DUEL_COUNT + 7, timestamp_microseconds=0)
    ).batch_context
    pool = shard.pools["league"]
    scores, game_indices = ForecastScores(list(pool.models)), np.arange(DUEL_COUNT)
    scoring_seconds = measure_cpu_seconds(
        partial(scores.score_games, context.model_input, game_indices, context.forecasts, True)
    )
    build_event = partial(
        pool.calibration_windows.build_metric,
        pool.name,
        pool.models,
        pool.players,
        pool.player_index,
        pool.settings.initial_rating,
    )
    event_seconds = measure_cpu_seconds(build_event)
    size_bytes = len(msgspec.json.encode(build_event()))
    print(
        f"{player_count:>9,} players, {len(pool.models)} models: "
        f"{scoring_seconds / DUEL_COUNT * 1e9:.0f} ns per duel, "
        f"{event_seconds * 1e6:.0f} µs per calibration event of {size_bytes} bytes"
    )


def measure_metrics(pool_count):
    """Time the metrics of `pool_count` pools, each of which had a game since the last tick."""
    shard, metrics = Shard(), PoolMetrics(configured_pools=())
    game = {"game_id": 1, "finished_at": 1_700_000_000, "players": [1, 2], "result": "1-0"}
    events = [msgspec.json.encode(game | {"pool": str(pool)}) for pool in range(pool_count)]
    shard.apply_entry(decode_games(events).games)
    windows, pools = shard.apply_entry(TickEntry(0)).calibration_metrics, list(shard.pools.values())

    def scrape_metrics():
        return format_exposition(metrics.collect_samples(pools))

    def record_and_scrape():
        metrics.record_windows(windows)
        scrape_metrics()

    total_seconds = measure_cpu_seconds(record_and_scrape, call_count=5)
    scrape_seconds = measure_cpu_seconds(scrape_metrics, call_count=20)
    record_seconds = total_seconds - scrape_seconds
    print(
        f"{pool_count:>9,} pools: {record_seconds * 1e3:.1f} ms to record a tick's windows, "
        f"{scrape_seconds * 1e3:.1f} ms per scrape of {len(scrape_metrics().splitlines()):,} lines"
    )


def measure_cpu_seconds(function, call_count=200):
    """Return the mean CPU time of `function`, after one warm-up call."""
    function()
    start = time.process_time()
    for _ in range(call_count):
        function()
    return (time.process_time() - start) / call_count


if __name__ == "__main__":
    main()
