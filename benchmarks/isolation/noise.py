"""Prepares the two disturbances that the soak uses too.

`client` is a test client that also has a `database`, and a `target` for its workflows.
"""

import io
import json
import uuid
from datetime import UTC, datetime

from tests.support.rows import multiply
from tests.workflows.customer import Customer
from tidegate._server.features.workflows.tables import workflows


async def spent_tenant(client, event_type):
    """Returns a tenant whose budget is spent, and one of its 500 workflows on this event."""
    customer = await Customer.of(client, client.target, workflows={"async": "1/hour"})
    workflow = await customer.workflow(event_types=[event_type])
    await multiply(client.database, workflows, workflow["id"], 500)
    await customer.ended(await customer.start(workflow))
    return customer, workflow


def large_reports(client):
    """Returns a function that ingests a new batch of 10,000 events, a tenth of them denials."""
    at = datetime.now(UTC).isoformat()
    events = [
        {"at": at, "tenant_id": str(uuid.uuid4()), "route": "GET /", "count": 1}
        | ({"allowed": True} if number % 10 else {"allowed": False, "denied_by": "a"})
        for number in range(10_000)
    ]
    body = json.dumps(
        {"batch_id": "?", "project_id": client.workspace.project_id, "events": events}
    )

    def send():
        data = body.replace("?", str(uuid.uuid4()), 1).encode()
        return client.call("POST", "/v1/ingest", data=io.BytesIO(data))

    return send
