"""The files that let a snapshot be scored without the user's code: a program, or else the source."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn

import ps_trainer.models
from ps_trainer.errors import DamageError, UserError
from ps_trainer.models import gates
from ps_trainer.models.build import build_model, find_class
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.models.contract import Batch, Schema, Towers
from ps_trainer.models.program import Forward, OnTensors, Program, bind, trace
from ps_trainer.models.program_cache import cached_program
from ps_trainer.models.scores import score_type, to_logits, to_scores
from ps_trainer.spec import ModelSpec
from ps_trainer.storage import mask
from ps_trainer.store import upgrade
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import FileInfo, Manifest, read_bytes, write_bytes
from ps_trainer.user_code import load_code

log = logging.getLogger("ps_trainer")

Scorer = Callable[..., np.ndarray]  # from the arrays of a batch to scores

_DESCRIPTION, _GRAPH, _CONSTANTS = "model.json", "program.json", "constants.safetensors"
_OWN_FILE = "own-file.json"


class OwnFile(NamedTuple):
    """What a checkpoint keeps of a model that is served without source. Its siblings may hold secrets."""

    text: str
    siblings: list[str]  # only their paths, from its folder


class ModelFiles(NamedTuple):
    fingerprint: str
    program: Program | None  # None if the model cannot be exported
    source: dict[str, bytes]  # a user's model file and its siblings by path, only if serving runs them
    towers: dict[str, list[str]]  # a retrieval model's features, by tower
    own_file: OwnFile | None = None  # only in checkpoints, to carry the weights over to other features


def model_fingerprint(spec: ModelSpec) -> str:
    """A digest of the model's code, arguments and inputs, which ignores where its file lies.

    A changed fingerprint is harmless: the next checkpoint is full, and serving loads the stored program.
    """
    name = spec.name
    code = _built_in_code() if name in BUILT_IN else sorted(_source_of(name).items())
    return _digest(
        name.rpartition(":")[2],
        code,
        spec.args,
        Schema.of(spec),
        spec.data.regressions,
    )


def describe_model(spec: ModelSpec, model: nn.Module) -> ModelFiles:
    """Traces the model and gathers its source. Tracing takes seconds, so built-in models are cached."""
    name, schema = spec.name, Schema.of(spec)
    towers = model.towers if isinstance(model, Towers) else {}
    if name not in BUILT_IN:
        files = ModelFiles(model_fingerprint(spec), _try_to_trace(model, schema, name), {}, towers)
        return _with_source(files, name)
    # Without sequences or towers no built-in model reads the features' names, so jobs share a program.
    inputs = (
        schema
        if schema.sequences or towers
        else (schema.dense_size, schema.widths, len(schema.labels), schema.stats_size)
    )
    key = _digest(name, _built_in_code(), spec.args, inputs, spec.data.regressions, *towers)
    program = cached_program(key, lambda: _try_to_trace(model, schema, name))
    return ModelFiles(model_fingerprint(spec), program, {}, towers)


def _with_source(files: ModelFiles, name: str) -> ModelFiles:
    place = Path(name.rpartition(":")[0])
    if place.suffix != ".py":  # an installed module is imported wherever it is needed
        return files
    source = _source_of(name)
    if files.program and not files.towers:
        text = source[place.name].decode(errors="surrogateescape")
        return files._replace(own_file=OwnFile(text, sorted(source.keys() - {place.name})))
    log.warning(
        "every dump and checkpoint holds a copy of %s, since serving runs the model's %s; keep secrets "
        "out of that code, and pass them as ${NAME} in model.args",
        ", ".join(sorted(source)),
        "towers" if files.program else "source",
    )
    return files._replace(source=source)


def source_to_rebuild(files: ModelFiles, old: ModelSpec, new: ModelSpec) -> dict[str, bytes]:
    """The source of a checkpoint's model. Siblings that it does not hold are read as they are now."""
    if not files.own_file:
        return files.source
    old_file, new_file = (Path(spec.name.rpartition(":")[0]) for spec in (old, new))
    source = {old_file.name: files.own_file.text.encode(errors="surrogateescape")}
    for sibling in files.own_file.siblings:
        for folder in (new_file.parent, old_file.parent) if new_file.suffix == ".py" else [old_file.parent]:
            with suppress(OSError):
                source.setdefault(sibling, (folder / sibling).read_bytes())
    return source


def write_model(
    output: Output, folder: str, files: ModelFiles, *, checkpoint: bool = False
) -> list[FileInfo]:
    source = {path: content.decode(errors="surrogateescape") for path, content in files.source.items()}
    description = {"fingerprint": files.fingerprint, "source": source, "towers": files.towers}
    contents = {_DESCRIPTION: json.dumps(description).encode()}
    if files.program:
        contents |= {_GRAPH: files.program.graph, _CONSTANTS: files.program.constants}
    written = [write_bytes(output, folder, name, content, role="model") for name, content in contents.items()]
    if checkpoint and files.own_file:  # under another role, since a rollback copies the others into a dump
        content = json.dumps(files.own_file._asdict()).encode()
        written.append(write_bytes(output, folder, _OWN_FILE, content, role="source"))
    return written


