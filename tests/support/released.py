"""The real release 0.1, installed from this repository's history, for tests and benchmarks.

It runs in child processes, on this environment's dependencies.
"""

import compileall
import io
import json
import os
import subprocess
import sys
import tomllib
import zipfile
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import project, tidegate_server

VERSION, COMMIT = "0.1.0", "37e44d5979a1bb31b13c6e6d06a161fdb8e26cae"

_ROOT = Path(__file__).resolve().parents[2]
_SITE = _ROOT / ".venv" / "released" / COMMIT
_WHERE_FROM = """
import importlib.metadata, tidegate
found = importlib.metadata.distribution("tidegate")
print(found.version, found.locate_file(""), tidegate.__file__, sep="\\n")
"""


def environment(inherited=os.environ):
    """Return `inherited`, changed so that `import tidegate` gives the release."""
    return _with_first_on_path(_site(), inherited)


def command(*arguments):
    """Return the command line of `python ARGUMENTS`, which needs `environment()`."""
    return [sys.executable, *map(str, arguments)]


def run(source, *arguments):
    """Run Python source under the release, and return what it printed. It must succeed."""
    return _output(command("-c", source, *arguments), environment())


def cli(folder, *arguments, **settings):
    """Run the release's `tidegate` command, and return what it printed. It must succeed."""
    env = environment(tidegate_server.environment(folder, **settings))
    return _output(command(tidegate_server.TIDEGATE, *arguments), env)


def create_workspace(folder, **settings):
    """Migrate to the release's schema, and return `{workspace_id, project_id, secret_key}`."""
    return json.loads(cli(folder, "workspace", "create", "test", "--json", **settings))


class Tidegate(tidegate_server.Tidegate):
    """A server of the release. It refuses a database that newer code has migrated."""

    def __init__(self, folder, *options, **settings):
        super().__init__(folder, *options, **settings)
        self.popen["env"] = environment(self.popen["env"])


class Server(Tidegate):
    """A server of the release with a workspace, which a `Project` can be made on."""

    ok = project.Server.ok

    def __init__(self, folder, **settings):
        self.workspace = create_workspace(folder, **settings)
        super().__init__(folder, **settings)


@cache
def _site():
    if not _SITE.exists():
        _install()
    # The checkout is installed too, and a test that ran it by mistake would prove nothing.
    found = _output(command("-c", _WHERE_FROM), _with_first_on_path(_SITE, os.environ))
    expected = [VERSION, str(_SITE), str(_SITE / "tidegate" / "__init__.py")]
    assert found.splitlines() == expected, f"Python did not find the release, but:\n{found}"
    return _SITE


def _install():
    """Lay out the package and its metadata as its wheel would, which needs no build or network."""
    archive = subprocess.run(
        ["git", "-C", _ROOT, "archive", "--format=zip", COMMIT, "src", "pyproject.toml"],
        capture_output=True,
    )
    assert archive.returncode == 0, (
        f"Release {VERSION} is commit {COMMIT}, which git cannot read in {_ROOT}. Use a clone with "
        f"the whole history (`git fetch --unshallow`). Git said: {archive.stderr.decode()}"
    )
    _SITE.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=_SITE.parent) as folder:
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
        site = Path(folder, "src")
        version = tomllib.loads(Path(folder, "pyproject.toml").read_text())["project"]["version"]
        metadata = site / f"tidegate-{version}.dist-info" / "METADATA"
        metadata.parent.mkdir()
        metadata.write_text(f"Metadata-Version: 2.1\nName: tidegate\nVersion: {version}\n")
        compileall.compile_dir(site, ddir=_SITE, quiet=1)
        try:
            site.rename(_SITE)  # This is atomic, so nobody sees half an install.
        except OSError:
            if not _SITE.exists():  # If it does exist, another process has won the race.
                raise


def _with_first_on_path(site, inherited):
    folders = filter(None, [str(site), inherited.get("PYTHONPATH")])
    return {**inherited, "PYTHONPATH": os.pathsep.join(folders)}


def _output(command_line, env):
    done = subprocess.run(command_line, env=env, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, f"Release {VERSION} failed:\n{done.stdout}{done.stderr}"
    return done.stdout
