from dataclasses import replace

from passes.commit import records, resume
from passes.state import TrainerState
from ps_trainer.clock import MINUTES_PER_DAY, Pass
from ps_trainer.config import Config
from ps_trainer.store.record import Record, Ref, Skip

CONFIG = Config.model_validate(
    {
        "output": "output",
        "passes": {"days": "20240101+", "full_checkpoint_every": 5},
        "retention": {"days": 2, "checkpoints": 2},
        "data": {"path": "data/%Y%m%d/%H", "label": "click", "sparse": ["user"]},
    }
)
SKIPPED = Record(skips=(Skip(60, 120, "bad", 0.5),))


def hour(number):
    return Pass(60 * number, 60 * number + 60, 60)


def test_the_rate_is_cut_once_at_the_pass_that_is_left_out():
    assert [resume.rate_cut(SKIPPED, hour(number)) for number in range(3)] == [1, 0.5, 1]
    assert [resume.rate_cut(SKIPPED, Pass(start, start + 30, 30)) for start in (60, 90)] == [1, 0.5]


def test_a_skip_is_kept_while_a_retained_checkpoint_may_lie_before_it():
    def kept(record, days):
        state = TrainerState(None, None, None, None, finished=hour(days * MINUTES_PER_DAY // 60))
        return bool(records.after_passes(record, state, CONFIG).skips)

    assert kept(SKIPPED, 12)
    assert not kept(SKIPPED, 14)
    assert kept(replace(SKIPPED, best=Ref("checkpoints/first", "", hour(0), None)), 900)
