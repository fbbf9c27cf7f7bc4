"""Starts each HTTP peer, with one worker."""

import os
import sys
from pathlib import Path

from tests.support.processes import Service, free_port, program

PEERS = Path(__file__).parent
NODE_PEER = PEERS / "node"

# Peers have no accounts. These are shaped like Tidegate's, so requests are of like size.
SECRET_KEY = "krsk_" + "0" * 40
WORKSPACE = {"secret_key": SECRET_KEY, "project_id": "00000000-0000-4000-8000-000000000000"}


def fastify(folder, redis_url):
    port = free_port()
    env = _environment(redis_url, PORT=str(port), NODE_ENV="production")
    return Service([program("node"), NODE_PEER / "server.js"], port, folder / "log", env=env)


def fastapi(folder, redis_url, **settings):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "fastapi_limits:app", "--app-dir", PEERS]
    command += ["--port", port, "--loop", "uvloop", "--http", "httptools", "--workers", 1]
    command += ["--host", "127.0.0.1", "--no-access-log", "--no-proxy-headers"]
    return Service(command, port, folder / "log", env=_environment(redis_url, **settings))


def nginx(folder):
    port, settings = free_port(), folder / "nginx.conf"
    settings.write_text((PEERS / "nginx.conf").read_text().replace("@PORT@", str(port)))
    command = [program("nginx"), "-p", folder, "-c", settings, "-e", "stderr"]
    return Service(command, port, folder / "log")


def _environment(redis_url, **settings):
    return os.environ | {"REDIS_URL": redis_url, "SECRET_KEY": SECRET_KEY} | settings
