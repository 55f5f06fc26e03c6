"""`python -m ps_trainer` is the `ps-trainer` command."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the working folder first, where a user's own server.py would hide our package of that name.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))

    from ps_trainer.cli import main

    main()
