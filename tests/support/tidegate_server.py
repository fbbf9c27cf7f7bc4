"""Tidegate as users run it: the installed command, in a process of its own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.support.processes import Service, free_port
from tidegate._cli.database import in_transaction
from tidegate._server.features.workspaces import service as workspaces
from tidegate._server.settings import Settings

TIDEGATE = Path(sys.executable).with_name("tidegate")


def environment(folder, **settings):
    """Settings are named as in `redis_url=…`. None are inherited."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TIDEGATE_", "KEYRING_"))}
    settings = {"data_dir": folder / "data"} | settings
    return inherited | {f"TIDEGATE_{name.upper()}": str(value) for name, value in settings.items()}


def run_cli(folder, *arguments, **settings):
    command = [TIDEGATE, *map(str, arguments)]
    env = environment(folder, **settings)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=90)


def migrate_and_run(settings, work):
    with ThreadPoolExecutor(1) as thread:  # The caller's may be running an event loop.
        return thread.submit(in_transaction, settings, work).result()


def create_workspace(folder, **settings):
    """`{workspace_id, project_id, secret_key}`."""
    given = Settings(**{"data_dir": folder / "data", "database_url": None} | settings)
    return migrate_and_run(given, partial(workspaces.create_workspace, name="test"))._asdict()


class Tidegate(Service):
    def __init__(self, folder, *options, **settings):
        port = free_port()
        command = [TIDEGATE, "serve", "--port", port, *options]
        log = folder / f"tidegate-{port}.log"
        super().__init__(command, port, log, env=environment(folder, **settings))
        self.url = f"http://127.0.0.1:{port}"
