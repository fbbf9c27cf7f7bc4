"""Contenders that call an ASGI application directly, with no server between.

Release 0.1 imports this module too, so it uses only the public API.
"""

import asyncio
import json
from contextlib import contextmanager
from itertools import count, cycle
from time import perf_counter, process_time

from benchmarks.harness.rounds import RATE, InvalidRun
from benchmarks.peers import limited_apps
from benchmarks.workload import KEYS, subjects

ADDED = "µs added"
PASS_CPU, REFUSAL_CPU, REFUSAL_TO_PASS = "CPU µs a pass", "CPU µs a 429", "429 / pass"
REQUESTS_PER_TURN = 200


def scopes(routes=1):
    """No path repeats, so remembering a path's route is no help."""
    for number, (key, tenant) in zip(count(), cycle(subjects(KEYS))):
        yield {
            "type": "http",
            "method": "GET",
            "path": f"/r{number % routes}/{number}",
            "query_string": b"",
            "client": ("127.0.0.1", 4711),
            "headers": [
                (b"host", b"127.0.0.1"),
                (b"x-key-id", key.encode()),
                (b"x-tenant-id", tenant.encode()),
            ],
        }


async def time_turn(app, requests, *, limited=True, clock=perf_counter):
    """Return the seconds that one turn of requests takes. All of them must pass."""
    elapsed, sent = await _call_turn(app, requests, clock)
    for head in sent[::2]:
        if head["status"] != 200 or (b"x-ratelimit-limit" in dict(head["headers"])) != limited:
            raise InvalidRun(f"a request was refused or not limited: {head}")
    return elapsed


@contextmanager
def added_time(make_app, routes=1):
    """Measure how much longer `make_app("memory://")` takes than the bare application."""
    app = make_app("memory://")
    bare, requests, bare_requests = limited_apps.bare(), scopes(routes), scopes(routes)

    async def measure(seconds):
        calls, limited, unlimited = 0, 0.0, 0.0
        while limited + unlimited < seconds:
            limited += await time_turn(app, requests)
            unlimited += await time_turn(bare, bare_requests, limited=False)
            calls += REQUESTS_PER_TURN
        return {RATE: calls / limited, ADDED: (limited - unlimited) / calls * 1e6}

    with asyncio.Runner() as runner:
        for _ in range(KEYS // REQUESTS_PER_TURN):
            runner.run(time_turn(app, requests))
        yield lambda seconds: runner.run(measure(seconds))


@contextmanager
def refusals_and_passes():
    """Compare the CPU time of a 429 with a pass's. Both clear the address limit first."""
    generous = limited_apps.trivial_with_tidegate(limited_apps.PER_HOUR)
    spent = limited_apps.trivial_with_tidegate("1/hour")
    passes, refusals = scopes(), scopes()

    async def measure(seconds):
        calls, passing, refusing = 0, 0.0, 0.0
        while passing + refusing < seconds or not (passing and refusing):
            passing += await time_turn(generous, passes, clock=process_time)
            refusing += await _time_refusals(spent, refusals)
            calls += REQUESTS_PER_TURN
        return {
            PASS_CPU: passing / calls * 1e6,
            REFUSAL_CPU: refusing / calls * 1e6,
            REFUSAL_TO_PASS: refusing / passing,
        }

    with asyncio.Runner() as runner:
        for _ in range(KEYS // REQUESTS_PER_TURN):
            runner.run(time_turn(generous, passes))
            runner.run(_call_turn(spent, refusals, process_time))  # This spends each key's limit.
        yield lambda seconds: runner.run(measure(seconds))


async def _time_refusals(app, requests):
    elapsed, sent = await _call_turn(app, requests, process_time)
    for head, body in zip(sent[::2], sent[1::2], strict=True):
        if head["status"] != 429 or _refusing_scope(body) not in ("key", "tenant"):
            raise InvalidRun(f"a request was not refused by its caller's limit: {head} {body}")
    return elapsed


def _refusing_scope(body):
    return json.loads(body["body"])["details"]["scope"]


async def _call_turn(app, requests, clock):
    """Return the seconds that one turn of requests takes, and the messages that were sent."""
    turn, sent = [next(requests) for _ in range(REQUESTS_PER_TURN)], []

    async def send(message):
        sent.append(message)

    start = clock()
    for scope in turn:
        await app(scope, None, send)
    elapsed = clock() - start
    if len(sent) != 2 * len(turn):
        raise InvalidRun(f"{len(turn)} requests were answered with {len(sent)} messages")
    return elapsed, sent
