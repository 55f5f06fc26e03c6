"""The on-call questions and their answers in words, for the status screen and the report."""

import time
from collections import Counter
from typing import Any

from ps_trainer.monitor.wording import count, duration, moment, pass_name, plural, size

Status = dict[str, Any]


def answers(status: Status) -> dict[str, str]:
    """A question that does not apply is left out."""
    every = {
        "State": _state(status),
        "Error": status["error"],
        "Processes": _processes(status["processes"]),
        "Trained": _trained(status),
        "Serving": _serving(status),
        "Checkpoint": _checkpoint(status),
        "Rollback": _rollback(status),
    }
    return {question: answer for question, answer in every.items() if answer}


def incidents(status: Status) -> list[tuple[float, str]]:
    """The time and text of what went wrong, oldest first."""
    found = []
    for event in status["events"]:
        place = f" at {pass_name(event)}" if event["day"] else ""
        found.append((event["time"], f"{event['kind']}{place}: {event['text']}"))
    # The state file goes when somebody clears out the logs. The history still has the reasons.
    told = {(event["day"], event["pass"]) for event in status["events"] if event["kind"] != "restart"}
    for each in status["passes"]:
        place = pass_name(each)
        if each["bad_rows"]:
            found.append((each["finished_at"], f"{plural(each['bad_rows'], 'bad row')} in {place}"))
        for kind, reason in (("hold", each["held"]), ("skip", each["skipped"])):
            if reason and (each["day"], each["pass"]) not in told:
                found.append((each["finished_at"], f"{kind} at {place}: {reason}"))
    return sorted(found)


def _state(status: Status) -> str:
    state, since = status["state"], status["since"]
    if since is None:
        return state
    ago = duration(time.time() - since)
    if state == "waiting":
        return f"waiting for {status['activity']} since {moment(since)} ({ago})"
    if state != "running":
        return f"{state} at {moment(since)} ({ago} ago)"
    text = f"running: {status['activity']}"
    if status["current"]:
        text += f" {pass_name(status['current'])} for {ago}"
    if progress := status["progress"]:
        text += f", {progress['share']:.0%} done, {count(progress['rows'])} rows"
    return text


def _processes(processes: list[dict[str, Any]]) -> str | None:
    if not processes:
        return None
    roles = " and ".join(plural(n, role) for role, n in Counter(each["role"] for each in processes).items())
    hosts = sorted({each["host"] for each in processes})
    return f"{roles} on {', '.join(hosts) if len(hosts) <= 4 else plural(len(hosts), 'host')}"


def _trained(status: Status) -> str:
    if not status["passes"]:
        return "no pass yet" if status["lag_minutes"] is None else _behind(status["lag_minutes"])
    last = status["passes"][-1]
    held = f"{count(last['keys'])} keys, servers use {size(last['memory_bytes'])}"
    return f"through {pass_name(last)} ({status['timezone']}), {_behind(status['lag_minutes'])}; {held}"


def _serving(status: Status) -> str:
    text = "nothing is published yet"
    if status["dump"]:
        text = f"the dump of {pass_name(status['dump'])}, {_behind(status['dump_lag_minutes'])}"
    for each in reversed(status["passes"]):
        if each["published"]:
            break
        if each["held"]:
            return f"{text}; {pass_name(each)} is held back: {each['held']}"
    return text


def _checkpoint(status: Status) -> str:
    text = pass_name(status["checkpoint"]) if status["checkpoint"] else "none yet"
    return f"{text}; the best is {pass_name(status['best'])}" if status["best"] else text


def _rollback(status: Status) -> str | None:
    rollback, parts = status["last_rollback"], []
    if rollback:
        target = pass_name(rollback["to"]) if rollback["to"] else "the start"
        parts.append(f"the last went to {target}: {rollback['reason'] or 'no reason is recorded'}")
    if status["lr_factor"] != 1:
        parts.append(f"learning rates are scaled by {status['lr_factor']:g}")
    return "; ".join(parts)


def _behind(minutes: float) -> str:
    return f"{duration(minutes * 60)} behind" if minutes else "up to date"
