import subprocess
from contextlib import ExitStack

import pytest

from tests.launch.network import Network, can_make_hosts
from tests.launch.stage import ACTOR, ActorServer, Stage


@pytest.fixture(scope="session")
def actor_server():
    with subprocess.Popen(ACTOR, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield ActorServer(process)


@pytest.fixture
def stage(tmp_path, actor_server):
    stage = Stage(tmp_path, actor_server)
    yield stage
    stage.clear()


@pytest.fixture
def network(stage):
    if not can_make_hosts():
        pytest.skip("needs unshare, nsenter, ip, and the right to make network namespaces")
    with ExitStack() as stack:
        yield Network(stage.folder, stack)
