"""Writes and reads the counter file, which carries a memory store across a restart.

The file holds `TGCOUNT`, a version byte, chunks, and the CRC-32 of all that. Every later version
keeps the first and last of these. A chunk is a 4-byte big-endian length, and then a MessagePack
array of [name, state]. The tag that ends a name says which algorithm's state it has, or that it is
a quota's account, a reservation's record or a reset's mark.
"""

import logging
import os
import zlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast

import msgspec

from tidegate._core import accounts
from tidegate._core.algorithms import ALGORITHM_NAMES, algorithm_named
from tidegate._core.algorithms.interface import Reading
from tidegate._core.errors import TidegateError
from tidegate._core.operations import RECORD_TAG, RESET_TAG, WIDE_SUFFIX
from tidegate._core.reservations import load_record
from tidegate._counters.table import FORGOTTEN, CounterTable, Name

_MAGIC = b"TGCOUNT"
_VERSION = 2
# Encoding holds the GIL, so a small chunk keeps a save from stalling checks.
_COUNTERS_PER_CHUNK = 250
_CHECKSUM_BYTES, _BLOCK_BYTES = 4, 2**20
_decode_chunk = msgspec.msgpack.Decoder(list[tuple[Name, list[Any]]]).decode
_LOADERS: dict[str, Callable[[list[Any]], Reading]] = {
    accounts.TAG: accounts.load,
    RECORD_TAG: load_record,
    RESET_TAG: partial(msgspec.convert, type=Reading),
    **{each.TAG: each.load for each in map(algorithm_named, ALGORITHM_NAMES)},
}

logger = logging.getLogger("tidegate")


def save_counters(table: CounterTable, path: Path) -> None:
    """Replaces the file in one step, so that a crash leaves the old one or the new one."""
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
        with path.open("rb") as file:
            _check_whole(file)
            table.restore(_read(file, path))
    except (ValueError, msgspec.DecodeError) as damage:
        aside = path.with_name(f"{path.name}.damaged-{datetime.now(UTC):%Y%m%dT%H%M%S%f}")
        path.replace(aside)
        logger.warning(
            "The counter file is damaged (%s), so usage starts from zero. It is kept as %s.",
            damage,
            aside,
        )


def _pieces(counters: dict[Name, Reading]) -> Iterator[bytes]:
    yield _MAGIC + bytes([_VERSION])
    items = (item for item in counters.items() if item[1] is not FORGOTTEN)
    while chunk := list(islice(items, _COUNTERS_PER_CHUNK)):
        encoded = msgspec.msgpack.encode(chunk)
        yield len(encoded).to_bytes(4) + encoded


def _content_size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES


def _check_whole(file: BinaryIO) -> None:
    """Raises ValueError unless the file has its mark and its checksum. Moves past the mark."""
    mark = file.read(len(_MAGIC))
    checksum, end = zlib.crc32(mark), _content_size(file)
    while (left := end - file.tell()) > 0:
        checksum = zlib.crc32(file.read(min(left, _BLOCK_BYTES)), checksum)
    if mark != _MAGIC or end <= len(_MAGIC) or file.read() != checksum.to_bytes(_CHECKSUM_BYTES):
        raise ValueError("its checksum does not match")
    file.seek(len(_MAGIC))


def _read(file: BinaryIO, path: Path) -> Iterator[tuple[Name, Reading]]:
    """Yields the counters a chunk at a time, so that loading needs no more memory than they do."""
    newer = TidegateError("CONFLICT", f"{path} was written by a newer release of Tidegate.")
    if file.read(1)[0] > _VERSION:
        raise newer
    end = _content_size(file)
    while file.tell() < end:
        # Neighbours mostly have the same namespace, tenant and limit, and share one copy of each.
        texts: dict[Any, Any] = {}
        for name, fields in _decode_chunk(file.read(int.from_bytes(file.read(4)))):
            load = _LOADERS.get(name[-1].rpartition(":")[2].removesuffix(WIDE_SUFFIX))
            if load is None:
                raise newer
            yield cast(Name, tuple(map(texts.setdefault, name, name))), load(fields)
