"""Measure the CPU time and the memory per game, with and without the optional inputs.

python benchmarks/features.py [--games 20000] [--batch-size 1000] [--rounds 5] [NAME ...]

Each batch is decoded from JSON, encoded as a ledger record, decoded from it, rated with default
settings, and its rating changes are encoded. A batch's time is its minimum over the rounds.
"""

import argparse
import gc
import random
import time
import tracemalloc
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
import orjson

from stream_rater.batches.game_decoder import decode_games
from stream_rater.engine.shard import Shard
from stream_rater.ledger.records import LedgerRecord, decode_entry, encode_entry

PLAYER_COUNT = 10_000
START_MILLISECONDS = 1_700_000_000_000
STAGE_NAMES = ("decode", "ledger", "rate", "changes")
STAT_NAMES = ("kills", "deaths", "assists", "damage", "gold")
ROLES = ("top", "jungle", "middle", "bottom", "support")


class Workload(NamedTuple):
    team_size: int
    has_stats: bool = False
    has_other_fields: bool = False


WORKLOADS = {
    "duels": Workload(1),
    "5v5": Workload(5),
    "5v5-stats": Workload(5, has_stats=True),
    "5v5-all-fields": Workload(5, has_stats=True, has_other_fields=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--games", type=int, default=20_000)
    parser.add_argument("--batch-size", type=int, default=1000, help="games per batch")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    batches_by_name = {
        name: make_batches(WORKLOADS[name], options.games, options.batch_size)
        for name in options.names
    }
    for batches in batches_by_name.values():
        measure_seconds(batches[:2])  # Loads the kernels.
    gc.freeze()
    # The workloads alternate, so that a change in the machine's load affects all of them.
    rounds = [list(map(measure_seconds, batches_by_name.values())) for _ in range(options.rounds)]
    seconds = np.min(rounds, axis=0).sum(axis=1)
    headings = (*STAGE_NAMES, "total", "ledger", "peak", "retained")
    print(f"{'':16}{'µs per game':>50}{'bytes per game':>30}")
    print(" " * 16 + "".join(f"{heading:>10}" for heading in headings))
    for (name, batches), stage_seconds in zip(batches_by_name.items(), seconds, strict=True):
        microseconds = np.append(stage_seconds, stage_seconds.sum()) * 1e6 / options.games
        print(
            f"{name:16}"
            + "".join(f"{value:10.2f}" for value in microseconds)
            + "".join(f"{value:10,.0f}" for value in measure_bytes(batches))
        )


def make_batches(workload, game_count, batch_size):
    rng = random.Random(0)
    values = (orjson.dumps(make_game(workload, index, rng)) for index in range(game_count))
    return list(batched(values, batch_size, strict=False))


def make_game(workload, index, rng):
    players = [
        f"player-{row:08}" for row in rng.sample(range(PLAYER_COUNT), 2 * workload.team_size)
    ]
    teams = [players[: workload.team_size], players[workload.team_size :]]
    game = {
        "game_id": f"{rng.getrandbits(128):032x}",
        "finished_at": START_MILLISECONDS + 1000 * index,
        **({"teams": teams} if workload.team_size > 1 else {"players": players}),
        "result": rng.choice(["1-0", "0-1"]),
    }
    if workload.has_stats:
        game["stats"] = {
            player: {name: rng.randrange(20 << 2 * rank) for rank, name in enumerate(STAT_NAMES)}
            for player in players
        }
    if workload.has_other_fields:
        game["context"] = {"map": f"map-{rng.randrange(10)}", "mode": f"mode-{rng.randrange(3)}"}
        game["attributes"] = {
            player: {"role": role, "hero": f"hero-{rng.randrange(150)}"}
            for player, role in zip(players, 2 * ROLES, strict=True)
        }
        game["parties"] = [team[: rng.randint(2, 3)] for team in teams]
    return game


def process_batch(shard, values):
    """Return the CPU seconds of each stage for the games `values`, and their ledger bytes."""
    times = [time.process_time()]
    games, rejections = decode_games(values)
    assert not rejections
    times.append(time.process_time())
    record = LedgerRecord(0, 0, encode_entry(games, 1))
    entry = decode_entry([record], 1)
    times.append(time.process_time())
    result = shard.apply_entry(entry)
    times.append(time.process_time())
    for changes in result.change_batches:
        changes.get_record_keys()
        changes.encode_json()
    times.append(time.process_time())
    return [stop - start for start, stop in pairwise(times)], len(record.value)


def measure_seconds(batches):
    """Return the CPU seconds by batch and stage, in a new shard."""
    shard = Shard()
    return [process_batch(shard, values)[0] for values in batches]


def measure_bytes(batches):
    """Return the bytes per game: in the ledger, while a batch is processed, and in the pool."""
    ledger_bytes = peak_bytes = 0
    tracemalloc.start()
    shard = Shard()
    for values in batches:
        tracemalloc.reset_peak()
        ledger_bytes += process_batch(shard, values)[1]
        retained_bytes, batch_peak_bytes = tracemalloc.get_traced_memory()
        peak_bytes += batch_peak_bytes - retained_bytes
    tracemalloc.stop()
    return np.array([ledger_bytes, peak_bytes, retained_bytes]) / sum(map(len, batches))


if __name__ == "__main__":
    main()
