"""The job's HTTP port: `GET /metrics` for Prometheus, and `GET /healthz` for probes."""

import contextlib
import json
import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import generate_latest

from ps_trainer.errors import UserError
from ps_trainer.monitor.live.prometheus import PrometheusMetrics


class Endpoint(socketserver.ThreadingTCPServer):
    """`http.server.HTTPServer` would look up this host's name, which stalls when DNS is broken."""

    allow_reuse_address = True  # a replacement of server 0 takes the port at once
    daemon_threads = True

    def __init__(self, host: str, port: int, metrics: PrometheusMetrics) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.metrics = metrics
        try:
            super().__init__((host, port), _ProbeHandler)
        except OSError as error:
            raise UserError(
                f"monitor.port: cannot listen on {host} port {port}: {error.strerror}. "
                "Choose a free port, and an address of this host as monitor.host."
            ) from None
        threading.Thread(target=self.serve_forever, name="endpoint", daemon=True).start()

    def add(self, summary: dict[str, Any]) -> None:
        self.metrics.add(summary)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on Linux this wakes the thread, which polls only twice a second
            self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()


class _ProbeHandler(BaseHTTPRequestHandler):
    server: Endpoint
    timeout = 10  # a client that says nothing must not hold a thread for ever

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a probe that hangs up is not worth a traceback
            super().handle()

    def do_GET(self) -> None:
        metrics = self.server.metrics
        match self.path.partition("?")[0]:
            case "/metrics":
                self._reply("text/plain; version=0.0.4; charset=utf-8", generate_latest(metrics))
            case "/healthz":
                self._reply("application/json", json.dumps({"state": metrics.state.state}).encode())
            case _:
                self.send_error(HTTPStatus.NOT_FOUND, "Try /metrics or /healthz")

    def _reply(self, content_type: str, body: bytes) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A scrape every few seconds does not belong in the log."""
