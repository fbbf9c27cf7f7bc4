"""Decides whether a request's head is ordinary enough for the fast lane."""

from collections.abc import Mapping

import httptools
import msgspec

from tidegate._core.credentials import SECRET_KEY_PREFIX, bearer_token, key_digest
from tidegate._server.hot.lanes import Lane

MAX_HEAD_BYTES = 8 * 1024
MAX_BODY_BYTES = 16 * 1024

_UNUSUAL_HEADERS = {b"transfer-encoding", b"expect", b"upgrade"}


class Head(msgspec.Struct, frozen=True):
    raw: bytes
    request_size: int
    lane: Lane
    digest: bytes


def ordinary_head(data: bytes, lanes: Mapping[bytes, Lane]) -> Head | None:
    """Returns the head that `data` starts with, if it is whole, plain HTTP/1.1 and for a lane."""
    end = data.find(b"\r\n\r\n", 0, MAX_HEAD_BYTES) + 4
    method, _, rest = data[:128].partition(b" ")
    lane = lanes.get(rest.partition(b" HTTP/1.1\r\n")[0])
    if method != b"POST" or lane is None or end < 4:
        return None
    raw = data[:end]
    headers = _Headers()
    # uvicorn's own parser, so that the two routes can't disagree on where a request ends.
    parser = httptools.HttpRequestParser(headers)
    try:
        parser.feed_data(raw)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    if headers.unusual or not parser.should_keep_alive():
        return None
    digest = key_digest(bearer_token(headers.authorization or ""), SECRET_KEY_PREFIX)
    if digest is None or not 0 < headers.length <= MAX_BODY_BYTES:
        return None
    return Head(raw, end + headers.length, lane, digest)


class _Headers:
    authorization: str | None = None
    length = 0
    unusual = False

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-length":
            self.length = int(value.lstrip(b"0") or 0)
        elif name == b"authorization" and self.authorization is None:
            self.authorization = value.decode("latin-1")
        elif name == b"authorization" or name in _UNUSUAL_HEADERS:
            self.unusual = True

    def on_body(self, body: bytes) -> None:
        self.unusual = True  # The head ended earlier than its first blank CRLF line.
