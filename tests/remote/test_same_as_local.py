"""A server's gate answers as a local one does."""

import random
from functools import partial
from types import SimpleNamespace

import pytest

from tests.library import test_gates as local
from tests.middleware.clients import asgi_echo, call_asgi, call_wsgi, identify, wsgi_echo
from tests.support.checks import submit
from tests.support.node import Node
from tidegate import AsyncGate, Gate, Limit, Policy, asgi, wsgi
from tidegate._core.verdict import verdict_fields
from tidegate._counters.opening import open_store
from tidegate._sdk.remote.wire import address_uuid


@pytest.fixture
def url(project, monkeypatch):
    monkeypatch.setenv("TIDEGATE_SECRET_KEY", project.secret_key)
    monkeypatch.setenv("TIDEGATE_PROJECT_ID", project.id)
    return project.server.url


test_both_gates_give_the_same_verdicts = local.test_both_gates_give_the_same_verdicts
test_subjects_are_any_strings = local.test_subjects_are_any_strings
test_threads_admit_exactly_the_limit = local.test_threads_admit_exactly_the_limit
test_one_async_gate_serves_many_event_loops = local.test_one_async_gate_serves_many_event_loops


async def test_a_closed_gate_connects_again(url):
    await local.test_a_closed_gate_connects_again(SimpleNamespace(url=url))


def test_forked_processes_admit_exactly_the_limit(url):
    local.test_forked_processes_admit_exactly_the_limit(SimpleNamespace(url=url))


def test_a_loop_that_is_closed_without_cancelling_leaves_no_noise(url):
    local.test_a_loop_that_is_closed_without_cancelling_leaves_no_noise(SimpleNamespace(url=url))


def test_only_a_servers_gate_imports_an_http_client():
    source = "import sys, tidegate.asgi, tidegate.wsgi; tidegate.Gate(); print(*sys.modules)"
    assert not {"aiohttp", "urllib3"} & set(local.run_python(source).stdout.split())


async def test_a_timeline_gives_equal_verdicts_and_headers(tmp_path, clock):
    limits = [
        Limit(id="a", limit=5, window_ms=1_000),
        Limit(id="b", limit=7, window_ms=6_000, algorithm="fixed"),
        Limit(id="c", limit=14, window_ms=9_000, scope="tenant"),
        Limit(id="d", limit=6, window_ms=2_000, scope="tenant", cost=2),
    ]
    memory, chance, kinds = Gate(), random.Random(4), set()
    memory._backend.store = open_store("memory://", "open", 1, clock.time)
    async with Node(tmp_path, clock.time) as node:
        names = {"secret_key": node.workspace.secret_key, "project_id": node.workspace.project_id}
        async with AsyncGate(node.url, timeout=20, **names) as remote:
            for _ in range(400):
                clock.advance(chance.choice([0, 0, 1, 130, 900]))
                some = chance.sample(limits, chance.randint(3, 4))
                who = {"key": chance.choice("xy"), "tenant": chance.choice(["t", "t", None])}
                cost = chance.choice([0, 1, 1, 2, 3, 7])
                expected = verdict_fields(memory.check(some, cost=cost, **who))
                assert verdict_fields(await remote.check(some, cost=cost, **who)) == expected
                kinds.add((expected["denied_by"], expected["retry_after_ms"] is None))
    assert kinds >= {(None, True), ("a", True), *((name, False) for name in "abcd")}


@pytest.mark.parametrize("kind", ["asgi", "wsgi"])
def test_only_the_url_changes(kind, project, redis):
    policy = Policy.from_dict(
        {
            "default": {"limits": "3/hour", "tenant_multiplier": 2, "ip": "9/hour"},
            "routes": {"POST /export": {"cost": 2}, "POST /huge": {"cost": 4}},
        }
    )
    chance = random.Random(1)
    requests = [
        (
            chance.choice(["GET /", "GET /", "POST /export", "POST /huge"]),
            chance.choice([{}, *({"X-Key": key, "X-Tenant": "acme"} for key in "abcd")]),
            chance.choice(["192.0.2.1", "192.0.2.2", "2001:db8::1"]),
        )
        for _ in range(45)
    ]

    def replies(url):
        with Gate(url, namespace="shop", **project.options) as gate:
            options = {"gate": gate, "policy": policy, "identify": identify}
            call = {
                "asgi": partial(call_asgi, asgi.RateLimitMiddleware(asgi_echo, **options)),
                "wsgi": partial(call_wsgi, wsgi.RateLimitMiddleware(wsgi_echo, **options)),
            }[kind]
            got = [call(line, headers, peer=peer) for line, headers, peer in requests]
        return [(r.status, r.quota, r.body and r.json()["details"]["scope"]) for r in got]

    expected = replies("memory://")
    assert {status for status, _, _ in expected} == {200, 400, 429}
    assert {scope for _, _, scope in expected} == {b"", "ip", "key", "tenant"}
    assert replies(redis.url) == replies(project.server.url) == expected


async def test_no_key_shares_an_addresss_counter(project):
    async with AsyncGate(project.server.url, **project.options) as gate:
        limit = Limit.parse("1/hour", name="ip")
        address = {"namespace": "default:ip", "key": "b", "tenant": None}
        assert await gate.check(limit, key="a")
        assert await submit(gate._backend.store, limit, **address)
        for key in ("b", "ip/b", address_uuid("default:ip", "b")):
            assert await gate.check(limit, key=key)
