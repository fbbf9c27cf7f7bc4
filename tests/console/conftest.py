import pytest

from tests.console.operators import Operator
from tests.support.receiver import Receiver
from tidegate._server.console import ranking


@pytest.fixture(scope="session")
def database_on(request, tmp_path_factory):
    """One database for each engine. Tests share it, each in a workspace of its own."""
    urls = {"sqlite": f"sqlite:///{tmp_path_factory.mktemp('console')}/tidegate.db"}

    def url(engine):
        if engine not in urls:
            urls[engine] = request.getfixturevalue("postgres").new_database()
        return urls[engine]

    return url


@pytest.fixture
def engine():
    """A test of the console's own SQL overrides it, to run on both."""
    return "sqlite"


@pytest.fixture
async def node(open_node, database_on, engine):
    settings = {"outbound_allow": "127.0.0.1", "webhook_retry_seconds": "0"}
    async with open_node(database_url=database_on(engine), **settings) as node:
        yield node


@pytest.fixture
async def operator(node):
    return await Operator.signed_in(node)


@pytest.fixture
async def receiver():
    async with Receiver() as receiver:
        yield receiver


@pytest.fixture(autouse=True)
def patient_overview(monkeypatch):
    """On a loaded machine, even a small project's ranking would miss the page."""
    monkeypatch.setattr(ranking, "_REFRESH_WAIT_SECONDS", 30)
