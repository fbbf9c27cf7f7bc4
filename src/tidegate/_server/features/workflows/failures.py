"""The `run.failed` event."""

from typing import Any

import msgspec

from tidegate._server.features.events.ledger import Event, own_event
from tidegate._server.features.workflows.queues import Queue

_TYPE = "run.failed"


def failure_event(queue: Queue, run: Any, workflow_name: str, reason: str) -> Event:
    """`run` has `run_id`, `workflow_id`, `source` and `event_type`."""
    data = {name: getattr(run, name) for name in ("run_id", "workflow_id", "source", "event_type")}
    data |= {"workflow_name": workflow_name, "reason": reason}
    return own_event(_TYPE, queue.project_id, queue.tenant_id, queue.env, data)


def may_start_runs(event: Event) -> bool:
    """The failure of a run that a failure started starts nothing, so no chain of them can loop."""
    return event.type != _TYPE or msgspec.json.decode(event.data)["event_type"] != _TYPE
