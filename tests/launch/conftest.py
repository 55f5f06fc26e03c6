import subprocess

import pytest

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
