"""Two real RPC peers: run as a script, rank 0 starts rank 1 and prints what its calls came to."""

import json
import os
import subprocess
import sys

import psutil
from torch.distributed import rpc

from ps_trainer.errors import Failure, UserError
from ps_trainer.wire import transport
from ps_trainer.wire.messages import GetDense, Hello, IsFinite


def refuse(_):
    raise UserError("a message for the user")


def outcome(call):
    try:
        return call()
    except (Failure, transport.TransportError, RuntimeError) as error:
        return [type(error).__name__, str(error)]


def lead(marker):
    store = transport.host_store("127.0.0.1", 60)
    peer = subprocess.Popen([sys.executable, __file__, "follow", str(store.port)], stdin=subprocess.PIPE)
    transport.join(0, 2, "127.0.0.1", store.port, 60)
    seen = {
        "peer": transport.Call(1, Hello()).answer().pid == peer.pid,
        "refusal": outcome(transport.Call(1, IsFinite()).answer),
        "bug": outcome(transport.Call(1, GetDense()).answer),
        "function": outcome(lambda: rpc.rpc_sync(1, os.mkdir, (marker,), timeout=30)),
        "listening": sorted({c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}),
    }
    peer.kill()
    peer.wait()
    seen["dead"] = outcome(lambda: transport.Call(1, Hello()).answer())
    print(json.dumps(seen), flush=True)


def follow(port):
    transport.serve({IsFinite: refuse, GetDense: lambda _: 1 / 0})
    transport.join(1, 2, "127.0.0.1", int(port), 60)
    sys.stdin.read()


if __name__ == "__main__":
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    {"lead": lead, "follow": follow}[sys.argv[1]](sys.argv[2])
    os._exit(0)
