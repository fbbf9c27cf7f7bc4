import uuid

import pytest
import urllib3

from tests.outbox.servers import Endpoint
from tests.outbox.shops import OUTBOX
from tests.support.processes import wait_until
from tidegate import TidegateError
from tidegate._cli.outbox import relay
from tidegate._core.events import MAX_DATA_BYTES
from tidegate.outbox import emit

ONCE = ("relay", "--once")
EMPTY = {"waiting": 0, "waiting_since": None, "refused": 0}

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
on_postgres = pytest.mark.parametrize("database_url", ["postgres"], indirect=True)


def proxy(server, own_answer):
    """Passes each request on to the server, unless `own_answer` has an answer for it."""

    def answer(request):
        if own := own_answer(request):
            return own
        with urllib3.PoolManager(headers={"Authorization": f"Bearer {server.runtime_key}"}) as http:
            path = "/v1/events/batch" if "events" in request else "/v1/events"
            reply = http.request("POST", server.url + path, json=request)
        return reply.status, reply.data

    return Endpoint(answer)


def ids_in(request):
    return [event.get("id") for event in request.get("events", [request])]


def test_events_go_in_order_and_a_repeat_is_harmless(outbox, shop, server, tenant, monkeypatch):
    monkeypatch.setattr(relay, "BATCH_SIZE", 3)
    ids = shop.emit(tenant, 7) + shop.emit(tenant, data="x" * (MAX_DATA_BYTES - 2))
    ids += shop.emit(tenant, data=None) + shop.emit(tenant, data=[10**30, 1e300, "\x00😀"])
    rows = shop.rows()
    status = outbox("status")
    assert (status["waiting"], status["waiting_since"][-1]) == (10, "Z")
    assert outbox(*ONCE) == {"forwarded": 10, "refused": 0}

    with shop.engine.begin() as connection:  # As if the relay had died before it deleted them.
        connection.execute(OUTBOX.insert(), [row._asdict() for row in rows])
    assert outbox(*ONCE) == {"forwarded": 10, "refused": 0}
    assert server.ledger(tenant) == ids
    assert outbox("status") == EMPTY


@on_postgres  # SQLite has one writer, so its rows commit in order.
def test_an_event_that_commits_late_is_not_passed_over(outbox, shop, server, tenant):
    with shop.engine.begin() as slow:
        late = emit(slow, tenant_id=tenant, type="order.placed", data={})
        [early] = shop.emit(tenant)
        assert outbox(*ONCE)["forwarded"] == 1
    assert outbox(*ONCE)["forwarded"] == 1
    assert server.ledger(tenant) == [early, late]


def test_refused_events_are_set_aside_and_block_nothing(outbox, shop, server, tenant, caplog):
    [first] = shop.emit(tenant)
    [orphan] = shop.emit(uuid.uuid4())
    shop.emit(tenant, id=first, data="other content")
    [last] = shop.emit(tenant)
    assert outbox(*ONCE) == {"forwarded": 2, "refused": 2}
    assert server.ledger(tenant) == [first, last]
    assert f"Event {orphan} (order.placed) is set aside" in caplog.text
    reasons = [(row["id"], row["refusal"].split(":")[0]) for row in outbox("refused")]
    assert reasons == [(orphan, "NOT_FOUND"), (first, "CONFLICT")]
    assert outbox(*ONCE) == {"forwarded": 0, "refused": 0}

    with pytest.raises(TidegateError, match=f"No refused event has the id {last}"):
        outbox("discard", orphan, last, "--yes")
    with pytest.raises(TidegateError, match="ids or --all"):
        outbox("discard")
    with pytest.raises(TidegateError, match="--yes: is needed to delete every refused event"):
        outbox("discard", "--all")
    assert outbox("status") == EMPTY | {"refused": 2}

    with shop.engine.begin() as connection:
        connection.execute(OUTBOX.update().values(tenant_id=tenant))
    assert outbox("retry", orphan.upper()) == {"retried": 1}
    assert outbox("discard", "--all", "--yes") == {"discarded": 1}
    assert outbox(*ONCE) == {"forwarded": 1, "refused": 0}
    assert server.ledger(tenant) == [first, last, orphan]
    assert outbox("status") == EMPTY


@on_sqlite
def test_a_wrong_key_or_path_stops_the_relay(outbox, shop, server, tenant, monkeypatch):
    revoked = server.call("POST", "/secret-keys", {"role": "runtime"})
    server.call("DELETE", f"/secret-keys/{revoked['id']}")
    with monkeypatch.context() as patch:
        patch.setenv("TIDEGATE_SECRET_KEY", revoked["key"])
        with pytest.raises(TidegateError, match=r"UNAUTHENTICATED.*TIDEGATE_SECRET_KEY"):
            outbox("relay")  # Even with nothing to send.
    shop.emit(tenant)
    for url in [f"{server.url}/v1", server.url.replace("http", "htp")]:
        monkeypatch.setenv("TIDEGATE_URL", url)
        with pytest.raises(TidegateError, match="VALIDATION_FAILED: TIDEGATE_URL"):
            outbox("relay")
    assert [row.refusal for row in shop.rows()] == [None]


