"""Defines the steps that the enforcer yields in place of doing I/O, and carries them out."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import msgspec

from tidegate._core.errors import TidegateError
from tidegate._core.operations import Operation
from tidegate._counters.memory import MemoryStore
from tidegate._counters.store import Runner, run_soon
from tidegate._sdk.enforcement.outcome import Outcome


class MeasureBody(msgspec.Struct, frozen=True, gc=False):
    """A step that asks whether the body is longer than this. The handler must still get it."""

    most_bytes: int


class Await(msgspec.Struct, frozen=True):
    """A step that asks for an async function's result, or for the TidegateError that it raised."""

    awaitable: Awaitable[Any]


Step = Operation | MeasureBody | Await
"""An `Operation` is answered with its `Result`."""
Steps = Generator[Step, Any, Outcome]


def run_blocking(steps: Steps, store: Runner, body_exceeds: Callable[[int], bool]) -> Outcome:
    """Carries out the enforcer's steps in this thread."""
    try:
        step = next(steps)
        while True:
            if isinstance(step, Operation):
                step = steps.send(store.run(step))
            elif isinstance(step, MeasureBody):
                step = steps.send(body_exceeds(step.most_bytes))
            else:
                step = steps.send(asyncio.run(_result_or_refusal(step)))
    except StopIteration as end:
        outcome: Outcome = end.value
        return outcome
    except BaseException:
        steps.close()  # This ends any reservation that the steps have made.
        raise


async def run_async(
    steps: Steps, store: Runner, body_exceeds: Callable[[int], Awaitable[bool]]
) -> Outcome:
    """Carries out the enforcer's steps on the running event loop."""
    never_blocks = type(store) is MemoryStore
    try:
        step = next(steps)
        while True:
            if isinstance(step, Operation):
                step = steps.send(store.run(step) if never_blocks else await run_soon(store, step))
            elif isinstance(step, MeasureBody):
                step = steps.send(await body_exceeds(step.most_bytes))
            else:
                step = steps.send(await _result_or_refusal(step))
    except StopIteration as end:
        outcome: Outcome = end.value
        return outcome
    except BaseException:
        steps.close()  # This ends any reservation that the steps have made.
        raise


async def _result_or_refusal(step: Await) -> Any:
    try:
        return await step.awaitable
    except TidegateError as error:
        return error
