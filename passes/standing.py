"""What the pass loop remembers from pass to pass, and how a checkpoint stores it beside the weights."""

from dataclasses import dataclass, field
from typing import Any

from passes import guard
from passes.ledger import Ledger, new_tally
from passes.net import Arrays
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.metrics.tally import Tally


@dataclass
class Unfinished:
    """A pass that is under way."""

    ledger: Ledger
    pin: str = ""  # of its plan, once it is checkpointed
    before: dict[str, Any] | None = None  # metrics under the pass's starting weights
    prediction_files: int = 0


@dataclass
class Standing:
    day_tally: Tally
    day: str = ""
    steps: int = 0
    lr_factor: float = 1.0  # what the guard's rollbacks have left of the learning rates
    memory: guard.Memory = field(default_factory=guard.Memory)
    best_holdout: dict[str, Any] | None = None
    passes_since_best: int = 0
    unfinished: Unfinished | None = None

    def add_to_day(self, config: Config, pass_: Pass, tally: Tally) -> None:
        if self.day != pass_.day:
            self.day, self.day_tally = pass_.day, new_tally(config)
        if tally.rows:
            self.day_tally.merge(tally)

    def store(self) -> tuple[dict[str, Any], Arrays]:
        state: dict[str, Any] = {
            "day": self.day,
            "steps": self.steps,
            "lr_factor": self.lr_factor,
            "guard": self.memory._asdict(),
            "best_holdout": self.best_holdout,
            "passes_since_best": self.passes_since_best,
            "unfinished": None,
        }
        arrays = _prefixed("day/", self.day_tally)
        if unfinished := self.unfinished:
            state["unfinished"] = {**vars(unfinished), "ledger": unfinished.ledger.to_json()}
            arrays |= _prefixed("pass/", unfinished.ledger.tally)
        return state, arrays

    @classmethod
    def load(cls, config: Config, state: dict[str, Any], arrays: Arrays) -> "Standing":
        """Without `arrays`, the tallies start empty."""
        unfinished, memory = state["unfinished"], state["guard"]
        if unfinished:
            ledger = Ledger.from_json(unfinished["ledger"], _tally(config, "pass/", arrays))
            unfinished = Unfinished(**{**unfinished, "ledger": ledger})
        return cls(
            day_tally=_tally(config, "day/", arrays),
            day=state["day"],
            steps=state["steps"],
            lr_factor=state["lr_factor"],
            memory=guard.Memory(**memory | {"recent_aucs": tuple(memory["recent_aucs"])}),
            best_holdout=state["best_holdout"],
            passes_since_best=state["passes_since_best"],
            unfinished=unfinished,
        )


def _prefixed(prefix: str, tally: Tally) -> Arrays:
    return {prefix + name: array for name, array in tally.to_arrays().items()}


def _tally(config: Config, prefix: str, arrays: Arrays) -> Tally:
    tally = new_tally(config)
    if own := {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}:
        tally.load_arrays(own)
    return tally
