"""TLS between supervisors, by which each proves to the other that it knows the job's secret.

Both ends derive one certificate from the secret, show it, and trust no other. ZeroMQ would not do here,
since it has threads, and a supervisor forks.
"""

import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache

from ps_trainer.errors import UserError
from ps_trainer.launch.channel import Channel, Termination
from ps_trainer.libc import memory_file
from ps_trainer.wire.secret import Secret

FIRST_BYTE = b"\x16"
"""The first byte of every TLS connection."""


def refusal(reason: str) -> Termination:
    """Rank 0 does not print a refusal. `lost_rank=0` makes the refused rank print it, and exit at once."""
    error = f"this rank cannot join: {reason}; give all ranks the same secret in cluster.secret_file"
    return Termination(status=UserError.exit_status, error=error, lost_rank=0)


ONLY_RANK_0_HAS_A_SECRET = refusal("rank 0 asks for a secret, and this rank has none")
RANK_0_HAS_NO_SECRET = refusal("it has a secret, and rank 0 has none")
SECRETS_DIFFER = refusal("its secret is not that of rank 0")


class TlsChannel(Channel):
    """Each read advances the handshake without blocking. Messages are queued until the handshake ends.

    TLS runs on memory buffers that each read drains, so waiting on the socket never misses a message.
    """

    def __init__(self, connection: socket.socket, secret: Secret, *, accepted: bool) -> None:
        super().__init__(connection)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _context(secret, accepted).wrap_bio(self._incoming, self._outgoing, accepted)
        self._held_back: bytes | None = b""  # None once the handshake is over
        self._unwrap(b"")

    def write(self, lines: bytes) -> None:
        if self._held_back is None:
            with suppress(ssl.SSLError):  # a broken connection shows in a read
                self._tls.write(lines)
            self._flush()
        else:
            self._held_back += lines

    def _unwrap(self, chunk: bytes) -> bytes:
        self._incoming.write(chunk)
        parts = []
        with suppress(ssl.SSLWantReadError):
            if self._held_back is not None:
                self._shake_hands(self._held_back)
            while part := self._tls.read(1 << 14):
                parts.append(part)
        self._flush()
        return b"".join(parts)

    def _shake_hands(self, held_back: bytes) -> None:
        try:
            self._tls.do_handshake()
        except ssl.SSLCertVerificationError:
            self.inbox.append(SECRETS_DIFFER)
            raise
        except ssl.SSLError as error:
            if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":  # the answer is not TLS
                self.inbox.append(RANK_0_HAS_NO_SECRET)
            raise
        self._held_back = None
        if held_back:
            self._tls.write(held_back)

    def _flush(self) -> None:
        if pending := self._outgoing.read():
            super().write(pending)


@cache
def _context(secret: Secret, accepts: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if accepts else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    key, certificate = _credentials(secret)
    context.load_verify_locations(cadata=certificate.decode())
    with open(memory_file("tls"), "wb", buffering=0) as file:  # `ssl` takes a key only from a file
        file.write(key + certificate)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


def _credentials(secret: Secret) -> tuple[bytes, bytes]:
    """A key and its self-signed certificate, as PEM. They never expire, so the hosts' clocks may differ."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.from_private_bytes(secret.key("tls"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "ps-trainer")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .sign(key, None)
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private, certificate.public_bytes(Encoding.PEM)
