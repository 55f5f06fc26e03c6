"""Turns what formats 1 and 2 stored into what the present format holds. No other module knows them.

Each function takes one kind of stored thing as plain values, just after it is parsed. Nothing is rewritten
on the disk. The defaults here are those of the release that wrote the data, so they must never follow the
config's.
"""

import json
from typing import Any

import numpy as np

from ps_trainer.arrays import Arrays, to_json_array
from ps_trainer.spec import ModelSpec

Json = dict[str, Any]

_TAIL_BINS = 2048  # that format 3 has on each side of a histogram


def manifest(stored: Json) -> Json:
    """Formats 1 and 2 stored the job's whole config, in dumps too, and the baseline within the state."""
    if stored["version"] >= 3:
        return stored
    config, state = stored["config"], stored["state"]
    spec = _spec(config)
    baseline = state.get("baseline") or {"passes": 0, "sums": {}}
    sums = [baseline["sums"].get(str(float(each)), [0.0] * 3) for each in spec["stats"]]
    is_checkpoint = "steps" in state
    return stored | {
        "spec": spec,
        "baseline": {"passes": baseline["passes"], "sums": sums},
        "settings": _settings(config) if is_checkpoint else {},
        "state": _state(state, config) if is_checkpoint else {},
    }


def arrays(version: int, role: str, stored: Arrays, spec: ModelSpec) -> Arrays:
    if version >= 3:
        return stored
    if role == "dense":
        return _label_scale(stored, spec.data.regressions) | _idle_layers(spec) | _first_order(spec) | stored
    if role == "tallies":
        # The sum of the labels' squares came last to a tally's sums.
        sums = {
            name: np.pad(each, ((0, 0), (0, 1))) for name, each in stored.items() if name.endswith("/sums")
        }
        bins = {name: _bin_numbers(each) for name, each in stored.items() if name.endswith("/filled")}
        return _scorecard(stored, "day/") | _scorecard(stored, "pass/") | stored | sums | bins
    if "about" in stored:  # a file of keys; those of format 1 have no stats
        about = {"half_lives": []} | json.loads(stored["about"].tobytes())
        return stored | {"about": to_json_array(about)} | _first_seen(stored, len(about["half_lives"]))
    return stored


def claim(stored: Json) -> Json:
    """The holder of an older lease renewed it every two seconds, and may still be running."""
    return {"delay": 0.0} | stored


def model_description(stored: Json) -> Json:
    """A rollback copies this file as it is, so a manifest of any format may name an old one."""
    return {"towers": {}} | stored


def summary(version: int, stored: Json) -> Json:
    """The summary of one pass, from the history."""
    if version >= 3:
        return stored
    lacking = {
        "features": {},
        "late_files": [],
        "seen_before": False,
        "write_seconds": 0.0,
        "label_std": None,
        "unhealthy": None,
    }
    return lacking | {"acceptable": bool(stored.get("held"))} | stored


def _spec(config: Json) -> Json:
    """A key that these formats left out while it was unset has that same default in the spec."""
    data, train = config["data"], config["train"]
    labels: list[Json] = [{"name": each} if isinstance(each, str) else each for each in data["label"]]
    for label in labels:
        label["losses"] = [term["name"] for term in label.get("loss") or train["loss"]]
    return {
        "data": data | {"labels": labels},
        "tables": _tables(config),
        "stats": config["embedding"].get("stats", []),
        "name": config["model"]["name"],
        "args": config["model"]["args"],
        "phases": [phase["name"] for phase in train.get("phases", ())],
        "seed": config["seed"],
        "timezone": config["passes"]["timezone"],
        "threshold": config["monitor"]["threshold"],
        "batch_size": train["batch_size"],
        "dump_minutes": min(config["passes"]["minutes"] * config["passes"]["dump_every"], 1440),
    }


def _tables(config: Json) -> Json:
    """A feature's own settings for its table were stored as the user wrote them, such as "Adam" or "8"."""
    tables: dict[str, Json] = {}
    for feature in config["data"]["sparse"]:
        common = {"dtype": "float32", "pretrained": False} | config["embedding"]
        table = tables.setdefault(feature["table"] or feature["name"], common)
        table |= feature["embedding"] | ({"pretrained": True} if feature.get("init_from") else {})
    for table in tables.values():
        optimizer = table["optimizer"]
        if isinstance(optimizer, dict):
            optimizer = optimizer.get("name") or config["embedding"]["optimizer"]["name"]
        table["optimizer"] = (optimizer or "adagrad").lower().replace("-", "_")
        table["dim"], table["click_weight"] = int(float(table["dim"])), float(table["click_weight"])
        table["dtype"] = table["dtype"].lower()
    return tables


