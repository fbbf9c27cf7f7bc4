"""The applications that test_streaming.py serves. Each stream sends its worker's process id."""

import asyncio
import os
import time
from unittest.mock import patch

import flask

from tidegate import Caller, Gate, Policy
from tidegate import asgi as tidegate_asgi
from tidegate._sdk.enforcement import checks
from tidegate.flask import Tidegate

patch.object(checks, "DEFAULT_LEASE_SECONDS", int(os.environ["LEASE_SECONDS"])).start()
OPTIONS = {
    "gate": Gate(os.environ["COUNTERS_URL"], timeout=100),
    "policy": Policy.from_dict({"default": {"limits": "2 concurrent", "ip": []}}),
    "identify": lambda request: Caller(key="k"),
}

wsgi = flask.Flask(__name__)
Tidegate(wsgi, **OPTIONS)


@wsgi.get("/")
def stream():
    while True:
        yield f"{os.getpid()}\n"
        time.sleep(0.02)


async def endless(scope, receive, send):
    """It never calls `receive`, so only the middleware can notice that the client has gone."""
    await send({"type": "http.response.start", "status": 200})
    while True:
        body = f"{os.getpid()}\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": True})
        await asyncio.sleep(0.02)


asgi = tidegate_asgi.RateLimitMiddleware(endless, **OPTIONS)
