"""Defines `tidegate serve`, and what it tells a new user."""

import json
import logging
import shlex
import socket
import sys
import uuid
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._cli.database import in_transaction
from tidegate._core.errors import invalid
from tidegate._server import running
from tidegate._server.db.engines import lock_installation
from tidegate._server.db.urls import sqlite_path
from tidegate._server.features.workspaces import service as workspaces
from tidegate._server.hot.shapes import EXAMPLE_LIMIT
from tidegate._server.logs import configure_logging
from tidegate._server.settings import Settings, load_settings


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8470,
    workers: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="How many processes to run. More than one needs Redis."
        ),
    ] = 1,
) -> None:
    """Run the server.

    It migrates the database first. If that is empty, it creates a workspace and gives you its
    secret key.

    By default it keeps everything in ./tidegate-data. Set TIDEGATE_DATABASE_URL and
    TIDEGATE_REDIS_URL to use PostgreSQL and Redis.
    """
    settings = load_settings()
    configure_logging(settings.log_format)
    if workers > 1 and not settings.redis_url:
        raise invalid("--workers", "each worker would count alone; set TIDEGATE_REDIS_URL")
    with running.bind(host, port) as listener:
        app = running.worker_app() if workers == 1 else None
        key_file = (settings.data_dir / "secret-key").absolute()
        project_id, new_key = in_transaction(settings, partial(_first_workspace, key_file))
        # From here on a connection waits for the server, so the curl line works once it is printed.
        listener.listen()
        welcome = _welcome(settings, _url(listener), project_id, new_key, key_file)
        if settings.log_format == "json" and not sys.stdout.isatty():
            logging.getLogger("tidegate").info("%s", welcome)
        else:
            print(welcome, flush=True)
        if app is None:
            running.run_several(workers, listener)
        else:
            running.run_one(app, listener)


async def _first_workspace(key_file: Path, connection: AsyncConnection) -> tuple[str, str | None]:
    """Returns a project's id and, if the database was empty, its new secret key."""
    await lock_installation(connection)
    if await workspaces.has_workspace(connection):
        return await workspaces.oldest_project_id(connection) or str(uuid.uuid4()), None
    made = await workspaces.create_workspace(connection, "default")
    if not sys.stdout.isatty():
        # Output that isn't a terminal is a log. The file comes before the commit: no key is lost.
        try:
            key_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            key_file.touch(mode=0o600)
            key_file.chmod(0o600)
            key_file.write_text(made.secret_key + "\n")
        except OSError as error:
            raise invalid("TIDEGATE_DATA_DIR", f"can't be used: {error}") from None
    return made.project_id, made.secret_key


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _welcome(
    settings: Settings, url: str, project_id: str, new_key: str | None, key_file: Path
) -> str:
    if new_key and sys.stdout.isatty():
        about_key, key = f"{new_key}  (shown only now)", new_key
    elif key_file.exists():
        about_key, key = f"in {key_file}", f"$(cat {shlex.quote(str(key_file))})"
    else:
        about_key, key = "shown when it was made; put it in TIDEGATE_SECRET_KEY", None
    check = {"project_id": project_id, "env": "live", "key_id": str(uuid.uuid4())}
    body = json.dumps(check | {"limits": [EXAMPLE_LIMIT]}, separators=(",", ":"))
    return (
        f"Tidegate is serving on {url}\n"
        f"  Console     {url}/console\n"
        f"  API docs    {url}/docs\n"
        f"  Database    {sqlite_path(settings.database) or 'PostgreSQL'}\n"
        f"  Counters    {'Redis' if settings.redis_url else 'memory, saved in the data folder'}\n"
        f"  Project     {project_id}\n"
        f"  Secret key  {about_key}\n\n"
        "Try a check. The sixth in a minute is denied:\n\n"
        f'curl -sS {url}/v1/ratelimit/check -H "Authorization: Bearer '
        f"{key or '$TIDEGATE_SECRET_KEY'}\" -d '{body}'\n"
    )
