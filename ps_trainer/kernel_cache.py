"""Finds a folder for Numba's cache. Without a writable one, Numba refuses to import a cached kernel."""

import os


def user_cache() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def ensure_kernel_cache() -> None:
    """Picks a temporary folder if Numba can write neither to the package nor to the user's cache."""
    if "NUMBA_CACHE_DIR" in os.environ or any(map(_is_writable, (os.path.dirname(__file__), user_cache()))):
        return
    import tempfile

    folder = os.path.join(tempfile.gettempdir(), f"ps-trainer-kernels-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    found = os.lstat(folder)
    is_private = found.st_uid == os.getuid() and not found.st_mode & 0o077  # cached kernels are code
    os.environ["NUMBA_CACHE_DIR"] = folder if is_private else tempfile.mkdtemp(prefix="ps-trainer-kernels-")


def _is_writable(folder: str) -> bool:
    """Whether the folder can be written to, or can be created."""
    folder = os.path.abspath(folder)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.access(folder, os.W_OK)
