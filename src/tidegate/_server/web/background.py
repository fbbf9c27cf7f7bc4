"""Repeats work for as long as the server runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from tidegate._core.errors import TidegateError

BACKGROUND_TASK = "tidegate-background"
FIRST_PAUSE_SECONDS = 5.0
_SHUTDOWN_TIMEOUT_SECONDS = 2.0

logger = logging.getLogger("tidegate")


@asynccontextmanager
async def repeating(
    work: Callable[[], Awaitable[float | None]], seconds: float
) -> AsyncIterator[None]:
    """Runs `work` after each pause of `seconds`, or of as many as it last returned.

    The first pause is at most FIRST_PAUSE_SECONDS, so a node that restarts often still runs it.
    """
    stopping = asyncio.get_running_loop().create_future()

    async def repeat() -> None:
        pause: float | None = min(seconds, FIRST_PAUSE_SECONDS)
        while not (await asyncio.wait([stopping], timeout=pause or seconds))[0]:
            pause = None
            try:
                pause = await work()
            except Exception as error:
                log_failure(error)

    task = asyncio.create_task(repeat(), name=BACKGROUND_TASK)
    try:
        yield
    finally:
        stopping.set_result(None)
        await asyncio.wait([task], timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        task.cancel()
        await asyncio.wait([task], timeout=_SHUTDOWN_TIMEOUT_SECONDS)


def log_failure(error: BaseException) -> None:
    # Database has logged its own outage.
    if not (isinstance(error, TidegateError) and error.code == "DATABASE_UNAVAILABLE"):
        logger.error("Background work failed, and will be tried again.", exc_info=error)
