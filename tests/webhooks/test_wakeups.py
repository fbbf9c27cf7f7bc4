import pytest

from tests.support.processes import eventually
from tidegate._server.db.database import Database
from tidegate._server.outbound import wakeups
from tidegate._server.outbound.wakeups import Wakeups


async def test_only_a_commit_wakes_this_node(database_url):
    async with Database(database_url) as database:
        node = Wakeups(database)
        with pytest.raises(ZeroDivisionError):
            async with database.write() as connection:
                node.wake_after_commit(connection, "lost")
                raise ZeroDivisionError
        async with database.write() as connection:
            node.wake_after_commit(connection, "kept")
            assert not node.signal("kept").is_set()
        assert (node.signal("lost").is_set(), node.signal("kept").is_set()) == (False, True)


async def test_other_nodes_are_woken_also_after_a_lost_connection(postgres, monkeypatch):
    monkeypatch.setattr(wakeups, "_RECONNECT_SECONDS", 0.01)
    url = postgres.new_database()
    async with Database(url) as database:
        caller, listener = Wakeups(database), Wakeups(database)

        async def is_heard():
            await caller.wake_other_nodes("work")
            return listener.signal("work").is_set()

        async with listener.listening():
            await eventually(is_heard)
            postgres.sql(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                f"WHERE datname = '{url.rpartition('/')[2]}'"
            )
            await caller.wake_other_nodes("nothing")
            listener.signal("work").clear()
            await eventually(is_heard)
