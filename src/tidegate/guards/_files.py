"""Reads an upload, in whichever form the caller has it, up to a size."""

import inspect
import io
import os
from pathlib import Path
from typing import Any, Protocol

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError, invalid


class BinaryFile(Protocol):
    def read(self, size: int, /) -> bytes: ...


File = bytes | bytearray | memoryview | str | os.PathLike[str] | BinaryFile


def read_file(file: File, max_bytes: int) -> bytes:
    """Returns the whole file. Reading stops, with an error, one byte past `max_bytes`."""
    try:
        if isinstance(file, bytes | bytearray | memoryview):
            _check_size(memoryview(file).nbytes, max_bytes)
            return bytes(file)
        if isinstance(file, str | os.PathLike):
            with Path(file).open("rb") as opened:
                return _read_stream(opened, max_bytes)
        return _read_in_place(file, max_bytes)
    except (OSError, ValueError) as problem:
        cause = getattr(problem, "strerror", None) or problem
        raise invalid("file", f"cannot be read: {cause}") from problem


def _read_in_place(file: Any, max_bytes: int) -> bytes:
    """Reads from the start and puts the position back, since the caller will want to save it."""
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise invalid("file", "must be bytes, a path or a file opened in binary mode")
    if inspect.iscoroutinefunction(file.read):
        raise invalid("file", "is asynchronous; for an UploadFile, pass its .file")
    if not (hasattr(file, "seekable") and file.seekable()):
        return _read_stream(file, max_bytes)
    position = file.tell()
    file.seek(0)
    try:
        return _read_stream(file, max_bytes)
    finally:
        file.seek(position)


def _read_stream(stream: BinaryFile, max_bytes: int) -> bytes:
    data = io.BytesIO()
    while chunk := stream.read(min(MB, max_bytes + 1 - data.tell())):
        data.write(chunk)
        _check_size(data.tell(), max_bytes)
    return data.getvalue()


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        message = f"The file is larger than {max_bytes // MB} MB."
        raise TidegateError("REQUEST_BODY_TOO_LARGE", message, {"maxBytes": max_bytes})
