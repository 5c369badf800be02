"""A webhook's receiving end, on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "T000-very-secret"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.answering.wait()
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving():
    """Its `messages` fill up. `statuses` are its next answers, and clearing `answering` makes it hang."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.messages, server.statuses, server.answering = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/{TOKEN}"
        server.answering.set()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()
