"""The upgrade guide's steps, from two real nodes and SDKs of release 0.1, under traffic."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web

from benchmarks.soak.checker import broken_promises
from benchmarks.soak.client import Client
from benchmarks.soak.deployment import QUICK_WORK
from benchmarks.soak.history import WRITES
from benchmarks.soak.traffic import Traffic
from tests.support import released
from tests.support.processes import eventually
from tests.support.receiver import Receiver
from tests.support.redis_groups import CHECK_COMMANDS
from tests.support.relay import Relay
from tests.support.tidegate_server import environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

DAILY_LIMIT, WAITING_RUNS, LISTENERS = 150, 12, 8
POLICY = {"default": {"limits": f"{DAILY_LIMIT}/day", "ip": [], "workflows": {"async": "1/day"}}}


class Application:
    def __init__(self, log, *arguments):
        self._log, self._arguments = log, [*map(json.dumps, arguments)]

    def start(self, env):
        command = [sys.executable, Path(__file__).with_name("application.py"), *self._arguments]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=log)

    def stop(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0

    def rounds(self):
        return [*map(json.loads, self._log.read_text().split("\n")[:-1])]


class Upgrade:
    """A deployment of release 0.1 with work under way, and what is done to it."""

    def __init__(self, client, receiver):
        self.client, self.ok, self.receiver = client, client.ok, receiver

    async def start_applications(self, folder, url, stack):
        self.project = (await self.ok("POST", "/v1/projects", {"name": "api"}))["id"]
        await self.ok("PUT", f"/v1/projects/{self.project}/policy", POLICY)
        self.owner = await self._new_tenant()
        key = (await self.ok("POST", "/v1/keys", self.owner))["key"]
        secret_key = self.client.workspace["secret_key"]
        options = {"secret_key": secret_key, "project_id": self.project, "timeout": 10}
        self.applications = [Application(folder / name, url, options, key) for name in "ab"]
        for application in self.applications:
            application.start(released.environment())
            stack.callback(lambda each=application: each.process.kill())

    async def queue_runs(self):
        """Starts more runs than the tenant's budget has room for, so that they wait."""
        workflow = await self._new_workflow(self.owner, "/waiting", on_limit="defer")
        for number in range(1 + WAITING_RUNS):
            await self.ok("POST", f"/v1/workflows/{workflow}/runs", {"n": number})

    async def count(self, path):
        return (await self.ok("GET", f"{path}&totalCount=true"))["meta"]["totalCount"]

    async def fan_out(self, node):
        """Publishes an event so large that release 0.2 would store it once for all its runs."""
        owner = await self._new_tenant(workflows={"async": "100/minute"})
        for _ in range(LISTENERS):
            await self._new_workflow(owner, "/fan-out", event_types=["large.sent"])
        await self.ok(
            "POST", "/v1/events", owner | {"type": "large.sent", "data": "x" * 50_000}, node
        )

    async def use_new_limits(self):
        """Returns the verdict on a bucket, a unit and a quota, which need no new right in Redis."""
        project = (await self.ok("POST", "/v1/projects", {"name": "new"}))["id"]
        default = {"limits": ["1/day burst 5", "9 tokens/day"], "quotas": "7/month"}
        await self.ok(
            "PUT", f"/v1/projects/{project}/policy", {"units": ["tokens"], "default": default}
        )
        key = await self.ok("POST", "/v1/keys", await self._new_tenant(project_id=project))
        body = {"project_id": project, "key": key["key"], "amounts": {"tokens": 1}}
        return (await self.ok("POST", "/v1/keys/verify", body))["verdict"]

    async def await_full_service(self):
        """Waits until each node has metered a check and made a write, and each SDK is answered."""
        calls, start = self.client.history.calls, len(self.client.history.calls)
        seen = [len(each.rounds()) for each in self.applications]

        def is_served():
            metering = {call.node for call in calls[start:] if call.is_metered}
            writing = {c.node for c in calls[start:] if c.kind in WRITES and c.is_acknowledged}
            return len(metering & writing) == 2 and all(
                sum(status in (200, 429) and metered for status, metered, _ in app.rounds()[n:]) > 5
                for app, n in zip(self.applications, seen, strict=True)
            )

        await eventually(is_served, 60)

    async def _new_tenant(self, **fields):
        tenant = await self.ok(
            "POST", "/v1/tenants", {"project_id": self.project, "name": "A"} | fields
        )
        return {"tenant_id": tenant["id"]}

    async def _new_workflow(self, owner, path, **fields):
        workflow = {"name": os.urandom(4).hex(), "mode": "async", "url": self.receiver.url + path}
        return (await self.ok("POST", "/v1/workflows", owner | workflow | fields))["id"]


