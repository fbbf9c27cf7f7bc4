"""Serves the current policy, its editor, and the limits page."""

from typing import Any

from fastapi import Response

from tidegate._core.errors import TidegateError
from tidegate._core.feed_for_0_1 import notice_for_0_1
from tidegate._core.policy import Policy, parse_policy
from tidegate._core.policy.resolving import quotas_of
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.history import read_history
from tidegate._server.console.meters import limit_rate
from tidegate._server.console.policy_drafts import Base, merge
from tidegate._server.console.policy_review import review
from tidegate._server.console.policy_toml import policy_toml
from tidegate._server.console.routing import admins_only, project_router
from tidegate._server.db.pages import Paging
from tidegate._server.features.audit.service import AuditFilter
from tidegate._server.features.limits.page import limits_page
from tidegate._server.time_sharing import off_loop

_CONFLICT = "It conflicts with a change that was made while you edited."
_LATER_CHANGES_SHOWN = Paging(10)

router = project_router("/policy")


@router.get("")
async def policy_page(ctx: Context) -> Response:
    return await _summary(ctx, "policy.html", "/policy")


@router.get("/limits")
async def all_limits_page(ctx: Context) -> Response:
    return await _summary(ctx, "limits.html", "/policy/limits")


@router.get("/edit")
@router.post("/edit")
@admins_only
async def editor_page(ctx: Context) -> Response:
    """Shows the editor. A draft that is posted here is reviewed, and changes nothing."""
    form, latest = ctx.form, await _latest(ctx)
    values: dict[str, Any] = dict.fromkeys(("review", "later", "refusal", "old_sdks"))
    if (draft := form.values.get("draft")) is None:
        base, draft = latest, await off_loop(policy_toml, latest.policy)
    else:
        base = await _base(ctx, latest)
        found = values["review"] = await off_loop(review, base.policy, draft)
        if found.policy == latest.policy:  # Someone has made the very same changes.
            base, values["review"] = latest, found._replace(differences=[])
        elif base.policy != latest.policy:
            values["later"] = await _later_changes(ctx, base, found.policy, latest.policy)
        elif found.policy is not None:
            values["refusal"] = await _refusal(ctx, draft)
            values["old_sdks"] = await _old_sdks(ctx, found.policy)
    encoded = await off_loop(base.encoded)
    return ctx.render("policy_editor.html", "/policy/edit", draft=draft, base=encoded, **values)


@router.post("/merge")
async def merge_draft(ctx: Context) -> Response:
    """Adds the later changes to a draft, for another review. It changes nothing either."""
    form, latest = ctx.form, await _latest(ctx)
    base = await _base(ctx, latest)

    def merged_text() -> str:
        mine = parse_policy(form.values.get("draft", "").encode())
        return policy_toml(Policy.from_dict(merge(base.policy, mine, latest.policy).document))

    async with ctx.attempt("policy"):
        form.values["draft"] = await off_loop(merged_text)
        form.values["base"] = await off_loop(latest.encoded)
    return await editor_page(ctx)


@router.post("")
async def apply_policy(ctx: Context) -> Response:
    base = await _base(ctx, await _latest(ctx))

    def require_base(in_force: Policy) -> None:
        if in_force != base.policy:
            raise TidegateError("CONFLICT", _CONFLICT)

    async with ctx.attempt("policy"):
        draft = ctx.form.values.get("draft", "").encode()
        await ctx.services.policies.put(ctx.actor(), ctx.project.id, draft, require_base)
        return ctx.redirect("policy-applied", "/policy")
    return await editor_page(ctx)


async def _summary(ctx: RequestContext, template: str, path: str) -> Response:
    policy = await _in_force(ctx)
    quotas = {
        name: "; ".join(map(limit_rate, quotas_of(policy, name, None)))
        for name in ("default", *policy.plans)
    }
    limits = await off_loop(limits_page, policy, ctx.services.settings)
    return ctx.render(
        template,
        path,
        limits=limits,
        quotas=quotas,
        addresses=policy.address_rules,
        old_sdks=await _old_sdks(ctx, policy),
    )


async def _in_force(ctx: RequestContext) -> Policy:
    return await ctx.services.policies.get(ctx.workspace_id, ctx.project.id)


def _changes_after(ctx: RequestContext, sequence: int) -> AuditFilter:
    return AuditFilter(kind="policy.updated", target_id=ctx.project.id, after=sequence)


async def _latest(ctx: RequestContext) -> Base:
    # The log is read first, so that a change between the two reads is still listed as later.
    only = _changes_after(ctx, 0)
    page, _ = await ctx.services.audit.page(ctx.workspace_id, Paging(1), only, newest_first=True)
    return Base(await _in_force(ctx), page["data"][0].sequence if page["data"] else 0)


async def _base(ctx: RequestContext, latest: Base) -> Base:
    if ctx.form.text("base") is None and ctx.request.url.path.endswith("/edit"):
        return latest
    return await off_loop(Base.decoded, ctx.form.text("base") or "", latest.policy)


async def _later_changes(
    ctx: RequestContext, base: Base, mine: Policy | None, in_force: Policy
) -> dict[str, Any]:
    """Returns who changed what since the draft was opened, and where the draft clashes with it."""
    lines = await read_history(ctx, _LATER_CHANGES_SHOWN, _changes_after(ctx, base.sequence))
    clashes = (await off_loop(merge, base.policy, mine, in_force)).clashes if mine else []
    return {"lines": lines, "clashes": clashes}


async def _refusal(ctx: RequestContext, draft: str) -> TidegateError | None:
    """Returns why the project's tenants or keys would not fit a valid draft, if they would not."""
    try:
        await ctx.services.policies.put(ctx.session, ctx.project.id, draft.encode(), dry_run=True)
    except TidegateError as error:
        if error.code != "CONFLICT":
            raise
        ctx.form.mentions = await ctx.mentions_in(error)
        return error
    return None


async def _old_sdks(ctx: RequestContext, policy: Policy) -> dict[str, Any] | None:
    """Returns a warning, if an SDK of release 0.1 follows and can't enforce all of the policy."""
    seen_at = await ctx.services.old_followers.last_seen(ctx.project.id)
    notice = await off_loop(lambda: notice_for_0_1(policy.document())) if seen_at else None
    return {"seen_at": seen_at, "notice": notice} if notice else None
