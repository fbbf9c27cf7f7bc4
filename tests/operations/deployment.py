"""A deployment with something in every feature, and the proof that a copy of it is whole."""

from tests.operations import metered_project
from tests.support.node import Node
from tests.support.processes import eventually
from tests.support.receiver import Receiver
from tests.webhooks.vendor import Vendor
from tests.workflows.customer import Customer
from tidegate._server.features.workspaces.service import NewWorkspace

POLICY = {"plans": {"gold": {"limits": "9/hour"}}, "routes": {"GET /é": {"cost": 3}}}


class _Reopened(Vendor):
    __aenter__ = Node.__aenter__  # It makes no tenant.


async def fill(folder, clock, database_url):
    """Returns what `assert_whole` needs, as JSON. No work is left due, so a copy calls nobody."""
    async with (
        Receiver() as receiver,
        Vendor(folder, clock, receiver, database_url=database_url) as vendor,
    ):
        project = vendor.workspace.project_id
        tenant = f"/v1/tenants/{vendor.tenant['id']}"
        await vendor.ok("PUT", f"/v1/projects/{project}/policy", POLICY)
        await vendor.ok("PATCH", tenant, {"plan": "gold", "name": "Zoë's ☃", "external_id": "z"})
        await vendor.ok("PUT", f"{tenant}/clients/one")
        key, revoked = [await vendor.new_key(vendor.tenant, limits="4/day") for _ in range(2)]
        await vendor.ok("DELETE", f"/v1/keys/{revoked['id']}")
        await vendor.verify(key)

        async def is_usage_stored():
            last_use = (await vendor.ok("GET", f"/v1/keys/{key['id']}"))["last_used_at"]
            return last_use and (await vendor.ok("GET", f"/v1/usage?project_id={project}"))["data"]

        await eventually(is_usage_stored)

        webhook = await vendor.register()
        await vendor.publish(data={"b": 1, "a": "é"})
        await vendor.until(webhook, pending=0)
        receiver.answers["/"] = 410
        await vendor.publish()
        await vendor.until(webhook, circuit="open")

        customer = Customer(vendor, receiver, key)
        workflow = await customer.workflow("/run")
        run = await customer.ended(await customer.start(workflow, {"n": 1}))

        metered, paths = await metered_project.fill(vendor, receiver)
        paths += [
            f"/v1/runs/{run['id']}",
            *(f"/v1/{name}?project_id={project}" for name in ("tenants", "keys", "usage")),
            *("/v1/secret-keys", "/v1/projects", "/v1/audit", "/v1/audit/verify", "/v1/events"),
            *(f"/v1/projects/{project}/policy", f"{tenant}/clients"),
            *(webhook["at"], f"{webhook['at']}/deliveries"),
        ]
        return {
            "now_ms": clock(),
            "workspace": vendor.workspace._asdict(),
            "tenant": vendor.tenant,
            "keys": {key["key"]: None, revoked["key"]: "API_KEY_REVOKED"},
            "webhook": webhook,
            "workflow": {"id": workflow["id"], "query": workflow["run_url"].partition("?")[2]},
            "metered": metered,
            "answers": {path: await vendor.ok("GET", path) for path in paths},
        }


async def assert_whole(folder, clock, database_url, facts):
    clock.ms = facts["now_ms"]
    workspace, webhook = NewWorkspace(**facts["workspace"]), facts["webhook"]
    async with (
        Receiver() as receiver,
        _Reopened(folder, clock, receiver, workspace, database_url=database_url) as vendor,
    ):
        vendor.tenant = facts["tenant"]
        for path, before in facts["answers"].items():
            assert holds(await vendor.ok("GET", path), before), path
        if "metered" in facts:  # Release 0.1 had none of that.
            await metered_project.assert_whole(vendor, facts["metered"])
        assert {key: (await vendor.verify({"key": key}))["code"] for key in facts["keys"]} == facts[
            "keys"
        ]

        await vendor.ok("PATCH", webhook["at"], {"url": receiver.url})
        await vendor.ok("POST", f"{webhook['at']}/redeliver", {})
        await vendor.publish()
        await eventually(lambda: receiver.sequences() == [2, 3])
        chain = await vendor.ok("GET", "/v1/audit/verify")
        assert chain["ok"] and chain["entries"] > facts["answers"]["/v1/audit/verify"]["entries"]
        await vendor.until(webhook, pending=0)

        workflow = facts["workflow"]
        await vendor.ok("PATCH", f"/v1/workflows/{workflow['id']}", {"url": receiver.url + "/run"})
        run_url = f"/runflow/run/{workflow['id']}?{workflow['query']}"
        await vendor.ok("POST", run_url, {"n": 2}, key=None)
        assert (await receiver.got(1, "/run"))[0].json == {"n": 2}


def holds(now, before):
    """Equal, but for fields that a later release has added."""
    if isinstance(before, dict):
        return all(name in now and holds(now[name], value) for name, value in before.items())
    if isinstance(before, list):
        return len(now) == len(before) and all(map(holds, now, before))
    return now == before
