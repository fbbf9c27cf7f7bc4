"""Calls a workflow's target, and records the result on the run and as a `run.failed` event."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._server.features.events.ledger import Event, own_event
from tidegate._server.features.webhooks.attempts import attempt_line
from tidegate._server.features.workflows.inputs import INPUT
from tidegate._server.features.workflows.queues import Queue
from tidegate._server.features.workflows.tables import runs, workflows
from tidegate._server.outbound.sender import HttpResult, Sender
from tidegate._server.outbound.signing import active_secrets
from tidegate._server.time_sharing import in_steps

KEPT_OUTPUT_BYTES = 2 * 1024

_RETRYABLE_STATUSES = {408, 425, 429}
_REASONS = {"timed_out": "WORKFLOW_TIMED_OUT", "not_allowed": "URL_NOT_ALLOWED"}

FAILURE_TYPE = "run.failed"


class Call(NamedTuple):
    """Holds all that is needed for one call to a workflow's target."""

    run_id: str
    workflow_id: str
    source: str
    event_type: str | None
    number: int
    failures: int
    content_type: str | None
    content_encoding: str | None
    body: bytes
    name: str
    url: str
    secret: str
    previous_secret: str | None
    previous_expires_at: datetime | None


TARGET_FIELDS = Call._fields[Call._fields.index("name") :]

_r = runs.c
CALLS = select(
    *_r["id", "workflow_id", "source", "event_type"],
    _r.calls + 1,
    *_r["failures", "content_type", "content_encoding"],
    INPUT,
    *workflows.c[TARGET_FIELDS],
).join_from(runs, workflows, workflows.c.id == _r.workflow_id)
"""Each run's next call."""

_RECORD = (
    runs.update()
    .where(_r.id == bindparam("run"), _r.calls == bindparam("number"), _r.status == "running")
    .values(attempts=_r.attempts + bindparam("line"))
)


class CallResult(NamedTuple):
    """Holds the result of one call, and the time of its retry if it gets one."""

    call: Call
    reply: HttpResult
    reason: str | None
    """Why the call failed, or None for a success."""
    retry_ms: int | None = None

    @property
    def ends_in_failure(self) -> bool:
        return self.reason is not None and self.retry_ms is None


async def send(
    sender: Sender,
    call: Call,
    now: int,
    *,
    seconds: float,
    max_bytes: int,
    body_seconds: float | None = None,
) -> HttpResult:
    headers = {
        # HTTP's own meaning of a body with no type.
        "Content-Type": call.content_type or "application/octet-stream",
        "X-Run-Id": call.run_id,
        "X-Run-Source": call.source,
        "X-Workflow-Id": call.workflow_id,
    }
    if call.content_encoding:
        headers["Content-Encoding"] = call.content_encoding
    return await sender.post(
        call.url,
        call.run_id,
        call.body,
        active_secrets(call, now),
        headers,
        seconds=seconds,
        max_bytes=max_bytes,
        body_seconds=body_seconds,
    )


def reason_of(reply: HttpResult) -> str | None:
    if reply.status:
        return None if reply.is_success else "TARGET_ERROR"
    return _REASONS.get(reply.failure or "", "WORKFLOW_UNREACHABLE")


def is_retryable(reply: HttpResult) -> bool:
    """Returns whether the same call could succeed later."""
    return reply.status is None or reply.status >= 500 or reply.status in _RETRYABLE_STATUSES


async def record_results(
    connection: AsyncConnection, queue: Queue, results: Sequence[CallResult], now: int
) -> list[Event]:
    """Records the results on their runs, and returns the events for the caller to append.

    Recording a result a second time changes nothing.
    """
    events = []
    if failed := [each for each in results if each.ends_in_failure]:
        theirs = _r.id.in_([each.call.run_id for each in failed])
        found = await connection.execute(select(*_r["id", "calls", "status"]).where(theirs))
        open_calls = {(row.id, row.calls) for row in found if row.status == "running"}
        events = [
            failure_event(queue, call, call.name, reason)
            for call, _, reason, _ in failed
            if reason and (call.run_id, call.number) in open_calls
        ]
    async for step in in_steps(results):
        await connection.execute(_RECORD, [_values(each, now) for each in step])
    return events


def _values(result: CallResult, now: int) -> dict[str, object]:
    call, reply, reason, retry_ms = result
    if len(reply.body) > KEPT_OUTPUT_BYTES:
        reply = replace(reply, body=reply.body[:KEPT_OUTPUT_BYTES], failure="too_large")
    values = {"run": call.run_id, "number": call.number, "line": attempt_line(reply, call.number)}
    values |= {"failures": call.failures + bool(reason), "place": retry_ms or 0}
    if retry_ms is not None:
        return values | {
            "status": "queued",
            "stage": "retrying",
            "reason": None,
            "finished_ms": None,
        }
    status = "failed" if reason else "succeeded"
    return values | {"status": status, "stage": None, "reason": reason, "finished_ms": now}


def failure_event(queue: Queue, run: Any, workflow_name: str, reason: str) -> Event:
    """Builds the `run.failed` event.

    `run` must have `run_id`, `workflow_id`, `source` and `event_type`.
    """
    data = {name: getattr(run, name) for name in ("run_id", "workflow_id", "source", "event_type")}
    data |= {"workflow_name": workflow_name, "reason": reason}
    return own_event(FAILURE_TYPE, queue.project_id, queue.tenant_id, queue.env, data)


def may_start_runs(event: Event) -> bool:
    """Returns whether an event may trigger workflows.

    The failure of a run that a failure started triggers nothing, so failures can't loop.
    """
    return event.type != FAILURE_TYPE or msgspec.json.decode(event.data)["event_type"] != event.type
