"""Reads a zip archive, and never believes the sizes and counts that it declares."""

import io
import sys
import zipfile
import zlib
from collections.abc import Iterator
from urllib.parse import unquote

from tidegate._core.bounds import MB
from tidegate.guards._bounds import MAX_DOCX_ENTRIES, MAX_DOCX_INFLATED_BYTES
from tidegate.guards._docx.refusals import not_docx, shown, too_large

_CHUNK_BYTES = 256 * 1024
_ENCRYPTED_FLAG = 0x1
_DIRECTORY_RECORD = b"PK\x01\x02"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OverflowError, ValueError)
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "it is an old .doc or other Office 97 file, or is password-protected",
    b"%PDF-": "it is a PDF",
    b"{\\rtf": "it is an RTF file",
    b"PK": "the archive is cut short or damaged",
}


class _Source(io.BytesIO):
    """Counts the directory's records as ZipFile fetches them, before it builds an object each."""

    is_opening = True

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.is_opening:
            _check_count(data.count(_DIRECTORY_RECORD))
        return data


class Archive:
    def __init__(self, data: bytes) -> None:
        source = _Source(data)
        try:
            self._zip = zipfile.ZipFile(source)
        except _DAMAGE:
            raise not_docx(_what_it_is(data)) from None
        source.is_opening = False
        entries = self._zip.infolist()
        self.count = len(entries)
        _check_count(self.count)
        self._entries = {part_name(entry.filename): entry for entry in entries}
        self._unread = dict(self._entries)
        self._inflated = 0
        # Another reader might pick the twin that was not checked.
        if len(self._entries) < self.count:
            raise not_docx("two entries of the archive have the same name")
        if sum(entry.compress_size for entry in entries) > len(data):
            raise not_docx("the archive is damaged: its entries overlap or are cut short")

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read(self, name: str, max_bytes: int) -> list[bytes] | None:
        """Returns an entry in chunks, or None as soon as it proves larger than `max_bytes`."""
        if name not in self:
            raise not_docx(f"its part {shown(name)} is missing")
        chunks = []
        for chunk in self._inflate(name):
            max_bytes -= len(chunk)
            if max_bytes < 0:
                return None
            chunks.append(chunk)
        return chunks

    def measure_the_rest(self) -> None:
        """Inflates and drops what was not read, since the caller may go on to open the file."""
        for name in list(self._unread):
            for _ in self._inflate(name):
                pass

    def _inflate(self, name: str) -> Iterator[bytes]:
        entry = self._entries[name]
        if entry.flag_bits & _ENCRYPTED_FLAG:
            raise not_docx("the archive is password-protected")
        # zipfile can bound the output of these two methods only.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise not_docx(f"{shown(name)} is compressed in a way that Word does not use")
        # Otherwise zipfile stops at the declared size, and a bomb looks like a bad checksum.
        entry.file_size = sys.maxsize
        try:
            with self._zip.open(entry) as stream:
                while chunk := stream.read(_CHUNK_BYTES):
                    self._inflated += len(chunk)
                    if self._inflated > MAX_DOCX_INFLATED_BYTES:
                        cause = f"it expands to more than {MAX_DOCX_INFLATED_BYTES // MB} MB in all"
                        raise too_large(cause, maxBytes=MAX_DOCX_INFLATED_BYTES)
                    yield chunk
        except _DAMAGE:
            raise not_docx(f"the archive is damaged at {shown(name)}") from None
        self._unread.pop(name, None)


def part_name(path: str) -> str:
    """Returns a part's one spelling, since its name ignores case and may be percent-encoded."""
    return unquote(path).replace("\\", "/").lstrip("/").lower()


def _check_count(entries: int) -> None:
    if entries > MAX_DOCX_ENTRIES:
        cause = f"its archive holds more than {MAX_DOCX_ENTRIES:,} entries"
        raise too_large(cause, maxEntries=MAX_DOCX_ENTRIES)


def _what_it_is(data: bytes) -> str:
    for start, cause in _OTHER_FORMATS.items():
        if data.startswith(start):
            return cause
    return "it is not a zip archive" if data else "it is empty"
