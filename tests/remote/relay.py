"""Stands between a gate and its server, to count the calls and to break them."""

import re
import socket
import ssl
import threading
from contextlib import suppress


class Relay:
    """`mode` is up, down (hang up at once), lose (hang up on a reply), or bytes to answer with."""

    def __init__(self, target_port, certificate=None):
        self.mode, self.paths, self.connections = "up", [], 0
        self.flowing = threading.Event()
        """While it is clear, replies are held back."""
        self.flowing.set()
        self.target, self._sockets = ("127.0.0.1", target_port), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        scheme = "https" if certificate else "http"
        self.url = f"{scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            self._listener = context.wrap_socket(self._listener, True, False)

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._sockets.append(self._listener)
        self.go_down()
        self._listener.close()

    @property
    def batches(self):
        return self.paths.count("/v1/ratelimit/batch")

    def go_down(self):
        self.mode = "down"
        self.hang_up()
        self.flowing.set()

    def hang_up(self):
        _shut(*self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self.connections += 1
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with near, suppress(OSError), socket.create_connection(self.target) as far:
            self._sockets.append(near)
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if isinstance(near, ssl.SSLSocket):
                near.do_handshake()
            replies = threading.Thread(target=self._reply, args=[far, near], daemon=True)
            replies.start()
            with suppress(OSError):
                while (data := near.recv(65_536)) and self.mode != "down":
                    self.paths += re.findall(r"\A(?:GET|POST) ([^ ?]+)", data.decode("latin-1"))
                    far.sendall(data)
            _shut(near, far)
            replies.join()

    def _reply(self, far, near):
        with suppress(OSError):
            while (data := far.recv(65_536)) and self.flowing.wait() and self.mode != "lose":
                near.sendall(self.mode if isinstance(self.mode, bytes) else data)
        _shut(near, far)


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            socket.socket.shutdown(each, socket.SHUT_RDWR)
