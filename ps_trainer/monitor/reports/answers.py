"""Puts a status into words, for the status screen and the report: how the job is, and what went wrong."""

import time
from collections import Counter
from itertools import groupby
from typing import Any

from ps_trainer.monitor.wording import Summary, count, duration, moment, pass_name, plural, size

Status = dict[str, Any]


def answers(status: Status) -> dict[str, str]:
    """A sentence for each heading of `status`, such as State or Serving. Empty ones are left out."""
    every = {
        "State": _state(status),
        "Error": status["error"],
        "Processes": _processes(status["processes"]),
        "Trained": _trained(status),
        "Serving": _serving(status),
        "Checkpoint": _checkpoint(status),
        "Rollback": _rollback(status),
        "Features": _empty_features(status["passes"]),
    }
    return {question: answer for question, answer in every.items() if answer}


def incidents(status: Status) -> list[tuple[float, str]]:
    """The time and text of what went wrong, oldest first.

    Holds, skips and bad rows are taken from the passes' summaries, which outlive the logs, and their events
    are dropped. They tend to repeat with every pass, so a run of them makes one incident.
    """
    passes, found = status["passes"], []
    listed = {pass_name(each) for each in passes if each["held"] or each["skipped"]}
    flawed = [each for each in passes if each["bad_rows"]]
    repeats = {"hold": listed, "skip": listed, "bad rows": {pass_name(each) for each in flawed[:-1]}}
    for event in status["events"]:
        kind = "bad rows" if event["text"].startswith("bad rows") else event["kind"]
        if pass_name(event) not in repeats.get(kind, ()):
            place = f" at {pass_name(event)}" if event["day"] else ""
            found.append((event["time"], f"{event['kind']}{place}: {event['text']}"))
    rolled_back = {pass_name(event) for event in status["events"] if event["kind"] == "rollback"}
    for kind, key in (("hold", "held"), ("skip", "skipped")):
        for *earlier, last in _runs([each for each in passes if pass_name(each) not in rolled_back], key):
            before = f", and of {plural(len(earlier), 'pass', 'passes')} before it" if earlier else ""
            found.append((last["finished_at"], f"{kind} of {pass_name(last)}{before}: {last[key]}"))
    if flawed:
        rows, last = plural(sum(each["bad_rows"] for each in flawed), "bad row"), flawed[-1]
        where = f"{len(flawed):,} passes, the last of them " if len(flawed) > 1 else ""
        found.append((last["finished_at"], f"{rows} in {where}{pass_name(last)}"))
    return sorted(found)


def _runs(passes: list[Summary], key: str) -> list[list[Summary]]:
    """The runs of consecutive passes that have `key` set."""
    return [list(run) for is_set, run in groupby(passes, key=lambda each: bool(each[key])) if is_set]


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
        return "no pass yet" if status["lag_minutes"] is None else f"unknown{_behind(status, 'lag_minutes')}"
    last = status["passes"][-1]
    tables = f"{count(last['keys'])} keys, servers use {size(last['memory_bytes'])}"
    return f"through {pass_name(last)} ({status['timezone']}){_behind(status, 'lag_minutes')}; {tables}"


def _serving(status: Status) -> str:
    text = "nothing is published yet"
    if status["dump"]:
        text = f"the dump of {pass_name(status['dump'])}{_behind(status, 'dump_lag_minutes')}"
    if status["pinned"]:
        text = f"{pass_name(status['pinned'])}, which is pinned until `pin --release`; the latest is {text}"
    for each in reversed(status["passes"]):
        if each["published"] or (status["dump"] and pass_name(each) == pass_name(status["dump"])):
            break
        if each["held"]:
            return f"{text}; {pass_name(each)} is held back: {each['held']}"
    return text


def _checkpoint(status: Status) -> str:
    text = pass_name(status["checkpoint"]) if status["checkpoint"] else "none yet"
    if status["oldest_checkpoint"] not in (None, status["checkpoint"]):
        text += f"; the oldest that is kept is {pass_name(status['oldest_checkpoint'])}"
    return f"{text}; the best is {pass_name(status['best'])}" if status["best"] else text


def _rollback(status: Status) -> str | None:
    rollback, parts = status["last_rollback"], []
    if rollback:
        target = pass_name(rollback["to"]) if rollback["to"] else "the start"
        reason = (rollback["reason"] or "no reason is recorded").removeprefix(f"rolled back to {target} ")
        parts.append(f"the last went to {target}: {reason}")
    if status["lr_factor"] != 1:
        parts.append(f"learning rates are scaled by {status['lr_factor']:g}")
    return "; ".join(parts)


def _empty_features(passes: list[Summary]) -> str | None:
    latest: Summary = next((each["features"] for each in reversed(passes) if each["features"]), {})
    names = [name for name, own in latest.items() if own["empty"]]
    return f"gone empty: {', '.join(names)}" if names else None


def _behind(status: Status, key: str) -> str:
    if status["state"] == "finished":  # it has trained all that it was asked to
        return ""
    return f", {duration(status[key] * 60)} behind" if status[key] else ", up to date"
