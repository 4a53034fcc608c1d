"""Tests of the Helm chart: lint, rendered manifests, and a worker that runs with them."""

import base64
import json
import subprocess
import tomllib

import pytest
import yaml

from stream_rater.cli.options.cluster import with_cluster_options
from stream_rater.demo.broker.kafka_process import KafkaProcess
from stream_rater.demo.processes.tcp_ports import find_free_port
from stream_rater.kafka.config import ClusterConfig
from tests.support.environment.option_parsing import parse_options
from tests.support.paths import PROJECT_ROOT
from tests.support.polling import wait_until
from tests.support.servers.kubernetes import run_api_server
from tests.support.servers.prometheus import DASHBOARD_PATHS, RULES_PATH
from tests.support.worker_processes import Service, Worker

CHART_DIRECTORY = PROJECT_ROOT / "helm/stream-rater"
OPERATOR_KINDS = {"ServiceMonitor", "PrometheusRule"}
POOLS_TOML = (
    'revision = 3\n[pools."blitz é"]\nmodel = "elo"\nmodels.elo.k = 20\nprovisional_games = 5\n'
)
ROLE_ANNOTATIONS = {"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/rater"}
VALUES_BY_NAME = {
    "defaults": {},
    "oauth": {
        "kafka": {
            "securityProtocol": "SASL_SSL",
            "sasl": {"mechanism": "OAUTHBEARER"},
            "oauth": {
                "tokenUrl": "https://login.example/token",
                "clientId": "rater",
                "existingSecret": "oauth",
                "scope": "read write",
                "audience": "kafka",
                "extensions": {"logicalCluster": "lkc-1", "identityPoolId": "pool-a"},
                "caSecret": "authority",
            },
        },
    },
    "msk_iam": {
        "kafka": {
            "securityProtocol": "SASL_SSL",
            "sasl": {"mechanism": "AWS_MSK_IAM"},
            "awsRegion": "eu-west-1",
            "replicationFactor": 2,
            "clientId": "ratings",
            "compression": "zstd",
        },
        "serviceAccount": {"create": True, "annotations": ROLE_ANNOTATIONS},
    },
    "no_token": {
        "replicaCount": 2,
        "api": {"requireToken": False},
        "history": {"enabled": False},
        "networkPolicy": {"enabled": True},
    },
    "all_features": {
        "replicaCount": 3,
        "image": {"repository": "example.com/rater", "tag": "1", "pullSecrets": [{"name": "pull"}]},
        "kafka": {
            "securityProtocol": "SASL_SSL",
            "sasl": {"existingSecret": "login"},
            "tls": {"caSecret": "authority", "clientSecret": "certificate"},
        },
        "pools": POOLS_TOML,
        "api": {"existingSecret": "api"},
        "history": {"existingSecret": "database"},
        "extraEnv": [{"name": "STREAM_RATER_TICK_SECONDS", "value": "30"}],
        "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
        "prometheusRule": {"enabled": True, "runbookUrl": "https://example.com/runbook"},
        "dashboards": {"enabled": True, "annotations": {"grafana_folder": "Ratings"}},
        "networkPolicy": {
            "enabled": True,
            "from": [{"namespaceSelector": {"matchLabels": {"team": "games"}}}],
            "egress": [{"ports": [{"port": 9093}]}],
        },
        "podLabels": {"team": "games"},
        "podAnnotations": {"note": "yes"},
        "priorityClassName": "high",
        "nodeSelector": {"disk": "ssd"},
        "tolerations": [{"key": "games", "operator": "Exists"}],
        "topologySpreadConstraints": [
            {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
        ],
    },
}
parametrize_values = pytest.mark.parametrize(
    "values", VALUES_BY_NAME.values(), ids=list(VALUES_BY_NAME)
)


@pytest.fixture
def run_helm(find_tool):
    """A function that runs `helm` on the chart with `values`."""

    def run(*arguments, values):
        command = [find_tool("helm"), *arguments, CHART_DIRECTORY, "--values=-"]
        return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)

    return run


@pytest.fixture
def render_chart(run_helm):
    """A function that returns the chart's manifests for `values`."""

    def render_manifests(values):
        result = run_helm("template", "ratings", "--namespace=games", values=values)
        assert result.returncode == 0, result.stderr
        return [manifest for manifest in yaml.safe_load_all(result.stdout) if manifest]

    return render_manifests


def find_manifest(manifests, kind, suffix=""):
    name = f"ratings-stream-rater{suffix}"
    [match] = [
        manifest
        for manifest in manifests
        if (manifest["kind"], manifest["metadata"]["name"]) == (kind, name)
    ]
    return match


