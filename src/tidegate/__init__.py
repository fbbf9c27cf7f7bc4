"""Tidegate: the limits layer for multi-tenant APIs.

PYTEST_DONT_REWRITE keeps pytest from warning a suite that imports this package before it starts.
"""

from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit
from tidegate._core.lists import bounded_list
from tidegate._core.policy import Caller, Policy
from tidegate._core.verdict import Verdict
from tidegate._sdk.gates import AsyncGate, Gate
from tidegate._sdk.reservations import AsyncReservation, Reservation

__all__ = [
    "AsyncGate",
    "AsyncReservation",
    "Caller",
    "Gate",
    "Limit",
    "Policy",
    "Reservation",
    "TidegateError",
    "Verdict",
    "bounded_list",
]
