"""A node with one tenant, and the calls that a vendor makes about its webhooks."""

from tests.support.node import Node
from tests.support.processes import eventually


class Vendor(Node):
    def __init__(self, folder, clock, receiver, workspace=None, **settings):
        defaults = {"outbound_allow": "127.0.0.1", "webhook_retry_seconds": "5,300"}
        super().__init__(folder, clock.time, workspace, **defaults | settings)
        self.folder, self.clock, self.receiver = folder, clock, receiver

    async def __aenter__(self):
        await super().__aenter__()
        self.tenant = await self.new_tenant()
        return self

    def peer(self):
        """Another node on the same database, whose calls are about the same tenant."""
        return _Peer(self)

    async def register(self, path="/", **fields):
        owner = {} if "project_id" in fields else {"tenant_id": self.tenant["id"]}
        body = owner | {"url": self.receiver.url + path} | fields
        made = await self.ok("POST", "/v1/webhooks", body)
        return made | {"at": f"/v1/webhooks/{made['id']}"}

    def event(self, **fields):
        return {"tenant_id": self.tenant["id"], "type": "invoice.paid", "data": {}} | fields

    async def publish(self, **fields):
        return (await self.ok("POST", "/v1/events", self.event(**fields)))["id"]

    async def ledger(self, **query):
        return (await self.ok("GET", "/v1/events", params=query))["data"]

    async def deliveries(self, webhook, **query):
        return (await self.ok("GET", f"{webhook['at']}/deliveries", params=query))["data"]

    async def until(self, webhook, **fields):
        """The webhook, once it has these values."""

        async def matching():
            found = await self.ok("GET", webhook["at"])
            return fields.items() <= found.items() and found

        return await eventually(matching)

    def let_pass(self, seconds):
        self.clock.advance(round(seconds * 1000))
        self.app.state.delivery_worker.worker.wake()


class _Peer(Vendor):
    def __init__(self, first):
        folder, url = first.folder / "peer", first.settings.database
        super().__init__(folder, first.clock, first.receiver, first.workspace, database_url=url)
        self.tenant = first.tenant

    __aenter__ = Node.__aenter__
