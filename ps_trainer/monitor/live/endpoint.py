"""The job's HTTP port: `GET /metrics` for Prometheus, and `GET /healthz` for probes."""

import contextlib
import json
import socket
import socketserver
import threading
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from ps_trainer.errors import UserError
from ps_trainer.monitor.live.prometheus import PrometheusMetrics


class Endpoint(socketserver.ThreadingTCPServer):
    """The server of `prometheus_client` has no `/healthz`, and stalls at its start when DNS is broken."""

    allow_reuse_address = True  # a replacement of server 0 takes the port at once
    daemon_threads = True

    def __init__(self, host: str, port: int, metrics: PrometheusMetrics) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.metrics, self.registry = metrics, CollectorRegistry()
        self.registry.register(metrics)
        try:
            super().__init__((host, port), _Handler)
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


class _Handler(MetricsHandler):
    server: Endpoint
    timeout = 10  # a client that says nothing must not hold a thread for ever

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a probe that hangs up is not worth a traceback
            super().handle()

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                self.registry = self.server.registry
                super().do_GET()
            case "/healthz":
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps({"state": self.server.metrics.state.state}).encode())
            case _:
                self.send_error(HTTPStatus.NOT_FOUND, "Try /metrics or /healthz")