async def answer_slowly(_):
    await asyncio.sleep(0.5)
    return web.Response()


async def test_nodes_and_then_sdks_are_replaced_one_at_a_time(tmp_path, postgres, redis):
    # The user has only the rights that the manual of release 0.1 asks for.
    redis.call("ACL", "SETUSER", *f"gate on >pass ~tg:* {CHECK_COMMANDS} +select".split())
    url, redis_url = postgres.new_database(), redis.url.replace("//", "//gate:pass@")
    settings = QUICK_WORK | {
        "database_url": url,
        "redis_url": redis_url,
        "store_timeout_ms": 10_000,
    }

    def shared_inputs():
        return int(postgres.sql("SELECT count(*) FROM run_inputs", url.rpartition("/")[2]))

    async def replace(node):
        assert await asyncio.to_thread(node.stop) == 0
        node.popen["env"] = environment(tmp_path, **settings)
        await asyncio.to_thread(node.start)
        await upgrade.await_full_service()

    with ExitStack() as stack:
        workspace = released.create_workspace(tmp_path, **settings)
        nodes = [stack.enter_context(released.Tidegate(tmp_path, **settings)) for _ in range(2)]
        balancer = f"http://127.0.0.1:{stack.enter_context(Relay(tmp_path, *nodes)).port}"
        deployment = SimpleNamespace(nodes=nodes, workspace=workspace)
        async with Receiver() as receiver, Client(deployment) as client:
            upgrade, history = Upgrade(client, receiver), client.history
            receiver.answers["/events"] = answer_slowly
            await upgrade.start_applications(tmp_path, balancer, stack)
            await upgrade.queue_runs()
            waiting = f"/v1/runs?project_id={upgrade.project}&status=queued"
            async with Traffic(client, receiver, seed=1) as traffic:
                await upgrade.await_full_service()
                await eventually(lambda: len(history.of("event")) > len(receiver.at("/events")) + 9)
                assert await upgrade.count(waiting) == WAITING_RUNS

                await replace(nodes[0])
                await upgrade.fan_out(node=0)
                assert shared_inputs() == 0, "the old node would send these runs with no body"
                await replace(nodes[1])
                await upgrade.fan_out(node=0)
                assert shared_inputs() == 1

                for application in upgrade.applications:
                    await asyncio.to_thread(application.stop)
                    application.start(os.environ)
                    await upgrade.await_full_service()
                await eventually(lambda: upgrade.applications[0].rounds()[-1][0] == 429)
                assert await upgrade.count(waiting) == WAITING_RUNS
                more = {"workflows": {"async": "100/minute"}}
                await client.ok("PATCH", f"/v1/tenants/{upgrade.owner['tenant_id']}", more)
                receiver.answers.clear()
            for application in upgrade.applications:
                await asyncio.to_thread(application.stop)
            verdict = await upgrade.use_new_limits()
            assert {4, 8, 6} <= {limit["remaining"] for limit in verdict["limits"]}
            await asyncio.gather(traffic.let_work_end(), asyncio.sleep(2))  # Key changes spread.
            await traffic.read_what_is_left()
            usage = await client.ok("GET", f"/v1/usage?project_id={upgrade.project}")
            await receiver.got(1 + WAITING_RUNS, "/waiting")
            await receiver.got(2 * LISTENERS, "/fan-out")

    assert broken_promises(history) == {}
    assert all(call.is_metered for call in history.acknowledged("shared check"))
    assert {each.json["n"] for each in receiver.at("/waiting")} == {*range(1 + WAITING_RUNS)}
    assert {each.json["data"] for each in receiver.at("/fan-out")} == {"x" * 50_000}
    rounds = [each for application in upgrade.applications for each in application.rounds()]
    passed = sum(status == 200 for status, _, _ in rounds)
    # A node that stops may charge a request whose answer is then lost.
    lost = sum(status == 503 for status, _, _ in rounds)
    assert DAILY_LIMIT - lost <= passed <= DAILY_LIMIT
    assert sum(row["allowed"] for row in usage["data"]) == passed
    assert sum(allowed for _, _, allowed in rounds) == 3
