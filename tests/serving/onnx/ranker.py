"""A ranker like one in Java or Go: it has only inputs.json, the manual's id rules, XXH64 and ONNX Runtime.

python ranker.py FOLDER < rows.json

Of the id rules it has those for whole numbers, booleans, fractions and text.
"""

import json
import math
import re
import struct
import sys
import unicodedata
from pathlib import Path

import numpy as np
import onnxruntime
import xxhash


def id_of(text, port, rules):
    by_value = rules["ids_by_value"]
    if re.fullmatch(r"[-+]?\d+(\.0+)?" if by_value else r"-?(0|[1-9]\d*)(\.0+)?", text):
        return int(text.partition(".")[0]) % 2**64
    if by_value and port["type"] != "text":
        if text.lower() in ("true", "false"):
            return int(text.lower() == "true")
        if re.fullmatch(r"[-+]?\d*\.\d+", text):
            return int.from_bytes(struct.pack("<d", float(text)), "little")
    return xxhash.xxh64_intdigest((unicodedata.normalize("NFC", text) if by_value else text).encode())


def items_of(cell, port, rules):
    """The texts in a cell, and None for each missing one."""
    if isinstance(cell, str) and port["separator"]:
        cell = cell.split(port["separator"])
    texts = (
        "" if each is None else str(each).strip() for each in (cell if isinstance(cell, list) else [cell])
    )
    return [None if not text or text in rules["missing_words"] else text for text in texts]


def value_of(text, port, rules):
    if port["holds"] == "numbers":
        return math.nan if text is None else float(text)
    weight, mark = 1.0, port["weight_separator"]
    if text and mark and mark in text:
        text, _, weight = text.rpartition(mark)
    if port["holds"] == "weights":
        return float(weight)
    if text is None:
        return rules["missing_id"]
    return (id_of(text, port, rules) + 2**63) % 2**64 - 2**63


def input_of(rows, port, rules):
    cells = [items_of(row.get(port["column"]), port, rules) for row in rows]
    values = [[value_of(text, port, rules) for text in cell] for cell in cells]
    if len(port["shape"]) == 1:
        return np.array([only for (only,) in values], port["dtype"])
    width = port["shape"][1] if port["holds"] == "numbers" else max(map(len, values), default=0)
    filler = {"numbers": math.nan, "ids": rules["filler_id"], "weights": 0}[port["holds"]]
    filled = [own + [filler] * (width - len(own)) for own in values]
    return np.array(filled, port["dtype"]).reshape(len(rows), width)


def rank(folder, requests):
    rules = json.loads(Path(folder, "inputs.json").read_text())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)
    feeds = ({port["name"]: input_of(rows, port, rules) for port in rules["inputs"]} for rows in requests)
    return [session.run(["score"], feed)[0] for feed in feeds]


if __name__ == "__main__":
    scores = rank(sys.argv[1], json.load(sys.stdin))
    assert not {"ps_trainer", "torch"} & sys.modules.keys()
    print(json.dumps([each.tolist() for each in scores]))
