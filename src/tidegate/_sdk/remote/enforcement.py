"""Gives the middleware a server's policy and API keys, and reports usage to that server."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

from tidegate._core.api_keys import api_key_digests
from tidegate._core.errors import TidegateError
from tidegate._core.operations import Operation, Result
from tidegate._core.policy import Policy, Route
from tidegate._counters.failover import Failover
from tidegate._counters.store import Runner, Waiter
from tidegate._sdk.backend import stand_ins
from tidegate._sdk.enforcement.api_keys import identity_of, presented_client, presented_key
from tidegate._sdk.enforcement.compiled_policy import refuse_unfit
from tidegate._sdk.enforcement.enforcer import UNKNOWN_POLICY
from tidegate._sdk.enforcement.identity import Identify, Identity
from tidegate._sdk.enforcement.outcome import Outcome
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.steps import Steps, run_async, run_blocking
from tidegate._sdk.hosting import must_leave_no_threads
from tidegate._sdk.remote.external_ids import ExternalIds
from tidegate._sdk.remote.store import RemoteStore

_NOT_LOADED = "the policy feed has not loaded"
_REFUSED = "The rate limiter is set up wrongly. The application's log has the cause."

logger = logging.getLogger("tidegate")


class ServerSide:
    """Enforces against a server. It follows the feed unless the application has its own policy."""

    def __init__(self, store: RemoteStore, namespace: str, policy: Policy | None, api_keys: bool):
        self._store = store
        self._namespace = namespace
        self._api_keys = api_keys
        self._own_policy = policy
        self._feed = store.feed(with_keys=api_keys)
        self._without_policy = _Unmetered(store.failover)
        self._throttled: tuple[Route, ...] = ()
        self._judged: Policy | None = None
        # Inside a test's block, the feed is read only if a request needs it.
        if policy is None and not (must_leave_no_threads() or stand_ins):
            self._feed.start()

    def watch(self, throttled: Iterable[Route]) -> None:
        """Logs each of these that a policy from the feed leaves no room for."""
        self._throttled = tuple(dict.fromkeys((*self._throttled, *throttled)))
        self._judged = None

    def policy(self) -> Policy:
        if self._own_policy is not None:
            return self._own_policy
        # Even with a feed loaded: the keys of a deleted project must not go on passing.
        if self._feed.config_error is not None:
            raise TidegateError("INTERNAL", _REFUSED)
        if (view := self._feed.replica.view) is not None:
            if view.policy is not self._judged:
                self._judge_throttles(view.policy)
            return view.policy
        if self._api_keys:
            message = "API keys can't be verified yet. Try again shortly."
            raise TidegateError("LIMITER_UNAVAILABLE", message, headers={"Retry-After": "1"})
        return UNKNOWN_POLICY

    def identifying(self, identify: Identify | None) -> Identify | None:
        """Returns what finds a request's caller: its API key, or else the vendor's function."""
        if self._api_keys:
            return self.identify
        clock = self._store.failover.time.now_ms
        return (
            identify and ExternalIds(identify, self._feed, self._store.project.env, clock).identify
        )

    def identify(self, request: Request) -> Identity | None:
        view, headers = self._feed.replica.view, request.headers
        assert view is not None, "`policy` refuses every request until then"
        digests = api_key_digests(presented_key(headers), self._store.project.env)
        now_ms = self._store.failover.time.now_ms()
        judgement = view.judge(digests, presented_client(headers), now_ms)
        return identity_of(request, judgement, self._store.project.env)

    def record(self, outcome: Outcome) -> None:
        if self._own_policy is not None and not outcome.has_quotas:
            outcome.quotas_charged = False  # The server's policy may have some for this tenant.
        self._store.reporter.record(self._namespace, outcome)

    def run_blocking(self, steps: Steps, body_exceeds: Callable[[int], bool]) -> Outcome:
        if self._own_policy is None and not self._feed.is_current():
            self._feed.settle()
        try:
            return run_blocking(steps, self._runner(), body_exceeds)
        except TidegateError:  # The vendor's error, which must not read as the caller's 401.
            return Outcome(refusal=TidegateError("INTERNAL", _REFUSED))

    async def run_async(
        self, steps: Steps, body_exceeds: Callable[[int], Awaitable[bool]]
    ) -> Outcome:
        if self._own_policy is None and not self._feed.is_current():
            await self._feed.settle_async()
        try:
            return await run_async(steps, self._runner(), body_exceeds)
        except TidegateError:
            return Outcome(refusal=TidegateError("INTERNAL", _REFUSED))

    async def shut_down(self) -> None:
        await asyncio.to_thread(self._store.reporter.close)

    def _judge_throttles(self, policy: Policy) -> None:
        # Raising would let one edit of the policy stop every route, or the next start-up.
        self._judged = policy
        for route in self._throttled:
            try:
                refuse_unfit(policy, [route])
            except TidegateError as error:
                logger.error(
                    "The server's policy leaves no room for a @throttle. Until either has fewer "
                    "limits, its route is checked in parts, and not all or nothing. Cause: %s.",
                    error.message,
                )

    def _runner(self) -> Runner:
        has_policy = self._own_policy or self._api_keys or self._feed.replica.view
        return self._store if has_policy else self._without_policy


class _Unmetered:
    """Lets `on_failure` answer until the project's policy is known, so no wrong limit does."""

    def __init__(self, failover: Failover) -> None:
        self._failover = failover

    def run(self, operation: Operation) -> Result:
        return self._failover.unmetered(operation, _NOT_LOADED)

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        waiter.set_result(self.run(operation))
