"""The HTTP server's validation, authentication and forwarding, on workers without Kafka."""

import asyncio
import base64
import contextlib
import itertools
import json
import socket
from types import SimpleNamespace

import aiohttp
import pytest
from openapi_spec_validator import validate
from yarl import URL

from scripts import generate_openapi
from stream_rater.demo.processes.tcp_ports import find_free_port
from stream_rater.engine.config.settings import Configuration
from stream_rater.engine.shard import Shard
from stream_rater.errors import UserError
from stream_rater.events.topics import Topic
from stream_rater.kafka.config import ClusterConfig, Timeouts
from stream_rater.kafka.topics import TopicMetadata
from stream_rater.ledger.checkpoint import Checkpoint, Halt, Resumption
from stream_rater.web.auth import AuthPolicy
from stream_rater.web.server import serve_http
from stream_rater.web.static_files import STATIC_FILES
from stream_rater.worker.partition.processor import PartitionProcessor, PartitionState
from stream_rater.worker.worker import Worker
from tests.support.event_factories import make_batch, make_duel

PLAYER_PATH = "/pools/default/players/ana"
LOOPBACK_POLICY = AuthPolicy("127.0.0.1")


class WildcardBindPolicy(AuthPolicy):
    """Applies the rules of a server bound to 0.0.0.0, while the test binds only loopback."""

    @property
    def rejects_all_queries(self):
        return AuthPolicy("0.0.0.0", self.token, self.allows_anonymous).rejects_all_queries


def make_unstarted_worker():
    return Worker(ClusterConfig(), Configuration(), f"http://127.0.0.1:{find_free_port()}")


def make_shard():
    shard = Shard()
    shard.apply_entry(make_batch([make_duel()]))
    return shard


def make_worker(owner_address=None):
    """Return a worker that owns the only partition, or that forwards to `owner_address`."""
    worker = make_unstarted_worker()
    worker.topics = {Topic.LEDGER: TopicMetadata("ledger", 1, 1, {})}
    worker.membership = SimpleNamespace(
        is_assignment_confirmed=True, get_owner_address=lambda partition: owner_address
    )
    if not owner_address:
        worker.processors[0] = SimpleNamespace(
            readable_shard=make_shard(),
            state=PartitionState.RATING,
            is_busy=False,
            checkpoint=Checkpoint(partition_count=1),
        )
    return worker


def make_worker_with_processor(state, applier, is_assignment_confirmed=True):
    """Return a worker with a real `PartitionProcessor` in `state` that uses the fake `applier`."""
    worker = make_worker()
    worker.membership.is_assignment_confirmed = is_assignment_confirmed
    ledger_buffer = SimpleNamespace(is_assignment_confirmed=is_assignment_confirmed)
    processor = PartitionProcessor(0, None, ledger_buffer, worker.topics, Timeouts(), worker.stats)
    processor.state, processor._applier = state, applier
    worker.processors[0] = processor
    return worker


def send_request(path, worker=None, auth_policy=LOOPBACK_POLICY, method="GET", peers=(), **options):
    """Serve `worker` and the (worker, policy) pairs in `peers`, and send `worker` one request."""
    worker = worker or make_worker()

    async def serve_and_request():
        async with contextlib.AsyncExitStack() as stack:
            for served_worker, policy in (worker, auth_policy), *peers:
                port = URL(served_worker.advertised_address).port
                await stack.enter_async_context(serve_http(served_worker, None, policy, port))
            url = URL(worker.advertised_address + path, encoded=True)
            async with aiohttp.request(method, url, **options) as response:
                text = await response.text()
                return SimpleNamespace(status=response.status, text=text, headers=response.headers)

    return asyncio.run(serve_and_request())


def test_openapi_file_is_valid_and_up_to_date():
    assert generate_openapi.OPENAPI_PATH.read_bytes() == generate_openapi.encode_openapi_document()
    validate(json.loads(generate_openapi.encode_openapi_document()))


