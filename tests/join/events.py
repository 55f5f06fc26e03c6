"""Messy logs of events, and a plain statement of what `join` is to make of them."""

import csv
import io
import json
import os
import random
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from threading import Event

import pyarrow as pa
import pyarrow.parquet as pq

from ps_trainer.join.loop import run
from ps_trainer.join.settings import load

START, HOUR = datetime(2024, 1, 1, tzinfo=UTC), 3600
WINDOWS = {"0s": 0, "10m": 600, "1h": HOUR, "90m": 5400, "3h": 3 * HOUR}


def days(hours):
    return f"20240101..{START + timedelta(hours=hours):%Y%m%d%H%M}"


def moment(seconds):
    return START + timedelta(seconds=seconds)


def configure(folder, **settings):
    settings = {"out": "rows", "days": days(1), "impressions": {"path": "shown/%Y%m%d/%H"}} | settings
    settings["labels"] = [
        {"path": f"{each['name']}/%Y%m%d/%H", "keys": ["item"], "window": "10m"} | each
        for each in settings.get("labels", [{"name": "click"}])
    ]
    (path := folder / "events.yaml").write_text(json.dumps(settings))
    return path


def join(folder, **settings):
    """Runs a join, and returns its counts."""
    run(load(configure(folder, **settings)), Event())
    progress = folder / "rows/_join/progress.json"
    return progress.exists() and json.loads(progress.read_text())["counts"]


def mark(folder, log, hours):
    for hour in hours:
        (partition := folder / log / f"{moment(hour * HOUR):%Y%m%d/%H}").mkdir(parents=True, exist_ok=True)
        (partition / "_SUCCESS").touch()


