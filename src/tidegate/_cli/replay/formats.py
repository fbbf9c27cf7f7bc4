"""Reads one line of an access log: the combined format of nginx and Apache, or a JSON object."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import msgspec

from tidegate._cli.replay.times import read_time
from tidegate._core.policy.raw_paths import raw_path

_QUOTED = r'(?:[^"\\]++|\\.)*+'
# Apache's vhost_combined starts with the host and port. A user's name may hold spaces.
_match_combined = re.compile(
    r"(?:[^\s:]++:\d++ (?=\S++ \S++ \S++ \[))?"
    r"(\S++(?:(?<=,) \S++)*+) ++\S++ ++"
    rf'(.+?) \[([^\[\]]{{1,40}})\] ++"({_QUOTED})" ++(\d{{3}}|-) ++\S++(.*)'
).match
_starts_with_address = re.compile(r"[0-9a-fA-F:.]++ (?![0-9.]{7,} )").match
_find_address = re.compile(r"(?<![\w.])[0-9a-fA-F:.]{3,51}+(?:, ?[^\s,]++)*+ - ").search
_LONGEST_PREFIX = 300
_find_trailing = re.compile(rf'(?:([\w.-]++)=)?(?:"({_QUOTED})"|(\S++))').findall
_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))")
_METHOD = "[A-Za-z][A-Za-z_-]{0,30}"
_is_method = re.compile(_METHOD).fullmatch
_match_request_line = re.compile(rf"({_METHOD}) ++(\S++)").match
_SCHEME = re.compile(r"(?i)\A(?:bearer|api-key|token) +")
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode

_USUAL_NAMES = {
    "time": "ts msec timestamp @timestamp time time_iso8601 time_local startutc",
    "method": "request.method method request_method http_method requestmethod request",
    "path": "request.uri request_uri uri path url request.path request.url requestpath request",
    "ip": "request.client_ip request.remote_ip request.remote_addr client_ip remote_addr "
    "remote_ip ip clienthost",
    "status": "status status_code response.status downstreamstatus",
}
_ABSENT = ("", "-")


class Fields(NamedTuple):
    """The names that the user gave for a line's fields."""

    key: str | None = None
    tenant: str | None = None
    plan: str | None = None
    ip: str | None = None
    time: str | None = None
    method: str | None = None
    path: str | None = None
    status: str | None = None


class Entry(msgspec.Struct, order=True, gc=False):
    """One request. Entries sort by time, and then in the order that they were read."""

    at_ms: int
    number: int
    method: str
    path: str
    ip: str | None
    """The client's address, or the hops of an X-Forwarded-For."""
    status: int | None
    key: str | None = None
    tenant: str | None = None
    plan: str | None = None
    is_preflight: bool | None = False
    """None for an OPTIONS request whose headers were not logged."""


class Unreadable(Exception):
    """Its message completes the sentence "The line…"."""


Lookup = Callable[[str], str | None]


class LineReader:
    """Reads the lines of one file. `seen` counts the lines that had a value in each named field."""

    def __init__(self, fields: Fields, seen: Counter[str]) -> None:
        self._seen = seen
        self._named = [
            (role, name.strip().removeprefix("$"))
            for role in ("key", "tenant", "plan", "ip")
            if (name := getattr(fields, role))
        ]
        self._time, self._method, self._path, self._status = (
            _JsonField([name] if (name := getattr(fields, role)) else _USUAL_NAMES[role].split())
            for role in ("time", "method", "path", "status")
        )
        self._ip = _JsonField(_USUAL_NAMES["ip"].split())
        self._json_fields = {name: _JsonField([name]) for _, name in self._named}

    def read(self, line: str, number: int) -> Entry:
        """Takes a line with no white space around it."""
        read = self._read_json if line[0] == "{" else self._read_combined
        entry, target, look_up = read(line, number)
        for role, name in self._named:
            value = look_up(name)
            if value is None and name.startswith("query."):
                value = dict(parse_qsl(target.partition("?")[2])).get(name[6:])
            if value is None or value in _ABSENT:
                continue
            if value == "REDACTED":  # Caddy writes this in place of credentials.
                self._seen["redacted"] += 1
            else:
                self._seen[role] += 1
                setattr(entry, role, _SCHEME.sub("", value) if " " in value else value)
        return entry

    def _read_combined(self, line: str, number: int) -> tuple[Entry, str, Lookup]:
        found = _match_combined(line, _start_of_record(line))
        if found is None:
            raise Unreadable("is neither in the combined format nor one JSON object")
        ip, user, time, request, status, rest = found.groups()
        method, target = _split_request(_unescaped(request))
        trailing: list[tuple[str, str, str]] = []

        def look_up(name: str) -> str | None:
            if name in ("remote_user", "user"):
                return None if user == '""' else _unescaped(user)
            if name == "remote_addr":
                return str(ip)
            if not trailing:
                trailing.extend(_find_trailing(rest))
            return _trailing_value(trailing, name)

        return _entry(time, number, method, target, ip, status), target, look_up

    def _read_json(self, line: str, number: int) -> tuple[Entry, str, Lookup]:
        try:
            record = _decode_object(line)
        except (msgspec.MsgspecError, RecursionError):
            raise Unreadable("is not one whole JSON object") from None
        # Caddy writes these beside a request's own line, and they repeat the request.
        if str(record.get("logger")).startswith(("http.log.error", "http.handlers")):
            raise Unreadable("is from Caddy's error log")
        method, target = self._method.text(record), self._path.text(record)
        if not method or not target:
            raise Unreadable("has no method and path; name them with --method-field, --path-field")
        if not _is_method(method):
            method, in_line = _split_request(method)
            target = in_line if target.startswith(f"{method} ") else target
        ip, status = self._ip.text(record), self._status.text(record)
        entry = _entry(self._time.value(record), number, method, target, ip, status)
        if entry.is_preflight is None and _locate(record, "request.headers", of_object=True):
            entry.is_preflight = bool(
                _locate(record, "request.headers.access-control-request-method")
            )
        return entry, target, lambda name: self._json_fields[name].text(record)


