"""The console in Chromium. A script error, a policy violation or an outside request fails it."""

import asyncio
import re
import signal
from contextlib import asynccontextmanager
from subprocess import PIPE

import aiohttp
import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.console.browsing import follow, press, signed_in
from tests.support.processes import eventually
from tests.support.tidegate_server import TIDEGATE, environment

MARKUP = '<img src=x onerror="alert(1)">' + "W" * 60


@asynccontextmanager
async def running_demo(folder):
    """The demo's URL and key. Settings that name other servers must not reach it."""
    (scratch := folder / "scratch").mkdir()
    env = environment(folder, database_url="not-a-url", redis_url="nor-this")
    process = await asyncio.create_subprocess_exec(
        TIDEGATE,
        "demo",
        "--port",
        "0",
        env=env | {"TMPDIR": str(scratch)},
        stdout=PIPE,
        stderr=PIPE,
    )
    try:
        said = (await process.stdout.readuntil(b"Ctrl-C")).decode()
        yield re.search(r"(http://\S+)/console", said)[1], re.search(r"krsk_\w+", said)[0]
    finally:
        if process.returncode is None:
            process.send_signal(signal.SIGINT)
        _, errors = await process.communicate()
        print(errors.decode())
    assert (process.returncode, list(scratch.iterdir())) == (0, [])
    assert b"Traceback" not in errors and not (folder / "data").exists()


@pytest.mark.slow
async def test_the_operators_story_in_the_demo(tmp_path):
    async with running_demo(tmp_path) as (url, key), signed_in(url, key) as page:
        await find_the_limited_tenant_and_raise_its_plan(page)
        await create_and_revoke_a_key(page, url, key)
        await redeliver_a_backlog(page)
        await retry_a_failed_run(page)
        await follow(page, "Audit")
        await press(page, "Verify chain")
        await expect(page.get_by_text("The chain is intact")).to_be_visible()
        for words in ("plan, trial to essentials", "key Spare was revoked", "was redelivered"):
            await expect(page.get_by_role("table")).to_contain_text(words)
        await press(page, "Sign out")
        await page.goto("/console")
        await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


async def find_the_limited_tenant_and_raise_its_plan(page):
    await expect(page.get_by_role("row", name="Harbor Books")).to_contain_text("Limited")
    await follow(page, "Harbor Books")
    await expect(page.locator("#diagnosis")).to_contain_text("Limited by key.1h")
    await expect(page.locator(".meters li.full")).to_contain_text("100 of 100")
    await page.get_by_role("combobox", name="Plan").select_option("essentials")
    await press(page, "Change plan")
    await expect(page.get_by_text("100/hour per key no longer applies")).to_be_visible()
    await press(page, "Confirm")
    await expect(page.get_by_text("essentials plan")).to_be_visible()
    # With no reload: the demo's calls now pass, and the meter follows them.
    meter = page.get_by_role("meter", name="Key Production, 300/minute")
    await expect(meter).not_to_have_attribute("aria-valuenow", "0")
    await expect(page.locator("#diagnosis")).not_to_contain_text("Limited by")


async def create_and_revoke_a_key(page, url, secret_key):
    await press(page, "New key")
    await page.get_by_role("dialog").get_by_label("Name", exact=True).fill("Spare")
    await press(page, "Create key")
    question = {"key": await page.locator("#secret").inner_text()}
    question["project_id"] = page.url.split("/")[4]

    async def refusal():
        headers = {"Authorization": f"Bearer {secret_key}"}
        verify = aiohttp.request("POST", f"{url}/v1/keys/verify", json=question, headers=headers)
        async with verify as reply:
            return (await reply.json())["code"]

    await expect(page).not_to_have_url(re.compile("/keys$"))
    await page.reload()  # Neither shows the key again nor makes another.
    assert question["key"] not in await page.content()
    row = page.get_by_role("row", name="Spare")
    await row.get_by_role("button", name="Revoke").click()
    await press(page, "Cancel")
    assert await refusal() is None
    await row.get_by_role("button", name="Revoke").click()
    await press(page, "Revoke key")
    await expect(row).to_contain_text("Revoked")
    assert await refusal() == "API_KEY_REVOKED"


async def redeliver_a_backlog(page):
    await follow(page, "Webhooks")
    row = page.get_by_role("row", name="Juniper Health")
    await expect(row).to_contain_text("Open")
    await row.get_by_role("link", name="/juniper/hooks").click()
    await page.get_by_text("3 attempts").click()
    await expect(page.get_by_text("no healthy upstream")).to_have_count(3)
    await press(page, "Redeliver")
    await press(page, "Send the backlog")
    await expect(page.locator("#deliveries tbody tr").last).to_contain_text("Delivered")
    await expect(page.get_by_text("The circuit is open")).to_have_count(0)