@on_sqlite
@pytest.mark.parametrize(
    "answer",
    [
        (200, b"<h1>Back soon</h1>"),
        (200, b'{"id": "something else"}'),
        (200, b'{"results": [{"id": "something else"}, {"id": "and another"}]}'),
        (301, b""),
        (404, b"no backend"),
        (429, b'{"code": "RATE_LIMITED", "message": "Later."}'),
        (503, b'{"code": "DATABASE_UNAVAILABLE", "message": "Later."}'),
    ],
)
@pytest.mark.parametrize("size", [1, 2])
def test_only_an_acknowledgement_removes_an_event(
    outbox, shop, server, tenant, monkeypatch, answer, size
):
    monkeypatch.setattr(relay, "BATCH_SIZE", size)
    ids = shop.emit(tenant, 4)
    with proxy(server, lambda request: ids[2] in ids_in(request) and answer) as front:
        monkeypatch.setenv("TIDEGATE_URL", front.url)
        with pytest.raises(TidegateError, match="answered"):
            outbox(*ONCE)
    assert [(row.event_id, row.refusal) for row in shop.rows()] == [(ids[2], None), (ids[3], None)]


@on_sqlite
def test_an_event_too_large_for_a_proxy_is_set_aside(outbox, shop, server, tenant, monkeypatch):
    ids = shop.emit(tenant, 2)
    with proxy(server, lambda request: ids[0] in ids_in(request) and (413, b"nginx")) as front:
        monkeypatch.setenv("TIDEGATE_URL", front.url)
        assert outbox(*ONCE) == {"forwarded": 1, "refused": 1}
    assert server.ledger(tenant) == ids[1:]


@on_sqlite
def test_a_batch_is_bounded_in_events_and_in_bytes(outbox, shop, server, tenant, monkeypatch):
    ids = shop.emit(tenant, 100) + shop.emit(tenant, 5, data="é" * 100_000)
    with proxy(server, lambda _: None) as front:
        monkeypatch.setenv("TIDEGATE_URL", front.url)
        assert outbox(*ONCE) == {"forwarded": 105, "refused": 0}
    assert [len(ids_in(request)) for request in front.received[1:]] == [100, 2, 2, 1]
    assert server.ledger(tenant) == ids


@on_sqlite
def test_without_the_batch_route_events_go_singly(
    outbox, shop, server, tenant, monkeypatch, caplog
):
    no_route = (404, b'{"code": "NOT_FOUND", "message": "There is no such route."}')
    ids = shop.emit(tenant, 3)
    with proxy(server, lambda request: "events" in request and no_route) as front:
        monkeypatch.setenv("TIDEGATE_URL", front.url)
        assert outbox(*ONCE) == {"forwarded": 3, "refused": 0}
    assert server.ledger(tenant) == ids
    assert "Sending events singly" in caplog.text


def test_a_row_s_data_reaches_the_receiver_as_it_is(outbox, shop, server, tenant):
    emitted = {"z": [10**30, -0.0, 0.1], "a": "\x00é😀"}
    written = '{"z": 1.000000000000000001, "a": 1E+2}'
    with Endpoint() as receiver:
        server.call("POST", "/webhooks", {"tenant_id": tenant, "url": receiver.url})
        *_, edited, damaged = shop.emit(tenant, 3, data=emitted)
        with shop.engine.begin() as connection:
            for event_id, data in [(edited, written), (damaged, "{")]:
                connection.execute(OUTBOX.update().filter_by(event_id=event_id).values(data=data))
        assert outbox(*ONCE) == {"forwarded": 2, "refused": 1}
        wait_until(lambda: len(receiver.bodies) == 2)
    sent = [body.decode().partition('"data":')[2][:-1] for body in receiver.bodies]
    assert sent == [f'{{"z":[{10**30},-0.0,0.1],"a":"\\u0000é😀"}}', written]


@on_sqlite
def test_run_once_ends_while_events_keep_coming(outbox, shop, server, tenant, monkeypatch):
    def emit_another(_):
        shop.emit(tenant)

    shop.emit(tenant, 2)
    with proxy(server, emit_another) as front:
        monkeypatch.setenv("TIDEGATE_URL", front.url)
        assert outbox(*ONCE)["forwarded"] == 2


def test_a_wrong_database_is_named(outbox, shop, tmp_path):
    def refusal(url):
        with pytest.raises(TidegateError, match="VALIDATION_FAILED: --database-url") as caught:
            outbox("relay", "--database-url", url)
        return caught.value.message

    OUTBOX.drop(shop.engine)
    assert "no table tidegate_outbox" in refusal(shop.url)
    assert "_typo" in refusal(f"{shop.url}_typo")
    assert not list(tmp_path.glob("*_typo"))
    assert "hunter2" not in refusal("mysql://shop:hunter2@127.0.0.1/shop")


@on_sqlite
def test_the_relay_leaves_sqlite_in_its_journal_mode(outbox, shop, tenant):
    shop.emit(tenant)
    assert outbox(*ONCE)["forwarded"] == 1
    with shop.engine.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "delete"


@on_postgres
def test_the_applications_own_url_works_as_it_is(outbox, shop):
    url = shop.url.replace("postgresql:", "postgresql+asyncpg:")
    for options in ["connect_timeout=5", "ssl=disable&keepalives_idle=30&search_path=public"]:
        assert outbox("status", "--database-url", f" {url}?{options}\n") == EMPTY
    with pytest.raises(
        TidegateError, match=r"VALIDATION_FAILED: --database-url: .*invalid sslmode"
    ):
        outbox("status", "--database-url", f"{url}?sslmode=maybe")
