"""The process behind `ps_trainer.train`. The config comes over a socket, since it may hold secrets."""

import socket
import sys

from ps_trainer.config import Config
from ps_trainer.launch.channel import Channel
from ps_trainer.launch.children import describe_error
from ps_trainer.launch.job import run


def main(descriptor: int) -> int:
    caller = Channel(socket.socket(fileno=descriptor))
    caller.socket.set_inheritable(False)
    job = caller.receive(60)
    if job is None:
        return 1
    # A model may live in a module that only the caller can import. Its folders come last, to shadow nothing.
    sys.path += [entry for entry in job["path"] if entry not in sys.path]
    try:
        return run(Config.model_validate(job["config"]))
    except Exception as error:
        failure = describe_error(error, "the job's supervisor")
        caller.send("failed", **failure)
        return failure["status"]


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
