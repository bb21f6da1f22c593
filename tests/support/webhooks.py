"""A webhook on loopback that keeps what it is sent, and a wait for a condition."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

SECRET = "T0KEN-made-up"


@contextmanager
def webhook(*statuses):
    """Answer with these statuses and then with 204. While `answers` is clear, answer nothing."""
    seen = SimpleNamespace(posts=[], headers=[], times=[], answers=threading.Event())
    seen.kinds = lambda: [post["kind"] for post in seen.posts]
    seen.answers.set()
    left = list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.times.append(time.monotonic())
            seen.headers.append(self.headers)
            seen.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            seen.answers.wait()
            self.send_response(left.pop(0) if left else 204)
            self.send_header("Retry-After", "0.01")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        seen.url = f"http://127.0.0.1:{server.server_port}/hooks/{SECRET}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield seen
        finally:
            seen.answers.set()
            server.shutdown()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result