@parametrize_values
def test_chart_passes_strict_lint(run_helm, values):
    result = run_helm("lint", "--strict", values=values)
    assert result.returncode == 0, result.stdout + result.stderr


@parametrize_values
def test_manifests_match_kubernetes_schemas(render_chart, values):
    import kubernetes_validate

    for manifest in render_chart(values):
        if manifest["kind"] not in OPERATOR_KINDS:
            kubernetes_validate.validate(manifest, "1.34", strict=True)


@parametrize_values
def test_pods_are_hardened_and_set_only_supported_variables(
    render_chart, values, worker_variable_names
):
    manifests = render_chart(values)
    worker_pod = find_manifest(manifests, "Deployment")["spec"]["template"]["spec"]
    for pod in worker_pod, find_manifest(manifests, "Pod", "-test")["spec"]:
        [container] = pod["containers"]
        assert not pod["automountServiceAccountToken"]
        assert not pod["enableServiceLinks"]
        assert pod["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
    variable_names = {variable["name"] for variable in worker_pod["containers"][0]["env"]}
    assert variable_names <= worker_variable_names


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"kafka": {"broker": "kafka:9092"}}, "broker"),
        ({"kafka": {"securityProtocol": "SASL_SSL"}}, "kafka.sasl.existingSecret"),
        ({"kafka": {"sasl": {"existingSecret": "login"}}}, "kafka.securityProtocol"),
        ({"kafka": {"tls": {"caSecret": "authority"}}}, "kafka.tls requires"),
        ({"kafka": {"sasl": {"username": "ana"}}}, "kafka.sasl.username requires"),
        ({"kafka": {"sasl": {"mechanism": "OAUTHBEARER"}}}, "OAUTHBEARER requires"),
        ({"kafka": {"oauth": {"scope": "read"}}}, "kafka.oauth requires"),
        ({"kafka": {"sasl": {"mechanism": "AWS_MSK_IAM"}}}, "kafka.awsRegion must be set"),
        (
            {"kafka": {"sasl": {"mechanism": "AWS_MSK_IAM"}, "awsRegion": "eu-west-1"}},
            "AWS_MSK_IAM requires",
        ),
        ({"kafka": {"replicationFactor": 0}}, "replicationFactor"),
        ({"serviceAccount": {"annotations": ROLE_ANNOTATIONS}}, "requires serviceAccount.create"),
    ],
)
def test_invalid_values_are_rejected(run_helm, values, expected_error):
    result = run_helm("template", values=values)
    assert result.returncode != 0
    assert expected_error in result.stderr


@pytest.fixture
def parse_chart_settings(render_chart, tmp_path):
    """A function that returns the `ClusterConfig` that the CLI builds in the worker's pod."""

    def parse_settings(values, secrets):
        manifests = render_chart(values | {"api": {"requireToken": False}})
        _, variables = simulate_pod_setup(manifests, secrets, tmp_path)
        return parse_options(with_cluster_options, "cluster", variables)

    return parse_settings


def test_default_kafka_values_equal_cli_defaults(parse_chart_settings):
    assert parse_chart_settings({}, {}) == ClusterConfig("kafka:9092")


def test_strimzi_scram_user_secret_needs_no_username_key(parse_chart_settings):
    sasl = {"existingSecret": "user", "username": "rater"}
    security = parse_chart_settings(
        {"kafka": {"securityProtocol": "SASL_SSL", "sasl": sasl}},
        {"user": {"password": "pw", "sasl.jaas.config": "unused"}},
    ).security
    assert (security.sasl_username, security.sasl_password) == ("rater", "pw")


def test_strimzi_tls_user_secret_provides_client_certificate(parse_chart_settings):
    tls = {"caSecret": "cluster-ca-cert", "clientSecret": "user"}
    tls |= {"certificateKey": "user.crt", "privateKeyKey": "user.key"}
    user_secret = {"ca.crt": "clients CA", "user.crt": "certificate", "user.key": "key"}
    security = parse_chart_settings(
        {"kafka": {"securityProtocol": "SSL", "tls": tls}},
        {"user": user_secret, "cluster-ca-cert": {"ca.crt": "cluster CA"}},
    ).security
    paths = security.tls_ca_file, security.tls_cert_file, security.tls_key_file
    assert [path.read_text() for path in paths] == ["cluster CA", "certificate", "key"]


