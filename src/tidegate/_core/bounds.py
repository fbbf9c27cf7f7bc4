"""The numbers that bound a check."""

from typing import NamedTuple

MB = 2**20
MAX_TOTAL = 2**53 - 1
"""Sums and times stop growing here, since Lua and JavaScript can't count further exactly."""


class Range(NamedTuple):
    least: int
    most: int

    def holds(self, value: object) -> bool:
        return type(value) is int and self.least <= value <= self.most

    @property
    def rule(self) -> str:
        return f"must be an integer from {self.least:,} to {self.most:,}"


def as_integer(value: object) -> object:
    """Returns a whole float, such as JSON's `1.0`, as an int, and any other value as it is."""
    return int(value) if type(value) is float and value.is_integer() else value


LIMIT_SIZE = Range(1, 1_000_000_000)
UNIT_LIMIT_SIZE = Range(1, 10**15 - 1)
AMOUNT = Range(0, 10**15 - 1)
WINDOW_MS = Range(1_000, 31 * 86_400_000)
CHECK_COST = Range(0, 1_000)
LIMIT_COST = Range(1, 1_000)
LIMITS_PER_CHECK = Range(1, 32)
MAX_LIMITS_PER_UNIT = 8
MAX_AMOUNTS_PER_CHECK = 32
LEASE_MS = Range(1_000, 3_600_000)
CHECKS_PER_BATCH = Range(1, 1_000)

MAX_JSON_BYTES = 5 * MB
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 250_000
MAX_JSON_FIELDS = 50_000
