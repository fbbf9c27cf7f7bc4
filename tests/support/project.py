"""A real Tidegate server that tests share, and a project on it for each test."""

import urllib3

from tests.support.tidegate_server import Tidegate, create_workspace


class Server(Tidegate):
    def __init__(self, folder, **settings):
        self.workspace = create_workspace(folder, **settings)
        super().__init__(folder, **settings)

    def ok(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self.workspace['secret_key']}"}
        with urllib3.HTTPConnectionPool("127.0.0.1", self.port, timeout=60) as pool:
            reply = pool.request(method, path, json=body, headers=headers, retries=False)
        assert reply.status < 300, reply.data
        return reply.json() if reply.data else None


class Project:
    def __init__(self, server, policy=None):
        self.server, self.ok = server, server.ok
        self.id = self.ok("POST", "/v1/projects", {"name": "api"})["id"]
        self.secret_key = self.ok("POST", "/v1/secret-keys", {"role": "runtime"})["key"]
        self.options = {"secret_key": self.secret_key, "project_id": self.id, "timeout": 20}
        if policy is not None:
            self.set_policy(policy)

    def set_policy(self, policy):
        self.ok("PUT", f"/v1/projects/{self.id}/policy", policy)

    def new_tenant(self, **fields):
        return self.ok("POST", "/v1/tenants", {"project_id": self.id, "name": "Acme"} | fields)

    def new_key(self, tenant=None, **fields):
        tenant = tenant or self.new_tenant()
        return self.ok("POST", "/v1/keys", {"tenant_id": tenant["id"]} | fields)

    def verify(self, key, **fields):
        body = {"project_id": self.id, "key": key["key"]} | fields
        return self.ok("POST", "/v1/keys/verify", body)

    def usage(self, query=""):
        """Allowed and denied calls."""
        rows = self.ok("GET", f"/v1/usage?project_id={self.id}&{query}")["data"]
        return sum(row["allowed"] for row in rows), sum(row["denied"] for row in rows)


def bearer(key):
    return {"Authorization": f"Bearer {key['key']}"}
