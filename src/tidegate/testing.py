"""Keeps an application's tests apart from its real counters, and from each other."""

import inspect
import os
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, Generic, TypeVar, cast
from unittest import TestCase

from tidegate._core.errors import invalid
from tidegate._core.policy import Caller, Policy
from tidegate._counters.clock import now_ms
from tidegate._sdk import backend
from tidegate._sdk.enforcement.middleware import read_policy
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.under_test import FixedCaller
from tidegate._sdk.stand_ins import Clock, StandIn

__all__ = ["Clock", "disabled", "isolated"]

_GivenCaller = Caller | Callable[[Request], Caller | Awaitable[Caller | None] | None] | None
_Entered = TypeVar("_Entered")
_Test = TypeVar("_Test", bound=Callable[..., Any])


def isolated(
    *, caller: _GivenCaller = None, policy: Policy | str | os.PathLike[str] | None = None
) -> "_Block[Clock]":
    """Makes every gate in the process count in one fresh memory store, on a clock that you move.

    Use it in a `with` statement, which gives the clock, or on a test or a `TestCase` class.
    `caller` stands in for key verification and `identify`, and may be a function of the request.
    `policy` replaces the middleware's, or its server's.
    """
    return _Block(partial(StandIn, identify=_identify(caller), policy=read_policy(policy)), Clock)


def disabled(*, caller: _GivenCaller = None) -> "_Block[None]":
    """Lets every request and check pass, and lets a throttled view be called directly.

    It is used as `isolated` is, and takes the same `caller`.
    """
    return _Block(partial(StandIn, is_disabled=True, identify=_identify(caller)), lambda _: None)


def _identify(caller: _GivenCaller) -> Callable[[Request], Any] | None:
    if isinstance(caller, Caller):
        return FixedCaller(caller)
    if caller is not None and not callable(caller):
        raise invalid("caller", "must be a Caller, or a function from a request to one")
    return caller


class _Block(Generic[_Entered]):
    """A context manager and a decorator. Each time that it is entered, it starts afresh."""

    def __init__(
        self, make: Callable[[int], StandIn], present: Callable[[StandIn], _Entered]
    ) -> None:
        self._make, self._present = make, present
        self._entered: list[StandIn] = []

    def __enter__(self) -> _Entered:
        stand_in = self._make(now_ms())
        self._entered.append(stand_in)
        backend.add_stand_in(stand_in)
        return self._present(stand_in)

    def __exit__(self, *exc_info: object) -> None:
        backend.remove_stand_in(self._entered.pop())

    def __call__(self, test: _Test) -> _Test:
        if not inspect.isclass(test):
            return cast(_Test, self._around(test))
        if not issubclass(test, TestCase):
            problem = "is not a unittest.TestCase; decorate its methods, or use a fixture"
            raise invalid(test.__name__, problem)
        # A runner calls `run` once for each test, and it includes `setUp` and `tearDown`.
        # A subclass's block replaces its base's.
        run = getattr(test.run, "_without_block", test.run)
        test.run = self._around(run)  # type: ignore[method-assign]
        vars(test.run)["_without_block"] = run
        return cast(_Test, test)

    def _around(self, test: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return test(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await test(*args, **kwargs)

        return wraps(test)(call_async if inspect.iscoroutinefunction(test) else call)
