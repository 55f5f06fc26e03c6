"""Tells whether files that no ready marker vouches for are still being written."""

from ps_trainer.data.files import DataFile

# For so long files must stay as they are. The longer time holds where a writer is likely to be at work.
QUIET_SECONDS, LIVE_QUIET_SECONDS = 5.0, 30.0


def age_of(files: list[DataFile], now: float) -> float:
    """The seconds since the last write. It is 0 if the store gives no time, or its clock is ahead."""
    return min((max(now - file.modified, 0) if file.modified else 0 for file in files), default=float("inf"))


class Growth:
    """Follows the listings of one partition."""

    def __init__(self) -> None:
        self._files: list[DataFile] | None = None
        self._since, self._has_grown = 0.0, False

    def has_stopped(self, files: list[DataFile], now: float, is_live: bool) -> bool:
        if files != self._files:
            self._files, self._since, self._has_grown = files, now, self._files is not None
        # A change that was seen counts in full, since a copy may give its files old times.
        quiet = max(now - self._since, 0 if self._has_grown else age_of(files, now))
        return quiet >= (LIVE_QUIET_SECONDS if is_live or self._has_grown else QUIET_SECONDS)
