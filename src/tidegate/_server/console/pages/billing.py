"""Shows and changes the quotas, credits and billing periods of a tenant, and lists statements."""

import secrets
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Any

from fastapi import Response
from pydantic import TypeAdapter

from tidegate._core.periods import DEFAULT_ANCHOR_MS, period_around
from tidegate._server.console import states
from tidegate._server.console.charts import usage_chart
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.effects import quota_effects
from tidegate._server.console.forms import State
from tidegate._server.console.meters import Meter, TenantCounters
from tidegate._server.console.pages.tenant import CurrentTenant, actor_on_tenant, counters_of
from tidegate._server.console.readings import read_quotas
from tidegate._server.console.rendering import time_text
from tidegate._server.console.routing import project_router
from tidegate._server.db.pages import Paging
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.quotas.routes import csv_response
from tidegate._server.features.quotas.shapes import NewGrant
from tidegate._server.features.quotas.statements import StatementQuery
from tidegate._server.features.tenants.shapes import Tenant, TenantEdit
from tidegate._server.web.fields import RangeBound, validate

_ANCHOR = TypeAdapter[Any](RangeBound | None)

router = project_router()


@router.get("/tenants/{tenant_id}/billing")
async def billing_page(ctx: Context, tenant: CurrentTenant) -> Response:
    quotas, counters = ctx.services.quotas, await counters_of(ctx, tenant)
    query = StatementQuery(ctx.project.id, ctx.env, tenant.id, newest_first=True)
    statements, _ = await quotas.statements.page(ctx.workspace_id, query, ctx.paging())
    grants, _ = await quotas.credits.page(
        ctx.workspace_id, tenant.id, ctx.paging("credits_after"), ctx.env, newest_first=True
    )
    return ctx.render(
        "billing.html",
        _path(tenant),
        tenant=tenant,
        meters=await read_quotas(ctx, counters),
        chart=await usage_chart(ctx, tenant.id, "30d"),
        units=counters.policy.units,
        grants=grants,
        last_grant=await _last_grant(ctx, tenant),
        statements=statements,
    )


@router.get("/tenants/{tenant_id}/statements.csv")
async def tenants_statements(ctx: Context, tenant: CurrentTenant) -> Response:
    query = StatementQuery(ctx.project.id, ctx.env, tenant.id)
    return csv_response(await ctx.services.quotas.statements.as_csv(ctx.workspace_id, query))


@router.get("/statements.csv")
async def projects_statements(ctx: Context) -> Response:
    query = StatementQuery(ctx.project.id, ctx.env)
    return csv_response(await ctx.services.quotas.statements.as_csv(ctx.workspace_id, query))


@router.post("/tenants/{tenant_id}/credits")
async def grant_credits(ctx: Context, tenant: CurrentTenant) -> Response:
    form = ctx.form
    async with ctx.attempt("grant"):
        # Of two operators who answer one complaint, the second is shown the first's grant.
        actor = await ctx.actor_on(partial(_last_grant, ctx, tenant), dict)
        id = form.text("id") or f"console-{secrets.token_hex(6)}"
        new = form.body(NewGrant, "unit", "note", id=id, amount=form.number("amount"), env=ctx.env)
        meters = await read_quotas(ctx, await counters_of(ctx, tenant))
        form.confirm(list(_grant_effects(tenant, new, meters)))
        _, is_new = await ctx.services.quotas.credits.grant(actor, tenant.id, new)
        return ctx.back("credits-granted" if is_new else "credits-repeated", _path(tenant))
    return await billing_page(ctx, tenant)


@router.post("/tenants/{tenant_id}/quotas")
async def override_quotas(ctx: Context, tenant: CurrentTenant) -> Response:
    form = ctx.form
    async with ctx.attempt("quotas-dialog"):
        actor = await actor_on_tenant(ctx, tenant, states.tenant_quotas)
        edit = form.body(TenantEdit, quotas=form.text_or_json("quotas"))
        before = await counters_of(ctx, tenant)
        after = TenantCounters(before.policy, tenant.model_copy(update={"quotas": edit.quotas}))
        form.confirm(list(quota_effects(await read_quotas(ctx, before), after.allowance)))
        await ctx.services.tenants.update(actor, tenant.id, edit)
        return ctx.back("saved", _path(tenant))
    return await billing_page(ctx, tenant)


@router.post("/tenants/{tenant_id}/anchor")
async def change_anchor(ctx: Context, tenant: CurrentTenant) -> Response:
    form = ctx.form
    async with ctx.attempt("anchor"):
        actor = await actor_on_tenant(ctx, tenant, states.tenant_anchor)
        given = validate(_ANCHOR, form.text("billing_anchor"), "billing_anchor")
        edit = form.body(TenantEdit, billing_anchor=given)
        if edit.billing_anchor != tenant.billing_anchor:
            meters = await read_quotas(ctx, await counters_of(ctx, tenant))
            form.confirm(list(_anchor_effects(ctx, edit.billing_anchor, meters)))
        await ctx.services.tenants.update(actor, tenant.id, edit)
        return ctx.back("saved", _path(tenant))
    return await billing_page(ctx, tenant)


def _path(tenant: Tenant) -> str:
    return f"/tenants/{tenant.id}/billing"


async def _last_grant(ctx: RequestContext, tenant: Tenant) -> State:
    page, _ = await ctx.services.quotas.credits.page(
        ctx.workspace_id, tenant.id, Paging(1), ctx.env, newest_first=True
    )
    return {"last_grant": "".join(grant.id for grant in page["data"])}


def _grant_effects(tenant: Tenant, new: NewGrant, meters: list[Meter]) -> Iterator[str]:
    amount = f"{abs(new.amount):,} {new.env} {new.unit or 'requests'}"
    if new.amount > 0:
        yield f"{tenant.name} gets credits for {amount}. They don't expire."
    else:
        yield f"Credits for {amount} are taken back from {tenant.name}. Used ones stay used."
    for meter in meters:
        if meter.quota and meter.counter.limit.unit == new.unit and meter.takes_credits:
            yield f"Its balance is {meter.quota.credits:,} before this."
            quota, left = meter.rate, meter.quota.remaining
            yield f"Credits are spent after the quota of {quota}, which has {left:,} left."
            return
    yield f"It has no quota of {new.unit or 'requests'}, so they do nothing until it has one."


def _anchor_effects(
    ctx: RequestContext, anchor: datetime | None, meters: list[Meter]
) -> Iterator[str]:
    anchor_ms = DEFAULT_ANCHOR_MS if anchor is None else milliseconds(anchor)
    for meter in meters:
        assert meter.quota is not None
        _, end = period_around(meter.quota.period, anchor_ms, ctx.services.clock())
        yield (
            f"The running period of {meter.rate} closes now, with "
            f"{meter.quota.used:,} used in {ctx.env}. The next has the whole quota, and runs until "
            f"{time_text(moment(end))}."
        )
    yield (
        "It applies in both envs. Credits stay."
        if meters
        else "It has no quota, so no period ends."
    )
