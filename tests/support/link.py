"""A network link to one of the tests' own servers, which can be cut and mended."""

import contextlib
import math
import socket
import threading
from urllib.parse import urlsplit

HOST = "127.0.0.1"


class Link:
    def __init__(self, server_url):
        self._server = (HOST, urlsplit(server_url).port)
        self._listener = socket.create_server((HOST, 0))
        self._limit = math.inf
        self.url = f"http://{HOST}:{self._listener.getsockname()[1]}"
        self.bytes_sent = 0

    def cut(self, after_bytes=0):
        self._limit = self.bytes_sent + after_bytes

    def mend(self):
        self._limit = math.inf

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=self._listener.accept()[:1], daemon=True).start()

    def _join(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._server) as server:
            threading.Thread(target=self._pass, args=(server, client, False), daemon=True).start()
            self._pass(client, server, True)

    def _pass(self, source, sink, outward):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and self.bytes_sent < self._limit:
                self.bytes_sent += outward * len(data)
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
