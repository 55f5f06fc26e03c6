"""The secret of `cluster.secret_file`, from which all of a job's processes derive the same keys."""

import os
import shlex
import stat

from ps_trainer.errors import UserError

SHORTEST, LONGEST = 32, 4096
"""In bytes. Whoever reaches a port can try guesses at leisure, so a password will not do."""


class Secret:
    """Shows nothing of itself in a log or a traceback."""

    def __init__(self, content: bytes, is_world_readable: bool = False) -> None:
        self._content, self.is_world_readable = content, is_world_readable

    def key(self, purpose: str) -> bytes:
        """32 bytes, which tell nothing of the secret or of the key for another purpose."""
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        derivation = HKDF(SHA256(), length=32, salt=None, info=f"ps-trainer {purpose}".encode())
        return derivation.derive(self._content)


def read_secret(path: str) -> Secret:
    """White space at either end does not count, since editors and shells add and drop it."""
    try:
        with open(path, "rb") as file:
            content, mode = file.read(LONGEST + 1), os.fstat(file.fileno()).st_mode
    except OSError as error:
        problem = f"cannot read {path} ({error.strerror})"
    else:
        if len(content) > LONGEST:
            problem = f"{path} holds more than {LONGEST:,} bytes, so it seems to be another file"
            path = "job.secret"  # the command below must not overwrite that file
        elif len(content := content.strip()) < SHORTEST:
            problem = f"{path} holds {len(content)} bytes, but a secret needs {SHORTEST} random ones or more"
        else:
            return Secret(content, bool(mode & stat.S_IROTH))
    raise UserError(
        f"cluster.secret_file: {problem}. Give every host a copy of the same secret; to make one, run "
        f"(umask 077; openssl rand -hex 32 > {shlex.quote(path)})"
    )