def test_oauth_values_reach_worker(parse_chart_settings):
    values = VALUES_BY_NAME["oauth"]
    secrets = {"oauth": {"client-secret": "pw"}, "authority": {"ca.crt": "endpoint CA"}}
    oauth = parse_chart_settings(values, secrets).security.oauth
    assert (oauth.token_url, oauth.client_id) == ("https://login.example/token", "rater")
    assert (oauth.client_secret, oauth.scope, oauth.audience) == ("pw", "read write", "kafka")
    assert oauth.extensions == values["kafka"]["oauth"]["extensions"]
    assert oauth.ca_file.read_text() == "endpoint CA"


def test_msk_and_client_values_reach_worker(parse_chart_settings):
    cluster = parse_chart_settings(VALUES_BY_NAME["msk_iam"], {})
    assert cluster.security.aws_region == "eu-west-1"
    assert (cluster.replication_factor, cluster.client_id) == (2, "ratings")
    assert cluster.compression == "zstd"


def test_workers_use_created_or_named_service_account(render_chart):
    def get_account_name(manifests):
        pod = find_manifest(manifests, "Deployment")["spec"]["template"]["spec"]
        return pod.get("serviceAccountName")

    manifests = render_chart(VALUES_BY_NAME["msk_iam"])
    metadata = find_manifest(manifests, "ServiceAccount")["metadata"]
    assert metadata["annotations"] == ROLE_ANNOTATIONS
    assert get_account_name(manifests) == metadata["name"]
    assert get_account_name(render_chart({"serviceAccount": {"name": "rater"}})) == "rater"
    assert get_account_name(render_chart({})) is None


def test_optional_resources_are_opt_in_and_pools_edit_changes_pod_checksum(render_chart):
    default_manifests = render_chart({})
    edited_manifests = render_chart({"replicaCount": 2, "pools": POOLS_TOML})
    kinds = {"Secret", "ConfigMap", "Service", "Deployment", "Pod"}
    assert {manifest["kind"] for manifest in default_manifests} == kinds
    assert {manifest["kind"] for manifest in edited_manifests} == kinds | {"PodDisruptionBudget"}
    before, after = (
        find_manifest(manifests, "Deployment")["spec"]["template"]["metadata"]
        for manifests in (default_manifests, edited_manifests)
    )
    assert before["annotations"]["checksum/config"] != after["annotations"]["checksum/config"]


def test_chart_rules_and_dashboards_match_deploy_directory(render_chart):
    manifests = render_chart(VALUES_BY_NAME["all_features"])
    [relabeling] = find_manifest(manifests, "ServiceMonitor")["spec"]["endpoints"][0]["relabelings"]
    rules = json.dumps(yaml.safe_load(RULES_PATH.read_text()))
    # The chart narrows the rules' `job!=""` selector to its own job, and sets the runbook URL.
    rules = rules.replace(r"job!=\"\"", rf"job=\"{relabeling['replacement']}\"")
    rules = rules.replace("docs/runbook.md", "https://example.com/runbook")
    assert find_manifest(manifests, "PrometheusRule")["spec"] == json.loads(rules)
    dashboards = find_manifest(manifests, "ConfigMap", "-dashboards")["data"]
    assert dashboards == {path.name: path.read_text() for path in DASHBOARD_PATHS}


@pytest.mark.slow
def test_api_server_admits_chart_and_upgrade_preserves_token(run_helm, find_tool, tmp_path):
    values = VALUES_BY_NAME["all_features"] | {"api": {}, "priorityClassName": ""}
    # These resources require the Prometheus Operator's CRDs.
    values |= {"serviceMonitor": {}, "prometheusRule": {}}
    with run_api_server(find_tool, tmp_path) as server:

        def deploy_and_read_token(*command, values):
            result = run_helm(*command, "ratings", *server.helm_options, values=values)
            assert result.returncode == 0, result.stderr
            return server.send_request("secrets/ratings-stream-rater")["data"]["token"]

        installed_token = deploy_and_read_token("install", values=values)
        assert deploy_and_read_token("upgrade", values={"pools": POOLS_TOML}) == installed_token
        rendered_yaml = run_helm("template", "ratings", values=values).stdout
        manifests = list(filter(None, yaml.safe_load_all(rendered_yaml)))
        worker = find_manifest(manifests, "Deployment")["spec"]["template"]
        worker["metadata"]["name"] = "worker"
        for pod in worker, find_manifest(manifests, "Pod", "-test"):
            # "Pending" means admitted: the API server has no node to run a pod.
            assert server.send_request("pods", pod)["status"]["phase"] == "Pending"
        del worker["spec"]["securityContext"]
        assert "violates PodSecurity" in server.send_request("pods", worker)["message"]


