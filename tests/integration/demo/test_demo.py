"""End-to-end tests of `stream-rater demo` as a child process."""

import json
import re
import signal
import socket
from urllib.request import urlopen

import pytest
from confluent_kafka import Producer

from stream_rater.demo.processes.tcp_ports import find_free_port

pytestmark = pytest.mark.broker


def make_port_arguments():
    return "--broker-port", find_free_port(), "--port", find_free_port()


def test_demo_rates_league_and_user_games_and_deletes_data_on_sigint(start_command, tmp_path):
    # Occupy the requested port, so that the demo must choose free ones.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        # The worker would fail to start if it inherited this variable.
        variables = {"STREAM_RATER_POOLS": str(tmp_path / "missing.toml")}
        demo = start_command("demo", "--broker-port", port, "--port", port, **variables)
        web_url = demo.wait_for_output(r"Web UI: +(\S+)")[1]
    producer = Producer(
        {"bootstrap.servers": demo.wait_for_output(r"--brokers (\S+)\n")[1], "log_level": 0}
    )
    # The second player id contains a terminal escape sequence, which the demo must not print raw.
    # The result "1-0" is a win for the first player, and "2-0" is invalid.
    game = {
        "game_id": 1,
        "finished_at": 1_700_000_000,
        "players": ["ana", "b\x1b[2Jo"],
        "result": "1-0",
    }
    producer.produce("game-finished", json.dumps(game))
    producer.produce("game-finished", json.dumps(game | {"game_id": 2, "result": "2-0"}))
    producer.produce("rating-changed", "a game, sent to the wrong topic")
    assert producer.flush(60) == 0

    demo.wait_for_output(r"default: ana \S+ \(\+")
    demo.wait_for_output(r"default: b\\u001b\[2Jo \S+ \(-")
    demo.wait_for_output(r"rejected as invalid: .*result")
    demo.wait_for_output("rating-changed has a record that the service did not write")
    leader = demo.wait_for_output(r"(\S+) leads with \d+; log-loss adaptive 0\.\d+, elo 0\.\d+")[1]
    with urlopen(f"{web_url}/pools/league/players/{leader}") as response:
        assert json.load(response)["rating"] > 1000
    assert "\x1b" not in demo.log_path.read_text()

    assert demo.wait_for_exit(signal.SIGINT) == 0
    assert not list((tmp_path / "tmp").iterdir())  # the demo's TMPDIR
    assert "Traceback" not in demo.log_path.read_text()


def test_demo_stopped_during_startup_leaves_no_files_or_processes(start_command, tmp_path):
    demo = start_command("demo", *make_port_arguments())
    demo.wait_for_output("Starting Apache Kafka")
    assert demo.wait_for_exit(signal.SIGTERM) == 0
    assert not list((tmp_path / "tmp").iterdir())  # the demo's TMPDIR


def test_demo_exits_with_one_line_error_when_worker_is_killed(start_command, tmp_path):
    demo = start_command("demo", *make_port_arguments())
    demo.wait_for_output("Starting a worker")
    descendants = demo.get_descendants()
    (worker,) = [
        process
        for process in descendants
        if process.ppid() == demo.process.pid and "run" in process.cmdline()
    ]
    worker.kill()
    assert demo.wait_for_exit(descendants=descendants) == 1
    assert re.search(r"\nerror: the worker exited with code -9: .*\n\Z", demo.log_path.read_text())
    assert not list((tmp_path / "tmp").iterdir())  # the demo's TMPDIR
