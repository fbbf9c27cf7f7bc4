"""Carries out the enforcer's steps from the store's callbacks, and records the request in usage."""

import asyncio
import logging
from functools import lru_cache

from msgspec.structs import replace

from tidegate._core.api_keys import API_KEY_PREFIXES, Digests, api_key_digests
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.operations import Hold, Operation, Result, compile_limits
from tidegate._core.policy.raw_paths import raw_path
from tidegate._core.project_view import ProjectView
from tidegate._core.subjects import project_namespace
from tidegate._core.units import NO_AMOUNTS
from tidegate._core.usage import MAX_ROUTE_LENGTH
from tidegate._counters.clock import Clock
from tidegate._counters.store import Store
from tidegate._sdk.enforcement.api_keys import presented_client
from tidegate._sdk.enforcement.outcome import Outcome
from tidegate._sdk.enforcement.request import AsgiHeaders, Request
from tidegate._sdk.enforcement.usage import add_to_usage
from tidegate._server.hot.authorize.adjusting import Adjusting
from tidegate._server.hot.authorize.enforcing import ClientEnforcer, Exchange, LeftToClient
from tidegate._server.hot.authorize.parts import Facts, new_hold, read_parts
from tidegate._server.hot.authorize.shapes import MAX_ADDRESS_LENGTH, Asker, Change, Question
from tidegate._server.hot.key_cache import MAX_CACHED_PROJECTS, KeyCache
from tidegate._server.hot.lanes import LaneWaiter
from tidegate._server.hot.verify import Tallies

_NO_LIMITS = compile_limits((), True, False)
_ANONYMOUS = "anonymous"

logger = logging.getLogger("tidegate")


class Authorizer:
    def __init__(self, keys: KeyCache, store: Store, tallies: Tallies, clock: Clock) -> None:
        self.keys, self.store, self.tallies, self.clock = keys, store, tallies, clock
        self.enforcer = lru_cache(MAX_CACHED_PROJECTS * len(API_KEY_PREFIXES))(ClientEnforcer)

    def decide_now(self, asker: Asker, question: Question, waiter: LaneWaiter) -> None:
        """Gives the waiter a `Decision`. If this raises, as NotCached does, nothing has run."""
        digests = api_key_digests(question.key or "", asker.env)
        view = self.keys.view_now(asker.workspace_id, asker.project_id, digests)
        Decision(self, asker, question, digests, view, waiter).advance(None)

    async def decide(self, asker: Asker, question: Question, waiter: LaneWaiter) -> None:
        """Does as `decide_now` does, but may wait for the database first."""
        digests = api_key_digests(question.key or "", asker.env)
        view = await self.keys.view(asker.workspace_id, asker.project_id, digests)
        Decision(self, asker, question, digests, view, waiter).advance(None)

    def change(self, workspace_id: str, change: Change, waiter: LaneWaiter) -> None:
        """Gives the waiter a `Result`. If this raises, nothing has happened."""
        parts = read_parts(workspace_id, change.reservation)
        Adjusting(self.store, self.tallies, workspace_id, parts, change, waiter).start()


