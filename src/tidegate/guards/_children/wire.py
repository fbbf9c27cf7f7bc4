"""Sends messages between a caller and its child. Each is a length, and then plain values."""

import marshal
import socket
from typing import Any

from tidegate.guards._deadline import Deadline

# A job answers with any number of (ITEM, value), and then (DONE, None) or (ERROR, arguments).
ITEM, DONE, ERROR = range(3)
OUT_OF_MEMORY_STATUS = 3
_LENGTH_BYTES = 8


def send(connection: socket.socket, message: Any, deadline: Deadline | None = None) -> None:
    data = marshal.dumps(message)
    for piece in (len(data).to_bytes(_LENGTH_BYTES), data):
        connection.settimeout(deadline.left() if deadline else None)
        connection.sendall(piece)


def receive(connection: socket.socket, deadline: Deadline | None = None) -> Any:
    length = int.from_bytes(_read(connection, _LENGTH_BYTES, deadline))
    return marshal.loads(_read(connection, length, deadline))


def _read(connection: socket.socket, length: int, deadline: Deadline | None) -> bytearray:
    data = bytearray(length)
    missing = memoryview(data)
    while missing:
        connection.settimeout(deadline.left() if deadline else None)
        if not (count := connection.recv_into(missing)):
            raise ConnectionResetError
        missing = missing[count:]
    return data
