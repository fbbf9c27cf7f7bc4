"""Makes the runs whose caller waits for the target's response.

Each is recorded before its call and after it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError
from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.group_commit import GroupCommit
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.workflows import calls
from tidegate._server.features.workflows.calls import Call, CallResult
from tidegate._server.features.workflows.queues import lock_queue
from tidegate._server.features.workflows.run_request import RunRequest, is_plain_header
from tidegate._server.features.workflows.run_scheduler import INTERRUPTED_MESSAGE
from tidegate._server.features.workflows.starter import RunStarter
from tidegate._server.features.workflows.tables import runs
from tidegate._server.outbound.sender import HttpResult, Sender

MAX_SYNC_REPLY_BYTES = 5 * MB
MAX_SYNC_CALLS = 128

_LOST_PER_STEP = 16  # Each is read with its input.
_FINAL_STATUSES = range(200, 600)
# The sender has undone these.
_DECODED = ("", "identity", "gzip", "deflate")


class SyncResponse(NamedTuple):
    """Holds the target's response, as it is passed on to the run's caller."""

    status: int
    headers: dict[str, str]
    body: bytes


class _FinishedCall(NamedTuple):
    workspace_id: str
    result: CallResult


class SyncRuns:
    def __init__(
        self,
        database: Database,
        starter: RunStarter,
        ledger: Ledger,
        sender: Sender,
        timeout_seconds: float,
        clock: Clock,
    ) -> None:
        self._database = database
        self._starter = starter
        self._ledger = ledger
        self._sender = sender
        self._seconds = timeout_seconds
        self._clock = clock
        self._results = GroupCommit[_FinishedCall, None](database, self._record)
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, request: RunRequest) -> SyncResponse:
        headers = (await self._starter.start(request)).headers
        body, content_type, encoding = request.input
        target = (getattr(request.workflow, name) for name in calls.TARGET_FIELDS)
        run = (request.run_id, request.workflow_id, request.source, None, 1, 0)
        call = Call(*run, content_type, encoding, body, *target)
        reply = await self._send(request.queue_id, call)
        reason = calls.reason_of(reply)
        # The target has acted, so its reply is passed on even if the database is lost now.
        with suppress(TidegateError):
            finished = _FinishedCall(request.workflow.workspace_id, CallResult(call, reply, reason))
            await self._results.submit(request.queue_id, finished)
        if reply.status is None:
            code = "WORKFLOW_TIMED_OUT" if reply.failure == "timed_out" else "WORKFLOW_UNREACHABLE"
            # The cause names the target's host, which is for the run's record, not its sender.
            message = reply.error if reply.failure == "too_large" else None
            raise TidegateError(code, message, {"runId": request.run_id}, headers=headers)
        return SyncResponse(reply.status, headers | _response_headers(reply), reply.body)

    async def fail_lost(self) -> None:
        """Fails the runs whose node died. Their callers got no answer, so none is called again."""
        overdue = calls.CALLS.add_columns(*runs.c["workspace_id", "queue_id"])
        overdue = overdue.where(runs.c.stage == "sync", runs.c.place < self._clock())
        while True:
            async with self._database.read() as connection:
                rows = (await connection.execute(overdue.limit(_LOST_PER_STEP))).all()
            lost: defaultdict[str, list[_FinishedCall]] = defaultdict(list)
            for *fields, workspace_id, queue_id in rows:
                call, reply = (
                    Call(*fields)._replace(number=1),
                    HttpResult(self._clock(), error=INTERRUPTED_MESSAGE),
                )
                lost[queue_id].append(
                    _FinishedCall(workspace_id, CallResult(call, reply, "INTERRUPTED"))
                )
            for queue_id, finished in lost.items():
                async with self._database.write() as connection:
                    await self._record(connection, queue_id, finished)
            if len(rows) < _LOST_PER_STEP:
                return

    async def aclose(self) -> None:
        await self._results.aclose()

    async def _send(self, queue_id: str, call: Call) -> HttpResult:
        """Calls the target. The result has a status only if it can be passed on whole."""
        slots = self._slots.setdefault(queue_id, asyncio.Semaphore(MAX_SYNC_CALLS))
        loop, started_ms = asyncio.get_running_loop(), self._clock()
        deadline = loop.time() + self._seconds
        try:
            async with asyncio.timeout_at(deadline) as waiting, slots:
                waiting.reschedule(None)
                seconds = round(deadline - loop.time(), 2)
                reply = await calls.send(
                    self._sender, call, started_ms, seconds=seconds, max_bytes=MAX_SYNC_REPLY_BYTES
                )
        except TimeoutError:
            error = f"The tenant's other calls left no place for {self._seconds:g} s."
            return HttpResult(
                started_ms, self._clock() - started_ms, failure="timed_out", error=error
            )
        if reply.failure or reply.status not in _FINAL_STATUSES:
            error = reply.error or f"The reply has the status {reply.status}."
            return replace(reply, status=None, error=error)
        return reply

    async def _record(
        self, connection: AsyncConnection, queue_id: str, finished: Sequence[_FinishedCall]
    ) -> list[None]:
        workspace_id, results = finished[0].workspace_id, [each.result for each in finished]
        if any(result.ends_in_failure for result in results):
            await lock_ledger(connection, workspace_id)
        if queue := await lock_queue(connection, queue_id):
            failures = await calls.record_results(connection, queue, results, self._clock())
            await self._ledger.append(connection, workspace_id, failures)
        return [None] * len(finished)


def _response_headers(reply: HttpResult) -> dict[str, str]:
    """Returns the headers to send with the target's body.

    The body comes from this server's origin, so they tell a browser to sandbox it.
    """
    headers = {"Content-Security-Policy": "sandbox", "X-Content-Type-Options": "nosniff"}
    content_type = reply.headers.get("Content-Type", "")
    encoding = reply.headers.get("Content-Encoding", "")
    if content_type and is_plain_header(content_type):
        headers["Content-Type"] = content_type
    if encoding.lower() not in _DECODED and is_plain_header(encoding):
        headers["Content-Encoding"] = encoding
    return headers
