"""What users' programs and scripts may rely on. A line of surface.txt is never removed or changed."""

import inspect
import typing
from pathlib import Path

import typer
from pydantic import BaseModel

import ps_trainer
from ps_trainer.cli.app import app
from ps_trainer.models.builtin import BUILT_IN


def python_names():
    yield from (f"python {name}" for name in ps_trainer.__all__)
    predictor = {name: member for name, member in vars(ps_trainer.Predictor).items() if name[0] != "_"}
    calls = {"train": ps_trainer.train, "Predictor": ps_trainer.Predictor}
    for name, call in (calls | {f"Predictor.{name}": member for name, member in predictor.items()}).items():
        parameters = [] if isinstance(call, property) else inspect.signature(call).parameters
        yield f"python {name}({', '.join(each for each in parameters if each != 'self')})"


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


def surface():
    return sorted({*python_names(), *commands(), *keys(ps_trainer.Config), *(f"model {n}" for n in BUILT_IN)})


def test_the_public_surface_is_the_pinned_one():
    pinned, offered = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert not pinned - offered, "these were released, and must keep working"
    assert not offered - pinned, "these are new: add them to surface.txt if they are meant to be public"
