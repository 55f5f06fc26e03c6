from passes.inputs.partitions import Arrival
from passes.inputs.plan import plan_pass
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.files import DataFile


def test_the_digest_of_a_plan_is_the_one_that_format_1_stored():
    """Otherwise an upgrade would throw away the provisional checkpoint of a pass under way."""
    data = {"path": "/d/%Y%m%d/%H", "label": "y", "dense": ["x"], "sparse": ["a"]}
    config = Config(output="out", passes={"days": "20240101+1"}, data=data)
    plan = plan_pass(
        config, Pass(60, 120, 60), Arrival([DataFile("/d/a.csv", 1000, 5.5)], [], {"/d/a.csv": data["path"]})
    )
    assert plan.digest() == "9d197c248bfb265f"
