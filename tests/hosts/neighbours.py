"""The library beside other users of Redis, all on the one redis-py that they can agree on.

Only scripts/floors.py runs this, since these packages exclude the redis-py of the other tests.
"""

import arq
import celery
import flask
import flask_limiter
import limits
import pytest
import sqlalchemy

from tidegate import AsyncGate, Gate
from tidegate.flask import Tidegate, throttle
from tidegate.outbox import emit, outbox_table


@pytest.fixture
def url(redis):
    return redis.url


def test_limits_and_flask_limiter(url):
    app = flask.Flask(__name__)
    theirs = flask_limiter.Limiter(lambda: "u", app=app, storage_uri=url)
    with Gate(url, timeout=20) as gate:
        Tidegate(app, gate=gate)
        app.get("/ours", endpoint="ours")(throttle("1/hour")(lambda: ""))
        app.get("/theirs", endpoint="theirs")(theirs.limit("1/hour")(lambda: ""))
        replies = [app.test_client().get(path) for path in ("/ours", "/theirs") * 2]
        assert [reply.status_code for reply in replies] == [200, 200, 429, 429]
        assert gate.health().uncounted_calls == 0
    assert limits.storage.storage_from_string(url).check()


def test_celery(url):
    with celery.Celery(broker=url) as tasks, Gate(url, timeout=20) as gate:
        tasks.send_task("export")
        assert [gate.check("1/hour", key="u").allowed for _ in range(2)] == [True, False]
        with tasks.connection_for_read() as broker:
            assert broker.default_channel.queue_declare("celery").message_count == 1


async def test_arq(url):
    async def export(_):
        return (await gate.check("1/hour", key="u")).allowed

    pool = await arq.create_pool(arq.connections.RedisSettings.from_dsn(url))
    async with AsyncGate(url, timeout=20) as gate:
        jobs = [await pool.enqueue_job("export") for _ in range(2)]
        functions = [arq.func(export, name="export")]
        worker = arq.Worker(functions, redis_pool=pool, burst=True, handle_signals=False)
        await worker.main()
        assert sorted([await job.result() for job in jobs]) == [False, True]
        await worker.close()


def test_the_outbox_on_an_older_sqlalchemy():
    engine, table = sqlalchemy.create_engine("sqlite://"), outbox_table(sqlalchemy.MetaData())
    with engine.begin() as connection:
        table.create(connection)
        tenant = "5f0c2f0e-7a54-4c57-9d0b-3a1c6f1e8b42"
        event_id = emit(connection, tenant_id=tenant, type="order.placed", data={})
        assert connection.scalar(sqlalchemy.select(table.c.event_id)) == event_id
    engine.dispose()
