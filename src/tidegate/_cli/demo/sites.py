"""The two applications around Tidegate: the vendor's API, and its customers' endpoints."""

from itertools import count

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from tidegate import AsyncGate
from tidegate.asgi import RateLimitMiddleware

# As many as the demo's server attempts, so the first delivery opens the circuit.
_FAILURES_IN_THE_OUTAGE = 3
_ONE_FAILURE_IN = 5


def vendor_api(gate: AsyncGate) -> FastAPI:
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, gate=gate, api_keys=True)

    @app.get("/orders")
    async def list_orders() -> list[str]:
        return []

    @app.post("/exports", status_code=202)
    async def start_export() -> None:
        return None

    return app


def customer_endpoints() -> FastAPI:
    app, arrivals = FastAPI(), count(1)

    @app.post("/juniper/hooks")
    async def flaky() -> Response:
        """Down at first, and unreliable after that."""
        number = next(arrivals)
        if number <= _FAILURES_IN_THE_OUTAGE or number % _ONE_FAILURE_IN == 0:
            return PlainTextResponse("Service unavailable: no healthy upstream", 503)
        return PlainTextResponse("ok")

    @app.post("/{path:path}")
    async def steady(request: Request) -> dict[str, int]:
        return {"received_bytes": len(await request.body())}

    return app
