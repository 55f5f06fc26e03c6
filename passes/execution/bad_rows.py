"""Keeps a sample of the rows that could not be read, and fails a pass that has too many."""

from collections import Counter

from passes.execution.totals import TaskTotals
from ps_trainer.clock import Pass
from ps_trainer.data import classes
from ps_trainer.data.rows import too_many_bad
from ps_trainer.errors import UserError
from ps_trainer.spec import DataSpec
from ps_trainer.store.output import Output

_ENOUGH_POSITIVES = 100


def save_bad_rows(output: Output, pass_: Pass, phases: list[TaskTotals]) -> str:
    """Writes the sample into the output, and returns a warning that points to it."""
    name = f"bad_rows/{pass_.day}/{pass_.number:04d}.txt"
    sample = [row for totals in phases for row in totals.bad_samples]
    output.write(name, "".join(f"{row}\n" for row in sample).encode(errors="replace"), durable=False)
    count, first = sum(totals.left_out["bad"] for totals in phases), sample[0]
    return f"bad rows left out: {count:,}, such as {first} (see {output.path(name)})"


def refuse_bad_rows(totals: TaskTotals, data: DataSpec, place: str) -> None:
    for problem in classes.ambiguous_labels(data, totals.classes):
        raise UserError(f"{place}: {problem}")
    bad, rows = totals.left_out["bad"], totals.rows + totals.left_out.total()
    if too_many_bad(bad, rows, data.max_bad_rows):
        raise UserError(
            f"{place}: {bad:,} of {rows:,} rows cannot be read, which is more than data.max_bad_rows "
            f"({data.max_bad_rows:g}) allows. Mend the files or raise the limit, and run the same "
            f"command again. {_examples(totals)}"
        )
    _refuse_lost_classes(totals.classes, totals, data, place)


class QuietPasses:
    """Judges small passes together, since each may lose its only positive row without a sign of it."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def refuse_lost_classes(self, totals: TaskTotals, data: DataSpec, place: str) -> None:
        # A broken line in each pass says nothing about a class, however many passes there are.
        counts = totals.classes.items()
        self._counts.update({key: rows for key, rows in counts if not key.startswith(classes.UNREADABLE)})
        if totals.bad_samples:
            _refuse_lost_classes(self._counts, totals, data, f"{place} and the passes before it")
        if self._counts[classes.key(data.label_names[0], classes.POSITIVE)] >= _ENOUGH_POSITIVES:
            self._counts.clear()


def _refuse_lost_classes(counts: Counter[str], totals: TaskTotals, data: DataSpec, place: str) -> None:
    for problem in classes.lost_classes(data, counts):
        raise UserError(
            f"{place}: {problem}. A model that learned without them would score a wrong rate. Mend the "
            "files, name a word for an empty cell in data.missing_words, or raise data.max_bad_rows, and "
            f"run the same command again. {_examples(totals)}"
        )


def _examples(totals: TaskTotals) -> str:
    return "The first ones:" + "".join(f"\n  {row}" for row in totals.bad_samples[:3])
