"""Says what the figures were measured on."""

import json
import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

from tests.support.processes import program


def describe_machine():
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory / 2**30:.0f} GB, {platform.system()} {platform.release()}, "
        f"Python {platform.python_version()}"
    )


def resident_bytes(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def package_versions(*names):
    return [f"{name} {version(name)}" for name in names]


def program_versions(*names):
    # `-v` is the one flag that Redis, nginx, Node and wrk share. wrk exits with 1 after it.
    runs = [subprocess.run([program(name), "-v"], capture_output=True, text=True) for name in names]
    numbers = [re.search(r"\d+\.\d+\.\d+", run.stdout + run.stderr)[0] for run in runs]
    return [f"{name} {number}" for name, number in zip(names, numbers, strict=True)]


def npm_versions(folder):
    pinned = json.loads((folder / "package.json").read_text())["dependencies"]
    return [f"{name} {number}" for name, number in pinned.items()]
