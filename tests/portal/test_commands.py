"""`tidegate tenant portal-link`, and what `tidegate demo` shows of the portal."""

import asyncio
import re

import aiohttp
import pytest

from tests.manual.terminal import Terminal, fields
from tests.support.cli import run
from tests.support.processes import eventually
from tidegate import TidegateError
from tidegate._server.settings import load_settings


@pytest.mark.shared_node
async def test_the_command_takes_an_external_id_or_a_portal_key(node):
    tenant = await node.new_tenant(external_id="cus_1")
    portal_key = (await node.ok("POST", "/v1/secret-keys", {"role": "portal"}))["key"]

    async def link(key, words):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TIDEGATE_URL", node.url)
            patch.setenv("TIDEGATE_SECRET_KEY", key)
            assert run(f"tenant portal-link {words} --json")["url"].startswith(node.url)
        return (await node.ok("GET", "/v1/audit?order=newest&limit=1"))["data"][0]["details"]

    made = await link(node.workspace.secret_key, "cus_1 --can 'runs, keys' --permissions a,b")
    assert made == {"env": "live", "can": ["keys", "runs"], "permissions": ["a", "b"]}
    made = await link(portal_key, f"{tenant['id']} --env test --permissions ''")
    assert made == {"env": "test", "can": ["usage"], "permissions": []}
    with pytest.raises(TidegateError, match="can: must be a list of one or more of usage"):
        await link(portal_key, f"{tenant['id']} --can key")


def test_the_portals_address_is_an_origin(monkeypatch):
    monkeypatch.setenv("TIDEGATE_PORTAL_URL", "https://account.example.com/portal")
    with pytest.raises(TidegateError, match="TIDEGATE_PORTAL_URL: must be an origin with no path"):
        load_settings()


@pytest.mark.slow
async def test_the_demo_has_a_tenant_out_of_quota_and_one_that_streams(tmp_path):
    async def first_page(link, words):
        """Opens a link as a browser would, and waits until its page has these words."""
        async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as browser:
            async with browser.post(link) as opened:
                address = opened.url

            async def has_words():
                await asyncio.sleep(0.25)  # Within the portal's own limit.
                async with browser.get(address) as page:
                    return re.search(words, await page.text())

            await eventually(has_words)

    with Terminal(tmp_path, {"juniper": "lumen"}) as terminal:
        (said,) = terminal.type("tidegate demo")
        await first_page(fields(said.replace("  Portal", "link"))["link"], "Your quota is 150")
        (another,) = terminal.type(re.search(r"TIDEGATE_URL.*\n.*", said)[0])
        await first_page(fields(another)["url"], r"1,99\d,\d+ of 2,000,000 left")
