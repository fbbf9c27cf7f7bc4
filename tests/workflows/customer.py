"""A tenant with workflows, as the tests drive it."""

from tests.support.node import Node
from tests.support.processes import eventually

MINUTE = 60_000
# Longer than a test moves the clock at once, so no lease runs out unless that is the point.
LEASE_SECONDS = 3_600


def serve(folder, clock, database_url, workspace=None, **settings):
    usual = {"outbound_allow": "127.0.0.1", "lease_seconds": LEASE_SECONDS}
    usual |= {"database_url": database_url, "run_retry_seconds": "", "run_concurrency": 4}
    return Node(folder, clock.time, workspace, **usual | settings)


class Customer:
    def __init__(self, node, target, key):
        self.node, self.target, self.key, self.id = node, target, key["key"], key["tenant_id"]

    @classmethod
    async def of(cls, node, target, **tenant):
        return cls(node, target, await node.new_key(await node.new_tenant(**tenant)))

    async def set(self, **fields):
        await self.node.ok("PATCH", f"/v1/tenants/{self.id}", fields)

    async def budget(self, rate, mode="async"):
        await self.set(workflows={mode: rate})

    def fields(self, path="/", **fields):
        usual = {"tenant_id": self.id, "name": "Orders", "mode": "async"}
        return usual | {"url": self.target.url + path} | fields

    async def workflow(self, path="/", **fields):
        return await self.node.ok("POST", "/v1/workflows", self.fields(path, **fields))

    async def send(self, workflow, body=None, *, via=None, **options):
        path = f"/runflow/run{'/sync' * (workflow['mode'] == 'sync')}/{workflow['id']}"
        return await (via or self.node).call("POST", path, body, **{"key": self.key} | options)

    async def start(self, workflow, body=None, **options):
        answer = await self.send(workflow, body, **options)
        assert answer.status == 202, answer.body
        return answer.json["run_id"]

    async def publish(self, type="order.paid", **fields):
        event = {"tenant_id": self.id, "type": type, "data": {}} | fields
        return (await self.node.ok("POST", "/v1/events", event))["id"]

    async def run(self, run_id):
        return await self.node.ok("GET", f"/v1/runs/{run_id}")

    async def listed(self, path, **query):
        return (await self.node.ok("GET", path, params={"tenant_id": self.id} | query))["data"]

    async def runs(self, **query):
        return await self.listed("/v1/runs", order="oldest", **query)

    async def events(self, type):
        return [event["data"] for event in await self.listed("/v1/events", type=type)]

    async def when(self, run_id, field):
        """The run, once that field is set."""

        async def is_set():
            return run if (run := await self.run(run_id))[field] else None

        return await eventually(is_set)

    async def ended(self, run_id):
        return await self.when(run_id, "finished_at")

    async def settled(self):
        """All the runs, once each has ended or is waiting for the budget."""

        async def are_settled():
            runs = await self.runs()
            return all(run["finished_at"] or run["deferred"] for run in runs) and [runs]

        return (await eventually(are_settled))[0]
