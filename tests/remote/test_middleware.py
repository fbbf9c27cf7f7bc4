"""Middleware on a server's feed: keys, policy and usage."""

import json
import os
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import urllib3
from flask import Flask

from tests.middleware.clients import asgi_echo, call_asgi, call_wsgi, identify, wsgi_echo
from tests.support.processes import Service, free_port, wait_until
from tests.support.project import bearer
from tidegate import Gate, Policy, TidegateError, asgi, flask, wsgi
from tidegate._core.credentials import new_key
from tidegate._sdk.remote import feed, reporter

EXAMPLES = Path(__file__).parents[2] / "examples"
UNKNOWN = {"key": new_key("tg_live_")}
POLICY = {
    "default": {"limits": "10/hour"},
    "plans": {"gold": {"limits": "50/hour"}},
    "routes": {
        "GET /open": {"public": True},
        "GET /status": {"exempt": True},
        "POST /pay": {"on_failure": "closed"},
    },
}


@pytest.fixture(params=["asgi", "wsgi"])
def serve(request, project, relay, cooldown, monkeypatch):
    project.set_policy(POLICY)
    monkeypatch.setattr(feed, "START_WAIT_SECONDS", 60)
    monkeypatch.setattr(feed, "_RETRY_SECONDS", (0.02, 0.02))

    def build(gate_options=None, **options):
        gate = gates.enter_context(Gate(relay.url, **project.options | (gate_options or {})))
        if request.param == "asgi":
            return partial(
                call_asgi, asgi.RateLimitMiddleware(asgi_echo, gate=gate, **options)
            ), gate
        return partial(call_wsgi, wsgi.RateLimitMiddleware(wsgi_echo, gate=gate, **options)), gate

    with ExitStack() as gates:
        yield build


def code(reply):
    return reply.status, reply.body and reply.json()["code"]


def test_keys_are_verified_with_no_call_to_the_control_plane(serve, project, relay):
    key, test_key = project.new_key(limits="7/hour"), project.new_key(env="test")
    call, _ = serve(api_keys=True)
    assert call("GET /", bearer(key)).quota == (7, 6)
    relay.paths.clear()
    assert call("GET /", {"X-API-Key": key["key"], "Authorization": "Bearer a"}).quota == (7, 5)
    assert relay.batches == 2
    assert code(call("GET /")) == (401, "API_KEY_MISSING")
    for wrong in (UNKNOWN, test_key, {"key": "é"}):
        assert code(call("GET /", bearer(wrong))) == (401, "API_KEY_INVALID")
    assert [call(line).status for line in ("GET /open", "GET /status")] == [200, 200]
    assert {path.rpartition("/")[2] for path in relay.paths} <= {"batch", "feed", "ingest"}


def test_verify_forward_auth_and_the_middleware_share_counters(serve, project):
    tenant = project.new_tenant(limits="20/hour")
    project.ok("PUT", f"/v1/tenants/{tenant['id']}/clients/c1")
    keys = project.new_key(tenant), project.new_key(tenant, kind="partner")
    call, _ = serve({"namespace": "shop"}, api_keys=True)
    for key, tenant_left in zip(keys, (97, 94), strict=True):
        headers = bearer(key) | {"X-Client-Id": "c1"}
        with urllib3.PoolManager() as http:
            url = f"{project.server.url}/v1/forward-auth/{project.id}"
            http.request("GET", url, headers=headers | {"X-Tidegate-Secret": project.secret_key})
        assert call("GET /", headers).quota == (20, 18)
        limits = project.verify(key, client_id="c1")["verdict"]["limits"]
        assert [limit["remaining"] for limit in limits] == [17, tenant_left]


def test_changes_arrive_through_the_feed(serve, project):
    call, _ = serve(api_keys=True)
    project.set_policy(POLICY | {"default": {"limits": "10/hour", "ip": []}})
    key = project.new_key()
    wait_until(lambda: call("GET /", bearer(key)).status == 200)
    project.ok("PATCH", f"/v1/tenants/{key['tenant_id']}", {"plan": "gold"})
    wait_until(lambda: call("GET /", bearer(key)).quota[0] == 50)
    project.ok("DELETE", f"/v1/keys/{key['id']}")
    wait_until(lambda: code(call("GET /", bearer(key))) == (401, "API_KEY_REVOKED"))


