"""Describes what each of a policy's plans allows, as data."""

from typing import Any

from tidegate._core.limits import encode_limits
from tidegate._core.policy import Policy, resolve
from tidegate._core.quotas import encode_quota
from tidegate._core.rates import UNLIMITED


def plan_summaries(policy: Policy) -> list[dict[str, Any]]:
    return [_plan(policy, name) for name in (None, *policy.plans)]


def _plan(policy: Policy, name: str | None) -> dict[str, Any]:
    allowance = resolve(policy, name)
    return {
        "name": name or "default",
        "limits": encode_limits(allowance.limits) or UNLIMITED,
        "quotas": [encode_quota(quota) for quota in allowance.quotas],
        "caps": allowance.caps,
        "workflows": {mode: encode_limits(each) for mode, each in allowance.workflows.items()},
        "module": resolve.__module__,
    }
