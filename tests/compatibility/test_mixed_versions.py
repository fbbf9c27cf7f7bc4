"""The real release 0.1 beside this code: as an SDK, as a server, and on the same Redis."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
import urllib3

from tests.middleware.clients import call_wsgi, identify, wsgi_echo
from tests.support import released
from tests.support.checks import left
from tests.support.node import Node
from tests.support.processes import wait_until
from tests.support.project import Project, Server
from tidegate import AsyncGate, Gate, Limit, Policy, TidegateError, wsgi
from tidegate._core.feed import FeedPage
from tidegate._core.feed_for_0_1 import page_for_0_1

LARGEST_RATE = 1_000_000_000
POLICY = {
    "units": ["tokens"],
    "default": {
        "limits": ["5/hour", "100 tokens/minute", {"rate": "1/hour", "shadow": True}],
        "ip": "2/second burst 3",
        "refund_on": ["5xx"],
        "workflows": {"sync": "1/second burst 5"},
    },
    "plans": {"bursty": {"limits": "1/hour burst 2"}, "internal": {"limits": "unlimited"}},
    "routes": {
        "POST /chat": {
            "amounts": {"tokens": 101},
            "limits": ["3/hour", "9 tokens/day", "1 concurrent"],
            "refund_on": [200],
        }
    },
}
OLD_MIDDLEWARE = """
import json, sys
from werkzeug.test import Client
from tidegate import Gate, wsgi
from tidegate._sdk.remote import feed

def app(environ, start_response):
    start_response("200 OK", [])
    return []

feed.START_WAIT_SECONDS = 60
url, options, calls = map(json.loads, sys.argv[1:])
with Gate(url, **options) as gate:
    client = Client(wsgi.RateLimitMiddleware(app, gate=gate, api_keys=True))
    replies = [client.post(path, headers={"X-API-Key": key}) for path, key in calls]
    assert gate.check("1/hour", key="k").metered
