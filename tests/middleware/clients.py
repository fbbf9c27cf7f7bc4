"""Calls ASGI and WSGI applications in this process, through one interface."""

import asyncio
import json
from io import BytesIO
from typing import NamedTuple

from werkzeug.datastructures import Headers
from werkzeug.test import create_environ, run_wsgi_app

from tidegate import Caller


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes

    def json(self):
        return json.loads(self.body)

    @property
    def quota(self):
        """Limit and Remaining, each of which must come once."""
        names = ("X-RateLimit-Limit", "X-RateLimit-Remaining")
        (limit,), (remaining,) = map(self.headers.getlist, names)
        return int(limit), int(remaining)


def identify(request):
    fields = {name: request.headers.get(f"X-{name}") for name in Caller.__struct_fields__}
    return Caller(**fields) if any(fields.values()) else None


async def asgi_echo(scope, receive, send):
    assert scope["state"]["tidegate"].refusal is None
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": (await receive()).get("body", b"")})


def wsgi_echo(environ, start_response):
    assert environ["tidegate"].refusal is None
    start_response("200 OK", [])
    return [environ["wsgi.input"].read()]


def call_asgi(app, line, headers=(), *, peer="192.0.2.1", chunks=(), root=""):
    method, path = line.split(" ", 1)
    pairs = [(name.lower().encode(), value.encode()) for name, value in Headers(headers)]
    scope = {"type": "http", "method": method, "path": root + path, "root_path": root}
    scope |= {"headers": pairs, "query_string": b"", "client": peer and (peer, 4711)}
    inbox = [{"type": "http.request", "body": chunk, "more_body": True} for chunk in chunks]
    inbox.append({"type": "http.request"})
    sent = []

    async def receive():
        return inbox.pop(0) if inbox else await asyncio.Future()

    async def send(message):
        sent.append(message)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(app(scope, receive, send))
    fields = Headers([(name.decode(), value.decode()) for name, value in sent[0]["headers"]])
    return Reply(sent[0]["status"], fields, b"".join(each.get("body", b"") for each in sent[1:]))


def call_wsgi(app, line, headers=(), *, peer="192.0.2.1", chunks=(), root=""):
    method, path = line.split(" ", 1)
    environ = create_environ(method=method, headers=Headers(headers))
    environ |= {"PATH_INFO": path.encode().decode("latin-1"), "SCRIPT_NAME": root}
    environ |= {"REMOTE_ADDR": peer or "", "wsgi.input": BytesIO(b"".join(chunks))}
    environ["wsgi.input_terminated"] = True
    environ["CONTENT_LENGTH"] = Headers(headers).get("Content-Length", "")
    body, status, fields = run_wsgi_app(app, environ, buffered=True)
    return Reply(int(status[:3]), fields, b"".join(body))


def statuses(call, *lines, **options):
    return [call(line, **options).status for line in lines]
