"""Keeps the embedded server's counters on disk, so that a restart hands out no quota again."""

import asyncio
import fcntl
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tidegate._core.errors import TidegateError, invalid
from tidegate._counters.memory import MemoryStore
from tidegate._counters.saved import load_counters, save_counters

SAVE_INTERVAL_SECONDS = 3.0

logger = logging.getLogger("tidegate")


class CounterFile:
    """Claims the data folder and loads its counters, which only one process may hold."""

    def __init__(self, store: MemoryStore, folder: Path) -> None:
        self._store = store
        self._path = folder / "counters.bin"
        self._failing = False
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._claim = (folder / "counters.lock").open("w")
        except OSError as error:
            raise invalid("TIDEGATE_DATA_DIR", f"can't be used: {error}") from None
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._claim.close()
            raise TidegateError(
                "CONFLICT",
                f"Another Tidegate server keeps its counters in {folder}. "
                "To run several, set TIDEGATE_REDIS_URL.",
            ) from None
        load_counters(store, self._path)

    @asynccontextmanager
    async def autosave(self) -> AsyncIterator[None]:
        stopping = asyncio.Event()
        saver = asyncio.create_task(self._save_until(stopping))
        try:
            yield
        finally:
            stopping.set()
            await saver
            await asyncio.to_thread(self._save)
            self._claim.close()

    async def _save_until(self, stopping: asyncio.Event) -> None:
        while not stopping.is_set():
            await asyncio.to_thread(self._save)
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), SAVE_INTERVAL_SECONDS)

    def _save(self) -> None:
        self._store.probe()  # Frees expired counters, also while no checks arrive.
        if not self._store.changed:
            return
        try:
            save_counters(self._store, self._path)
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("Counters can't be saved, so a restart would lose usage: %s", error)
            self._failing = True
