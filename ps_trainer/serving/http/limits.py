"""The limits on the size of a request, and the error that rejects one."""

import numpy as np

from ps_trainer.errors import UserError
from ps_trainer.kernels import kernel

MAX_HEADERS, MAX_HEADER_BYTES = 100, 16 << 10
MAX_BODY_BYTES = 8 << 20
MAX_ROWS = 10_000
MAX_VALUES = 1_000_000
MAX_PLACES = 5_000_000  # rows times the places of a row, which a long sequence takes even when it is empty
MAX_DEPTH = 16

_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST = b'"\\,{}[]'


class Rejection(UserError):
    """An error with its own HTTP status. Any other `UserError` gets 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def overloaded() -> Rejection:
    return Rejection(503, "the server is overloaded; try again later")


def check_size(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise Rejection(413, f"the request has more than the limit of {limit:,} {unit}; send it in parts")


def check_rows(count: int, row_width: int) -> None:
    check_size(count, max(min(MAX_ROWS, MAX_PLACES // row_width), 1), "rows")


def check_json(text: bytes) -> None:
    """Refuses JSON that is too deep or has too many values, before any memory is spent on parsing it."""
    depth, values = _measure(np.frombuffer(text, np.uint8))
    if depth > MAX_DEPTH:
        raise UserError(f"the request is nested deeper than the limit of {MAX_DEPTH} levels")
    check_size(values, MAX_VALUES, "values")


@kernel
def _measure(text: np.ndarray) -> tuple[int, int]:
    depth = deepest = values = 0
    in_string = escaped = False
    for letter in text:
        if in_string:
            in_string = escaped or letter != _QUOTE
            escaped = not escaped and letter == _BACKSLASH
        elif letter == _QUOTE:
            in_string = True
        elif letter == _COMMA:
            values += 1
        elif letter in (_OPEN, _OPEN_LIST):
            depth, values = depth + 1, values + 1
            deepest = max(deepest, depth)
        elif letter in (_CLOSE, _CLOSE_LIST):
            depth -= 1
    return deepest, values
