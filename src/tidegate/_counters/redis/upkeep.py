"""Asks a Redis server how full it is, and lists or deletes counters. Each call blocks."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import redis

from tidegate._counters.redis.batch import pack_command
from tidegate._counters.redis.server import BlockingConnection, Server

_KEYS_PER_STEP = b"500"
_KEY_AND_COUNTER = re.compile(r"(?:k:([^:]+):)?([^:]+:[^:]+:[^:]+)")


def fullness(server: Server) -> float | None:
    """Returns the share of `maxmemory` that is used, or None if the server has no such limit."""
    with closing(BlockingConnection(server)) as connection:
        (info,) = _call(connection, (b"INFO", b"memory"))
    fields = dict(line.split(b":", 1) for line in info.splitlines() if b":" in line)
    limit = int(fields.get(b"maxmemory", 0))
    return int(fields[b"used_memory"]) / limit if limit else None


def forget(server: Server, prefix: str) -> Iterator[None]:
    """Deletes the counters of each namespace with this prefix, and yields between short calls."""
    with closing(BlockingConnection(server)) as connection:
        for keys in _scan(connection, f"tg:{{{prefix}"):
            # A command for each key, since those of a cluster lie in different slots.
            _call(connection, *((b"DEL", key) for key in keys))
            yield


def counters_of(server: Server, namespace: str, tenant_id: str) -> set[tuple[str | None, str]]:
    """Returns the key, if it has one, and the last part of the name of a tenant's counters."""
    prefix = f"tg:{{{namespace}:t:{tenant_id}}}:"
    with closing(BlockingConnection(server)) as connection:
        names = [key.decode()[len(prefix) :] for keys in _scan(connection, prefix) for key in keys]
    return {(parts[1], parts[2]) for name in names if (parts := _KEY_AND_COUNTER.fullmatch(name))}


def _scan(connection: BlockingConnection, prefix: str) -> Iterator[list[bytes]]:
    cursor = b"0"
    while True:
        scan = (b"SCAN", cursor, b"MATCH", f"{prefix}*".encode(), b"COUNT", _KEYS_PER_STEP)
        ((cursor, keys),) = _call(connection, scan)
        yield keys
        if cursor == b"0":
            return


def _call(connection: BlockingConnection, *commands: tuple[bytes, ...]) -> list[Any]:
    connection.prepare()
    connection.send(b"".join(map(pack_command, commands)))
    replies = [connection.read() for _ in commands]
    for reply in replies:
        if isinstance(reply, redis.RedisError):
            raise reply
    return replies
