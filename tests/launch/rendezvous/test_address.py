import socket

from ps_trainer.launch.rendezvous.address import _ask_torchrun
from ps_trainer.launch.rendezvous.placement import Placement


def test_after_a_restart_by_torchrun_the_ranks_get_the_new_address(monkeypatch):
    from torch.distributed import TCPStore

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=server.detach())
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port))
    keys = []
    for attempt in "01":
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", attempt)
        with socket.socket() as listener:
            first, second = (
                _ask_torchrun(None, Placement("torchrun", rank, 2, one_host=True), listener)
                for rank in (0, 1)
            )
            assert first == second and (second.host, second.port) == listener.getsockname()
        keys.append(store.num_keys())
    assert keys[1] == keys[0] + 1  # a rank that comes before rank 0 finds no address of the last attempt
