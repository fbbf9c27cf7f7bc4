"""Nothing here opens a socket: the guard is pure, and names are resolved from a table."""

from ipaddress import ip_address

import pytest

from tidegate import TidegateError
from tidegate._core.addresses import parse_networks
from tidegate._server.outbound.guard import checked_url, is_allowed
from tidegate._server.outbound.sender import GuardedResolver

NOT_PUBLIC = """
    0.0.0.0 0.255.255.255 10.0.0.1 100.64.0.0 100.127.255.255 127.0.0.1 127.255.255.254 169.254.0.1
    172.16.0.0 172.31.255.255 192.0.0.9 192.0.2.1 192.88.99.1 192.168.1.1 198.18.0.0 198.19.255.255
    198.51.100.1 203.0.113.1 224.0.0.1 239.255.255.255 240.0.0.1 255.255.255.255
    :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 100::1
    2001::1 2001:1ff::1 2001:db8::1 2002:a00:1:: 3fff::1 5f00::1 fc00::1 fe80::1 fec0::1 ff0e::1
"""
PUBLIC = """
    9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 198.20.0.0
    223.255.255.255 2001:200:: 2600:: ::ffff:11.0.0.0 64:ff9b::11.0.0.0 2002:b00::
"""


def test_only_public_addresses_are_allowed():
    assert [each for each in NOT_PUBLIC.split() if is_allowed(ip_address(each))] == []
    assert [each for each in PUBLIC.split() if not is_allowed(ip_address(each))] == []


def test_the_allow_list_opens_only_its_own_ranges():
    allow = parse_networks(["10.1.0.0/16", "fd00::/64"])
    tried = ["10.1.2.3", "::ffff:10.1.2.3", "fd00::1", "10.2.0.1", "64:ff9b::10.1.2.3", "::1"]
    assert [each for each in tried if is_allowed(ip_address(each), allow)] == tried[:3]


@pytest.mark.parametrize(
    "url",
    [
        *("", "a.test/x", "//a.test", "ftp://a.test", "file:///x", "ws://a.test", "http://"),
        *(
            "http://a.test:0",
            "http://a.test:65536",
            "http://a.test:x",
            "http://[::1",
            "http://a..b",
            "http://u:p%E2%82%AC@a.test",
        ),
        *("http://10.0.0.1", "http://[::1]", "http://[::ffff:a00:1]", "http://[2600::%25eth0]"),
        *("http://10.1", "http://167772161", "http://0xa000001", "http://012.0.0.1"),
        *("http://10.0.0.1.", "http://a.test@10.0.0.1", "http://\u2469.0.0.1", "http://%31.test"),
        *("http://a.test\\@b.test", "http://a.test/\r\nX: y", "http://a.test/" + "x" * 2_000),
    ],
    ids=lambda url: ascii(url[:30]),
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(TidegateError, match="URL_NOT_ALLOWED"):
        checked_url(url)


def test_urls_as_people_write_them_pass():
    assert checked_url("HTTPS://Hooks.A.test:8443/in?x=1").raw_host == "hooks.a.test"
    assert checked_url("https://user:pass@bücher.test/é").raw_host == "xn--bcher-kva.test"


async def test_a_name_keeps_only_its_allowed_addresses():
    async def look_up(host):
        return {"mixed.test": ["10.0.0.1", "11.0.0.0"], "inner.test": ["10.0.0.1", "::1"]}[host]

    resolver = GuardedResolver((), look_up)
    assert [each["host"] for each in await resolver.resolve("mixed.test")] == ["11.0.0.0"]
    with pytest.raises(TidegateError, match="URL_NOT_ALLOWED"):
        await resolver.resolve("inner.test")
