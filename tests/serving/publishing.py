"""A stand-in for the trainer: it changes weights at random, and commits real checkpoints and dumps."""

import os
from dataclasses import replace

import numpy as np
import torch

from ps_trainer.clock import Pass
from ps_trainer.models.build import build_model
from ps_trainer.models.network import Network
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.history import History
from ps_trainer.store.lease import Lease
from ps_trainer.store.models import ModelFiles, model_fingerprint, write_model
from ps_trainer.store.output import Output
from ps_trainer.store.retention import remove_unretained
from ps_trainer.store.rows import write_checkpoint_rows, write_dump_rows
from ps_trainer.store.snapshot import (
    WEIGHTS,
    Manifest,
    StoredBaseline,
    fresh_folder,
    write_arrays,
    write_manifest,
)
from ps_trainer.table.saving.changes import Since
from ps_trainer.table.shard import Tables
from ps_trainer.table.stats import Baseline
from tests.table.driving import contents, make_config, make_keys, push

IDS = 60
REQUEST = {"user": list(range(IDS)), "item": list(range(IDS))[::-1], "price": np.linspace(0, 3, IDS).tolist()}


def job_config(data=None, top=None, **embedding):
    own = {"path": "data/%Y%m%d/%H", "label": "click", "dense": ["price"], "keep": ["row"]}
    own["sparse"] = ["user", {"name": "item", "dim": 4}]
    return make_config(top={"data": own | (data or {}), **(top or {})}, init_range=1, **embedding)


class Publisher:
    """Its passes are six hours long, from 20240101/1 on."""

    def __init__(self, url, config=None, seed=0):
        self.output, self.config = Output(url), config or job_config()
        self.servers = [Tables.of(self.config, shard, 2) for shard in range(2)]
        self.rng = np.random.default_rng(seed)
        self.network = Network(self.config, build_model(self.config.spec))
        self.pass_ = Pass(19723 * 1440 - 360, 19723 * 1440, 360)

    def lease(self):
        return Lease(self.output, "publisher", os.getpid())

    def run_pass(self, *, base=False, retain=False):
        """Returns the folder of its dump."""
        self.pass_ = pass_ = Pass(self.pass_.end, self.pass_.end + 360, 360)
        chosen = self.rng.choice(2 * IDS, 20, replace=False)
        push(self.servers, make_keys(chosen // 2, chosen % 2), day=pass_.day_number, lr=0.5)
        weights = self.network.state.weights
        weights += torch.from_numpy(self.rng.normal(0, 0.02, len(weights)).astype(np.float32))
        if pass_.ends_day:
            for tables in self.servers:
                tables.end_day(pass_.day_number)
        return self.commit(base=base, retain=retain)

    def commit(self, *, base=False, retain=False):
        with self.lease() as lease:
            donefile = Donefile(self.output)
            last = donefile.last
            checkpoint = self._write("checkpoints", None if base else last.checkpoint)
            dump = self._write("inference", None if base else last.dump)
            History(self.output).append({"start": self.pass_.start})
            now = {"day": self.pass_.day, "through": self.pass_, "checkpoint": checkpoint, "dump": dump}
            donefile.append(replace(last, kind="pass", **now), lease)
            if retain:
                remove_unretained(self.output, donefile, self.config.retention, lease)
        return dump.path

    def scores(self):
        """Of REQUEST, by a plain lookup in the trainer's own tables."""
        held = contents(*self.servers)

        def embed(name):
            dim = self.config.tables[name].dim
            return [held[name, id_][3][:dim] if (name, id_) in held else [0] * dim for id_ in REQUEST[name]]

        embeddings = np.hstack([embed("user"), embed("item")]).astype(np.float32)
        dense = np.array(REQUEST["price"], np.float32)[:, None]
        stats = np.zeros((IDS, 2 * len(self.config.spec.stats_inputs)), np.float32)
        return self.network.score(dense, embeddings, np.zeros((IDS, 0), np.int32), stats).squeeze()

    def _write(self, kind, parent):
        output, folder = self.output, fresh_folder(kind, self.pass_)
        named = {WEIGHTS + name: array for name, array in self.network.state.state_dict().items()}
        files = [write_arrays(output, folder, "dense.safetensors", named, role="dense")]
        for tables in self.servers:
            if kind == "checkpoints":
                files += write_checkpoint_rows(
                    output, folder, tables.capture(Since.CHECKPOINT, full=not parent)
                )
            else:
                files += write_dump_rows(
                    output, folder, tables.capture(Since.DUMP, full=not parent), self.config.dump
                )
        if not parent:  # without a program, which takes seconds to trace and which a built-in model can spare
            files += write_model(
                output, folder, ModelFiles(model_fingerprint(self.config.spec), None, {}, {})
            )
        baseline = StoredBaseline.of(Baseline.empty(self.config.spec.half_lives))
        return write_manifest(
            output,
            Manifest(
                folder,
                self.pass_,
                self.config.spec,
                parent,
                tuple(files),
                2,
                baseline,
                settings=self.config.public(),
            ),
        )
