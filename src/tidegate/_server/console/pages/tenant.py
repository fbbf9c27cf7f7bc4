"""Serves one tenant's page: its meters, usage, plan, overrides and clients."""

from itertools import islice
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._core.json_input import parse_json
from tidegate._core.policy.layers import CAP_NAMES, WORKFLOW_MODES
from tidegate._server.console.bounds import METERED_ROUTE_LIMITS, METERED_SUBJECTS
from tidegate._server.console.charts import usage_chart
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.forms import Form
from tidegate._server.console.meters import Meter, TenantCounters, read_meters
from tidegate._server.console.policy_toml import limits_field
from tidegate._server.console.routing import project_router
from tidegate._server.db.pages import Paging
from tidegate._server.db.schema import moment
from tidegate._server.features.keys.rules import count_active
from tidegate._server.features.keys.service import active_keys_of
from tidegate._server.features.keys.shapes import IssuedKey
from tidegate._server.features.limits.plans import plan_summaries
from tidegate._server.features.tenants.clients import clients_of
from tidegate._server.features.tenants.shapes import Tenant, TenantEdit
from tidegate._server.web.fields import Name, Uuid, validate

_CLIENT = TypeAdapter(Name)

router = project_router("/tenants/{tenant_id}")

_KEY_METERS_SHOWN = 25


class TenantMeters(NamedTuple):
    """Holds the meters that a tenant's page shows, and says what was left out."""

    meters: list[Meter]
    hidden: int
    """Meters that were read, and are emptier than those shown."""
    is_partial: bool
    """Whether there are counters that were not read."""


async def _tenant(ctx: Context, tenant_id: Uuid) -> Tenant:
    tenant = await ctx.services.tenants.get(ctx.workspace_id, tenant_id)
    ctx.require_own("tenant", tenant.project_id)
    return tenant


CurrentTenant = Annotated[Tenant, Depends(_tenant)]


@router.get("")
async def view_tenant(ctx: Context, tenant: CurrentTenant) -> Response:
    return await tenant_page(ctx, tenant)


