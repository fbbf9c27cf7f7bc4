"""Reads what the default, a plan, a tenant or a key sets. Each inherits from those before it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tidegate._core.bounds import Range
from tidegate._core.limits import Limits, Scope, counts_requests, encode_limits
from tidegate._core.policy.fields import Problems, inside, read_fields, read_integer
from tidegate._core.policy.limit_lists import read_limits
from tidegate._core.policy.quota_lists import read_quotas
from tidegate._core.quotas import Quotas, encode_quota
from tidegate._core.rates import UNLIMITED

CAP = Range(0, 1_000_000)
TENANT_MULTIPLIER = Range(0, 1_000_000)

CAP_NAMES = ("api_keys", "webhooks")
WORKFLOW_MODES = ("sync", "async")
TENANT_FIELDS = ("limits", "quotas", "caps", "workflows")
PLAN_FIELDS = ("limits", "quotas", "tenant_multiplier", "caps", "workflows")


class Layer(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """One level of settings. It is hashable, so what is resolved from it can be cached."""

    limits: Limits | None = None
    """None inherits the limits. An empty tuple is `unlimited`."""
    quotas: Quotas | None = None
    """None inherits the quotas."""
    tenant_multiplier: int | None = None
    caps: tuple[tuple[str, int], ...] = ()
    workflows: tuple[tuple[str, Limits], ...] = ()
    boost: int = 1
    """What a tenant's limits are multiplied by just now. It is not stored with the rest."""

    def document(self) -> dict[str, Any]:
        """Returns the stored form: only what is set, with every limit as an object."""
        fields = {
            "limits": None if self.limits is None else encode_limits(self.limits) or UNLIMITED,
            "quotas": None if self.quotas is None else [*map(encode_quota, self.quotas)],
            "tenant_multiplier": self.tenant_multiplier,
            "caps": dict(self.caps) or None,
            "workflows": {mode: encode_limits(set_) for mode, set_ in self.workflows} or None,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def over(self, base: "Layer") -> "Layer":
        multiplier = self.tenant_multiplier
        return Layer(
            limits=base.limits if self.limits is None else self.limits,
            quotas=base.quotas if self.quotas is None else self.quotas,
            tenant_multiplier=base.tenant_multiplier if multiplier is None else multiplier,
            caps=tuple(dict(base.caps + self.caps).items()),
            workflows=tuple(dict(base.workflows + self.workflows).items()),
        )


def tenant_overrides(given: Mapping[str, Any]) -> Layer:
    """Reads a tenant's own `TENANT_FIELDS`, as a user wrote them or as they are stored.

    None counts as left out. Store `.document()`, after `resolve` has accepted the result.
    """
    with Problems() as problems:
        return read_layer(read_fields(given, TENANT_FIELDS, "", problems), "", problems)


def key_overrides(given: Mapping[str, Any]) -> Layer:
    """Reads a key's overrides. It may set only `limits`, and only with the scope `key`."""
    with Problems() as problems:
        limits = read_fields(given, ("limits",), "", problems).get("limits")
        if limits is None:
            return Layer()
        return Layer(limits=_read_own_limits(limits, "limits", problems, ("key",)))


def read_layer(fields: Mapping[str, object], place: str, problems: Problems) -> Layer:
    limits = quotas = multiplier = None
    if "quotas" in fields:
        quotas = read_quotas(fields["quotas"], inside(place, "quotas"), problems)
    if "limits" in fields:
        limits = _read_own_limits(fields["limits"], inside(place, "limits"), problems)
    if "tenant_multiplier" in fields:
        at = inside(place, "tenant_multiplier")
        multiplier = read_integer(fields["tenant_multiplier"], TENANT_MULTIPLIER, at, problems)
    return Layer(
        limits=limits,
        quotas=quotas,
        tenant_multiplier=multiplier,
        caps=_read_caps(fields.get("caps"), inside(place, "caps"), problems),
        workflows=_read_budgets(fields.get("workflows"), inside(place, "workflows"), problems),
    )


def _read_own_limits(
    value: object, place: str, problems: Problems, scopes: tuple[Scope, ...] = ("key", "tenant")
) -> Limits:
    if isinstance(value, str) and value.strip().lower() == UNLIMITED:
        return ()
    return read_limits(value, place, problems, scopes=scopes)


def _read_caps(value: object, place: str, problems: Problems) -> tuple[tuple[str, int], ...]:
    caps = read_fields(value, CAP_NAMES, place, problems)
    return tuple(
        (name, read_integer(caps[name], CAP, f"{place}.{name}", problems))
        for name in CAP_NAMES
        if name in caps
    )


def _read_budgets(value: object, place: str, problems: Problems) -> tuple[tuple[str, Limits], ...]:
    budgets = read_fields(value, WORKFLOW_MODES, place, problems)

    def read(mode: str) -> Limits:
        at, name = f"{place}.{mode}", f"workflow-{mode}"
        limits = read_limits(budgets[mode], at, problems, name=name, scopes=("tenant",))
        if not all(map(counts_requests, limits)):
            problems.add(at, "counts the runs that start, so it can't have a unit or be concurrent")
        return limits

    return tuple((mode, read(mode)) for mode in WORKFLOW_MODES if mode in budgets)
