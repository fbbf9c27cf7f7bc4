"""Tidegate as users run it: the installed command, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.processes import Service, free_port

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


def create_workspace(folder, **settings):
    """`{workspace_id, project_id, secret_key}`."""
    done = run_cli(folder, "workspace", "create", "test", "--json", **settings)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Tidegate(Service):
    def __init__(self, folder, *options, **settings):
        port = free_port()
        command = [TIDEGATE, "serve", "--port", port, *options]
        log = folder / f"tidegate-{port}.log"
        super().__init__(command, port, log, env=environment(folder, **settings))
        self.url = f"http://127.0.0.1:{port}"
