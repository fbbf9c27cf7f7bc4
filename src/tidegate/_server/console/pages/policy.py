"""The policy in force, its editor, and the limits page."""

import asyncio

from fastapi import Response

from tidegate._core.errors import TidegateError
from tidegate._core.policy import Policy
from tidegate._server.console.policy_review import fingerprint, review
from tidegate._server.console.routing import project_router
from tidegate._server.console.visit import Visit, Visiting
from tidegate._server.console.written import policy_toml
from tidegate._server.features.limits.page import limits_page

_OVERTAKEN = (
    "The policy was changed by someone else while you edited. "
    "The changes below are now against theirs. Check them, then apply again."
)

router = project_router("/policy")


@router.get("")
async def policy_page(visit: Visiting) -> Response:
    page = limits_page(await _in_force(visit), visit.services.settings)
    return visit.show("policy.html", "/policy", limits=page)


@router.get("/limits")
async def all_limits_page(visit: Visiting) -> Response:
    page = limits_page(await _in_force(visit), visit.services.settings)
    return visit.show("limits.html", "/policy/limits", limits=page)


@router.get("/edit")
@router.post("/edit")
async def editor_page(visit: Visiting) -> Response:
    """A draft that is sent here is reviewed, and changes nothing."""
    policy, draft = await _in_force(visit), visit.form.values.get("draft")
    return visit.show(
        "policy_editor.html",
        "/policy/edit",
        draft=policy_toml(policy) if draft is None else draft,
        review=None if draft is None else await asyncio.to_thread(review, policy, draft),
        base=visit.form.text("base") or fingerprint(policy),
    )


@router.post("")
async def apply_policy(visit: Visiting) -> Response:
    form = visit.form

    def require_base(in_force: Policy) -> None:
        if form.text("base") != fingerprint(in_force):
            # Only with this warning may the draft move on to the newer policy.
            form.values["base"] = fingerprint(in_force)
            raise TidegateError("CONFLICT", _OVERTAKEN)

    with form.attempt("policy"):
        draft = form.values.get("draft", "").encode()
        await visit.services.policies.put(visit.session, visit.project.id, draft, require_base)
        return visit.done("policy-applied", "/policy")
    return await editor_page(visit)


async def _in_force(visit: Visit) -> Policy:
    return await visit.services.policies.get(visit.workspace_id, visit.project.id)
