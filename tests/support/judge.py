"""A server on loopback that speaks OpenAI's chat protocol, and answers as a test tells it to."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def by_reference(case):
    return 200, f"Let me see.\n{int(case['response'] in case['reference_answers'])}"


@contextlib.contextmanager
def judge_server(answer=by_reference):
    """Yield the `rewards.judge` section, and the requests. `answer(case)` gives a status and a text."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            status, text = answer(json.loads(body["messages"][-1]["content"]))
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            reply = {"choices": [{"message": {"content": text}}]} if status == 200 else {"error": text}
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "arbiter"}, requests
        finally:
            server.shutdown()
