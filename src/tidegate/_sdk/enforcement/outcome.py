"""What the middleware decided about a request, and what it corrects when the response ends."""

import asyncio
import logging
from collections.abc import Callable, Generator
from typing import Any

import msgspec

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.operations import Operation, Result
from tidegate._core.policy import Caller, Policy
from tidegate._core.refusals import refusal
from tidegate._core.units import NO_AMOUNTS, Amounts, read_amounts
from tidegate._core.verdict import Verdict, verdict_of
from tidegate._sdk.backend import Backend
from tidegate._sdk.enforcement.compiled_policy import CompiledRoute
from tidegate._sdk.leases import OpenReservation

logger = logging.getLogger("tidegate")


class Denial(msgspec.Struct, frozen=True, gc=False):
    """A refusal by the outcome's result. It is cheaper than the error that it stands for."""

    scope: str | None = None
    """Replaces the refusing limit's own scope in the error."""


class ReserveRefused(TidegateError):
    """Raised in a handler whose `reserve` does not fit. The middleware sends it to the caller."""


class _Done:
    """Lets the result of a call that has already blocked be awaited all the same."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Outcome(msgspec.Struct):
    """What the middleware decided about a request.

    A handler finds it as `request.state.tidegate` in FastAPI, `request.environ["tidegate"]` in
    Flask and `request.tidegate` in Django.
    """

    caller: Caller | None = None
    """Who the request is from. It is None if the request is anonymous."""
    result: Result | None = None
    """The check that the response's headers describe. None if no limit applied."""
    refusal: TidegateError | Denial | None = None
    route: str | None = None
    """The request's entry in the policy or from `@throttle`, such as `POST /exports/{id}`."""
    cost: int = 1
    counts: bool = False
    """False for a preflight, on an exempt route, and if `is_exempt`."""
    is_exempt: bool = False
    """Whether `exempt_when` has let the request go uncounted."""
    amounts: Amounts = NO_AMOUNTS
    shadow_denied_by: tuple[str, ...] = ()
    """The shadow limits, of the address or of the caller, that would have refused the request."""
    not_enforced: tuple[str, ...] = ()
    """What forward-auth skipped, because it can't see the response."""
    has_quotas: bool = False
    quotas_charged: bool = True
    """False if the caller's check was unmetered, so that its quotas must count it later."""
    policy: Policy | None = None
    settlement: "Settlement | None" = None
    """None if nothing can change after the decision."""

    def __repr__(self) -> str:
        return f"Outcome(caller={self.caller!r}, route={self.route!r}, verdict={self.verdict!r})"

    @property
    def verdict(self) -> Verdict | None:
        """The verdict that the response's headers describe. None if no limit applied."""
        return None if self.result is None else verdict_of(self.result)

    def reserve(self, amounts: Amounts) -> Any:
        """Replaces or adds the request's estimates. Await it in an async handler.

        If they don't fit it raises. Before the response has started, the caller then gets the 429,
        and the request costs nothing unless something was already settled.
        """
        amounts, settlement = self._declared(amounts), self.settlement
        if settlement is None or not settlement.is_open("reserve"):
            return _Done()
        if _running_loop() and not settlement.always_blocks:
            return settlement.reserve_async(self, amounts)
        settlement.reserve(self, amounts)
        return _Done()

    def settle(self, amounts: Amounts) -> None:
        """Says what the request really used. It does no I/O, and is sent when the response ends."""
        amounts = self._declared(amounts)
        if self.settlement is not None and self.settlement.is_open("settle"):
            self.settlement.settle(self, amounts)

    def _declared(self, given: Amounts) -> Amounts:
        amounts = read_amounts(given)
        # An unmetered request may have been decided before the server's policy had loaded.
        if self.policy is not None and (self.result is None or self.result.metered):
            for unit in amounts:
                if problem := self.policy._unit_problem([unit]):
                    raise invalid(f"amounts.{unit}", problem)
        return amounts


