"""The queue in front of Redis is fair, bounded and honest, and drops what nobody waits for."""

import asyncio
import socket
import uuid

import pytest

from tests.operations.test_metrics import samples, scrape
from tests.support.checks import check_body, limit, submit
from tests.support.node import Node
from tests.support.processes import eventually
from tests.support.wire import Wire, request
from tidegate._core.operations import Result
from tidegate._counters.failover import Failover
from tidegate._counters.memory import MemoryStore
from tidegate._server.hot import check_queue
from tidegate._server.hot.check_queue import CheckQueue
from tidegate._server.metrics.load import Load
from tidegate._server.metrics.observed import Observer

CHECK, BATCH = "/v1/ratelimit/check", "/v1/ratelimit/batch"


class SlowStore(MemoryStore):
    """Answers what it was sent only when it is told to."""

    def __init__(self):
        super().__init__(Failover("open"))
        self.sent, self.charged = [], []

    def submit(self, operation, waiter):
        self.sent.append((operation, waiter))

    async def answer(self):
        sent, self.sent = self.sent, []
        for operation, waiter in sent:
            if not waiter.done():
                self.charged.append(operation.key)
                waiter.set_result(Result(operation, True, True, 0))
        await asyncio.sleep(0)


@pytest.fixture
def store():
    return SlowStore()


@pytest.fixture
def queue(store, clock, monkeypatch):
    monkeypatch.setattr(check_queue, "MAX_COUNTERS_IN_FLIGHT", 4)
    load = Load()
    observer = Observer(store.health, load, clock, on_quotas=None)
    return CheckQueue(store, Failover("closed", clock.time), 0.5, load, observer)


def ask(queue, key, workspace="noisy", tenant="t"):
    return submit(queue, limit(5), key=key, tenant=tenant, namespace=f"{workspace}:p:live")


async def test_workspaces_and_their_tenants_take_turns(queue, store):
    verdicts = [ask(queue, str(number)) for number in range(100)]
    verdicts += [ask(queue, "tenant", tenant="other"), ask(queue, "workspace", "quiet")]
    while store.sent:
        await store.answer()
    assert store.charged[4:8] == ["4", "workspace", "tenant", "5"]
    assert [key for key in store.charged if key.isdigit()] == [str(n) for n in range(100)]
    assert all(verdict.result().metered for verdict in verdicts)
    assert (queue.load.queued, queue.load.shed) == (0, 0)


async def test_past_its_bound_only_that_workspace_is_shed(queue, store, monkeypatch):
    monkeypatch.setattr(check_queue, "MAX_QUEUED_CHECKS", 10)
    flood, quiet = [ask(queue, "k") for _ in range(20)], ask(queue, "quiet", "quiet")
    assert [verdict.done() for verdict in flood] == [False] * 14 + [True] * 6
    assert (flood[-1].result().allowed, flood[-1].result().metered) == (False, False)
    while store.sent:
        await store.answer()
    assert (quiet.result().metered, len(store.charged)) == (True, 15)
    assert queue.health().uncounted_calls == queue.load.shed == 6


async def test_a_tenant_that_fills_the_queue_leaves_room_for_others(queue, store, monkeypatch):
    monkeypatch.setattr(check_queue, "MAX_QUEUED_CHECKS", 10)
    flood = [ask(queue, "k") for _ in range(15)]
    others = [ask(queue, "k", tenant=str(number)) for number in range(11)]
    while store.sent:
        await store.answer()
    assert [each.result().metered for each in flood[-2:] + others] == [
        True,
        False,
        *[True] * 10,
        False,
    ]


async def test_a_burst_of_large_batches_is_slowed_and_not_shed(on_redis, monkeypatch):
    monkeypatch.setattr(check_queue, "MAX_COUNTERS_IN_FLIGHT", 8)
    monkeypatch.setattr(check_queue, "MAX_QUEUED_CHECKS", 2_500)
    body = {"checks": [check_body()] * 1_000}
    replies = await asyncio.gather(*(on_redis.ok("POST", BATCH, body) for _ in range(5)))
    assert sum(each["allowed"] for reply in replies for each in reply["verdicts"]) == 4


async def test_what_a_slow_store_would_answer_too_late_is_shed_uncharged(queue, store, clock):
    verdicts = [ask(queue, "k") for _ in range(100)]
    while store.sent:
        clock.advance(55)
        await store.answer()
    assert clock.seconds() < 0.35
    assert [verdict.result().metered for verdict in verdicts] == [True] * 20 + [False] * 80
    assert len(store.charged) == 20


