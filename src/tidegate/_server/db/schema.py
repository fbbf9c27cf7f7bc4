"""Defines the column types that the features' tables share."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from sqlalchemy import JSON, BigInteger, Column, DateTime, Dialect, MetaData, TypeDecorator, Uuid

from tidegate._core.periods import moment as moment

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)


class _HexId(Uuid[str]):
    """A UUID that SQLite stores as 32 hex digits. Reading it as a `uuid.UUID` would be slow."""

    def result_processor(
        self, dialect: Dialect, coltype: object
    ) -> Callable[[str | None], str | None]:
        return lambda h: h and f"{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:]}"


Id = Uuid(as_uuid=False).with_variant(_HexId(as_uuid=False), "sqlite")
"""A UUID, which is a lower-case hyphenated string in Python."""


Document = JSON(none_as_null=True)


def position_column() -> Column[int]:
    """Returns the column that orders lists. It holds `Change.position`, which follows commits."""
    return Column("position", BigInteger, nullable=False, server_default="0")


def milliseconds(at: datetime) -> int:
    return (at - _EPOCH) // timedelta(milliseconds=1)


def rfc_3339(at: datetime, timespec: str = "milliseconds") -> str:
    """Writes a time that is in UTC. Audit entries are hashed, and events signed, with this text."""
    return at.isoformat(timespec=timespec).replace("+00:00", "Z")


class Moment(TypeDecorator[datetime]):
    """A time in UTC, which SQLite stores without its zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        # PostgreSQL answers in the session's zone.
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
