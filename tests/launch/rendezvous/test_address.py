import socket

from tests.launch.stage import TRUSTED, free_port
from tests.waiting import wait_until


def test_ranks_meet_after_a_restart_by_torchrun_although_their_hosts_count_restarts_differently(stage):
    from torch.distributed import TCPStore

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        agent = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=server.detach())
    # The last attempt has left its address, at which nobody listens any more.
    agent.set("ps-trainer/address", f'{{"host": "127.0.0.1", "port": {free_port()}, "token": "old"}}')
    torchrun = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    torchrun |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    stage.cue("server-0", "finish")
    second = stage.act(TRUSTED, RANK="1", TORCHELASTIC_RESTART_COUNT="0", **torchrun)
    wait_until(lambda: sum(second.cpu_times()[2:4]), "a fork of rank 1 has read the old address")
    first = stage.act(TRUSTED, RANK="0", TORCHELASTIC_RESTART_COUNT="1", **torchrun)
    assert [stage.outcome(first), stage.outcome(second)] == [(0, "")] * 2
