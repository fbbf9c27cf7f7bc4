"""Makes the outbox's row for an event. It is a stored format, which both ORMs write."""

import uuid

from tidegate._core.events import published_event

TABLE_NAME = "tidegate_outbox"
WAITING_INDEX = "tidegate_outbox_waiting"


def new_row(
    *, tenant_id: object, type: object, data: object, env: object, id: object
) -> dict[str, str]:
    """Returns the columns that describe the event, or raises VALIDATION_FAILED."""
    event = published_event(tenant_id=tenant_id, type=type, data=data, env=env, id=id)
    return {
        "event_id": event.id or str(uuid.uuid4()),
        "tenant_id": event.tenant_id,
        "env": event.env,
        "type": event.type,
        "data": event.data.decode(),
    }
