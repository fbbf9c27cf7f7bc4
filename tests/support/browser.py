"""Chromium, watched for script errors and for requests that leave the server under test."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.support.processes import program

CHROMIUM = "chromium-headless-shell"  # The whole browser takes half as much CPU again.
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@asynccontextmanager
async def open_page(origin, **options):
    problems = []

    async def keep_inside(route):
        if route.request.url.startswith(origin + "/"):
            await route.continue_()
        else:
            problems.append(f"outside request: {route.request.url}")
            await route.abort()

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program(CHROMIUM), args=_OFFLINE)
        page = await browser.new_page(base_url=origin, **options)
        page.on("pageerror", lambda error: problems.append(f"script error: {error}"))
        await page.route("**/*", keep_inside)
        yield page
        await browser.close()
    assert problems == []
