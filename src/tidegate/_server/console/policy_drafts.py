"""Ties a draft to the policy that it started from, and merges it with later changes."""

import base64
from typing import Any, NamedTuple, Self

import msgspec

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.json_input import parse_json
from tidegate._core.policy import Policy
from tidegate._server.console.wording import describe_both


class Base(NamedTuple):
    """The policy that a draft started from. It travels with the draft, so any node can merge."""

    policy: Policy
    sequence: int
    """The audit entry of the policy's last change, or 0."""

    def encoded(self) -> str:
        both = msgspec.json.encode([self.sequence, self.policy.document()])
        return base64.urlsafe_b64encode(both).decode()

    @classmethod
    def decoded(cls, text: str, in_force: Policy) -> Self:
        try:
            sequence, document = parse_json(base64.urlsafe_b64decode(text))
            is_current = document == in_force.document()
            policy = in_force if is_current else Policy.from_dict(document)
            return cls(policy, min(max(int(sequence), 0), 2**62))
        except (ValueError, TypeError, TidegateError):
            raise invalid("base", "must be the policy that the editor was opened with") from None


class Clash(NamedTuple):
    """A place that both a draft and someone else have changed, each in their own way."""

    place: str
    mine: str | None
    theirs: str | None


class Merge(NamedTuple):
    document: dict[str, Any]
    """Both sets of changes. Where they clash, it has the draft's."""
    clashes: list[Clash]


def merge(base: Policy, mine: Policy, theirs: Policy) -> Merge:
    clashes: list[Clash] = []

    def merged(place: str, old: Any, own: Any, other: Any) -> Any:
        if own in (old, other):
            return other
        if other == old:
            return own
        if place == ".units":
            dropped = set(old or ()) - (set(own or ()) & set(other or ()))
            both = dict.fromkeys([*(other or ()), *(own or ())])
            return [unit for unit in both if unit not in dropped]
        if not (isinstance(own, dict) and isinstance(other, dict)):
            clashes.append(Clash(place[1:], *describe_both(own, other)))
            return own
        fields = {
            name: merged(f"{place}.{name}", (old or {}).get(name), own.get(name), other.get(name))
            for name in other | own
        }
        return {name: value for name, value in fields.items() if value is not None}

    return Merge(merged("", base.document(), mine.document(), theirs.document()), clashes)
