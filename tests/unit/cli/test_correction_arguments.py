"""Validation of the arguments of the correction commands, before any request to Kafka."""

import pytest

from stream_rater.demo.processes.tcp_ports import find_free_port
from stream_rater.errors import UserError
from tests.support.cli_runner import run_cli


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("set ana --rating 1500 --why=", "--why is required"),
        ("set ana --rating 1e7", "`rating` is 10,000,000 .*; expected -100,000 to 100,000"),
        ("set ana --rating 1500 --peak nan", "`peak` is nan"),
        ("set ana --rating 1500 --deviation nan", "deviation: Expected"),
        ("set \udcff --rating 1500", "not valid UTF-8"),
        (f"forget {'x' * 257}", "player: Expected `str` of length <= 256"),
        ("forget ana --id=", "command_id: Expected"),
        ("void", "give either"),
        ("void --since 20260301", "`since`: 20260301 looks like the digits of a calendar date"),
        ("ban ana --since 0001-01-01T00:00:00Z", "`since`: .* zero or minimum time"),
        ("void --since 1772366400 --until 1772366400000", "`until` must be later than `since`"),
        ("void g1 --since 2026-03-01T12:00:00Z", "give either"),
        ("void --since 2026-03-01T12:00:00", "since: .* timezone"),
        ("void --since 2026-03-01", "since: .*RFC3339"),
        ("season --ending spring --pull 25", "pull: Expected `float` <= 1"),
        ("rebuild --settings absent.toml", "cannot read absent.toml"),
        ("import absent.csv", "cannot read absent.csv"),
    ],
)
def test_correction_with_invalid_argument_fails_before_connecting(command_line, expected_message):
    command_name, *arguments = command_line.split()
    unreachable_broker = f"--brokers=127.0.0.1:{find_free_port()}"
    common_options = ["--pool=blitz", "--why=x", "--asked-by=me", unreachable_broker]
    with pytest.raises(UserError, match=expected_message):
        run_cli(command_name, *common_options, *arguments)


def test_correction_without_requester_fails_unless_dry_run(tmp_path):
    (ratings_path := tmp_path / "ratings.csv").write_text("player,rating\nana,1800\n")
    arguments = ["import", str(ratings_path), "--pool=blitz", "--why=x"]
    environment_without_user = {"USER": None, "STREAM_RATER_ASKED_BY": None}
    assert run_cli(*arguments, "--dry-run", env=environment_without_user).returncode == 0
    with pytest.raises(UserError, match="--asked-by is required"):
        run_cli(*arguments, env=environment_without_user)
