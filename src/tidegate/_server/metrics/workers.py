"""Lets whichever worker is scraped answer for all of a node's workers."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from tidegate._server.metrics.observed import Counts, Observer

SHARE_SECONDS = 1.0
_GONE_AFTER_SECONDS = 30
_FOLDER_VARIABLE = "_TIDEGATE_WORKERS_FOLDER"


@contextmanager
def folder_for_workers() -> Iterator[None]:
    """Gives the workers that start inside the block a folder in which to share their counts."""
    with TemporaryDirectory(prefix="tidegate-workers-") as folder:
        os.environ[_FOLDER_VARIABLE] = folder
        yield


class Workers:
    """Shares counts through a file for each worker. It outlives the worker, so no total falls."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        folder = os.environ.get(_FOLDER_VARIABLE)
        self._file = Path(folder, f"{uuid.uuid4()}.json") if folder else None

    async def share(self) -> None:
        if self._file is not None:
            draft = self._file.with_suffix(".draft")
            draft.write_bytes(msgspec.json.encode(self._observer.counts()))
            draft.replace(self._file)

    async def counts(self) -> list[Counts]:
        if self._file is None:
            return [self._observer.counts()]
        await self.share()
        found = []
        for file in self._file.parent.glob("*.json"):
            found.append(msgspec.json.decode(file.read_bytes(), type=Counts))
            if time.time() - file.stat().st_mtime > _GONE_AFTER_SECONDS:
                found[-1].metering, found[-1].load.queued = True, 0
        return found
