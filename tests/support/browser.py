"""Chromium, watched for script errors and for requests that leave the server under test."""

from contextlib import asynccontextmanager

from axe_playwright_python.async_playwright import Axe
from playwright.async_api import async_playwright

from tests.support.processes import program

CHROMIUM = "chromium-headless-shell"  # The whole browser takes half as much CPU again.
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
# By itself, Chromium keeps only some of the pages that say `no-store`.
_CACHE_PAGES = [
    "--enable-bfcache",
    "--enable-features=BackForwardCache:should_ignore_blocklists/true,"
    "CacheControlNoStoreEnterBackForwardCache:level/restore-unless-cookie-change",
]


@asynccontextmanager
async def open_page(origin, *other_origins, back_forward_cache=False, **options):
    """Yields a tab. `page.context.new_page()` opens another, with the same cookies."""
    problems, inside = [], tuple(f"{each}/" for each in (origin, *other_origins))

    async def refuse(route):
        problems.append(f"outside request: {route.request.url}")
        await route.abort()

    launch = {"executable_path": program(CHROMIUM), "args": _OFFLINE}
    if back_forward_cache:
        launch["args"] = _OFFLINE + _CACHE_PAGES
        launch["ignore_default_args"] = ["--disable-back-forward-cache"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(**launch)
        context = await browser.new_context(base_url=origin, **options)
        context.on("weberror", lambda failure: problems.append(f"script error: {failure.error}"))
        await context.route(lambda url: not url.startswith(inside), refuse)
        yield await context.new_page()
        await browser.close()
    assert problems == []


async def axe_violations(page):
    """The rules of axe-core that the page breaks, each with the elements that break it."""
    found = (await Axe().run(page)).response["violations"]
    return {rule["id"]: [node["html"][:200] for node in rule["nodes"]] for rule in found}
