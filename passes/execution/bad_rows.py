"""Keeps a sample of the rows that could not be read, and fails a pass that has too many."""

from passes.execution.totals import TaskTotals
from ps_trainer.clock import Pass
from ps_trainer.data.rows import too_many_bad
from ps_trainer.errors import UserError
from ps_trainer.store.output import Output


def save_bad_rows(output: Output, pass_: Pass, phases: list[TaskTotals]) -> str:
    """Writes the sample into the output, and returns a warning that points to it."""
    name = f"bad_rows/{pass_.day}/{pass_.number:04d}.txt"
    sample = [row for totals in phases for row in totals.bad_samples]
    output.write(name, "".join(f"{row}\n" for row in sample).encode(errors="replace"), durable=False)
    count, first = sum(totals.left_out["bad"] for totals in phases), sample[0]
    return f"bad rows left out: {count:,}, such as {first} (see {output.path(name)})"


def refuse_bad_rows(totals: TaskTotals, max_share: float, place: str) -> None:
    bad, rows = totals.left_out["bad"], totals.rows + totals.left_out.total()
    if too_many_bad(bad, rows, max_share):
        examples = "".join(f"\n  {row}" for row in totals.bad_samples[:3])
        raise UserError(
            f"{place}: {bad:,} of {rows:,} rows cannot be read, which is more than data.max_bad_rows "
            f"({max_share:g}) allows. Mend the files or raise the limit, and run the same "
            f"command again. The first ones:{examples}"
        )
