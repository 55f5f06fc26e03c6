"""The built-in models, by the name that `model.name` takes."""

from torch import nn

from ps_trainer.models.builtin.wide_deep import WideDeep

BUILT_IN: dict[str, type[nn.Module]] = {
    "wide_deep": WideDeep,
}