def test_an_outage_passes_known_keys_only_and_ends_by_itself(serve, project, relay, cooldown):
    key, revoked = project.new_key(), project.new_key()
    project.ok("DELETE", f"/v1/keys/{revoked['id']}")
    call, gate = serve(api_keys=True)
    assert call("GET /", bearer(key)).quota == (10, 9)
    relay.go_down()
    reply = call("GET /", bearer(key))
    assert (reply.status, "X-RateLimit-Limit" in reply.headers) == (200, False)
    assert code(call("GET /", bearer(revoked))) == (401, "API_KEY_REVOKED")
    assert code(call("GET /", bearer(UNKNOWN))) == (401, "API_KEY_INVALID")
    assert code(call("POST /pay", bearer(key))) == (503, "LIMITER_UNAVAILABLE")
    wait_until(lambda: gate.health().metering == "unmetered")
    later = project.new_key()
    relay.mode = "up"
    wait_until(lambda: call("GET /", bearer(later)).status == 200)
    cooldown()
    wait_until(lambda: gate.health().metering == "metered")
    assert call("GET /", bearer(key)).quota == (10, 8)
    gate.close()
    assert project.usage(f"key_id={key['id']}") == (3, 0)


def test_keys_never_fail_open_before_the_feed_loads(serve, project, relay):
    key = project.new_key()
    relay.go_down()
    call, _ = serve(api_keys=True)
    assert code(call("GET /", bearer(key))) == (503, "LIMITER_UNAVAILABLE")
    relay.mode = "up"
    wait_until(lambda: call("GET /", bearer(key)).status == 200)


def test_without_keys_on_failure_decides_until_the_policy_loads(serve, relay):
    relay.go_down()
    (opened, gate), (closed, _) = (
        serve({"on_failure": each}, identify=identify) for each in ("open", "closed")
    )
    gold = {"X-Key": "k", "X-Plan": "gold"}
    assert (opened("GET /", gold).status, closed("GET /", gold).status) == (200, 503)
    assert (gate.health().metering, gate.health().uncounted_calls) == ("unmetered", 2)
    relay.mode = "up"
    wait_until(lambda: gate.health().metering == "metered")
    assert opened("GET /", gold).quota == (50, 49)


@pytest.mark.parametrize("options", [{"api_keys": True}, {}, {"policy": Policy.from_dict({})}])
def test_a_wrong_project_is_a_500_with_its_cause_in_the_log(serve, options, caplog):
    call, gate = serve({"project_id": str(uuid.uuid4())}, **options)
    assert code(call("GET /", bearer(UNKNOWN))) == (500, "INTERNAL")
    assert [r for r in caplog.records if r.levelname == "ERROR" and "project" in r.message]
    assert gate.health().metering == "unmetered"


def test_a_throttle_that_a_new_policy_crowds_out_is_logged_before_it_is_called(project, caplog):
    def errors():
        assert call_wsgi(app, "GET /other").status == 404
        return [record.message for record in caplog.records if record.levelname == "ERROR"]

    rates = [f"1000000/{seconds}s" for seconds in range(1, 9)]
    project.set_policy({"default": {"ip": rates[:7]}})
    with Gate(project.server.url, **project.options) as gate:
        app = Flask(__name__)
        flask.Tidegate(app, gate=gate)
        app.get("/a", endpoint="a")(flask.throttle("5/minute")(lambda: ""))
        wait_until(lambda: gate._backend.server.feed(with_keys=False).replica.view)
        assert (call_wsgi(app, "GET /a").status, errors()) == (200, [])
        project.set_policy({"default": {"ip": rates}})
        logged = wait_until(errors)
        assert "on GET /a, limits: must hold 1 to 8 limits, not 9" in logged[0]
        assert errors() == logged
        replies = [call_wsgi(app, "GET /a") for _ in range(5)]
        assert [(each.status, each.quota) for each in replies[3:]] == [(200, (5, 0)), (429, (5, 0))]
        assert caplog.text.count("limits of GET /a don't fit in one check") == 1


@pytest.mark.parametrize("crowded_by", ["plan", "key", "route"])
def test_a_throttle_with_no_room_beside_a_callers_limits_drops_none_of_them(project, crowded_by):
    eight = ["3/day", *(f"1000000/{seconds}s" for seconds in range(1, 8))]
    default = {"limits": eight if crowded_by == "plan" else "3/day", "tenant_multiplier": 0}
    routes = {"/{any}": {"limits": eight[1:]}} if crowded_by == "route" else {}
    project.set_policy({"default": default, "routes": routes})
    own = {"limits": eight} if crowded_by == "key" else {}
    first, second = (bearer(project.new_key(**own)) for _ in range(2))
    with Gate(project.server.url, **project.options) as gate:
        app = Flask(__name__)
        flask.Tidegate(app, gate=gate, api_keys=True)
        app.get("/a", endpoint="a")(flask.throttle("2/hour", per="key")(lambda: ""))
        wait_until(lambda: gate._backend.server.feed(with_keys=True).replica.view)

        def replies(key, *paths):
            return [(r.status, r.quota) for r in (call_wsgi(app, f"GET {p}", key) for p in paths)]

        # The throttle refuses, and that spends nothing of the plan.
        assert replies(first, "/a", "/a", "/a", "/b") == [
            *[(200, (2, 1)), (200, (2, 0)), (429, (2, 0))],
            (404, (3, 0)),
        ]
        assert replies(second, "/b", "/b", "/a", "/a")[2:] == [(200, (3, 0)), (429, (3, 0))]


