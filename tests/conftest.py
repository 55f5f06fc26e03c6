import os
import signal

import fsspec
import pytest

from tests.azurite import azure, azure_server  # noqa: F401
from tests.broker import broker, topic  # noqa: F401
from tests.hdfs import hdfs, hdfs_server  # noqa: F401
from tests.s3 import s3, s3_server  # noqa: F401

# A shell makes its background commands ignore Ctrl-C, and the processes of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A job's processes have one thread for arithmetic. With more, a job in this process rounds otherwise.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # as the supervisor of a real job on one host sets it

STORE_SERVERS = ("s3", "hdfs", "azure")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The tests of real stores go first, so that one xdist worker gets them and starts each server once."""

    def needs_server(item):
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return any(
            each in STORE_SERVERS for each in (*item.fixturenames, *parameters) if isinstance(each, str)
        )

    items.sort(key=needs_server, reverse=True)


@pytest.fixture(autouse=True)
def _no_cached_clients():
    """A fork drops fsspec's cached clients, and some then wait for a thread that it does not have."""
    yield
    for filesystem in fsspec.registry.values():
        filesystem.clear_instance_cache()


@pytest.fixture(autouse=True)
def _no_remembered_secrets(monkeypatch):
    """A process masks each variable that it has read, which would change the messages of later tests."""
    monkeypatch.setattr("ps_trainer.variables._read", {})


@pytest.fixture
def sites(tmp_path):
    """Makes folders to run jobs in. They draw the same data when they are asked for the same files.

    Their jobs trace no model, unless the test sets `traces`.
    """
    from tests.jobs.harness import Site

    made = []

    def make():
        made.append(Site(tmp_path / f"site-{len(made)}", traces=False))
        return made[-1]

    yield make
    for site in made:
        site.close()


@pytest.fixture
def without_prior(monkeypatch):
    """For a comparison with plain torch: a new model's logits get no offset in this process."""
    monkeypatch.setattr("ps_trainer.models.objectives.base.Objective.has_prior", False)


@pytest.fixture
def site(sites):
    return sites()
