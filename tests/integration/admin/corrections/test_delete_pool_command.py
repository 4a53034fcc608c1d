"""`delete-pool`, against a real broker and a real worker."""

import json

import pytest

from stream_rater.errors import UserError
from tests.support.cli_runner import run_cli
from tests.support.event_factories import make_duel
from tests.support.polling import wait_until


def test_deleted_pools_leave_queries_and_history_and_pass_audit(service):
    environment = service.make_environment(asked_by="a test")

    def get_json(path):
        return json.loads(service.workers[-1].get(path)[1])

    def list_pool_names():
        return [overview["pool"] for overview in get_json("/pools")["pools"]]

    junk_names = [f"junk-{index}" for index in range(10)]
    service.send_events([make_duel(pool=name) for name in ["blitz", *junk_names]])
    output = run_cli("delete-pool", *junk_names, "--dry-run", env=environment).stdout
    assert output.count("would delete") == 10
    assert list_pool_names() == ["blitz", *junk_names]
    with pytest.raises(UserError, match="there is no pool 'typo'"):
        run_cli("delete-pool", "typo", *junk_names, "--why", "junk", env=environment)
    assert list_pool_names() == ["blitz"]

    service.send_events([make_duel("later", pool="junk-0", minutes=1)])

    def list_history():
        changes = get_json("/pools/junk-0/players/ana/history").get("changes", [])
        return [(change["game_id"], change["version"]) for change in changes]

    wait_until(lambda: list_history() == [("later", 3)])
    assert "44 changes are consecutive" in run_cli("check", "--audit", env=environment).stdout
