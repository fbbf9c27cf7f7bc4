"""Imported keys, permissions and the vendor's own ids, in middleware on a server's feed."""

import hashlib

import pytest

from tests.middleware.clients import call_wsgi
from tests.remote.test_middleware import code, serve  # noqa: F401
from tests.support.processes import free_port, wait_until
from tests.support.project import bearer
from tidegate import Caller, Gate, Policy, wsgi
from tidegate._sdk.remote import feed

# ruff: noqa: F811

GUARDED = {"routes": {"POST /orders": {"requires": ["write"]}}}


def by_own_id(request):
    return Caller(external_id=request.headers["X-Customer"], key="k1", permissions=["read"])


async def by_own_id_later(request):
    return by_own_id(request)


def test_an_imported_key_works_and_has_only_its_permissions(serve, project):
    project.set_policy(GUARDED)
    tenant = project.new_tenant()
    keys = [
        {"hash": hashlib.sha512(key).hexdigest(), "tenant_id": tenant["id"], "permissions": held}
        for key, held in ((b"old", None), (b"reader", ["read"]), (b"writer", ["write"]))
    ]
    project.ok("POST", "/v1/keys/import", {"project_id": project.id, "keys": keys})
    call, _ = serve(api_keys=True)
    replies = [
        call("POST /orders", {"Authorization": f"Api-Key {k}"})
        for k in ("old", "writer", "reader", "x")
    ]
    assert [reply.status for reply in replies] == [200, 200, 403, 401]
    assert replies[2].quota == (1_000, 1_000)
    first = project.ok("GET", f"/v1/keys?tenant_id={tenant['id']}")["data"][0]
    project.ok("DELETE", f"/v1/keys/{first['id']}")
    wait_until(lambda: code(call("GET /", {"X-API-Key": "old"})) == (401, "API_KEY_REVOKED"))


@pytest.mark.parametrize("restricted", ["sha256", "sha512"])
def test_a_key_imported_under_both_hashes_has_the_fewer_permissions(serve, project, restricted):
    project.set_policy(GUARDED)
    owner = {"tenant_id": project.new_tenant()["id"]}
    keys = [
        owner
        | {"hash": hashlib.new(name, b"old").hexdigest()}
        | {"permissions": ["read"] if name == restricted else None}
        for name in ("sha256", "sha512")
    ]
    project.ok("POST", "/v1/keys/import", {"project_id": project.id, "keys": keys})
    call, _ = serve(api_keys=True)
    assert [call(f"{verb} /orders", bearer({"key": "old"})).status for verb in ("GET", "POST")] == [
        200,
        403,
    ]


def test_each_request_gets_its_own_copy_of_the_callers_fields(project, monkeypatch):
    monkeypatch.setattr(feed, "START_WAIT_SECONDS", 60)
    tenant = project.new_tenant(external_id="cus_1", metadata={"tags": ["a"], "tier": 1})
    key, seen = project.new_key(tenant, permissions=["read"], metadata={"tier": 2}), []

    def app(environ, start_response):
        caller = environ["tidegate"].caller
        caller.metadata["tags"].append("b")
        seen.append((caller.external_id, caller.permissions, caller.metadata))
        start_response("200 OK", [])
        return []

    with Gate(project.server.url, **project.options) as gate:
        limited = wsgi.RateLimitMiddleware(app, gate=gate, api_keys=True)
        assert [call_wsgi(limited, "GET /", bearer(key)).status for _ in range(2)] == [200, 200]
    assert seen == [("cus_1", ("read",), {"tags": ["a", "b"], "tier": 2})] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"identify": by_own_id},
        {
            "identify": by_own_id_later,
            "policy": Policy.from_dict(
                {"default": {"limits": "10/hour"}, "plans": {"gold": {"limits": "50/hour"}}}
            ),
        },
    ],
)
def test_an_external_id_is_its_tenant_with_no_call(serve, project, relay, caplog, options):
    gold = project.new_tenant(external_id="gold", plan="gold")
    boost = {"factor": 2, "until": "2999-01-01T00:00:00Z"}
    project.new_tenant(external_id="own", limits="7/hour", boost=boost)
    project.new_tenant(external_id="off", disabled=True)
    call, gate = serve(**options)

    def ask(name):
        return call("GET /", {"X-Customer": name})

    assert ask("gold").quota == (50, 49)
    relay.paths.clear()
    assert [ask(name).quota for name in ("own", "new", "new")] == [(14, 13), (10, 9), (10, 8)]
    assert code(ask("off")) == (403, "TENANT_DISABLED")
    assert {path.rpartition("/")[2] for path in relay.paths} <= {"batch", "feed", "ingest"}
    assert caplog.text.count("No tenant has the external id 'new'") == 1
    project.ok("POST", f"/v1/tenants/{gold['id']}/reset")
    assert ask("gold").quota == (50, 49)
    gate._backend.server.reporter.flush()
    assert project.usage("external_id=gold") == (2, 0)
    project.ok("PATCH", f"/v1/tenants/{gold['id']}", {"external_id": "new"})
    wait_until(lambda: ask("new").quota[0] == 50)
    assert ask("gold").quota == (10, 9)


def test_the_server_decides_the_plan_of_a_known_and_of_an_unknown_id(serve, project):
    project.new_tenant(external_id="plain")
    call, _ = serve(
        identify=lambda request: Caller(external_id=request.path[1:], key="k", plan="gold")
    )
    assert [call(f"GET /{name}").quota for name in ("plain", "unknown")] == [(10, 9)] * 2


def test_permissions_fail_closed_until_the_policy_has_loaded(project):
    with Gate(f"http://127.0.0.1:{free_port()}", **project.options) as gate:
        app = wsgi.RateLimitMiddleware(None, gate=gate, identify=by_own_id)
        reply = call_wsgi(app, "POST /orders", {"X-Customer": "c"})
    assert code(reply) == (503, "LIMITER_UNAVAILABLE")
