"""Fills in what a config leaves to files: a pretrained table's dim, which tower is the query, and the pairs.

A checkpoint decides them, so that a job goes on as it was trained, and needs its `init_from` only once.
"""

import threading
from contextlib import suppress
from functools import partial

from ps_trainer.config import Config
from ps_trainer.config.data import SparseFeature
from ps_trainer.config.pairs import leaves_pairs_out
from ps_trainer.config.towers import query_of, towers_in
from ps_trainer.errors import DamageError, UserError
from ps_trainer.launch.channel import Message
from ps_trainer.launch.children import in_child
from ps_trainer.outages import OutagePolicy, log_outage, waiting_for_outages
from ps_trainer.spec import ModelSpec, Pair

_SECONDS = 600


class Completion(Message):
    query: str | None
    dims: dict[str, int]  # by feature
    pairs: tuple[Pair, ...]


def completed(config: Config, *, waits_for_outages: bool = True) -> Config:
    """The files are read in a fork, since the caller must start no thread before it forks the roles."""
    if not (towers_in(config.model.args) or _without_dim(config) or _may_keep_other_pairs(config)):
        return config
    waited = 60 * config.cluster.outage_minutes * waits_for_outages
    found = in_child(
        partial(_find, config, waited), _SECONDS + waited, "reading the checkpoint and init_from"
    )
    settings = config.model_dump()
    if found.pairs != config.pairs():
        settings["embedding"]["pairs"] = found.pairs
    if found.query is not None:
        args = settings["model"]["args"]
        args["towers"] = dict(sorted(args["towers"].items(), key=lambda tower: str(tower[0]) != found.query))
    for feature in settings["data"]["sparse"]:
        if feature["name"] in found.dims:
            feature["embedding"]["dim"] = found.dims[feature["name"]]
    return Config.model_validate(settings)


def _may_keep_other_pairs(config: Config) -> bool:
    return (
        config.may_have_pairs and config.embedding.pairs is None and leaves_pairs_out(config.dataset.sparse)
    )


def _without_dim(config: Config) -> list[SparseFeature]:
    given = {each.table_name for each in config.data.sparse if "dim" in each.embedding}
    return [each for each in config.data.sparse if each.init_from and each.table_name not in given]


def _find(config: Config, outage_seconds: float) -> Completion:
    with waiting_for_outages(OutagePolicy(outage_seconds, threading.Event(), log_outage)):
        stored = _stored_spec(config)
    towers, dims = towers_in(config.model.args), {}
    for feature in _without_dim(config):
        from ps_trainer.data.pretrained import read_dim  # only such jobs need to load pyarrow

        table = stored and stored.tables.get(feature.table_name)
        dims[feature.name] = table.dim if table else read_dim(feature, config.data.storage_options)
    trained = towers_in(stored.args) if stored else None
    query = query_of(towers, config.dataset.sparse, trained) if towers else None
    return Completion(query=query, dims=dims, pairs=config.pairs(stored.pairs if stored else ()))


def _stored_spec(config: Config) -> ModelSpec | None:
    """That of the model that the job goes on from. If it is damaged, the job itself reports that."""
    from ps_trainer.store.donefile import Donefile
    from ps_trainer.store.output import Output
    from ps_trainer.store.snapshot import read_manifest, read_warm_start

    with suppress(UserError, DamageError):  # an outage must not pass for an output with no model
        output = Output(config.output, config.storage_options)
        for record in Donefile(output).newest_first():
            for ref in filter(None, (record.provisional, record.checkpoint)):
                with suppress(UserError, DamageError):
                    return read_manifest(output, ref).spec
        if config.warm_start:
            return read_warm_start(config.warm_start, config.storage_options, read_manifest).spec
    return None
