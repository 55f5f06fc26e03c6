"""`compare`: the metrics of several runs over the passes that they share, and whether they really differ."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ps_trainer.clock import MINUTES_PER_DAY, Pass
from ps_trainer.config.comparing import differing_settings
from ps_trainer.config.days import parse_pass
from ps_trainer.errors import DamageError, UserError
from ps_trainer.monitor.reports import trend
from ps_trainer.monitor.reports.screen import aligned
from ps_trainer.monitor.reports.status import read_status
from ps_trainer.monitor.wording import Summary, decimal, pass_name, plural, printable
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import Manifest, read_manifest

_HIGHER_IS_BETTER = ("auc", "pr_auc", "gauc", "gauc_by_rows", "ndcg", "mrr")
_OF_CLASSES = ("auc", "logloss", "pr_auc", "gauc", "gauc_by_rows", "ndcg", "mrr")
_OF_A_REGRESSION = ("rmse", "mae", "ndcg")
# Student's t for a two-sided interval of 95%, by the number of blocks of passes.
_T = dict(enumerate((12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262), start=2))
_MUST_AGREE = (("data", "group"), ("data", "weight"), ("train", "score"))


def compare(outputs: Sequence[Output], since: str | None = None, until: str | None = None) -> dict[str, Any]:
    """The JSON object of `compare --json`. `since` and `until` are DAY or DAY/PASS, and are both included."""
    runs, manifests = _shared_passes(outputs, since, until), [_last_manifest(output) for output in outputs]
    views = [_by_label(passes, manifest) for passes, manifest in zip(runs, manifests, strict=True)]
    labels = [name for name in views[0] if all(name in view for view in views)]
    by_label = {name: _measure([view[name] for view in views]) for name in labels}
    main = by_label[labels[0]] if labels else _measure(runs)  # each run's first label, if they share none
    described = []
    for number, (output, passes) in enumerate(zip(outputs, runs, strict=True)):
        run = {"output": output.url, "rows": trend.total(passes, "rows"), **main[number]}
        if labels and any(len(view) > 1 for view in views):
            run["labels"] = {name: each[number] for name, each in by_label.items()}
        described.append(run)
    first, last = ({key: each[key] for key in ("day", "pass")} for each in (runs[0][0], runs[0][-1]))
    warnings = list(_warnings(runs, manifests))
    if not labels:
        firsts = ", ".join(next(iter(view)) or "unknown" for view in views)
        warnings.append(f"the runs share no label, so the first of each is compared: {firsts}")
    return {
        "passes": len(runs[0]),
        "first": first,
        "last": last,
        "runs": described,
        "settings": _settings(manifests),
        "warnings": warnings,
    }


def comparison_screen(found: dict[str, Any]) -> str:
    span = f"{pass_name(found['first'])} to {pass_name(found['last'])}"
    lines = [f"Means over {plural(found['passes'], 'shared pass', 'shared passes')}, {span}", ""]
    lines += [f"{number}  {run['output']}" for number, run in enumerate(found["runs"], 1)]
    lines += ["", *_settings_lines(found["settings"])]
    by_label = [run.get("labels", {"": run}) for run in found["runs"]]
    table, verdicts = [["", "run", "mean", "difference", "noise"]], [""]
    for label, first in by_label[0].items():
        for key in first["metrics"]:
            for number, run in enumerate(by_label, 1):
                mean, change = run[label]["metrics"][key], run[label]["differences"].get(key)
                cells = ["" if change else f"{label} {key}".strip(), str(number), decimal(mean), "", ""]
                if change:
                    noise = "-" if change["noise"] is None else f"±{change['noise']:.4f}"
                    cells[3:] = f"{change['difference']:+.4f}", noise
                table.append(cells)
                verdicts.append(change["verdict"] if change else "")
    lines += ["", *(f"{row}  {text}".rstrip() for row, text in zip(aligned(table), verdicts, strict=True))]
    lines += ["", "Noise is the 95% interval over passes. It leaves out what another seed would change."]
    return printable("\n".join(lines + [f"warning: {text}" for text in found["warnings"]]))


def _settings(manifests: list[Manifest | None]) -> dict[str, list[Any]] | None:
    """The value in each run of the keys that differ. None if some run has no checkpoint to read them from."""
    if not all(manifests):
        return None
    found = differing_settings([each.settings for each in manifests if each])
    return {key: values for key, values in found if key != "output"}


def _settings_lines(settings: dict[str, list[Any]] | None) -> list[str]:
    if settings is None:
        return ["The settings are not compared, since not every run has a checkpoint."]
    width = max(map(len, settings), default=0)
    return [
        f"{key if number == 1 else '':{width}}  {number}  {json.dumps(value, ensure_ascii=False)}"
        for key, values in settings.items()
        for number, value in enumerate(values, 1)
    ] or ["Their settings are the same."]


def _bound(option: str, text: str, in_a_day: int) -> tuple[str, int]:
    """The day and the number of a pass. A day alone stands for its pass number `in_a_day`."""
    try:
        start = parse_pass(text, 1)  # passes of one minute allow any number that a pass can have
    except ValueError as error:
        raise UserError(f"{option}: {error}") from None
    pass_ = Pass(start, start + 1, 1)
    return pass_.day, pass_.number if "/" in text else in_a_day


def _shared_passes(outputs: Sequence[Output], since: str | None, until: str | None) -> list[list[Summary]]:
    """For each run, the passes in the range that have the same start and end, and rows, in all of them."""
    first = ("", 1) if since is None else _bound("--since", since, 1)
    last = ("~", 1) if until is None else _bound("--until", until, MINUTES_PER_DAY)
    if first > last:
        raise UserError(f"--since {since} is later than --until {until}; swap them")
    every = (read_status(output, None, brief=True, since=first[0])["passes"] for output in outputs)
    histories = [
        [each for each in passes if each["rows"] and first <= (each["day"], each["pass"]) <= last]
        for passes in every
    ]
    shared = set.intersection(*({(each["start"], each["end"]) for each in passes} for passes in histories))
    if not shared:
        spans = "".join(
            f"\n  {output.url}: {f'{pass_name(passes[0])} to {pass_name(passes[-1])}' if passes else 'none'}"
            for output, passes in zip(outputs, histories, strict=True)
        )
        if since or until:
            raise UserError(
                f"the runs share no pass with rows from {since or 'their start'} to {until or 'their end'}; "
                f"widen --since and --until. Their passes in that range:{spans}"
            )
        raise UserError(
            "the runs share no pass with rows; train them on the same days, with the same passes.minutes. "
            f"Their passes:{spans}"
        )
    return [[each for each in passes if (each["start"], each["end"]) in shared] for passes in histories]


def _by_label(passes: list[Summary], manifest: Manifest | None) -> dict[str, list[Summary]]:
    """Only the spec has the name of a run's single label."""
    views = trend.by_label(passes)
    return {manifest.spec.data.label_names[0]: passes} if manifest and "" in views else views