def read_model_files(output: Output, manifest: Manifest) -> ModelFiles:
    """Reads the model from a full checkpoint or a base dump; other snapshots do not hold it."""
    ours = [info for info in manifest.files if info.role in ("model", "source")]
    contents = {info.name: read_bytes(output, manifest.folder, info) for info in ours}
    if _DESCRIPTION not in contents:
        raise DamageError(f"{manifest.folder}: its manifest lists no {_DESCRIPTION}")
    description = upgrade.model_description(json.loads(contents[_DESCRIPTION]))
    source = {path: text.encode(errors="surrogateescape") for path, text in description["source"].items()}
    program = Program(contents[_GRAPH], contents[_CONSTANTS]) if _GRAPH in contents else None
    own_file = OwnFile(**json.loads(contents[_OWN_FILE])) if _OWN_FILE in contents else None
    return ModelFiles(description["fingerprint"], program, source, description["towers"], own_file)


def load_scorer(files: ModelFiles, spec: ModelSpec, state_dict: Mapping[str, np.ndarray]) -> Scorer:
    """A function that scores as `Network.score` does, on a copy of the weights. It is thread-safe."""
    schema, dtype = Schema.of(spec), score_type(spec)
    forward, factors = load_forward(files, spec, state_dict), gates.stored_factors(state_dict, schema)

    def score(
        dense: np.ndarray, embeddings: np.ndarray, lengths: np.ndarray, stats: np.ndarray
    ) -> np.ndarray:
        if not len(dense):
            return np.empty((0, len(schema.labels)), dtype)
        embeddings = gates.gated(embeddings, factors)
        inputs = (dense, embeddings, lengths, stats) if schema.stats_size else (dense, embeddings, lengths)
        with torch.no_grad():
            output = forward(*map(torch.from_numpy, inputs))
        return to_scores(
            to_logits(output, len(dense), schema).numpy(force=True), spec.data.regressions, dtype
        )

    return score


def load_towers(files: ModelFiles, spec: ModelSpec, state_dict: Mapping[str, np.ndarray]) -> Scorer:
    """A function from a tower's name and a batch's arrays to vectors. It runs the model's own code."""
    model, schema = build_model(spec, files.source).eval(), Schema.of(spec)
    model.load_state_dict({name: torch.tensor(array) for name, array in state_dict.items()})
    assert isinstance(model, Towers)
    factors = gates.stored_factors(state_dict, schema)

    def embed(tower: str, *arrays: np.ndarray) -> np.ndarray:
        dense, embeddings, lengths, stats = map(
            torch.tensor, (arrays[0], gates.gated(arrays[1], factors), *arrays[2:])
        )
        batch = Batch(schema, dense, embeddings, lengths, stats, schema.scoring_phase)
        with torch.no_grad():
            return model.embed(batch, tower).float().numpy()

    return embed


def load_forward(files: ModelFiles, spec: ModelSpec, state_dict: Mapping[str, np.ndarray]) -> Forward:
    """The net alone, without the gates before it and the sigmoid after it."""
    weights = {name: torch.tensor(array) for name, array in state_dict.items()}
    # If a built-in model's code is unchanged, its class is used, which loads seconds faster than a program.
    if files.program and (spec.name not in BUILT_IN or model_fingerprint(spec) != files.fingerprint):
        try:
            return bind(files.program, weights)
        except Exception as error:  # torch has no one type for a program that it cannot read
            version, cause = torch.__version__, first_line(error)
            problem = f"torch {version} cannot load the model's program ({cause})"
            if not (files.source or spec.name in BUILT_IN or _is_unchanged(files, spec)):
                raise UserError(
                    f"{problem}, and the dump holds no source. Serve it with the torch that trained it, put "
                    f"the code that it was trained with at {spec.name}, or let the job write a new dump"
                ) from None
            log.warning("%s; using its source", problem)
    model = build_model(spec, files.source)
    model.load_state_dict(weights)
    return OnTensors(model, Schema.of(spec)).eval()


def _is_unchanged(files: ModelFiles, spec: ModelSpec) -> bool:
    """Whether the code that `model.name` points to is here, and is what was trained."""
    try:
        return model_fingerprint(spec) == files.fingerprint
    except UserError:
        return False


def _try_to_trace(model: nn.Module, schema: Schema, name: str) -> Program | None:
    try:
        return trace(model, schema)
    except Exception as error:  # whatever the model's code or the exporter raises
        log.warning(
            "%s cannot be exported (%s). Serving will load it from its source", name, first_line(error)
        )
        return None


def _source_of(name: str) -> dict[str, bytes]:
    find_class(name)  # raises a clear error if the name is wrong
    return load_code("model.name", name.rpartition(":")[0]).files


@cache
def _built_in_code() -> str:
    folder = Path(ps_trainer.models.__file__).parent
    shared = [
        folder / name
        for name in (
            "contract.py",
            "label_prior.py",
            "label_scale.py",
            "layers.py",
            "linear.py",
            "program.py",
        )
    ]
    return _digest([path.read_bytes() for path in (*shared, *sorted((folder / "builtin").glob("*.py")))])


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=repr).encode())


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {mask(str(error)).strip()}".splitlines()[0][:300]
