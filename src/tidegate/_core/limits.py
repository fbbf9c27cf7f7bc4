"""A limit: how many units, in what window, for whom."""

import re
from typing import Literal, Self, get_args

import msgspec

from tidegate._core.bounds import LIMIT_COST, LIMIT_SIZE, WINDOW_MS
from tidegate._core.errors import invalid, invalid_fields
from tidegate._core.rates import Rate, parse_rates, window_name

Algorithm = Literal["sliding", "fixed"]
Scope = Literal["key", "tenant"]

ID_PATTERN = "[a-z0-9][a-z0-9._-]{0,63}"
ID_RULE = "must be 1 to 64 of a-z 0-9 . _ -, starting with a letter or digit"
_ID = re.compile(ID_PATTERN)


class Limit(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """At most `limit` units in `window_ms`, for each key or for each tenant.

    Usage is kept under the id, window and algorithm, so changing `limit` keeps it.
    `cost`, if set, replaces the check's cost for this limit.
    """

    id: str
    limit: int
    window_ms: int
    algorithm: Algorithm = "sliding"
    scope: Scope = "key"
    cost: int | None = None

    def __post_init__(self) -> None:
        rules = (
            ("id", isinstance(self.id, str) and _ID.fullmatch(self.id), ID_RULE),
            ("limit", LIMIT_SIZE.holds(self.limit), LIMIT_SIZE.rule),
            ("window_ms", WINDOW_MS.holds(self.window_ms), WINDOW_MS.rule),
            ("algorithm", self.algorithm in get_args(Algorithm), "must be 'sliding' or 'fixed'"),
            ("scope", self.scope in get_args(Scope), "must be 'key' or 'tenant'"),
            ("cost", self.cost is None or LIMIT_COST.holds(self.cost), LIMIT_COST.rule),
        )
        if problems := {field: [rule] for field, kept, rule in rules if not kept}:
            raise invalid_fields(problems)

    @classmethod
    def parse(
        cls,
        rate: str,
        *,
        scope: Scope = "key",
        name: str | None = None,
        algorithm: Algorithm = "sliding",
        cost: int | None = None,
    ) -> Self:
        """The limit for one rate, such as `100/minute`.

        With a `name` the id is `<name>.<window>`, so a new size keeps usage. Without one the id
        includes the size, so `5/minute` and `100/minute` on one key count apart.
        """
        if not isinstance(rate, str):
            raise invalid("rate", "must be a string such as '100/minute'")
        try:
            first, *others = parse_rates(rate)
        except ValueError as problem:
            raise invalid("rate", str(problem)) from None
        if others:
            raise invalid("rate", f"{rate!r} holds several rates; parse them one by one")
        return cls(
            id=limit_id(first, scope, name),
            limit=first.size,
            window_ms=first.window_ms,
            algorithm=algorithm,
            scope=scope,
            cost=cost,
        )


def limit_id(rate: Rate, scope: Scope, name: str | None = None) -> str:
    stem = f"{scope}-{rate.size}" if name is None else name
    return f"{stem}.{window_name(rate.window_ms)}"
