"""Reports liveness and readiness, and keeps an idle worker's view of the counter store current."""

import asyncio
from contextlib import suppress
from datetime import datetime
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from tidegate._core.errors import TidegateError
from tidegate._counters.store import Health, Store
from tidegate._server.db.database import Database
from tidegate._server.metrics.load import LoadMonitor
from tidegate._server.web.authentication import Authenticator
from tidegate._server.web.shared_calls import SharedCalls

PING_TIMEOUT_SECONDS = 2.0


class LimiterSignal(BaseModel):
    metering: Literal["metered", "unmetered"]
    lostAt: datetime | None
    uncountedCalls: int


class OverloadSignal(BaseModel):
    queuedChecks: int
    shedChecks: int = Field(description="Since this worker started.")
    loopLagMs: int


class Signals(BaseModel):
    apiRateLimiter: LimiterSignal
    overload: OverloadSignal | None = Field(
        None, description="Only present just after this worker has shed a check or stalled."
    )


class Status(BaseModel):
    status: Literal["ok", "unavailable"]
    signals: Signals | None = None


def health_routes(
    database: Database, store: Store, authenticator: Authenticator, monitor: LoadMonitor
) -> APIRouter:
    router = APIRouter(prefix="/health", tags=["Health"])
    pings = SharedCalls[None]()

    async def database_answers() -> bool:
        with suppress(TidegateError):
            await pings.join("ping", database.ping, PING_TIMEOUT_SECONDS)
            return True
        return False

    async def has_secret_key(request: Request) -> bool:
        # A wrong key only hides the signals: it must not take a node out of its load balancer.
        with suppress(TidegateError, TimeoutError):
            if "authorization" in request.headers:
                async with asyncio.timeout(PING_TIMEOUT_SECONDS):
                    return (await authenticator.authenticate(request)).role != "portal"
        return False

    @router.head("/live", include_in_schema=False)
    @router.get("/live", response_model_exclude_unset=True)
    async def live() -> Status:
        """Answer 200 for as long as the process serves."""
        return Status(status="ok")

    @router.head("/ready", include_in_schema=False)
    @router.get(
        "/ready",
        response_model_exclude_unset=True,
        responses={503: {"model": Status, "description": "The database is unavailable"}},
        openapi_extra={"security": [{}, {"secretKey": []}]},
    )
    async def ready(request: Request, response: Response) -> Status:
        """Answer 200, or 503 without the database.

        A secret key adds `signals`, which never change the status.
        """
        is_up, is_trusted = await asyncio.gather(database_answers(), has_secret_key(request))
        response.status_code = 200 if is_up else 503
        status = Status(status="ok" if is_up else "unavailable")
        if is_trusted:
            health = store.health()
            limiter = LimiterSignal(
                metering=health.metering,
                lostAt=health.lost_at,
                uncountedCalls=health.uncounted_calls,
            )
            status.signals = Signals(apiRateLimiter=limiter)
            if monitor.is_overloaded():
                status.signals.overload = OverloadSignal(
                    queuedChecks=monitor.load.queued,
                    shedChecks=monitor.load.shed,
                    loopLagMs=round(monitor.load.lag_seconds * 1000),
                )
        return status

    return router


class IdleProbe:
    """Probes a failed counter store on a worker that gets no checks.

    Otherwise only a check starts a probe, and an idle worker would go on reporting the outage to
    its node's metrics, readiness and console.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: Health | None = None

    async def poll(self) -> None:
        """Probes the store if it is failing and no check has arrived since the last call.

        Call it once in each cooldown.
        """
        before, self._seen = self._seen, self._store.health()
        if self._seen.metering != "metered" and self._seen == before:
            await asyncio.to_thread(self._store.probe)
