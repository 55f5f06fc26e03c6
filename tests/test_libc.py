import errno
import os
import pickle

import numpy as np
import pytest

from ps_trainer.launch.rendezvous.tls import _context
from ps_trainer.libc import memory_file, system_call
from ps_trainer.table.system.memory import SharedPages
from ps_trainer.wire.secret import Secret


def test_tables_are_shared_and_tls_gets_its_key_on_a_python_like_condas(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    pages = SharedPages(8)
    mapped = pickle.loads(pickle.dumps(pages))
    pages.view(np.int64, 1)[0] = 7
    assert mapped.view(np.int64, 1)[0] == 7
    assert _context(Secret(b"a" * 32), True).cert_store_stats()["x509"] == 1


def test_a_program_that_is_started_inherits_no_memory_file():
    with open(memory_file("test"), "wb") as file:
        assert not os.get_inheritable(file.fileno())


def test_a_call_that_fails_raises_its_error():
    with pytest.raises(OSError) as raised:
        system_call("close", -1)
    assert raised.value.errno == errno.EBADF
