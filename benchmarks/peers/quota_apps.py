"""The application of `limited_apps.py`, on a plan with a quota or with one more plain limit."""

import json
import os
from datetime import UTC, datetime, timedelta

from limited_apps import PER_MINUTE, bare

from tidegate import AsyncGate, Caller, Policy
from tidegate.fastapi import install


def on_redis():
    """Each tenant has an anchor of its own. There are no credits, which need a server."""
    first, anchors = datetime(2020, 1, 1, tzinfo=UTC), {}

    def identify(request):
        tenant = request.headers["x-tenant-id"]
        if tenant not in anchors:
            anchors[tenant] = first + timedelta(minutes=61 * len(anchors))
        key = request.headers["x-key-id"]
        return Caller(key=key, tenant=tenant, plan="within", billing_anchor=anchors[tenant])

    policy, app = json.loads(os.environ["POLICY"]), bare()
    policy["default"]["ip"] = PER_MINUTE
    gate = AsyncGate(os.environ["GATE_URL"], on_failure="closed")
    install(app, gate=gate, policy=Policy.from_dict(policy), identify=identify)
    return app


def on_server():
    app, workspace = bare(), json.loads(os.environ["WORKSPACE"])
    options = {name: workspace[name] for name in ("secret_key", "project_id")}
    gate = AsyncGate(os.environ["GATE_URL"], on_failure="closed", timeout=10, **options)
    install(app, gate=gate, api_keys=True)
    return app
