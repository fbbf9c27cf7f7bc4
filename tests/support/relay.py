"""A TCP proxy on loopback, in a process of its own.

Frozen, it is a network partition: nothing is refused, and what was sent arrives after the thaw.
With several targets it is a load balancer, which gives each connection to the next one that is up.
"""

import asyncio
import sys
from collections import deque
from contextlib import closing, suppress
from pathlib import Path

import uvloop

from tests.support.processes import Service, free_port

_ROOT = Path(__file__).parents[2]


class Relay(Service):
    def __init__(self, folder, *targets):
        port = free_port()
        super().__init__(None, port, folder / f"relay-{port}.log", cwd=_ROOT)
        self.lead_to(*targets)

    def lead_to(self, *targets):
        """Sets the services that it leads to from its next start."""
        ports = [target.port for target in targets]
        self.command = [sys.executable, "-m", __name__, self.port, *ports]


async def _copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def _serve(port, targets):
    async def relay(reader, writer):
        targets.rotate()
        with closing(writer):
            for target in list(targets):
                with suppress(OSError):
                    replies, requests = await asyncio.open_connection("127.0.0.1", target)
                    await asyncio.gather(_copy(reader, requests), _copy(replies, writer))
                    return

    await (await asyncio.start_server(relay, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), deque(map(int, sys.argv[2:]))))
