import pytest

from tests.support.node import Node
from tests.support.templates import copy_postgres_template
from tidegate._server.features.quotas import bookkeeper

POLICY = {
    "units": ["tokens"],
    "default": {"limits": "unlimited", "ip": []},
    "plans": {
        "small": {"quotas": [{"rate": "10/month", "notify": [80, 100]}]},
        "large": {"quotas": "100/month"},
        "prepaid": {"quotas": "0/month"},
        "metered": {"quotas": [{"rate": "1,000 tokens/month", "overage": "allow"}]},
        "tokens": {"quotas": ["1,000 tokens/month"]},
    },
    "routes": {"POST /chat": {"amounts": {"tokens": 800}, "refund_on": ["5xx"]}},
}


class Customer:
    """A tenant with one key, as its vendor sees it."""

    def __init__(self, node, tenant, key):
        self.node, self.id, self.key = node, tenant["id"], key
        self.path = f"/v1/tenants/{self.id}"

    async def calls(self, count, node=None, **fields):
        """Makes calls one after another, and returns how many passed."""
        answers = [await (node or self.node).verify(self.key, **fields) for _ in range(count)]
        return sum(each["verdict"]["allowed"] for each in answers)

    async def grant(self, amount, id="pack", **fields):
        body = {"id": id, "amount": amount} | fields
        return await self.node.call("POST", f"{self.path}/credits", body)

    async def edit(self, **fields):
        return await self.node.ok("PATCH", self.path, fields)

    async def status(self, *names):
        (quota,) = (await self.node.ok("GET", f"{self.path}/status"))["quotas"]
        return tuple(quota[name] for name in names)

    async def statements(self):
        query = f"project_id={self.node.workspace.project_id}&tenant_id={self.id}"
        return (await self.node.ok("GET", f"/v1/statements?{query}"))["data"]

    async def splits(self):
        """Returns `included`, `credits_used` and `overage` for each period."""
        rows = await self.statements()
        splits = [(row["included"], row["credits_used"], row["overage"]) for row in rows]
        assert [row["used"] for row in rows] == [*map(sum, splits)]
        return splits

    async def events(self, kind):
        query = f"project_id={self.node.workspace.project_id}&tenant_id={self.id}&type={kind}"
        found = (await self.node.ok("GET", f"/v1/events?{query}"))["data"]
        return [each["data"] for each in found]

    async def ingest(self, batch_id, at, count, **fields):
        event = {"at": at, "tenant_id": self.id, "route": "", "allowed": True, "count": count}
        body = {"project_id": self.node.workspace.project_id, "batch_id": batch_id}
        await self.node.ok("POST", "/v1/ingest", body | {"events": [event | fields]})


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def shared_database(request, tmp_path_factory):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path_factory.mktemp('database')}/tidegate.db"
    return copy_postgres_template(request.getfixturevalue("postgres"))


@pytest.fixture
async def node(open_node, shared_database):
    async with open_node(database_url=shared_database) as node:
        yield node


@pytest.fixture
async def pair(tmp_path, clock, postgres, redis):
    """Two nodes on PostgreSQL and a Redis of their own."""
    settings = {"database_url": copy_postgres_template(postgres), "redis_url": redis.url}
    settings["store_timeout_ms"] = 5_000
    async with (
        Node(tmp_path / "a", clock.time, **settings) as first,
        Node(tmp_path / "b", clock.time, first.workspace, **settings) as second,
    ):
        yield first, second


async def new_customer(node, plan, **fields):
    await node.ok("PUT", f"/v1/projects/{node.workspace.project_id}/policy", POLICY)
    tenant = await node.new_tenant(plan=plan, **fields)
    return Customer(node, tenant, await node.new_key(tenant))


def saved(redis):
    return {name: redis.call("DUMP", name) for name in redis.call("KEYS", "tg:*quota*")}


def forget_unposted(node):
    """Loses what a killed node would."""
    for workspace in node.app.state.quotas.bookkeeper._workspaces.values():
        workspace.unposted.clear()


def stop_rounds(monkeypatch):
    async def no_round(*_):
        pass

    monkeypatch.setattr(bookkeeper.Bookkeeper, "_round_in_background", no_round)


def one_round(node):
    return node.app.state.quotas.bookkeeper.flush(node.workspace.workspace_id, 60)


async def post(*nodes):
    """Runs the rounds that each node would run within a few seconds."""
    for _ in range(2):
        for node in nodes:
            await one_round(node)
