"""The read-only HTTP server: /metrics, /healthz and a landing page."""

import contextlib
import errno
import gzip
import io
import socket
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.client import LineTooLong
from http.server import BaseHTTPRequestHandler
from typing import Any, cast

import stepwatch
from stepwatch.config import DEFAULT_PORT
from stepwatch.formatting import describe
from stepwatch.log import log

_MAX_CLIENTS = 64
_MAX_REQUEST_BYTES = 80 * 1024  # the standard library alone would hold 6 MB of headers for each client
_PORTS_TO_TRY = 100
_LANDING = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>stepwatch</title>
<h1>stepwatch {stepwatch.__version__}</h1>
<p>Step telemetry for the PyTorch jobs on this node.</p>
<ul><li><a href="metrics">/metrics</a>, for Prometheus</li><li><a href="healthz">/healthz</a></li></ul>
<p>On the node, <code>stepwatch status</code> shows each rank and <code>stepwatch capture</code> takes a trace.</p>
</html>
""".encode()


class _LimitedReader(io.BufferedReader):
    """Rejects a request whose first line and headers are too long in total."""

    _bytes_left = _MAX_REQUEST_BYTES

    def readline(self, size: int | None = -1, /) -> bytes:
        line = super().readline(size)
        self._bytes_left -= len(line)
        if self._bytes_left < 0:
            raise LineTooLong("the request")  # answered with status 431
        return line


class _Handler(BaseHTTPRequestHandler):
    server: "Server"
    timeout = 10
    rbufsize = 0

    def setup(self) -> None:
        super().setup()
        self.rfile = _LimitedReader(cast(io.RawIOBase, self.rfile))

    def do_GET(self) -> None:
        route = self.path.partition("?")[0]
        if route == "/metrics":
            self._send(self.server.scrape(), "text/plain; version=0.0.4")
        elif route in ("/healthz", "/health"):
            self._send(b"ok\n", "text/plain")
        elif route == "/":
            self._send(_LANDING, "text/html")
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_HEAD(self) -> None:
        self.do_GET()

    def _send(self, body: bytes, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        if len(body) > 1024 and "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def version_string(self) -> str:
        return "stepwatch"

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing. A line per scrape would fill the log file, which is kept in memory."""


class Server(socketserver.ThreadingTCPServer):
    """Serves each client on a thread. `HTTPServer` is not used, because its DNS lookup of the host can hang."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MAX_CLIENTS

    def __init__(self, host: str, port: int, scrape: Callable[[], bytes]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.scrape = scrape
        self._clients: dict[Any, None] = {}
        super().__init__((host, port), _Handler)
        self.port = int(self.server_address[1])
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        elif ":" in host:
            host = f"[{host}]"
        self.url = f"http://{host}:{self.port}/metrics"

    def start(self) -> None:
        threading.Thread(target=self._serve, name="http", daemon=True).start()

    def _serve(self) -> None:
        """Serve until `stop`. Unlike `serve_forever`, this does not wake up to poll for a shutdown."""
        with contextlib.suppress(OSError, ValueError):  # `stop` has closed the socket
            while self.fileno() >= 0:
                self.handle_request()

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # this wakes the thread
        self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        """Disconnect the oldest clients if there are too many, so that stuck ones cannot lock Prometheus out."""
        for oldest in list(self._clients)[: 1 - _MAX_CLIENTS]:
            self._clients.pop(oldest, None)
            try:
                oldest.shutdown(socket.SHUT_RDWR)
            except OSError:
                continue
        self._clients[request] = None
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._clients.pop(request, None)
        super().shutdown_request(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:
            pass  # the client went away
        except Exception as error:
            log.warning("an HTTP request failed (%s)", describe(error))


def listen(host: str, port: int | None, earlier: int | None, scrape: Callable[[], bytes]) -> Server:
    """Listen on `port`, or on the first free default port if it is None. Raises OSError.

    Unless `port` names a fixed port, the `earlier` daemon's port is tried first, so that scrapes continue.
    """
    ports = list(range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TO_TRY)) if port is None else [port]
    if earlier and not port:
        ports.insert(0, earlier)
    *others, last = ports
    for candidate in others:
        try:
            return Server(host, candidate, scrape)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return Server(host, last, scrape)
