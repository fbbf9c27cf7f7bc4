"""Things that a contender has to itself, and that end with it."""

from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import tidegate_server
from tests.support.redis_server import Redis


@contextmanager
def scratch_folder():
    with TemporaryDirectory(prefix="tidegate-benchmark-") as folder:
        yield Path(folder)


@contextmanager
def scratch_redis():
    with scratch_folder() as folder, Redis(folder) as redis:
        yield redis


@contextmanager
def scratch_tidegate(version=tidegate_server, **settings):
    """Yield a server with one worker, and its `{workspace_id, project_id, secret_key}`.

    It runs the current code, unless `version` is the module `tests.support.released`.
    """
    with scratch_folder() as folder:
        workspace = version.create_workspace(folder, **settings)
        with version.Tidegate(folder, **settings) as server:
            yield server, workspace
