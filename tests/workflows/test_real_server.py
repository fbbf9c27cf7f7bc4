import asyncio
import os
import sys

import pytest
import urllib3

from tests.support.cli import run
from tests.support.processes import Service, eventually, free_port, wait_until
from tests.support.project import Project, Server
from tidegate import TidegateError


def post(url, body):
    with urllib3.PoolManager(retries=False, timeout=60) as pool:
        return pool.request("POST", url, body=body)


@pytest.mark.slow
async def test_accepted_runs_survive_a_kill(tmp_path, database_url, target):
    settings = {"database_url": database_url, "outbound_allow": "127.0.0.1", "lease_seconds": 1}
    target.hold()
    with Server(tmp_path, run_concurrency=2, **settings) as server:
        fields = {"name": "a", "url": target.url, "mode": "async"}
        fields["tenant_id"] = Project(server).new_tenant()["id"]
        url = server.ok("POST", "/v1/workflows", fields)["run_url"]
        replies = [await asyncio.to_thread(post, url, b"a") for _ in range(5)]
        await target.got(2)
        server.kill()
        target.answers["/"] = 200
        server.start()
        await eventually(lambda: len(server.ok("GET", "/v1/runs?status=succeeded")["data"]) == 5)
    ids = [reply.json()["run_id"] for reply in replies]
    assert {arrival.headers["webhook-id"] for arrival in target.at()[2:]} == set(ids)
    assert url.partition("=")[2] not in server.output()


@pytest.mark.slow
def test_an_operator_runs_the_example_target(tmp_path, monkeypatch):
    with Server(tmp_path, outbound_allow="127.0.0.1", run_retry_seconds="0") as server:
        monkeypatch.setenv("TIDEGATE_SECRET_KEY", server.workspace["secret_key"])
        monkeypatch.setenv("TIDEGATE_URL", server.url)
        run("tenant create Acme --external-id acme")
        port = free_port()
        made = run(f"workflow create acme Count http://127.0.0.1:{port}/run --mode sync --json")
        run_id = run(f"run start {made['id']} '[1, 2]' --json")["run_id"]
        wait_until(lambda: "WORKFLOW_UNREACHABLE" in run("run list acme --status failed"))

        command = [sys.executable, "-m", "uvicorn", "examples.workflow_target:app", "--port", port]
        env = os.environ | {"WORKFLOW_SECRET": made["secret"]}
        with Service(command, port, tmp_path / "target.log", env=env):
            run(f"run retry {run_id}")
            wait_until(lambda: '{"words":2}' in run(f"run show {run_id}"))
            run(f"workflow rotate-secret {made['id']}")
            url = run(f"workflow rotate-token {made['id']} --json")["run_url"]
            assert post(url, b"one two \xff").json() == {"words": 3}

        assert len(run(f"run list --workflow {made['id']} --limit 0 --json")) == 2
        assert "a, b" in run(f"workflow update {made['id']} --schedule @yearly --event-types a,b")
        assert "@yearly" in run("workflow list")
        assert run(f"workflow update {made['id']} --mode async --json")["mode"] == "async"
        with pytest.raises(TidegateError, match="INPUT: is not valid JSON"):
            run(f"run start {made['id']} {{")
        with pytest.raises(TidegateError, match="--yes: is needed to delete 'Count'"):
            run(f"workflow delete {made['id']}")
        run(f"workflow delete {made['id']} --yes")
        assert run("workflow list acme --json") == []
