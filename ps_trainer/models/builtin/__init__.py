"""The built-in models, by the name that `model.name` takes."""

from torch import nn

from ps_trainer.errors import UserError
from ps_trainer.models.builtin.dcn_v2 import DCNv2
from ps_trainer.models.builtin.deepfm import DeepFM
from ps_trainer.models.builtin.din import DIN
from ps_trainer.models.builtin.dlrm import DLRM
from ps_trainer.models.builtin.esmm import ESMM, check_funnel
from ps_trainer.models.builtin.fm import FactorizationMachine
from ps_trainer.models.builtin.lr import LogisticRegression
from ps_trainer.models.builtin.mmoe import MMoE
from ps_trainer.models.builtin.ple import PLE
from ps_trainer.models.builtin.shared_bottom import SharedBottom
from ps_trainer.models.builtin.two_tower import TwoTower
from ps_trainer.models.builtin.wide_deep import WideDeep
from ps_trainer.spec import LabelSpec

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
_OF_ONE_LABEL = ("lr", "fm", "wide_deep", "deepfm", "dcn_v2", "dlrm", "din")


def check_labels(name: str, labels: tuple[LabelSpec, ...]) -> None:
    """Raises if `name` is a built-in model that cannot predict these labels."""
    if name == "esmm":
        check_funnel(labels)
    elif name in _OF_ONE_LABEL and len(labels) > 1:
        raise UserError(
            f"model.name: {name} predicts one label, but data.label has more; use shared_bottom, mmoe, ple"
        )
