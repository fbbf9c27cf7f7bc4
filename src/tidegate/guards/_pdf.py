"""Checks that a file is a PDF, and has clamd scan it. Only clamd's plain OK counts as clean."""

import codecs
import logging
import re
import socket
from contextlib import suppress
from typing import TypedDict
from urllib.parse import unquote, urlsplit

from tidegate._core.errors import TidegateError, invalid
from tidegate.guards._admission import slots
from tidegate.guards._bounds import MAX_PDF_BYTES, SCAN_SECONDS
from tidegate.guards._deadline import Deadline
from tidegate.guards._files import File, read_file

Address = str | tuple[str, int]

_DEFAULT_PORT = 3310
_MAX_REPLY_BYTES = 1_024
_HEADER_SEARCH_BYTES = 64 * 1024
_BYTES_SHOWN = 20
_FINDING = re.compile(r"stream: (.+) FOUND\0")
# Under AlertExceedsMax, clamd words "I gave up" as a finding.
_GAVE_UP = "Heuristics.Limits.Exceeded"

log = logging.getLogger("tidegate.guards")


class PdfResult(TypedDict):
    scanned: bool


def check_pdf(file: File, scanner: str | None = None) -> PdfResult:
    """Checks that a file is a PDF, and scans it if `scanner` is clamd's `tcp://` or `unix://` URL.

    `file` is bytes, a path or a binary file object. The result's `scanned` says whether it was
    scanned for viruses. Raises PO_DOCUMENT_NOT_PDF, REQUEST_BODY_TOO_LARGE, PO_DOCUMENT_INFECTED,
    PO_DOCUMENT_SCAN_UNAVAILABLE or GUARDS_BUSY.
    """
    address = None if scanner is None else scanner_address(scanner)
    with slots.acquire():
        data = read_file(file, MAX_PDF_BYTES)
        if not data.startswith(b"%PDF-"):
            cause = _wrong_start(data)
            raise TidegateError("PO_DOCUMENT_NOT_PDF", f"The file is not a PDF: {cause}.")
        if address is not None:
            scan(data, address)
    return {"scanned": address is not None}


def _wrong_start(data: bytes) -> str:
    """Says what a file starts with in place of the PDF header."""
    if not data:
        return "it is empty"
    offset = data.find(b"%PDF-", 0, _HEADER_SEARCH_BYTES)
    if offset < 0:
        return f"it does not start with %PDF-, but with {_quoted(data)}"
    before = data[:offset]
    if before.startswith(codecs.BOM_UTF8):
        what = "a UTF-8 byte order mark"
        what += f" and {_quoted(rest)}" if (rest := before.removeprefix(codecs.BOM_UTF8)) else ""
    else:
        what = f"{'white space, ' if before.isspace() else ''}{_quoted(before)}"
    return f"it must start with %PDF-, but that is at offset {offset:,}, after {what}"


def _quoted(data: bytes) -> str:
    """Shows the first bytes of an upload in a form that is safe in a message or a log."""
    return repr(data[:_BYTES_SHOWN])[1:] + ("…" if len(data) > _BYTES_SHOWN else "")


def scanner_address(url: str, place: str = "scanner") -> Address:
    """Parses clamd's URL into a socket address. `place` names the field in the error."""
    with suppress(ValueError):
        parts = urlsplit(str(url).strip())
        if parts.scheme == "tcp" and parts.hostname:
            return parts.hostname.encode("idna").decode(), parts.port or _DEFAULT_PORT
        if parts.scheme == "unix" and parts.path and not parts.netloc:
            return unquote(parts.path)
    raise invalid(place, "must be tcp://host:port or unix:///path/to/socket")


def scan(data: bytes, address: Address) -> None:
    """Scans the data. Raises PO_DOCUMENT_INFECTED or PO_DOCUMENT_SCAN_UNAVAILABLE."""
    try:
        reply = _send_to_scanner(data, address, Deadline(SCAN_SECONDS))
    except TimeoutError as problem:
        raise _unavailable(f"did not answer within {SCAN_SECONDS} s", problem) from problem
    except OSError as problem:
        raise _unavailable("could not be reached, or hung up", problem) from problem
    if reply == "stream: OK\0":
        return
    finding = _FINDING.fullmatch(reply)
    if not finding:
        raise _unavailable("gave no clear answer", reply)
    if finding[1].startswith(_GAVE_UP):
        raise _unavailable("stopped at one of its own limits", reply)
    message = f"The virus scanner found {finding[1]} in the file."
    raise TidegateError("PO_DOCUMENT_INFECTED", message, {"signature": finding[1]})


def _send_to_scanner(data: bytes, address: Address, deadline: Deadline) -> str:
    with _connect(address, deadline) as connection:
        for piece in (b"zINSTREAM\0" + len(data).to_bytes(4, "big"), data, bytes(4)):
            connection.settimeout(deadline.left())
            connection.sendall(piece)
        reply = b""
        while b"\0" not in reply and len(reply) < _MAX_REPLY_BYTES:
            connection.settimeout(deadline.left())
            if not (more := connection.recv(_MAX_REPLY_BYTES)):
                break
            reply += more
    return reply.decode(errors="replace")


def _connect(address: Address, deadline: Deadline) -> socket.socket:
    if isinstance(address, tuple):
        return socket.create_connection(address, deadline.left())
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(deadline.left())
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _unavailable(cause: str, evidence: object) -> TidegateError:
    log.warning("A PDF was refused because clamd %s: %r", cause, evidence)
    message = f"The file was not scanned: the virus scanner {cause}."
    return TidegateError("PO_DOCUMENT_SCAN_UNAVAILABLE", message)
