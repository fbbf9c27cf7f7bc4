"""Reads access logs as one stream of requests in the order of their times."""

import gzip
import heapq
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from io import BufferedReader, RawIOBase, TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from tidegate._cli.replay.formats import Entry, Fields, LineReader, Unreadable
from tidegate._core.errors import invalid

MAX_LINE_CHARACTERS = 1_000_000
SORTED_LINES = 10_000
"""A line is put in its place if it is at most this many lines late."""
MAX_LATE_MS = 60_000
"""A line that is still late after that is counted when it is read, unless it is later than this."""

STANDARD_INPUT = "-"
_SORTED_IN_EACH_FILE = 100
_GZIP_START = b"\x1f"


class BadLine(NamedTuple):
    file: str
    line: int
    problem: str
    text: str


class Logs:
    """The requests in some logs, and what reading them has found so far.

    `on_read` is given the size of each block that is read from a file.
    """

    def __init__(
        self, names: Sequence[str], fields: Fields, on_read: Callable[[int], None]
    ) -> None:
        self.lines = self.unreadable = self.late = self.too_late = 0
        self.first_unreadable: BadLine | None = None
        self.first_ms = self.last_ms = 0
        self.seen = Counter[str]()
        self.has_fractions = False
        """Whether any time is finer than a second."""
        self._names, self.fields, self._on_read = names, fields, on_read

    def __iter__(self) -> Iterator[Entry]:
        """Yields requests whose times never go back."""
        # Each file is sorted a little first, so that one wrong time can't hold all of it back.
        files = [_sorted(self._read(name), _SORTED_IN_EACH_FILE) for name in self._names]
        now = 0
        for entry in _sorted(heapq.merge(*files), SORTED_LINES):
            if entry.at_ms > now:
                now = self.last_ms = entry.at_ms
                self.first_ms = self.first_ms or now
                self.has_fractions = self.has_fractions or now % 1000 > 0
            elif entry.at_ms < now - MAX_LATE_MS:
                self.too_late += 1
                continue
            elif entry.at_ms < now:
                self.late += 1
                entry.at_ms = now
            yield entry

    def _read(self, name: str) -> Iterator[Entry]:
        reader = LineReader(self.fields, self.seen)
        for number, line in enumerate(_lines(name, self._on_read), 1):
            # Files that were joined keep their byte order marks, and a rotated one may have a hole.
            if text := line.strip(" \t\r\n\ufeff\0"):
                self.lines += 1
                try:
                    if len(line) > MAX_LINE_CHARACTERS:
                        raise Unreadable(f"has more than {MAX_LINE_CHARACTERS:,} characters")
                    yield reader.read(text, self.lines)
                except Unreadable as problem:
                    self.unreadable += 1
                    if self.first_unreadable is None:
                        self.first_unreadable = BadLine(_shown(name), number, str(problem), text)


def total_bytes(names: Iterable[str]) -> int | None:
    """Returns the size of the logs, or None if one is a pipe."""
    paths = [Path(name) for name in names]
    if any(str(path) == STANDARD_INPUT or not path.is_file() for path in paths):
        return None
    return sum(path.stat().st_size for path in paths)


def _sorted(entries: Iterable[Entry], held_back: int) -> Iterator[Entry]:
    entries = iter(entries)
    heap = sorted(islice(entries, held_back))
    yield from map(partial(heapq.heappushpop, heap), entries)
    yield from sorted(heap)


def _lines(name: str, on_read: Callable[[int], None]) -> Iterator[str]:
    """Yields each line. Of one that is too long, it yields only enough to show that."""
    try:
        with ExitStack() as stack:
            is_input = name == STANDARD_INPUT
            source = sys.stdin.buffer if is_input else stack.enter_context(Path(name).open("rb"))
            data = BufferedReader(_Counted(source, on_read), 65_536)
            unpacked = gzip.GzipFile(fileobj=data) if data.peek(1)[:1] == _GZIP_START else data
            text = stack.enter_context(TextIOWrapper(unpacked, "utf-8-sig", "replace"))
            read_line = partial(text.readline, MAX_LINE_CHARACTERS + 1)
            for line in iter(read_line, ""):
                yield line
                while len(line) > MAX_LINE_CHARACTERS and line[-1] != "\n":
                    line = read_line()
    except (OSError, EOFError, zlib.error) as problem:
        cause = getattr(problem, "strerror", None) or problem
        raise invalid("log", f"can't read {_shown(name)}: {cause}") from None


def _shown(name: str) -> str:
    return "standard input" if name == STANDARD_INPUT else name


class _Counted(RawIOBase):
    """Reports how much has been read, which a pipe can't be asked."""

    def __init__(self, source: IO[bytes], on_read: Callable[[int], None]) -> None:
        self._source, self._on_read = source, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._source.read(len(buffer))
        buffer[: len(block)] = block
        self._on_read(len(block))
        return len(block)
