"""Installs each direct dependency at the floor that pyproject.toml declares, and runs its tests.

There are two environments, since the server needs a newer FastAPI than the library's users may
have. Run it as `python -m scripts.floors [server] [library]`.
"""

import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]


class Environment(NamedTuple):
    install: str
    """The arguments to `pip install`."""
    overrides: list[str]
    """Files of pins that come before the floors, which come before constraints.txt."""
    tests: str
    """The arguments to pytest."""


ENVIRONMENTS = {
    "server": Environment(
        "--editable .[all] --group dev",
        [],
        """
        --numprocesses auto --maxprocesses 8 --dist loadfile
        tests/console/test_deliveries_and_runs.py tests/control/test_cli.py
        tests/counters/test_cluster.py tests/counters/test_hosted.py tests/counters/test_redis.py
        tests/guards/test_patterns.py tests/hosts/test_postgres.py tests/operations/test_metrics.py
        tests/remote/test_failures.py tests/server/test_fast_lane.py tests/server/test_openapi.py
        tests/server/test_schema.py tests/webhooks/test_sender.py tests/workflows/test_triggers.py
        """,
    ),
    "library": Environment(
        "--editable .[redis,guards] --group oldest",
        ["constraints-oldest.txt"],
        # tests/conftest.py and the ignored files need the server's dependencies. The oldest FastAPI
        # takes no generator as an endpoint.
        """
        --confcutdir tests/middleware -p tests.support.fixtures -W ignore::DeprecationWarning
        -k "not (test_fastapi and stream)"
        --ignore tests/middleware/test_servers.py --ignore tests/middleware/test_streaming.py
        tests/middleware tests/hosts/neighbours.py
        """,
    ),
}


def declared_floors() -> dict[str, str]:
    """Returns the lowest version that is allowed of each dependency, in any extra."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    floors = {}
    for requirement in (Requirement(line) for group in groups for line in group):
        if requirement.name != project["name"]:
            lowest = [each.version for each in requirement.specifier if each.operator == ">="]
            if not lowest:
                sys.exit(f"{requirement.name} has no floor in pyproject.toml.")
            floors[canonicalize_name(requirement.name)] = lowest[0]
    return floors


def pins(file: str) -> dict[str, str]:
    lines = (ROOT / file).read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def check(name: str) -> None:
    environment, folder = ENVIRONMENTS[name], ROOT / ".venv" / f"floors-{name}"
    versions = pins("constraints.txt") | declared_floors()
    del versions["pydantic-core"], versions["psycopg-binary"]  # Their parents pin them exactly.
    for file in environment.overrides:
        versions |= pins(file)
    print(f"== The {name} at its floors", flush=True)
    uv, python = [sys.executable, "-m", "uv", "--quiet"], folder / "bin/python"
    run(*uv, "venv", "--clear", "--python", sys.executable, folder)
    constraints = folder / "constraints.txt"
    constraints.write_text("".join(f"{each}=={version}\n" for each, version in versions.items()))
    install = [*uv, "pip", "install", "--python", python, "--constraint", constraints]
    run(*install, *environment.install.split())
    run(python, "-m", "pytest", "--quiet", *shlex.split(environment.tests))


def run(*command: object) -> None:
    if status := subprocess.run(list(map(str, command)), cwd=ROOT).returncode:
        sys.exit(status)


if __name__ == "__main__":
    for name in sys.argv[1:] or ENVIRONMENTS:
        check(name)