async def retry_a_failed_run(page):
    await follow(page, "Monitor")
    row = (
        page.get_by_role("table", name="Workflow Execution").get_by_role("row", name="Failed").last
    )
    await expect(row).to_contain_text("RATE_LIMITED")
    await row.get_by_role("link", name="Sync shipments").click()
    await follow(page, "raise the budget")
    await press(page, "Edit overrides")
    await page.get_by_role("textbox", name="Async runs").fill("100/minute")
    await press(page, "Save overrides")
    await press(page, "Confirm")
    await follow(page, "Monitor")
    await row.get_by_role("link", name="Sync shipments").click()
    await press(page, "Retry")
    await expect(page.locator("#heading")).to_contain_text("Succeeded")


@pytest.mark.slow
async def test_a_refresh_does_not_swallow_a_click(node):
    key = await node.new_key()
    await node.verify(key)
    async with signed_in(node.url, node.workspace.secret_key) as page:
        await page.locator("#ranking").get_by_role("link", name="Acme").hover()
        await page.mouse.down()
        await node.verify(key, cost=500)  # The link's row and the chart both change.
        await expect(page.get_by_role("img", name="2 allowed")).to_be_visible()
        await page.mouse.up()
        await expect(page.get_by_role("heading", level=1)).to_have_text("Acme")


@pytest.mark.slow
async def test_first_steps_by_keyboard_and_hostile_text_on_a_phone(node, receiver):
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    async with signed_in(node.url, node.workspace.secret_key, **phone) as page:
        await tab_to(page, "Create a tenant")
        await expect(page.get_by_role("dialog").get_by_label("Name")).to_be_focused()
        await page.keyboard.insert_text(MARKUP)
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        await tab_to(page, "New key")
        await page.keyboard.insert_text(MARKUP)
        await page.keyboard.press("Enter")
        assert (await node.verify({"key": await page.locator("#secret").inner_text()}))["valid"]

        await grant_credits_by_keyboard(page)
        await edit_the_policy(page)
        home = f"/console/{node.workspace.project_id}/live"
        for path in await pages_full_of_markup(node, receiver):
            await page.goto(home + path)
            await page.evaluate(
                "document.querySelectorAll('main details').forEach(e => e.open = 1)"
            )
            assert await page.locator("main img").count() == 0, path
            assert MARKUP in await page.locator("main").inner_text(), path
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, path


async def tab_to(page, words):
    """Reach a control with Tab, and use it with Enter."""
    await page.wait_for_load_state()
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await page.evaluate("document.activeElement.textContent") == words:
            return await page.keyboard.press("Enter")
    raise AssertionError(f"Tab never reaches {words!r}")


async def grant_credits_by_keyboard(page):
    await tab_to(page, "Billing")
    await expect(page.get_by_role("heading", name="Billing period")).to_be_visible()
    await tab_to(page, "Grant credits")
    await page.keyboard.insert_text("500")
    await page.keyboard.press("Enter")
    await expect(page.locator("[data-effects]")).to_be_focused()
    await tab_to(page, "Confirm")
    await expect(page.locator("#credits tbody")).to_contain_text("+500")


async def edit_the_policy(page):
    await follow(page, "Policy")
    await follow(page, "Editor")
    draft = page.get_by_label("Draft")
    text = await draft.input_value()
    await draft.fill(text.replace('"100/hour"', '"200/huor"'))
    await expect(page.locator("#gutter .invalid")).to_have_text("9")
    await follow(page, "Line 9")
    await page.keyboard.insert_text('limits = "200/hour"')
    await expect(page.locator("#review ins")).to_contain_text("200/hour")
    await press(page, "Apply policy")
    await expect(page.get_by_role("row", name="trial")).to_contain_text("200/hour")


async def pages_full_of_markup(node, receiver):
    async def answer(_):
        return web.Response(status=410, text=MARKUP, content_type="text/html")

    receiver.answers["/"] = answer
    tenant_id = (await node.ok("GET", "/v1/tenants"))["data"][0]["id"]
    target = {"tenant_id": tenant_id, "url": receiver.url}
    webhook = await node.ok("POST", "/v1/webhooks", target)
    await node.ok("POST", "/v1/events", {"tenant_id": tenant_id, "type": "a.b", "data": MARKUP})
    workflow = await node.ok("POST", "/v1/workflows", target | {"name": MARKUP, "mode": "async"})
    run = await node.ok("POST", f"/v1/workflows/{workflow['id']}/runs", data=MARKUP)

    async def has_failed():
        return (await node.ok("GET", f"/v1/webhooks/{webhook['id']}"))["circuit"] == "open"

    await eventually(has_failed)
    lists = ["", "/tenants", "/webhooks", "/monitor", "/monitor/workflows", "/audit"]
    details = [f"/tenants/{tenant_id}", f"/webhooks/{webhook['id']}"]
    return [*lists, *details, f"/monitor/runs/{run['run_id']}"]
