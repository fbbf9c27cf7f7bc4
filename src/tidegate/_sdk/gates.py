"""The gates: where an application asks whether a call may go ahead."""

import asyncio
import time
from typing import Self

from tidegate._core.operations import OnFailure, Result
from tidegate._core.units import Amounts
from tidegate._core.verdict import Verdict, verdict_of
from tidegate._counters.opening import DEFAULT_TIMEOUT_SECONDS
from tidegate._counters.store import Health, run_soon
from tidegate._sdk.arguments import GivenLimits, read_check, read_lease, read_reset, read_timeout
from tidegate._sdk.backend import Backend
from tidegate._sdk.leases import DEFAULT_LEASE_SECONDS, OpenReservation
from tidegate._sdk.reservations import AsyncReservation, Reservation, Reserving

_LONGEST_SLEEP_SECONDS = 86_400  # A slow bucket can ask for more than `time.sleep` takes.


class BaseGate:
    def __init__(
        self,
        url: str = "memory://",
        *,
        namespace: str = "default",
        on_failure: OnFailure = "open",
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        secret_key: str | None = None,
        project_id: str | None = None,
        env: str = "live",
    ) -> None:
        """Makes a gate that counts at `url`. Nothing connects until the first check.

        `url` is `memory://` for this process alone, a Redis URL, or a Tidegate server's URL.

        `namespace` keeps applications that share a Redis apart. When the store fails or takes
        longer than `timeout` seconds, `on_failure` lets checks pass (`open`), refuses them
        (`closed`) or counts them in this process (`local`).

        A server's URL needs `secret_key` and `project_id`, which default to TIDEGATE_SECRET_KEY and
        TIDEGATE_PROJECT_ID. Any other URL ignores them, and `env`.
        """
        self._backend = Backend(url, namespace, on_failure, timeout, secret_key, project_id, env)

    def health(self) -> Health:
        """Says whether checks are being counted, since when not, and how many were missed."""
        return self._backend.store.health()


