"""The secret of `cluster.secret_file`, from which all of a job's processes derive the same keys."""

import os
import re
import shlex
import stat

from ps_trainer.errors import UserError

SHORTEST, LONGEST = 32, 4096
"""The limits on a secret's length in bytes. Guesses are not rate-limited, so a password is too weak."""


class Secret:
    """Wraps the secret's bytes, so that no log or traceback shows them."""

    def __init__(self, content: bytes, is_world_readable: bool = False) -> None:
        self._content, self.is_world_readable = content, is_world_readable

    def key(self, purpose: str) -> bytes:
        """Derives a key of 32 bytes by HKDF. Keys for different purposes are independent."""
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        derivation = HKDF(SHA256(), length=32, salt=None, info=f"ps-trainer {purpose}".encode())
        return derivation.derive(self._content)


def read_secret(path: str) -> Secret:
    """White space at either end does not count, since editors and shells add and drop it."""
    try:
        with open(path, "rb") as file:
            content, mode = file.read(LONGEST + 1), os.fstat(file.fileno()).st_mode
    except FileNotFoundError:
        if re.search(rf"[A-Za-z0-9+=]{{{SHORTEST}}}$", path):  # so the message must not quote it
            raise _unusable("names no file, and looks like the secret itself") from None
        raise _unusable(f"there is no file {path}", path) from None
    except OSError as error:
        raise _unusable(f"cannot read {path} ({error.strerror})") from None
    if len(content) > LONGEST:
        raise _unusable(f"{path} holds more than {LONGEST:,} bytes, so it seems to be another file")
    if len(content := content.strip()) < SHORTEST:
        raise _unusable(f"{path} holds {len(content)} bytes, but a secret needs {SHORTEST} random ones", path)
    return Secret(content, bool(mode & stat.S_IROTH))


def _unusable(problem: str, new_path: str = "job.secret") -> UserError:
    return UserError(
        f"cluster.secret_file: {problem}. Give every host a file with the same secret; to make one, run "
        f"(umask 077; openssl rand -hex 32 > {shlex.quote(new_path)})"
    )
