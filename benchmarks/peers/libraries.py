"""The benchmarks' check on `limits` and on throttled-py, in the form that `harness.calls` takes."""

from contextlib import contextmanager

import limits
import limits.aio
import throttled

from benchmarks.workload import BUCKET_BURST, BUCKET_PER_MINUTE, KEYS, SIZE

_KEY_ITEM, _TENANT_ITEM = limits.RateLimitItemPerMinute(SIZE), limits.RateLimitItemPerHour(SIZE)


@contextmanager
def limits_check(url):
    storage = limits.storage.storage_from_string(url)
    hit = limits.strategies.SlidingWindowCounterRateLimiter(storage).hit
    yield lambda key, tenant: hit(_KEY_ITEM, key) and hit(_TENANT_ITEM, tenant)


@contextmanager
def limits_aio_check(url, _runner):
    # It is faster on redis-py than on coredis, its default.
    storage = limits.storage.storage_from_string(f"async+{url}", implementation="redispy")
    hit = limits.aio.strategies.SlidingWindowCounterRateLimiter(storage).hit

    async def check(key, tenant):
        return await hit(_KEY_ITEM, key) and await hit(_TENANT_ITEM, tenant)

    yield check


@contextmanager
def throttled_check(_url):
    store = _throttled_store()
    by_key, by_tenant = (
        throttled.Throttled(using="sliding_window", quota=quota, store=store).limit
        for quota in (throttled.per_min(SIZE), throttled.per_hour(SIZE))
    )
    yield lambda key, tenant: not (by_key(key).limited or by_tenant(tenant).limited)


@contextmanager
def throttled_bucket_check(_url):
    quota = throttled.per_min(BUCKET_PER_MINUTE, burst=BUCKET_BURST)
    take = throttled.Throttled(using="token_bucket", quota=quota, store=_throttled_store()).limit
    yield lambda key, _tenant: not take(key).limited


def _throttled_store():
    # Its default size of 1,024 would have it evict on every call.
    return throttled.MemoryStore(options={"MAX_SIZE": 100 * KEYS})
