"""Serves the current policy, its editor, and the limits page."""

from fastapi import Response

from tidegate._core.errors import TidegateError
from tidegate._core.feed_for_0_1 import notice_for_0_1
from tidegate._core.policy import Policy
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.policy_review import fingerprint, review
from tidegate._server.console.policy_toml import policy_toml
from tidegate._server.console.routing import project_router
from tidegate._server.features.limits.page import limits_page
from tidegate._server.time_sharing import off_loop

_EDIT_CONFLICT = (
    "The policy was changed by someone else while you edited. "
    "The changes below are now against theirs. Check them, then apply again."
)

router = project_router("/policy")


@router.get("")
async def policy_page(ctx: Context) -> Response:
    policy = await _current_policy(ctx)
    page = await off_loop(limits_page, policy, ctx.services.settings)
    notice = await off_loop(lambda: notice_for_0_1(policy.document()))
    return ctx.render("policy.html", "/policy", limits=page, notice_for_0_1=notice)


@router.get("/limits")
async def all_limits_page(ctx: Context) -> Response:
    page = await off_loop(limits_page, await _current_policy(ctx), ctx.services.settings)
    return ctx.render("limits.html", "/policy/limits", limits=page, notice_for_0_1=None)


@router.get("/edit")
@router.post("/edit")
async def editor_page(ctx: Context) -> Response:
    """Shows the editor. A draft that is posted here is reviewed, and changes nothing."""
    policy, draft = await _current_policy(ctx), ctx.form.values.get("draft")
    found, refusal = None, None
    if draft is not None:
        found = await off_loop(review, policy, draft)
        if found.differences and ctx.form.error is None:
            refusal = await _refusal(ctx, draft)
    return ctx.render(
        "policy_editor.html",
        "/policy/edit",
        draft=await off_loop(policy_toml, policy) if draft is None else draft,
        review=found,
        refusal=refusal,
        base=ctx.form.text("base") or await off_loop(fingerprint, policy),
    )


@router.post("")
async def apply_policy(ctx: Context) -> Response:
    form = ctx.form

    def require_base(current: Policy) -> None:
        if form.text("base") != fingerprint(current):
            # Only with this warning may the draft move on to the newer policy.
            form.values["base"] = fingerprint(current)
            raise TidegateError("CONFLICT", _EDIT_CONFLICT)

    with form.attempt("policy"):
        draft = form.values.get("draft", "").encode()
        await ctx.services.policies.put(ctx.session, ctx.project.id, draft, require_base)
        return ctx.redirect("policy-applied", "/policy")
    return await editor_page(ctx)


async def _refusal(ctx: Context, draft: str) -> str | None:
    """Returns why the project's tenants or keys would not fit a valid draft, if they would not."""
    try:
        await ctx.services.policies.put(ctx.session, ctx.project.id, draft.encode(), dry_run=True)
    except TidegateError as error:
        if error.code != "CONFLICT":
            raise
        return error.message
    return None


async def _current_policy(ctx: RequestContext) -> Policy:
    return await ctx.services.policies.get(ctx.workspace_id, ctx.project.id)
