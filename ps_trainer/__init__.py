"""Online learning for click and ranking models, on parameter servers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ps_trainer.errors import DamageError, Failure, UserError
from ps_trainer.kernel_cache import ensure_kernel_cache

if TYPE_CHECKING:
    from ps_trainer.config import Config
    from ps_trainer.launch.interpreter import train
    from ps_trainer.monitor.reports.status import status
    from ps_trainer.serving.evaluation import evaluate
    from ps_trainer.serving.predictor import Predictor

__all__ = ["Config", "DamageError", "Failure", "Predictor", "UserError", "evaluate", "status", "train"]

# Loaded on first use: a predictor needs none of the trainer, and `--help` needs neither.
_HOMES = {
    "Config": "config",
    "Predictor": "serving.predictor",
    "evaluate": "serving.evaluation",
    "status": "monitor.reports.status",
    "train": "launch.interpreter",
}

ensure_kernel_cache()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
