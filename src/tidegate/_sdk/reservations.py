"""The reservations that a gate's `reserve` gives to an application."""

import logging
from collections.abc import Coroutine, Generator
from functools import lru_cache
from typing import Any, Self

from tidegate._core.operations import Result
from tidegate._core.units import NO_AMOUNTS, Amounts, read_amounts
from tidegate._core.verdict import Verdict, verdict_of
from tidegate._sdk.leases import OpenReservation

logger = logging.getLogger("tidegate")


class _BaseReservation:
    __slots__ = ("_open", "_result")

    def __init__(self, reservation: OpenReservation, result: Result) -> None:
        reservation.start(result)
        self._open, self._result = reservation, result

    @property
    def verdict(self) -> Verdict:
        """The verdict on the call to `reserve`, which says why if it was denied."""
        return verdict_of(self._result)

    def __bool__(self) -> bool:
        return self._result.allowed

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.verdict!r})"

    def _read(self, given: Amounts) -> Amounts:
        amounts, first = read_amounts(given), self._open.first
        for unit in amounts:
            if unit not in first.amounts and unit not in first.limits.missing_units:
                _warn_once_of(unit)  # It may be a typo.
        return amounts

    def _too_late(self) -> Verdict:
        """Returns the denial of an amend, for a reservation that was denied or has ended."""
        first = self._result
        now = self._open.store.failover.time.now_ms()
        return verdict_of(Result(first.operation, False, first.metered, now) if self else first)


class Reservation(_BaseReservation):
    """A check that can be corrected later. It is truthy if it was allowed.

    It holds its slots until it is settled or cancelled. Leaving its `with` block settles it at its
    estimates. Only the first ending counts, and a failed store makes none of them raise.
    """

    __slots__ = ()

    def amend(self, amounts: Amounts) -> Verdict:
        """Replaces or adds estimates, if they fit. A denial changes nothing."""
        amounts = self._read(amounts)
        return self._too_late() if self._open.has_ended else verdict_of(self._open.amend(amounts))

    def settle(self, amounts: Amounts | None = None) -> bool:
        """Frees the slots, and replaces the estimates of these units with what was really used.

        An amount above its estimate is charged in full, even past the limit. Returns whether the
        store applied it.
        """
        used = NO_AMOUNTS if amounts is None else self._read(amounts)
        return self._open.send(self._open.ending("settle", used))

    def cancel(self) -> bool:
        """Frees the slots, and gives back the cost and amounts. Returns whether that applied."""
        return self._open.send(self._open.ending("cancel"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.settle()


class AsyncReservation(_BaseReservation):
    """A `Reservation` whose methods are awaited. Cancelling a task does not stop an ending."""

    __slots__ = ()

    async def amend(self, amounts: Amounts) -> Verdict:
        """Replaces or adds estimates, if they fit. A denial changes nothing."""
        amounts = self._read(amounts)
        if self._open.has_ended:
            return self._too_late()
        return verdict_of(await self._open.amend_async(amounts))

    async def settle(self, amounts: Amounts | None = None) -> bool:
        """Frees the slots, and replaces the estimates of these units with what was really used.

        An amount above its estimate is charged in full, even past the limit. Returns whether the
        store applied it.
        """
        used = NO_AMOUNTS if amounts is None else self._read(amounts)
        return await self._open.send_soon(self._open.ending("settle", used))

    async def cancel(self) -> bool:
        """Frees the slots, and gives back the cost and amounts. Returns whether that applied."""
        return await self._open.send_soon(self._open.ending("cancel"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if not self._open.has_ended:
            await self.settle()


class Reserving(Coroutine[Any, Any, AsyncReservation]):
    """What `AsyncGate.reserve` returns. Await it, or enter it with `async with`."""

    __slots__ = ("_reservation", "_reserving")

    def __init__(self, reserving: Coroutine[Any, Any, AsyncReservation]) -> None:
        self._reserving = reserving

    def __await__(self) -> Generator[Any, None, AsyncReservation]:
        return self._reserving.__await__()

    def send(self, value: Any) -> Any:
        return self._reserving.send(value)

    def throw(self, *error: Any) -> Any:
        return self._reserving.throw(*error)

    def close(self) -> None:
        self._reserving.close()

    async def __aenter__(self) -> AsyncReservation:
        self._reservation = await self._reserving
        return self._reservation

    async def __aexit__(self, *exc_info: object) -> None:
        await self._reservation.__aexit__()


@lru_cache(maxsize=256)
def _warn_once_of(unit: str) -> None:
    logger.warning(
        "A reservation was given %r, which it did not reserve and no limit counts.", unit
    )
