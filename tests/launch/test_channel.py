import math
import socket

import pytest

from ps_trainer.errors import UserError
from ps_trainer.launch.channel import Channel, Done, Termination, broadcast
from ps_trainer.launch.interpreter import JobRequest


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    with near, far:
        yield Channel(near), Channel(far)


def test_messages_arrive_whole_and_as_their_own_class(ends):
    odd_name = "part-\udcff\n.csv"
    sent = [
        Done(),
        Termination.of(UserError(odd_name), "a"),
        JobRequest(config={"a": math.inf}, sys_path=[odd_name], url_parts={}),
    ]
    broadcast(ends[:1], *sent)
    assert [ends[1].receive(0) for _ in range(4)] == [*sent, None]
    assert not ends[1].closed


@pytest.mark.parametrize(
    "line",
    [
        b"\xff",
        b"[1]",
        b"{}",
        b'{"kind": []}',
        b'{"kind": "Other"}',
        b'{"kind": "Termination", "status": "x"}',
    ],
)
def test_a_line_that_is_no_message_breaks_the_connection_and_keeps_those_before_it(ends, line):
    ends[0].socket.sendall(b'{"kind": "Done"}\n' + line + b"\n")
    assert (ends[1].receive(60), ends[1].receive(60), ends[1].closed) == (Done(), None, True)
