"""Finds out that the counter store is back, on a worker that gets no checks.

Otherwise only a check starts a probe, and an idle worker would go on reporting the outage to its
node's metrics, readiness and console.
"""

import asyncio

from tidegate._counters.store import Health, Store


class IdleProbe:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: Health | None = None

    async def look(self) -> None:
        """Call it once in each cooldown. It leaves probing to checks for as long as they arrive."""
        before, self._seen = self._seen, self._store.health()
        if self._seen.metering != "metered" and self._seen == before:
            await asyncio.to_thread(self._store.probe)
