"""An operator in Chromium."""

from contextlib import asynccontextmanager

from playwright.async_api import expect

from tests.support.browser import open_page

expect.set_options(timeout=30_000)


@asynccontextmanager
async def signed_in(url, key, *other_urls, **options):
    """Yields a tab on the Overview. A breach of the Content-Security-Policy fails the test."""
    async with open_page(url, *other_urls, **options) as page:
        refused = []
        page.context.on(
            "console", lambda m: "Content Security" in m.text and refused.append(m.text)
        )
        await page.goto("/console")
        await sign_in(page, key)
        await expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        yield page
        assert refused == []


async def sign_in(page, key):
    await expect(page.locator("input[type=password]")).to_be_focused()
    await page.keyboard.insert_text(key)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def follow(page, name):
    await page.get_by_role("link", name=name, exact=True).first.click()
    await page.wait_for_load_state()


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).first.click()
    await page.wait_for_load_state()


async def go_back(page):
    """Presses Back, and waits for the page to load, as even one from the cache then does."""
    async with page.expect_event("load"):
        await page.evaluate("setTimeout(() => history.back())")


async def type_into(page, label, text):
    await page.get_by_role("dialog").get_by_label(label, exact=True).fill(text)


async def shows(page, words):
    await expect(page.locator("main")).to_contain_text(words, use_inner_text=True)
