"""Small HTTP servers on loopback: stand-ins, and a proxy that fails the requests that a test chooses."""

import contextlib
import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

HOST = "127.0.0.1"


class Handler(BaseHTTPRequestHandler):
    """Subclasses give `answer`, which returns a status, a body and perhaps headers."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body, *headers = self.answer()
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        length = {} if "Transfer-Encoding" in dict(*headers) else {"Content-Length": len(body)}
        for header in (length | dict(*headers)).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(handler, tls=None, **state):
    """`state` becomes the server's attributes."""
    with ThreadingHTTPServer((HOST, 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        vars(server).update(state, url=f"{'https' if tls else 'http'}://{HOST}:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Proxy(Handler):
    def answer(self):
        return self.server.intercept(self) or self.forward()

    def forward(self):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.server.behind)) as connection:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            answer = connection.getresponse()
            headers = {
                name.title(): value
                for name, value in answer.getheaders()
                if name.lower() not in ("transfer-encoding", "date", "server")
            }
            return answer.status, answer.read(), headers


def proxy(server_url, intercept=lambda request: None):
    """A proxy to one of the tests' servers. `intercept` returns an answer of its own, or None."""
    return serving(_Proxy, behind=urlsplit(server_url).port, intercept=intercept)