async def tenant_page(
    ctx: RequestContext, tenant: Tenant, issued: IssuedKey | None = None
) -> Response:
    services, workspace_id = ctx.services, ctx.workspace_id
    policy = await services.policies.get(workspace_id, tenant.project_id)
    counters = TenantCounters(policy, tenant)
    keys = await services.keys.page(
        workspace_id, ctx.paging("keys_after"), tenant_id=tenant.id, env=ctx.env
    )
    clients = await services.clients.page(workspace_id, tenant.id, ctx.paging("clients_after"))
    async with services.database.read() as connection:
        active_keys = await count_active(connection, tenant.id, moment(services.clock()))
    chart = await usage_chart(ctx, tenant.id)
    # Runs are not usage, and a refused sync run leaves no record but this count.
    refusals = await services.runs.refusals(
        workspace_id, Paging(1), tenant_id=tenant.id, env=ctx.env
    )
    recent = (each for each in refusals.body["data"] if each.at >= chart.bars[0].usage.at)
    return ctx.render(
        "tenant.html",
        f"/tenants/{tenant.id}",
        tenant=tenant,
        caps=counters.allowance.caps,
        readings=await _read_tenant_meters(ctx, tenant, counters),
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
async def change_plan(ctx: Context, tenant: CurrentTenant) -> Response:
    with ctx.form.attempt("plan"):
        return await _save(ctx, tenant, ctx.form.body(TenantEdit, "plan"))
    return await tenant_page(ctx, tenant)


@router.post("/overrides")
async def change_overrides(ctx: Context, tenant: CurrentTenant) -> Response:
    form = ctx.form
    with form.attempt("overrides"):
        edit = form.body(
            TenantEdit,
            limits=limits_input(form, "limits"),
            caps={name: form.number(f"caps.{name}") for name in CAP_NAMES},
            workflows={mode: limits_input(form, f"workflows.{mode}") for mode in WORKFLOW_MODES},
        )
        return await _save(ctx, tenant, edit)
    return await tenant_page(ctx, tenant)


@router.post("/details")
async def change_details(ctx: Context, tenant: CurrentTenant) -> Response:
    with ctx.form.attempt("details"):
        return await _save(ctx, tenant, ctx.form.body(TenantEdit, "name", "external_id"))
    return await tenant_page(ctx, tenant)


@router.post("/disable")
async def disable_tenant(ctx: Context, tenant: CurrentTenant) -> Response:
    return await _save(ctx, tenant, TenantEdit(disabled=True))


@router.post("/enable")
async def enable_tenant(ctx: Context, tenant: CurrentTenant) -> Response:
    return await _save(ctx, tenant, TenantEdit(disabled=False))


@router.post("/delete")
async def delete_tenant(ctx: Context, tenant: CurrentTenant) -> Response:
    await ctx.services.tenants.delete(ctx.session, tenant.id)
    return ctx.redirect("tenant-deleted", "/tenants")


@router.post("/clients")
async def add_client(ctx: Context, tenant: CurrentTenant) -> Response:
    with ctx.form.attempt("new-client"):
        client = validate(_CLIENT, ctx.form.text("client_id"), "client_id")
        await ctx.services.clients.add(ctx.session, tenant.id, client)
        return ctx.redirect("client-added", f"/tenants/{tenant.id}")
    return await tenant_page(ctx, tenant)


@router.post("/clients/remove")
async def remove_client(ctx: Context, tenant: CurrentTenant) -> Response:
    client = validate(_CLIENT, ctx.form.values.get("client_id"), "client_id")
    await ctx.services.clients.remove(ctx.session, tenant.id, client)
    return ctx.redirect("client-removed", f"/tenants/{tenant.id}")


def limits_input(form: Form, field: str) -> Any:
    """Reads a limits field, which holds rates, or JSON for limits that a rate can't express."""
    text = form.text(field)
    return parse_json(text.encode(), field) if text and text.startswith(("[", "{")) else text


async def _save(ctx: RequestContext, tenant: Tenant, edit: TenantEdit) -> Response:
    await ctx.services.tenants.update(ctx.session, tenant.id, edit)
    return ctx.redirect("tenant-saved", f"/tenants/{tenant.id}")


def _override_fields(tenant: Tenant) -> dict[str, Any]:
    fields: dict[str, Any] = {"limits": limits_field(tenant.limits, "key")}
    for name in CAP_NAMES:
        fields[f"caps.{name}"] = (tenant.caps or {}).get(name, "")
    for mode in WORKFLOW_MODES:
        budget = (tenant.workflows or {}).get(mode)
        fields[f"workflows.{mode}"] = limits_field(budget, f"workflow-{mode}", "tenant")
    return fields


async def _read_tenant_meters(
    ctx: RequestContext, tenant: Tenant, counters: TenantCounters
) -> TenantMeters | None:
    """Reads the tenant's own meters, and the fullest of its keys', clients' and routes'.

    Returns None while metering is off.
    """
    services, now = ctx.services, moment(ctx.services.clock())
    async with services.database.read() as connection:
        keys = await active_keys_of(connection, [tenant.id], ctx.env, now, METERED_SUBJECTS + 1)
        clients = await clients_of(connection, [tenant.id], METERED_SUBJECTS + 1)
    client_ids = [client.client_id for client in clients[:METERED_SUBJECTS]]
    own = list(counters.of_subjects(keys[:METERED_SUBJECTS], client_ids))
    shared = counters.shared() + counters.budgets()
    meters = await read_meters(services.store, ctx.namespace, shared + own)
    if meters is None:
        return None
    of_tenant, of_keys = meters[: len(shared)], _fullest_first(meters[len(shared) :])
    # The busiest keys go first, in case there are more route limits than are read.
    every = counters.on_routes(meter.counter for meter in of_keys)
    on_routes = list(islice(every, METERED_ROUTE_LIMITS + 1))
    of_routes = await read_meters(services.store, ctx.namespace, on_routes[:METERED_ROUTE_LIMITS])
    of_keys = _fullest_first(of_keys + [meter for meter in of_routes or () if meter.used])
    # By name, so that meters don't trade places as they move. Only a refusing one goes first.
    shown = sorted(of_keys[:_KEY_METERS_SHOWN], key=lambda m: (m.counter.label, m.counter.limit.id))
    return TenantMeters(
        sorted(shown + of_tenant, key=lambda meter: -(meter.wait_ms or 0)),
        max(len(of_keys) - _KEY_METERS_SHOWN, 0),
        max(len(keys), len(clients)) > METERED_SUBJECTS or len(on_routes) > METERED_ROUTE_LIMITS,
    )


def _fullest_first(meters: list[Meter]) -> list[Meter]:
    return sorted(meters, key=lambda meter: meter.urgency, reverse=True)
