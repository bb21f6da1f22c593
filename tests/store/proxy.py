"""A loopback proxy in front of the tests' own S3 server, which can stage an outage."""

import http.client
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    """`fault` is None, "drop", "hang", "503", or "mute": carry out one PUT and do not answer."""

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.fault, self.requests = s3.port, None, []
        self.closed = threading.Event()
        endpoint = f"http://127.0.0.1:{self.server_port}"
        self.storage_options = s3.storage_options | {"endpoint": endpoint}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def fail_for(self, seconds, fault):
        self.fault = fault
        threading.Timer(seconds, setattr, (self, "fault", None)).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        proxy, fault = self.server, self.server.fault
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, self.path))
        if fault == "hang":
            proxy.closed.wait()
        if fault == "503":
            self.send_error(503)
        if fault in ("drop", "hang", "503"):
            return
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.target)
        upstream.request(self.command, self.path, body, dict(self.headers))
        answer = upstream.getresponse()
        content = answer.read()
        upstream.close()
        if fault == "mute" and self.command == "PUT":
            proxy.fault = None
            return
        with suppress(ConnectionError):
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass
