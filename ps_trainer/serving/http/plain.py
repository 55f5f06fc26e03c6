"""The JSON of `POST /predict`."""

import re

import msgspec
import numpy as np

from ps_trainer.data.requests import Request, RequestReader
from ps_trainer.errors import UserError
from ps_trainer.serving.http.limits import MAX_ROWS, check_json, check_size

_EXAMPLE = '{"context": {"user": 7}, "rows": [{"item": "a1"}, {"item": "a2"}]}'


class _PlainBody(msgspec.Struct, forbid_unknown_fields=True):
    """Values stay raw JSON, so that the parser of training files reads them."""

    rows: list[dict[str, msgspec.Raw]]
    context: dict[str, msgspec.Raw] | None = None


_decode = msgspec.json.Decoder(_PlainBody).decode


def read_request(body: bytes, reader: RequestReader) -> Request:
    check_json(body)
    try:
        # Rows are later parsed as JSON Lines, so raw values must hold no line feed. Both are white space.
        given = _decode(body.replace(b"\n", b"\r"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        row = re.search(r"`\$\.rows\[(\d+)\]`$", str(error))
        if row and isinstance(error, msgspec.ValidationError):
            raise UserError(f"row {int(row[1]) + 1}: is not an object of columns and values") from None
        raise UserError(f"the body must be JSON such as {_EXAMPLE}: {error!s:.200}") from None
    check_size(len(given.rows), MAX_ROWS, "rows")
    return reader.encode(given.rows, given.context or {})


def write_reply(scores: np.ndarray, dump: str) -> bytes:
    return msgspec.json.encode({"scores": scores.tolist(), "dump": dump})
