"""Runs `ps-trainer serve` in processes of its own, and talks to it."""

import http.client
import json
import os
import re
import sys
from contextlib import closing, suppress
from functools import partial

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.jobs.harness import Run
from tests.waiting import wait_until


def read_metrics(text):
    """Each sample, by its name without the prefix, followed by the values of its labels."""
    return {
        " ".join([sample.name.removeprefix("ps_trainer_serve_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
    }


class RunningServer:
    def __init__(self, output, log, *flags, headers=None, fresh=False, patches=()):
        """It starts from the harness's fork server, or with `fresh` in a new interpreter."""
        self.log, self._headers = log, headers or {}
        arguments = ["serve", str(output), "--port=0", "--processes=2", *map(str, flags)]
        start_afresh = partial(os.execv, sys.executable, [sys.executable, "-m", "ps_trainer", *arguments])
        self.process = Run(arguments, log.parent, log, [start_afresh] if fresh else patches).process
        self.host, port = self.wait_for_log(r"listening on http://(.*):(\d+)").groups()
        self.port = int(port)

    def wait_for_log(self, pattern):
        def found():
            assert self.process.is_alive(), self.log.read_text()
            return re.search(pattern, self.log.read_text())

        return wait_until(found, f"the log has {pattern}", 280)

    def connect(self):
        return http.client.HTTPConnection(self.host, self.port, timeout=60)

    def call(self, path, body=None, headers=None, connection=None):
        """The status, and the reply, parsed if it is JSON."""
        if connection is None:
            with closing(self.connect()) as connection:
                return self.call(path, body, headers, connection)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, self._headers | (headers or {}))
        reply = connection.getresponse()
        is_json = reply.headers["content-type"] == "application/json"
        return reply.status, json.load(reply) if is_json else reply.read()

    def metrics(self):
        return read_metrics(self.call("/metrics")[1])

    def children(self):
        """The scorers, and last the loader."""
        return sorted(psutil.Process(self.process.pid).children(), key=lambda child: child.pid)

    def wait(self):
        self.process.join(60)
        return self.process.exitcode

    def close(self):
        with suppress(psutil.NoSuchProcess):
            for child in self.children():
                child.kill()
        self.process.kill()
        self.process.join()