class Decision(Exchange):
    """One request on its way through the enforcer. It is the store's waiter for each step."""

    metered = True
    reserves: tuple[Operation, ...] = ()
    """Those that the store holds. The caller's come last."""
    local_checks: tuple[Operation, ...] = ()
    """Those that an SDK counts by itself when it repeats this pass in an outage."""
    _is_decided = False

    def __init__(
        self,
        authorizer: Authorizer,
        asker: Asker,
        question: Question,
        digests: Digests,
        view: ProjectView,
        waiter: LaneWaiter,
    ) -> None:
        for unit in question.amounts or ():
            if problem := view.policy._unit_problem([unit]):
                raise invalid(f"amounts.{unit}", problem)
        self.asker, self.digests, self.at_ms = asker, digests, authorizer.clock()
        self.amounts, self.always_settles = question.amounts, asker.on_failure is not None
        self._authorizer, self._waiter = authorizer, waiter
        self._namespace = project_namespace(asker.workspace_id, asker.project_id, asker.env)
        request = _request(question, self)
        client = presented_client(request.headers) if question.client_id else None
        self.judgement = view.judge(digests, client, self.at_ms)
        enforcer = authorizer.enforcer(self._namespace, asker.env)
        enforcer.policy = view.policy
        self._steps = enforcer.steps(request)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._waiter.get_loop()

    def done(self) -> bool:
        """Once a part is held, the request is decided to its end, so that the part is released."""
        return not self.reserves and self._waiter.done()

    def set_result(self, result: Result) -> None:
        if result.adjustment is not None:
            self.reserves += (result.operation,)
        if not result.metered and result.operation.kind != "peek":
            self.metered = False
        if self._is_decided:
            self._finish()
        else:
            self.advance(result)

    def advance(self, result: Result | None) -> None:
        try:
            step = self._steps.send(result)
            assert isinstance(step, Operation), "It has no body to measure, or caller to await."
            operation = self._prepared(step)
        except StopIteration as end:
            self.outcome = end.value
        except Exception:  # Raising would lose the results that the store has for other requests.
            logger.exception("Authorizing a request failed unexpectedly.")
            self.outcome = Outcome(refusal=TidegateError("INTERNAL"))
        else:
            return self._authorizer.store.submit(operation, self)
        self._is_decided = True
        settlement = self.outcome.settlement
        if settlement is None or self.outcome.refusal or not self.metered or self._holds_caller():
            return self._finish()
        # Nothing of the caller's is held yet. A record is what lets the request end only once.
        assert isinstance(settlement, LeftToClient)
        check = settlement.unsent_check or Operation(
            "check", _NO_LIMITS, self._namespace, None, _ANONYMOUS, 1
        )
        # A free route's limits on requests only supply headers, and a reserve can't be a peek.
        check = replace(check, limits=check.limits.variant((), "requests"), cost=1)
        return self._authorizer.store.submit(self._reserve(check), self)

    def is_of_caller(self, operation: Operation) -> bool:
        return operation.namespace == self._namespace

    def _holds_caller(self) -> bool:
        return bool(self.reserves) and self.is_of_caller(self.reserves[-1])

    def _prepared(self, step: Operation) -> Operation:
        if step.kind == "peek":
            return step
        if step.on_failure is None and self.asker.on_failure is not None:
            step = replace(step, on_failure=self.asker.on_failure)
        if step.on_failure == "local" and self.always_settles:
            self.local_checks += (step,)
        if self.is_of_caller(step):
            if self.outcome.settlement is not None:
                return self._reserve(step)
            return replace(step, amounts=self.outcome.amounts) if self.amounts else step
        route = self.route
        assert route is not None
        if step.limits.has_slots or (route.refund_on and route.own_address_limits):
            # The default address limit is never given back, but its slots are.
            own, given = route.own_address_limits, step.limits.given
            refundable = [e.id for e in given if e in own or e.algorithm == "concurrent"]
            return self._held(step, refundable, None, "", 0, {})
        return step

    def _reserve(self, check: Operation) -> Operation:
        outcome = self.outcome
        key_id = None if outcome.caller is None else outcome.caller.key
        route = (outcome.route or "")[:MAX_ROUTE_LENGTH]
        check = replace(check, amounts=outcome.amounts)
        return self._held(check, None, key_id, route, outcome.cost, dict(outcome.amounts))

    def _held(
        self,
        check: Operation,
        refundable: list[str] | None,
        key_id: str | None,
        route: str,
        cost: int,
        amounts: dict[str, int],
    ) -> Operation:
        asker = self.asker
        where = asker.project_id, asker.env, check.tenant, check.key, check.on_failure, refundable
        facts = Facts(*where, self.at_ms, key_id, route, cost, amounts, check.billing)
        return replace(check, kind="reserve", hold=new_hold(check.limits, facts, asker.lease_ms))

    def _finish(self) -> None:
        authorizer, asker, outcome = self._authorizer, self.asker, self.outcome
        if outcome.counts:
            caller = outcome.caller
            tally = authorizer.tallies(asker.workspace_id, asker.project_id, asker.env)
            tenant_id, key_id = (caller.tenant, caller.key) if caller else (None, None)
            add_to_usage(tally, outcome, self.at_ms, tenant_id, key_id)
        is_abandoned = self._waiter.done()
        if self.reserves and (is_abandoned or outcome.refusal or not self._holds_caller()):
            self._release()
        if not is_abandoned:
            self._waiter.set_result(self)

    def _release(self) -> None:
        """Ends at their estimates the parts that no client will end."""
        reserves, self.reserves = self.reserves, ()
        for reserve in reserves:
            assert reserve.hold is not None
            limits, hold = reserve.limits.for_kind("settle", ()), Hold(reserve.hold.id)
            ending = replace(reserve, kind="settle", limits=limits, amounts=NO_AMOUNTS, hold=hold)
            self._authorizer.store.submit(ending, self.get_loop().create_future())


def _request(question: Question, exchange: Exchange) -> Request:
    pairs = [(b"x-api-key", (question.key or "").encode())]
    if question.client_id:
        pairs.append((b"x-client-id", question.client_id.encode()))
    address = (question.client_ip or "")[:MAX_ADDRESS_LENGTH].strip()
    method, path = question.method.upper(), raw_path(question.path)
    return Request(method, path, AsgiHeaders(pairs), address, exchange)
