"""Remembers which forms were accepted, so that none takes effect twice on any node."""

import hashlib
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._server.console.bounds import SESSION_SECONDS
from tidegate._server.console.forms import Form
from tidegate._server.console.tables import submitted_forms
from tidegate._server.db.engines import upsert
from tidegate._server.features.changes.service import Actor, Change, ConditionalActor

_PRUNED_AT_ONCE = 20
_c = submitted_forms.c
_REPEAT = "That form was already sent, so nothing was done again. This page is current."


def submission_id(form: Form, action: str) -> bytes | None:
    """Returns what is the same only if one page view sends the same values to the same address."""
    if not form.once:
        return None
    return hashlib.sha256(f"{form.once} {action} {form.digest}".encode()).digest()


def acting_once(
    actor: Actor, digest: bytes | None, check: Callable[[], Awaitable[None]] | None = None
) -> Actor:
    """Returns an actor whose change is refused if it repeats a submission, or if `check` raises."""

    async def precondition(change: Change) -> None:
        if digest:
            await record_submission(change.connection, digest, change.now)
        if check:
            await check()

    return ConditionalActor(actor.workspace_id, actor.key_id, precondition)


async def record_submission(connection: AsyncConnection, digest: bytes, now: datetime) -> None:
    """Records a submission in the caller's transaction, or raises CONFLICT for a repeat."""
    expired = select(_c.digest).where(_c.expires_at <= now).limit(_PRUNED_AT_ONCE)
    expired = expired.with_for_update(skip_locked=True)
    await connection.execute(submitted_forms.delete().where(_c.digest.in_(expired)))
    row = {"digest": digest, "expires_at": now + timedelta(seconds=2 * SESSION_SECONDS)}
    insert = upsert(connection, submitted_forms).values(row).on_conflict_do_nothing()
    if await connection.scalar(insert.returning(_c.digest)) is None:
        raise TidegateError("CONFLICT", _REPEAT, {"isRepeat": True})


async def forget_submission(connection: AsyncConnection, digest: bytes) -> None:
    await connection.execute(submitted_forms.delete().filter_by(digest=digest))
