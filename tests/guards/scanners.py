"""The real clamd, and stand-ins that misbehave in ways that it can't be made to."""

import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.processes import Service, free_port, program

MARKER = b"tidegate-harmless-test-marker"
CLEAN_PDF = b"%PDF-1.7\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
MARKED_PDF = CLEAN_PDF + MARKER


class Clamd(Service):
    def __init__(self, folder, *options):
        port = free_port()
        (folder / "marker.ndb").write_text(f"Tidegate.Marker:0:*:{MARKER.hex()}\n")
        lines = [f"DatabaseDirectory {folder}", f"TemporaryDirectory {folder}", "Foreground yes"]
        lines += ["TCPAddr 127.0.0.1", f"TCPSocket {port}", f"LocalSocket {folder}/s"]
        (folder / "clamd.conf").write_text("\n".join([*lines, "AlertExceedsMax yes", *options, ""]))
        command = [program("clamd"), "--config-file", folder / "clamd.conf"]
        super().__init__(command, port, folder / "clamd.log")
        self.url, self.unix_url = f"tcp://127.0.0.1:{port}", f"unix://{folder}/s"
        self._socket = Path(folder, "s")

    def is_ready(self):
        return super().is_ready() and self._socket.exists()


@contextmanager
def scanner_that_says(reply):
    """The URL of a server that takes one stream, answers `reply` and hangs up."""

    def serve():
        with suppress(OSError), listener.accept()[0] as client, client.makefile("rb") as stream:
            stream.read(len(b"zINSTREAM\0"))
            while length := int.from_bytes(stream.read(4)):
                stream.read(length)
            client.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        thread = threading.Thread(target=serve)
        thread.start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        thread.join()
