"""Decides which URLs and addresses may be called, and how much of a URL may be shown.

It is pure: it resolves no name and opens no socket.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

from yarl import URL

from tidegate._core.addresses import Address, Network
from tidegate._core.errors import TidegateError

MAX_URL_LENGTH = 2_000
NOT_IN_ALLOW = " and is not in TIDEGATE_OUTBOUND_ALLOW"
"""The part of a refusal that only the server's operator can act on."""

# From IANA's special-purpose address registries, with multicast added. The few anycast
# addresses that IANA calls reachable inside these blocks serve protocols other than HTTP.
_NOT_PUBLIC = tuple(
    ip_network(block)
    for block in (
        "0.0.0.0/8",  # This network
        "10.0.0.0/8",  # Private
        "100.64.0.0/10",  # Carrier-grade NAT
        "127.0.0.0/8",  # Loopback
        "169.254.0.0/16",  # Link-local
        "172.16.0.0/12",  # Private
        "192.0.0.0/24",  # Protocol assignments
        "192.0.2.0/24",  # Documentation
        "192.88.99.0/24",  # 6to4 relays
        "192.168.0.0/16",  # Private
        "198.18.0.0/15",  # Benchmarking
        "198.51.100.0/24",  # Documentation
        "203.0.113.0/24",  # Documentation
        "224.0.0.0/4",  # Multicast
        "240.0.0.0/4",  # Reserved, and broadcast
        "2001::/23",  # Protocol assignments, Teredo among them
        "2001:db8::/32",  # Documentation
        "3fff::/20",  # Documentation
    )
)
# Every other special IPv6 block lies outside this one.
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")

_HOST_NAME = re.compile(r"(?=.{1,254}\Z)([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?")
# Resolvers read `127.1`, `0x7f000001` and `2130706433` as addresses.
_ENDS_IN_A_NUMBER = re.compile(r"(.*\.)?([0-9]+|0x[0-9a-f]*)\.?")
_NOT_IN_A_URL = re.compile(r"[\s\x00-\x1f\x7f\\]")
# What RFC 3986 allows in neither a path nor a query, and a `%` that starts no escape.
_NEEDS_ESCAPING = re.compile(r"[^A-Za-z0-9._~!$&'()*+,;=:@/?%-]|%(?![0-9A-Fa-f]{2})")


def is_allowed(address: Address, allow: tuple[Network, ...] = ()) -> bool:
    """Returns whether an address is public or in `allow`.

    One that wraps an IPv4 address is judged by that address.
    """
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    if any(address in network for network in allow):
        return True
    if isinstance(address, IPv6Address):
        # A gateway would carry these to its own network, which `allow` does not describe.
        inside = IPv4Address(address.packed[12:]) if address in _NAT64 else address.sixtofour
        if inside is not None:
            return is_allowed(inside)
        if address not in _GLOBAL_UNICAST:
            return False
    return not any(address in network for network in _NOT_PUBLIC)


@lru_cache(maxsize=4_096)
def checked_url(text: str, allow: tuple[Network, ...] = ()) -> URL:
    """Parses a URL, or raises URL_NOT_ALLOWED. A host name's addresses remain to be checked."""
    if len(text) > MAX_URL_LENGTH:
        raise _refusal(f"is longer than {MAX_URL_LENGTH:,} characters")
    if _NOT_IN_A_URL.search(text):
        raise _refusal("holds a space, a backslash or a control character")
    try:
        url, written = URL(text), urlsplit(text)
        host, port = url.raw_host or "", url.port
    except ValueError:
        raise _refusal("has no valid host and port") from None
    if url.scheme not in ("http", "https"):
        raise _refusal("must start with http:// or https://")
    if max(f"{url.user}{url.password}") > "\xff":  # Basic authentication is sent as Latin-1.
        raise _refusal("has a user name or password that is not Latin-1")
    address = literal_address(host)
    if not port or "%" in host or not (address or _HOST_NAME.fullmatch(host)):
        raise _refusal("has no valid host and port")
    if address is None and _ENDS_IN_A_NUMBER.fullmatch(host):
        raise _refusal("must write an IPv4 address as four decimal numbers")
    if address is not None and not is_allowed(address, allow):
        raise not_public(host)
    return _with_target_as_written(url, written)


def _with_target_as_written(url: URL, written: SplitResult) -> URL:
    """Restores the path and query, which yarl respells and a receiver may have signed."""
    path, query = (
        _NEEDS_ESCAPING.sub(lambda found: quote(found[0]), part)
        for part in (written.path, written.query)
    )
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )


def literal_address(host: str) -> Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def not_public(host: str) -> TidegateError:
    return _refusal(f"leads to {host}, which has no public address{NOT_IN_ALLOW}")


def _refusal(problem: str) -> TidegateError:
    return TidegateError("URL_NOT_ALLOWED", f"The URL {problem}.")


def origin(url: str) -> str:
    """Returns a URL without its password, path and query, any of which may be a secret."""
    return str(URL(url).origin())


def redacted(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a webhook's or workflow's fields for its audit entry, with only the URL's origin."""
    return {name: origin(value) if name == "url" else value for name, value in fields.items()}
