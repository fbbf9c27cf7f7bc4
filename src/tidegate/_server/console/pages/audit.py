"""Serves the audit log."""

import re

from fastapi import Response

from tidegate._core.audit_chain import AuditEntry
from tidegate._core.subjects import UUID_PATTERN
from tidegate._server.console.context import Context
from tidegate._server.console.routing import project_router
from tidegate._server.features.tenants.service import find_tenants
from tidegate._server.features.workspaces.secret_keys import secret_key_labels

_is_uuid = re.compile(UUID_PATTERN).fullmatch

router = project_router("/audit")


@router.get("")
@router.post("")
async def audit_page(ctx: Context) -> Response:
    """Lists audit entries. A POST also verifies the chain, which reads all of it."""
    services, workspace_id = ctx.services, ctx.workspace_id
    result = await services.audit.verify(workspace_id) if ctx.request.method == "POST" else None
    entries = (await services.audit.page(workspace_id, ctx.paging(), newest_first=True)).body
    about = {entry.sequence: _tenant_id(entry) for entry in entries["data"]}
    async with services.database.read() as connection:
        tenants = await find_tenants(connection, filter(_is_uuid, about.values()))
        actors = await secret_key_labels(connection, workspace_id)
    return ctx.render(
        "audit.html",
        "/audit",
        entries=entries,
        tenants={sequence: tenants.get(tenant_id) for sequence, tenant_id in about.items()},
        actors=actors,
        result=result,
    )


def _tenant_id(entry: AuditEntry) -> str:
    details = entry.details if isinstance(entry.details, dict) else {}
    return str(details.get("tenant_id") or entry.target_id)
