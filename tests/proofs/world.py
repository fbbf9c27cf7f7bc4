"""One of everything, so that a generated request can name things that exist."""

import uuid

from tests.proofs.sealed import TARGET
from tests.support.checks import check_body
from tests.support.processes import eventually

_NOBODY = "https://nobody.invalid/"


async def real_values(node, path):
    """By parameter or field name, for the route at `path`. The node's own key is not among them."""

    async def create(kind, **fields):
        return await node.ok("POST", f"/v1/{kind}", fields)

    project = await create("projects", name="api")
    tenant = {"tenant_id": (await node.new_tenant(project_id=project["id"]))["id"]}
    key = await create("keys", env="test" if "forward-auth-test" in path else "live", **tenant)
    real = tenant | {"project_id": project["id"], "key_id": key["id"], "key": key["key"]}
    real |= {"client_id": str(uuid.UUID(int=1)), "sequence": 1}
    if "/ratelimit/" in path:
        check = check_body(project_id=project["id"])
        real["reservation"] = (await create("ratelimit/reserve", **check))["reservation"]
    if "secret-keys" in path:
        real["secret_key_id"] = (await create("secret-keys", role="admin"))["id"]
    if "clients" in path:
        await node.ok("PUT", f"/v1/tenants/{real['tenant_id']}/clients/{real['client_id']}")
    if "webhooks" in path or "events" in path:
        real["webhook_id"] = (await create("webhooks", url=_NOBODY, **tenant))["id"]
        await create("events", type="invoice.paid", data={}, **tenant)
    if "workflows" in path or "run" in path:
        mode, url = ("sync", TARGET) if "/sync/" in path else ("async", _NOBODY)
        workflow = await create("workflows", name="a", mode=mode, url=url, **tenant)
        real |= {"workflow_id": workflow["id"], "token": workflow["run_url"].partition("=")[2]}
        real |= await create(f"workflows/{workflow['id']}/runs")

        async def has_ended():
            return (await node.ok("GET", f"/v1/runs/{real['run_id']}"))["finished_at"]

        await eventually(has_ended)
    return real


def replaced(value, values):
    """`value`, in which every string under one of these names is replaced, at any depth."""
    if isinstance(value, list):
        return [replaced(each, values) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: values[name] if name in values and isinstance(each, str) else replaced(each, values)
        for name, each in value.items()
    }
