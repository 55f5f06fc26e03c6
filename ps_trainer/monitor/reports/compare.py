"""`compare`: the metrics of several runs over the passes that they share, and whether they really differ."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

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


def compare(outputs: Sequence[Output]) -> dict[str, Any]:
    """The JSON object of `compare --json`."""
    runs, manifests = _shared_passes(outputs), [_last_manifest(output) for output in outputs]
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
    return {"passes": len(runs[0]), "first": first, "last": last, "runs": described, "warnings": warnings}


def comparison_screen(found: dict[str, Any]) -> str:
    span = f"{pass_name(found['first'])} to {pass_name(found['last'])}"
    lines = [f"Means over {plural(found['passes'], 'shared pass', 'shared passes')}, {span}", ""]
    lines += [f"{number}  {run['output']}" for number, run in enumerate(found["runs"], 1)]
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


def _shared_passes(outputs: Sequence[Output]) -> list[list[Summary]]:
    """For each run, the passes that have the same start and end, and rows, in all of them."""
    every = (read_status(output, None, brief=True)["passes"] for output in outputs)
    histories = [[each for each in passes if each["rows"]] for passes in every]
    shared = set.intersection(*({(each["start"], each["end"]) for each in passes} for passes in histories))
    if not shared:
        spans = "".join(
            f"\n  {output.url}: {f'{pass_name(passes[0])} to {pass_name(passes[-1])}' if passes else 'none'}"
            for output, passes in zip(outputs, histories, strict=True)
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
