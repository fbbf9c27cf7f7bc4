"""The applications that test_servers.py runs in uvicorn and gunicorn."""

import asyncio
import os
import time
from contextlib import asynccontextmanager
from pathlib import Path

import flask
from fastapi import FastAPI, Request, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse

import tidegate.fastapi
import tidegate.flask
from tidegate import AsyncGate, Gate, Policy

URL = os.environ["COUNTERS_URL"]
POLICY = Policy.from_dict(
    {
        "default": {"ip": "1000/minute"},
        "routes": {
            "GET /browser": {"ip": "1/minute"},
            "GET /items/{id}": {"ip": "1/minute"},
            "GET /daily": {"ip": "5/day"},
            "GET /paced": {"ip": "1/second"},
            "GET /status": {"exempt": True},
        },
    }
)


def has_read(chunk):
    """The client leaves a file for each chunk that it has read."""
    return Path(f"read-{chunk}").exists()


@asynccontextmanager
async def lifespan(app):
    yield {"started": True}


asgi = FastAPI(lifespan=lifespan)
asgi.add_middleware(CORSMiddleware, allow_origin_regex="http://localhost:.*", allow_headers=["*"])
tidegate.fastapi.install(asgi, gate=AsyncGate(URL, timeout=100), policy=POLICY, max_json_bytes=1000)


@asgi.get("/stream")
async def asgi_stream():
    async def chunks():
        for chunk in range(10):
            yield str(chunk)
            while not has_read(chunk):
                await asyncio.sleep(0.005)

    return StreamingResponse(chunks())


@asgi.websocket("/socket")
@tidegate.fastapi.throttle("1/minute")
async def socket(connection: WebSocket):
    await connection.accept()
    await connection.send_text(await connection.receive_text())
    await connection.close()


@asgi.api_route("/{rest:path}", methods=["GET", "POST"])
async def asgi_rest(request: Request):
    assert request.state.started
    return {"read": len(await request.body())}


wsgi = flask.Flask(__name__)
tidegate.flask.Tidegate(wsgi, gate=Gate(URL, timeout=100), policy=POLICY, max_json_bytes=1000)


@wsgi.get("/stream")
def wsgi_stream():
    for chunk in range(10):
        yield str(chunk)
        while not has_read(chunk):
            time.sleep(0.005)


@wsgi.route("/<path:rest>", methods=["GET", "POST"])
def wsgi_rest(rest):
    return {"read": len(flask.request.data)}
