"""What a batch call's reply, or its failure, means for each check and for the gate's health."""

import logging
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial

import msgspec
from msgspec.structs import replace

from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit
from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._counters.failover import COOLDOWN_SECONDS, Breaker, Failover, in_background
from tidegate._counters.store import Health
from tidegate._sdk.remote.link import Dropped, Link, Unreachable
from tidegate._sdk.remote.project import Project
from tidegate._sdk.remote.wire import (
    BATCH_PATH,
    Question,
    ServerVerdict,
    as_verdict,
    decode_batch,
    encode_batch,
)

INGEST_PATH = "/v1/ingest"

Result = Verdict | TidegateError

# A peek would succeed on a counter store that is read-only, so the probe is a real check.
_PROBE_LIMIT = Limit(id="probe", limit=1_000_000_000, window_ms=1_000)
_PROBE: Question = Terms([_PROBE_LIMIT], 1, has_key=True, has_tenant=False), "#probe", None, "probe"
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
        self._mistake: TidegateError | None = None
        self._mistake_since: datetime | None = None
        self._mistake_until = 0.0
        self._project_exists = False
        self._ask_of_project_at: float | None = None

    def at_once(self, question: Question) -> Result | None:
        """The answer, if it needs no call: in an outage, or just after the gate was refused."""
        if (mistake := self._mistake) and self._time.monotonic() < self._mistake_until:
            return _copy(mistake)
        if not self.breaker.lost:
            return None
        verdict = self.breaker.verdict(*question)
        self.breaker.probe_when_due(self.probe)
        return verdict

    def ask(self, link: Link, questions: list[Question]) -> list[ServerVerdict] | Exception:
        """The I/O alone. The caller may have given up by the time that it ends."""
        try:
            body = encode_batch(self.project, questions)
            told = link.call(BATCH_PATH, body, partial(decode_batch, len(questions)))
            if not self._project_exists:
                self._confirm_project(link)
        except (Unreachable, TidegateError) as failure:
            return failure.with_traceback(None)
        return told

    def settle(
        self, questions: list[Question], reply: list[ServerVerdict] | Exception
    ) -> list[Result]:
        if isinstance(reply, TidegateError):
            self._note_mistake(reply)
            return [_copy(reply) for _ in questions]
        if isinstance(reply, Exception):
            if not isinstance(reply, Dropped):
                self.breaker.lose(str(reply))
            return [self.breaker.verdict(*question) for question in questions]
        self._note_reply(reply)
        return [
            as_verdict(question[0], told)
            if told.metered
            else self._servers_store.verdict(*question)
            for question, told in zip(questions, reply, strict=True)
        ]

    def probe(self) -> None:
        with closing(Link(self.project, self.timeout)) as link:
            reply = self.ask(link, [_PROBE])
        if isinstance(reply, TidegateError):
            self._note_mistake(reply)
        elif isinstance(reply, Exception):
            self.breaker.lose(str(reply))
            return
        else:
            self._note_reply(reply)
        self.breaker.regain()

    def health(self) -> Health:
        """Also starts a probe that is due, so that a gate with no traffic recovers too."""
        health = self.breaker.failover.health()
        for breaker in (self.breaker, self._servers_store):
            if breaker.lost:
                breaker.probe_when_due(self.probe)
                break
        if self._mistake is None:
            return health
        return replace(health, metering="unmetered", lost_at=self._mistake_since)

    def _note_reply(self, verdicts: list[ServerVerdict]) -> None:
        self._mistake = None
        if not all(told.metered for told in verdicts):
            self._servers_store.lose(_SERVER_UNMETERED)
        elif self._servers_store.lost:
            self._servers_store.regain()

    def _note_mistake(self, mistake: TidegateError) -> None:
        if self._mistake is None:
            self._mistake_since = datetime.fromtimestamp(self._time.now_ms() / 1000, UTC)
        self._mistake_until = self._time.monotonic() + COOLDOWN_SECONDS
        self._mistake = mistake
        logger.error("No check can be made. %s", mistake.message)

    def _confirm_project(self, link: Link) -> None:
        """The batch route looks no project up, so an empty usage report finds a mistyped id.

        Checks wait for the first try alone, since they must outlast the server's database.
        """
        due, now = self._ask_of_project_at, self._time.monotonic()
        if due is not None and now < due:
            return
        self._ask_of_project_at = now + COOLDOWN_SECONDS
        if due is None or self._mistake is not None:
            self._ask_of_project(link)
        else:
            in_background(self._ask_of_project_later)

    def _ask_of_project(self, link: Link) -> None:
        report = {"batch_id": "gate-opened", "project_id": self.project.id, "events": []}
        with suppress(Unreachable):
            link.call(INGEST_PATH, msgspec.json.encode(report), msgspec.json.decode)
            self._project_exists = True

    def _ask_of_project_later(self) -> None:
        with closing(Link(self.project, self.timeout)) as link:
            try:
                self._ask_of_project(link)
            except TidegateError as mistake:
                self._note_mistake(mistake)


def _copy(error: TidegateError) -> TidegateError:
    """Each raise adds to an exception's traceback, so no two callers share one."""
    return TidegateError(error.code, error.message, error.details)
