"""Each security protocol and SASL mechanism on a real broker, with only the documented ACLs."""

import asyncio
import json
from dataclasses import replace

import pytest

from stream_rater.cli.options.cluster import run_async
from stream_rater.errors import UserError
from stream_rater.kafka.acls import find_missing_acls
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.security import SaslMechanism, SecurityConfig, SecurityProtocol
from stream_rater.kafka.topics import ensure_topics
from tests.support.event_factories import make_duel
from tests.support.http_client import fetch_full_history
from tests.support.kafka_client import read_committed_records, read_rating_changes
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.servers.secured_broker import KEY_PASSWORD, PASSWORD, Acl, read_documented_acls
from tests.support.worker_processes import (
    InProcessCliService,
    make_cluster_config,
    wait_until_published,
)

pytestmark = pytest.mark.broker
slow = pytest.mark.slow

# A security mode is a listener of the broker, followed by any SASL mechanism. The listener SASLTLS
# is SASL over TLS, and MUTUAL is TLS with a client certificate.
DEFAULT_SECURITY_MODE = "SASLTLS SCRAM-SHA-512"
OTHER_SECURITY_MODES = ["TLS", "MUTUAL", "SASL PLAIN", "SASL SCRAM-SHA-256", "SASLTLS PLAIN"]
WRONG_PASSWORD = "a-wrong-secret"


@pytest.fixture
def service(secured_broker, topic_prefix, tmp_path):
    """A service with the documented ACLs. The test's own clients use the unsecured listener."""
    secured_broker.create_acls(topic_prefix, read_documented_acls())
    settings = secured_broker.make_settings(DEFAULT_SECURITY_MODE)
    with InProcessCliService(secured_broker.address, topic_prefix, tmp_path, **settings) as service:
        yield service


def make_secured_config(
    topic_prefix, brokers, security_protocol, sasl_mechanism="PLAIN", **settings
):
    protocol, mechanism = SecurityProtocol(security_protocol), SaslMechanism(sasl_mechanism)
    return ClusterConfig(brokers, topic_prefix, 1, SecurityConfig(protocol, mechanism, **settings))


def assert_no_secrets(text):
    for secret in (PASSWORD, KEY_PASSWORD, WRONG_PASSWORD, "PRIVATE KEY"):
        assert secret not in text


@pytest.mark.parametrize(
    "security_mode",
    [DEFAULT_SECURITY_MODE, *(pytest.param(mode, marks=slow) for mode in OTHER_SECURITY_MODES)],
)
def test_worker_and_cli_connect_with_each_security_mode(
    secured_broker, topic_prefix, tmp_path, security_mode
):
    secured_broker.create_acls(topic_prefix, read_documented_acls())
    with InProcessCliService(
        secured_broker.address,
        topic_prefix,
        tmp_path,
        **secured_broker.make_settings(security_mode),
    ) as service:
        worker = service.start_worker(log_level="debug")
        (tmp_path / "games.jsonl").write_text(json.dumps(make_duel()))
        service.run_cli("publish", tmp_path / "games.jsonl")
        assert "ana" in service.run_cli("watch", "--from-start", "--limit", 2).stdout
        assert fetch_full_history(worker, "default", "ana", 1)
        assert worker.stop() == 0
        assert read_committed_records(service, "rating-snapshots")
        assert "denied" not in worker.log
        assert_no_secrets(worker.log)


@slow
def test_documented_acls_allow_recovery_and_admin_commands(secured_broker, service):
    for game_id in range(3):
        worker = service.start_worker()
        service.send_events([make_duel(game_id), b"{"])
        wait_until_published(service)
        assert worker.stop() == 0
        (warning,) = [line for line in worker.log.splitlines() if "WARNING" in line]
        assert "rejected game at" in warning
    snapshot_ids = {
        chunk.key().split(b"/")[0] for chunk in read_committed_records(service, "rating-snapshots")
    }
    assert len(snapshot_ids) <= 4  # two per partition, so the oldest were deleted

    worker = service.start_worker()
    correction_flags = "--pool", "default", "--asked-by", "test", "--why", "ACL test"
    assert "resent 3" in service.run_cli("resend", "--reason", "malformed").stdout
    service.run_cli("adjust", "ana", "--points", 10, *correction_flags)
    assert "equal the replay's" in service.run_cli("check", "--audit").stdout
    assert worker.stop() == 0
    secured_broker.create_acls(f"new-{service.prefix}", read_documented_acls())
    service.run_cli("copy-ledger", "--to-prefix", f"new-{service.prefix}")


def test_find_missing_acls_lists_each_deleted_acl(secured_broker, service):
    cluster = make_secured_config(
        service.prefix, **secured_broker.make_settings(DEFAULT_SECURITY_MODE)
    )
    asyncio.run(ensure_topics(cluster))
    assert asyncio.run(find_missing_acls(cluster)) == []
    for acl in (
        Acl("Topic", "rating-changed", "Write"),
        Acl("Topic", "game-finished", "Read"),
        Acl("Topic", "rating-marks", "DescribeConfigs"),
        Acl("Topic", "rating-snapshots", "Delete"),
        Acl("Group", "stream-rater*", "Read"),
        Acl("TransactionalId", "stream-rater-*", "Write"),
    ):
        secured_broker.delete_acl(service.prefix, acl)
    missing_acls = {
        acl.replace(service.prefix, "") for acl in asyncio.run(find_missing_acls(cluster))
    }
    assert missing_acls == {
        "Write on topic rating-changed",
        "Read on topic game-finished",
        "DescribeConfigs on topic rating-marks",
        "Delete on topic rating-snapshots",
        "Read on group stream-rater",
        "Read on group stream-rater-intake",
        "Write on transactional id stream-rater-*",
    }
    # No ACL covers this prefix, so every operation on every topic is reported.
    assert len(asyncio.run(find_missing_acls(replace(cluster, topic_prefix="other.")))) > 30


