"""Works out what a call's reply or failure means for each operation and for the gate's health."""

import logging
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial

import msgspec
from msgspec.structs import replace

from tidegate._core.errors import TidegateError
from tidegate._core.operations import Operation, Result
from tidegate._counters.failover import COOLDOWN_SECONDS, Breaker, Failover, in_background
from tidegate._counters.store import Health, probe_operation
from tidegate._sdk.remote.link import Dropped, Link, Project, Unreachable
from tidegate._sdk.remote.wire import (
    BATCH_PATH,
    ServerVerdict,
    as_result,
    decode_batch,
    encode_batch,
)

INGEST_PATH = "/v1/ingest"

Answer = Result | TidegateError

_SERVER_UNMETERED = "the Tidegate server's counter store has failed"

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
        self._project_exists = False
        self._look_up_project_at: float | None = None

    def at_once(self, operation: Operation) -> Answer | None:
        """Returns the answer if it needs no call: in an outage, or just after a refusal."""
        if (error := self._config_error) and self._time.monotonic() < self._config_error_until:
            return _copy(error)
        if not self.breaker.tripped:
            return None
        result = self.breaker.unmetered(operation)
        self.breaker.probe_when_due(self.probe)
        return result

    def ask(self, link: Link, operations: list[Operation]) -> list[ServerVerdict] | Exception:
        """Makes the call and nothing more, since the caller may give up before it ends."""
        try:
            body = encode_batch(self.project, operations)
            verdicts = link.call(BATCH_PATH, body, partial(decode_batch, len(operations)))
            if not self._project_exists:
                self._confirm_project(link)
        except (Unreachable, TidegateError) as failure:
            return failure.with_traceback(None)
        return verdicts

    def settle(
        self, operations: list[Operation], reply: list[ServerVerdict] | Exception
    ) -> list[Answer]:
        if isinstance(reply, TidegateError):
            self._note_config_error(reply)
            return [_copy(reply) for _ in operations]
        if isinstance(reply, Exception):
            if not isinstance(reply, Dropped):
                self.breaker.trip(str(reply))
            return [self.breaker.unmetered(operation) for operation in operations]
        self._note_reply(reply)
        return [
            as_result(operation, verdict)
            if verdict.metered
            else self._servers_store.unmetered(operation)
            for operation, verdict in zip(operations, reply, strict=True)
        ]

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

    def _note_reply(self, verdicts: list[ServerVerdict]) -> None:
        self._config_error = None
        if not all(verdict.metered for verdict in verdicts):
            self._servers_store.trip(_SERVER_UNMETERED)
        elif self._servers_store.tripped:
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
