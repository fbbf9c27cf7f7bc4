"""Remembers when an SDK of release 0.1 last followed each project, for every node to know."""

from datetime import datetime, timedelta

from sqlalchemy import Column, Table, select

from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.engines import upsert
from tidegate._server.db.schema import Id, Moment, metadata, moment

STORE_FOLLOWERS_SECONDS = 15
_GONE_AFTER = timedelta(minutes=5)

old_followers = Table(
    "old_followers",
    metadata,
    Column("project_id", Id, primary_key=True),
    Column("seen_at", Moment, nullable=False),
)


class OldFollowers:
    """Notes followers in memory, so that reading the feed writes nothing, and stores them later."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._unstored: dict[str, datetime] = {}

    def note(self, project_id: str) -> None:
        self._unstored[project_id] = moment(self._clock())

    async def store(self) -> None:
        if not (noted := sorted(self._unstored.items())):
            return
        async with self._database.write() as connection:
            insert = upsert(connection, old_followers)
            newer = {"seen_at": insert.excluded.seen_at}
            await connection.execute(
                insert.on_conflict_do_update(index_elements=["project_id"], set_=newer),
                [{"project_id": project_id, "seen_at": at} for project_id, at in noted],
            )
        self._unstored = dict(self._unstored.items() - set(noted))

    async def last_seen(self, project_id: str) -> datetime | None:
        """Returns when one last read the project's feed, if that was in the last few minutes."""
        if (at := self._unstored.get(project_id)) is None:
            async with self._database.read() as connection:
                query = select(old_followers.c.seen_at).filter_by(project_id=project_id)
                at = await connection.scalar(query)
        return at if at and moment(self._clock()) - at < _GONE_AFTER else None
