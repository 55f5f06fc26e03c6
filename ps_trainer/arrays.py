"""The type of a set of named arrays, such as one file of a snapshot holds."""

import json
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def to_json_array(value: Any) -> np.ndarray:
    """The bytes of its JSON, for a file that holds only arrays."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)
