"""Work survives Back, a reload, two tabs, an ended sign-in and a restart, in Chromium."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

from tests.console.browsing import follow, go_back, press, shows, sign_in, signed_in, type_into
from tests.console.operators import apply
from tests.support.node import Node
from tests.support.tidegate_server import Tidegate, create_workspace

pytestmark = pytest.mark.slow

NOTE_RESTORES = "addEventListener('pageshow', (e) => e.persisted && (window.name = 'restored'))"


@pytest.fixture(params=["one node", "one node, cached", "two nodes, cached"])
def setting(request):
    return request.param


@pytest.fixture
async def nodes(request, setting, tmp_path, clock, database_on):
    """The node of each of two tabs."""
    settings = {"outbound_allow": "127.0.0.1", "webhook_retry_seconds": "0"}
    if "two nodes" not in setting:
        async with Node(tmp_path, clock.time, **settings) as node:
            yield node, node
        return
    settings |= {"database_url": database_on("postgres"), "store_timeout_ms": 30_000}
    settings["redis_url"] = request.getfixturevalue("shared_redis").url
    async with (
        Node(tmp_path / "a", clock.time, **settings) as first,
        Node(tmp_path / "b", clock.time, first.workspace, **settings) as second,
    ):
        yield first, second


@asynccontextmanager
async def two_tabs(nodes, setting, path):
    """Yields two tabs at one page. A cookie is not tied to a port, so both share the sign-in."""
    first, second = nodes
    key, options = first.workspace.secret_key, {"back_forward_cache": "cached" in setting}
    async with signed_in(first.url, key, second.url, **options) as page:
        await page.context.add_init_script(NOTE_RESTORES)
        tabs = page, await page.context.new_page()
        for tab, node in zip(tabs, nodes, strict=True):
            await tab.goto(f"{node.url}/console/{first.workspace.project_id}/live{path}")
        yield tabs


async def was_restored(page):
    return await page.evaluate("window.name") == "restored"


async def edit_draft(page, old, new):
    draft = page.get_by_label("Draft")
    await draft.fill((await draft.input_value()).replace(old, new))
    await expect(page.locator("#review")).not_to_have_attribute("aria-busy", "true")


async def test_a_draft_survives_and_never_undoes_anothers_save(nodes, setting):
    node = nodes[0]
    async with two_tabs(nodes, setting, "/policy/edit") as (first, second):
        await edit_draft(second, '"100/hour"', '"77/hour"')

        async def has_its_draft():
            await expect(second.locator("#review ins")).to_have_text("77/hour")
            assert '"77/hour"' in await second.get_by_label("Draft").input_value()

        await second.reload()
        await has_its_draft()
        await follow(second, "Test")
        await has_its_draft()
        await second.context.clear_cookies()
        await second.get_by_label("Draft").press("Control+End")
        await second.keyboard.press("Enter")
        await follow(second, "Sign in again")
        await sign_in(second, node.workspace.secret_key)
        await has_its_draft()
        await follow(second, "Tenants")

        # The first tab's token is from the sign-in that ended.
        await edit_draft(first, "[plans.trial]", "[plans.gold]\n[plans.trial]")
        await press(first, "Apply policy")
        await shows(first, "The policy was applied")

        await go_back(second)
        assert await was_restored(second) == ("cached" in setting)
        await shows(second, "Conflict: the policy changed while you edited")
        await edit_draft(second, "77/hour", "78/hour")
        await shows(second, "plans.gold, set to")
        await expect(second.get_by_role("button", name="Apply policy")).to_have_count(0)
        await press(second, "Keep both changes")
        await press(second, "Apply policy")
        await expect(second.get_by_role("row", name="trial")).to_contain_text("78/hour")
        await expect(second.get_by_role("row", name="gold")).to_be_visible()
        await follow(second, "Editor")
        await shows(second, "No changes")


async def test_forms_keep_their_text_and_each_others_changes(nodes, setting):
    node = nodes[0]
    tenant = await node.new_tenant()
    async with two_tabs(nodes, setting, f"/tenants/{tenant['id']}") as (first, second):
        for tab, label, text in ((first, "Limits", "5/minute"), (second, "Webhooks", "3")):
            await press(tab, "Edit overrides")
            await type_into(tab, label, text)
        await press(first, "Save overrides")
        await shows(first, "5/minute per key is another counter")
        await press(first, "Confirm")
        await shows(first, "The change was saved")
        await first.close()

        await second.reload()
        await second.context.clear_cookies()
        await press(second, "Save overrides")
        await sign_in(second, node.workspace.secret_key)
        await shows(second, "This is what you had typed")
        await press(second, "Save overrides")
        await press(second, "Confirm")
        await shows(second, "The change was saved")
        saved = await node.ok("GET", f"/v1/tenants/{tenant['id']}")
        assert (saved["limits"][0]["limit"], saved["caps"]) == (5, {"webhooks": 3})
        await second.reload()
        await expect(second.get_by_role("dialog")).to_have_count(0)


async def test_back_shows_neither_a_secret_nor_a_page_after_signing_out(nodes, setting):
    node = nodes[0]
    tenant = await node.new_tenant()
    async with two_tabs(nodes, setting, f"/tenants/{tenant['id']}") as (_, page):
        await press(page, "New key")
        await page.get_by_role("button", name="Create key").dblclick()
        secret = await page.locator("#secret").inner_text()
        for _ in range(2):  # The second time, it is a page that the cache does keep.
            await follow(page, "Policy")
            await go_back(page)
            await shows(page, "1 of 25 active keys")
            assert secret not in await page.content()
        assert await was_restored(page) == ("cached" in setting)
        assert len((await node.ok("GET", "/v1/keys"))["data"]) == 1

        await follow(page, "Policy")
        await press(page, "Sign out")
        for _ in range(2):
            await go_back(page)
            await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


@pytest.mark.parametrize("setting", ["two nodes"])
async def test_a_page_stays_true_as_it_refreshes(nodes, setting, receiver):
    node = nodes[0]
    tenant, receiver.answers["/"] = await node.new_tenant(), 503
    webhook = await node.ok(
        "POST", "/v1/webhooks", {"tenant_id": tenant["id"], "url": receiver.url}
    )
    for _ in range(2):
        await node.ok("POST", "/v1/events", {"tenant_id": tenant["id"], "type": "a.b", "data": {}})
    async with two_tabs(nodes, setting, f"/webhooks/{webhook['id']}") as (other, page):
        await shows(page, "The circuit is open")
        await press(page, "Redeliver")
        await press(page, "Send the backlog")
        await shows(page, "4 attempts")
        await shows(page, "The circuit is open")
        assert "is closed" not in await page.locator("main").inner_text()

        await press(page, "Skip")
        await expect(page.get_by_text("Updates are paused")).to_be_visible()
        await page.keyboard.press("Escape")
        await node.ok("POST", f"/v1/webhooks/{webhook['id']}/deliveries/1/skip")
        await expect(page.locator("#deliveries tbody")).to_contain_text("Skipped")
        await expect(page.get_by_role("button", name="Skip", exact=True)).to_be_focused()
        await expect(page.get_by_text("Updates are paused")).to_be_hidden()
        receiver.answers.clear()
        await press(other, "Redeliver")
        await press(other, "Send the backlog")
        await expect(page.locator("#deliveries tbody")).to_contain_text("Delivered")


async def test_an_emptied_filter_stays_empty(node, receiver):
    for name in ("Oak", "Elm"):
        new = {"tenant_id": (await node.new_tenant(name=name))["id"], "url": receiver.url}
        workflow = await node.ok("POST", "/v1/workflows", new | {"name": "w", "mode": "async"})
    async with signed_in(node.url, node.workspace.secret_key) as page:
        await follow(page, "Monitor")
        for text, words in (("Oak", "No run matches"), ("", "No live runs yet")):
            await page.get_by_label("Tenant").fill(text)
            await press(page, "Filter")
            await shows(page, words)
        await node.ok("POST", workflow["run_url"], {})
        await expect(page.get_by_role("row", name="Elm")).to_be_visible()

        key = await node.new_key()
        await follow(page, "Tenants")
        await page.get_by_label("Search").fill(key["key"])
        await press(page, "Search")
        await shows(page, "1 tenant")
        assert key["key"] not in page.url


async def test_a_refusal_goes_once_the_draft_is_fixed_and_a_draft_outlasts_its_tab(node):
    await apply(node, {"plans": {"growth": {}}})
    async with signed_in(node.url, node.workspace.secret_key) as page:
        editor = f"/console/{node.workspace.project_id}/live/policy/edit"
        await page.goto(editor)
        await edit_draft(page, "[plans.growth]", "[plans.scale]")
        await node.new_tenant(plan="growth")
        await press(page, "Apply policy")
        await shows(page, "Not applied")
        await expect(page.get_by_role("link", name="its 1 tenant")).to_be_visible()
        await edit_draft(page, "[plans.scale]", "[plans.growth]\n[plans.scale]")
        assert "Not applied" not in await page.locator("main").inner_text()

        other = await page.context.new_page()
        await page.close()
        await other.goto(editor)
        await press(other, "Open that draft")
        await shows(other, "plans.scale")
        await press(other, "Discard draft")
        await shows(other, "No changes")


async def test_a_draft_and_a_sign_in_survive_a_restart(tmp_path):
    workspace = create_workspace(tmp_path)
    with Tidegate(tmp_path) as server:
        async with signed_in(server.url, workspace["secret_key"]) as page:
            other, tenants = await page.context.new_page(), f"{page.url}/tenants"
            await other.goto(f"{tenants}#new-tenant")
            await type_into(other, "Name", "Acme")
            await page.goto(f"{page.url}/policy/edit")
            await asyncio.to_thread(server.stop)

            draft = page.get_by_label("Draft")
            await draft.fill((await draft.input_value()).replace('"100/hour"', '"77/hour"'))
            await shows(page, "The server isn't answering")
            async with other.expect_event("requestfailed"):
                await other.get_by_role("button", name="Create tenant").click()
            await asyncio.to_thread(server.start)

            await press(page, "Apply policy")
            await expect(page.get_by_role("row", name="trial")).to_contain_text("77/hour")
            await other.goto(tenants)
            await press(other, "Create tenant")
            await expect(other.get_by_role("heading", level=1)).to_have_text("Acme")
