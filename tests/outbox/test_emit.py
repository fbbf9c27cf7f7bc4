import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata, produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from tests.outbox.shops import ORDERS, TENANT, metadata
from tidegate import TidegateError
from tidegate.outbox import emit, emit_async, outbox_table

EVENT = {"tenant_id": TENANT, "type": "order.placed", "data": {"note": "é\x00'; --", "n": 1}}


def test_an_event_shares_the_fate_of_its_transaction(shop):
    scoped = scoped_session(sessionmaker(shop.engine))
    kept = []
    for connection in [shop.engine.connect(), Session(shop.engine), scoped]:
        emit(connection, **EVENT)
        connection.rollback()
        event_id = emit(connection, **EVENT, env="test")
        with connection.begin_nested() as savepoint:
            emit(connection, **EVENT)
            savepoint.rollback()
        assert [row.event_id for row in shop.rows()] == kept
        connection.commit()
        connection.close()
        kept.append(event_id)
    assert [row.event_id for row in shop.rows()] == kept
    stored = (TENANT, "test", "order.placed", '{"note":"é\\u0000\'; --","n":1}')
    assert {(row.tenant_id, row.env, row.type, row.data) for row in shop.rows()} == {stored}


async def test_an_async_event_shares_the_fate_of_its_transaction(shop):
    engine = shop.async_engine()
    kept = []
    for opened in [engine.connect(), AsyncSession(engine)]:
        async with opened as connection:
            await emit_async(connection, **EVENT)
            await connection.rollback()
            kept.append(await emit_async(connection, **EVENT))
            await connection.commit()
    assert [row.event_id for row in shop.rows()] == kept


def test_a_bad_or_repeated_event_leaves_the_transaction_usable(shop):
    with shop.engine.begin() as connection:
        with pytest.raises(TidegateError, match=r"VALIDATION_FAILED: data\.tags"):
            emit(connection, **EVENT | {"data": {"tags": {"a"}}})
        assert [emit(connection, **EVENT, id=TENANT.upper()) for _ in "ab"] == [TENANT] * 2
        connection.execute(ORDERS.insert().values(name="kept"))
    assert (len(shop.rows()), shop.rows(ORDERS)) == (2, [("kept",)])


async def test_the_wrong_kind_of_connection_is_refused():
    with pytest.raises(TidegateError, match=r"not AsyncSession \(emit_async"):
        emit(AsyncSession(), **EVENT)
    with pytest.raises(TidegateError, match="not Engine"):
        emit(sa.create_engine("sqlite://"), **EVENT)
    with pytest.raises(TidegateError, match=r"not Session \(emit takes"):
        await emit_async(Session(), **EVENT)


def test_alembic_generates_a_migration_that_makes_the_table(empty_shop):
    with empty_shop.engine.begin() as connection:
        context = MigrationContext.configure(connection)
        upgrade = produce_migrations(context, metadata).upgrade_ops
        code = render_python_code(upgrade, migration_context=context)
        exec(f"if True:\n    {code}", {"sa": sa, "op": Operations(context)})
        assert compare_metadata(context, metadata) == []
    assert empty_shop.emit(TENANT, 2) == [row.event_id for row in empty_shop.rows()]


def test_the_table_is_added_once_and_where_emit_finds_it():
    own = sa.MetaData(schema="billing")
    assert outbox_table(own) is outbox_table(own)
    assert outbox_table(own).schema is None
