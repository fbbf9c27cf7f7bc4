"""Asks a Redis server how full it is, and deletes a namespace's counters. Both calls block."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import redis

from tidegate._counters.redis.batch import pack_command
from tidegate._counters.redis.server import BlockingConnection, Server

_KEYS_PER_STEP = b"500"


def fullness(server: Server) -> float | None:
    """Returns the share of `maxmemory` that is used, or None if the server has no such limit."""
    with closing(BlockingConnection(server)) as connection:
        (info,) = _call(connection, (b"INFO", b"memory"))
    fields = dict(line.split(b":", 1) for line in info.splitlines() if b":" in line)
    limit = int(fields.get(b"maxmemory", 0))
    return int(fields[b"used_memory"]) / limit if limit else None


def forget(server: Server, prefix: str) -> Iterator[None]:
    """Deletes the counters of each namespace with this prefix, and yields between short calls."""
    pattern, cursor = f"tg:{{{prefix}*".encode(), b"0"
    with closing(BlockingConnection(server)) as connection:
        while True:
            scan = (b"SCAN", cursor, b"MATCH", pattern, b"COUNT", _KEYS_PER_STEP)
            ((cursor, keys),) = _call(connection, scan)
            # A command for each key, since those of a cluster lie in different slots.
            _call(connection, *((b"DEL", key) for key in keys))
            if cursor == b"0":
                return
            yield


def _call(connection: BlockingConnection, *commands: tuple[bytes, ...]) -> list[Any]:
    connection.prepare()
    connection.send(b"".join(map(pack_command, commands)))
    replies = [connection.read() for _ in commands]
    for reply in replies:
        if isinstance(reply, redis.RedisError):
            raise reply
    return replies
