"""Reads Redis, Sentinel and Cluster URLs. No error repeats one, as it may hold a password."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from redis.connection import parse_url

from tidegate._core.errors import invalid

Address = tuple[str, int]
"""A host and a port, or a Unix socket's path and 0."""

_URL = re.compile(
    r"(?:redis|valkey)(?P<tls>s?)(?:\+(?P<kind>sentinel|cluster))?://(?P<login>[^/?#]*@)?"
    r"(?P<hosts>[^/?#@]*)(?P<path>/[^?#@]*)?(?P<query>\?[^#]*)?",
    re.IGNORECASE,
)
_SOCKET_URL = re.compile(
    r"(?:unix|(?:redis|valkey)\+(?:unix|socket))://(?P<login>[^/?#]*@)?"
    r"(?P<path>/[^?#]+)(?P<query>\?[^#]*)?",
    re.IGNORECASE,
)
_OPTIONS = {"db", "username", "password", "client_name"}
_SENTINEL_OPTIONS = {"sentinel_username", "sentinel_password"}
_TLS_OPTIONS = {
    *("ssl_ca_certs", "ssl_ca_path", "ssl_cert_reqs", "ssl_check_hostname"),
    *("ssl_certfile", "ssl_keyfile", "ssl_password"),
}
_NOT_A_URL = "is not a Redis URL; check the port, and percent-encode the password"


class RedisUrl(NamedTuple):
    kind: str
    """The kind of URL: `single`, `sentinel` or `cluster`."""
    addresses: list[Address]
    tls: bool
    options: dict[str, Any]
    service: str
    sentinel_options: dict[str, Any]


def parse_redis_url(url: str) -> RedisUrl:
    if match := _SOCKET_URL.fullmatch(url):
        options = _read_options(match, "", _OPTIONS)
        return RedisUrl("single", [(unquote(match["path"]), 0)], False, options, "", {})
    match = _URL.fullmatch(url)
    if match is None:
        raise invalid("url", _NOT_A_URL)
    kind, tls = (match["kind"] or "single").lower(), bool(match["tls"])
    service, database = _read_path(kind, match["path"] or "")
    known = _OPTIONS.union(_TLS_OPTIONS if tls else (), _SENTINEL_OPTIONS if service else ())
    options = _read_options(match, database, known)
    hosts = [_parse(f"redis://{host.strip()}") for host in match["hosts"].split(",")]
    if kind == "single" and len(hosts) > 1:
        raise invalid("url", "has several hosts, so it needs redis+sentinel:// or redis+cluster://")
    if kind == "cluster" and options.get("db"):
        raise invalid("url", "can't choose a database in a cluster")
    if tls:
        # Celery spells it CERT_NONE. Before version 6, redis-py checks no name unless told to.
        wanted = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
        checks_name = wanted != "none" and options.get("ssl_check_hostname", True)
        options |= {"ssl_cert_reqs": wanted, "ssl_check_hostname": checks_name}

    sentinel_options = {name: options[name] for name in options.keys() & _TLS_OPTIONS}
    for name in options.keys() & _SENTINEL_OPTIONS:
        sentinel_options[name.removeprefix("sentinel_")] = options.pop(name)
    usual_port = 26379 if service else 6379
    addresses = [(host.get("host", "localhost"), host.get("port", usual_port)) for host in hosts]
    return RedisUrl(kind, addresses, tls, options, service, sentinel_options)


def _read_options(match: re.Match[str], database: str, known: set[str]) -> dict[str, Any]:
    options = _parse(f"redis://{match['login'] or ''}/{database}{match['query'] or ''}")
    options.pop("family", None)  # Some hosts add it for Node.js. Python tries both families.
    if unknown := options.keys() - known:
        raise invalid("url", f"has an option that does not apply: {min(unknown)}")
    return options


def _read_path(kind: str, path: str) -> tuple[str, str]:
    service, database = "", path.strip("/")
    if kind == "sentinel":
        service, _, database = database.partition("/")
        if not service:
            raise invalid("url", "must name the service, as in redis+sentinel://host/mymaster")
    if not re.fullmatch("[0-9]*", database):
        raise invalid("url", "must end in a database number, such as /0, or in nothing")
    return unquote(service), database


def _parse(url: str) -> dict[str, Any]:
    try:
        return parse_url(url)  # type: ignore[no-untyped-call,no-any-return]
    except ValueError:
        raise invalid("url", _NOT_A_URL) from None
