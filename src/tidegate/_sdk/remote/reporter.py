"""Adds up a process's usage, and reports it to the server in the background."""

import atexit
import logging
import threading
import time
import uuid
import weakref
from collections import deque
from contextlib import closing
from functools import partial

import msgspec
from msgspec.structs import replace

from tidegate._core.errors import TidegateError
from tidegate._core.policy.callers import counted_tenant
from tidegate._core.subjects import canonical
from tidegate._core.usage import UsageEvent, UsageTally
from tidegate._counters.clock import Clock, Pace
from tidegate._counters.failover import WARNING_INTERVAL_SECONDS, in_background
from tidegate._counters.forks import notice_fork, watch_forks
from tidegate._sdk.enforcement.outcome import Outcome
from tidegate._sdk.enforcement.usage import add_to_usage
from tidegate._sdk.remote.exchange import INGEST_PATH
from tidegate._sdk.remote.link import Link, Project, Unreachable
from tidegate._sdk.remote.wire import subject_uuid

FLUSH_SECONDS = 2.0
MAX_BUFFERED_ROWS = 100_000
_EVENTS_PER_BATCH = 500
_TIMEOUT_SECONDS = 5.0
_WITHOUT_NEW_FIELDS = (
    "Usage is sent without amounts and shadows, which a server before 0.2 refuses."
)

logger = logging.getLogger("tidegate")

_reporters: weakref.WeakSet["Reporter"] = weakref.WeakSet()


class Reporter:
    """Reports usage. It holds two tallies at most: one is filling, and one is being sent."""

    def __init__(self, project: Project, clock: Clock) -> None:
        self._project = project
        self._clock = clock
        self._old_server_warnings = Pace(WARNING_INTERVAL_SECONDS)
        self._after_fork()
        watch_forks(self)
        _reporters.add(self)

    def _after_fork(self) -> None:
        # What was counted before the fork is the parent's to report.
        self.dropped = 0
        self._tally = UsageTally(MAX_BUFFERED_ROWS)
        # A batch stays until it is surely stored. Its id makes sending it again harmless.
        self._unsent: deque[tuple[str, list[UsageEvent]]] = deque()
        self._adding, self._sending = threading.Lock(), threading.Lock()
        self._stop: threading.Event | None = None

    def record(self, namespace: str, outcome: Outcome) -> None:
        caller = outcome.caller
        tenant_id = _usage_id(namespace, counted_tenant(caller)) if caller else None
        key_id = _usage_id(namespace, caller.key) if caller else None
        with self._adding:
            add_to_usage(self._tally, outcome, self._clock(), tenant_id, key_id)
            if self._stop is None:
                stop = threading.Event()
                self._stop = stop if in_background(partial(self._run, stop)) else None

    def flush(self) -> str | None:
        """Sends everything, and returns the cause if some is left."""
        with self._sending, closing(Link(self._project, _TIMEOUT_SECONDS)) as link:
            try:
                self._send(link)
                self._seal()
                self._send(link)
            except (Unreachable, TidegateError) as error:
                with self._adding:
                    overflow, self._tally.dropped = self._tally.dropped, 0
                self._drop(overflow, "its buffer was full")
                return str(error)
        return None

    def close(self) -> None:
        notice_fork()
        with self._adding:
            stop, self._stop = self._stop, None
        if stop is not None:
            stop.set()
        if cause := self.flush():
            with self._sending:
                self._seal()
                self._drop(sum(_calls(events) for _, events in self._unsent), cause)
                self._unsent.clear()

    def _run(self, stop: threading.Event) -> None:
        while not stop.wait(FLUSH_SECONDS):
            notice_fork()  # Under gevent, a forked process inherits this loop.
            if self._stop is not stop:
                return
            self.flush()
            with self._adding:
                # It ends when idle, so that a gate that was dropped leaves no thread.
                if self._stop is stop and not (self._tally or self._unsent):
                    self._stop = None
                    return

    def _seal(self) -> None:
        with self._adding:
            tally, self._tally = self._tally, UsageTally(MAX_BUFFERED_ROWS)
        self._drop(tally.dropped, "its buffer was full")
        self._unsent.extend((str(uuid.uuid4()), each) for each in tally.batches(_EVENTS_PER_BATCH))

    def _send(self, link: Link) -> None:
        while self._unsent:
            batch_id, events = self._unsent[0]
            try:
                self._send_batch(link, batch_id, events)
            except TidegateError as error:
                if error.code == "UNAUTHENTICATED":  # It may be the limit on failed attempts.
                    raise
                self._drop(_calls(events), error.message)
            self._unsent.popleft()

    def _send_batch(self, link: Link, batch_id: str, events: list[UsageEvent]) -> None:
        batch = {"project_id": self._project.id, "env": self._project.env, "batch_id": batch_id}
        try:
            link.call(
                INGEST_PATH, msgspec.json.encode(batch | {"events": events}), msgspec.json.decode
            )
        except TidegateError as error:
            # A server of release 0.1 refuses these fields, and can count the calls without them.
            plain = [
                replace(e, amounts=None, shadow_denied_by=None, denied_limit=None, metered=None)
                for e in events
            ]
            if error.code != "VALIDATION_FAILED" or plain == events:
                raise
            has_lost = any(each.amounts or each.shadow_denied_by for each in events)
            if has_lost and self._old_server_warnings.take_turn(time.monotonic()):
                logger.warning(_WITHOUT_NEW_FIELDS)
            self._send_batch(link, batch_id, plain)

    def _drop(self, calls: int, cause: str) -> None:
        if calls:
            self.dropped += calls
            message = "%d calls are missing from usage (%d so far). Cause: %s."
            logger.warning(message, calls, self.dropped, cause.rstrip("."))


def _usage_id(namespace: str, subject: str | None) -> str | None:
    return None if subject is None else subject_uuid(namespace, canonical(subject))


def _calls(events: list[UsageEvent]) -> int:
    return sum(event.count for event in events)


@atexit.register
def _close_all() -> None:
    for reporter in list(_reporters):
        reporter.close()
