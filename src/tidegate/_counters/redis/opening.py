"""Builds the store that a Redis URL describes."""

from tidegate._counters.failover import Breaker, Failover
from tidegate._counters.redis.cluster import ClusterStore
from tidegate._counters.redis.server import Connector, SentinelPrimary, Server
from tidegate._counters.redis.store import RedisStore
from tidegate._counters.redis.urls import parse_redis_url
from tidegate._counters.store import Store


def open_redis(url: str, failover: Failover, timeout: float) -> Store:
    connector = Connector(parse_redis_url(url), timeout)
    match connector.url.kind:
        case "cluster":
            return ClusterStore(connector, failover)
        case "sentinel":
            return RedisStore(SentinelPrimary(connector), Breaker(failover))
    return RedisStore(Server(connector, connector.url.addresses[0]), Breaker(failover))
