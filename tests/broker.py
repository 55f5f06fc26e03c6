"""A process that speaks Kafka's protocol on loopback, and the fixture `topic`: a fresh topic on it.

The broker is noida-db, not Apache Kafka. It loses messages when it is killed, so an outage stops it cleanly.
It also hides a committed transaction from a running consumer if the same producer has aborted one before,
and it answers an empty fetch at once, so an idle consumer keeps it busy.
"""

import json
import secrets
import socket
import subprocess
from importlib.resources import files

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from tests.servers import free_ports
from tests.waiting import wait_until


class Broker:
    def __init__(self, folder):
        self._folder, [self._port] = folder, free_ports(1)
        self.address = f"127.0.0.1:{self._port}"
        self.options = {"bootstrap.servers": self.address, "log_level": 0}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def start(self):
        program = files("noida_db") / "noida-db"  # The script of that name would leave it running.
        program.chmod(0o755)
        place = [
            "--host",
            "127.0.0.1",
            "--kafka-port",
            str(self._port),
            "--data-dir",
            self._folder / "broker",
        ]
        with open(self._folder / "log", "a") as log:
            self._process = subprocess.Popen(
                [program, "start", "--only", "kafka", *place], stdout=log, stderr=log
            )
        wait_until(self._listens, "the broker listens")

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def _listens(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


class Topic:
    def __init__(self, broker, name, partitions=2):
        self._broker, self.name, self.url = broker, name, f"kafka://{broker.address}/{name}"
        self._admin = AdminClient(broker.options)
        self.create(partitions)

    def create(self, partitions):
        kept = {"retention.ms": "-1"}  # or else messages with old timestamps are deleted
        self._admin.create_topics([NewTopic(self.name, partitions, config=kept)])[self.name].result()
        self._partitions, self._producer = partitions, Producer(self._broker.options)

    def delete(self):
        self._admin.delete_topics([self.name])[self.name].result()

    def add_partition(self):
        self._partitions += 1
        self._admin.create_partitions([NewPartitions(self.name, self._partitions)])[self.name].result()
        self._producer = Producer(self._broker.options)

    def delete_records(self, partition, before):
        [answer] = self._admin.delete_records([TopicPartition(self.name, partition, before)]).values()
        assert answer.result().low_watermark == before

    def begin_transaction(self):
        producer = Producer(self._broker.options | {"transactional.id": secrets.token_hex(4)})
        producer.init_transactions()
        producer.begin_transaction()
        return producer

    def send(self, values, time=0, partition=None, producer=None):
        """Dictionaries go as JSON. The default time is now, and by default the partitions take turns."""
        producer = self._producer if producer is None else producer
        for number, value in enumerate(values):
            producer.produce(
                self.name,
                json.dumps(value) if isinstance(value, dict) else value,
                partition=number % self._partitions if partition is None else partition,
                timestamp=int(1000 * time),
            )
        assert not producer.flush(60)


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("broker")) as running:
        yield running


@pytest.fixture
def topic(broker):
    return Topic(broker, f"topic-{secrets.token_hex(4)}")
