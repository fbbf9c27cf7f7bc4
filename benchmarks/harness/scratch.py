"""Things that a contender has to itself, and that end with it."""

from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.redis_server import Redis
from tests.support.tidegate_server import Tidegate, create_workspace


@contextmanager
def scratch_folder():
    with TemporaryDirectory(prefix="tidegate-benchmark-") as folder:
        yield Path(folder)


@contextmanager
def scratch_redis():
    with scratch_folder() as folder, Redis(folder) as redis:
        yield redis


@contextmanager
def scratch_tidegate(**settings):
    """A server with one worker, and its `{workspace_id, project_id, secret_key}`."""
    with scratch_folder() as folder:
        workspace = create_workspace(folder, **settings)
        with Tidegate(folder, **settings) as server:
            yield server, workspace
