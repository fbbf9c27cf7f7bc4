"""Describes records as their forms show them, so that a stale form can be recognised.

A name that its form has no field for is a fact that the form relies on. See `Form.rebase`.
"""

import hashlib
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tidegate._core.policy.layers import CAP_NAMES, WORKFLOW_MODES
from tidegate._server.console.forms import Form, State
from tidegate._server.console.policy_toml import limits_field, quotas_field
from tidegate._server.console.rendering import endpoint
from tidegate._server.db.schema import rfc_3339
from tidegate._server.features.keys.shapes import Key
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.features.webhooks.shapes import Webhook
from tidegate._server.features.workflows.shapes import Run, Workflow
from tidegate._server.features.workspaces.projects import Project

NO_PERMISSIONS = "[]"


def name(record: Project | Tenant | Workflow) -> State:
    return {"name": record.name}


def known_as(record: Project | Tenant | Workflow) -> State:
    """The name under which a record is offered for deletion."""
    return {"known_as": record.name}


def tenant_details(tenant: Tenant) -> State:
    fields = {"external_id": tenant.external_id or "", "metadata": _json(tenant.metadata)}
    return {**name(tenant), **fields}


def tenant_plan(tenant: Tenant) -> State:
    return {"plan": tenant.plan or "default"}


def tenant_overrides(tenant: Tenant) -> State:
    fields = {"limits": limits_field(tenant.limits, "key")}
    for cap in CAP_NAMES:
        fields[f"caps.{cap}"] = str((tenant.caps or {}).get(cap, ""))
    for mode in WORKFLOW_MODES:
        budget = (tenant.workflows or {}).get(mode)
        fields[f"workflows.{mode}"] = limits_field(budget, f"workflow-{mode}", "tenant")
    return fields


def tenant_quotas(tenant: Tenant) -> State:
    return {"quotas": quotas_field(tenant.quotas)}


def tenant_anchor(tenant: Tenant) -> State:
    return {"billing_anchor": _time(tenant.billing_anchor)}


def tenant_switch(tenant: Tenant) -> State:
    return {"disabled": str(tenant.disabled)}


def tenant_boost(tenant: Tenant) -> State:
    return {"boost": tenant.boost.model_dump_json() if tenant.boost else ""}


def key_details(key: Key) -> State:
    names = "" if key.permissions is None else ", ".join(key.permissions) or NO_PERMISSIONS
    return {
        "name": key.name or "",
        "limits": limits_field(key.limits, "key"),
        "permissions": names,
        "metadata": _json(key.metadata),
        "expires_at": _time(key.expires_at),
    }


def key_secret(key: Key) -> State:
    """Which secrets a rotation or a revocation would end."""
    return {"hint": key.hint, "status": key.status, "grace": _time(key.previous_expires_at)}


def grace_end(key: Key, now: datetime) -> datetime | None:
    """Returns when the secret from before a rotation stops working, if it still works."""
    if key.status != "active" or not key.previous_expires_at or key.previous_expires_at <= now:
        return None
    return min(key.previous_expires_at, key.expires_at or key.previous_expires_at)


def webhook_details(target: Webhook | Workflow) -> State:
    # The page never holds a URL's password or query, and 16 bits of their hash give nothing away.
    rest = "" if target.url == endpoint(target.url) else target.id + target.url
    return {
        "url": endpoint(target.url),
        "rest_of_url": hashlib.sha256(rest.encode()).hexdigest()[:4],
        "event_types": ", ".join(target.event_types or ()),
    }


def workflow_details(workflow: Workflow) -> State:
    fields = workflow.model_dump(include={"name", "mode", "on_limit", "schedule", "timezone"})
    return {**webhook_details(workflow), **{field: text or "" for field, text in fields.items()}}


def edited_url(form: Form, target: Webhook | Workflow) -> dict[str, Any]:
    """Returns the edit of a URL, or none if the form still has the part of it that it showed."""
    return {} if form.text("url") == endpoint(target.url) else {"url": form.text("url")}


def switch(target: Webhook | Workflow) -> State:
    return {"active": str(target.active)}


def signing_secret(target: Webhook | Workflow) -> State:
    return {"grace": _time(target.previous_expires_at)}


def run_retries(run: Run) -> State:
    return {"retries": str(run.retries)}


def _json(value: Mapping[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False) if value else ""


def _time(at: datetime | None) -> str:
    return rfc_3339(at).replace(".000Z", "Z") if at else ""
