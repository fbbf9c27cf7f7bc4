"""Tidegate's own events for control changes, written in the change's transaction."""

from sqlalchemy import select

from tidegate._core.audit_chain import AuditEntry
from tidegate._server.features.changes.service import Change, Changes
from tidegate._server.features.events.ledger import Ledger, own_event
from tidegate._server.features.keys.tables import api_keys


def report_changes(changes: Changes, ledger: Ledger) -> None:
    async def key_changed(change: Change, entry: AuditEntry) -> None:
        query = select(api_keys).where(api_keys.c.id == entry.target_id)
        key = (await change.connection.execute(query)).one()
        data = {"key_id": key.id, "name": key.name, "kind": key.kind, "hint": key.hint}
        if entry.action == "key.rotated":
            data["grace_seconds"] = entry.details["grace_seconds"]
        event = own_event(entry.action, key.project_id, key.tenant_id, key.env, data)
        await ledger.append(change.connection, change.workspace_id, [event])

    async def tenant_changed(change: Change, entry: AuditEntry) -> None:
        before, after = entry.details["before"], entry.details["after"]
        if "plan" in after:
            assert entry.project_id is not None
            data = {"plan": after["plan"], "previous_plan": before["plan"]}
            event = own_event(
                "tenant.plan_changed", entry.project_id, entry.target_id, "live", data
            )
            await ledger.append(change.connection, change.workspace_id, [event])

    for action in ("key.created", "key.rotated", "key.revoked"):
        changes.on(action, key_changed)
    changes.on("tenant.updated", tenant_changed)
