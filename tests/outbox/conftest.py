import logging
import shlex

import pytest

from tests.outbox.servers import Server
from tests.outbox.shops import Shop
from tests.support.cli import run


@pytest.fixture
def empty_shop(database_url):
    with Shop(database_url) as shop:
        yield shop


@pytest.fixture
def shop(empty_shop):
    """A vendor's database, with its own table and the outbox, on each engine."""
    return empty_shop.create_tables()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("outbox")) as running:
        yield running


@pytest.fixture
def tenant(server):
    return server.new_tenant()


@pytest.fixture
def outbox(server, shop, monkeypatch, caplog):
    """Runs `tidegate outbox … --json` on the shop's database, in this process."""
    caplog.set_level(logging.INFO, "tidegate")  # The command sets the level; this restores it.
    monkeypatch.setenv("TIDEGATE_URL", server.url)
    monkeypatch.setenv("TIDEGATE_SECRET_KEY", server.runtime_key)
    monkeypatch.setenv("TIDEGATE_OUTBOX_DATABASE_URL", shop.sync_url)

    return lambda *arguments: run(shlex.join(["outbox", *arguments, "--json"]))
