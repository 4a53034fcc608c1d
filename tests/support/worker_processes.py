"""Real workers as child processes, and the service that they form on one topic prefix."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import psutil
from confluent_kafka import Producer

from stream_rater.admin.lag import open_lag_monitor
from stream_rater.demo.processes.tcp_ports import find_free_port
from stream_rater.errors import UserError
from stream_rater.events.topics import Topic
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.topics import describe_existing_topics
from stream_rater.progress import ignore_progress
from tests.support.cli_runner import run_cli
from tests.support.kafka_client import Subscriber
from tests.support.paths import PROJECT_ROOT
from tests.support.polling import TIMEOUT_SECONDS, wait_until

CLI_COMMAND = (sys.executable, "-m", "stream_rater")
MEMORY_CAP_BYTES = 2 << 30  # the Helm chart's limit


def is_alive(process):
    """Return whether the `psutil.Process` exists and is not a zombie."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Worker:
    """A `stream-rater run` process that runs in `directory` and writes its log there."""

    def __init__(self, directory, arguments, environment, command=CLI_COMMAND):
        self.port = int(environment.get("STREAM_RATER_PORT") or find_free_port())
        self.url = f"http://127.0.0.1:{self.port}"
        self.directory = directory
        directory.mkdir(parents=True)
        with (directory / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "run", *map(str, arguments)],
                env=environment | {"STREAM_RATER_PORT": str(self.port)},
                cwd=directory,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def get(self, path, **headers):
        """Send an HTTP GET, and return the status code and body: `(0, "")` on a socket error."""
        try:
            request = urllib.request.Request(self.url + path, headers=headers)
            with urllib.request.urlopen(request, timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def wait_until_ready(self):
        """Wait until `/readyz` returns 200, and return `self`. Fails if the process exits."""

        def is_ready():
            assert self.process.poll() is None, self.log
            return self.get("/readyz")[0] == 200

        wait_until(is_ready, "the worker to be ready")
        return self

    def cap_memory(self):
        """Limit the worker's data segment to `MEMORY_CAP_BYTES`, on Linux. Return `self`."""
        if psutil.LINUX:
            limits = MEMORY_CAP_BYTES, MEMORY_CAP_BYTES
            psutil.Process(self.process.pid).rlimit(psutil.RLIMIT_DATA, limits)
        return self

    def get_child_processes(self):
        """Return the running children: the history sink and any snapshot process."""
        return list(filter(is_alive, psutil.Process(self.process.pid).children()))

    def get_cpu_seconds(self):
        """Return the CPU time of the worker and its children, including those that have exited."""
        # The first four fields are user and system time, of the process and of exited children.
        return self._sum_over_processes(lambda process: sum(process.cpu_times()[:4]))

    def get_memory_megabytes(self):
        """Return the resident set size of the worker and its children, in MiB."""
        return self._sum_over_processes(lambda process: process.memory_info().rss) / 2**20

    def _sum_over_processes(self, measure):
        total, parent = 0, psutil.Process(self.process.pid)
        for process in (parent, *parent.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += measure(process)
        return total

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Service:
    """The workers on one topic prefix. A context manager that kills them on exit.

    `settings` become `STREAM_RATER_*` environment variables: `tick_seconds=1`, for example.
    `client_config` adds to the configuration of the tests' confluent-kafka clients.
    """

    def __init__(self, address, prefix, directory, partitions=2, client_config=None, **settings):
        self.prefix, self.directory, self.workers = prefix, directory, []
        self.client_config = {"bootstrap.servers": address, "log_level": 0} | (client_config or {})
        self.settings = {"brokers": address, "topic_prefix": prefix, "partitions": partitions}
        self.settings |= settings
        self._subscribers = []

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        for worker in self.workers:
            worker.kill()
            if exception_type:
                print(f"--- {worker.directory.name}\n{worker.log[-4000:]}")
        for subscriber in self._subscribers:
            subscriber.close()

    def make_environment(self, **settings):
        """Return the environment for a worker or a command; `settings` override the service's."""
        settings = self.settings | settings
        variables = {f"STREAM_RATER_{name.upper()}": str(value) for name, value in settings.items()}
        return os.environ | {"PYTHONPATH": str(PROJECT_ROOT)} | variables

    def start_worker(self, *arguments, wait=True, command=CLI_COMMAND, **settings):
        """Start a worker and return it. With `wait`, block until it is ready."""
        directory = self.directory / f"{self.prefix}worker-{len(self.workers)}"
        worker = Worker(directory, arguments, self.make_environment(**settings), command)
        self.workers.append(worker)
        return worker.wait_until_ready() if wait else worker

    def run_cli(self, *arguments, check=True, **settings):
        """Run a command against this service in a child process; return a `CompletedProcess`."""
        result = subprocess.run(
            [*CLI_COMMAND, *map(str, arguments)],
            env=self.make_environment(**settings),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    def send_events(self, events, topic="game-finished", key=lambda event: "key", **options):
        """Produce `events` and flush. Dicts are encoded as JSON; other values are sent unchanged.

        `key` returns an event's record key. `options` add to the producer's configuration.
        """
        producer = Producer(self.client_config | {"enable.idempotence": True} | options)
        errors = []

        def record_error(error, _):
            if error:
                errors.append(error)

        for sent_count, event in enumerate(events, 1):
            value = json.dumps(event) if isinstance(event, dict) else event
            producer.produce(self.prefix + topic, value, key(event), on_delivery=record_error)
            # Flush before the producer's queue reaches its limit of 100,000 records.
            if sent_count % 50_000 == 0:
                producer.flush(TIMEOUT_SECONDS)
        assert producer.flush(TIMEOUT_SECONDS) == 0
        assert not errors

    def subscribe(self, topic="rating-changed", isolation_level="read_committed"):
        """Return a `Subscriber` to `topic`, which is closed with the service."""
        self._subscribers.append(
            Subscriber(self.client_config, self.prefix + topic, isolation_level)
        )
        return self._subscribers[-1]


class InProcessCliService(Service):
    """A `Service` whose commands run in the test process, which is faster."""

    def run_cli(self, *arguments, check=True, **settings):
        try:
            result = run_cli(*arguments, env=self.make_environment(**settings), check=False)
        except UserError as error:  # As `stream_rater.cli.main` reports it.
            result = subprocess.CompletedProcess(arguments, 1, "", f"error: {error}")
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result


def make_cluster_config(service):
    """Return the configuration with which the product's own clients reach `service`."""
    return ClusterConfig(service.client_config["bootstrap.servers"], service.prefix)


def wait_until_published(service):
    """Wait until the output of all input sent to `service` so far is published."""

    async def wait_for_zero_lag():
        cluster = make_cluster_config(service)
        topics = await describe_existing_topics(cluster)
        async with open_lag_monitor(cluster, topics) as lag_monitor:
            await lag_monitor.wait_until_published(
                range(topics[Topic.LEDGER].partition_count), TIMEOUT_SECONDS, ignore_progress
            )

    asyncio.run(wait_for_zero_lag())


class LivePool:
    """The pool `name` of a running `service`."""

    def __init__(self, service, name):
        self.service, self.name = service, name

    def run_command(self, *arguments, input=None):
        """Run a correction command on this pool in the test process, and return its stdout.

        The exit code must be 0, or 1 if `input` declines the prompt. `UserError` propagates.
        """
        options = "--pool", self.name, "--why", "a test reason", "--timeout", TIMEOUT_SECONDS
        environment = self.service.make_environment(asked_by="a test")
        result = run_cli(*arguments, *options, input=input, env=environment, check=False)
        assert result.returncode == (1 if input == "n" else 0), result.stdout + result.stderr
        return result.stdout

    def send_games(self, games, **options):
        self.service.send_events([game | {"pool": self.name} for game in games], **options)

    def read_changes(self):
        """Wait for all input, and return each player's changes, which must be consecutive."""
        wait_until_published(self.service)
        changes_by_player = {}
        for change in self.service.subscribe().read_events_to_end():
            if change["pool"] == self.name:
                player_changes = changes_by_player.setdefault(change["player"], [])
                assert change["version"] == len(player_changes) + 1
                assert not player_changes or change["before"] == player_changes[-1]["after"]
                player_changes.append(change)
        return changes_by_player

    def read_ratings(self):
        """Return the latest published `(rating, deviation)` by player."""
        return {
            player: (latest["after"], latest["deviation"])
            for player, (*_, latest) in self.read_changes().items()
        }
