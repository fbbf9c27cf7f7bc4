"""Calls authorize and the routes that adjust its reservations, for one project."""


class Api:
    def __init__(self, node, project_id=None):
        self.node, self.project_id = node, project_id or node.workspace.project_id

    async def set_policy(self, policy):
        await self.node.ok("PUT", f"/v1/projects/{self.project_id}/policy", policy)

    async def new_key(self, tenant=None, **fields):
        made = await self.node.new_tenant(project_id=self.project_id, **tenant or {})
        return await self.node.new_key(made, **fields)

    def body(self, line, key=None, **fields):
        method, path = line.split(" ")
        request = {"method": method, "path": path, "client_ip": "192.0.2.1"}
        return {"project_id": self.project_id, "key": key and key["key"]} | request | fields

    async def authorize(self, line, key=None, **fields):
        return await self.node.ok("POST", "/v1/authorize", self.body(line, key, **fields))

    async def adjust(self, step, decision, **fields):
        body = {"reservation": decision["reservation"]} | fields
        return await self.node.ok("POST", f"/v1/ratelimit/{step}", body)

    async def batch(self, *calls, **fields):
        shared = {"project_id": self.project_id, "env": "live", "on_failure": "open"}
        body = shared | {"lease_ms": 30_000, "calls": calls} | fields
        return (await self.node.ok("POST", "/v1/authorize/batch", body))["replies"]

    async def remaining(self, key):
        body = {"project_id": self.project_id, "cost": 0, "amounts": {"tokens": 0}}
        verdict = (await self.node.verify(key, **body))["verdict"]
        return {limit["id"]: limit["remaining"] for limit in verdict["limits"]}

    async def usage(self, query=""):
        """The sums of the project's usage, without those that are 0."""
        path = f"/v1/usage?project_id={self.project_id}&{query}"
        sums = {}
        for row in (await self.node.ok("GET", path))["data"]:
            figures = {name: row[name] for name in ("allowed", "denied", "units")} | row["amounts"]
            for kind in ("denied_by", "shadow_denied_by"):
                figures |= {f"{kind} {limit}": count for limit, count in row[kind].items()}
            for name, figure in figures.items():
                sums[name] = sums.get(name, 0) + figure
        return {name: figure for name, figure in sums.items() if figure}
