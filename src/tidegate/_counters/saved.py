"""The counter file, which carries a memory store across a restart.

Format: `TGCOUNT`, a version byte, chunks (a 4-byte big-endian length, then a MessagePack array of
[name, log]), and the CRC-32 of all that. Every later version keeps the first and last of these.
"""

import logging
import os
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import msgspec

from tidegate._core.errors import TidegateError
from tidegate._core.windows import Log
from tidegate._counters.table import CounterTable, Name

_MAGIC = b"TGCOUNT"
_VERSION = 1
# Encoding holds the GIL, so a small chunk keeps a save from stalling checks.
_COUNTERS_PER_CHUNK = 250
_decode_chunk = msgspec.msgpack.Decoder(list[tuple[Name, Log]]).decode

logger = logging.getLogger("tidegate")


def save_counters(table: CounterTable, path: Path) -> None:
    """Replace the file in one step, so that a crash leaves the old one or the new one."""
    draft = path.with_suffix(".draft")
    checksum = 0
    try:
        with draft.open("wb") as file:
            for piece in _pieces(table.snapshot()):
                checksum = zlib.crc32(piece, checksum)
                file.write(piece)
            file.write(checksum.to_bytes(4))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        table.changed = True
        raise


def load_counters(table: CounterTable, path: Path) -> None:
    if not path.exists():
        return
    try:
        table.restore(_parse(path.read_bytes(), path))
    except (ValueError, msgspec.DecodeError) as damage:
        aside = path.with_name(f"{path.name}.damaged-{datetime.now(UTC):%Y%m%dT%H%M%S%f}")
        path.replace(aside)
        logger.warning(
            "The counter file is damaged (%s), so usage starts from zero. It is kept as %s.",
            damage,
            aside,
        )


def _pieces(counters: dict[Name, Log]) -> Iterator[bytes]:
    yield _MAGIC + bytes([_VERSION])
    items = iter(counters.items())
    while chunk := list(islice(items, _COUNTERS_PER_CHUNK)):
        encoded = msgspec.msgpack.encode(chunk)
        yield len(encoded).to_bytes(4) + encoded


def _parse(data: bytes, path: Path) -> list[tuple[Name, Log]]:
    content, checksum = memoryview(data)[:-4], int.from_bytes(data[-4:])
    if not data.startswith(_MAGIC) or zlib.crc32(content) != checksum:
        raise ValueError("its checksum does not match")
    if content[len(_MAGIC)] != _VERSION:
        raise TidegateError("CONFLICT", f"{path} was written by a newer release of Tidegate.")
    counters = []
    rest = content[len(_MAGIC) + 1 :]
    while rest:
        end = 4 + int.from_bytes(rest[:4])
        counters += _decode_chunk(rest[4:end])
        rest = rest[end:]
    return counters
