"""A cached kernel is compiled again when anything that it uses has changed, and only then."""

import ast
import os
import subprocess
import sys

PACKAGES = "ps_trainer", "server", "worker", "passes"
FILES = {
    "__init__.py": "",
    "constants.py": "BASE = 1\nSTEP = 5\n",
    "derived.py": "from sample.constants import BASE\nOFFSET = 10 * BASE\n",
    "shared.py": "from ps_trainer.kernels import inlined\n@inlined\ndef scaled(x): return 2 * x\n",
    "main.py": """
from ps_trainer.kernels import allocating_kernel, kernel
from sample import shared
from sample.constants import STEP
from sample.derived import OFFSET

@kernel
def with_constant(x): return x + OFFSET

@allocating_kernel
def with_function(x): return shared.scaled(x)

@kernel
def unaffected(x): return x + STEP

for each in with_constant, with_function, unaffected:
    print(each(1), "cached" if each.stats.cache_hits else "compiled")
""",
}


def test_a_change_in_another_file_renews_the_kernels_that_use_it_and_no_others(tmp_path, request):
    package = tmp_path / "sample"
    package.mkdir()
    for name, source in FILES.items():
        (package / name).write_text(source)

    def run():
        env = os.environ | {"PYTHONPATH": str(request.config.rootpath), "NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-B", "-c", "import sample.main"]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).splitlines()

    assert run() == ["11 compiled", "2 compiled", "6 compiled"]
    (package / "constants.py").write_text(FILES["constants.py"].replace("BASE = 1", "BASE = 3"))
    (package / "shared.py").write_text(FILES["shared.py"].replace("2 * x", "7 * x"))
    assert run() == ["31 compiled", "7 compiled", "6 cached"]


def test_no_other_module_compiles_with_numba_itself(request):
    compilers = {"jit", "njit", "vectorize", "guvectorize", "cfunc", "jitclass"}
    root, found = request.config.rootpath, []
    for path in (each for package in PACKAGES for each in (root / package).rglob("*.py")):
        if "numba" in (source := path.read_text()):
            nodes = ast.walk(ast.parse(source))
            if compilers & {getattr(node, "attr", None) or getattr(node, "name", None) for node in nodes}:
                found.append(str(path.relative_to(root)))
    assert found == ["ps_trainer/kernels.py"]
