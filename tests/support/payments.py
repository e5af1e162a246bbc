"""A payment service that counts what really happened, outside the process under test."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Ledger:
    """POST /charge always charges, and /charge-once honours the Idempotency-Key. /find says whether a key charged.

    The first request to reach the point `hold_at` sets `reached`, and is dropped there once `release` is set.
    The points are "received" and "applied" within a charge, and the path of any other request.
    """

    def __init__(self, hold_at=None):
        self.hold_at = hold_at
        self.reached, self.release = threading.Event(), threading.Event()
        self.charges = []  # (key, arguments)
        self.requests = []  # (path, key)
        self._lock = threading.Lock()

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.ledger = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, key, body):
        self.requests.append((path, key))
        if path == "/find":
            return {"happened": any(charged == body["key"] for charged, _ in self.charges), "output": {"paid": True}}
        if not path.startswith("/charge"):
            self._pass(path)
            return {}
        self._pass("received")
        with self._lock:
            if path == "/charge" or all(charged != key for charged, _ in self.charges):
                self.charges.append((key, body))
        self._pass("applied")
        return {"paid": True}

    def _pass(self, point):
        if point == self.hold_at and not self.reached.is_set():
            self.reached.set()
            self.release.wait()
            raise ConnectionAbortedError


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, address):
        """Killed clients are the point."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = json.dumps(self.server.ledger.answer(self.path, self.headers["Idempotency-Key"], body)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass
