"""Chooses a store by its URL."""

import re

from tidegate._core.errors import extra_missing, invalid
from tidegate._core.terms import OnFailure
from tidegate._counters.clock import REAL_TIME, Timekeeper
from tidegate._counters.failover import Failover
from tidegate._counters.memory import MAX_COUNTERS, MemoryStore
from tidegate._counters.store import Store

DEFAULT_TIMEOUT_SECONDS = 0.5

_SCHEMES = (
    "must be memory://, or start with redis[s]://, redis[s]+sentinel:// or redis[s]+cluster://"
)


def open_store(
    url: str, on_failure: OnFailure, timeout: float, time: Timekeeper = REAL_TIME
) -> Store:
    """Nothing connects yet. No error repeats the URL, which may hold a password."""
    scheme, separator, rest = url.strip().partition("://")
    failover = Failover(on_failure, time)
    match re.sub(r"\+(sentinel|cluster)$", "", scheme.lower()) if separator else None:
        case "memory" if scheme.isalpha() and not rest:
            return MemoryStore(failover, MAX_COUNTERS, time.now_ms)
        case "redis" | "rediss":
            try:
                from tidegate._counters.redis.opening import open_redis
            except ModuleNotFoundError as missing:
                raise extra_missing("A Redis URL", "redis") from missing
            return open_redis(url.strip(), failover, timeout)
    raise invalid("url", _SCHEMES)
