"""A project's policy, tenants and keys in memory, for verifying keys with no database."""

from collections.abc import Collection
from itertools import islice

import msgspec

from tidegate._core.api_keys import KeyRecord, TenantRecord, refusal
from tidegate._core.errors import TidegateError
from tidegate._core.operations import LimitSet, compile_limits
from tidegate._core.policy import Layer, Policy, partner_subject, resolve, tenant_overrides

_CACHED_LIMIT_SETS = 4_096


class Judgement(msgspec.Struct, frozen=True, gc=False):
    """Says whether a key may be used. `key` and `tenant` are None only for API_KEY_INVALID."""

    code: str | None
    key: KeyRecord | None = None
    tenant: TenantRecord | None = None
    subject: str | None = None
    """What a valid key's key limits count: its id, or its (practice, client) pair."""


_INVALID = Judgement("API_KEY_INVALID")


class ProjectView:
    """A project in memory. One thread may change it while others verify keys."""

    def __init__(self, policy: Policy) -> None:
        self._keys: dict[str, KeyRecord] = {}
        self._by_digest: dict[bytes | None, KeyRecord] = {}
        self._tenants: dict[str, TenantRecord] = {}
        self._layers: dict[str, Layer] = {}
        self._client_count = 0
        self.set_policy(policy)

    @property
    def size(self) -> int:
        return len(self._keys) + len(self._tenants) + self._client_count

    def holds(self, digest: bytes) -> bool:
        key = self._by_digest.get(digest)
        return key is not None and key.tenant_id in self._tenants

    def judge(self, digest: bytes | None, client: str | None, now_ms: int) -> Judgement:
        """`digest` comes from `api_key_digest`."""
        key = self._by_digest.get(digest)
        tenant = None if key is None else self._tenants.get(key.tenant_id)
        if digest is None or key is None or tenant is None:
            return _INVALID
        if code := refusal(key, tenant, digest, client, now_ms):
            return Judgement(code, key, tenant)
        subject = partner_subject(tenant.id, client) if key.partner and client else key.id
        return Judgement(None, key, tenant, subject)

    def limits(self, key: KeyRecord, tenant: TenantRecord, units: tuple[str, ...] = ()) -> LimitSet:
        """Returns the limits that verifying this key checks, given amounts of these units.

        Verify makes no reservation, so it skips the concurrent limits.
        """
        # The cache is read first and replaced last, so a new one never gets an old policy's limits.
        cache = self._limit_sets
        name = (tenant.plan, self._layers.get(tenant.id), key.limits, units)
        limits = cache.get(name)
        if limits is None:
            policy = self.policy
            plan = tenant.plan if tenant.plan in policy.plans else None
            try:
                allowance = resolve(policy, plan, name[1], Layer(limits=key.limits))
            except TidegateError:
                # Overrides can arrive a moment before or after the policy that they fit.
                allowance = resolve(policy, plan)
            if len(cache) >= _CACHED_LIMIT_SETS:
                cache.clear()
            limits = cache[name] = compile_limits(allowance.limits, True, True, units, "slots")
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
        self._client_count += len(tenant.clients) - (len(old.clients) if old else 0)
        self._tenants[tenant.id] = tenant

    def put_key(self, key: KeyRecord) -> None:
        old = self._keys.get(key.id)
        self._keys[key.id] = self._by_digest[key.digest] = key
        if key.previous_digest:
            self._by_digest[key.previous_digest] = key
        if old is not None:
            for digest in {old.digest, old.previous_digest} - {key.digest, key.previous_digest}:
                self._by_digest.pop(digest, None)

    def drop_tenant(self, tenant_id: str) -> None:
        if tenant := self._tenants.pop(tenant_id, None):
            self._client_count -= len(tenant.clients)
            self._layers.pop(tenant_id, None)

    def drop_key(self, key_id: str) -> None:
        if key := self._keys.pop(key_id, None):
            self._by_digest.pop(key.digest, None)
            self._by_digest.pop(key.previous_digest, None)

    def drop_tenants_and_their_keys(self, tenant_ids: Collection[str]) -> None:
        if gone := set(tenant_ids):
            for tenant_id in gone:
                self.drop_tenant(tenant_id)
            for key_id in [key.id for key in self._keys.values() if key.tenant_id in gone]:
                self.drop_key(key_id)

    def shed(self) -> None:
        """Drop the oldest hundredth of the keys and tenants, for a holder that can fetch them."""
        for key_id in list(islice(self._keys, len(self._keys) // 100 + 1)):
            self.drop_key(key_id)
        for tenant_id in list(islice(self._tenants, len(self._tenants) // 100 + 1)):
            self.drop_tenant(tenant_id)
