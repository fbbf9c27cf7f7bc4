import pytest

from tests.support.node import Node
from tests.support.templates import copy_postgres_template


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def shared_database(request, tmp_path_factory):
    """Tests share it, each in a workspace of its own."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path_factory.mktemp('database')}/tidegate.db"
    return copy_postgres_template(request.getfixturevalue("postgres"))


@pytest.fixture
async def node(open_node, shared_database):
    async with open_node(database_url=shared_database) as node:
        yield node


@pytest.fixture
async def other(node, tmp_path, clock, shared_database):
    """A second node, on the same database and workspace."""
    folder = tmp_path / "other"
    async with Node(folder, clock.time, node.workspace, database_url=shared_database) as other:
        yield other


@pytest.fixture
def project(node):
    return f"/v1/projects/{node.workspace.project_id}"