@pytest.mark.parametrize(
    ("path", "expected_status", "expected_message"),
    [
        ("/pools/blitz/players/ana", 404, "no pool 'blitz'"),
        ("/pools/default/players/%FF%00", 404, "no player"),
        ("/pools/default/players/a/b", 404, "%2F"),
        ("/pools/default/seasons/1", 404, "no past season"),
        (f"{PLAYER_PATH}/history", 404, "history is off"),
        (f"{PLAYER_PATH}{'a' * 254}", 400, "length <= 256"),
        (f"{PLAYER_PATH}?player=bo", 400, "`player` is given twice"),
        ("/pools/default/players", 400, "`player`"),
        (f"/pools/default/players?{'player=0123456789abcdef&' * 501}", 400, "length <= 500"),
        ("/pools/default/leaderboard?limit=ten", 400, "`limit`"),
        ("/pools/default/leaderboard?limit=501", 400, "<= 500"),
        ("/pools/default/leaderboard?offset=-1", 400, "`offset`"),
        (f"/pools/default/leaderboard?offset={10**30}", 400, "`offset`"),
        ("/pools/default/leaderboard?page=2", 400, "unknown field `page`"),
        ("/pools/default/leaderboard?offset=1&around=ana", 400, "not both"),
        ("/pools/default/prediction?player=ana", 400, "length >= 2"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_invalid_url_returns_error_with_cause(path, expected_status, expected_message):
    response = send_request(path)
    assert response.status == expected_status
    assert expected_message in json.loads(response.text)["error"]


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_message"),
    [
        ("[1", 400, "not a JSON object"),
        ('{"teams": [["ana"], []]}', 400, "teams[1]"),
        ('{"players": [1, 2], "pool": "other"}', 400, "`pool` has different values"),
        ('{"players": [1, 2], "result": "1-0"}', 400, "unknown field `result`"),
        (" " * 300_000, 413, "size"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_invalid_body_returns_error_with_cause(body, expected_status, expected_message):
    response = send_request("/pools/default/prediction", method="POST", data=body)
    assert response.status == expected_status
    assert expected_message in json.loads(response.text)["error"]


@pytest.mark.parametrize("method", ["PUT", "DELETE", "POST"])
def test_write_method_returns_405(method):
    assert send_request(PLAYER_PATH, method=method).status == 405


def test_matchmaking_and_game_queries_treat_missing_pool_as_empty():
    assert json.loads(send_request("/pools/new/players/ana/window").text)["rating"] == 1500
    assert json.loads(send_request("/pools/new/games/first").text)["status"] == "not_seen"


@pytest.mark.parametrize("path", [PLAYER_PATH, "/pools"])
@pytest.mark.parametrize(
    ("state", "is_assignment_confirmed", "expected_message"),
    [
        (PartitionState.RECOVERING, True, "recovering"),
        (PartitionState.REJECTED, True, "refused"),  # the public name of this state
        (PartitionState.RATING, False, "not a confirmed member"),
    ],
)
def test_query_of_possibly_stale_shard_returns_503(
    path, state, is_assignment_confirmed, expected_message
):
    applier = SimpleNamespace(shard=make_shard(), is_busy=False)
    worker = make_worker_with_processor(state, applier, is_assignment_confirmed)
    response = send_request(path, worker)
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert expected_message in response.text


@pytest.mark.parametrize("path", [PLAYER_PATH, "/pools"])
@pytest.mark.parametrize(("timeout_seconds", "expected_status"), [(30, 200), (0, 503)])
def test_query_of_busy_shard_waits_until_timeout(
    path, timeout_seconds, expected_status, monkeypatch
):
    class BusyApplier:
        """Reports that it is busy for the first five polls."""

        shard, poll_counter = make_shard(), itertools.count()
        is_busy = property(lambda self: next(self.poll_counter) < 5)

    monkeypatch.setattr("stream_rater.worker.worker.BUSY_SHARD_TIMEOUT_SECONDS", timeout_seconds)
    worker = make_worker_with_processor(PartitionState.RATING, BusyApplier())
    assert send_request(path, worker).status == expected_status


def test_request_is_forwarded_at_most_once():
    owner = make_worker()
    non_owner = make_worker(owner.advertised_address)
    peers = [(owner, LOOPBACK_POLICY), (non_owner, LOOPBACK_POLICY)]
    response = send_request(PLAYER_PATH, make_worker(owner.advertised_address), peers=peers)
    assert response.status == 200
    response = send_request(PLAYER_PATH, make_worker(non_owner.advertised_address), peers=peers)
    assert "moving" in response.text


def test_forwarding_to_unreachable_owner_returns_503():
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        worker = make_worker(f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}")
        assert send_request(PLAYER_PATH, worker).status == 503


@pytest.mark.parametrize("path", [PLAYER_PATH, "/pools", *STATIC_FILES])
def test_request_to_non_loopback_server_requires_token(path):
    def get_status(auth_policy, authorization=""):
        headers = {"Authorization": authorization}
        return send_request(path, auth_policy=auth_policy, headers=headers).status

    assert get_status(WildcardBindPolicy("127.0.0.1")) == 403
    assert get_status(WildcardBindPolicy("127.0.0.1", allows_anonymous=True)) == 200
    token_policy = WildcardBindPolicy("127.0.0.1", "s3cret")
    for invalid_authorization in ("", "Bearer s3cre", "Bearer é", "Basic é"):
        assert get_status(token_policy, invalid_authorization) == 401
    assert get_status(token_policy, "Bearer s3cret") == 200
    assert get_status(token_policy, f"Basic {base64.b64encode(b'me:s3cret').decode()}") == 200


@pytest.mark.parametrize(
    ("path", "expected_status"), [("/healthz", 200), ("/metrics", 200), ("/readyz", 503)]
)
def test_probes_and_metrics_require_no_token(path, expected_status):
    token_policy = WildcardBindPolicy("127.0.0.1", "s3cret")
    assert send_request(path, make_unstarted_worker(), token_policy).status == expected_status


def test_forwarded_request_authenticates_with_worker_token():
    owner, policy = make_worker(), AuthPolicy("127.0.0.1", "s3cret")
    worker = make_worker(owner.advertised_address)

    def forward_request(owner_policy):
        peers = [(owner, owner_policy)]
        return send_request(PLAYER_PATH, worker, policy, peers=peers, headers=policy.auth_headers)

    assert forward_request(policy).status == 200
    assert "the same token" in forward_request(AuthPolicy("127.0.0.1", "other")).text


def test_server_without_token_accepts_only_local_host_header():
    assert send_request(PLAYER_PATH, headers={"Host": "elsewhere.example"}).status == 403
    assert send_request(PLAYER_PATH, headers={"Host": "localhost:8080"}).status == 200
    assert send_request(PLAYER_PATH, headers={"Host": "[::1]:8080"}).status == 200


@pytest.mark.parametrize("options", [{"token": ""}, {"token": "a", "allows_anonymous": True}])
def test_auth_policy_with_empty_token_or_token_and_anonymous_access_raises_error(options):
    with pytest.raises(UserError, match="token"):
        AuthPolicy("127.0.0.1", **options)


@pytest.mark.parametrize(
    ("halted_pool", "resumption", "expected_status"),
    [("default", None, 503), ("default", Resumption(9, True), 200), ("other", None, 200)],
)
def test_query_is_unavailable_only_while_its_pool_is_halted(
    halted_pool, resumption, expected_status
):
    halt = Halt(
        pool=halted_pool,
        offset=7,
        game_index=0,
        entry="game 'g'",
        error="KeyError()",
        can_retry=True,
        resumption=resumption,
    )
    worker = make_worker()
    worker.processors[0].checkpoint = Checkpoint(partition_count=1, halts=(halt,))
    response = send_request(PLAYER_PATH, worker)
    assert response.status == expected_status
    assert ("is halted at ledger offset 7" in response.text) == (expected_status == 503)
