"""Reads stored tenants and keys as the records that the feed sends."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec
from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.api_keys import KeyRecord, TenantRecord
from tidegate._core.limits import Limit
from tidegate._core.policy.layers import TENANT_FIELDS
from tidegate._core.rates import UNLIMITED
from tidegate._server.db.engines import is_among
from tidegate._server.db.schema import milliseconds
from tidegate._server.features.keys.digests import plain_digest
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.tenants.billing import stored_billing
from tidegate._server.features.tenants.shapes import Boost
from tidegate._server.features.tenants.tables import tenant_clients, tenants
from tidegate._server.time_sharing import one_by_one

_CLIENTS_PER_PAGE = 20_000
_CLIENTS_PER_STEP = 1_000
_ROWS_PER_STEP = 250

KEYS = select(
    *api_keys.c["id", "position", "tenant_id", "digest", "kind", "revoked_at", "expires_at"],
    *api_keys.c["limits", "previous_digest", "previous_expires_at", "permissions", "metadata"],
)


def key_record(row: Any) -> KeyRecord:
    key_id, _, tenant_id, digest, kind, revoked_at, expires_at, *rest = row
    limits, previous, until, permissions, metadata = rest
    return KeyRecord(
        key_id,
        tenant_id,
        plain_digest(digest),
        kind == "partner",
        revoked_at is not None,
        expires_at and milliseconds(expires_at),
        () if limits == UNLIMITED else limits and msgspec.convert(limits, tuple[Limit, ...]),
        previous and plain_digest(previous),
        milliseconds(until) if until else 0,
        None if permissions is None else tuple(permissions),
        _json_text(metadata),
    )


def _json_text(metadata: dict[str, Any] | None) -> str:
    return msgspec.json.encode(metadata).decode() if metadata else ""


async def read_keys(connection: AsyncConnection, ids: Collection[str]) -> list[KeyRecord]:
    if not ids:
        return []
    query = KEYS.where(is_among(connection, api_keys.c.id, ids))
    return await key_records(await connection.execute(query))


async def key_records(rows: Iterable[Any]) -> list[KeyRecord]:
    return [key_record(row) async for row in one_by_one(rows, _ROWS_PER_STEP)]


async def read_tenants(connection: AsyncConnection, ids: Collection[str]) -> list[TenantRecord]:
    if not ids:
        return []
    # Clients first: had their tenant gone in between, it must not be sent without them.
    clients: defaultdict[str, set[str]] = defaultdict(set)
    pairs = select(*tenant_clients.c["tenant_id", "client_id"])
    found = await connection.execute(
        pairs.where(is_among(connection, tenant_clients.c.tenant_id, ids))
    )
    async for owner, client in one_by_one(found, _CLIENTS_PER_STEP):
        clients[owner].add(client)
    rows = await connection.execute(select(tenants).where(is_among(connection, tenants.c.id, ids)))
    return [
        TenantRecord(
            row.id,
            row.external_id,
            row.plan,
            row.disabled,
            {name: value for name in TENANT_FIELDS if (value := getattr(row, name)) is not None}
            or None,
            frozenset(clients[row.id]) if row.id in clients else _NO_CLIENTS,
            metadata=_json_text(row.metadata),
            boost=row.boost["factor"] if row.boost else 1,
            boost_ends_ms=milliseconds(Boost(**row.boost).until) if row.boost else 0,
            billing_anchor=row.billing_anchor,
            billing=row.billing and stored_billing(row.billing),
        )
        async for row in one_by_one(rows)
    ]


_NO_CLIENTS = frozenset[str]()


async def how_many_fit(connection: AsyncConnection, ids: Sequence[str]) -> int:
    """Says how many of these subjects fit in one page. A tenant brings all of its clients."""
    owner = tenant_clients.c.tenant_id
    query = select(owner, func.count()).where(is_among(connection, owner, ids)).group_by(owner)
    counts = dict((await connection.execute(query)).all())
    clients = 0
    for index, subject_id in enumerate(ids):
        if clients >= _CLIENTS_PER_PAGE:
            return index
        clients += counts.pop(subject_id, 0)
    return len(ids)