def test_the_keys_of_a_deleted_project_stop_passing(serve, project):
    project.set_policy({"default": {"limits": "1000000/hour", "ip": []}})
    key = project.new_key()
    call, gate = serve(api_keys=True)
    assert call("GET /", bearer(key)).status == 200
    project.ok("DELETE", f"/v1/projects/{project.id}")
    wait_until(lambda: code(call("GET /", bearer(key))) == (500, "INTERNAL"))
    wait_until(lambda: gate.health().metering == "unmetered")


def test_api_keys_needs_a_server_and_nothing_that_contradicts_it(serve):
    for build in (
        partial(wsgi.RateLimitMiddleware, wsgi_echo),
        partial(serve, identify=identify),
        partial(serve, policy=Policy.from_dict({})),
    ):
        with pytest.raises(TidegateError, match="api_keys"):
            build(api_keys=True)


def test_a_report_whose_reply_is_lost_counts_once(serve, project, relay, monkeypatch):
    monkeypatch.setattr(reporter, "FLUSH_SECONDS", 600)
    call, gate = serve(
        policy=Policy.from_dict({"default": {"limits": "2/hour"}}), identify=identify
    )
    assert [call("GET /", {"X-Key": "k"}).status for _ in range(3)] == [200, 200, 429]
    relay.mode = "lose"
    gate._backend.server.reporter.flush()
    assert project.usage() == (2, 1)
    relay.mode = "up"
    gate.close()
    assert project.usage() == (2, 1)


def test_usage_that_is_dropped_is_counted_and_logged(serve, project, relay, monkeypatch, caplog):
    monkeypatch.setattr(reporter, "MAX_BUFFERED_ROWS", 2)
    monkeypatch.setattr(reporter, "FLUSH_SECONDS", 600)
    call, gate = serve(policy=Policy.from_dict({}), identify=identify)
    for key in "abcde":
        call("GET /", {"X-Key": key})
    gate.close()
    assert project.usage() == (2, 0)
    assert "3 calls are missing from usage (3 so far). Cause: its buffer was full" in caplog.text
    relay.go_down()
    call("GET /", {"X-Key": "f"})
    gate.close()
    assert "1 calls are missing from usage (4 so far)" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "forks"),
    [
        ("uvicorn server_keys:asgi_app --port {}", 0),
        (
            "gunicorn server_keys:wsgi_app --bind 127.0.0.1:{} --preload --workers 3 "
            "--access-logfile - --access-logformat %(p)s%(s)s",
            3,
        ),
    ],
    ids=["uvicorn", "gunicorn"],
)
def test_the_example_follows_the_feed_and_reports_usage_as_it_ends(
    project, tmp_path, command, forks
):
    port, probe = free_port(), project.new_key()
    env = os.environ | {"PYTHONPATH": str(EXAMPLES), "TIDEGATE_URL": project.server.url}
    env |= {"TIDEGATE_SECRET_KEY": project.secret_key, "TIDEGATE_PROJECT_ID": project.id}
    env |= {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    project.set_policy({"default": {"ip": []}})

    def status(key):
        with urllib3.HTTPConnectionPool("127.0.0.1", port, timeout=60) as pool:
            return pool.request("GET", "/me", headers=bearer(key), retries=False).status

    def statuses(key):
        return sorted(threads.map(status, [key] * 20))

    def forks_that_refused():
        return len(set(re.findall(r"<(\d+)>401", app.output())))

    arguments = [sys.executable, "-m", *command.format(port).split()]
    with (
        Service(arguments, port, tmp_path / "log", env=env) as app,
        ThreadPoolExecutor(9) as threads,
    ):
        wait_until(lambda: statuses(probe) == [200] * 20)
        key = project.new_key(limits="5/day")
        project.ok("DELETE", f"/v1/keys/{probe['id']}")
        # Each worker follows the feed by itself, and one that refuses the probe knows the new key.
        wait_until(lambda: statuses(probe) == [401] * 20 and forks_that_refused() == forks)
        assert statuses(key) == [200] * 5 + [429] * 15
        app.stop()
    assert project.usage(f"key_id={key['id']}") == (5, 15)
    assert "Traceback" not in app.output()


def test_the_feed_carries_every_kind_of_limit_and_usage_the_amounts(serve, project):
    limits = ["1/hour burst 7", "100 tokens/hour", {"rate": "1/hour", "shadow": True}]
    routes = {"POST /chat": {"amounts": {"tokens": 40}}}
    project.set_policy({"units": ["tokens"], "default": {"limits": limits}, "routes": routes})
    key, free = project.new_key(), project.new_key(project.new_tenant(limits="unlimited"))
    call, gate = serve(api_keys=True)
    assert [call("POST /chat", bearer(key)).quota for _ in range(3)] == [(7, 6), (7, 5), (100, 20)]
    assert [call("POST /chat", bearer(free)).status for _ in range(3)] == [200] * 3
    gate.close()
    rows = project.ok("GET", f"/v1/usage?project_id={project.id}&key_id={key['id']}")["data"]
    assert sum(row["amounts"].get("tokens", 0) for row in rows) == 80
    assert sum(row["shadow_denied_by"].get("shadow-key.1h", 0) for row in rows) == 2


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"version": 3}, "version 3"),
        ({"policy": {"quantum": 1}}, "quantum"),
        ({"tenants": [{"id": "t", "overrides": {"limits": "1/eon"}}]}, "eon"),
        ({"keys": [{"id": 1}]}, "$.keys[0].id"),
    ],
)
def test_an_unreadable_page_leaves_the_last_good_state(
    serve, project, monkeypatch, caplog, damage, cause
):
    key = project.new_key()
    call, _ = serve(api_keys=True)
    assert call("GET /", bearer(key)).quota == (10, 9)
    decode = feed.decode_page
    with monkeypatch.context() as patched:
        patched.setattr(
            feed, "decode_page", lambda data: decode(json.dumps(json.loads(data) | damage))
        )
        project.set_policy(POLICY | {"default": {"limits": "20/hour"}})
        wait_until(lambda: cause in caplog.text)
        assert call("GET /", bearer(key)).quota == (10, 8)
    wait_until(lambda: call("GET /", bearer(key)).quota[0] == 20)


