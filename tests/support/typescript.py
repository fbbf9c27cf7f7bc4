"""The TypeScript SDK's folder, and running Node in it."""

import fcntl
import os
import subprocess
from pathlib import Path

from tests.support.processes import program

SDK = Path(__file__).parents[2] / "sdk/typescript"


def run(name, *arguments, cwd=SDK, **env):
    """Runs `node` or `npm`, which must succeed, and returns what it printed."""
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build():
    """Compiles the SDK, unless that is newer than its source."""
    assert (SDK / "node_modules").exists(), "scripts/check installs the SDK's tools"
    with (SDK / "build.js").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another worker may be building it.
        built = SDK / "dist/cjs/package.json"
        changed_at = max(file.stat().st_mtime for file in (SDK / "src").rglob("*"))
        if not built.exists() or built.stat().st_mtime < changed_at:
            run("node", "build.js")
