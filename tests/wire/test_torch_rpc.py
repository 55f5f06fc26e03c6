import json
import operator
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed


@pytest.mark.parametrize(
    "name",
    [
        "autograd._init",
        "rpc.TensorPipeAgent",
        "rpc.api._init_rpc_states",
        "rpc.api._is_current_rpc_agent_set",
        "rpc.internal._unpickler",
        "rpc.internal._internal_rpc_pickler._dispatch_table",
        "rpc.internal._internal_rpc_pickler._tensor_reducer",
        "rpc.internal._InternalRPCPickler._tensor_receiver",
    ],
)
def test_torch_still_has_the_private_name_that_the_transport_uses(name):
    assert operator.attrgetter(name)(torch.distributed) is not None


def test_calls_between_real_processes(tmp_path):
    command = [sys.executable, Path(__file__).with_name("peers.py"), tmp_path / "made"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seen = json.loads(done.stdout)
    assert seen["peer"]
    assert seen["refusal"] == ["UserError", "a message for the user"]
    assert seen["bug"][0] == "Failure"
    assert "ZeroDivisionError" in seen["bug"][1]
    assert "mkdir is not allowed" in seen["function"][1]
    assert not (tmp_path / "made").exists()
    assert seen["listening"] == ["127.0.0.1"]
    assert seen["dead"][0] == "TransportError"