def _measure(runs: list[list[Summary]]) -> list[dict[str, Any]]:
    """A metric counts in the passes where every run has it, and each pass weighs as its rows in the first."""
    found: list[dict[str, Any]] = [{"metrics": {}, "differences": {}} for _ in runs]
    for key in _OF_A_REGRESSION if trend.is_regression(runs[0]) else _OF_CLASSES:
        values = np.array([[each.get(key) for each in passes] for passes in runs], float)
        if (defined := ~np.isnan(values).any(axis=0)).any():
            values, rows = values[:, defined], np.array([each["rows"] for each in runs[0]])[defined]
            for run, own in zip(found, values, strict=True):
                run["metrics"][key] = float(np.average(own, weights=rows))
            for run, own in zip(found[1:], values[1:], strict=True):
                run["differences"][key] = judge_difference(own - values[0], rows, key in _HIGHER_IS_BETTER)
    return found


def judge_difference(by_pass: np.ndarray, rows: np.ndarray, higher_is_better: bool) -> dict[str, Any]:
    """A paired t-test. It is on blocks of passes, since a run that leads in one pass tends to in the next."""
    difference, blocks = float(np.average(by_pass, weights=rows)), min(len(by_pass), max(_T))
    if blocks < 2:
        return {"difference": difference, "noise": None, "significant": None, "verdict": "too few passes"}
    pulls = [block.sum() for block in np.array_split((by_pass - difference) * rows / rows.sum(), blocks)]
    noise = _T[blocks] * float(np.sqrt(np.square(pulls).sum() * blocks / (blocks - 1)))
    significant, is_gain = abs(difference) > noise, (difference > 0) == higher_is_better
    verdict = "within noise" if not significant else "better" if is_gain else "worse"
    return {"difference": difference, "noise": noise, "significant": significant, "verdict": verdict}


def _warnings(runs: list[list[Summary]], manifests: list[Manifest | None]) -> Iterator[str]:
    """What makes the metrics of a run mean something else than those of the first."""
    for number, (passes, manifest) in enumerate(zip(runs[1:], manifests[1:], strict=True), 2):
        if unequal := sum(one["rows"] != other["rows"] for one, other in zip(runs[0], passes, strict=True)):
            yield f"run {number} scored other rows than run 1 in {plural(unequal, 'pass', 'passes')}"
        if not manifest or not manifests[0]:
            continue
        for section, key in _MUST_AGREE:
            own, first = (each.settings[section].get(key) or "not set" for each in (manifest, manifests[0]))
            if own != first:
                yield f"{section}.{key} is {own} in run {number}, but {first} in run 1"
    for number, passes in enumerate(runs, 1):
        if seen := sum(each["seen_before"] for each in passes):
            yield f"run {number} had a warm start that flatters {seen:,} of these passes"


def _last_manifest(output: Output) -> Manifest | None:
    with suppress(DamageError):  # a running job may remove the checkpoint at any time
        if checkpoint := Donefile(output).last.checkpoint:
            return read_manifest(output, checkpoint)
    return None