def deliver(folder, log, hour, content, name="part-0"):
    """Writes a file that is old enough to count as whole. Rows become JSON Lines, with times from START."""
    if isinstance(content, list):
        content = "".join(
            json.dumps(row | {"time": moment(row["time"]).isoformat()}) + "\n" for row in content
        )
    mark(folder, log, [hour])
    path = folder / log / f"{moment(hour * HOUR):%Y%m%d/%H}" / name
    if isinstance(content, pa.Table):
        pq.write_table(content, path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    os.utime(path, (1, 1))
    return path


def written(folder):
    """The rows of each ready partition, by its hour."""
    partitions = sorted(marker.parent for marker in folder.glob("rows/2*/*/_SUCCESS"))
    return {
        hour: [row for file in sorted(partition.glob("part-*")) for row in pq.read_table(file).to_pylist()]
        for hour, partition in enumerate(partitions)
    }


class World:
    """Logs whose rows come twice, in other partitions, in late files and in several formats.

    The join is run for the hours up to each of `stops`. Late files land between those runs.
    """

    def __init__(self, seed, hours=12, stops=(4, 8)):
        self.random = rng = random.Random(seed)
        self.hours, self.stops = hours, [*stops, hours]
        self.late_hours = rng.choice([2, 24])
        keys = [["item"], ["user", "item"], ["request", "item"]]
        self.labels = []
        for at, name in enumerate(("click", "buy", "keep")):
            late = ("wait", "repeat")[seed >> at & 1]
            given = rng.choice([None, *(each["name"] for each in self.labels[-1:] * 2)])
            window = rng.choice([*WINDOWS][1 if given or not at else 0 :])
            self.labels.append(
                {"name": name, "keys": rng.choice(keys), "window": window, "given": given, "late": late}
            )
        self.history = [
            {"name": "clicked", "of": "click", "by": "user", "value": "item", "length": 3},
            {"name": "bought", "of": "buy", "by": "user", "value": "item", "length": 2, "window": "3h"},
        ]
        shown = [self._impression(number) for number in range(12 * (hours + 3))]
        self.logs = {"shown": self._scattered(shown)}
        for label in self.labels:
            columns = [*label["keys"], *rng.choice([[], ["user"]])]
            causes = rng.choices(shown, k=len(shown)) + [self._impression(0) for _ in range(10)]
            delays = [0, 300, WINDOWS[label["window"]], WINDOWS[label["window"]] + 1, -1]
            events = [
                {"time": max(row["time"] + rng.choice(delays), 0)} | {name: row[name] for name in columns}
                for row in causes
            ]
            self.logs[label["name"]] = self._scattered(events)
        self.prices = [
            {"item": rng.randrange(5), "time": 300 * rng.randrange(-3, 12 * hours), "price": number}
            for number in range(30)
        ] + [{"item": 0, "time": 0, "price": -1}]

    def settings(self, stop):
        return {
            "days": days(stop),
            "labels": self.labels,
            "history": self.history,
            "tables": [{"path": "prices.parquet", "keys": ["item"], "time": "time"}],
            "data": {"late_hours": self.late_hours, "min_matched": 0},
        }

    def deliver(self, folder, run_number):
        """Writes the files that land before one of the runs."""
        if not run_number:
            pq.write_table(
                pa.Table.from_pylist([row | {"time": moment(row["time"])} for row in self.prices]),
                folder / "prices.parquet",
            )
        for log, files in self.logs.items():
            mark(folder, log, range(self.hours + 8))
            for (landing, hour), rows in files.items():
                if landing == run_number:
                    deliver(folder, log, hour, self._encoded(rows), f"part-{landing}")

    def expected(self):
        """For each hour, the rule applied to all that has been read by the time that this hour is written."""
        known, read, rows = defaultdict(list), set(), defaultdict(list)
        first_rows, repeated, self._entries = {}, set(), defaultdict(dict)
        for hour in range(self.hours):
            end, run_number = (hour + 1) * HOUR, sum(hour >= stop for stop in self.stops)
            for log, files in self.logs.items():
                for landing, partition in sorted(files, key=lambda key: key[::-1]):
                    if (
                        landing > run_number
                        or partition * HOUR >= end + self._reach(log)
                        or (log, landing, partition) in read
                    ):
                        continue
                    read.add((log, landing, partition))
                    if partition + 1 <= hour - 1 - self.late_hours:
                        continue
                    for row in files[landing, partition]:
                        is_in_range = (
                            hour - self.late_hours <= row["time"] / HOUR < partition + 1 + self.late_hours
                        )
                        if is_in_range and row not in known[log]:
                            known[log].append(row)
            labelled = self._attribute(known)
            self._extend_histories(known, labelled, end)
            for row in known["shown"]:
                if row["time"] < end and row["id"] not in first_rows:
                    waited = {
                        each["name"]: int(each["late"] == "wait" and row["id"] in labelled[each["name"]])
                        for each in self.labels
                    }
                    first_rows[row["id"]] = {"id": row["id"]} | waited | self._features(row)
                    rows[row["time"] // HOUR].append(self._as_written(first_rows[row["id"]], []))
            for label in self.labels:
                chain = self._chain(label)
                for id_, events in labelled[label["name"]].items() if label["late"] == "repeat" else ():
                    if (time := min(each["time"] for each in events)) < end and (
                        id_,
                        label["name"],
                    ) not in repeated:
                        repeated.add((id_, label["name"]))
                        if all(first_rows[id_][each["name"]] for each in chain if each["late"] == "wait"):
                            rows[time // HOUR].append(self._as_written(first_rows[id_], chain))
        return {hour: sorted(rows[hour], key=repr) for hour in range(self.hours)}

    def actual(self, folder):
        def plain(row):
            lists = {
                each["name"]: [int(float(value)) for value in row[each["name"]]] for each in self.history
            }
            labels = {each["name"]: row[each["name"]] for each in self.labels}
            return {"id": int(row["id"])} | labels | lists | {"price": row["price"]}

        return {hour: sorted(map(plain, rows), key=repr) for hour, rows in written(folder).items()}

    def _attribute(self, known):
        """For each label and impression, the events that label it."""
        labelled = {}
        for label in self.labels:
            own = labelled[label["name"]] = defaultdict(list)
            for event in known[label["name"]]:
                before = [
                    row
                    for row in known["shown"]
                    if all(row[key] == event[key] is not None for key in label["keys"])
                    and 0 <= event["time"] - row["time"] <= WINDOWS[label["window"]]
                    and (
                        not label["given"]
                        or any(
                            each["time"] <= event["time"]
                            for each in labelled[label["given"]].get(row["id"], ())
                        )
                    )
                ]
                if before:
                    own[max(reversed(before), key=lambda row: row["time"])["id"]].append(event)
        return labelled

    def _extend_histories(self, known, labelled, end):
        by_id = {row["id"]: row for row in known["shown"]}
        for history in self.history:
            causes = {
                id(event): by_id[id_] for id_, events in labelled[history["of"]].items() for event in events
            }
            for number, event in enumerate(known[history["of"]]):
                if event["time"] < end:
                    own = {name: value for name, value in event.items() if value is not None}
                    self._entries[history["name"]].setdefault(number, causes.get(id(event), {}) | own)

    def _features(self, row):
        features = {}
        for history in self.history:
            first = row["time"] - WINDOWS.get(history.get("window"), 10**9)
            entries = sorted(
                self._entries[history["name"]].items(), key=lambda entry: (entry[1]["time"], entry[0])
            )
            items = [
                each["item"]
                for _, each in entries
                if each.get("user") == row["user"] is not None and first <= each["time"] < row["time"]
            ]
            features[history["name"]] = items[-history["length"] :]
        prices = [each for each in self.prices if each["item"] == row["item"] and each["time"] <= row["time"]]
        return features | {
            "price": max(reversed(prices), key=lambda each: each["time"])["price"] if prices else None
        }

    def _as_written(self, row, repeated_chain):
        labels = {}
        for label in self.labels:
            counts = all(each in repeated_chain for each in self._chain(label) if each["late"] == "repeat")
            labels[label["name"]] = int(counts and (label["late"] == "repeat" or row[label["name"]]))
        return row | labels

    def _chain(self, label):
        return [
            label,
            *(
                each
                for given in self.labels
                if given["name"] == label["given"]
                for each in self._chain(given)
            ),
        ]

    def _reach(self, log):
        """How far past a partition's end a log has been read."""
        reads_ahead = log == "shown" or any(each["of"] == log for each in self.history)
        waiting = [each for each in self.labels if each["late"] == "wait"]
        own = [
            each for each in waiting if reads_ahead or any(link["name"] == log for link in self._chain(each))
        ]
        return max((WINDOWS[each["window"]] for each in own), default=0)

    def _impression(self, number):
        rng = self.random
        time = 300 * rng.randrange(12 * (self.hours + 3))  # coarse, so that times are often equal
        user = rng.choice([None, *range(4)])
        return {
            "id": number,
            "time": time,
            "request": 2**63 + rng.randrange(30),
            "user": user,
            "item": rng.randrange(5),
        }

    def _scattered(self, rows):
        """The files of a log, by the run before which they land and by their partition's hour."""
        rng, files = self.random, defaultdict(list)
        for row in rows:
            for _ in range(rng.choice([1, 1, 1, 1, 2])):
                hour = max(row["time"] // HOUR + rng.choice([0] * 12 + [1, 1, 4, -1]), 0)
                landing = sum(hour >= stop for stop in self.stops) + 1 if rng.random() < 0.1 else 0
                files[landing, hour].append(row)
        return files

    def _encoded(self, rows):
        """Impressions keep one spelling, since rows count as the same only if they are spelt alike."""
        kind = "json" if "id" in rows[0] else self.random.choice(["json", "csv", "parquet"])
        if kind == "json":
            return rows
        if kind == "parquet":
            types = {
                "request": pa.uint64(),
                "user": pa.float64(),
                "item": pa.int32(),
                "time": pa.timestamp("ms"),
            }
            return pa.Table.from_pylist(
                [row | {"time": moment(row["time"])} for row in rows],
                pa.schema({name: types[name] for name in rows[0]}),
            )
        writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
        writer.writeheader()
        writer.writerows(
            row | {"time": int(moment(row["time"]).timestamp()), "item": f"{row['item']:03}"} for row in rows
        )
        return text.getvalue()
