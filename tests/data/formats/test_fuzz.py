"""No bytes make a parser crash, or read or write outside its buffers."""

import os
import subprocess
import sys

from tests.data.reading import WRITERS


def test_damaged_files_never_take_a_parser_out_of_bounds(request):
    # Numba does not tell kernels with bounds checks from those without, so they are cached apart.
    # They run only briefly, so optimizing them would take far longer than it saves.
    cache = request.config.cache.mkdir("kernels-with-bounds-checks")
    fuzz = subprocess.run(
        [sys.executable, "-m", "tests.data.formats.fuzz", "120"],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0", "NUMBA_CACHE_DIR": str(cache)},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert fuzz.returncode == 0, fuzz.stderr
    bad_rows = dict(line.split() for line in fuzz.stdout.splitlines())
    assert all(int(bad_rows[kind]) > 50 for kind in WRITERS if kind != "parquet")
