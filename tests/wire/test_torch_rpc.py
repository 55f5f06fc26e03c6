import operator
import os

import pytest
import torch.distributed

from tests.wire.peers import with_pair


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


def call_another_function(pair):
    with pytest.raises(RuntimeError, match="mkdir is not allowed"):
        torch.distributed.rpc.rpc_sync(1, os.mkdir, ("made",), timeout=30)


def test_a_peer_runs_no_python_function_but_the_transports_own(tmp_path):
    with_pair(call_another_function, "rpc", tmp_path)
    assert not (tmp_path / "made").exists()