def test_limit_exceeded_reports_the_limit_that_refused(serve, project):
    tenant = project.new_tenant(limits="900/hour")["id"]
    project.set_policy({"plans": {"tiny": {"limits": "1/hour", "tenant_multiplier": 2}}})
    call, gate = serve(identify=identify)
    statuses = [call("GET /", {"X-Tenant": tenant, "X-Plan": "tiny"}).status for _ in range(3)]
    gate.close()
    [event] = project.ok("GET", f"/v1/events?tenant_id={tenant}&type=limit.exceeded")["data"]
    assert statuses == [200, 200, 429]
    reported = {name: event["data"][name] for name in ("limit_id", "limit", "window_ms")}
    assert reported == {"limit_id": "tenant.1h", "limit": 2, "window_ms": 3_600_000}


def test_usage_has_settled_amounts_and_leaves_out_what_was_refunded(project, monkeypatch):
    def app(environ, start_response):
        estimate, used, status = map(int, environ["PATH_INFO"].split("/")[1:])
        environ["tidegate"].reserve({"tokens": estimate})
        environ["tidegate"].settle({"tokens": used})
        start_response(f"{status} Any", [])
        return []

    monkeypatch.setattr(feed, "START_WAIT_SECONDS", 60)
    default = {"limits": ["100 tokens/hour", "1 concurrent"], "refund_on": ["5xx"]}
    plans = {"plain": {"limits": "100 tokens/hour; 9/hour"}}
    project.set_policy({"units": ["tokens"], "default": default, "plans": plans})
    keys = project.new_key(), project.new_key(project.new_tenant(plan="plain"))
    with Gate(project.server.url, **project.options) as gate:
        call = partial(call_wsgi, wsgi.RateLimitMiddleware(app, gate=gate, api_keys=True))
        for key in keys:
            paths = "90/10/200", "90/50/500", "91/1/200", "90/5/200"
            assert [call(f"GET /{each}", bearer(key)).status for each in paths] == [
                200,
                500,
                429,
                200,
            ]
    rows = project.ok("GET", f"/v1/usage?project_id={project.id}&step=day")["data"]
    totals = [sum(row[name] for row in rows) for name in ("allowed", "denied", "units")]
    assert (totals, sum(row["amounts"].get("tokens", 0) for row in rows)) == ([6, 2, 4], 30)
