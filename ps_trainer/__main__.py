"""`python -m ps_trainer` is the `ps-trainer` command."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # `-m` puts the working folder first, where a user's own server.py would hide our package of that name.
    if not sys.flags.safe_path and Path(sys.path[0]) == Path.cwd() != Path(__file__).parents[1]:
        del sys.path[0]

    from ps_trainer.cli import main

    main()
