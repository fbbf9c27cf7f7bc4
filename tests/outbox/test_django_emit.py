from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData

from tests.outbox.shops import TENANT, Shop
from tidegate.outbox import outbox_table

EVENT = {"tenant_id": TENANT, "type": "order.placed", "data": {"note": "é", "n": 1}}


def test_django_writes_the_same_rows_to_the_same_table(empty_shop):
    done = empty_shop.run_django(
        f"""
        from tidegate import TidegateError
        call_command("migrate", database="shop", verbosity=0)
        call_command("check", fail_level="WARNING", stdout=sys.stderr)
        call_command("makemigrations", check=True, dry_run=True, verbosity=0)
        event = {EVENT!r} | dict(using="shop")
        with transaction.atomic("shop"):
            emit(**event)
            transaction.set_rollback(True, "shop")
        with transaction.atomic("shop"):
            try:
                emit(**event | dict(type="no spaces"))
            except TidegateError as error:
                print(error.code)
            print(emit(**event))

        class Router:
            def db_for_write(self, model, **hints):
                return "shop"

        django.db.router.routers = [Router()]
        with transaction.atomic("default"):
            print(emit(**{EVENT!r}), emit(**{EVENT!r}))
        """,
        alias="shop",
        USE_TZ=False,
        TIME_ZONE="Asia/Tokyo",
    )
    assert done.returncode == 0, done.stderr
    refusal, *ids = done.stdout.split()
    assert refusal == "VALIDATION_FAILED"
    assert done.stderr.count("emitted outside a transaction of the database 'shop'") == 1

    ids += empty_shop.emit(**EVENT)
    rows = empty_shop.rows()
    assert [row.event_id for row in rows] == ids
    assert len({(row.tenant_id, row.env, row.type, row.data) for row in rows}) == 1
    assert abs(rows[0].created_at - rows[-1].created_at).total_seconds() < 3600

    def only_the_outbox(name, kind, _):
        return kind != "table" or name == "tidegate_outbox"

    with empty_shop.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": only_the_outbox})
        assert compare_metadata(context, outbox_table(MetaData()).metadata) == []


def test_only_emit_needs_the_app_installed(tmp_path):
    with Shop(f"sqlite:///{tmp_path}/shop.db") as shop:
        code = f"from tidegate.django import RateLimitMiddleware; print('ok'); emit(**{EVENT!r})"
        done = shop.run_django(code, INSTALLED_APPS=[])
    assert done.stdout == "ok\n"
    assert "ImproperlyConfigured: emit needs 'tidegate.django' in INSTALLED_APPS" in done.stderr
