"""Redis as providers hand it out: their URLs, their certificates and their kinds of endpoint."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.remote.relay import Relay
from tests.support.checks import check, left, limit, submit
from tests.support.processes import free_port, wait_until
from tests.support.redis_groups import cluster
from tests.support.redis_server import Redis, Tls
from tidegate._server.settings import Settings

FIVE = limit(5)
USERS = [f"user-{n}" for n in range(12)]


@pytest.fixture(scope="module")
def one_endpoint(tmp_path_factory):
    """One node holds every slot, so it answers CROSSSLOT and never MOVED, as a proxy does."""
    options = ["--cluster-enabled", "yes", "--cluster-port", free_port()]
    with Redis(tmp_path_factory.mktemp("endpoint"), *options) as node:
        node.call("CLUSTER", "ADDSLOTSRANGE", 0, 16_383)
        wait_until(lambda: b"cluster_state:ok" in node.call("CLUSTER", "INFO"))
        node.call("ACL", "SETUSER", "default", "-cluster|slots")
        yield node


@pytest.fixture(params=["one_endpoint", "shared_cluster"])
def plain_url(request):
    servers = request.getfixturevalue(request.param)
    servers.call("FLUSHALL")
    servers.call("SCRIPT FLUSH")
    return getattr(servers, "nodes", [servers])[0].url


def assert_five_each(verdicts, store, caplog):
    assert all(verdict.metered for verdict in verdicts)
    for n in range(len(USERS)):
        assert sorted(left(v)[0] for v in verdicts[n :: len(USERS)] if v) == [0, 1, 2, 3, 4]
    assert (store.health().metering, store.health().uncounted_calls) == ("metered", 0)
    assert caplog.messages == []


async def test_a_plain_url_to_a_cluster_meters_an_event_loop(plain_url, opener, caplog):
    store, verdicts = opener(plain_url), []
    for _ in range(2):
        verdicts += await asyncio.gather(*(submit(store, FIVE, tenant=u) for u in USERS * 4))
    assert_five_each(verdicts, store, caplog)
    await store.aclose()


def test_a_plain_url_to_a_cluster_meters_threads(plain_url, opener, caplog):
    store = opener(plain_url)
    with ThreadPoolExecutor(12) as threads:
        verdicts = list(threads.map(lambda user: check(store, FIVE, tenant=user), USERS * 8))
    assert_five_each(verdicts, store, caplog)


def test_a_probe_of_any_node_finds_the_cluster_healthy(shared_cluster, opener):
    for node in shared_cluster.nodes:
        store = opener(node.url)
        store.probe()
        assert store.health().metering == "metered"


def test_a_failover_behind_one_address_is_no_outage(redis, tmp_path, opener, channel, caplog):
    with Redis(tmp_path) as successor, Relay(redis.port) as address:
        store = opener(address.url.replace("http", "redis"), channel)
        for old, new in ((redis, successor), (successor, redis)):
            assert check(store, FIVE).metered
            new.call("REPLICAOF", "NO", "ONE")
            old.call("REPLICAOF", "127.0.0.1", old.port)
            new.call("FLUSHALL")
            address.target = ("127.0.0.1", new.port)
            assert left(check(store, FIVE)) == [4]
    assert (store.health().uncounted_calls, caplog.messages) == (0, [])


@pytest.mark.slow
def test_a_tls_cluster_is_verified_by_the_name_announced_or_in_the_url(tmp_path, opener, caplog):
    tls = Tls(tmp_path, "localhost", "node.example")
    with cluster(tmp_path, tls=tls) as nodes:

        def metered(url):
            stores = [opener(url, channel) for channel in ("thread", "loop")]
            return {check(store, FIVE, tenant=user).metered for store in stores for user in USERS}

        # The nodes announce 127.0.0.1, which their certificate is not for.
        assert metered(nodes.url.replace("127.0.0.1", "localhost")) == {True}
        assert metered(nodes.url) == {False}
        assert "Check the URL's host" in caplog.text

        # Now only the first node's certificate has the URL's name, and the others' their own.
        first, *others = nodes.nodes
        pem = tls.issue("node.example")
        for node in others:
            node.call("CONFIG SET", "cluster-announce-hostname", "node.example")
            node.call("CONFIG SET", "tls-cert-file", str(pem), "tls-key-file", str(pem))
        url = f"rediss://localhost:{first.port}?ssl_ca_certs={tls.ca}"
        wait_until(lambda: str(first.call("CLUSTER", "SLOTS")).count("node.example") == 2)
        assert metered(url) == metered(url.replace("rediss", "valkeys+cluster")) == {True}


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """It listens in plain text, on TLS and on a Unix socket."""
    folder = tmp_path_factory.mktemp("secured")
    tls, tls_port = Tls(folder), free_port()
    options = [*tls.server_options(tls_port)[2:], "--unixsocket", folder / "r.sock"]
    with Redis(folder, *options, "--requirepass", "p@ss", "--user", "idle", "on", ">x") as server:
        server.login["password"] = "p@ss"
        server.names = {"port": server.port, "tls": tls_port, "folder": folder}
        yield server


@pytest.mark.parametrize(
    "url",
    [
        "unix://:p%40ss@{folder}/r.sock?db=2",
        "redis+socket://{folder}/r.sock?db=2&password=p%40ss",
        "redis+unix://default:p%40ss@{folder}/r.sock?db=2",
        "valkey://default:p%40ss@127.0.0.1:{port}/2?family=0",
        "valkeys://:p%40ss@127.0.0.1:{tls}/2?ssl_ca_certs={folder}/ca.pem",
        "rediss://:p%40ss@localhost:{tls}/2?ssl_cert_reqs=CERT_NONE",
    ],
)
def test_a_url_works_as_it_is_pasted(secured, opener, channel, url):
    secured.call("FLUSHALL")
    url = Settings(redis_url=url.format(**secured.names)).redis_url
    assert left(check(opener(url, channel), FIVE)) == [4]
    assert secured.call("DBSIZE", db=2) == 1


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("redis://:hunter2@127.0.0.1:{port}", "user and password"),
        ("redis://127.0.0.1:{port}", "user and password"),
        ("redis://idle:x@127.0.0.1:{port}", "ACL user"),
        ("redis://:p%40ss@127.0.0.1:{port}/99", "database number"),
        ("redis://127.0.0.1:{node}/1", "database number"),
        ("redis+cluster://:p%40ss@127.0.0.1:{port}", "no cluster"),
        ("redis+sentinel://127.0.0.1:{node}/main", "no sentinel"),
        ("rediss://:p%40ss@127.0.0.1:{tls}", "ssl_ca_certs"),
        ("rediss://:p%40ss@localhost:{tls}?ssl_ca_certs={folder}/ca.pem", "URL's host"),
    ],
)
def test_a_wrong_set_up_is_an_error_that_says_what_to_change(
    secured, one_endpoint, opener, channel, caplog, url, advice
):
    store = opener(url.format(node=one_endpoint.port, **secured.names), channel)
    assert not check(store, FIVE).metered
    (record,) = [each for each in caplog.records if each.name == "tidegate"]
    assert record.levelno == logging.ERROR and advice in record.message
    assert "hunter2" not in record.message