def test_chart_app_version_matches_project_version():
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    chart = yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())
    assert chart["appVersion"] == project["version"]


@pytest.fixture
def broker_addresses(find_tool, tmp_path):
    """The addresses of a broker's SASL listener and of its unauthenticated listener."""
    find_tool("helm")  # Skip before starting the broker if Helm is missing.
    broker, address = KafkaProcess(tmp_path / "kafka"), f"127.0.0.1:{find_free_port()}"
    jaas_config = 'org.apache.kafka.common.security.plain.PlainLoginModule required user_ana="pw";'
    broker.properties["listeners"] += f",SASL_PLAINTEXT://{address}"
    broker.properties |= {
        "listener.security.protocol.map": (
            "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT"
        ),
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_plaintext.plain.sasl.jaas.config": jaas_config,
    }
    with broker:
        yield address, broker.address
        broker.kill()


@pytest.mark.broker
def test_worker_with_rendered_settings_rates_games_and_serves_queries(
    render_chart, broker_addresses, image_environment, tmp_path
):
    sasl_address, plaintext_address = broker_addresses
    kafka = {"brokers": sasl_address, "topicPrefix": "chart.", "securityProtocol": "SASL_PLAINTEXT"}
    kafka["sasl"] = {"mechanism": "PLAIN", "existingSecret": "login"}
    api = {"host": "127.0.0.1", "port": find_free_port()}
    manifests = render_chart({"kafka": kafka, "api": api, "pools": POOLS_TOML})
    token = base64.b64decode(find_manifest(manifests, "Secret")["data"]["token"]).decode()
    secrets = {"login": {"username": "ana", "password": "pw"}}
    secrets["ratings-stream-rater"] = {"token": token}
    container, variables = simulate_pod_setup(manifests, secrets, tmp_path / "pod")
    assert container["args"][0] == "run"

    with Service(plaintext_address, "chart.", tmp_path) as service:
        worker = Worker(tmp_path / "worker", container["args"][1:], image_environment | variables)
        service.workers.append(worker.wait_until_ready())
        assert worker.port == container["ports"][0]["containerPort"]
        for probe in "startupProbe", "livenessProbe", "readinessProbe":
            assert worker.get(container[probe]["httpGet"]["path"])[0] == 200
        game = {"game_id": 1, "pool": "blitz é", "finished_at": 1_700_000_000, "result": "1-0"}
        service.send_events([game | {"players": ["ana", "bo"]}])
        # POOLS_TOML sets K = 20, so two new players move 10 points from 1500.
        assert {change["after"] for change in service.subscribe().read_events(2)} == {1490, 1510}
        player_route = "/pools/blitz%20%C3%A9/players/ana"
        wait_until(
            lambda: worker.get(player_route, Authorization=f"Bearer {token}")[0] == 200,
            timeout_seconds=20,
        )
        assert worker.get(player_route)[0] == 401
        history_route = f"{player_route}/history"
        wait_until(
            lambda: "1510" in worker.get(history_route, Authorization=f"Bearer {token}")[1],
            history_route,
        )
        assert worker.stop() == 0
        # The worker must write no file to its working directory. The test harness writes "log".
        assert [path.name for path in worker.directory.iterdir()] == ["log"]
        assert all(json.loads(line) for line in worker.log.splitlines())


def simulate_pod_setup(manifests, secrets, root):
    """Create the worker pod's volumes under `root`, as the kubelet would.

    Returns the container spec and its resolved environment variables.
    """
    pod = find_manifest(manifests, "Deployment")["spec"]["template"]["spec"]
    [container] = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    for volume in pod["volumes"]:
        directory = root / mounts[volume["name"]].lstrip("/")
        directory.mkdir(parents=True)
        for source in volume.get("projected", {}).get("sources", []):
            if secret := source.get("secret"):
                files = {
                    item["path"]: secrets[secret["name"]][item["key"]] for item in secret["items"]
                }
            else:
                assert source == {"configMap": {"name": "ratings-stream-rater"}}
                files = find_manifest(manifests, "ConfigMap")["data"]
            for name, content in files.items():
                (directory / name).write_text(content)

    def resolve_variable(variable):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return secrets[name][key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return "127.0.0.1"
        mount_paths = [path for path in mounts.values() if f"{path}/" in variable["value"]]
        return (
            variable["value"].replace(*mount_paths, f"{root}{mount_paths[0]}")
            if mount_paths
            else variable["value"]
        )

    return container, {
        variable["name"]: resolve_variable(variable) for variable in container["env"]
    }
