"""The learning rates of a pass, and what is frozen in it."""

from fnmatch import fnmatchcase

import numpy as np

from ps_trainer.config import Config
from ps_trainer.errors import UserError
from ps_trainer.models.dense import DenseState
from ps_trainer.wire.messages import Rates


def rates_of(config: Config, trainable: np.ndarray, factor: float) -> Rates:
    """`config` is that of the pass's stage, and `factor` multiplies all its rates."""
    freeze = config.train.freeze
    tables = [
        0.0
        if any(fnmatchcase(name, pattern) for pattern in freeze)
        else (settings.optimizer.lr or 0.0) * factor
        for name, settings in config.tables.items()
    ]
    return Rates(config.train.optimizer.lr * factor, np.array(tables, np.float32), trainable)


def check_freeze(config: Config, dense: DenseState) -> None:
    """Refuses a pattern that matches nothing, since a typo would train what was meant to be frozen."""
    names = [*config.tables, *dense.state_dict()]
    places = {"train.freeze": config.train.freeze}
    places |= {f"stages[{number}].freeze": stage.freeze or () for number, stage in enumerate(config.stages)}
    for key, patterns in places.items():
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise UserError(
                    f'{key}: "{pattern}" matches no table or parameter; there are {", ".join(names)}'
                )
