"""Measures how soon a Kafka message changes a served score, and how fast `partition` catches up on a topic.

python benchmarks/from_kafka.py [MINUTES]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import yaml
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from live_job import COMMAND, wait_until

sys.path.append(str(Path(__file__).parents[1]))

from tests.broker import Broker, Topic
from tests.servers import free_ports

KAFKA_PARTITIONS, MESSAGES_A_SECOND, BACKLOG = 4, 500, 500_000
FEATURES = ["user", "item", "page"]


def events(rng: np.random.Generator, count: int) -> list[dict[str, Any]]:
    user, item, page = rng.zipf(1.3, (3, count)) % np.array([[100_000], [5_000], [50]])
    click = rng.random(count) < 1 / (1 + np.exp(2 - np.sin(item) - np.sin(user)))
    columns = zip(click.astype(int).tolist(), user.tolist(), item.tolist(), page.tolist(), strict=True)
    return [dict(zip(["click", *FEATURES], row, strict=True)) for row in columns]


@contextmanager
def running(folder: Path, *arguments: str) -> Iterator[None]:
    with (folder / f"{arguments[0]}.log").open("w") as log:
        process = subprocess.Popen([*COMMAND, *arguments], cwd=folder, stdout=log, stderr=log)
    try:
        yield
    except BaseException:
        print(Path(log.name).read_text()[-2000:])
        raise
    finally:
        process.terminate()
        process.wait()


@contextmanager
def traffic(topic: Topic) -> Iterator[None]:
    stopping, rng = Event(), np.random.default_rng(0)

    def send() -> None:
        while not stopping.wait(0.2):
            topic.send(events(rng, MESSAGES_A_SECOND // 5))

    (sender := Thread(target=send)).start()
    try:
        yield
    finally:
        stopping.set()
        sender.join()


def is_known(port: int, item: int) -> bool:
    """Whether the item's score differs from that of an item which no message names."""
    body = json.dumps({"context": {"user": 1, "page": 1}, "rows": [{"item": item}, {"item": 10**9}]})
    try:
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/predict", body.encode()) as reply:
            own, unknown = json.load(reply)["scores"]
    except URLError:  # The server has no model yet.
        return False
    return abs(own - unknown) > 1e-5


def freshness(broker: Broker, folder: Path, minutes: int) -> None:
    """In the last second of each minute, one message names a new item. The first minute is a warm-up."""
    topic, [port] = Topic(broker, "live", KAFKA_PARTITIONS), free_ports(1)
    first = int(time.time() + 10) // 60
    config = {
        "output": "output",
        "passes": {"days": time.strftime("%Y%m%d%H%M+", time.gmtime(60 * first)), "minutes": 1},
        "data": {"path": "data/%Y%m%d/%H%M", "partition_minutes": 1, "label": "click", "sparse": FEATURES},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(config))
    (folder / "data").mkdir()
    print("| Seconds from the minute's end | To its marker | To the changed score |\n|---|--:|--:|")
    with ExitStack() as stack:
        stack.enter_context(traffic(topic))
        stack.enter_context(running(folder, "partition", topic.url, "--out=data", "--follow", "--minutes=1"))
        stack.enter_context(running(folder, "train", "job.yaml"))
        stack.enter_context(running(folder, "serve", "output", f"--port={port}", "--processes=1"))
        for number in range(minutes + 1):
            item, end = 10**6 + number, 60 * (first + number + 1)
            time.sleep(max(end - 1 - time.time(), 0))
            assert not is_known(port, item)
            topic.send([{"click": 1, "user": 1, "item": item, "page": 1}], end - 1)
            wait_until(lambda: is_known(port, item), pause=0.05, seconds=55)  # noqa: B023
            served = time.time() - end
            marker = folder / time.strftime("data/%Y%m%d/%H%M/_SUCCESS", time.gmtime(end - 60))
            name = f"Minute {number}" if number else "While the job starts"
            print(f"| {name} | {marker.stat().st_mtime - end:.1f} | {served:.1f} |", flush=True)


def catching_up(broker: Broker, folder: Path) -> None:
    """The peer is the same client in a loop that only counts the messages."""
    topic, rng = Topic(broker, "backlog", KAFKA_PARTITIONS), np.random.default_rng(0)
    for hours_ago in range(10, 0, -1):
        topic.send(events(rng, BACKLOG // 10), time.time() - 3600 * hours_ago)
    began, count = time.monotonic(), 0
    consumer = Consumer(broker.options | {"group.id": "peer", "fetch.queue.backoff.ms": 10})
    consumer.assign([TopicPartition(topic.name, each, OFFSET_BEGINNING) for each in range(KAFKA_PARTITIONS)])
    while count < BACKLOG:
        count += len(consumer.consume(10_000, 0.25))
    consumer.close()
    peer, began = BACKLOG / (time.monotonic() - began), time.monotonic()
    command = [*COMMAND, "partition", topic.url, "--out", folder / "backlog"]
    assert f"Wrote {BACKLOG:,} rows" in subprocess.check_output(command, text=True)
    own = BACKLOG / (time.monotonic() - began)
    print(f"\nMessages a second, with start-up: {own:,.0f}, which is {own / peer:.2f} of the bare client's.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch)) as running_broker:
        freshness(running_broker, Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 5)
        catching_up(running_broker, Path(scratch))
