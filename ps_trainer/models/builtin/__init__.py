"""The built-in models, by the name that `model.name` takes."""

from torch import nn

from ps_trainer.models.builtin.dcn_v2 import DCNv2
from ps_trainer.models.builtin.deepfm import DeepFM
from ps_trainer.models.builtin.din import DIN
from ps_trainer.models.builtin.dlrm import DLRM
from ps_trainer.models.builtin.esmm import ESMM
from ps_trainer.models.builtin.fm import FactorizationMachine
from ps_trainer.models.builtin.lr import LogisticRegression
from ps_trainer.models.builtin.mmoe import MMoE
from ps_trainer.models.builtin.ple import PLE
from ps_trainer.models.builtin.shared_bottom import SharedBottom
from ps_trainer.models.builtin.two_tower import TwoTower
from ps_trainer.models.builtin.wide_deep import WideDeep

BUILT_IN: dict[str, type[nn.Module]] = {
    "lr": LogisticRegression,
    "fm": FactorizationMachine,
    "wide_deep": WideDeep,
    "deepfm": DeepFM,
    "dcn_v2": DCNv2,
    "dlrm": DLRM,
    "din": DIN,
    "shared_bottom": SharedBottom,
    "mmoe": MMoE,
    "ple": PLE,
    "esmm": ESMM,
    "two_tower": TwoTower,
}
OF_ANY_LABELS = ("shared_bottom", "mmoe", "ple")
"""`esmm` predicts two labels, and the other models one."""
