"""A real worker with capped memory and open files keeps rating while HTTP clients overload it."""

import contextlib
import http.client
import json
import resource
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.event_factories import make_command, make_duel
from tests.support.http_client import PLAYER_ROUTE, read_metric_value, send_request
from tests.support.polling import wait_until
from tests.support.worker_processes import CLI_COMMAND, wait_until_published

FILE_LIMIT = 1024
SILENT_CONNECTION_COUNT = 1100
PREDICTION_CLIENT_COUNT = 64


def start_capped_worker(service, file_limit=FILE_LIMIT, **settings):
    shell_command = "sh", "-c", f'ulimit -n {file_limit} && exec "$@"', "sh"
    return service.start_worker(command=(*shell_command, *CLI_COMMAND), **settings).cap_memory()


@pytest.fixture
def worker(service):
    """A worker that may open `FILE_LIMIT` files. This process may open more."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2 * FILE_LIMIT), limits[1]))
    yield start_capped_worker(service)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def assert_games_are_rated(service, worker, game_count):
    """Send `game_count` games in sequence, and check the output, a query and the probes of each."""
    subscriber = service.subscribe()
    for game_index in range(game_count):
        service.send_events([make_duel(game_id=f"game-{game_index}")])
        wait_until(
            lambda expected_count=2 * (game_index + 1): (
                len(subscriber.read_events_to_end()) == expected_count
            ),
            "the rating changes",
        )
        status, player = send_request(worker, PLAYER_ROUTE, pool="default", player="ana")
        assert (status, player.get("games")) == (200, game_index + 1), player
        assert worker.get("/healthz")[0] == worker.get("/readyz")[0] == 200
    assert "revoked" not in worker.log
    assert read_metric_value(worker, "recoveries_total") == service.settings["partitions"]


def read_closed_count(worker, reason):
    return read_metric_value(worker, f'http_connections_closed_total{{reason="{reason}"}}')


def test_silent_connections_beyond_file_limit_do_not_stop_rating(service, worker):
    with contextlib.ExitStack() as stack:
        for _ in range(SILENT_CONNECTION_COUNT):
            last_socket = stack.enter_context(socket.create_connection(("127.0.0.1", worker.port)))
        assert_games_are_rated(service, worker, 3)
        last_socket.settimeout(60)
        assert last_socket.recv(1) == b""
        assert read_closed_count(worker, "connection_limit") > 0
        reasons = "connection_limit", "request_timeout"
        wait_until(
            lambda: (
                sum(read_closed_count(worker, reason) for reason in reasons)
                == SILENT_CONNECTION_COUNT
            ),
            "every silent connection to be closed",
        )
    assert "Too many open files" not in worker.log


@pytest.mark.slow
def test_incomplete_requests_beyond_buffer_limit_do_not_stop_rating(service, worker):
    headers = b"Host: localhost\r\nContent-Length: 250000\r\n\r\n"
    request = (b"POST /pools/default/prediction HTTP/1.1\r\n" + headers).ljust(250_000)
    connection_count = 400
    with contextlib.ExitStack() as stack:
        for _ in range(connection_count):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", worker.port)))
            client.sendall(request)
        expected_count = connection_count - (32 << 20) // len(request)
        wait_until(
            lambda: read_closed_count(worker, "memory_limit") == expected_count, "the closes"
        )
        assert_games_are_rated(service, worker, 1)


def test_clients_looping_on_large_predictions_do_not_stop_rating(service, worker):
    stop_event, rejection_event = threading.Event(), threading.Event()

    def repeat_prediction():
        response_counts = Counter()
        connection = http.client.HTTPConnection("127.0.0.1", worker.port, timeout=60)
        with contextlib.closing(connection):
            while not stop_event.is_set():
                body = json.dumps({"players": list(range(128))})
                connection.request("POST", "/pools/default/prediction", body)
                response = connection.getresponse()
                is_overloaded = b"overloaded" in response.read()
                response_counts[
                    response.status, response.headers["Retry-After"], is_overloaded
                ] += 1
                if is_overloaded:
                    rejection_event.set()
        return response_counts

    with ThreadPoolExecutor(PREDICTION_CLIENT_COUNT) as executor:
        futures = [executor.submit(repeat_prediction) for _ in range(PREDICTION_CLIENT_COUNT)]
        try:
            rejection_event.wait(30)
            assert_games_are_rated(service, worker, 8)
        finally:
            stop_event.set()
    response_counts = sum((future.result() for future in futures), Counter())
    assert set(response_counts) == {(200, None, False), (503, "1", True)}
    rejected_count = read_metric_value(worker, "http_requests_rejected_total")
    assert rejected_count == response_counts[503, "1", True]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_connection_with_unread_response_is_closed_after_30_seconds(service, worker):
    players = [{"player": f"{index:0256}", "rating": 1500} for index in range(500)]
    service.send_events([make_command("import", players=players)], "rating-command")
    wait_until_published(service)
    with socket.socket() as client:
        # With these options, the socket buffers take only a part of the response.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        client.connect(("127.0.0.1", worker.port))
        start_time = time.monotonic()
        path = b"/pools/default/leaderboard?limit=500&provisional=true&inactive=true"
        client.sendall(b"GET %b HTTP/1.1\r\nHost: localhost\r\n\r\n" % path)
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: read_closed_count(worker, "response_timeout") == 1, "the close")
        assert 30 <= time.monotonic() - start_time < 40


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_idle_connection_is_closed_after_620_seconds(service, worker):
    connection = http.client.HTTPConnection("127.0.0.1", worker.port, timeout=630)
    with contextlib.closing(connection):
        start_time = time.monotonic()
        connection.request("GET", "/healthz")
        assert connection.getresponse().read() == b"alive\n"
        assert connection.sock.recv(1) == b""
        assert time.monotonic() - start_time >= 620
    assert read_closed_count(worker, "idle_timeout") == 1
    assert_games_are_rated(service, worker, 1)


def count_peak_forwarded_requests(worker, owner_port, query_class_count):
    """Send 12 concurrent requests per query class, which the owner at `owner_port` never answers.

    Returns the peak number of connections from `worker` to `owner_port`.
    """

    def find_remote_pool():
        pools = (f"pool-{index}" for index in range(8))
        return next((pool for pool in pools if is_timed_out(f"/pools/{pool}")), None)

    def is_timed_out(path):
        start_time = time.monotonic()
        status, body = worker.get(path)
        return (
            status == 503 and "did not respond" in body and 4 <= time.monotonic() - start_time < 7
        )

    pool = wait_until(find_remote_pool, "a pool of the other worker")
    suffixes = "", "/players/ana", "/leaderboard", "/games/g1", "/calibration"
    paths = [f"/pools/{pool}{suffix}" for suffix in suffixes[:query_class_count]] * 12
    process, peak_count = psutil.Process(worker.process.pid), 0
    # At the first timeout, a new connection can open just before the one that it replaces closes.
    sampling_end_time = time.monotonic() + 3
    with ThreadPoolExecutor(len(paths)) as executor:
        futures = [executor.submit(is_timed_out, path) for path in paths]
        while time.monotonic() < sampling_end_time:
            connections = process.net_connections("tcp")
            addresses = {item.laddr for item in connections if item.raddr[1:] == (owner_port,)}
            peak_count = max(peak_count, len(addresses))
            time.sleep(0.1)
    assert all(future.result() for future in futures)
    assert worker.get("/healthz")[0] == worker.get("/readyz")[0] == 200
    return peak_count


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_requests_forwarded_to_unresponsive_owner_are_limited_and_time_out(service):
    with contextlib.ExitStack() as stack:
        # Each worker advertises a listener that accepts no connection from its backlog.
        listeners = [socket.create_server(("127.0.0.1", 0), backlog=512) for _ in range(2)]
        ports = [stack.enter_context(listener).getsockname()[1] for listener in listeners]
        workers = [
            start_capped_worker(service, file_limit, advertise=f"http://127.0.0.1:{port}")
            for file_limit, port in zip((FILE_LIMIT, 192), ports, strict=True)
        ]
        assert count_peak_forwarded_requests(workers[0], ports[1], query_class_count=1) == 8
        assert count_peak_forwarded_requests(workers[0], ports[1], query_class_count=5) == 32
        # A quarter of the connection limit, which is half of the file limit.
        assert count_peak_forwarded_requests(workers[1], ports[0], query_class_count=5) == 24
