"""A real HDFS of one data node on loopback, and the fixture `hdfs`: a fresh folder on it."""

import secrets
import subprocess
from contextlib import ExitStack

import pytest

from ps_trainer.storage import open_url
from tests.servers import TOOLS, Place, free_ports, running
from tests.waiting import wait_until

_NODES = "org.apache.hadoop.hdfs.server"
_LOGGING = """log4j.rootLogger=WARN,console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.layout=org.apache.log4j.SimpleLayout
"""


@pytest.fixture(scope="session")
def hdfs_server(tmp_path_factory):
    java, jars = TOOLS / "hdfs/bin/java", next(TOOLS.glob("hdfs/**/pyspark/jars"), None)
    if not jars:
        pytest.skip("no HDFS under .tools/; run .ci/install-hdfs")
    folder = tmp_path_factory.mktemp("hdfs")
    port, *others = free_ports(5)
    addresses = ["namenode.http-address", "datanode.address", "datanode.http.address", "datanode.ipc.address"]
    settings = {f"dfs.{key}": f"127.0.0.1:{each}" for key, each in zip(addresses, others, strict=True)} | {
        "fs.defaultFS": f"hdfs://127.0.0.1:{port}",
        "hadoop.tmp.dir": folder,
        "dfs.replication": 1,
        "dfs.webhdfs.enabled": "false",
        "dfs.datanode.hostname": "127.0.0.1",
        "dfs.namenode.datanode.registration.ip-hostname-check": "false",
    }
    rows = (
        f"<property><name>{key}</name><value>{value}</value></property>" for key, value in settings.items()
    )
    (folder / "core-site.xml").write_text(xml := f"<configuration>{''.join(rows)}</configuration>")
    (folder / "hdfs-site.xml").write_text(xml)
    (folder / "log4j.properties").write_text(_LOGGING)
    for pages in ("hdfs", "datanode", "static"):  # The nodes insist on web pages, which the jars lack.
        (folder / "webapps" / pages).mkdir(parents=True)
    run = [java, "-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-cp", f"{folder}:{jars}/*"]
    subprocess.run([*run, f"{_NODES}.namenode.NameNode", "-format"], check=True, capture_output=True)
    with ExitStack() as stack:
        stack.enter_context(running([*run, f"{_NODES}.namenode.NameNode"], folder / "name-node.log", port))
        stack.enter_context(
            running([*run, f"{_NODES}.datanode.DataNode"], folder / "data-node.log", others[1])
        )
        url = settings["fs.defaultFS"]
        wait_until(lambda: _takes_writes(url), "the data node has joined")
        yield url


@pytest.fixture
def hdfs(hdfs_server):
    return Place(f"{hdfs_server}/test-{secrets.token_hex(6)}", {})


def _takes_writes(url):
    fs, _ = open_url(url)
    try:
        fs.pipe_file(f"/{secrets.token_hex(6)}", b"data")
    except Exception:
        return False
    return True
