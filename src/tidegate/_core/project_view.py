"""Holds a project's policy, tenants and keys in memory, to verify keys with no database."""

from collections.abc import Collection
from functools import lru_cache
from itertools import islice

import msgspec
from msgspec.structs import replace

from tidegate._core.api_keys import Digests, KeyRecord, TenantRecord, is_imported, refusal
from tidegate._core.errors import TidegateError
from tidegate._core.operations import LimitSet, compile_limits
from tidegate._core.policy import Layer, Policy, partner_subject, resolve, tenant_overrides
from tidegate._core.policy.resolving import quotas_of
from tidegate._core.quotas import Quotas

_CACHED_LIMIT_SETS = 4_096
_BYTES_PER_RECORD = 512
_PERMISSIONS_PER_RECORD = 4


class Judgement(msgspec.Struct, frozen=True, gc=False):
    """Says whether a key may be used. `key` and `tenant` are None only for API_KEY_INVALID."""

    code: str | None
    key: KeyRecord | None = None
    tenant: TenantRecord | None = None
    subject: str | None = None
    """What a valid key's key limits count: its id, or its tenant and client."""
    overrides: Layer | None = None
    """The tenant's own settings, with its boost if that is running."""


_INVALID = Judgement("API_KEY_INVALID")


class ProjectView:
    """A project in memory. One thread may change it while others verify keys."""

    def __init__(self, policy: Policy) -> None:
        self._keys: dict[str, KeyRecord] = {}
        self._by_digest: dict[bytes | None, KeyRecord] = {}
        self._tenants: dict[str, TenantRecord] = {}
        self._layers: dict[str, Layer] = {}
        self._by_external_id: dict[str | None, TenantRecord] = {}
        self._extra_size = 0
        self.has_imported_keys = False
        self.set_policy(policy)

    @property
    def size(self) -> int:
        """Counts the records. One with clients, metadata or permissions counts as several."""
        return len(self._keys) + len(self._tenants) + self._extra_size

    def holds(self, digest: bytes) -> bool:
        key = self._by_digest.get(digest)
        return key is not None and key.tenant_id in self._tenants

    def judge(self, digests: Digests, client: str | None, now_ms: int) -> Judgement:
        """Says whether a key may be used. `digests` comes from `api_key_digests`.

        A key that was imported under both of its hashes is refused if either record refuses it, and
        has only the permissions that both give it.
        """
        found = _INVALID
        for digest in digests:
            key = self._by_digest.get(digest)
            if key is None or (tenant := self._tenants.get(key.tenant_id)) is None:
                continue
            overrides = self.overrides(tenant, now_ms)
            if code := refusal(key, tenant, digest, client, now_ms):
                return Judgement(code, key, tenant, None, overrides)
            if found is _INVALID:
                subject = partner_subject(tenant.id, client) if key.partner and client else key.id
                found = Judgement(None, key, tenant, subject, overrides)
            elif found.key is not None and key.permissions is not None:
                first = key.permissions if found.key.permissions is None else found.key.permissions
                shared = tuple(name for name in first if name in key.permissions)
                found = replace(found, key=replace(found.key, permissions=shared))
        return found

    def tenant_by_external_id(self, external_id: str) -> TenantRecord | None:
        return self._by_external_id.get(external_id)

    def tenant(self, tenant_id: str) -> TenantRecord | None:
        return self._tenants.get(tenant_id)

    def quotas(self, tenant: TenantRecord) -> Quotas:
        return quotas_of(self.policy, tenant.plan, self._layers.get(tenant.id))

    def overrides(self, tenant: TenantRecord, now_ms: int) -> Layer | None:
        """Returns the tenant's own settings, with its boost if that is running."""
        layer = self._layers.get(tenant.id)
        return _boosted(layer, tenant.boost) if now_ms < tenant.boost_ends_ms else layer

    def limits(
        self, key: KeyRecord, tenant: TenantRecord, overrides: Layer | None, units: tuple[str, ...]
    ) -> LimitSet:
        """Returns the limits that verifying this key checks, given amounts of these units.

        Verify makes no reservation, so it skips the concurrent limits.
        """
        # The cache is read first and replaced last, so a new one never gets an old policy's limits.
        cache = self._limit_sets
        name = (tenant.plan, overrides, key.limits, units)
        limits = cache.get(name)
        if limits is None:
            policy = self.policy
            plan = tenant.plan if tenant.plan in policy.plans else None
            try:
                allowance = resolve(policy, plan, overrides, Layer(limits=key.limits))
            except TidegateError:
                # Overrides can arrive a moment before or after the policy that they fit.
                allowance = resolve(policy, plan)
            charged = allowance.limits + allowance.quotas
            if len(cache) >= _CACHED_LIMIT_SETS:
                cache.clear()
            limits = cache[name] = compile_limits(charged, True, True, units, "slots")
        return limits

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        self._limit_sets: dict[object, LimitSet] = {}

    def put_tenant(self, tenant: TenantRecord, overrides: Layer | None = None) -> None:
        """Adds or replaces a tenant. A caller that has read its `overrides` may pass them."""
        if tenant.overrides:
            self._layers[tenant.id] = overrides or tenant_overrides(tenant.overrides)
        else:
            self._layers.pop(tenant.id, None)
        old = self._tenants.get(tenant.id)
        self._tenants[tenant.id] = tenant
        self._extra_size += _tenant_extra(tenant)
        if tenant.external_id is not None:
            self._by_external_id[tenant.external_id] = tenant
        if old is not None:
            self._release(old, tenant)

    def put_key(self, key: KeyRecord) -> None:
        old = self._keys.get(key.id)
        self._keys[key.id] = self._by_digest[key.digest] = key
        if key.previous_digest:
            self._by_digest[key.previous_digest] = key
        self._extra_size += _key_extra(key)
        self.has_imported_keys = self.has_imported_keys or is_imported(key.digest)
        if old is not None:
            self._extra_size -= _key_extra(old)
            for digest in {old.digest, old.previous_digest} - {key.digest, key.previous_digest}:
                self._by_digest.pop(digest, None)

    def drop_tenant(self, tenant_id: str) -> None:
        if tenant := self._tenants.pop(tenant_id, None):
            self._release(tenant, None)
            self._layers.pop(tenant_id, None)

    def drop_key(self, key_id: str) -> None:
        if key := self._keys.pop(key_id, None):
            self._extra_size -= _key_extra(key)
            self._by_digest.pop(key.digest, None)
            self._by_digest.pop(key.previous_digest, None)

    def drop_tenants_and_their_keys(self, tenant_ids: Collection[str]) -> None:
        if gone := set(tenant_ids):
            for tenant_id in gone:
                self.drop_tenant(tenant_id)
            for key_id in [key.id for key in self._keys.values() if key.tenant_id in gone]:
                self.drop_key(key_id)

    def shed(self) -> None:
        """Drops the oldest hundredth of the keys and tenants, for a holder that can fetch them."""
        for key_id in list(islice(self._keys, len(self._keys) // 100 + 1)):
            self.drop_key(key_id)
        for tenant_id in list(islice(self._tenants, len(self._tenants) // 100 + 1)):
            self.drop_tenant(tenant_id)

    def _release(self, old: TenantRecord, new: TenantRecord | None) -> None:
        self._extra_size -= _tenant_extra(old)
        # Another tenant may have taken the external id in the same page of changes.
        if old is not new and self._by_external_id.get(old.external_id) is old:
            del self._by_external_id[old.external_id]


@lru_cache(_CACHED_LIMIT_SETS)
def _boosted(layer: Layer | None, factor: int) -> Layer:
    return replace(layer or Layer(), boost=factor)


def _tenant_extra(tenant: TenantRecord) -> int:
    return len(tenant.clients) + len(tenant.metadata) // _BYTES_PER_RECORD


def _key_extra(key: KeyRecord) -> int:
    names = len(key.permissions or ())
    return len(key.metadata) // _BYTES_PER_RECORD + names // _PERMISSIONS_PER_RECORD
