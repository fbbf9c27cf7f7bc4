import os
import sys

import pytest

from tests.support.cli import run
from tests.support.processes import Service, free_port, wait_until
from tests.support.tidegate_server import Tidegate, create_workspace
from tidegate import TidegateError


@pytest.mark.slow
def test_an_operator_repairs_a_backlog_for_the_example_receiver(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEGATE_SECRET_KEY", create_workspace(tmp_path)["secret_key"])
    settings = {"outbound_allow": "127.0.0.1", "webhook_retry_seconds": "0"}
    with Tidegate(tmp_path, **settings) as server:
        monkeypatch.setenv("TIDEGATE_URL", server.url)
        run("tenant create Acme --external-id acme")
        port = free_port()
        url = f"http://127.0.0.1:{port}/hooks"
        right = run(f"webhook create acme {url} --event-types 'a, b' --json")
        forged = run(f"webhook create '*' {url} --json")["id"]
        command = [sys.executable, "-m", "uvicorn", "examples.webhook_receiver:app", "--port", port]
        env = {"WEBHOOK_SECRET": right["secret"], "WEBHOOK_DATABASE": str(tmp_path / "seen.db")}
        with Service(command, port, tmp_path / "receiver.log", env=os.environ | env) as receiver:
            assert "a, b" in run(f"webhook rotate-secret {right['id']}")
            for number in (1, 2):
                run(f"webhook publish acme a '{{\"n\": {number}}}'")
            wait_until(lambda: forged in run("webhook list --circuit open"))
            assert run(f"webhook deliveries {forged}").splitlines()[1].endswith("401")
            assert "skipped" in run(f"webhook skip {forged} 1")
            assert len(run(f"webhook deliveries {forged} --status pending --json")) == 1

            wait_until(lambda: run(f"webhook show {right['id']} --json")["pending"] == 0)
            assert run(f"webhook redeliver {right['id']} --from-sequence 1 --json")["pending"] == 2
            wait_until(lambda: run(f"webhook show {right['id']} --json")["pending"] == 0)
            assert receiver.output().count(" 204 ") == 4
            handled = [line for line in receiver.output().splitlines() if "handled" in line]
            assert handled == ["handled a {'n': 1}", "handled a {'n': 2}"]

        edited = run(f"webhook update {right['id']} --inactive --event-types '' --json")
        assert (edited["active"], edited["event_types"]) == (False, None)
        with pytest.raises(TidegateError, match="DATA: is not valid JSON"):
            run("webhook publish acme a {")
        with pytest.raises(TidegateError, match=r"--yes: .* 1 pending"):
            run(f"webhook delete {forged}")
        run(f"webhook delete {forged} --yes")
        assert [each["id"] for each in run("webhook list --json")] == [right["id"]]
