"""A real S3 server on loopback, and the fixture `s3`: a fresh bucket on it."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from ps_trainer.storage import open_url
from tests.servers import TOOLS, Place, free_ports, running

KEY, SECRET = "test-access-key", "test-secret-Zq81xv"
_PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Bucket(Place):
    @property
    def environment(self) -> dict[str, str]:
        """For commands that take no config, such as `status` and `verify`."""
        return {"FSSPEC_S3": json.dumps(self.options), "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[str, Any]]:
    with running_s3(tmp_path_factory.mktemp("s3")) as options:
        yield options


@contextmanager
def running_s3(folder: Path) -> Iterator[dict[str, Any]]:
    """Starts the server, and gives its storage options."""
    weed = shutil.which("weed") or shutil.which("weed", path=TOOLS / "s3/bin")
    if not weed:
        pytest.skip("no S3 server: SeaweedFS's `weed` is not on PATH or under .tools/; run .ci/install-s3")
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    options = {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{ports['-s3.port']}",
        "client_kwargs": {"region_name": "us-east-1"},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1", prepend=",")
        try:
            with running(_command(weed, folder, ports), folder / "log", ports["-s3.port"]):
                _wait_until_warm(options)
                yield options
        finally:
            for port in ports.values():  # No flag moves these sockets.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    leftover.unlink()


@pytest.fixture
def s3(s3_server: dict[str, Any]) -> Iterator[Bucket]:
    bucket = Bucket(f"s3://test-{secrets.token_hex(6)}", s3_server)
    fs, name = open_url(*bucket)
    fs.mkdir(name)
    yield bucket
    fs.call_s3("delete_bucket", Bucket=name)  # Each bucket takes some of the server's few volumes.


def _command(weed: str, folder: Path, ports: dict[str, int]) -> list[str]:
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "users.json").write_text(json.dumps({"identities": [identity]}))
    # By default each bucket would take seven volumes.
    (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
    return [
        *(weed, f"-logdir={folder}", "server", f"-dir={folder}", "-s3", "-s3.config=users.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-master.peers=none"),
        *("-volume.max=100", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"),
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]


def _wait_until_warm(options: dict[str, Any]) -> None:
    """For its first 15 seconds the server holds every write but the first. No test should meet that."""
    fs, bucket = open_url("s3://warm-up", options)
    fs.mkdir(bucket)
    for name in ("first", "second"):
        fs.pipe_file(f"{bucket}/{name}", b"data")
