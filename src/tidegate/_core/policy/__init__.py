"""Reads and stores policies, and works out what a caller may do."""

from tidegate._core.policy.callers import Caller, partner_subject
from tidegate._core.policy.files import MAX_POLICY_BYTES
from tidegate._core.policy.layers import (
    CAP,
    TENANT_MULTIPLIER,
    Layer,
    key_overrides,
    tenant_overrides,
)
from tidegate._core.policy.policy import (
    BUILT_IN_POLICY,
    MAX_PLANS,
    MAX_ROUTES,
    Policy,
    parse_policy,
)
from tidegate._core.policy.resolving import Allowance, resolve
from tidegate._core.policy.routes import Route

__all__ = [
    "BUILT_IN_POLICY",
    "CAP",
    "MAX_PLANS",
    "MAX_POLICY_BYTES",
    "MAX_ROUTES",
    "TENANT_MULTIPLIER",
    "Allowance",
    "Caller",
    "Layer",
    "Policy",
    "Route",
    "key_overrides",
    "parse_policy",
    "partner_subject",
    "resolve",
    "tenant_overrides",
]
