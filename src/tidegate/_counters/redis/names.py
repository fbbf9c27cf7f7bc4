"""The names of counters in Redis. A stored format."""

from binascii import crc_hqx
from functools import lru_cache

from tidegate._core.subjects import escape

CLUSTER_SLOTS = 16_384


def name_prefixes(space: str, tenant: str | None, key: str | None) -> tuple[str, str]:
    """What the names of a check's tenant and key counters start with.

    The Cluster hash tag ends at the tenant, or at the key if there is none: one check, one slot.
    """
    if tenant is None:
        tag = f"tg:{{{space}:k:{escape(key or '')}}}:"
        return tag, tag
    tag = f"tg:{{{space}:t:{escape(tenant)}}}:"
    return tag, "" if key is None else f"{tag}k:{escape(key)}:"


def cluster_slot(space: str, tenant: str | None, key: str | None) -> int:
    return _slot(space, tenant, key if tenant is None else None)


@lru_cache(maxsize=4096)  # A check's slot is asked for twice: to route it, and to batch it.
def _slot(space: str, tenant: str | None, key: str | None) -> int:
    tag, _ = name_prefixes(space, tenant, key)
    return crc_hqx(tag[len("tg:{") : -len("}:")].encode(), 0) % CLUSTER_SLOTS