print(json.dumps([[r.status_code, int(r.headers["X-RateLimit-Limit"])] for r in replies]))
"""


@pytest.mark.slow
def test_an_old_sdk_enforces_what_it_knows_of_any_policy(tmp_path):
    with Server(tmp_path) as server:
        project = Project(server, POLICY)
        plain = project.new_key()
        calls = [("/", plain), ("/chat", plain)]
        for fields in ({"plan": "bursty"}, {"plan": "internal"}, {"limits": "unlimited"}):
            calls.append(("/", project.new_key(project.new_tenant(**fields))))
        for limits in ("unlimited", "7 tokens/day", ["2/hour", "1/second burst 1"]):
            calls.append(("/", project.new_key(limits=limits)))
        given = server.url, project.options, [(path, key["key"]) for path, key in calls]
        replies = json.loads(released.run(OLD_MIDDLEWARE, *map(json.dumps, given)))
        # A key that has no limit of its own still has its tenant's twin, of 25.
        sizes = [5, 3, LARGEST_RATE, LARGEST_RATE, LARGEST_RATE, 25, 25, 2]
        assert replies == [[200, size] for size in sizes]
        assert project.usage() == (len(calls), 0)
    log = server.log.read_text()
    assert "An SDK of release 0.1" in log and "plans.bursty.limits" in log


def test_an_old_sdk_can_read_a_policy_whose_routes_leave_no_room():
    source = (
        "import json, sys, tidegate; [*map(tidegate.Policy.from_dict, json.loads(sys.argv[1]))]"
    )
    documents = []
    for limits in [[f"1/{n}s" for n in range(1, count + 1)] for count in (6, 7, 8)] + [
        [{"rate": "1/hour", "id": "tenant.1s"}]
    ]:
        policy = {"default": {"limits": "unlimited"}, "routes": {"/": {"limits": limits}}}
        page = FeedPage(cursor="", sequence=0, policy=Policy.from_dict(policy).document())
        documents.append(page_for_0_1(page).policy)
    released.run(source, json.dumps(documents))
    assert [len(each["routes"]["* /"]["limits"]) for each in documents] == [6, 7, 7, 1]


@pytest.fixture(scope="module")
def old_server(tmp_path_factory, shared_redis):
    folder = tmp_path_factory.mktemp("old")
    workspace = released.create_workspace(folder)
    with released.Tidegate(folder, redis_url=shared_redis.url, store_timeout_ms=30_000) as server:
        server.options = {name: workspace[name] for name in ("secret_key", "project_id")}
        server.folder = folder
        yield server


@pytest.mark.slow
async def test_an_old_server_refuses_only_what_needs_a_new_one(old_server, caplog):
    async with AsyncGate(old_server.url, timeout=30, **old_server.options) as gate:
        answers = await asyncio.gather(
            gate.check("5/hour", key="k"),
            gate.check("5/hour burst 9", key="k"),
            gate.check("5 tokens/hour", key="k", amounts={"tokens": 1}),
            gate.check(Limit.parse("5/hour", shadow=True), key="k"),
            gate.reset("5/hour", key="k"),
            gate.reserve("5/hour", key="k"),
            gate.check(["5/hour", "5 tokens/hour"], key="k"),
            return_exceptions=True,
        )
        first, *refused, last = answers
        assert (left(first), left(last)) == ([4], [3])
        for error in refused:
            assert isinstance(error, TidegateError) and "release 0.2" in error.message
        assert gate.health().metering == "metered"
        assert left(await gate.check("5/hour", key="k")) == [2]
    assert caplog.text.count("release 0.2") == 1


def test_a_new_sdk_follows_an_old_servers_feed(old_server):
    with Gate(old_server.url, timeout=30, **old_server.options) as gate:
        feed = gate._backend.server.feed(with_keys=True)
        feed.start()
        assert "enterprise" in wait_until(lambda: feed.replica.view).policy.plans


def test_an_old_server_still_counts_a_new_sdks_denials(old_server):
    policy = Policy.from_dict({"default": {"limits": "1/hour"}})
    with Gate(old_server.url, timeout=30, **old_server.options) as gate:
        app = wsgi.RateLimitMiddleware(wsgi_echo, gate=gate, policy=policy, identify=identify)
        assert [call_wsgi(app, "GET /", {"X-Key": "k"}).status for _ in range(2)] == [200, 429]
    headers = {"Authorization": f"Bearer {old_server.options['secret_key']}"}
    url = f"{old_server.url}/v1/usage?project_id={old_server.options['project_id']}"
    with urllib3.PoolManager(headers=headers) as http:
        assert sum(row["denied"] for row in http.request("GET", url).json()["data"]) == 1


async def test_old_and_new_servers_share_counters_in_one_redis(old_server, shared_redis, tmp_path):
    # The new node gets a copy of the database, so that both know the same workspace.
    copy = tmp_path / "copy.db"
    with (
        closing(sqlite3.connect(old_server.folder / "data" / "tidegate.db")) as old,
        closing(sqlite3.connect(copy)) as new,
    ):
        old.backup(new)
    settings = {"redis_url": shared_redis.url, "store_timeout_ms": 30_000}
    limits = [Limit.parse("100/month"), Limit.parse("9/month", algorithm="fixed", scope="tenant")]
    async with (
        Node(tmp_path, database_url=f"sqlite:///{copy}", **settings) as node,
        AsyncGate(old_server.url, timeout=30, **old_server.options) as old,
        AsyncGate(node.url, timeout=30, **old_server.options) as new,
    ):
        who = {"key": "shared", "tenant": "t"}
        verdicts = [await gate.check(limits, cost=2, **who) for gate in (old, new) * 3]
        assert [left(each) for each in verdicts] == [[98, 7], [96, 5], [94, 3], *[[92, 1]] * 3]
        assert await new.reset(limits, **who)
        assert left(await old.check(limits, **who)) == [99, 8]


def test_an_old_server_counts_calls_without_their_amounts(old_server, caplog):
    policy = Policy.from_dict(
        {"units": ["tokens"], "routes": {"/chat": {"amounts": {"tokens": 5}}}}
    )
    with Gate(old_server.url, timeout=30, **old_server.options) as gate:
        app = wsgi.RateLimitMiddleware(wsgi_echo, gate=gate, policy=policy)
        assert [call_wsgi(app, line).status for line in ("GET /", "GET /chat")] == [200, 200]
    assert "without amounts" in caplog.text and gate._backend.server.reporter.dropped == 0
