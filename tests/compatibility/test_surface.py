"""What users' programs and scripts may rely on. A line of surface.txt is never removed or changed."""

import inspect
import json
import pkgutil
import socket
import typing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import ps_trainer
from ps_trainer.cli.app import app
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.models.contract import Batch, Schema
from tests.compatibility.make_fixture import COMMON, prepare_two_labels
from tests.waiting import wait_until

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()
# By the key that holds them: what stands for the keys that are the user's own names.
USERS_NAMES = {"labels": "LABEL", "features": "FEATURE", "slices": "COLUMN", "COLUMN": "VALUE"}


def python_names():
    yield from (f"python {name}" for name in ps_trainer.__all__)
    predictor = {name: member for name, member in vars(ps_trainer.Predictor).items() if name[0] != "_"}
    calls = {name: getattr(ps_trainer, name) for name in ("train", "Predictor", "status", "evaluate")}
    for name, call in (calls | {f"Predictor.{name}": member for name, member in predictor.items()}).items():
        parameters = {} if isinstance(call, property) else inspect.signature(call).parameters
        names = [each for each in parameters if each != "self"]
        required = sum(parameters[each].default is inspect.Parameter.empty for each in names)
        for count in range(required, len(names) + 1):  # so that a new optional parameter changes no line
            yield f"python {name}({', '.join(names[:count])})"


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each.name for each in command.params if each.param_type_name == "argument"]
        yield " ".join(["command", name, *arguments])
        options = [flag for each in command.params if each.param_type_name == "option" for flag in each.opts]
        yield from (f"command {name} {flag}" for flag in options)


def within(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from within(argument)


def keys(section, prefix="", parents=()):
    for name, field in section.model_fields.items():
        yield f"key {prefix}{name}"
        for part in within(field.annotation):
            if typing.get_origin(part) is typing.Literal:
                yield from (f"key {prefix}{name} = {choice}" for choice in typing.get_args(part))
            elif inspect.isclass(part) and issubclass(part, BaseModel) and part not in (section, *parents):
                yield from keys(part, f"{prefix}{name}.", (section, *parents))


def signature(call, without=0):
    """With defaults, without annotations, and without the last so many parameters."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(call).parameters.values()]
    return str(inspect.Signature(parameters[: len(parameters) - without]))


def signatures(name, call):
    """Also the pinned form from before optional parameters were added at the end."""
    yield f"{name}{signature(call)}"
    optional = sum(each.default is not each.empty for each in inspect.signature(call).parameters.values())
    yield from {f"{name}{signature(call, without)}" for without in range(1, optional + 1)} & set(PINNED)


def model_imports():
    """A copy of a built-in model works as a model file, so all that they are made of is public."""
    shared = [f"ps_trainer.models.{name}" for name in ("contract", "layers", "linear")]
    yield f"import ps_trainer.errors.{pkgutil.resolve_name('ps_trainer.errors:UserError').__name__}"
    for module in [*shared, *(model.__module__ for model in BUILT_IN.values())]:
        for name, member in vars(pkgutil.resolve_name(module)).items():
            if name[0] != "_" and getattr(member, "__module__", None) == module:
                yield from signatures(f"import {module}.{name}", member)
                if forward := getattr(member, "forward", None):
                    yield from signatures(f"import {module}.{name}.forward", forward)


def models():
    """What a model is given, and the names under which checkpoints hold the built-in ones' weights."""
    schema = Schema(
        1, {"item": 2, "history": 2}, {"history": 3}, tables={"item": "item", "history": "item"}, stats_size=2
    )
    for given in (schema, Batch.blank(schema, 1)):
        for name in (name for name in dir(given) if name[0] != "_"):
            member = getattr(given, name)
            yield f"attribute {type(given).__name__}.{name}{signature(member) if callable(member) else ''}"
    for name, model in BUILT_IN.items():
        yield f"model {name}"
        args = {"towers": {"a": ["history"], "b": ["item"]}} if name == "two_tower" else {}
        yield from (f"weights {name} {key}" for key in model(schema, **args).state_dict())


def json_keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from json_keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{USERS_NAMES.get(path.rpartition('.')[2], key)}"
            yield f"json {inner}"
            yield from json_keys(item, inner)


def json_lines(files):
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def written_by_a_job(site):
    """Runs a day with a rollback, two labels and held-out rows, and looks while it waits for the next."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site.settings |= COMMON | {"passes.days": "20240101+", "monitor": {"port": port, "log_format": "json"}}
    site.settings["retention"] = {"checkpoints": 4}  # so that increments remain, which have a parent
    site.settings |= {"data.group": "user", "data.slices": ["buy"]}
    prepare_two_labels(site)
    run, output = site.start(), site.folder / "output"
    wait_until(lambda: "waiting for" in run.console or not run.process.is_alive())
    wait_until(lambda: site.status()["state"] == "waiting")

    def get(route):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/{route}") as reply:
            return reply.read().decode()

    for family in text_string_to_metric_families(get("metrics")):
        for sample in family.samples:
            labels = [f"{key}={'NAME' if key == 'feature' else own}" for key, own in sample.labels.items()]
            yield " ".join(["prometheus", family.type, sample.name, *labels])
    documents = {"healthz": [json.loads(get("healthz"))], "lease": json_lines(output.glob("lease/*.json"))}
    status = json.loads(site.command("status", "output", "--json"))
    run.process.terminate()
    run.wait(143)

    # The metrics files and the log repeat a pass's summary, so only the keys that they add are listed.
    summaries, logged = json_lines(output.glob("metrics/*")), json_lines(output.glob("logs/*.log"))
    for lines in (summaries, [line for line in logged if line.get("event") == "pass"]):
        for line, summary in zip(lines, status["passes"], strict=True):
            assert {key: line.pop(key) for key in summary} == summary
    manifests = json_lines(output.glob("*/*/manifest.json"))
    donefile = (output / "donefile.txt").read_text().splitlines()
    documents |= {
        "status": [status],
        "evaluate": [json.loads(site.command("evaluate", "output", site.partition(3), "--json"))],
        "compare": [json.loads(site.command("compare", "output", "output", "--json"))],
        "features_command": [json.loads(site.command("features", "output", site.partition(3), "--json"))],
        "metrics": summaries,
        "log": logged,
        "record": [json.loads(line.split("\t")[5]) for line in donefile],
        # The settings are listed as keys, and the trainer's state is held to by resuming the fixtures.
        "manifest": [each | dict.fromkeys(each.keys() & {"config", "state"}) for each in manifests],
    }
    for name, values in documents.items():
        for value in values:
            yield from json_keys(value, name)


def declared():
    return {*python_names(), *commands(), *keys(ps_trainer.Config), *model_imports(), *models()}


def assert_pinned(offered, *, by_a_job):
    pinned = {line for line in PINNED if line.startswith(("json ", "prometheus ")) == by_a_job}
    assert not pinned - offered, "these were released, and must keep working"
    assert not offered - pinned, "these are new: add them to surface.txt if they are meant to be public"


def test_the_commands_settings_and_python_names_are_the_pinned_ones():
    assert_pinned(declared(), by_a_job=False)


def test_the_json_keys_and_prometheus_names_are_the_pinned_ones(site):
    assert_pinned(set(written_by_a_job(site)), by_a_job=True)