class Settlement(msgspec.Struct, eq=False):
    """Holds one request's reservations until its response ends.

    An adapter sets `status` when the response starts and `is_disconnected` if the client goes, and
    then calls one of the `end` methods. Only the first such call does anything.
    """

    _backend: Backend
    _route: CompiledRoute
    _on_end: Callable[[Outcome], None] | None
    status: int | None = None
    is_disconnected: bool = False
    has_ended: bool = False
    always_blocks: bool = False
    has_work: bool = False
    """While this is false, ending sends nothing to the store."""
    needs_disconnects: bool = False
    """Whether it matters if the client goes, which frees slots and forfeits refunds."""
    refunds_refusal: bool = False
    """Whether the enforcer's refusal gives back earlier charges, apart from the address's."""
    _check: tuple[Operation, Result | None] | None = None
    _of_address: tuple[OpenReservation, ...] = ()
    _of_caller: tuple[OpenReservation, ...] = ()
    refused: ReserveRefused | None = None
    """Set while the handler's latest `reserve` stands refused, and can still be the response."""
    _refusing_result: Result | None = None
    _settled: Amounts = NO_AMOUNTS
    _has_settled: bool = False

    def follow(self, route: CompiledRoute) -> None:
        """Takes the route whose refunds apply. A throttle's functions may add to the first one."""
        self._route = route
        if route.refund_on:
            self.has_work = self.needs_disconnects = True

    def open(self, first: Operation, *, of_address: bool) -> OpenReservation:
        reservation = OpenReservation(self._backend.leases, self._backend.store, first)
        if of_address:
            self._of_address += (reservation,)
        else:
            self._of_caller += (reservation,)
        if first.hold is not None:
            self.has_work = self.needs_disconnects = True
        return reservation

    def note_check(self, check: Operation, result: Result | None) -> None:
        """Takes the caller's plain check, which is opened only if it is ever corrected."""
        self._check = check, result

    def _callers(self) -> tuple[OpenReservation, ...]:
        if self._check is not None:
            (check, result), self._check = self._check, None
            reservation = self.open(check, of_address=False)
            if result is not None:
                reservation.start(result)
        return self._of_caller

    def is_open(self, method: str) -> bool:
        if self.has_ended:
            self._warn_once(
                method, "%s was called after the response to %s had ended, and is ignored."
            )
        return not self.has_ended

    def reserve(self, outcome: Outcome, amounts: Amounts) -> None:
        for reservation in self._limiting(amounts):
            self._note_amendment(outcome, reservation.amend(amounts))
        self._note_estimates(outcome, amounts)

    async def reserve_async(self, outcome: Outcome, amounts: Amounts) -> None:
        for reservation in self._limiting(amounts):
            self._note_amendment(outcome, await reservation.amend_async(amounts))
        self._note_estimates(outcome, amounts)

    def settle(self, outcome: Outcome, amounts: Amounts) -> None:
        self._settled = {**self._settled, **amounts}
        self._has_settled = self.has_work = True
        for unit in amounts.keys() - outcome.amounts.keys():
            self._warn_once(
                unit,
                "%s was settled on %s but not reserved, so the route can never be refused for it. "
                "Give the route `amounts`, or call `reserve`.",
            )

    def hides_refusal(self, status: int) -> bool:
        """Says whether a framework has answered the refusal as it does any unhandled exception."""
        return self.refused is not None and status == 500

    def release_slots(self) -> None:
        """Frees the slots from the running loop. The amounts can still be settled."""
        for reservation in (*self._of_address, *self._of_caller):
            reservation.send_soon(reservation.release())

    def end(self, outcome: Outcome) -> None:
        """Ends the reservations: blocking, unless this thread runs an event loop."""
        for reservation, ending in self._endings(outcome):
            has_loop = _running_loop() and not self.always_blocks
            (reservation.send_soon if has_loop else reservation.send)(ending)

    async def end_async(self, outcome: Outcome) -> None:
        for sent in [each.send_soon(ending) for each, ending in self._endings(outcome)]:
            await sent

    def _limiting(self, amounts: Amounts) -> list[OpenReservation]:
        self.refused, self.has_work = None, True
        return [e for e in self._callers() if e.first.limits.variant(tuple(amounts)).units]

    def _note_estimates(self, outcome: Outcome, amounts: Amounts) -> None:
        outcome.amounts = {**outcome.amounts, **amounts}
        self._settled = {unit: n for unit, n in self._settled.items() if unit not in amounts}

    def _note_amendment(self, outcome: Outcome, result: Result) -> None:
        shadows = outcome.shadow_denied_by + result.shadow_denied_by
        outcome.shadow_denied_by = tuple(dict.fromkeys(shadows))
        if not result.allowed:
            error = refusal(result)
            refused = ReserveRefused(
                error.code, error.message, error.details, headers=error.headers
            )
            if self.status is None:
                self.refused, self._refusing_result = refused, result
            raise refused

    def _endings(self, outcome: Outcome) -> list[tuple[OpenReservation, Operation]]:
        if self.has_ended:
            return []
        self.has_ended = True
        is_undone = self.refunds_refusal and outcome.refusal is not None
        endings = self._corrections(outcome, is_undone) if self.has_work or is_undone else []
        if (
            self._route.own_units
            and (self.status or 400) < 400
            and self.status not in self._route.refund_on
        ):
            for unit in self._route.own_units - outcome.amounts.keys():
                self._warn_once(unit, "A limit on %s is idle on %s, which gave no amount of it.")
        if self._on_end is not None:
            self._on_end(outcome)
        return endings

    def _corrections(
        self, outcome: Outcome, is_undone: bool
    ) -> list[tuple[OpenReservation, Operation]]:
        is_refunded = self.status in self._route.refund_on and not self.is_disconnected
        is_refused = self.refused is not None and self.status in (None, self.refused.status)
        if is_refused:
            outcome.result, outcome.refusal = self._refusing_result, Denial()
        endings = [(each, self._address_ending(each, is_refunded)) for each in self._of_address]
        # Work that was done is paid for.
        if is_refunded or is_undone or (is_refused and not self._has_settled):
            endings += [(each, each.ending("cancel")) for each in self._callers()]
            outcome.cost, outcome.amounts = 0, NO_AMOUNTS
        else:
            changed = {u: n for u, n in self._settled.items() if n != outcome.amounts.get(u)}
            endings += [(each, each.ending("settle", changed)) for each in self._callers()]
            if changed:
                outcome.amounts = {**outcome.amounts, **changed}
        self.refused = None  # Its traceback refers back to the request.
        return [(reservation, ending) for reservation, ending in endings if ending is not None]

    def _address_ending(self, reservation: OpenReservation, is_refunded: bool) -> Operation | None:
        if not is_refunded:
            return reservation.ending("settle")
        # The default address limit is never given back, but its slots are.
        own, given = self._route.own_address_limits, reservation.first.limits.given
        only = tuple(limit for limit in given if limit in own or limit.algorithm == "concurrent")
        return reservation.ending("cancel", only=only)

    def _warn_once(self, subject: str, message: str) -> None:
        route = self._route
        if (subject, message) not in route.warnings:
            route.warnings.add((subject, message))
            logger.warning(message, subject, route.name or "a route with no entry in the policy")


def _running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
