"""The process that `ps_trainer.train` starts. The config comes over a socket, since it may hold secrets."""

import socket
import sys

from ps_trainer import variables
from ps_trainer.config import Config
from ps_trainer.launch.channel import Channel, Termination
from ps_trainer.launch.completion import completed
from ps_trainer.launch.interpreter import JobRequest
from ps_trainer.launch.job import run


def main(descriptor: int) -> int:
    caller = Channel(socket.socket(fileno=descriptor))
    caller.socket.set_inheritable(False)
    request = caller.receive(60)
    if not isinstance(request, JobRequest):
        return 1
    # A model may live in a module that only the caller can import. Its paths go last, to shadow nothing.
    sys.path += [entry for entry in request.sys_path if entry not in sys.path]
    variables.url_parts.update(request.url_parts)
    try:
        return run(completed(Config.model_validate(request.config)))
    except Exception as error:
        ending = Termination.of(error, "the job's supervisor")
        caller.send(ending)
        return ending.status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
