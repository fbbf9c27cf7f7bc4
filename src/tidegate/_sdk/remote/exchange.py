"""Works out what a call's reply or failure means for each operation and for the gate's health."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial

import msgspec
from msgspec.structs import replace

from tidegate._core.errors import TidegateError
from tidegate._core.operations import Operation, Result
from tidegate._counters.clock import Pace
from tidegate._counters.failover import (
    COOLDOWN_SECONDS,
    WARNING_INTERVAL_SECONDS,
    Breaker,
    Failover,
    in_background,
)
from tidegate._counters.store import Health, probe_operation
from tidegate._sdk.remote.link import Dropped, Link, NotRun, Project, Unreachable
from tidegate._sdk.remote.wire import (
    OPERATIONS_PATH,
    ServerVerdict,
    as_result,
    decode_batch,
    encode_batch,
    needs_0_2,
)

INGEST_PATH = "/v1/ingest"

Answer = Result | TidegateError
Verdicts = Sequence[ServerVerdict | None]
"""One for each operation. None means that the server is too old to run it."""

_SERVER_UNMETERED = "the Tidegate server's counter store has failed"
_SERVER_TOO_OLD = (
    "The Tidegate server has no route for buckets, units, quotas, shadows, reservations or resets. "
    "Upgrade every node to release 0.2 before you use them."
)

logger = logging.getLogger("tidegate")


class Exchange:
    def __init__(self, project: Project, failover: Failover, timeout: float) -> None:
        self.project = project
        self.timeout = timeout
        self.breaker = Breaker(failover)
        # Checks still go to a server that is up without its store: other shards may be counting.
        self._servers_store = Breaker(failover)
        self._time = failover.time
        self._config_error: TidegateError | None = None
        self._config_error_since: datetime | None = None
        self._config_error_until = 0.0
        self._too_old_errors = Pace(WARNING_INTERVAL_SECONDS)
        self._project_exists = False
        self._look_up_project_at: float | None = None

    def at_once(self, operation: Operation) -> Answer | None:
        """Returns the answer if it needs no call: in an outage, or just after a refusal."""
        if (error := self._config_error) and self._time.monotonic() < self._config_error_until:
            return _copy(error)
        if not operation.limits.counted and operation.hold is None:
            return Result(operation, True, True, self._time.now_ms())
        if not self.breaker.tripped:
            return None
        result = self.breaker.unmetered(operation)
        self.breaker.probe_when_due(self.probe)
        return result

    def ask(self, link: Link, operations: list[Operation]) -> Verdicts | Exception:
        """Makes the call and nothing more, since the caller may give up before it ends."""
        try:
            verdicts = self._call(link, operations)
            if not self._project_exists:
                self._confirm_project(link)
        except (Unreachable, TidegateError) as failure:
            return failure.with_traceback(None)
        return verdicts

    def settle(self, operations: list[Operation], reply: Verdicts | Exception) -> list[Answer]:
        if isinstance(reply, TidegateError):
            self._note_config_error(reply)
            return [_copy(reply) for _ in operations]
        if isinstance(reply, Exception):
            if not isinstance(reply, Dropped):
                self.breaker.trip(str(reply))
            results = map(self.breaker.unmetered, operations)
            return [replace(each, is_in_doubt=not isinstance(reply, NotRun)) for each in results]
        self._note_reply(reply)
        return [self._answer(*pair) for pair in zip(operations, reply, strict=True)]

    def probe(self) -> None:
        with closing(Link(self.project, self.timeout)) as link:
            reply = self.ask(link, [probe_operation()])
        if isinstance(reply, TidegateError):
            self._note_config_error(reply)
        elif isinstance(reply, Exception):
            self.breaker.trip(str(reply))
            return
        else:
            self._note_reply(reply)
        self.breaker.reset()

    def health(self) -> Health:
        """Returns the health, and starts a probe that is due, so an idle gate recovers too."""
        health = self.breaker.failover.health()
        for breaker in (self.breaker, self._servers_store):
            if breaker.tripped:
                breaker.probe_when_due(self.probe)
                break
        if self._config_error is None:
            return health
        return replace(health, metering="unmetered", lost_at=self._config_error_since)

    def _call(self, link: Link, operations: list[Operation]) -> Verdicts:
        path, body = encode_batch(self.project, operations)
        try:
            return link.call(path, body, partial(decode_batch, len(operations)))
        except TidegateError as error:
            if path != OPERATIONS_PATH or error.code != "NOT_FOUND":
                raise
        # Nothing ran, so the operations that release 0.1 knows can be sent again by themselves.
        known = [operation for operation in operations if not needs_0_2(operation)]
        verdicts = iter(self._call(link, known) if known else ())
        return [None if needs_0_2(operation) else next(verdicts) for operation in operations]

    def _answer(self, operation: Operation, verdict: ServerVerdict | None) -> Answer:
        if verdict is None:
            if self._too_old_errors.take_turn(self._time.monotonic()):
                logger.error(_SERVER_TOO_OLD)
            return TidegateError("NOT_FOUND", _SERVER_TOO_OLD)
        if not verdict.metered:
            return self._servers_store.unmetered(operation)
        return as_result(operation, verdict)

    def _note_reply(self, verdicts: Verdicts) -> None:
        self._config_error = None
        if not all(verdict.metered for verdict in verdicts if verdict):
            self._servers_store.trip(_SERVER_UNMETERED)
        elif self._servers_store.tripped and any(verdicts):
            self._servers_store.reset()

    def _note_config_error(self, error: TidegateError) -> None:
        if self._config_error is None:
            self._config_error_since = datetime.fromtimestamp(self._time.now_ms() / 1000, UTC)
        self._config_error_until = self._time.monotonic() + COOLDOWN_SECONDS
        self._config_error = error
        logger.error("No check can be made. %s", error.message)

    def _confirm_project(self, link: Link) -> None:
        """Finds a mistyped project id with an empty usage report, as the batch route would not.

        Checks wait for the first try alone, since they must outlast the server's database.
        """
        due, now = self._look_up_project_at, self._time.monotonic()
        if due is not None and now < due:
            return
        self._look_up_project_at = now + COOLDOWN_SECONDS
        if due is None or self._config_error is not None:
            self._look_up_project(link)
        else:
            in_background(self._look_up_project_later)

    def _look_up_project(self, link: Link) -> None:
        report = {"batch_id": "gate-opened", "project_id": self.project.id, "events": []}
        with suppress(Unreachable):
            link.call(INGEST_PATH, msgspec.json.encode(report), msgspec.json.decode)
            self._project_exists = True

    def _look_up_project_later(self) -> None:
        with closing(Link(self.project, self.timeout)) as link:
            try:
                self._look_up_project(link)
            except TidegateError as error:
                self._note_config_error(error)


def _copy(error: TidegateError) -> TidegateError:
    """Copies an error for one caller, since each raise adds to an exception's traceback."""
    return TidegateError(error.code, error.message, error.details)
