"""Finds what differs between two policies."""

from typing import Any

import msgspec

from tidegate._core.policy import Policy


class PolicyChange(msgspec.Struct, frozen=True):
    """One difference. `before` or `after` is None where the place is not set."""

    place: str
    before: Any
    after: Any


def policy_changes(before: Policy, after: Policy) -> list[PolicyChange]:
    return _between(before.document(), after.document(), "")


def _between(before: Any, after: Any, place: str) -> list[PolicyChange]:
    if isinstance(before, dict) and isinstance(after, dict):
        return [
            change
            for name in before | after
            for change in _between(before.get(name), after.get(name), f"{place}.{name}")
        ]
    return [] if before == after else [PolicyChange(place[1:], before, after)]
