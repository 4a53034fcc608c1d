"""Tests of the Compose file and the image's entrypoint that need no Docker engine."""

import contextlib
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from stream_rater.demo.processes.child_process import ChildProcess
from stream_rater.demo.processes.tcp_ports import LOOPBACK_HOST, find_free_port
from stream_rater.engine.config.toml_file import read_configuration
from tests.support.paths import PROJECT_ROOT
from tests.support.polling import TIMEOUT_SECONDS
from tests.support.servers.postgres import Postgres, find_postgres_bin_directory
from tests.support.servers.prometheus import Prometheus
from tests.support.worker_processes import CLI_COMMAND, Service, Worker

DEPLOY_DIRECTORY = PROJECT_ROOT / "deploy"


@pytest.fixture(scope="module")
def compose_services(find_tool):
    """The services of the Compose file by name, as `docker-compose config` resolves them."""
    command = [
        find_tool("docker-compose"),
        "--file",
        DEPLOY_DIRECTORY / "compose.yaml",
        "config",
        "--format=json",
    ]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["services"]


def test_compose_ports_bind_to_loopback_and_mounted_files_exist(compose_services):
    ports = [port for service in compose_services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    mounts = [
        mount for service in compose_services.values() for mount in service.get("volumes", [])
    ]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    assert read_configuration(DEPLOY_DIRECTORY / "pools.toml").defaults.shadows


def test_compose_commands_and_variables_are_accepted_by_cli(
    compose_services, cli_commands, worker_variable_names
):
    built_services = [service for service in compose_services.values() if "build" in service]
    assert len(built_services) == 3  # Two workers and the simulated league.
    for service in built_services:
        name, *arguments = service["command"]
        cli_commands[name].make_context(name, arguments)
        assert service["environment"].keys() <= worker_variable_names


def test_prometheus_targets_match_worker_addresses(compose_services):
    config = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/prometheus.yml").read_text())
    [job] = config["scrape_configs"]
    workers = {
        name: service
        for name, service in compose_services.items()
        if service.get("command") == ["run"]
    }
    worker_addresses = [
        f"{name}:{worker['ports'][0]['target']}" for name, worker in workers.items()
    ]
    assert job["static_configs"] == [{"targets": worker_addresses}]


@pytest.mark.slow
def test_compose_workers_and_league_produce_data_for_dashboards(
    compose_services, broker, topic_prefix, find_tool, tmp_path
):
    ports = [find_free_port(), find_free_port()]
    with (
        Prometheus(find_tool("prometheus"), tmp_path, ports) as prometheus,
        Postgres(find_postgres_bin_directory(find_tool)) as postgres,
        Service(broker.address, topic_prefix, tmp_path) as service,
        contextlib.ExitStack() as exit_stack,
    ):
        local_settings = {"brokers": broker.address, "advertise": LOOPBACK_HOST}
        local_settings["history"] = postgres.create_database()
        for name, port in zip(["worker-1", "worker-2"], ports, strict=True):
            [mount] = compose_services[name]["volumes"]
            variables = compose_services[name]["environment"]
            assert variables["STREAM_RATER_POOLS"] == mount["target"]
            settings = {
                key.removeprefix("STREAM_RATER_").lower(): variables[key] for key in variables
            }
            service.start_worker(
                **settings | local_settings | {"pools": mount["source"], "port": port}
            )
        command = [*CLI_COMMAND, *compose_services["league"]["command"]]
        exit_stack.callback(
            ChildProcess(command, tmp_path / "league.log", service.make_environment()).stop, 0
        )
        # "advice" is the public name of the recommended Elo K factor.
        prometheus.wait_for_series("stream_rater_advice_points", timeout_seconds=TIMEOUT_SECONDS)
        prometheus.wait_for_series('stream_rater_forecasts_total{cohort="active"} > 0')
        # The league's games give neither side an advantage, and have no optional inputs.
        assert prometheus.find_panels_without_data(pool="league") == {
            "First side's score",
            "Stat weights",
            "Context and attribute keys",
            "Attribute effects",
            "Party advantage",
            "Ignored features",
        }
        assert [worker.get("/pools/league")[0] for worker in service.workers] == [200, 200]
        history_metric = "stream_rater_history_recorded_until_timestamp_seconds"
        prometheus.wait_for_series(f"count(changes({history_metric}[5m]) > 0) == 2")


@pytest.mark.slow
def test_entrypoint_starts_worker_without_recompiling_kernels(
    broker, topic_prefix, image_environment, tmp_path
):
    program = tmp_path / "stream-rater"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(CLI_COMMAND)} "$@"\n')
    program.chmod(0o755)
    image_cache, runtime_cache = tmp_path / "image-cache", tmp_path / "runtime-cache"
    [cpu_name] = re.findall(r"NUMBA_CPU_NAME=(\w+)", (DEPLOY_DIRECTORY / "Dockerfile").read_text())
    environment = image_environment | {
        "NUMBA_CPU_NAME": cpu_name,
        "COMPILED_KERNELS": str(image_cache),
    }
    environment["PATH"] = f"{tmp_path}:{environment['PATH']}"
    subprocess.run(
        [program, "compile"], env=environment | {"NUMBA_CACHE_DIR": str(image_cache)}, check=True
    )

    with Service(broker.address, topic_prefix, tmp_path, tick_seconds=0.1) as service:
        worker_environment = (
            service.make_environment() | environment | {"NUMBA_CACHE_DIR": str(runtime_cache)}
        )
        worker = Worker(
            tmp_path / "worker", [], worker_environment, [DEPLOY_DIRECTORY / "entrypoint.sh"]
        )
        service.workers.append(worker.wait_until_ready())
        game = {
            "game_id": 1,
            "finished_at": 1_700_000_000,
            "teams": [[1, 2], [3], [4]],
            "ranks": [1, 2, 2],
        }
        service.send_events([game])
        service.subscribe("calibration-metric").read_events(1)
        assert worker.get("/metrics")[0] == 200
        assert worker.stop() == 0
    assert list_compiled_files(runtime_cache) == list_compiled_files(image_cache) != set()


def list_compiled_files(cache_directory):
    return {path.relative_to(cache_directory) for path in cache_directory.rglob("*.nbc")}
