"""Has ZeroMQ encrypt a process's connections by CURVE, and admit only the peers that know the secret."""

import hmac
import threading

import zmq
from zmq.utils import z85

from ps_trainer.wire.secret import Secret

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether to admit a peer: its RFC 27


class Curve:
    """All of a job's processes have the same two pairs of keys: one to listen with, and one to connect."""

    def __init__(self, context: zmq.Context, secret: Secret) -> None:
        self._server, self._client = (z85.encode(secret.key(f"curve {end}")) for end in ("server", "client"))
        questions = context.socket(zmq.REP)
        questions.bind(_ZAP_ENDPOINT)  # before any socket listens, since ZeroMQ admits all if nobody answers
        threading.Thread(target=self._check_keys, args=(questions,), name="zap", daemon=True).start()

    def prepare_to_listen(self, socket: zmq.Socket) -> None:
        socket.curve_server, socket.curve_secretkey = True, self._server

    def prepare_to_connect(self, socket: zmq.Socket) -> None:
        """Call it after `bind`. A bound port keeps the options that the socket had when it was bound."""
        socket.curve_serverkey = zmq.curve_public(self._server)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_public(self._client), self._client

    def _check_keys(self, questions: zmq.Socket) -> None:
        wanted = z85.decode(zmq.curve_public(self._client))
        while True:
            version, number, _domain, _address, _name, mechanism, *key = questions.recv_multipart()
            admitted = mechanism == b"CURVE" and hmac.compare_digest(key[0], wanted)
            questions.send_multipart([version, number, b"200" if admitted else b"400", b"", b"", b""])