async def test_a_store_that_never_answers_is_not_waited_for(queue, store, clock):
    verdicts = [ask(queue, "k") for _ in range(600)]
    clock.advance(351)
    assert not any(verdict.metered for verdict in await asyncio.gather(*verdicts))
    await store.answer()
    later = ask(queue, "later")
    await eventually(lambda: store.sent)
    await store.answer()
    assert (later.result().metered, store.charged, queue.load.queued) == (True, ["later"], 0)


@pytest.fixture
async def on_redis(tmp_path, clock, redis):
    async with Node(tmp_path, clock.time, redis_url=redis.url, **PATIENT) as node:
        await node.ok("POST", CHECK, check_body())
        yield node


PATIENT = {"store_timeout_ms": 60_000, "metrics_token": "s3cret", "hot_auth_cache_ms": 300_000}


async def remaining(node):
    return (await node.ok("POST", CHECK, check_body(cost=0)))["limits"][0]["remaining"]


@pytest.mark.parametrize("path", [CHECK, f"{CHECK}?asgi"])
async def test_a_check_whose_client_hung_up_is_not_charged(on_redis, redis, monkeypatch, path):
    async def figure(name):
        return samples(await scrape(on_redis))[name]

    monkeypatch.setattr(check_queue, "MAX_COUNTERS_IN_FLIGHT", 1)
    connections, sent = on_redis.server.server_state.connections, asyncio.Event()
    monkeypatch.setattr(CheckQueue, "_tick", lambda *_: None)
    make_ticket = check_queue._Ticket

    def ticket(*fields):
        sent.set()
        return make_ticket(*fields)

    monkeypatch.setattr(check_queue, "_Ticket", ticket)
    redis.freeze()
    first = asyncio.create_task(on_redis.ok("POST", CHECK, check_body()))
    await sent.wait()
    sent.clear()
    before = set(connections)
    async with Wire(on_redis.port) as wire:
        await wire.send(request(on_redis.workspace.secret_key, check_body(), path))
        await sent.wait()
    await eventually(lambda: connections <= before and len(on_redis.server.server_state.tasks) == 0)
    redis.thaw()
    assert (await first)["metered"]
    assert await remaining(on_redis) == 3
    assert await figure("abandoned_checks_total") == 1


async def test_replies_that_are_written_together_keep_their_connections_order(on_redis):
    key, keys = on_redis.workspace.secret_key, [str(uuid.uuid4()) for _ in range(20)]

    async def two_checks(key_id):
        check = request(key, check_body(key_id=key_id))
        async with Wire(on_redis.port) as wire:
            wire.writer.write(check)
            await asyncio.sleep(0)
            answers = [await wire.exchange(check), await wire.receive()]
        return [each.json["limits"][0]["remaining"] for each in answers]

    assert await asyncio.gather(*map(two_checks, keys)) == [[4, 3]] * 20


async def test_after_a_stall_the_checks_of_clients_that_left_are_dropped(node, clock):
    await node.ok("POST", CHECK, check_body())
    connections = node.server.server_state.connections
    (load,) = {id(each._load): each._load for each in connections}.values()
    with socket.create_connection(("127.0.0.1", node.port)) as client:
        await eventually(lambda: len(connections) == 2)
        clock.advance(600)
        while not load.lag_seconds:
            await asyncio.sleep(0)
        load.lag_seconds, lag = 0.5, load.lag_seconds
        client.sendall(request(node.workspace.secret_key, check_body()))
    await eventually(lambda: len(connections) == 1)
    assert lag == pytest.approx(0.5)
    assert await remaining(node) == 4


async def test_readiness_and_metrics_show_shed_checks(on_redis, clock, monkeypatch):
    async def signals():
        return (await on_redis.ok("GET", "/health/ready"))["signals"]

    monkeypatch.setattr(check_queue, "MAX_COUNTERS_IN_FLIGHT", 2)
    monkeypatch.setattr(check_queue, "MAX_QUEUED_CHECKS", 3)
    assert "overload" not in await signals()
    verdicts = (await on_redis.ok("POST", BATCH, {"checks": [check_body()] * 9}))["verdicts"]
    assert [verdict["metered"] for verdict in verdicts] == [True] * 5 + [False] * 4
    shown, figures = await signals(), samples(await scrape(on_redis))
    assert shown["overload"]["shedChecks"] == shown["apiRateLimiter"]["uncountedCalls"] == 4
    assert figures["shed_checks_total"] == figures["uncounted_calls_total"] == 4

    async def is_over():
        clock.advance(300)
        return "overload" not in await signals()

    monkeypatch.setattr("tidegate._server.metrics.load.STALL_SECONDS", 3_600)
    await eventually(is_over)
