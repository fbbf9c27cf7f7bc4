"""What is an outage, what is a mistake, and what is neither."""

import asyncio
import gc
import socket
import threading
import uuid

import pytest
import trustme

from tests.remote.relay import Relay
from tests.support.checks import left
from tests.support.node import Node
from tests.support.processes import eventually, wait_until
from tidegate import AsyncGate, Gate, TidegateError
from tidegate._core.credentials import SECRET_KEY_PREFIX, new_key
from tidegate._sdk.remote import feed
from tidegate._sdk.remote.link import read_project

RATE = "5000/hour"


def spent(gate):
    return 5_000 - left(gate.check(RATE, key="u", cost=0))[0]


@pytest.fixture
def gate(relay, project, cooldown):
    with Gate(relay.url, **project.options) as gate:
        assert gate.check(RATE, key="u").metered
        yield gate


@pytest.fixture
async def async_gate(relay, project):
    async with AsyncGate(relay.url, **project.options) as gate:
        assert (await gate.check(RATE, key="u")).metered
        yield gate


async def test_concurrent_checks_share_calls_in_order_on_one_connection(async_gate, relay):
    relay.flowing.clear()
    checks = asyncio.gather(*(async_gate.check(RATE, key="u") for _ in range(1_200)))
    await asyncio.sleep(0)
    relay.flowing.set()
    assert [left(verdict)[0] for verdict in await checks] == list(range(4_998, 3_798, -1))
    assert (relay.batches <= 5, relay.connections) == (True, 1)


async def test_a_cancelled_check_is_no_outage_and_is_not_sent_if_it_still_waits(async_gate, relay):
    relay.flowing.clear()
    sent = asyncio.create_task(async_gate.check(RATE, key="u"))
    await eventually(lambda: relay.batches == 2)
    waiting = asyncio.create_task(async_gate.check(RATE, key="u"))
    await asyncio.sleep(0)
    assert sent.cancel() and waiting.cancel()
    relay.flowing.set()
    assert left(await async_gate.check(RATE, key="u")) == [4_997]
    assert async_gate.health().uncounted_calls == 0


async def test_a_busy_loop_is_no_outage(project):
    async with AsyncGate(project.server.url, **project.options) as gate:
        check = asyncio.create_task(gate.check(RATE, key="u"))
        await asyncio.sleep(0)
        # The call is made and ended while this loop does not turn.
        wait_until(lambda: gate._backend.server._exchange._project_exists)
        assert (await check).metered


def test_a_connection_that_was_closed_while_idle_is_no_outage(gate, relay):
    relay.hang_up()
    assert gate.check(RATE, key="u").metered
    assert (spent(gate), gate.health().uncounted_calls) == (2, 0)


def test_a_check_whose_reply_is_lost_is_not_sent_again(gate, relay, cooldown):
    relay.mode = "lose"
    verdict = gate.check(RATE, key="u")
    assert (verdict.allowed, verdict.metered, verdict.headers) == (True, False, {})
    wait_until(lambda: gate.health().metering == "unmetered")
    relay.mode = "up"
    cooldown()
    wait_until(lambda: gate.health().metering == "metered")
    assert (spent(gate), gate.health().uncounted_calls) == (2, 1)


def test_one_broken_connection_costs_only_its_own_call(gate, relay):
    relay.flowing.clear()
    breaking = threading.Thread(
        target=lambda: (wait_until(lambda: relay.batches == 2), relay.hang_up())
    )
    breaking.start()
    assert not gate.check(RATE, key="u").metered
    breaking.join()
    relay.flowing.set()
    assert gate.check(RATE, key="u").metered


@pytest.mark.parametrize(
    ("on_failure", "allowed"),
    [("open", [True] * 3), ("closed", [False] * 3), ("local", [True, True, False])],
)
def test_a_frozen_server_is_waited_for_once(relay, project, cooldown, on_failure, allowed, caplog):
    relay.flowing.clear()
    with Gate(relay.url, **project.options | {"timeout": 0.05}, on_failure=on_failure) as gate:
        verdicts = [gate.check("2/hour", key="u") for _ in range(3)]
        assert [(v.allowed, v.metered) for v in verdicts] == [(each, False) for each in allowed]
        assert gate.health().lost_at and gate.health().uncounted_calls == 3
    assert relay.connections <= 1
    assert caplog.text.count("Metering is off") == 1