def _start_of_record(line: str) -> int:
    """Passes over what grep, syslog, Docker or a format with the host puts before the address."""
    if _starts_with_address(line):
        return 0
    found = _find_address(line[:_LONGEST_PREFIX].partition('"')[0])
    return found.start() if found else 0


def _entry(
    time: object, number: int, method: str, target: str, ip: str | None, status: str | None
) -> Entry:
    at_ms = read_time(time)
    if at_ms is None:
        raise Unreadable(
            "has no time; name it with --time-field" if time is None else "has an unreadable time"
        )
    path = target.partition("?")[0] if target[0] == "/" else raw_path(target)
    code = int(status) if status and len(status) == 3 and status.isdecimal() else None
    entry = Entry(at_ms, number, method.upper(), unquote(path), ip, code)
    if entry.method == "OPTIONS":
        entry.is_preflight = None
    return entry


def _split_request(request: str) -> tuple[str, str]:
    found = _match_request_line(request)
    if found is None:
        raise Unreadable("has no method and path, as when a client sends something that isn't HTTP")
    return found[1], found[2]


def _trailing_value(trailing: list[tuple[str, str, str]], name: str) -> str | None:
    """Finds the referer, the user agent, or what a custom format adds after those."""
    place = _place_of(name)
    if place is not None and place < len(trailing):
        return _unescaped(trailing[place][1] or trailing[place][2])
    for label, quoted, bare in trailing:
        if label == name:
            return _unescaped(quoted or bare)
    return None


def _place_of(name: str) -> int | None:
    if name.startswith("extra.") and name[6:].isdecimal():
        return int(name[6:]) + 1
    return {"referer": 0, "user_agent": 1}.get(name.removeprefix("http_"))


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    data = _ESCAPE.sub(lambda found: found[2] or bytes([int(found[1], 16)]), text.encode())
    return data.decode(errors="replace")


class _JsonField:
    """Finds the first of several names in a record, and then looks there first in later ones."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = [name.lower() for name in names]
        self._path: tuple[str, ...] = (names[0],)

    def value(self, record: dict[str, Any]) -> Any:
        value: Any = record
        try:
            for step in self._path:
                value = value[step]
            if type(value) is not dict:
                return value
        except (KeyError, TypeError):
            pass
        for name in self._names:
            if path := _locate(record, name):
                self._path = path
                return self.value(record)
        return None

    def text(self, record: dict[str, Any]) -> str | None:
        value = self.value(record)
        if type(value) is str:
            return value.strip()
        if type(value) is list:  # Caddy lists the values of each header.
            return ", ".join(map(str, value))
        return str(value) if type(value) is int else None


def _locate(record: dict[str, Any], name: str, of_object: bool = False) -> tuple[str, ...]:
    """Returns the keys that lead to a dotted name in lower case, or none. A key may hold dots."""
    for key, value in record.items():
        if name.startswith(lower := key.lower()):
            rest, is_object = name[len(lower) :], type(value) is dict
            if not rest and is_object == of_object:
                return (key,)
            if rest[:1] == "." and is_object and (path := _locate(value, rest[1:], of_object)):
                return (key, *path)
    return ()
