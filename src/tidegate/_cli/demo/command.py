"""Runs the demo's three servers: Tidegate, a vendor's API, and its customers' endpoints."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import aiohttp
import typer
import uvicorn
import uvloop
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from tidegate import AsyncGate
from tidegate._cli.demo.sample_data import Simulation
from tidegate._core.addresses import parse_networks
from tidegate._server import running
from tidegate._server.app import create_app
from tidegate._server.db.migrate import migrate
from tidegate._server.features.workspaces.service import create_workspace
from tidegate._server.logs import configure_logging
from tidegate._server.settings import Settings
from tidegate.asgi import RateLimitMiddleware

_LOOPBACK = "127.0.0.1"
_WELCOME = """\
The Tidegate demo is running, on this machine only.

  Console     {url}/console
  Secret key  {key}
  Portal      {portal}

Open the console, paste the key and press Enter. Then try these:

  1. Harbor Books is getting 429s. Find out which limit refuses it, and raise its plan.
  2. Juniper Health's webhook receiver was down, and its circuit is open. Redeliver the backlog.
  3. Atlas Freight's workflow goes over its budget. Retry a failed run under Monitor.
  4. Lumen Labs streams tokens. Watch its tokens and its open streams.
  5. Quill Press has run out of its monthly quota. Grant it credits.

The portal is what Quill Press sees of its own account. Its link works once, within 10 minutes.
For another, or for another customer's:

  TIDEGATE_URL={url} TIDEGATE_SECRET_KEY={key} \\
    tidegate tenant portal-link juniper --can usage,keys,webhooks,runs

Ctrl-C stops the demo and deletes its data."""

# As many as the demo's server attempts, so the first delivery opens the circuit.
_FAILURES_IN_THE_OUTAGE = 3
_ONE_FAILURE_IN = 5
_TOKENS_PER_CHUNK, _SECONDS_PER_CHUNK = 40, 0.25


def demo(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")
    ] = 0,
) -> None:
    """Try the console, with sample data and live traffic.

    It starts a throwaway server that uses none of your settings, and prints how to sign in.
    """
    configure_logging("text")
    with running.bind(_LOOPBACK, port) as listener, TemporaryDirectory("-tidegate-demo") as folder:
        uvloop.run(_run(listener, Path(folder)))


async def _run(listener: socket.socket, folder: Path) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    # Built without reading the environment, which may name a real database.
    settings = Settings.model_construct(
        data_dir=folder, outbound_allow=parse_networks([_LOOPBACK]), webhook_retry_seconds=(0.5, 1)
    )
    app = create_app(settings)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        database = await enter(app.state.database)
        await migrate(database)
        async with database.write() as connection:
            _, project_id, key = await create_workspace(
                connection, "demo", project="Storefront API"
            )
        endpoints = await enter(_serving(_plain(customer_endpoints())))
        url = await enter(_serving(running.server_config(app), listener))
        gate = await enter(AsyncGate(url, secret_key=key, project_id=project_id))
        api = await enter(_serving(_plain(vendor_api(gate))))
        simulation = Simulation(
            await enter(aiohttp.ClientSession()), url, key, project_id, api, endpoints
        )
        portal = await simulation.set_up()
        print(_WELCOME.format(url=url, key=key, portal=portal), flush=True)
        await simulation.run(stopping)


class _Server(uvicorn.Server):
    capture_signals = nullcontext  # type: ignore[assignment]


def _plain(app: FastAPI) -> uvicorn.Config:
    return uvicorn.Config(app, ws="none", log_config=None, access_log=False, proxy_headers=False)


@asynccontextmanager
async def _serving(
    config: uvicorn.Config, listener: socket.socket | None = None
) -> AsyncIterator[str]:
    """Runs a server for the length of the block, and yields its URL."""
    with listener or running.bind(_LOOPBACK, 0) as bound:
        bound.listen()
        server = _Server(config)
        serving = asyncio.create_task(server.serve([bound]))
        try:
            yield f"http://{_LOOPBACK}:{bound.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


def vendor_api(gate: AsyncGate) -> FastAPI:
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, gate=gate, api_keys=True)

    @app.get("/orders")
    async def list_orders() -> list[str]:
        return []

    @app.post("/exports", status_code=202)
    async def start_export() -> None:
        return None

    @app.post("/chat")
    async def chat(request: Request, tokens: int) -> StreamingResponse:
        """Streams as a model would. The policy reserves an estimate, and this settles it."""

        async def chunks() -> AsyncIterator[str]:
            for sent in range(_TOKENS_PER_CHUNK, tokens + 1, _TOKENS_PER_CHUNK):
                request.state.tidegate.settle({"tokens": sent})
                yield "token " * _TOKENS_PER_CHUNK
                await asyncio.sleep(_SECONDS_PER_CHUNK)

        return StreamingResponse(chunks(), media_type="text/plain")

    return app


def customer_endpoints() -> FastAPI:
    app, arrivals = FastAPI(), count(1)

    @app.post("/juniper/hooks")
    async def flaky() -> Response:
        """Fails at first, and now and then after that."""
        number = next(arrivals)
        if number <= _FAILURES_IN_THE_OUTAGE or number % _ONE_FAILURE_IN == 0:
            return PlainTextResponse("Service unavailable: no healthy upstream", 503)
        return PlainTextResponse("ok")

    @app.post("/{path:path}")
    async def steady(request: Request) -> dict[str, int]:
        return {"received_bytes": len(await request.body())}

    return app
