"""The portal in Chromium. A script error, a policy violation or an outside request fails it."""

import asyncio
import re
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.portal.visitors import EVERYTHING, Visitor, anonymous, forms_of, new_link
from tests.support.browser import axe_violations, open_page
from tests.support.node import Node
from tests.workflows.customer import Customer

LONG = '<img src=x onerror="alert(1)">' + "W" * 120
PHONE = {"width": 360, "height": 740}

expect.set_options(timeout=30_000)


@asynccontextmanager
async def opened(node, tenant, *other_origins, link=(), **options):
    """Yields a tab on the first page of a new link's session."""
    async with open_page(node.url, *other_origins, **options) as page:
        refused = []
        page.on("console", lambda m: "Content Security" in m.text and refused.append(m.text))
        await enter(page, await new_link(node, tenant, **{"can": EVERYTHING} | dict(link)))
        yield page
        assert refused == []


async def enter(page, link):
    await page.goto(link)
    await expect(page.get_by_role("button", name="Continue")).to_be_focused()
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def follow(page, name):
    async with page.expect_navigation():
        await page.get_by_role("link", name=name, exact=True).first.click()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


async def send(page, name):
    async with page.expect_navigation():
        await button(page, name).click()


async def new_key(page, name):
    await button(page, "New key").click()
    await page.get_by_role("dialog").get_by_label("Name").fill(name)
    await send(page, "Create key")
    return await page.locator("#secret").inner_text()


async def tab_to(page, name):
    """Presses Tab until the control with this text has the focus, and presses it."""
    for _ in range(40):
        if await page.evaluate("document.activeElement.textContent.trim()") == name:
            return await page.keyboard.press("Enter")
        await page.keyboard.press("Tab")
    pytest.fail(f"The keyboard never reached {name!r}.")


async def key_names(node):
    return [key["name"] for key in (await node.ok("GET", "/v1/keys"))["data"]]


async def test_a_customer_needs_only_the_keyboard(node, tenant, receiver):
    async with opened(node, tenant) as page:
        async with page.expect_navigation():
            await tab_to(page, "Keys")
        await tab_to(page, "New key")
        await page.keyboard.type("Typed")
        async with page.expect_navigation():
            await page.keyboard.press("Enter")
        await expect(button(page, "Copy")).to_be_focused()
        await tab_to(page, "Revoke")
        await page.keyboard.press("Escape")
        await expect(button(page, "Revoke")).to_be_focused()
        await page.keyboard.press("Enter")
        async with page.expect_navigation():
            await tab_to(page, "Revoke key")
        await expect(page.get_by_role("row", name="Typed")).to_contain_text("Revoked")

        async with page.expect_navigation():
            await tab_to(page, "Webhooks")
        await tab_to(page, "New webhook")
        await page.keyboard.type(receiver.url)
        async with page.expect_navigation():
            await page.keyboard.press("Enter")
        await expect(page.locator("#secret")).to_contain_text("whsec_")
        released = receiver.hold()
        async with page.expect_navigation():
            await button(page, "Send a test event").press("Enter")
        await expect(page.get_by_role("row", name="webhook.test")).not_to_contain_text("Delivered")
        released.set()
        await expect(page.get_by_role("row", name="webhook.test")).to_contain_text("Delivered")


@pytest.mark.slow
@pytest.mark.parametrize("back_forward_cache", [False, True])
async def test_back_shows_no_secret_and_nothing_after_signing_out(node, tenant, back_forward_cache):
    async with opened(node, tenant, back_forward_cache=back_forward_cache) as page:
        await follow(page, "Keys")
        secret = await new_key(page, "Only one")
        await follow(page, "Usage")
        await page.evaluate("history.back()")
        await expect(page.get_by_role("row", name="Only one")).to_be_visible()
        assert secret not in await page.content()

        await button(page, "Rotate").click()
        async with page.expect_navigation():
            await button(page, "Rotate key").dblclick()
        secret = await page.locator("#secret").inner_text()
        await page.reload()
        assert secret not in await page.content()
        assert (await node.verify({"key": secret}))["code"] is None
        assert await key_names(node) == ["Only one"]

        await send(page, "Sign out")
        await page.evaluate("history.back()")
        await page.wait_for_url(re.compile("/portal/keys"), wait_until="commit")
        await expect(page.get_by_role("heading", name="You are signed out")).to_be_visible()
        assert "Only one" not in await page.content()


@pytest.mark.slow
async def test_a_second_link_never_mixes_two_tenants_in_one_tab(node, tenant):
    other = await node.new_tenant(name="Globex")
    await node.new_key(other, name="Theirs")
    async with opened(node, tenant, link={"can": ["keys"]}) as first:
        second = await first.context.new_page()
        await enter(second, await new_link(node, other, can=["keys"]))
        await first.bring_to_front()
        await expect(first.get_by_role("row", name="Theirs")).to_be_visible()
        await expect(first.get_by_role("banner")).to_contain_text("Globex")


