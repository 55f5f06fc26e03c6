"""Shows a long pass advancing: as a bar on a terminal, and as a log line every so often elsewhere."""

import logging
import time

from ps_trainer.monitor.live.logs import terminal
from ps_trainer.monitor.state import State
from ps_trainer.monitor.wording import count, duration, pass_name, printable, rate

log = logging.getLogger("ps_trainer")

LINE_SECONDS = 15.0
_BAR_AFTER_SECONDS = 0.5  # a bar for a shorter pass would only flicker
_BAR_WIDTH = 20


class Progress:
    def __init__(self) -> None:
        self._terminal = terminal()
        self._logged_at = 0.0

    def show(self, state: State) -> None:
        now = time.time()
        if state.state != "running" or state.current is None or state.since is None:
            self.clear()
        elif self._terminal is not None:
            seconds = now - state.since
            self._terminal.show(describe(state, seconds, bar=True) if seconds >= _BAR_AFTER_SECONDS else "")
        elif now - max(state.since, self._logged_at) >= LINE_SECONDS:
            self._logged_at = now
            log.info("%s", describe(state, now - state.since))

    def clear(self) -> None:
        if self._terminal is not None:
            self._terminal.show("")


def describe(state: State, seconds: float, bar: bool = False) -> str:
    assert state.current is not None
    parts = [f"{pass_name(state.current)} {state.activity}"]
    if state.progress is None:
        return printable(f"{parts[0]} for {duration(seconds)}")
    rows, share = state.progress["rows"], min(state.progress["share"], 1.0)
    if bar:
        parts.append(f"[{'#' * int(share * _BAR_WIDTH):-<{_BAR_WIDTH}}]")
    parts += [f"{share:.0%}", f"{count(rows)} rows", rate(rows, seconds)]
    if 0 < share < 1:
        parts.append(f"{duration(seconds * (1 - share) / share)} left")
    return printable("  ".join(parts))
