"""Encodes the answers of the authorize routes."""

from typing import Any

import msgspec

from tidegate._core.errors import TidegateError, envelope
from tidegate._core.limits import encode_limits
from tidegate._core.operations import Operation, Result
from tidegate._core.refusals import refusal
from tidegate._sdk.enforcement.responses import Answer, Refusals, error_answer, limit_headers
from tidegate._server.hot.authorize.deciding import Decision
from tidegate._server.hot.authorize.parts import joined

OUTAGE_MS = 300_000

encode = msgspec.json.Encoder().encode
_refusals = Refusals()


def decision_fields(decision: Decision) -> dict[str, Any]:
    outcome, route = decision.outcome, decision.route
    caller, reserves = outcome.caller, decision.reserves
    fields: dict[str, Any] = {
        "allowed": outcome.refusal is None,
        "metered": decision.metered,
        "status": None,
        "headers": None,
        "body": None,
        "caller": caller
        and {
            "tenant_id": caller.tenant,
            "key_id": caller.key,
            "external_id": caller.external_id,
            "plan": caller.plan,
            "permissions": caller.permissions,
            "metadata": caller.metadata,
        },
        "reservation": joined(reserves) if reserves else None,
        "refund_on": () if route is None else route.refund_on_as_written,
        "outage_ms": 0,
    }
    if outcome.refusal is not None:
        return fields | _refusal_fields(_refusals.answer(outcome, None))
    fields["headers"], fields["outage_ms"] = limit_headers(outcome, None), _outage_ms(decision)
    if decision.always_settles and outcome.policy is not None and outcome.policy.units:
        fields["units"], fields["amounts"] = list(outcome.policy.units), dict(outcome.amounts)
    if decision.always_settles and reserves:
        fields["has_slots"] = any(each.limits.has_slots for each in reserves)
    if decision.local_checks:
        fields["local_checks"] = [_local_check(decision, each) for each in decision.local_checks]
    return fields


def reply_fields(reply: Decision | Result | TidegateError | None) -> dict[str, Any]:
    """Returns one reply of a batch. None stands for a call that needed the database."""
    if isinstance(reply, Decision):
        return decision_fields(reply)
    if reply is None:
        return {"cold": True}
    if isinstance(reply, TidegateError):
        return {"error": envelope(reply)}
    fields: dict[str, Any] = {"applied": reply.adjustment is not None, "metered": reply.metered}
    if reply.denied_by is not None:
        fields["denied_by"] = reply.denied_by
        fields["refusal"] = _refusal_fields(error_answer(refusal(reply)))
    return fields


def _local_check(decision: Decision, check: Operation) -> dict[str, Any]:
    """Leaves out slots and quotas, since a repeated pass has no reservation and no account."""
    limits = [each.source for each in check.limits.counted if not (each.has_slots or each.quota)]
    return {
        "by_address": not decision.is_of_caller(check),
        "tenant": check.tenant,
        "key": check.key,
        "limits": encode_limits(limits),
        "cost": check.cost,
        "amounts": dict(decision.outcome.amounts),
    }


def _refusal_fields(answer: Answer) -> dict[str, Any]:
    del answer.headers["Content-Length"]  # The client encodes the body again.
    return {"status": answer.status, "headers": answer.headers, "body": msgspec.Raw(answer.body)}


def _outage_ms(decision: Decision) -> int:
    route, key = decision.route, decision.judgement.key
    if route is not None and route.on_failure == "closed":
        return 0
    until = decision.at_ms + OUTAGE_MS
    if key is not None and decision.outcome.caller is not None:
        if key.expires_ms is not None:
            until = min(until, key.expires_ms)
        if key.digest not in decision.digests:  # This secret has been rotated out.
            until = min(until, key.previous_expires_ms)
    return until - decision.at_ms
