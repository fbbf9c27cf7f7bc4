"""Chooses a store by its URL."""

import re

from tidegate._core.errors import extra_missing, invalid
from tidegate._core.operations import OnFailure
from tidegate._counters.clock import REAL_TIME, Timekeeper
from tidegate._counters.failover import Breaker, Failover
from tidegate._counters.memory import MAX_COUNTERS, MemoryStore
from tidegate._counters.store import Store

DEFAULT_TIMEOUT_SECONDS = 0.5

_SCHEMES = (
    "must be memory://, or start with redis[s]://, redis[s]+sentinel:// or redis[s]+cluster://"
)


def open_store(
    url: str, on_failure: OnFailure, timeout: float, time: Timekeeper = REAL_TIME
) -> Store:
    """Builds the store without connecting. No error repeats the URL, which may hold a password."""
    scheme, separator, rest = url.strip().partition("://")
    failover = Failover(on_failure, time)
    match re.sub(r"\+(sentinel|cluster)$", "", scheme.lower()) if separator else None:
        case "memory" if scheme.isalpha() and not rest:
            return MemoryStore(failover, MAX_COUNTERS, time.now_ms)
        case "redis" | "rediss":
            try:
                return _open_redis(url.strip(), failover, timeout)
            except ModuleNotFoundError as missing:
                raise extra_missing("A Redis URL", "redis") from missing
    raise invalid("url", _SCHEMES)


def _open_redis(url: str, failover: Failover, timeout: float) -> Store:
    # These need the redis extra, so they are imported only for a Redis URL.
    from tidegate._counters.redis.cluster import ClusterStore
    from tidegate._counters.redis.server import Connector, SentinelPrimary, Server
    from tidegate._counters.redis.store import RedisStore
    from tidegate._counters.redis.urls import parse_redis_url

    connector = Connector(parse_redis_url(url), timeout)
    match connector.url.kind:
        case "cluster":
            return ClusterStore(connector, failover)
        case "sentinel":
            return RedisStore(SentinelPrimary(connector), Breaker(failover))
    return RedisStore(Server(connector, connector.url.addresses[0]), Breaker(failover))
