"""HTTP by hand, for tests about the bytes on a connection."""

import asyncio
import json
from contextlib import suppress

from tests.support.node import Answer


def request(key, body, path="/v1/ratelimit/check", *extra_headers, version="1.1"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = [f"POST {path} HTTP/{version}", "Host: test", f"Authorization: Bearer {key}"]
    head += [*extra_headers, f"Content-Length: {len(body)}"]
    return "\r\n".join([*head, "", ""]).encode() + body


class Wire:
    def __init__(self, port):
        self._port = port

    async def __aenter__(self):
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self

    async def __aexit__(self, *exc_info):
        self.writer.close()
        with suppress(ConnectionError):
            await self.writer.wait_closed()

    async def send(self, *pieces):
        """Let the server read each piece by itself."""
        for piece in pieces:
            self.writer.write(piece)
            await asyncio.sleep(0.002)

    async def receive(self):
        status, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        headers.pop("date", None)
        body = await self.reader.readexactly(int(headers.get("content-length", 0)))
        return Answer(int(status.split()[1]), headers, body)

    async def exchange(self, *pieces):
        await self.send(*pieces)
        return await self.receive()
