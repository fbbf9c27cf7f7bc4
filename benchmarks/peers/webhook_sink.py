"""A receiver that costs almost nothing, so that the sender is what is measured.

POST /gone is a 410, /hang is never answered, and anything else is a 204. GET /close holds those
answers back, GET /open/N lets them go and answers after N more POSTs, and GET /last is the time of
the latest one.
"""

import asyncio
import sys
import time

import httptools
import uvloop

NO_CONTENT = b"HTTP/1.1 204 No Content\r\n\r\n"
GONE = b"HTTP/1.1 410 Gone\r\nContent-Length: 0\r\n\r\n"


class Sink(asyncio.Protocol):
    held = None
    awaited, waiter, last = 0, None, 0.0

    def connection_made(self, transport):
        self.write, self.parser = transport.write, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.path = url

    def on_message_complete(self):
        if self.parser.get_method() == b"GET":
            self.control()
        elif self.path == b"/gone":
            self.write(GONE)
        elif self.path != b"/hang":
            self.arrive() if Sink.held is None else Sink.held.append(self)

    def arrive(self):
        self.write(NO_CONTENT)
        Sink.last, Sink.awaited = time.monotonic(), Sink.awaited - 1
        if Sink.awaited == 0:
            Sink.waiter.tell_last()

    def control(self):
        if self.path.startswith(b"/open/"):
            held, Sink.held = Sink.held or [], None
            Sink.awaited, Sink.waiter = int(self.path[6:]), self
            for each in held:
                each.arrive()
        else:
            Sink.held = [] if self.path == b"/close" else Sink.held
            self.tell_last()

    def tell_last(self):
        self.write(b"HTTP/1.1 200 OK\r\nContent-Length: 20\r\n\r\n%20f" % Sink.last)


async def serve(port):
    server = await asyncio.get_running_loop().create_server(Sink, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
