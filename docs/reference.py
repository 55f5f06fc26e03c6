"""Writes config.md, its schema and reference/join.md from the settings. Run it after changing a key."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ps_trainer import Config
from ps_trainer.config.embedding import TableSettings
from ps_trainer.config.extending import EXTENDS
from ps_trainer.config.section import Section
from ps_trainer.join.settings import JoinConfig

Node = dict[str, Any]

INTRODUCTION = """\
<!-- Written by docs/reference.py from the settings. Change those, and run `make reference`. -->
# Config

A job is one YAML file. This is all that it needs:

```yaml
output: runs/ctr
passes:
  days: 20240101+7
data:
  path: data/%Y%m%d/%H
  label: click
  sparse: [user, item]
```

| Rule | Example |
|---|---|
| `KEY=VALUE` on the command line overrides a key. The value is YAML, and a number picks from a list. | `cluster.workers=4`, `stages.0.dense_lr=1e-4` |
| `extends` names a file whose settings hold unless this file [replaces them](guides/experiments.md#keep-variants-in-files). | `extends: base.yaml` |
| Relative paths start at the folder of the file that holds them, and in overrides at the config file's. | `model.name=net.py:Net` |
| So do the arguments of `data.command` that hold a `.` or `/` and name a file there. | `command: [python, parse.py]` |
| `${NAME}` reads the environment, and `$${` is the text `${`. An unset or empty variable is an error. | `output: ${RUNS}/ctr` |
| In `data.command` and your own model's `args`, the job stores `${env.NAME}` and [not the value](limits.md#secrets-in-a-config). | `command: [fetch, "${TOKEN}"]` |
| One item stands for a list of one. | `label: click` |
| A name stands for a group with only that name. | `optimizer: sgd` |
| A sparse feature may set keys of `embedding`. Another optimizer starts from its own defaults. | `{name: user, dim: 16}` |
| An unknown key, or one that is set twice, is an error. | |

`ps_trainer.Config(**settings)` takes the same keys and shorthands from Python, except `extends`. For completion and checks in an
editor, start the file with `# yaml-language-server: $schema=PATH/TO/config.schema.json`, naming
[this schema](config.schema.json).
"""  # noqa: E501

JOIN_INTRODUCTION = """\
<!-- Written by docs/reference.py from the settings. Change those, and run `make reference`. -->
# The config of `join`

[The guide](../guides/events.md) has an example. Overrides, `extends`, paths, variables and shorthands work
as in [a job's config](../config.md). A duration is written `90s`, `10m`, `2h` or `7d`.
"""

NOUNS = {"string": "text", "integer": "whole number", "number": "number", "boolean": "true, false"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
FROM_ENVIRONMENT = {"type": "string", "pattern": r"\$\{\w+\}"}
PIPE = r"\|"
NOTHING = {"type": "null"}


def page(root: type[Section] = Config, introduction: str = INTRODUCTION) -> str:
    schema = root.model_json_schema()
    groups = schema["$defs"]
    sections = {key: node for key, node in schema["properties"].items() if _group(node, groups)}
    top = schema | {"properties": {k: node for k, node in schema["properties"].items() if k not in sections}}
    parts = [introduction, _table("Top level", _rows(top, "", groups))]
    parts += [
        _table(key, _rows(schema | {"properties": {key: node}}, "", groups)) for key, node in sections.items()
    ]
    return "\n".join(parts)


def _table(title: str, rows: Iterator[str]) -> str:
    return "\n".join(
        [f"## {title}\n", "| Key | Values | Default | Meaning |", "|---|---|---|---|", *rows, ""]
    )


def _rows(group: Node, prefix: str, groups: Node) -> Iterator[str]:
    for name, node in group["properties"].items():
        key, inner = prefix + name, _group(node, groups)
        meaning = node.get("description") or (inner or {}).get("description", "")
        if not inner or "items" in node:
            default = "required" if name in group.get("required", ()) else _default(node)
            cells = f"`{key}`", _values(node), default, " ".join(meaning.split())
            yield f"| {' | '.join(cell.replace('|', PIPE) for cell in cells)} |"
        if inner:
            yield from _rows(inner, f"{key}[]." if "items" in node else f"{key}.", groups)


def _group(node: Node, groups: Node) -> Node | None:
    return groups.get(node.get("items", node).get("$ref", "").rpartition("/")[2])


def _default(node: Node) -> str:
    value = node.get("default", {})
    if isinstance(value, list):
        value = [item["name"] if isinstance(item, dict) else item for item in value]
    return "`" + json.dumps(value).replace('"', "") + "`"


def _values(node: Node) -> str:
    if "anyOf" in node:
        return ", or ".join(_values(each) for each in node["anyOf"])
    if "enum" in node:
        return ", ".join(f"`{choice}`" for choice in node["enum"])
    if "prefixItems" in node:
        return f"{len(node['prefixItems'])} numbers"
    if "items" in node:
        return "list"
    bounds = [f"{sign} {node[bound]:.10g}" for bound, sign in BOUNDS.items() if bound in node]
    noun = "null" if node == NOTHING else NOUNS.get(node.get("type", ""), "mapping")
    return f"{noun} {', '.join(bounds)}".strip()


def editor_schema() -> str:
    """Returns Pydantic's schema, widened so that it also accepts the shorthands."""
    schema = Config.model_json_schema()
    groups = schema["$defs"]
    table = TableSettings.model_json_schema()["properties"]
    feature = groups["SparseFeature"]["properties"]
    feature["embedding"] |= {"properties": table, "additionalProperties": False}
    feature |= table
    groups["TrainSettings"]["properties"]["strategy"]["enum"].append("half-async")
    for group in schema, *groups.values():
        group["properties"] = {key: _widen(node, groups) for key, node in group["properties"].items()}
    # To YAML, {20240101..20240107} is a mapping.
    groups["PassSettings"]["properties"]["days"]["anyOf"].append({"type": "object", "maxProperties": 1})
    # A file that extends another need not repeat what is required.
    required = {
        key: {"required": groups[name].pop("required")}
        for key, name in (("passes", "PassSettings"), ("data", "DataSettings"))
    }
    schema |= {
        "if": {"required": [EXTENDS]},
        "else": {"required": schema.pop("required"), "properties": required},
    }
    schema["properties"][EXTENDS] = {
        "description": "A file whose settings hold unless this one replaces them.",
        "type": "string",
    }
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
    lines = [f"{json.dumps(name)}: {json.dumps(group)}" for name, group in schema.pop("$defs").items()]
    return json.dumps(schema)[:-1] + ', "$defs": {\n' + ",\n".join(lines) + "\n}}\n"


def _widen(node: Node, groups: Node) -> Node:
    notes = {key: node[key] for key in ("description", "default") if key in node}
    return notes | {"anyOf": [form for each in node.get("anyOf", [node]) for form in _forms(each, groups)]}


def _forms(node: Node, groups: Node) -> list[Node]:
    node = {key: value for key, value in node.items() if key not in ("title", "description", "default")}
    if "items" in node:
        item = _widen(node["items"], groups)
        return [node | {"items": item}, *item["anyOf"], NOTHING]
    if "prefixItems" in node:
        return [node | {"prefixItems": [_widen(each, groups) for each in node["prefixItems"]]}]
    if "properties" in node:
        return [
            node | {"properties": {key: _widen(each, groups) for key, each in node["properties"].items()}}
        ]
    if group := _group(node, groups):
        name = group["properties"].get("name")
        return [node, NOTHING, *(_forms(name, groups) if name else [])]
    if node.get("type") == "string" and "enum" not in node:
        return [node, {"type": "number"}]
    if node.get("type") == "object":
        return [node, NOTHING]
    return [node] if node == NOTHING or "anyOf" in node else [node, FROM_ENVIRONMENT]


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(page(), encoding="utf-8")
    Path(__file__).with_name("config.schema.json").write_text(editor_schema(), encoding="utf-8")
    (Path(__file__).parent / "reference/join.md").write_text(
        page(JoinConfig, JOIN_INTRODUCTION), encoding="utf-8"
    )
