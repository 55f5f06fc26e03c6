"""What the ZeroMQ transport adds to the rules for all: whom it lets in, and what a stranger can see."""

import gc
import os
import socket
import threading
from contextlib import suppress

import numpy as np
import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from ps_trainer.wire.addresses import with_port
from ps_trainer.wire.codec import decode, encode
from ps_trainer.wire.messages import Hello
from ps_trainer.wire.secret import Secret
from ps_trainer.wire.transport import TransportError
from ps_trainer.wire.zeromq.curve import Curve
from ps_trainer.wire.zeromq.transport import ZeroMq
from tests.waiting import wait_until
from tests.wire.peers import SECRET, TIMEOUT, with_pair

PLAIN, CLOSED = "zmq", "zmq, secret, IPv6"


def own_port():
    return next(each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN")


def dealer(pair, prepare=lambda _: None):
    """A socket that is connected to rank 0, and the event with which its handshake ended."""
    client = zmq.Context.instance().socket(zmq.DEALER)
    client.ipv6, client.linger = ":" in pair.host, 0
    prepare(client)
    monitor = client.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH)
    client.connect(f"tcp://{with_port(pair.host, own_port())}")
    return client, recv_monitor_message(monitor)["event"]


def strangers_are_refused(pair):
    port = own_port()
    for secret in (None, Secret(b"b" * 32)):
        with pytest.raises(TransportError, match="closed or refused the connection"):
            ZeroMq(1, TIMEOUT, pair.host, secret=secret).join(1, pair.host, port, 2)
    assert pair.call("call back").answer().pid == os.getpid()


def the_servers_public_key_alone_admits_nobody(pair):
    curve = Curve(zmq.Context(), SECRET)

    def with_another_key(client):
        curve.prepare_to_connect(client)
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()

    refused, admitted = dealer(pair, with_another_key), dealer(pair, curve.prepare_to_connect)
    assert (refused[1], admitted[1]) == (zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_SUCCEEDED)


def frames_of_any_kind_do_no_harm(pair):
    client, _ = dealer(pair)
    for frames in ([b""], [b"short"], [b"several", b"", b"frames"]):
        client.send_multipart(frames)
    client.send(encode(Hello(), pair.generation))
    assert decode(np.frombuffer(client.recv(), np.uint8))[0].pid == os.getpid()


def old_generations_leave_nothing_open(pair):
    def held():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    pair.call("call back").answer()
    before, waiting = held(), pair.call("answer later")
    for _ in range(10):
        pair.join()
        pair.call(Hello()).answer()
    wait_until(lambda: all(np.less_equal(held(), before)), "the old sockets and threads are gone", TIMEOUT)
    with pytest.raises(TransportError):
        waiting.answer()


def a_rank_that_does_not_come_fails_the_join(pair):
    alone = ZeroMq(0, 0.05, pair.host)
    with pytest.raises(TransportError, match=r"2 of 3 processes did not join within 0\.05 seconds"):
        alone.join(1, pair.host, alone.listen(pair.host), 3)


@pytest.mark.parametrize(
    ("rule", "kind"),
    [
        (strangers_are_refused, CLOSED),
        (the_servers_public_key_alone_admits_nobody, CLOSED),
        (frames_of_any_kind_do_no_harm, PLAIN),
        (old_generations_leave_nothing_open, CLOSED),
        (a_rank_that_does_not_come_fails_the_join, PLAIN),
    ],
)
def test_zeromq(rule, kind, tmp_path):
    with_pair(rule, kind, tmp_path)


def overhear(secret):
    """What passes through a relay between two ranks while they join, and tell each other their endpoints."""
    lead, other = (ZeroMq(rank, TIMEOUT, "127.0.0.1", secret=secret) for rank in (0, 1))
    port, heard = lead.listen("127.0.0.1"), []

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                heard.append(data)
                target.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as relay:
        joins = (lead, port), (other, relay.getsockname()[1])
        threads = [threading.Thread(target=each.join, args=(1, "127.0.0.1", at, 2)) for each, at in joins]
        for thread in threads:
            thread.start()
        ends = relay.accept()[0], socket.create_connection(("127.0.0.1", port))
        for source, target in (ends, ends[::-1]):
            threading.Thread(target=copy, args=(source, target), daemon=True).start()
        for thread in threads:
            thread.join()
    return b"".join(heard)


def only_a_secret_hides_the_traffic(_):
    assert b"tcp://127.0.0.1" in overhear(None)
    assert b"tcp://127.0.0.1" not in overhear(SECRET)


def test_only_a_secret_hides_the_traffic(tmp_path):
    with_pair(only_a_secret_hides_the_traffic, "in process", tmp_path)