@pytest.mark.slow
async def test_what_was_typed_outlasts_the_session(node, tenant, clock):
    async with opened(node, tenant, link={"can": ["webhooks"]}) as page:
        await button(page, "New webhook").click()
        await page.get_by_label("URL").fill("https://hooks.example/typed")
        clock.advance(3_600_000)
        await expect(page.get_by_role("heading", name="You are signed out")).to_be_visible()
        await enter(page, await new_link(node, await node.new_tenant(), can=["webhooks"]))
        await expect(page.get_by_label("URL")).to_have_value("")
        await enter(page, await new_link(node, tenant, can=["webhooks"]))
        await expect(page.get_by_label("URL")).to_have_value("https://hooks.example/typed")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"viewport": PHONE, "color_scheme": "dark"}], ids=["desk", "dark phone"]
)
async def test_every_page_fits_and_passes_axe(node, receiver, options):
    plan = {"limits": ["2/hour", "900 tokens/minute", "3 concurrent"], "quotas": ["10/month"]}
    project_id = (await node.ok("POST", "/v1/projects", {"name": LONG}))["id"]
    node.workspace = node.workspace._replace(project_id=project_id)
    await node.ok(
        "PUT", f"/v1/projects/{project_id}/policy", {"units": ["tokens"], "default": plan}
    )
    tenant = await node.new_tenant(name=LONG)
    customer = Customer(node, receiver, key := await node.new_key(tenant, name=LONG))
    for _ in range(3):
        await node.verify(key)

    async def refuse(_):
        return web.Response(status=410, text=LONG)

    receiver.answers[f"/{'w' * 120}"] = refuse
    new = {"tenant_id": tenant["id"], "url": f"{receiver.url}/{'w' * 120}"}
    webhook = await node.ok("POST", "/v1/webhooks", new)
    await customer.publish()
    run_id = await customer.start(await customer.workflow(f"/{'w' * 120}", name=LONG), {"a": LONG})
    await customer.ended(run_id)

    link = {"return_url": "https://vendor.example"}
    async with opened(node, tenant, link=link, **options) as page:

        async def check(name):
            assert await axe_violations(page) == {}, name
            overflow = "document.documentElement.scrollWidth - innerWidth"
            assert await page.evaluate(overflow) <= 0, name

        unspent = await new_link(node, tenant, **link)
        pages = [*EVERYTHING, f"webhooks/{webhook['id']}", f"runs/{run_id}", "nothing"]
        for path in (unspent, unspent[:-1], *(f"/portal/{each}" for each in pages)):
            await page.goto(path)
            await check(path)
        await page.goto("/portal/keys")
        await button(page, "Rotate").click()
        await check("a dialog")
        await send(page, "Rotate key")
        await check("a secret")
        await send(page, "Sign out")
        await check("signed out")


@pytest.mark.slow
async def test_a_session_spans_two_nodes_and_a_restart(tmp_path, clock, postgres, redis):
    settings = {"database_url": postgres.new_database(), "redis_url": redis.url}
    settings["store_timeout_ms"] = 20_000

    async with Node(tmp_path / "a", clock.time, **settings) as first:
        policy = {"default": {"limits": "5/hour", "quotas": ["50/month"]}}
        await first.ok("PUT", f"/v1/projects/{first.workspace.project_id}/policy", policy)
        tenant = await first.new_tenant()
        link = await new_link(first, tenant, can=EVERYTHING)

        def another():
            return Node(tmp_path / "b", clock.time, first.workspace, **settings)

        # A browser sends a host's cookies to each of its ports, as it would through a balancer.
        async with AsyncExitStack() as running:
            second = await running.enter_async_context(another())
            async with open_page(second.url, first.url) as page:
                await enter(page, link)
                assert (await anonymous(first, "POST", link)).status == 410
                raced = await new_link(first, tenant)
                tries = (anonymous(node, "POST", raced) for node in (first, second) * 4)
                statuses = [answer.status for answer in await asyncio.gather(*tries)]
                assert sorted(statuses) == [303] + [410] * 7
                await follow(page, "Keys")
                secret = await new_key(page, "From the second")
                for _ in range(3):
                    await first.verify({"key": secret})
                await follow(page, "Usage")
                await expect(page.locator("#quotas")).to_contain_text("47 of 50 left")
                await expect(page.locator("#limits")).to_contain_text("2 of 5 left")

                # One form, sent to both nodes at once.
                (cookie,) = await page.context.cookies()
                tabs = [Visitor(node, cookie["value"]) for node in (first, second)]
                fields = forms_of(await tabs[0].get("/keys"))["/portal/keys"] | {"name": "Once"}
                sent = await asyncio.gather(
                    *(tab.call("POST", "/keys", data=fields) for tab in tabs)
                )
                assert sorted(answer.status for answer in sent) == [200, 409]

                await running.aclose()
                await expect(page.get_by_text("This page is not current")).to_be_visible()
                async with another() as restarted:
                    again = Visitor(restarted, cookie["value"])
                    assert (await again.call("POST", "/keys", data=fields)).status == 409
                    await page.goto(f"{first.url}/portal/keys")
                    await send(page, "Sign out")
                    assert (await again.get("/keys")).status == 401
        assert await key_names(first) == ["From the second", "Once"]


@pytest.mark.slow
async def test_a_page_says_what_really_happened(node, tenant, receiver, clock):
    new = {"tenant_id": tenant["id"], "url": receiver.url}
    webhook = await node.ok("POST", "/v1/webhooks", new)
    await node.ok("POST", "/v1/events", {"tenant_id": tenant["id"], "type": "a.b", "data": {}})
    async with opened(node, tenant) as page:
        await page.goto(f"/portal/webhooks/{webhook['id']}")
        await button(page, "Redeliver").click()
        await page.get_by_label("From sequence").fill("1")
        await send(page, "Send the backlog")
        await expect(page.get_by_text("It has not been saved")).to_have_count(0, timeout=1)

        other_tab = await Visitor.of(node, tenant)
        await asyncio.gather(*(other_tab.get("") for _ in range(200)))
        await expect(page.locator("#stale")).to_contain_text("Too many requests")
        clock.advance(1_000)
        await expect(page.locator("#stale")).to_be_hidden()
