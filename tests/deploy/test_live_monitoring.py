"""An end-to-end test of the metrics and dashboards, in which Prometheus scrapes two workers."""

import json
import random

import msgspec
import pytest

from stream_rater.demo.processes.tcp_ports import find_free_port
from stream_rater.events.calibration_metric import CalibrationMetric
from stream_rater.events.calibration_summary import summarize
from tests.support.polling import wait_until
from tests.support.servers.prometheus import Prometheus
from tests.support.worker_processes import Service

POOLS = ["blitz", "bullet", "rapid", "classical", "duos", 'ü "quoted"\\']
GAMES_PER_ROUND = 4200


def generate_games(game_count):
    rng = random.Random(5)
    for game_index in range(game_count):
        first, second = rng.sample(range(8), 2)
        # A player's number is their skill, and the first side has an advantage of 0.5.
        first_won = rng.random() < 1 / (1 + 1.5 ** (second - first - 0.5))
        game = {
            "game_id": game_index,
            "pool": POOLS[game_index % len(POOLS)],
            "finished_at": 1_700_000_000_000 + game_index * 3_600_000,
            "players": [first, second],
            "result": "1/2-1/2" if rng.random() < 0.1 else "1-0" if first_won else "0-1",
            "neutral": False,
        }
        if game["pool"] == "duos":
            teams = [[player, player + 8] for player in game.pop("players")]
            game |= {
                "teams": teams,
                "parties": teams[:1],
                "context": {"map": game_index % 5},
                "attributes": {str(first): {"hero": game_index % 7}},
                "stats": {str(player): {"kills": rng.random()} for player in teams[0] + teams[1]},
            }
        yield game


def build_total_query(counter):
    """Return PromQL for the sum of `counter` over all workers, including terminated ones."""
    return f"sum(max_over_time(stream_rater_{counter}[5m]))"


def test_metrics_count_each_game_once_across_rebalances_and_every_panel_has_data(
    broker, topic_prefix, find_tool, tmp_path
):
    games, ports = list(generate_games(3 * GAMES_PER_ROUND)), [find_free_port(), find_free_port()]
    with (
        Prometheus(find_tool("prometheus"), tmp_path, ports) as prometheus,
        Service(broker.address, topic_prefix, tmp_path, partitions=4, tick_seconds=0.2) as service,
    ):

        def send_round(round_number):
            sent_count = round_number * GAMES_PER_ROUND
            service.send_events(games[sent_count - GAMES_PER_ROUND : sent_count])
            prometheus.wait_for_series(f"{build_total_query('scored_games_total')} >= {sent_count}")

        def wait_for_one_gauge_per_pool(worker_count):
            gauge_name = "stream_rater_pool_players"
            prometheus.wait_for_series(
                f"count({gauge_name}) == {len(POOLS)}"
                f" and count(count by (pool) ({gauge_name})) == {len(POOLS)}"
                f" and count(count by (instance) ({gauge_name})) == {worker_count}"
            )

        service.start_worker(port=ports[0])
        send_round(1)
        second_worker = service.start_worker(port=ports[1])
        wait_for_one_gauge_per_pool(worker_count=2)
        # Ten duplicates, and two rejections: malformed JSON, and a reused id with other players.
        service.send_events([*games[:10], b"not a game", games[0] | {"players": ["x", "y"]}])
        send_round(2)
        prometheus.wait_for_series(f"{build_total_query('games_rejected_total')} == 2")
        assert not prometheus.find_panels_without_data(pool="duos")
        assert prometheus.query_value('sum(stream_rater_games_total{outcome="repeated"})') == 10

        second_worker.kill()
        wait_for_one_gauge_per_pool(worker_count=1)
        send_round(3)
        for counter in 'forecasts_total{role="live"}', 'games_total{outcome="rated"}':
            assert prometheus.query_value(build_total_query(counter)) == len(games)

        (tmp_path / "games.jsonl").write_text("\n".join(map(json.dumps, games)))
        replay_result = service.run_cli(
            "replay", tmp_path / "games.jsonl", "--warm-up", 0, "--json"
        )
        expected_log_loss = pytest.approx(json.loads(replay_result.stdout)["log_loss"], rel=1e-9)
        assert (
            prometheus.query_value(build_total_query('log_loss_total{role="live"}')) / len(games)
            == expected_log_loss
        )
        subscriber = service.subscribe("calibration-metric")
        wait_until(
            lambda: sum(window["games"] for window in subscriber.read_events()) >= len(games)
        )
        windows = msgspec.convert(subscriber.read_events(), list[CalibrationMetric], str_keys=True)
        summary = summarize(windows)
        assert summary.games == len(games)
        assert summary.models["adaptive"]["all"].log_loss.value == expected_log_loss
