"""Tidegate: the limits layer for multi-tenant APIs."""

from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit
from tidegate._core.lists import bounded_list
from tidegate._core.policy import Caller, Policy
from tidegate._core.verdict import Verdict
from tidegate._sdk.gates import AsyncGate, Gate

__all__ = [
    "AsyncGate",
    "Caller",
    "Gate",
    "Limit",
    "Policy",
    "TidegateError",
    "Verdict",
    "bounded_list",
]
