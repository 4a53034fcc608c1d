"""Measure the duration of each command that operates on a service, as a process, on one pool.

python -m benchmarks.commands [--games 10000 1000000]

The pool has a tenth as many players as games. Each command starts when the worker is idle.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.offline import CLI_COMMAND, measure_process
from stream_rater.demo.broker.kafka_process import KafkaProcess
from tests.support.http_client import read_metric_value
from tests.support.kafka_client import KafkaAdmin
from tests.support.polling import wait_until
from tests.support.worker_processes import Service

GAMES_PER_PLAYER = 10
CORRECTION_OPTIONS = "--pool league --why benchmark --asked-by benchmark"
COMMAND_TEMPLATES = (
    "publish {directory}/games.jsonl",
    "watch --from-start --limit {game_count}",
    "check",
    "check --audit",
    "set newcomer --rating 1600 {options}",
    "adjust newcomer --points 10 {options}",
    # `fix` makes a rating constant, as for a bot. `unfix` reverts that.
    "fix newcomer --rating 1700 {options}",
    "unfix newcomer {options}",
    "void {game} {options}",
    "ban {player} {options}",
    "unban {player} {options}",
    "forget {player} {options}",
    "rebuild --yes {options}",
    "promote glicko {options}",
    "season --ending spring {options}",
    "void --since 1971-01-01T00:00:00Z {options}",
    "import {directory}/ratings.csv --overwrite {options}",
    "resend --reason malformed",
    "refill-history --history sqlite:///{directory}/refilled.sqlite",
)
# This command runs last, because it requires the worker to be stopped.
STOPPED_SERVICE_TEMPLATE = "copy-ledger --to-prefix copy-{game_count}. --to-partitions 4"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, nargs="+", default=[10_000, 1_000_000])
    options = parser.parse_args()
    durations_by_command = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as root_directory,
        KafkaProcess(Path(root_directory, "kafka")) as broker,
    ):
        for game_count in options.games:
            (directory := Path(root_directory, str(game_count))).mkdir()
            with Service(broker.address, f"{game_count}.", directory) as service:
                placeholders = write_input_files(directory, game_count)
                for template, seconds in measure_commands(service, placeholders):
                    durations_by_command[" ".join(template.split()[:2])].append(seconds)
        broker.kill()
    print(f"{'seconds, by game count':32}{''.join(f'{count:12,}' for count in options.games)}")
    for template, durations in durations_by_command.items():
        print(f"{template:32}{''.join(f'{seconds:12.1f}' for seconds in durations)}")


def write_input_files(directory, game_count):
    """Write the input files, and return the values of the command templates' placeholders."""
    player_count, file = game_count // GAMES_PER_PLAYER, directory / "games.jsonl"
    league_options = f"--players={player_count}", f"--rounds={2 * GAMES_PER_PLAYER}"
    measure_process(*CLI_COMMAND, "simulate", *league_options, "--write", file)
    rating_rows = "".join(f"imported-{n},{1000 + n % 1000}\n" for n in range(player_count))
    (directory / "ratings.csv").write_text(f"player,rating\n{rating_rows}")
    with file.open() as lines:
        first_game = json.loads(next(lines))
    return {
        "game": first_game["game_id"],
        "player": first_game["players"][0],
        "game_count": game_count,
        "directory": directory,
        "options": CORRECTION_OPTIONS,
    }


def measure_commands(service, placeholders):
    """Yield each command template with its duration in seconds."""

    def time_command(template):
        arguments = template.format(**placeholders).split()
        cost = measure_process(*CLI_COMMAND, *arguments, env=service.make_environment())
        return template, cost.seconds

    worker = service.start_worker()
    # Malformed events become the dead letters that `resend` reads.
    service.send_events([b"{invalid"] * (placeholders["game_count"] // 100))
    admin = KafkaAdmin(service.client_config, service.prefix, service.settings["partitions"])
    for template in COMMAND_TEMPLATES:
        wait_until(admin.get_ledger_offsets_if_idle, "the worker to be idle")
        wait_for_history_sink(worker)
        yield time_command(template)
    worker.stop()
    yield time_command(STOPPED_SERVICE_TEMPLATE)


def wait_for_history_sink(worker):
    now = time.time()
    wait_until(
        lambda: read_metric_value(worker, "history_recorded_until_timestamp_seconds") > now,
        "the history sink to catch up",
    )


if __name__ == "__main__":
    main()