def _state(state: Json, config: Json) -> Json:
    if progress := state["unfinished"]:
        progress = progress | {
            "totals": _totals(progress["ledger"]),
            "later": {name: _totals(each) for name, each in progress.get("later_phases", ())},
            "plan_digest": progress["pin"],
            "before": {},
            "doubted": [],
        }
    held = state["guard"]["held"]
    guard = state["guard"] | {"hold": held and {"reason": held, "since": 0, "tracks": []}}
    known = {"optimizer": config["train"]["optimizer"]["name"], "guard": guard, "holdout_digest": None}
    known |= {"remembers": False, "recent_rows": 0}
    return {"seen_until": 0, "partitions": {}} | state | known | {"progress": progress}


def _totals(totals: Json) -> Json:
    positions = {str(split): position for split, position in totals["positions"]}
    return {"label_sums": [0.0] * 3} | totals | {"positions": positions}


def _first_seen(keys: Arrays, half_lives: int) -> Arrays:
    """The stats lacked the pass in which a key was first seen, so it counts as the job's first."""
    if "stats" not in keys:
        return {}
    stats = keys["stats"]
    return {"stats": np.insert(stats, 2 + 2 * half_lives, stats[:, 0].clip(max=1), axis=1)}


def _label_scale(dense: Arrays, regressions: tuple[bool, ...]) -> Arrays:
    """A net that learned its labels in their own units had no such layer. It gets one that does nothing."""
    if not any(regressions):
        return {}
    return {
        "model/label_scale.is_scaled": np.array(regressions) & ("model/label_scale.moments" in dense),
        "model/label_scale.moments": np.array([[0.0], [1.0]]).repeat(len(regressions), axis=1),
        "model/label_scale.batches": np.zeros(()),
    }


def _idle_layers(spec: ModelSpec) -> Arrays:
    """The gates of the features and the priors of the labels, in the state in which they change no score."""
    features, labels = len(spec.data.sparse), len(spec.data.labels)
    return {
        "model/feature_gates.opening": np.zeros(features, np.float32),
        "model/feature_gates.is_gated": np.zeros(features, bool),
        "model/label_prior.offset": np.zeros(labels, np.float32),
        "model/label_prior.counts": np.zeros((4, labels)),
        "model/label_prior.is_open": np.zeros(labels, bool),
    }


def _first_order(spec: ModelSpec) -> Arrays:
    """These built-in models added the first number of every embedding to the logit."""
    if spec.name not in ("lr", "fm", "wide_deep", "deepfm", "dcn_v2", "dlrm", "din"):
        return {}
    dims = [spec.tables[each.table_name].dim for each in spec.data.sparse]
    return {"model/wide.firsts.chosen": np.array([at == 0 for dim in dims for at in range(dim)], np.float32)}


def _bin_numbers(filled: np.ndarray) -> np.ndarray:
    """A label's histogram had 8,192 bins, and no tails."""
    label, number = np.divmod(filled, 8192)
    return label * (8192 + 2 * _TAIL_BINS) + _TAIL_BINS + number


def _scorecard(tallies: Arrays, prefix: str) -> Arrays:
    """What a scorecard and the tallies of its slices lack. Format 1 stored only the tally of all rows."""
    if f"{prefix}rows" not in tallies:
        return {}
    index: Json = {"group": None, "halvings": 0, "ranked": [], "slices": {}, "features": []}
    lacking = {"index": to_json_array(index), "group_sums": np.empty(0), "hits": np.zeros(4)}
    own = (name for name in tallies if name.startswith(prefix) and name.endswith("/rows"))
    known = {name.removesuffix("rows") + "known": tallies[name] for name in own}
    return {prefix + name: array for name, array in lacking.items()} | known


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """`check` and `compare` print settings, so those that may hold the value of a secret are left out."""
    data, model = dict(config["data"]), dict(config["model"])
    data.pop("command", None)
    if ":" in model["name"]:
        del model["args"]
    return config | {"data": data, "model": model}
