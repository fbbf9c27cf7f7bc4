"""Buffers the usage of calls that this node decided, and stores it in the background."""

import asyncio
import logging
import time
import uuid
from collections import deque
from collections.abc import Iterator

from tidegate._core.errors import TidegateError
from tidegate._core.usage import UsageTally
from tidegate._server.features.usage.ingest import Batch, Ingest

FLUSH_SECONDS = 2.0
MAX_FLUSH_SECONDS = 60.0
_PAUSE_PER_SECOND_OF_WORK = 20
_EVENTS_PER_WRITE = 250
_SHUTDOWN_TIMEOUT_SECONDS = 20

logger = logging.getLogger("tidegate")


class UsageRecorder:
    def __init__(self, ingest: Ingest) -> None:
        self._ingest = ingest
        self._tallies: dict[tuple[str, str, str], UsageTally] = {}
        self._unsent: deque[Iterator[Batch]] = deque()
        # Kept until it is surely stored. Its id makes sending it again harmless.
        self._sending: Batch | None = None
        self._flushing = asyncio.Lock()

    def tally(self, workspace_id: str, project_id: str, env: str) -> UsageTally:
        """Returns the open tally of a project and env.

        Add to it at once, because after an `await` it may have been sent.
        """
        tally = self._tallies.get((workspace_id, project_id, env))
        if tally is None:
            tally = self._tallies[workspace_id, project_id, env] = UsageTally()
        return tally

    async def flush(self) -> float:
        """Stores all buffered usage.

        Returns the pause, in seconds, that keeps flushing to a twentieth of the node's time.
        """
        async with self._flushing:
            started = time.perf_counter()
            # What failed earlier goes first, so that an outage holds two tallies a project at most.
            await self._send()
            tallies, self._tallies = self._tallies, {}
            self._unsent.extend(_batches(*scope, tally) for scope, tally in tallies.items())
            await self._send()
            pause = (time.perf_counter() - started) * _PAUSE_PER_SECOND_OF_WORK
        return min(max(pause, FLUSH_SECONDS), MAX_FLUSH_SECONDS)

    async def aclose(self) -> None:
        flush = asyncio.create_task(self.flush())
        await asyncio.wait([flush], timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        if flush.cancel() or flush.exception():
            logger.error("The usage of the last verified calls could not be stored, and is lost.")

    async def _send(self) -> None:
        while self._unsent:
            self._sending = self._sending or next(self._unsent[0], None)
            if self._sending is None:
                self._unsent.popleft()
                continue
            try:
                await self._ingest.store(self._sending)
            except TidegateError as error:
                if error.code != "NOT_FOUND":  # The project was deleted, and its usage with it.
                    raise
            self._sending = None


def _batches(workspace_id: str, project_id: str, env: str, tally: UsageTally) -> Iterator[Batch]:
    if tally.dropped:
        message = "%d calls of project %s are missing from usage: its buffer was full."
        logger.warning(message, tally.dropped, project_id)
    for events in tally.batches(_EVENTS_PER_WRITE):
        yield Batch(workspace_id, project_id, env, str(uuid.uuid4()), events)
