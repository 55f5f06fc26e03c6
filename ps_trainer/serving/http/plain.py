"""The JSON of `POST /predict`."""

import re
from typing import TypeVar

import msgspec

from ps_trainer.data.requests import Request, RequestReader
from ps_trainer.errors import UserError
from ps_trainer.serving.http.limits import check_json, check_rows

Body = TypeVar("Body")

_EXAMPLE = '{"context": {"user": 7}, "rows": [{"item": "a1"}, {"item": "a2"}]}'


class _PlainBody(msgspec.Struct, forbid_unknown_fields=True):
    """Values stay raw JSON, so that the parser of training files reads them."""

    rows: list[dict[str, msgspec.Raw]]
    context: dict[str, msgspec.Raw] | None = None


def read_request(body: bytes, reader: RequestReader) -> Request:
    given = decode_body(body, _PlainBody, _EXAMPLE)
    check_rows(len(given.rows), reader.row_width)
    return reader.encode(given.rows, given.context or {}, limited=True)


def decode_body(body: bytes, kind: type[Body], example: str) -> Body:
    check_json(body)
    try:
        # Rows are later parsed as JSON Lines, so raw values must hold no line feed. Both are white space.
        return msgspec.json.decode(body.replace(b"\n", b"\r"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        row = re.search(r"`\$\.rows\[(\d+)\]`$", str(error))
        if row and isinstance(error, msgspec.ValidationError):
            raise UserError(f"row {int(row[1]) + 1}: is not an object of columns and values") from None
        raise UserError(f"the body must be JSON such as {example}: {error!s:.200}") from None
