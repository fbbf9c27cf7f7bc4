"""What release 0.1 would not understand about a key makes it refuse that key."""

import hashlib
import json

import pytest
import urllib3

from tests.compatibility.test_mixed_versions import OLD_MIDDLEWARE
from tests.support import released
from tests.support.processes import wait_until
from tests.support.project import Project, Server


def import_key(project, tenant, key):
    keys = [{"hash": hashlib.sha256(key.encode()).hexdigest(), "tenant_id": tenant["id"]}]
    project.ok("POST", "/v1/keys/import", {"project_id": project.id, "keys": keys})


@pytest.mark.slow
def test_an_old_sdk_refuses_restricted_and_imported_keys(tmp_path):
    routes = {"/admin/*": {"requires": "admin"}, "/admin/status": {"public": True}}
    with Server(tmp_path) as server:
        project = Project(server, {"routes": routes | {"/*": {"public": True}, "/api": {}}})
        tenant = project.new_tenant(boost={"factor": 2, "until": "2999-01-01T00:00:00Z"})
        free, reader = (project.new_key(tenant, permissions=p)["key"] for p in (None, ["read"]))
        import_key(project, tenant, "old")
        calls = {
            ("/admin/users", free): 200,
            ("/admin/users", reader): 401,
            ("/admin/status", reader): 401,
            ("/api", "old"): 401,
            ("/about", ""): 200,
        }
        arguments = map(json.dumps, (server.url, project.options, list(calls)))
        replies = json.loads(released.run(OLD_MIDDLEWARE, *arguments))
        assert [status for status, _ in replies] == list(calls.values())


@pytest.mark.slow
def test_an_old_node_that_is_still_running_refuses_them_and_the_new_roles(
    tmp_path, postgres, redis
):
    settings = {"database_url": postgres.new_database(), "redis_url": redis.url}
    released.create_workspace(tmp_path, **settings)
    with released.Tidegate(tmp_path, **settings) as old, Server(tmp_path, **settings) as new:
        project, admin = Project(new), new.workspace["secret_key"]

        def post(path, body, secret=admin):
            headers = {"Authorization": f"Bearer {secret}"}
            with urllib3.PoolManager(headers=headers) as http:
                return http.request("POST", old.url + path, json=body)

        def verify(key, secret=admin):
            return post("/v1/keys/verify", {"project_id": project.id, "key": key}, secret).json()

        tenant = project.new_tenant()
        free, reader = (project.new_key(tenant, permissions=p) for p in (None, ["read"]))
        import_key(project, tenant, "old")
        codes = [verify(key)["code"] for key in (free["key"], reader["key"], "old")]
        assert codes == [None, "API_KEY_INVALID", "API_KEY_INVALID"]
        for role in ("support", "portal"):
            secret = project.ok("POST", "/v1/secret-keys", {"role": role})["key"]
            assert verify(free["key"], secret)["code"] == "UNAUTHENTICATED"
        assert post(f"/v1/keys/{reader['id']}/rotate", {}).status >= 400
        assert project.verify(reader)["permissions"] == ["read"]
        project.ok("PATCH", f"/v1/keys/{free['id']}", {"permissions": []})
        wait_until(lambda: verify(free["key"])["code"] == "API_KEY_INVALID")
