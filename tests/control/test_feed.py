import asyncio

import pytest

from tests.support.node import Node
from tests.support.processes import eventually
from tidegate._core.api_keys import api_key_digests
from tidegate._core.feed import Replica, decode_page
from tidegate._server.features.changes import service as changes
from tidegate._server.features.feed import records, service


async def read(node, cursor, **params):
    path = f"/v1/projects/{node.workspace.project_id}/feed"
    return decode_page(
        (await node.call("GET", path, params={"cursor": cursor or ""} | params)).body
    )


async def follow(node, replica):
    pages = []
    while not pages or pages[-1].more:
        pages.append(await read(node, replica.cursor))
        replica.take(pages[-1])
    return pages


def code(replica, key, client=None):
    return replica.view.judge(api_key_digests(key["key"], "live"), client, 0).code


@pytest.mark.slow
async def test_no_change_is_missed_under_concurrent_writers(node, other, project, monkeypatch):
    monkeypatch.setattr(service, "RECORDS_PER_PAGE", 3)
    monkeypatch.setattr(records, "_CLIENTS_PER_PAGE", 1)
    expected = [(await node.new_key(), None) for _ in range(7)]

    async def write(writer):
        tenant = await writer.new_tenant()
        revoked, rotated, orphan = [await writer.new_key(t) for t in (tenant, tenant, None)]
        partner = await writer.new_key(tenant, kind="partner")
        await writer.ok("PUT", f"/v1/tenants/{tenant['id']}/clients/c")
        await writer.ok("DELETE", f"/v1/keys/{revoked['id']}")
        await writer.ok("DELETE", f"/v1/tenants/{orphan['tenant_id']}")
        fresh = await writer.ok("POST", f"/v1/keys/{rotated['id']}/rotate")
        expected.extend([(revoked, "API_KEY_REVOKED"), (rotated, "API_KEY_EXPIRED")])
        expected.extend([(orphan, "API_KEY_INVALID"), (fresh, None), (partner, None)])

    early, late = Replica(), Replica()
    writers = asyncio.gather(*map(write, [node, other] * 2))
    while not writers.done():
        await follow(other, early)
    await writers
    await node.ok("PUT", f"{project}/policy", {"plans": {"gold": {}}})
    for replica in (early, late):
        await follow(other, replica)
        assert [(key, code(replica, key, "c")) for key, _ in expected] == expected
        assert list(replica.view.policy.plans) == ["gold"]
    assert early.view.size == late.view.size


async def test_a_cursor_that_is_too_old_starts_again(node, monkeypatch):
    monkeypatch.setattr(changes, "KEPT_FEED_ENTRIES", 2)
    replica = Replica()
    await follow(node, replica)
    key = await node.new_key()
    assert [page.reset for page in await follow(node, replica)] == [False]
    await node.ok("DELETE", f"/v1/tenants/{key['tenant_id']}")
    later = await node.new_key()
    assert [page.reset for page in await follow(node, replica)] == [True]
    assert [code(replica, key), code(replica, later)] == ["API_KEY_INVALID", None]
    assert (await read(node, "999")).reset


async def test_long_polls_end_at_a_change_on_any_node_and_at_shutdown(node, tmp_path, clock):
    async def long_poll(on, cursor):
        with on.recording_sql() as statements:
            poll = asyncio.create_task(read(on, cursor, wait=25))
            await eventually(lambda: any("feed_entries.kind" in each for each in statements))
        return poll

    settings = {"database_url": node.settings.database_url}
    async with Node(tmp_path / "other", clock.time, node.workspace, **settings) as other:
        polls = [await long_poll(each, "0") for each in (node, other)]
        tenant = await node.new_tenant()
        pages = await asyncio.wait_for(asyncio.gather(*polls), 15)
        assert [page.tenants[0].id for page in pages] == [tenant["id"]] * 2
        poll = await long_poll(other, pages[0].cursor)
        other.server.should_exit = True
        assert (await asyncio.wait_for(poll, 15)).cursor == pages[0].cursor
