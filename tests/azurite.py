"""Azurite, the emulator of Azure's blob store, on loopback, and the fixture `azure`: a fresh container."""

import base64
import os
import secrets

import pytest

from ps_trainer.storage import open_url
from tests.servers import TOOLS, Place, free_ports, running

ACCOUNT, KEY = "tests", base64.b64encode(b"not a real key").decode()


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    """Starts the server once, and gives its storage options."""
    program = TOOLS / "azurite/node_modules/.bin/azurite-blob"
    if not program.exists():
        pytest.skip("no Azurite under .tools/; run .ci/install-azurite")
    folder, (port,) = tmp_path_factory.mktemp("azurite"), free_ports(1)
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    with running(command, folder / "log", port, os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}):
        endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
        yield {"connection_string": f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={endpoint}"}


@pytest.fixture
def azure(azure_server):
    container = Place(f"az://test-{secrets.token_hex(6)}", azure_server)
    fs, name = open_url(*container)
    fs.mkdir(name)
    return container