def test_a_name_look_up_that_hangs_is_bounded(project, monkeypatch, caplog):
    released = threading.Event()

    def hang(*_):
        released.wait()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", hang)
    with Gate(project.server.url, **project.options | {"timeout": 0.02}) as gate:
        assert not gate.check(RATE, key="u").metered
    released.set()
    assert "did not end in time" in caplog.text


@pytest.mark.parametrize(
    "reply",
    [b"502 Bad Gateway|<html>", b"404 Not Found|no route", b'200 OK|{"verdicts":[]}', b"x|"],
)
def test_a_reply_that_is_not_tidegates_is_an_outage(gate, relay, reply):
    status, body = reply.split(b"|")
    relay.mode = b"HTTP/1.1 %b\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)
    assert not gate.check(RATE, key="u").metered
    assert gate.health().metering == "unmetered"


async def test_the_servers_unmetered_verdicts_follow_the_gates_on_failure(tmp_path, clock, redis):
    async with Node(tmp_path, clock.time, redis_url=redis.url, store_timeout_ms=20_000) as node:
        names = {"secret_key": node.workspace.secret_key, "project_id": node.workspace.project_id}
        async with AsyncGate(node.url, timeout=30, on_failure="closed", **names) as gate:
            redis.kill()
            verdict = await gate.check(RATE, key="u")
            assert (verdict.allowed, verdict.metered) == (False, False)
            assert (gate.health().metering, gate.health().uncounted_calls) == ("unmetered", 1)
            redis.start()
            clock.advance(5_000)
            await eventually(lambda: gate.check(RATE, key="u"))
            assert gate.health().metering == "metered"


@pytest.mark.parametrize(
    ("wrong", "code"),
    [
        ({"secret_key": new_key("krsk_")}, "UNAUTHENTICATED"),
        ({"project_id": str(uuid.uuid4())}, "NOT_FOUND"),
    ],
    ids=["secret_key", "project_id"],
)
async def test_a_wrong_secret_key_or_project_is_loud(relay, project, cooldown, wrong, code, caplog):
    options = project.options | wrong
    with Gate(relay.url, **options) as gate:
        for _ in range(2):
            for _ in range(3):
                with pytest.raises(TidegateError, match=code):
                    gate.check(RATE, key="u")
            cooldown()
        assert (relay.batches, gate.health().metering) == (2, "unmetered")
    async with AsyncGate(relay.url, **options) as gate:
        with pytest.raises(TidegateError, match=code):
            await gate.check(RATE, key="u")
    assert {record.levelname for record in caplog.records} == {"ERROR"}
    assert options["secret_key"] not in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        *({"url": url} for url in ("http://", "http://a:b", "https://me:hunter2@a", "http://a?b")),
        *({"secret_key": key} for key in (None, "tg_live_hunter2", "krsk_hunter2\nX: 1")),
        *({"project_id": project_id} for project_id in (None, "shop")),
        {"env": "prod"},
    ],
)
def test_bad_options_are_refused_at_once(options):
    good = {"url": "http://127.0.0.1", "secret_key": " krsk_a\n", "project_id": uuid.uuid4()}
    with pytest.raises(TidegateError) as caught:
        Gate(**good | options)
    assert list(caught.value.details["fieldErrors"]) == list(options)
    assert "hunter2" not in str(caught.value)


def test_https_verifies_the_server(project, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Relay(project.server.port, authority.issue_cert("127.0.0.1")) as relay:
        for metered in (False, True):
            with Gate(relay.url, **project.options) as gate:
                assert [gate.check(RATE, key="u").metered for _ in "12"] == [metered] * 2
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))


def test_a_dropped_gate_ends_its_threads(project):
    before = set(threading.enumerate())
    for _ in range(5):
        gate = Gate(project.server.url, **project.options)
        gate.check(RATE, key="u")
        gate._backend.server.feed(with_keys=True).settle()
    del gate
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before, seconds=8)


def test_a_feed_that_never_loads_is_logged_and_then_its_cause(monkeypatch, caplog):
    monkeypatch.setattr(feed, "START_WAIT_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        project = read_project(url, new_key(SECRET_KEY_PREFIX), str(uuid.uuid4()), "live")
        follower = feed.Feed(project, with_keys=True)
        follower.settle()
        assert "is slow or unreachable, and none has loaded yet" in caplog.text
    wait_until(lambda: "The policy feed is unreachable" in caplog.text)
    follower.stop()
