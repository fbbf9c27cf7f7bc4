"""Chooses a store by its URL."""

import re

from tidegate._core.errors import extra_missing, invalid
from tidegate._core.operations import OnFailure
from tidegate._counters.clock import REAL_TIME, Timekeeper
from tidegate._counters.failover import Breaker, Failover
from tidegate._counters.memory import MAX_COUNTERS, MemoryStore
from tidegate._counters.store import DirectStore

DEFAULT_TIMEOUT_SECONDS = 0.5

_SCHEMES = (
    "must be memory://, or start with redis[s]://, redis[s]+sentinel://, redis[s]+cluster://, "
    "valkey[s]:// or unix://"
)
is_redis_url = re.compile(
    r"((redis|valkey)(s?(\+(sentinel|cluster))?|\+(unix|socket))|unix)://", re.IGNORECASE
).match


def open_store(
    url: str, on_failure: OnFailure, timeout: float, time: Timekeeper = REAL_TIME
) -> DirectStore:
    """Builds the store without connecting. No error repeats the URL, which may hold a password."""
    url, failover = url.strip(), Failover(on_failure, time)
    if url.lower() == "memory://":
        return MemoryStore(failover, MAX_COUNTERS, time.now_ms)
    if is_redis_url(url):
        try:
            return _open_redis(url, failover, timeout)
        except ModuleNotFoundError as missing:
            raise extra_missing("A Redis URL", "redis") from missing
    raise invalid("url", _SCHEMES)


def _open_redis(url: str, failover: Failover, timeout: float) -> DirectStore:
    # These need the redis extra, so they are imported only for a Redis URL.
    from tidegate._counters.redis.cluster import ClusterStore
    from tidegate._counters.redis.endpoint import EndpointStore
    from tidegate._counters.redis.server import Connector, SentinelPrimary
    from tidegate._counters.redis.store import RedisStore
    from tidegate._counters.redis.urls import parse_redis_url

    connector = Connector(parse_redis_url(url), timeout)
    match connector.url.kind:
        case "cluster":
            return ClusterStore(connector, failover)
        case "sentinel":
            return RedisStore(SentinelPrimary(connector), Breaker(failover))
    return EndpointStore(connector, failover)