@pytest.mark.parametrize(
    ("security_mode", "overrides", "expected_message"),
    [
        ("SASL PLAIN", {"sasl_password": WRONG_PASSWORD}, "rejected the SASL login"),
        (DEFAULT_SECURITY_MODE, {"sasl_password": WRONG_PASSWORD}, "rejected the SASL login"),
        ("SASL SCRAM-SHA-512", {}, "does not offer --sasl-mechanism SCRAM-SHA-512"),
        ("TLS", {"tls_ca_file": "other-ca.pem"}, "is not trusted"),
        ("TLS", {"tls_ca_file": None}, "is not trusted"),
        ("TLS", {"tls_ca_file": "client.key"}, "has no PEM certificate"),
        ("TLS", {"security_protocol": "PLAINTEXT", "tls_ca_file": None}, "--security-protocol"),
        (
            DEFAULT_SECURITY_MODE,
            {"security_protocol": "SSL", "sasl_username": None, "sasl_password": None},
            "--security-protocol",
        ),
        ("MUTUAL", {"tls_cert_file": None, "tls_key_file": None}, "client certificate"),
        (
            "MUTUAL",
            {"tls_cert_file": "untrusted-client.pem", "tls_key_file": "untrusted-client.key"},
            "client certificate",
        ),
        ("MUTUAL", {"tls_key_password": WRONG_PASSWORD}, "a wrong key password"),
        ("MUTUAL", {}, "denied access .* lists the ACLs"),
    ],
)
def test_invalid_security_setting_raises_error_with_cause(
    secured_broker, topic_prefix, monkeypatch, security_mode, overrides, expected_message
):
    monkeypatch.chdir(secured_broker.certificate_directory)
    with pytest.raises(UserError, match=expected_message) as error_info:
        run_async(
            ensure_topics(
                make_secured_config(
                    topic_prefix, **secured_broker.make_settings(security_mode) | overrides
                )
            )
        )
    assert_no_secrets(str(error_info.value))


def test_certificate_for_other_hostname_is_rejected(secured_broker, topic_prefix):
    settings = secured_broker.make_settings("TLS")
    settings["brokers"] = settings["brokers"].replace("127.0.0.1", "localhost")
    with pytest.raises(UserError, match="not valid for 'localhost'"):
        run_async(ensure_topics(make_secured_config(topic_prefix, **settings)))


@slow
@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"sasl_password": WRONG_PASSWORD}, "rejected the SASL login"),
        ({"tls_ca_file": ""}, "is not trusted"),
        ({"topic_prefix": "other."}, "denied access"),
    ],
)
def test_worker_with_invalid_security_setting_exits_with_one_error(
    service, overrides, expected_message
):
    worker = service.start_worker(wait=False, log_level="debug", **overrides)
    assert worker.process.wait(TIMEOUT_SECONDS) == 1
    assert expected_message in worker.log.splitlines()[-1]
    assert worker.log.count(expected_message) == 1
    assert "Traceback" not in worker.log
    assert_no_secrets(worker.log)


@slow
def test_worker_that_loses_read_acl_on_dead_letters_logs_it_and_rates(secured_broker, service):
    worker, acl = service.start_worker(), Acl("Topic", "dead-letter", "Read")
    secured_broker.delete_acl(service.prefix, acl)
    wait_until(lambda: f"denied access (topic: {service.prefix}dead-letter)" in worker.log)
    service.send_events([{"game_id": "invalid"}, make_duel()])
    wait_until(lambda: len(read_rating_changes(service)) == 2, "two rating changes")
    secured_broker.create_acls(service.prefix, [acl])
    wait_until(lambda: '"rejected"' in worker.get("/pools/default/games/invalid")[1])
    assert "Traceback" not in worker.log


@slow
@pytest.mark.parametrize(
    "acl",
    [
        Acl("Topic", "rating-changed", "Write"),
        Acl("Topic", "rating-ledger", "Write"),
        Acl("Topic", "rating-ledger", "Read"),
        Acl("Topic", "game-finished", "Read"),
        Acl("Group", "stream-rater*", "Read"),
        Acl("TransactionalId", "stream-rater-*", "Write"),
    ],
    ids="-".join,
)
def test_worker_with_missing_acl_logs_resource_and_loses_no_game(secured_broker, service, acl):
    asyncio.run(ensure_topics(make_cluster_config(service)))
    secured_broker.delete_acl(service.prefix, acl)
    worker = service.start_worker(wait=False)
    service.send_events([make_duel()])
    wait_until(lambda: "denied access" in worker.log, "the authorization error")
    assert service.prefix + acl.name.rstrip("*") in worker.log
    assert "Traceback" not in worker.log
    secured_broker.create_acls(service.prefix, [acl])
    if acl.resource == "Group":
        assert worker.process.wait(TIMEOUT_SECONDS) == 1
        service.start_worker()
    wait_until(lambda: len(read_rating_changes(service)) == 2, "two rating changes")
