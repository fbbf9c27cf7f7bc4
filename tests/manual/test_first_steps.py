"""The README, the tutorial and the first guide print what they show, when a reader follows them."""

import os
import pty
import re
import subprocess
from contextlib import contextmanager

import pytest

from tests.console.browsing import follow as follow_link
from tests.console.browsing import signed_in
from tests.manual.pages import BLOCKS, ROOT, block, filled
from tests.manual.sessions import follow, looks_like, steps
from tests.manual.terminal import Terminal
from tests.support.processes import free_port, wait_until
from tests.support.tidegate_server import TIDEGATE

SHOWN_PROJECT = "bdc2fdd7-7c79-48bc-96a8-ef1152aeeddb"


@pytest.fixture
def terminal(tmp_path):
    with Terminal(tmp_path, {"8000": free_port(), "8470": free_port()}) as terminal:
        yield terminal


def save(terminal, name, example):
    (terminal.folder / name).write_text(filled(example.text, terminal.real))


def test_output_that_differs_is_noticed():
    shown = "HTTP/1.1 429\n…\nretry-after: 60\n"
    assert looks_like("HTTP/1.1  429\r\ndate: today\r\nretry-after: 59", shown)
    assert not looks_like("HTTP/1.1 200\nretry-after: 60", shown)
    assert not looks_like("HTTP/1.1 429\nretry-after: 60\nmore", shown)


def test_the_readmes_application_refuses_the_second_call(terminal):
    save(terminal, "chat.py", block("README.md", "FastAPI()"))
    terminal.type("uvicorn chat:app --port 8000 &")
    follow(terminal, block("README.md", "$ curl").text)


def test_the_first_guides_application_refuses_the_fourth_export(terminal):
    page = "limit-a-web-application.md"
    save(terminal, "shop.py", block(page, "FastAPI()"))
    save(terminal, "tidegate.toml", block(page, "[plans.starter]"))
    terminal.type("uvicorn shop:app --port 8000 &")
    follow(terminal, block(page, "$ curl").text)


@contextmanager
def serving(terminal):
    """Yields the server's welcome. It runs on a terminal, since only there is its key shown."""
    reader, writer = pty.openpty()
    command = [TIDEGATE, "serve", "--port", str(terminal.real["8470"])]
    server = subprocess.Popen(command, cwd=terminal.folder, env=terminal.env, stdout=writer)
    os.close(writer)
    with server, os.fdopen(reader) as screen:
        try:
            welcome = ""
            while "curl" not in welcome:
                welcome += screen.readline()
            yield welcome
        finally:
            server.kill()


async def banner_of_acme(url, key):
    async with signed_in(url, key) as page:
        await follow_link(page, "Tenants")
        await follow_link(page, "Acme")
        return " ".join((await page.locator("#diagnosis").inner_text()).split())


@pytest.mark.slow
async def test_the_tutorial(terminal):
    start, *examples, upgrade = (each for each in BLOCKS if each.page == "tutorial.md")
    files = {"toml": "tidegate.toml", "python": "api.py"}
    url = terminal.env["TIDEGATE_URL"] = f"http://127.0.0.1:{terminal.real['8470']}"
    with serving(terminal) as welcome:
        ((command, shown),) = steps(start.text)
        assert command == "scripts/serve" and looks_like(welcome, filled(shown, terminal.real))
        key = re.search(r"krsk_\w+", welcome)[0]
        terminal.real |= {
            "krsk_…": key,
            SHOWN_PROJECT: re.search(r"Project +(\S+)", welcome)[1],
            "source .venv/bin/activate": "true",
            # The default time-out is not what this is about, and a loaded machine can reach it.
            "), api_keys": ", timeout=20), api_keys",
        }
        for example in examples:
            if example.language == "console":
                follow(terminal, example.text)
            else:
                save(terminal, files[example.language], example)

        wait_until(lambda: "quota.month=1" in terminal.type("tidegate usage")[0])
        quoted = re.findall(r"^> (.*)", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE)
        assert quoted and re.sub("[*`]", "", " ".join(quoted)) in await banner_of_acme(url, key)

        (change, changed), (call, answer) = steps(upgrade.text)
        assert looks_like(*terminal.type(change), changed)
        wait_until(lambda: looks_like(*terminal.type(call), answer))
