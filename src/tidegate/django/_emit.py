"""Writes an event to the outbox through Django's ORM."""

import functools
import logging
from typing import Literal
from uuid import UUID

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import router, transaction
from django.db.models.functions import Now

from tidegate._outbox.rows import new_row

logger = logging.getLogger("tidegate")


def emit(
    *,
    tenant_id: str | UUID,
    type: str,
    data: object,
    env: Literal["live", "test"] = "live",
    id: str | UUID | None = None,
    using: str | None = None,
) -> str:
    """Writes an event in the current transaction of the database `using`, and returns its id.

    `type` names the event, such as `invoice.paid`, and `data` is anything that JSON can hold.
    `tidegate outbox relay` sends the event to the server once the transaction has committed. It
    needs `tidegate.django` in INSTALLED_APPS.
    """
    if not apps.is_installed("tidegate.django"):
        raise ImproperlyConfigured(
            "emit needs 'tidegate.django' in INSTALLED_APPS, and then `manage.py migrate`."
        )
    # A model can't be imported unless its app is installed, and the middleware needs no app.
    from tidegate.django.models import OutboxEvent

    row = new_row(tenant_id=tenant_id, type=type, data=data, env=env, id=id)
    using = using or router.db_for_write(OutboxEvent)
    OutboxEvent.objects.using(using).create(created_at=Now(), **row)
    if transaction.get_autocommit(using):
        # The caller's change is committed already, so raising would only lose its event.
        _warn_once(row["type"], using)
    return row["event_id"]


@functools.lru_cache(maxsize=256)
def _warn_once(event_type: str, using: str) -> None:
    logger.warning(
        "%s was emitted outside a transaction of the database %r. A crash between your change and "
        "its event would lose the event: put both in one transaction.atomic() block.",
        event_type,
        using,
    )
