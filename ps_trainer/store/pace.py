"""How often a job may rewrite an object for as long as it runs.

A bucket may keep every version, and S3 throttles one in which an object has millions. Asking whether it
does takes a permission that jobs seldom have, so every store is treated alike.
"""

import time

LONGEST_SECONDS = 30.0
_SHARE_OF_AGE = 1 / 20


class Pace:
    """The pause grows with time, so a job that has just begun, or keeps failing, writes promptly."""

    def __init__(self, shortest: float) -> None:
        self.shortest, self._began = shortest, time.monotonic()

    def seconds(self) -> float:
        return max(self.shortest, min(_SHARE_OF_AGE * (time.monotonic() - self._began), LONGEST_SECONDS))
