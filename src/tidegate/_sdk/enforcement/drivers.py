"""Does the I/O that an enforcer's steps ask for, blocking or on an event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from tidegate._core.errors import TidegateError
from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._counters.memory import MemoryStore
from tidegate._counters.store import Waiter
from tidegate._sdk.enforcement.enforcer import Outcome, Steps


class Checker(Protocol):
    """The part of a store that decides."""

    def check(self, terms: Terms, space: str, tenant: str | None, key: str | None) -> Verdict: ...

    def submit(
        self, terms: Terms, space: str, tenant: str | None, key: str | None, waiter: Waiter
    ) -> None: ...


def run_blocking(steps: Steps, store: Checker, body_exceeds: Callable[[int], bool]) -> Outcome:
    try:
        step = next(steps)
        while True:
            if isinstance(step, tuple):
                step = steps.send(store.check(*step))
            elif isinstance(step, int):
                step = steps.send(body_exceeds(step))
            else:
                step = _resume(steps, asyncio.run(_result_or_refusal(step)))
    except StopIteration as end:
        outcome: Outcome = end.value
        return outcome


async def run_async(
    steps: Steps, store: Checker, body_exceeds: Callable[[int], Awaitable[bool]]
) -> Outcome:
    answers_at_once = type(store) is MemoryStore
    try:
        step = next(steps)
        while True:
            if isinstance(step, tuple):
                if answers_at_once:
                    step = steps.send(store.check(*step))
                    continue
                verdict = asyncio.get_running_loop().create_future()
                store.submit(*step, verdict)
                step = steps.send(await verdict)
            elif isinstance(step, int):
                step = steps.send(await body_exceeds(step))
            else:
                step = _resume(steps, await _result_or_refusal(step))
    except StopIteration as end:
        outcome: Outcome = end.value
        return outcome


async def _result_or_refusal(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except TidegateError as error:
        return error


def _resume(steps: Steps, result: Any) -> Any:
    return steps.throw(result) if isinstance(result, TidegateError) else steps.send(result)
