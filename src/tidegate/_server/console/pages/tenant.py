"""One tenant: its meters, usage, plan, overrides and clients."""

from typing import Annotated, Any

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._core.json_input import parse_json
from tidegate._core.policy.layers import CAP_NAMES, WORKFLOW_MODES
from tidegate._server.console.charts import usage_chart
from tidegate._server.console.forms import Form
from tidegate._server.console.meters import Gauges
from tidegate._server.console.readings import read_tenant
from tidegate._server.console.routing import project_router
from tidegate._server.console.visit import Visit, Visiting
from tidegate._server.console.written import limits_field
from tidegate._server.db.pages import Paging
from tidegate._server.db.schema import moment
from tidegate._server.features.keys.rules import count_active
from tidegate._server.features.keys.shapes import IssuedKey
from tidegate._server.features.limits.plans import plan_summaries
from tidegate._server.features.tenants.shapes import Tenant, TenantEdit
from tidegate._server.web.fields import Name, Uuid, validate

_CLIENT = TypeAdapter(Name)

router = project_router("/tenants/{tenant_id}")


async def _tenant(visit: Visiting, tenant_id: Uuid) -> Tenant:
    tenant = await visit.services.tenants.get(visit.workspace_id, tenant_id)
    visit.require_own("tenant", tenant.project_id)
    return tenant


Viewed = Annotated[Tenant, Depends(_tenant)]


@router.get("")
async def view_tenant(visit: Visiting, tenant: Viewed) -> Response:
    return await tenant_page(visit, tenant)


async def tenant_page(visit: Visit, tenant: Tenant, issued: IssuedKey | None = None) -> Response:
    services, workspace_id = visit.services, visit.workspace_id
    policy = await services.policies.get(workspace_id, tenant.project_id)
    gauges = Gauges(policy, tenant)
    keys = await services.keys.page(
        workspace_id, visit.paging("keys_after"), tenant_id=tenant.id, env=visit.env
    )
    clients = await services.clients.page(workspace_id, tenant.id, visit.paging("clients_after"))
    async with services.database.read() as connection:
        active_keys = await count_active(connection, tenant.id, moment(services.clock()))
    chart = await usage_chart(visit, tenant.id)
    # Runs are not usage, and a refused sync run leaves no record but this count.
    refusals = await services.runs.refusals(
        workspace_id, Paging(1), tenant_id=tenant.id, env=visit.env
    )
    recent = (each for each in refusals.body["data"] if each.at >= chart.bars[0].usage.at)
    return visit.show(
        "tenant.html",
        f"/tenants/{tenant.id}",
        tenant=tenant,
        caps=gauges.allowance.caps,
        readings=await read_tenant(visit, tenant, gauges),
        chart=chart,
        refused_runs=next(recent, None),
        plans=plan_summaries(policy),
        overrides=_override_fields(tenant),
        keys=keys.body,
        active_keys=active_keys,
        clients=clients.body,
        issued=issued,
    )


@router.post("/plan")
async def change_plan(visit: Visiting, tenant: Viewed) -> Response:
    with visit.form.attempt("plan"):
        return await _save(visit, tenant, visit.form.body(TenantEdit, "plan"))
    return await tenant_page(visit, tenant)


@router.post("/overrides")
async def change_overrides(visit: Visiting, tenant: Viewed) -> Response:
    form = visit.form
    with form.attempt("overrides"):
        edit = form.body(
            TenantEdit,
            limits=typed_limits(form, "limits"),
            caps={name: form.number(f"caps.{name}") for name in CAP_NAMES},
            workflows={mode: typed_limits(form, f"workflows.{mode}") for mode in WORKFLOW_MODES},
        )
        return await _save(visit, tenant, edit)
    return await tenant_page(visit, tenant)


@router.post("/details")
async def change_details(visit: Visiting, tenant: Viewed) -> Response:
    with visit.form.attempt("details"):
        return await _save(visit, tenant, visit.form.body(TenantEdit, "name", "external_id"))
    return await tenant_page(visit, tenant)


@router.post("/disable")
async def disable_tenant(visit: Visiting, tenant: Viewed) -> Response:
    return await _save(visit, tenant, TenantEdit(disabled=True))


@router.post("/enable")
async def enable_tenant(visit: Visiting, tenant: Viewed) -> Response:
    return await _save(visit, tenant, TenantEdit(disabled=False))


@router.post("/delete")
async def delete_tenant(visit: Visiting, tenant: Viewed) -> Response:
    await visit.services.tenants.delete(visit.session, tenant.id)
    return visit.done("tenant-deleted", "/tenants")


@router.post("/clients")
async def add_client(visit: Visiting, tenant: Viewed) -> Response:
    with visit.form.attempt("new-client"):
        client = validate(_CLIENT, visit.form.text("client_id"), "client_id")
        await visit.services.clients.add(visit.session, tenant.id, client)
        return visit.done("client-added", f"/tenants/{tenant.id}")
    return await tenant_page(visit, tenant)


@router.post("/clients/remove")
async def remove_client(visit: Visiting, tenant: Viewed) -> Response:
    client = validate(_CLIENT, visit.form.values.get("client_id"), "client_id")
    await visit.services.clients.remove(visit.session, tenant.id, client)
    return visit.done("client-removed", f"/tenants/{tenant.id}")


def typed_limits(form: Form, field: str) -> Any:
    """Rates as they are, or a JSON list for limits that a rate can't express."""
    text = form.text(field)
    return parse_json(text.encode(), field) if text and text.startswith(("[", "{")) else text


async def _save(visit: Visit, tenant: Tenant, edit: TenantEdit) -> Response:
    await visit.services.tenants.update(visit.session, tenant.id, edit)
    return visit.done("tenant-saved", f"/tenants/{tenant.id}")


def _override_fields(tenant: Tenant) -> dict[str, Any]:
    fields: dict[str, Any] = {"limits": limits_field(tenant.limits, "key")}
    for name in CAP_NAMES:
        fields[f"caps.{name}"] = (tenant.caps or {}).get(name, "")
    for mode in WORKFLOW_MODES:
        budget = (tenant.workflows or {}).get(mode)
        fields[f"workflows.{mode}"] = limits_field(budget, f"workflow-{mode}", "tenant")
    return fields
