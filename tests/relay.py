"""A relay on loopback in front of a store's server, by which a test cuts the store off."""

import selectors
import socket
import threading
from contextlib import suppress


class Relay:
    """While it is entered, its `port` leads to the server's."""

    def __init__(self, server_port):
        self._server_port, self._listener = server_port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.turned_away = 0  # requests
        self._reply = None
        self.drops_bodies = False  # whether an upload is cut off after its headers

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self, status=None):
        """From now on a request gets its connection closed, or this HTTP status."""
        head = f"HTTP/1.1 {status} No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        self._reply = head.encode() if status else b""

    def mend(self):
        self._reply = None

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1], daemon=True).start()

    def _carry(self, client):
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._server_port)) as server,
            selectors.DefaultSelector() as both,
        ):
            for source, target in (client, server), (server, client):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                both.register(source, selectors.EVENT_READ, target)
            while True:
                for ready, _ in both.select():
                    if not (data := ready.fileobj.recv(1 << 16)):
                        return
                    if (reply := self._reply) is not None:
                        self.turned_away += 1
                        client.sendall(reply)
                        return
                    if self.drops_bodies and data.startswith(b"PUT "):
                        self.turned_away += 1
                        server.sendall(data[: data.index(b"\r\n\r\n") + 4])
                        server.shutdown(socket.SHUT_WR)
                        while server.recv(1 << 16):  # until the server is done with the request
                            pass
                        return
                    ready.data.sendall(data)
