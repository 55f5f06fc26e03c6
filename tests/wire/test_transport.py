"""What every transport does, whatever moves its packets."""

import os
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from ps_trainer.errors import DamageError, Failure, UserError
from ps_trainer.wire.codec import decode, encode
from ps_trainer.wire.messages import Hello
from ps_trainer.wire.transport import TransportError
from tests.wire.peers import BETWEEN_PROCESSES, KINDS, with_pair


def send_packet(pair, packet):
    reply = Future()
    pair.transport._send(1, packet, None, reply)
    return decode(reply.result())[0]


def calls_go_both_ways(pair):
    assert pair.call(Hello()).answer().pid == pair.pid
    assert pair.call("call back").answer().pid == os.getpid()


def each_of_many_calls_from_several_threads_gets_its_own_answer(pair):
    def exchange(seed):
        rng = np.random.default_rng(seed)
        arrays = [rng.random(size) for size in (0, 1, 3, 500, 20_000, 200_000, *rng.integers(0, 99, 100))]
        for array, call in zip(arrays, [pair.call(array) for array in arrays], strict=True):
            answer = call.answer()
            assert np.array_equal(answer, array) and answer.flags.carray

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(exchange, range(4)))


def more_handlers_than_threads_may_answer_later(pair):
    calls, done = [pair.call("answer later") for _ in range(20)], Future()
    calls[0].when_done(done.set_result)
    pair.call(Hello()).answer()
    assert not done.done()
    pair.call("answer now").answer()
    assert [call.answer() for call in calls] == [7] * 20
    assert done.result() is calls[0]


def a_handler_that_blocks_holds_up_no_other(pair):
    with ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(lambda _: pair.call("meet").answer(), range(3))) == [0, 1, 2]


def an_error_for_users_keeps_its_type_and_a_bug_its_traceback(pair):
    for kind in (UserError, DamageError, Failure):
        with pytest.raises(Failure, match=r"^a message$") as caught:
            pair.call(kind.__name__).answer()
        assert type(caught.value) is kind
    for request, error in (("divide", "ZeroDivisionError"), ("answer nonsense", "is no message")):
        with pytest.raises(Failure, match=f"(?s)Traceback.*{error}"):
            pair.call(request).answer()


def a_packet_that_is_no_message_is_refused(pair):
    for size in (8, 100, 300_000):
        noise = np.random.default_rng(size).integers(0, 256, size, np.uint8)
        assert "is no message" in send_packet(pair, noise).message
    assert pair.call(Hello()).answer().pid == pair.pid


def a_new_generation_keeps_the_handlers_and_refuses_a_request_of_the_old(pair):
    pair.join()
    waiting = pair.call("answer later")
    assert send_packet(pair, encode("answer now", 1)) == ("TransportError", "generation 1 is over")
    assert not waiting.reply.done()
    assert pair.call(np.ones(1)).answer() == 1


def a_dead_peer_fails_the_calls_under_way_and_later_ones(pair):
    waiting = pair.call("answer later")
    pair.call(Hello()).answer()
    pair.kill()
    with pytest.raises(TransportError):
        waiting.answer()
    with pytest.raises(TransportError):
        pair.call(Hello()).answer()


def a_call_may_time_out(pair):
    with pytest.raises(TransportError):
        pair.call("answer later", timeout=0.05).answer()
    assert pair.call("answer now").answer() is None


def ports_are_open_only_at_the_given_address(pair):
    for pid in (os.getpid(), pair.pid):
        addresses = {
            each.laddr.ip for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"
        }
        assert addresses == {pair.host} - {None}


ONE_OF_EACH_CLASS = ["in process", "rpc", "zmq"]
"""For the rules that no kind of socket, and no encryption, has a bearing on."""
RULES = {
    calls_go_both_ways: KINDS,
    each_of_many_calls_from_several_threads_gets_its_own_answer: KINDS,
    a_new_generation_keeps_the_handlers_and_refuses_a_request_of_the_old: KINDS,
    more_handlers_than_threads_may_answer_later: ONE_OF_EACH_CLASS,
    a_handler_that_blocks_holds_up_no_other: ONE_OF_EACH_CLASS,
    an_error_for_users_keeps_its_type_and_a_bug_its_traceback: ONE_OF_EACH_CLASS,
    a_packet_that_is_no_message_is_refused: ONE_OF_EACH_CLASS,
    a_call_may_time_out: ["rpc", "zmq"],
    a_dead_peer_fails_the_calls_under_way_and_later_ones: BETWEEN_PROCESSES,
    ports_are_open_only_at_the_given_address: BETWEEN_PROCESSES,
}


@pytest.mark.parametrize(("rule", "kind"), [(rule, kind) for rule, kinds in RULES.items() for kind in kinds])
def test_every_transport(rule, kind, tmp_path):
    with_pair(rule, kind, tmp_path)
