"""Arguments, messages and exit status of the `ps-trainer` command."""

import sys

from ps_trainer.errors import Failure


def main() -> None:
    from ps_trainer.cli.app import app

    try:
        app(prog_name="ps-trainer")
    except Failure as failure:
        print(f"error: {failure}", file=sys.stderr)
        sys.exit(failure.exit_status)