class Gate(BaseGate):
    """Checks limits, and blocks until the store answers. Use `AsyncGate` on an event loop.

    Make one gate and keep it. It serves every thread, and survives a fork.
    """

    def check(
        self,
        limits: GivenLimits,
        *,
        key: str | None = None,
        tenant: str | None = None,
        cost: int = 1,
        amounts: Amounts | None = None,
    ) -> Verdict:
        """Charges all of `limits` if each has room, or else none of them, and returns the verdict.

        `limits` is a rate such as `"100/minute"`, a `Limit`, or a list of either. Each is counted
        for `key` or for `tenant`, as its scope says.

        A limit with a unit is charged its entry in `amounts`, such as `{"tokens": 500}`, and is
        skipped if it has none. Any other limit is charged `cost`. A cost of 0 only looks.
        """
        backend = self._backend
        result = backend.store.run(read_check(backend, limits, key, tenant, cost, amounts))
        return Verdict(result.allowed, result.metered, result.now_ms, result)

    def reserve(
        self,
        limits: GivenLimits,
        *,
        key: str | None = None,
        tenant: str | None = None,
        cost: int = 1,
        amounts: Amounts | None = None,
        lease: float = DEFAULT_LEASE_SECONDS,
    ) -> Reservation:
        """Makes a check that can be corrected later, and takes a slot of each concurrent limit.

        `amounts` are estimates, and are charged at once. The gate renews the reservation until it
        ends. If this process dies, the slots are free again within `lease` seconds.
        """
        backend = self._backend
        operation = read_check(backend, limits, key, tenant, cost, amounts, read_lease(lease))
        reservation = OpenReservation(backend.leases, backend.store, operation)
        return Reservation(reservation, backend.store.run(operation))

    def wait(
        self,
        limits: GivenLimits,
        *,
        key: str | None = None,
        tenant: str | None = None,
        cost: int = 1,
        amounts: Amounts | None = None,
        timeout: float | None = None,
    ) -> Verdict:
        """Checks, and after each denial sleeps for exactly as long as it says and checks again.

        Returns the first allowed verdict. It returns a denial at once if waiting can't help, or
        would end more than `timeout` seconds after the call.
        """
        backend, deadline = self._backend, time.monotonic() + read_timeout(timeout)
        operation = read_check(backend, limits, key, tenant, cost, amounts)
        while True:
            verdict = verdict_of(backend.store.run(operation))
            if (seconds := _seconds_to_sleep(verdict, deadline)) is None:
                return verdict
            if backend.stand_in is None:
                time.sleep(seconds)
            else:  # A test's clock would never move by itself.
                backend.stand_in.advance(round(seconds * 1000))
                deadline -= seconds

    def reset(
        self, limits: GivenLimits, *, key: str | None = None, tenant: str | None = None
    ) -> bool:
        """Forgets the usage of `limits`, whatever their units. Returns whether that worked."""
        backend = self._backend
        result = backend.store.run(read_reset(backend, limits, key, tenant))
        return result.metered

    def close(self) -> None:
        """Closes the gate's connection. A later check opens another."""
        store, leases = self._backend.own_parts()
        leases.close()
        store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncGate(BaseGate):
    """Checks limits without blocking the event loop.

    Make one gate and keep it. It serves every event loop, and survives a fork.
    """

    async def check(
        self,
        limits: GivenLimits,
        *,
        key: str | None = None,
        tenant: str | None = None,
        cost: int = 1,
        amounts: Amounts | None = None,
    ) -> Verdict:
        """Charges all of `limits` if each has room, or else none of them, and returns the verdict.

        `limits` is a rate such as `"100/minute"`, a `Limit`, or a list of either. Each is counted
        for `key` or for `tenant`, as its scope says.

        A limit with a unit is charged its entry in `amounts`, such as `{"tokens": 500}`, and is
        skipped if it has none. Any other limit is charged `cost`. A cost of 0 only looks.
        """
        backend = self._backend
        operation = read_check(backend, limits, key, tenant, cost, amounts)
        # This is `run_soon`, written out to save a call on the hottest path.
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        backend.store.submit(operation, answer)
        result = await answer
        return Verdict(result.allowed, result.metered, result.now_ms, result)

    def reserve(
        self,
        limits: GivenLimits,
        *,
        key: str | None = None,
        tenant: str | None = None,
        cost: int = 1,
        amounts: Amounts | None = None,
        lease: float = DEFAULT_LEASE_SECONDS,
    ) -> Reserving:
        """Makes a check that can be corrected later, and takes a slot of each concurrent limit.

        `amounts` are estimates, and are charged at once. The gate renews the reservation until it
        ends. If this process dies, the slots are free again within `lease` seconds.
        Await the result, or enter it with `async with`.
        """
        backend = self._backend
        operation = read_check(backend, limits, key, tenant, cost, amounts, read_lease(lease))
        reservation = OpenReservation(backend.leases, backend.store, operation)
        return Reserving(_reserve(reservation))

    async def wait(
        self,
        limits: GivenLimits,
        *,
        key: str | None = None,
        tenant: str | None = None,
        cost: int = 1,
        amounts: Amounts | None = None,
        timeout: float | None = None,
    ) -> Verdict:
        """Checks, and after each denial sleeps for exactly as long as it says and checks again.

        Returns the first allowed verdict. It returns a denial at once if waiting can't help, or
        would end more than `timeout` seconds after the call.
        """
        backend, deadline = self._backend, time.monotonic() + read_timeout(timeout)
        operation = read_check(backend, limits, key, tenant, cost, amounts)
        while True:
            verdict = verdict_of(await run_soon(backend.store, operation))
            if (seconds := _seconds_to_sleep(verdict, deadline)) is None:
                return verdict
            if backend.stand_in is None:
                await asyncio.sleep(seconds)
            else:
                backend.stand_in.advance(round(seconds * 1000))
                deadline -= seconds
                await asyncio.sleep(0)  # Another task may be about to free a slot.

    async def reset(
        self, limits: GivenLimits, *, key: str | None = None, tenant: str | None = None
    ) -> bool:
        """Forgets the usage of `limits`, whatever their units. Returns whether that worked."""
        backend = self._backend
        result = await run_soon(backend.store, read_reset(backend, limits, key, tenant))
        return result.metered

    async def aclose(self) -> None:
        """Closes the gate's connection. A later check opens another."""
        store, leases = self._backend.own_parts()
        leases.close()
        await store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


async def _reserve(reservation: OpenReservation) -> AsyncReservation:
    try:
        return AsyncReservation(reservation, await run_soon(reservation.store, reservation.first))
    except asyncio.CancelledError:  # The reserve may have been sent, and the cancel will follow it.
        reservation.send_soon(reservation.ending("cancel"))
        raise


def _seconds_to_sleep(verdict: Verdict, deadline: float) -> float | None:
    """Returns None if the verdict is the answer."""
    wait_ms = verdict.retry_after_ms
    if wait_ms is None or time.monotonic() + wait_ms / 1000 > deadline:
        return None
    return min(wait_ms / 1000, _LONGEST_SLEEP_SECONDS)
