"""Keeps a project's policy and tenants, and perhaps its keys, in memory by following its feed."""

import asyncio
import logging
import random
import threading
import time
from collections import defaultdict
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
from tidegate._counters.forks import abandon, notice_fork, watch_forks
from tidegate._sdk.remote.link import Link, Project, Unreachable

START_WAIT_SECONDS = 3.0
_LOAD_WAIT_SECONDS = 22.0  # With that, under the 30 s after which gunicorn kills a silent worker.
_WAIT_SECONDS = 10
_TIMEOUT_SECONDS = _WAIT_SECONDS + 5
_RETRY_SECONDS = (0.25, 1.0)
_POLL_SECONDS = 0.005
_HEARTBEAT_SECONDS = 0.5
# After this long without a heartbeat, threads were not running, and a change may have been missed.
_AWAKE_SECONDS = 1.5
_LONG_PAUSE_SECONDS = 10

logger = logging.getLogger("tidegate")


class _UnreadablePage(Exception):
    """The server sent a page that this release can't use, which is no fault of the set-up."""


class _Run:
    """A thread that follows the feed, and another whose heartbeat shows that threads run."""

    def __init__(self, project: Project) -> None:
        self.link = Link(project, _TIMEOUT_SECONDS)
        self.stopped = threading.Event()
        self.wait_until = time.monotonic() + START_WAIT_SECONDS
        self.wait_at_most = self.wait_until + _LOAD_WAIT_SECONDS
        self.awake_until = time.monotonic() + _AWAKE_SECONDS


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
        # Each kind of trouble has its own pace, so that one can't hide another that follows it.
        self._warnings = defaultdict[str, Pace](partial(Pace, WARNING_INTERVAL_SECONDS))
        self._lock = threading.RLock()
        self._run: _Run | None = None
        watch_forks(self)

    def _after_fork(self) -> None:
        # The child keeps the parent's keys, and catches up before it first uses them.
        abandon(self._run)
        self._lock = threading.RLock()
        self._run, self.settled = None, False

    def is_current(self) -> bool:
        """Says whether a request may use the replica without calling `settle` first."""
        run = self._run
        return self.settled and run is not None and time.monotonic() < run.awake_until

    def start(self) -> _Run:
        with self._lock:
            if self._run is not None and (late := time.monotonic() - self._run.awake_until) >= 0:
                self._start_over(late)
            if self._run is None:
                self._run = run = _Run(self._project)
                if not all(
                    in_background(partial(work, run)) for work in (self._beat, self._follow)
                ):
                    self.stop()
                    run.wait_until = 0
                    self._warn("the process can start no more threads")
                return run
            return self._run

    def settle(self) -> None:
        run = self.start()
        while self._is_worth_a_wait(run):
            time.sleep(_POLL_SECONDS)

    async def settle_async(self) -> None:
        run = self.start()
        while self._is_worth_a_wait(run):
            await asyncio.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        with self._lock:
            run, self._run, self.settled = self._run, None, False
            if run is not None:
                run.stopped.set()
                run.link.interrupt()

    def _is_worth_a_wait(self, run: _Run) -> bool:
        if self.settled:
            return False
        if time.monotonic() < run.wait_until:
            return True
        self._warn(
            f"it has not caught up within {START_WAIT_SECONDS:g} s", "is slow or unreachable"
        )
        return False

    def _start_over(self, paused_seconds: float) -> None:
        self.stop()
        is_long = paused_seconds > _LONG_PAUSE_SECONDS
        if is_long and self._warnings["was paused"].take_turn(time.monotonic()):
            logger.warning(
                "This process's threads did not run for %.0f s, so a request now waits for the "
                "policy feed to catch up. Its host may pause it between requests.",
                paused_seconds,
            )

    def _is_own(self, run: _Run) -> bool:
        notice_fork()  # Under gevent, a forked process inherits its parent's threads.
        return self._run is run

    def _beat(self, run: _Run) -> None:
        while not run.stopped.wait(_HEARTBEAT_SECONDS) and self._is_own(run):
            if (now := time.monotonic()) < run.awake_until:
                run.awake_until = now + _AWAKE_SECONDS
            else:
                with self._lock:
                    if self._run is run:
                        self.start()  # It starts over, since its connection may have died too.

    def _follow(self, run: _Run) -> None:
        with closing(run.link):
            wait = 0
            while self._is_own(run):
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
            if not self._with_keys and ".k." in page.cursor:  # The rest has only keys.
                page = replace(page, cursor=str(page.sequence), more=False)
            self._take(run, page)
        except (ValueError, DecodeError, TidegateError) as error:
            raise _UnreadablePage(error) from None
        return not page.more

    def _take(self, run: _Run, page: FeedPage) -> None:
        if not self._with_keys:
            page = replace(page, keys=[])
        notice_fork()
        with self._lock:
            if self._run is run:
                self.replica.take(page)
                self.config_error = None
                if not page.more:
                    self.settled, self.lacking_since = True, None
                elif not self.settled:  # Requests go on waiting while pages keep coming.
                    run.wait_until = min(time.monotonic() + START_WAIT_SECONDS, run.wait_at_most)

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
        if self._warnings[trouble].take_turn(time.monotonic()):
            held = "none has loaded yet" if self.replica.view is None else "its last state holds"
            logger.warning("The policy feed %s, and %s. Cause: %s.", trouble, held, cause)
