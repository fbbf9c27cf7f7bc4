import asyncio
import gzip
import socket
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
import trustme
from aiohttp import web

from tidegate import TidegateError
from tidegate._core.addresses import parse_networks
from tidegate._counters.clock import REAL_TIME
from tidegate._server.outbound.retries import retry_wait_ms
from tidegate._server.outbound.sender import HttpResult, Sender
from tidegate._server.outbound.signing import new_signing_secret

LOOPBACK = parse_networks(["127.0.0.1"])
CUT_GZIP = gzip.compress(b"a" * 50, mtime=0)[:-9]
OK = b"HTTP/1.1 200 OK\r\n"


async def to_loopback(host):
    return ["127.0.0.1"]


@pytest.fixture
async def sender():
    async with Sender(LOOPBACK, REAL_TIME, to_loopback) as sender:
        yield sender


def post(sender, url, **bounds):
    bounds = {"seconds": 30, "max_bytes": 100} | bounds
    return sender.post(url, "id", b"{}", [new_signing_secret()], {}, **bounds)


@asynccontextmanager
async def raw_server(first, again=b"", pause=0.01, **options):
    """Answers `first`, and then `again` for ever."""
    handlers = []

    async def answer(reader, writer):
        handlers.append(asyncio.current_task())
        with suppress(OSError, asyncio.CancelledError):
            await reader.readuntil(b"{}")
            writer.write(first)
            while again:
                writer.write(again)
                await writer.drain()
                await asyncio.sleep(pause)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, **options) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/secret-path"
        for handler in handlers:
            handler.cancel()
        await asyncio.gather(*handlers)


@pytest.mark.parametrize(
    ("first", "again", "bounds", "status", "failure"),
    [
        (b"", b"", {}, None, "unreachable"),
        (b"\x00\xff not http\r\n\r\n", b"", {}, None, "unreachable"),
        (OK + b"X: ", b"x" * 4096, {}, None, "unreachable"),
        (OK, b"X: y\r\n" * 100, {}, None, "unreachable"),
        (OK + b"X: ", b"x", {"seconds": 0.2}, None, "timed_out"),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n", {"seconds": 0.2}, None, "timed_out"),
        (OK + b"\r\n", b"x" * 65536, {}, 200, "too_large"),
        (OK + b"\r\n", b"x", {"body_seconds": 0.05}, 200, "timed_out"),
        (
            OK + b"Content-Length: 2\r\nContent-Encoding: gzip\r\n\r\nno",
            b"",
            {},
            200,
            "unreachable",
        ),
        (OK + b"Content-Encoding: gzip\r\n\r\n" + CUT_GZIP, b"", {}, 200, "unreachable"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
async def test_any_reply_ends_in_bounds(sender, first, again, bounds, status, failure):
    async with raw_server(first, again) as url:
        reply = await post(sender, url, **bounds)
    assert (reply.status, reply.failure) == (status, failure)
    assert len(reply.body) <= 100
    assert "secret-path" not in (reply.error or "")


async def test_a_compressed_reply_expands_only_to_the_bound(sender):
    for size, failure in ((50_000, None), (20_000_000, "too_large")):
        body = gzip.compress(b"a" * size)
        head = f"Content-Encoding: gzip\r\nContent-Length: {len(body)}\r\n\r\n"
        async with raw_server(OK + head.encode() + body) as url:
            reply = await post(sender, url, max_bytes=50_000)
        assert (reply.body, reply.failure) == (b"a" * 50_000, failure)


async def test_no_redirect_cookie_or_proxy_is_used(sender, receiver, monkeypatch):
    async def redirect(_):
        return web.Response(status=307, headers={"Location": "/else", "Set-Cookie": "a=b"})

    receiver.answers["/"] = redirect
    async with raw_server(b"HTTP/1.1 502 Proxied\r\n\r\n") as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        replies = [await post(sender, f"http://hooks.test:{receiver.port}") for _ in range(2)]
    assert [reply.status for reply in replies] == [307, 307]
    assert [(each.path, each.headers.get("Cookie")) for each in receiver.arrivals] == [
        ("/", None)
    ] * 2
    assert receiver.arrivals[0].headers["Host"] == f"hooks.test:{receiver.port}"


async def test_a_name_is_judged_again_at_the_connection(receiver):
    answers = [socket.gaierror(), ["127.0.0.1"], ["127.0.0.1"]]

    async def look_up(host):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    url = f"http://hooks.test:{receiver.port}"
    async with Sender((), REAL_TIME, look_up) as sender:
        await sender.check(url)
        for each in (url, receiver.url):
            assert (await post(sender, each)).failure == "not_allowed"
        with pytest.raises(TidegateError, match="URL_NOT_ALLOWED"):
            await sender.check(url)
    assert receiver.arrivals == []


async def test_an_untrusted_certificate_is_refused(sender):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    async with raw_server(OK + b"\r\n", ssl=context) as url:
        reply = await post(sender, url.replace("http", "https"))
    assert reply.status is None
    assert "certificate was refused" in reply.error


async def test_https_reaches_the_checked_address_and_verifies_the_name(sender, monkeypatch):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    # aiohttp reads the system's authorities once, on import.
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("hooks.test").configure_cert(context)
    async with raw_server(OK + b"Content-Length: 2\r\n\r\nok", ssl=context) as url:
        named, misnamed = [
            await post(sender, url.replace("http://127.0.0.1", f"https://{host}"))
            for host in ("hooks.test", "other.test")
        ]
    assert (named.status, named.body, named.error) == (200, b"ok", None)
    assert "certificate was refused" in misnamed.error


def test_waits_follow_the_schedule_with_jitter_and_heed_retry_after():
    def wait(failures, retry_after=""):
        return retry_wait_ms(
            [5, 300], failures, HttpResult(0, headers={"Retry-After": retry_after})
        )

    firsts = {wait(1) for _ in range(50)}
    assert len(firsts) > 1 and min(firsts) >= 5_000 and max(firsts) <= 5_500
    assert 300_000 <= wait(2, "60") <= 330_000
    assert wait(3) is None
    assert wait(1, "60") == wait(1, "Thu, 01 Jan 1970 00:01:00 GMT") == 60_000
    assert wait(1, "9" * 5_000) == 3_600_000
    assert all(wait(1, odd) <= 5_500 for odd in ("-1", "nan", "soon", "1 Jan 99999999999 0:0"))
