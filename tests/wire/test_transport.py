"""What every transport does, whatever moves its packets."""

from concurrent.futures import Future

import pytest

from ps_trainer.errors import DamageError, Failure, UserError
from ps_trainer.wire.in_process import InProcess
from ps_trainer.wire.messages import IsFinite
from ps_trainer.wire.transport import TransportError


def pair(handler):
    peers = {}
    caller, peer = InProcess(0, peers), InProcess(1, peers)
    peer.serve({IsFinite: handler})
    return caller, peer


def test_a_handler_may_answer_later():
    future, done = Future(), []
    call = pair(lambda _: future)[0].call(1, IsFinite())
    call.when_done(done.append)
    assert not done
    future.set_result(7)
    assert done == [call]
    assert call.answer() == 7


@pytest.mark.parametrize("kind", [UserError, DamageError, Failure])
def test_an_error_for_users_keeps_its_type_and_message(kind):
    future = Future()
    future.set_exception(kind("a message"))
    with pytest.raises(Failure, match=r"^a message$") as caught:
        pair(lambda _: future)[0].call(1, IsFinite()).answer()
    assert type(caught.value) is kind


def test_a_bug_arrives_with_its_traceback():
    with pytest.raises(Failure, match=r"(?s)Traceback.*ZeroDivisionError"):
        pair(lambda _: 1 / 0)[0].call(1, IsFinite()).answer()


def test_a_request_of_another_generation_is_not_handled():
    handled = []
    caller, peer = pair(handled.append)
    caller.join(1, "", 0, 2)
    peer.join(2, "", 0, 2)
    with pytest.raises(TransportError, match="generation 1 is over"):
        caller.call(1, IsFinite()).answer()
    assert not handled
    caller.join(2, "", 0, 2)
    caller.call(1, IsFinite()).answer()
    assert handled
