"""One FastAPI application: bare, behind Tidegate, and behind slowapi with the same three limits.

Release 0.1 imports this module too, so it uses only the public API.
"""

import os

from fastapi import FastAPI
from slowapi import Limiter
from slowapi.middleware import SlowAPIASGIMiddleware
from slowapi.util import get_remote_address
from slowapi.wrappers import LimitGroup

from tidegate import AsyncGate, Caller, Policy
from tidegate.asgi import RateLimitMiddleware
from tidegate.fastapi import install

PER_MINUTE, PER_HOUR = "1000000000/minute", "1000000000/hour"


def bare():
    app = FastAPI()

    @app.get("/{resource}/{id}")
    async def read():
        return {"ok": True}

    return app


def with_tidegate(url=None, routes=0, tokens=False):
    policy = {
        "default": {"ip": PER_MINUTE, "limits": PER_HOUR},
        "routes": {f"GET /r{n}/{{id}}": {"limits": PER_MINUTE} for n in range(routes)},
    }
    if tokens:  # The handler could reserve some, but never does.
        policy["units"] = ["tokens"]
        policy["default"]["limits"] += "; 200,000 tokens/minute"
    app = bare()
    gate = AsyncGate(url or os.environ["REDIS_URL"], on_failure="closed")
    install(app, gate=gate, policy=Policy.from_dict(policy), identify=_identify)
    return app


def trivial_with_tidegate(caller_limit):
    """Return the middleware around an application that does no work, counting in memory."""

    async def answer(_scope, _receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"ok"})

    policy = Policy.from_dict({"default": {"ip": PER_MINUTE, "limits": caller_limit}})
    gate = AsyncGate("memory://", on_failure="closed")
    return RateLimitMiddleware(answer, gate=gate, policy=policy, identify=_identify)


def with_slowapi(url=None):
    """On its default, the fixed window. Headers are on, as Tidegate's are."""
    limiter = Limiter(
        key_func=get_remote_address,
        application_limits=[PER_MINUTE],
        headers_enabled=True,
        storage_uri=url or os.environ["REDIS_URL"],
    )
    # Its middleware has no public way to take limits with keys of their own.
    for header in ("x-key-id", "x-tenant-id"):
        limiter._application_limits.append(
            LimitGroup(PER_HOUR, _reader(header), header, False, None, None, None, 1, False)
        )
    app = bare()
    app.state.limiter = limiter
    app.add_middleware(SlowAPIASGIMiddleware)
    return app


def _identify(request):
    return Caller(key=request.headers["x-key-id"], tenant=request.headers["x-tenant-id"])


def _reader(header):
    def read(request):
        return request.headers[header]

    return read
