"""Keeps a sample of the rows that could not be read, and fails a pass that has too many."""

from passes.job import Job
from passes.ledger import Ledger
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.rows import too_many_bad
from ps_trainer.errors import UserError


def account_for_bad_rows(job: Job, pass_: Pass, ledger: Ledger) -> None:
    if not (lines := _lines(ledger)):
        return
    name = f"bad_rows/{pass_.day}/{pass_.number:04d}.txt"
    job.output.write(name, "".join(f"{line}\n" for line in lines).encode(errors="replace"), durable=False)
    refuse_bad_rows(job.config, ledger, f"pass {pass_}")
    text = f"bad rows left out: {ledger.left_out['bad']:,}, such as {lines[0]} (see {job.output.path(name)})"
    job.monitor.event("warning", text, pass_)


def refuse_bad_rows(config: Config, ledger: Ledger, place: str) -> None:
    bad, rows = ledger.left_out["bad"], ledger.rows + ledger.left_out.total()
    if too_many_bad(bad, rows, config.data.max_bad_rows):
        examples = "".join(f"\n  {line}" for line in _lines(ledger)[:3])
        raise UserError(
            f"{place}: {bad:,} of {rows:,} rows cannot be read, which is more than data.max_bad_rows "
            f"({config.data.max_bad_rows:g}) allows. Mend the files or raise the limit, and run the same "
            f"command again. The first ones:{examples}"
        )


def _lines(ledger: Ledger) -> list[str]:
    return [str(row) for row in ledger.bad_samples]
