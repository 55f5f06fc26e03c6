"""The names that the manual shows. Removing a line of surface.txt needs an upgrade step in CHANGELOG.md."""

import inspect
import json
import socket
import typing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import ps_trainer
from ps_trainer.cli.app import app
from ps_trainer.join.settings import JoinConfig
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.models.contract import Batch, Schema, Towers
from ps_trainer.models.layers import Standardize
from tests.compatibility.make_fixture import COMMON, prepare_two_labels
from tests.waiting import wait_until

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()
SCHEMA = Schema(
    1,
    {"item": 2, "history": 2},
    {"history": 3},
    ("label",),
    {"item": "item", "history": "item"},
    2,
    {},
    (),
    (),
    ("shows",),
)
# By the key that holds them: what stands for the keys that are the user's own names.
USERS_NAMES = {"labels": "LABEL", "features": "FEATURE", "slices": "COLUMN", "COLUMN": "VALUE"}


def python_names():
    yield from (f"python {name}" for name in ps_trainer.__all__)
    calls = {name: getattr(ps_trainer, name) for name in ("train", "Predictor", "status", "evaluate")}
    calls |= {
        f"Predictor.{name}": each for name, each in vars(ps_trainer.Predictor).items() if name[0] != "_"
    }
    calls |= {"Standardize": Standardize, "Towers": Towers, "Towers.embed": Towers.embed}
    for name, call in calls.items():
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


def models():
    for name, model in BUILT_IN.items():
        yield f"model {name}"
        yield from (f"model {name} {argument}" for argument in list(inspect.signature(model).parameters)[1:])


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
    documents = {"healthz": [json.loads(get("healthz"))]}
    status = json.loads(site.command("status", "output", "--json"))
    run.process.terminate()
    run.wait(143)

    # The metrics files and the log repeat a pass's summary, so its keys are listed only under the status.
    summaries, logged = json_lines(output.glob("metrics/*")), json_lines(output.glob("logs/*.log"))
    for lines in (summaries, [line for line in logged if line.get("event") == "pass"]):
        for line, summary in zip(lines, status["passes"], strict=True):
            assert {key: line.pop(key) for key in summary} == summary
    documents |= {
        "status": [status],
        "evaluate": [json.loads(site.command("evaluate", "output", site.partition(3), "--json"))],
        "compare": [json.loads(site.command("compare", "output", "output", "--json"))],
        "features_command": [json.loads(site.command("features", "output", site.partition(3), "--json"))],
        "log": logged,
    }
    for name, values in documents.items():
        for value in values:
            yield from json_keys(value, name)


def pinned(*kinds):
    return {line for line in PINNED if line.split()[0] in kinds}


def assert_offered(offered, *kinds):
    assert not pinned(*kinds) - offered, "the manual shows these, so they must keep working"


def assert_all_pinned(offered, *kinds):
    new = {line for line in offered if line.split()[0] in kinds} - pinned(*kinds)
    assert not new, "these are new: show them in the manual, and add them to surface.txt"


def test_the_commands_settings_models_and_python_names_are_the_pinned_ones():
    offered = {*python_names(), *commands(), *keys(ps_trainer.Config), *models()}
    offered |= set(keys(JoinConfig, "join: "))
    assert_offered(offered, "python", "command", "key", "model")
    assert_all_pinned(offered, "python", "command", "key", "model")


def test_a_model_is_given_the_pinned_attributes():
    batch = Batch.blank(SCHEMA, rows=1)
    given = {"schema": SCHEMA, "batch": batch}
    assert_offered({f"attribute {name}.{each}" for name in given for each in dir(given[name])}, "attribute")


def test_a_job_writes_the_pinned_json_keys_and_prometheus_names(site):
    offered = set(written_by_a_job(site))
    assert_offered(offered, "json", "prometheus")
    assert_all_pinned(offered, "prometheus")


def test_the_built_in_models_name_their_weights_as_stored_checkpoints_do():
    """These names are part of the stored format, and few of the models have a stored output to resume."""
    args = {"two_tower": {"towers": {"a": ["history"], "b": ["item"]}}}
    built = {name: model(SCHEMA, **args.get(name, {})) for name, model in BUILT_IN.items()}
    names = {f"{name} {key}" for name, model in built.items() for key in model.state_dict()}
    assert names == set(Path(__file__).with_name("weight_names.txt").read_text().splitlines())
