"""The learning rates of a pass, and what is frozen in it."""

from fnmatch import fnmatchcase

import numpy as np

from ps_trainer.config import Config
from ps_trainer.errors import UserError
from ps_trainer.models.dense import DenseState
from ps_trainer.spec import PAIR_TABLE
from ps_trainer.wire.messages import Rates


def rates_of(config: Config, phase: str, trainable: np.ndarray, factor: float) -> Rates:
    """`config` is that of the pass's stage, and `factor` multiplies all its rates."""
    tables = {name: (_table_rates(each) * factor).astype(np.float32) for name, each in config.phases.items()}
    dense = config.phases[phase].train.optimizer.lr * factor
    return Rates(dense, tables[phase], trainable, np.any(list(tables.values()), axis=0))


def _table_rates(config: Config) -> np.ndarray:
    is_frozen = [any(fnmatchcase(name, each) for each in config.train.freeze) for name in config.tables]
    return np.where(is_frozen, 0, [each.optimizer.lr or 0 for each in config.tables.values()])


def check_freeze(config: Config, dense: DenseState) -> None:
    """Refuses a pattern that matches nothing, since a typo would train what was meant to be frozen."""
    names = [*(name for name in config.tables if name != PAIR_TABLE), *dense.state_dict()]
    places = {"train.freeze": config.train.freeze}
    places |= {f"{place}.freeze": each.freeze or () for place, each in config.overrides.items()}
    for key, patterns in places.items():
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise UserError(
                    f'{key}: "{pattern}" matches no table or parameter; there are {", ".join(names)}'
                )
