"""The application, the relay and the server as real processes, which die at bad moments."""

import signal

import pytest

from tests.outbox.servers import Endpoint, RelayProcess
from tests.support.processes import wait_until

SQLALCHEMY_APP = """
connection = engine.connect()
emit(connection, data="rolled back", **{event})
connection.rollback()
print(emit(connection, data="from SQLAlchemy", **{event}))
connection.commit()
emit(connection, data="never committed", **{event})
os.kill(os.getpid(), signal.SIGKILL)
"""
DJANGO_APP = """
call_command("migrate", verbosity=0)
with transaction.atomic():
    emit(data="rolled back", **{event})
    transaction.set_rollback(True)
with transaction.atomic():
    transaction.on_commit(lambda: os.kill(os.getpid(), signal.SIGKILL))
    print(emit(data="from Django", **{event}))
"""


@pytest.mark.slow
def test_only_what_a_killed_application_committed_is_delivered(
    empty_shop, server, tenant, tmp_path
):
    event = {"tenant_id": tenant, "type": "order.placed"}
    apps = [
        empty_shop.run_django(DJANGO_APP.format(event=event)),
        empty_shop.run_sqlalchemy(SQLALCHEMY_APP.format(event=event)),
    ]
    assert [app.returncode for app in apps] == [-signal.SIGKILL] * 2, apps
    ids = [app.stdout.strip() for app in apps]

    with Endpoint() as receiver:
        server.call("POST", "/webhooks", {"tenant_id": tenant, "url": receiver.url})
        with RelayProcess(server, empty_shop, tmp_path / "relay.log") as relay:
            # Deliveries keep their order, so nothing else is on its way once this one is here.
            ids += empty_shop.emit(**event, data="last")
            wait_until(lambda: len(receiver.received) >= 3)
            assert relay.stop() == 0
    arrived = [(request["id"], request["data"]) for request in receiver.received]
    assert arrived == list(zip(ids, ["from Django", "from SQLAlchemy", "last"], strict=True))
    assert empty_shop.rows() == []


@pytest.mark.slow
@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_two_relays_keep_the_order_through_outages_and_a_kill(
    shop, server, tenant, postgres, tmp_path
):
    database = shop.engine.url.database
    with (
        RelayProcess(server, shop, tmp_path / "one.log") as one,
        RelayProcess(server, shop, tmp_path / "other.log") as other,
    ):
        ids = shop.emit(tenant, 40)
        wait_until(lambda: server.ledger(tenant))
        server.kill()
        try:
            ids += shop.emit(tenant, 5)
            wait_until(lambda: "No answer from" in one.output())
        finally:
            server.start()
        wait_until(lambda: not shop.rows())

        postgres.sql(f"ALTER DATABASE {database} ALLOW_CONNECTIONS false")
        postgres.sql(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{database}'"
        )
        wait_until(lambda: all("database failed" in each.output() for each in (one, other)))
        postgres.sql(f"ALTER DATABASE {database} ALLOW_CONNECTIONS true")

        ids += shop.emit(tenant, 30)
        wait_until(lambda: len(server.ledger(tenant)) > 45)
        other.kill()
        wait_until(lambda: not shop.rows())
        assert one.stop(signal.SIGINT) == 0
    assert server.ledger(tenant) == ids
