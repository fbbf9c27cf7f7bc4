"""Keeps a project's policy, and perhaps its keys, in memory by following the server's feed."""

import asyncio
import logging
import random
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from urllib.parse import urlencode

from msgspec import DecodeError
from msgspec.structs import replace

from tidegate._core.errors import TidegateError
from tidegate._core.feed import FEED_VERSION, FeedPage, Replica, decode_page
from tidegate._counters.clock import Pace
from tidegate._counters.failover import COOLDOWN_SECONDS, WARNING_INTERVAL_SECONDS, in_background
from tidegate._counters.forks import abandon, watch_forks
from tidegate._sdk.remote.link import Link, Project, Unreachable

START_WAIT_SECONDS = 3.0
_WAIT_SECONDS = 10
_TIMEOUT_SECONDS = _WAIT_SECONDS + 5
_RETRY_SECONDS = (0.25, 1.0)
_POLL_SECONDS = 0.005

logger = logging.getLogger("tidegate")


class _UnreadablePage(Exception):
    """The server sent a page that this release can't use, which is no fault of the set-up."""


class _Run:
    """One thread that follows the feed."""

    def __init__(self, project: Project) -> None:
        self.link = Link(project, _TIMEOUT_SECONDS)
        self.stopped = threading.Event()
        self.wait_until = time.monotonic() + START_WAIT_SECONDS


class Feed:
    def __init__(self, project: Project, *, with_keys: bool) -> None:
        self.replica = Replica()
        self.config_error: TidegateError | None = None
        """Why the server refused the feed, until it gives a page again."""
        self.lacking_since: datetime | None = None
        """Set while a failure leaves no feed to use. No request is metered meanwhile."""
        self.settled = False
        """Whether this process's thread has caught up, or failed to."""
        self._project = project
        self._with_keys = with_keys
        self._warnings = Pace(WARNING_INTERVAL_SECONDS)
        self._lock = threading.RLock()
        self._run: _Run | None = None
        watch_forks(self)

    def _after_fork(self) -> None:
        # The child keeps the parent's keys, and catches up before it first uses them.
        abandon(self._run)
        self._lock = threading.RLock()
        self._run, self.settled = None, False

    def start(self) -> _Run:
        with self._lock:
            if self._run is None:
                self._run = run = _Run(self._project)
                if not in_background(partial(self._follow, run)):
                    self._run, run.wait_until = None, 0
                    self._warn("the process can start no more threads")
                return run
            return self._run

    def settle(self) -> None:
        while self._is_worth_a_wait():
            time.sleep(_POLL_SECONDS)

    async def settle_async(self) -> None:
        while self._is_worth_a_wait():
            await asyncio.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        with self._lock:
            run, self._run, self.settled = self._run, None, False
            if run is not None:
                run.stopped.set()
                run.link.interrupt()

    def _is_worth_a_wait(self) -> bool:
        return time.monotonic() < self.start().wait_until and not self.settled

    def _follow(self, run: _Run) -> None:
        with closing(run.link):
            wait = 0
            while not run.stopped.is_set():
                try:
                    wait = _WAIT_SECONDS if self._read(run, wait) else 0
                except Exception as error:
                    wait = 0
                    run.stopped.wait(self._pause_after(run, error))

    def _read(self, run: _Run, wait: int) -> bool:
        """Reads one page, and returns True if there is no more to read."""
        cursor = self.replica.cursor
        query = {"version": FEED_VERSION, "wait": wait} | ({"cursor": cursor} if cursor else {})
        data = run.link.call(
            f"/v1/projects/{self._project.id}/feed?{urlencode(query)}", None, bytes
        )
        try:
            page = decode_page(data)
            self._take(run, page)
        except (ValueError, DecodeError, TidegateError) as error:
            raise _UnreadablePage(error) from None
        return not page.more

    def _take(self, run: _Run, page: FeedPage) -> None:
        if not self._with_keys:
            page = replace(page, more=False, tenants=[], keys=[], removed_tenants=[])
        with self._lock:
            if self._run is run:
                self.replica.take(page)
                self.config_error = None
                if not page.more:
                    self.settled, self.lacking_since = True, None

    def _pause_after(self, run: _Run, error: Exception) -> float:
        with self._lock:
            if self._run is not run:
                return 0
            if isinstance(error, TidegateError):
                self.config_error = error
                logger.error("The policy feed can't be read. %s", error.message)
            elif isinstance(error, _UnreadablePage):
                self._warn(str(error), "has a page that can't be read")
            else:
                self._warn(str(error) if isinstance(error, Unreachable) else repr(error))
            if self.replica.view is None or self.config_error:
                self.lacking_since = self.lacking_since or datetime.now(UTC)
            self.settled = True
            return COOLDOWN_SECONDS if self.config_error else random.uniform(*_RETRY_SECONDS)

    def _warn(self, cause: str, trouble: str = "is unreachable") -> None:
        if self._warnings.take_turn(time.monotonic()):
            held = "none has loaded yet" if self.replica.view is None else "its last state holds"
            logger.warning("The policy feed %s, and %s. Cause: %s.", trouble, held, cause)
