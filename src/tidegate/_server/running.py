"""Runs the application in uvicorn, with the fast lane."""

import gc
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from tidegate._core.errors import TidegateError
from tidegate._server.app import create_app
from tidegate._server.hot.fast_lane import FastLane
from tidegate._server.logs import configure_logging
from tidegate._server.metrics.workers import folder_for_workers
from tidegate._server.open_files import raise_file_limit
from tidegate._server.settings import load_settings

SHUTDOWN_GRACE_SECONDS = 20
# While a thread computes, the loop waits this long for the interpreter after each system call.
_SWITCH_SECONDS = 0.00025


def bind(host: str, port: int) -> socket.socket:
    """Takes the address, but accepts nothing until the server is ready."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        message = f"Can't listen on {host}:{port}: {error.strerror}. Choose another with --port."
        raise TidegateError("CONFLICT", message) from None
    return listener


def server_config(app: FastAPI | Callable[[], FastAPI], workers: int = 1) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        factory=not isinstance(app, FastAPI),
        workers=workers,
        http=FastLane,
        ws="none",
        loop="uvloop",
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,  # TIDEGATE_TRUSTED_PROXIES decides, not uvicorn.
        timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS,
        timeout_worker_healthcheck=30,
    )


def worker_app() -> FastAPI:
    settings = load_settings()
    configure_logging(settings.log_format)
    raise_file_limit()
    app = create_app(settings)
    # What start-up made lives for good, and a full collection over it would stall every check.
    gc.freeze()
    # Collections of young objects are kept to a few milliseconds, and full ones stay rare.
    gc.set_threshold(1_000, 4, 250)
    sys.setswitchinterval(_SWITCH_SECONDS)
    return app


def run_one(app: FastAPI, listener: socket.socket) -> None:
    # After a clean shutdown uvicorn raises the signal again, which would read as a crash.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uvicorn.Server(server_config(app)).run([listener])


def run_several(workers: int, listener: socket.socket) -> None:
    with folder_for_workers():
        Multiprocess(server_config(worker_app, workers), sockets=[listener]).run()
