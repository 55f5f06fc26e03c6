"""Two real RPC peers: run as a script, rank 0 starts rank 1 and prints what its calls came to."""

import json
import os
import signal
import sys

import psutil
from torch.distributed import rpc

from ps_trainer.errors import Failure, UserError
from ps_trainer.wire.messages import GetDense, Hello, IsFinite
from ps_trainer.wire.torch_rpc import TorchRpc
from ps_trainer.wire.transport import TransportError


def refuse(_):
    raise UserError("a message for the user")


def outcome(call):
    try:
        return call()
    except (Failure, TransportError, RuntimeError) as error:
        return [type(error).__name__, str(error)]


def lead(marker):
    ports, port_to_peer = os.pipe()
    if not (peer := os.fork()):  # before RPC starts, and cheaper than importing torch again
        follow(int(os.read(ports, 10)))
    transport = TorchRpc(0, 60)
    port = transport.listen("127.0.0.1")
    os.write(port_to_peer, b"%d" % port)
    transport.join(1, "127.0.0.1", port, 2)
    seen = {
        "peer": transport.call(1, Hello()).answer().pid == peer,
        "refusal": outcome(transport.call(1, IsFinite()).answer),
        "bug": outcome(transport.call(1, GetDense()).answer),
        "function": outcome(lambda: rpc.rpc_sync(1, os.mkdir, (marker,), timeout=30)),
        "listening": sorted({c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}),
    }
    os.kill(peer, signal.SIGKILL)
    os.waitpid(peer, 0)
    seen["dead"] = outcome(lambda: transport.call(1, Hello()).answer())
    print(json.dumps(seen), flush=True)


def follow(port):
    transport = TorchRpc(1, 60)
    transport.serve({IsFinite: refuse, GetDense: lambda _: 1 / 0})
    transport.join(1, "127.0.0.1", port, 2)
    signal.alarm(120)  # in case the lead fails before it kills this process
    signal.pause()


if __name__ == "__main__":
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    lead(sys.argv[1])
    os._exit(0)
