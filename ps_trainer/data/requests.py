"""Reads requests for scores: rows in memory, with a context that holds what all of them share.

Plain values are encoded as JSON Lines, which is fast for a few rows and lets many requests be parsed in
one call. Other values go through Arrow. Either way, a request gets the same ids as a file would.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from ps_trainer.data.cells.block import UNUSED, Block
from ps_trainer.data.cells.ids import AS_TEXT, BY_VALUE
from ps_trainer.data.features.misspelt import lacking_columns, respelt
from ps_trainer.data.formats import arrow, jsonl, tokens
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import Rows
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset, DataSpec

Row = dict[str, Any]

# JSON has no NaN, and writes a large float in another way than Arrow does, so those are not plain.
_Scalar = bool | int | Annotated[float, msgspec.Meta(gt=-1e10, lt=1e10)] | str | None
_PlainRows = list[dict[str, _Scalar | list[_Scalar]]]
_FEW_ROWS = 512  # for more, Arrow is faster
_MOST_NAMES = 1000  # the most unknown columns that are searched for a misspelt feature
_PART_IDS = 1 << 18  # so many ids are looked up at once
# The limits of a server's requests: on the copies of a context that crosses need, and on all ids.
_MOST_COPIED_VALUES, _MOST_COPIED_BYTES, _MOST_IDS = 1_000_000, 8 << 20, 8 << 20
_encode_lines = msgspec.json.Encoder().encode_lines


class Request(NamedTuple):
    content: bytes | Rows  # JSON Lines, or rows that were read already. A context is the first row
    rows: int  # not counting the context
    context: frozenset[str]  # the columns that the context holds
    source: str = ""  # what an error says after the number of a row
    lacking: frozenset[str] = frozenset()  # the added columns that it leaves out, which are read as missing

    @property
    def length(self) -> int:
        return self.rows + bool(self.context)


class RequestReader:
    """Threads may share one. Whatever cannot be read raises a `UserError` that names the row.

    A request that is `limited` is refused if crosses would make it too large, before they are made.
    """

    def __init__(self, data: DataSpec) -> None:
        self._reader = Reader(Dataset.of(data), batch_size=1, training=False, labels_optional=True)
        columns, self._features = self._reader.features_only
        self.columns, self._names = columns, frozenset(columns.names)
        self.row_width = data.row_width
        self._texts = [name for name in columns.id_names if columns[name]["rule"] == BY_VALUE + AS_TEXT]
        self._name_table = tokens.name_table(columns.index)
        self._sources = [{part.column_name for part in parts} for parts in columns.parts]
        self._dense_columns = [feature.column_name for feature in data.dense for _ in range(feature.size)]

    def read(self, rows: Any, context: Mapping[str, Any] | None = None, *, limited: bool = False) -> Request:
        """Takes a list of dicts, a dict of columns, an Arrow table or a pandas frame."""
        if not isinstance(context, Mapping | None):
            raise UserError(f'context: got {type(context).__name__}; give a dict, such as {{"user": 7}}')
        context = dict(context or {})
        if isinstance(rows, list | tuple):
            for number, row in enumerate(rows, 1):
                if not isinstance(row, Mapping):
                    raise UserError(f"row {number} of the input: got {type(row).__name__}; give a dict")
        # Without `missing_by_value`, a number is a missing word in JSON but not in Arrow.
        data = self.columns.data
        if (data.missing_by_value or not data.missing_words) and (few := self._few_rows(rows)) is not None:
            with suppress(msgspec.ValidationError, UnicodeEncodeError):
                plain = msgspec.convert([context, *few], _PlainRows)
                # JSON would give a float a spelling, and so hide it from a feature that takes only text.
                if not any(type(row.get(name)) is float for name in self._texts for row in plain):
                    return self.encode(plain[1:], plain[0], " of the input", limited=limited)
        return self._read_with_arrow(rows, context, limited)

    def encode(self, rows: list[Row], context: Row, source: str = "", *, limited: bool = False) -> Request:
        """Takes rows of plain values, or of pieces of JSON. Their values are checked by `join`."""
        if not rows:
            return Request(b"", 0, frozenset())
        names = set().union(*rows)
        if not names <= self._names:
            rows = list(respelt(rows, self.columns, source))
            names = set().union(*rows)
        given = names.union(context)
        lacking = lacking_columns(given, self.columns, "row 1" + source)
        if not self._names <= given | lacking:
            spelling = self._spelling(given | lacking, "row 1" + source)
            context, *rows = ({spelling.get(key, key): row[key] for key in row} for row in (context, *rows))
            names = set().union(*rows)
        if not (shared := self._names.intersection(context)):
            return Request(_encode_lines(rows), len(rows), shared, source, lacking)
        for name in sorted(shared & names):
            number = next(number for number, row in enumerate(rows, 1) if name in row)
            raise _given_twice(f"row {number}{source}", name)
        if crossed := self._crossed(context, len(rows), limited):
            rows = [row | crossed for row in rows]
        return Request(_encode_lines([context, *rows]), len(rows), shared, source, lacking)

    def join(self, requests: Sequence[Request]) -> Rows:
        """The rows of all the requests, with each context before the rows that share it."""
        parts: list[Any] = []
        for is_text, group in groupby(requests, lambda request: isinstance(request.content, bytes)):
            alike = list(group)
            contents: list[Any] = [request.content for request in alike]
            if is_text:
                count = sum(request.length for request in alike)
                block = jsonl.block_of(b"".join(contents), count, self._name_table)
                contents = [self._features.read(block)]
                if len(contents[0]) < count:
                    raise self._first_fault(block, alike)
            parts += contents
        return Rows.concat(parts)

    def parts(self, requests: Sequence[Request], most_rows: int) -> Iterator[tuple[Sequence[Request], Rows]]:
        """What `join` gives, in parts that are small enough to score at once. Each has its own contexts."""
        joined, start = self.join(requests), 0
        if len(joined) <= most_rows and len(joined.ids) <= _PART_IDS:
            yield requests, joined
            return
        for request in requests:
            first, end = start + bool(request.context), start + request.length
            context, rows, start = joined.slice(start, first), joined.slice(first, end), end
            ids_before = rows.offsets[: -1 : max(rows.features, 1)]
            by_ids = np.flatnonzero(np.diff(ids_before // _PART_IDS)) + 1
            for ends in pairwise(sorted({*range(0, len(rows), most_rows), *by_ids.tolist(), len(rows)})):
                part = rows.slice(*ends)
                yield [request._replace(rows=len(part))], Rows.concat([context, part])

    def samples(self) -> list[Request]:
        """Requests for warming up: a row of missing values as JSON Lines, and one through Arrow."""
        row = dict.fromkeys(self._names)
        return [self.encode([row], {}), self._read_with_arrow([row], {})]

    def shared_by(self, context: frozenset[str]) -> tuple[np.ndarray, np.ndarray]:
        """Which dense values and which sparse features depend on nothing but these columns."""
        dense = np.array([name in context for name in self._dense_columns], bool)
        return dense, np.array([sources <= context for sources in self._sources], bool)

    def _crossed(self, context: Row, rows: int, limited: bool) -> Row:
        """The context's columns that are crossed with a column of the rows, so that each row needs them."""
        shared = context.keys()
        names = set().union(*(sources & shared for sources in self._sources if not sources <= shared))
        crossed = {name: context[name] for name in sorted(names)}
        if crossed and limited:
            text = msgspec.json.encode(list(crossed.values()), enc_hook=lambda array: array.tolist())
            most = min(_MOST_COPIED_BYTES // len(text), _MOST_COPIED_VALUES // (text.count(b",") + 1))
            if rows > max(most, 1):
                raise UserError(
                    f"context: {', '.join(crossed)} is too long to cross with {rows:,} rows; "
                    f"send up to {max(most, 1):,} at a time"
                )
        return crossed

    def _spelling(self, names: set[Any], place: str) -> dict[str, str]:
        """Maps the names that were given to those of the config, which may differ in case and spaces."""
        given = sorted(names, key=str)
        if len(given) > len(self._names) + _MOST_NAMES:
            given = sorted(self._names.intersection(given))
        found = self.columns.find(list(map(str, given)), place).tolist()
        return {name: self.columns.names[at] for name, at in zip(given, found, strict=True) if at != UNUSED}

    def _first_fault(self, block: Block, requests: list[Request]) -> UserError:
        row = at = int(np.flatnonzero(block.rows["fault"])[0])
        for request in requests:
            if at < request.length:
                break
            at -= request.length
        number = at + (not request.context)
        place = f"row {number}{request.source}" if number else "context"
        return UserError(f"{place}: {self.columns.explain(block, row)}")

    def _few_rows(self, rows: Any) -> Sequence[Any] | None:
        """The input as a list of dicts, if it is small and that is quick to make."""
        if isinstance(rows, list | tuple):
            return rows if len(rows) <= _FEW_ROWS else None
        if not isinstance(rows, dict):
            return None
        columns = [each if type(each) is list else self._as_list(name, each) for name, each in rows.items()]
        lengths = set(map(len, columns))
        if len(lengths) == 1 and 0 < lengths.pop() <= _FEW_ROWS:
            return [dict(zip(rows, values, strict=True)) for values in zip(*columns, strict=True)]
        return None

    def _as_list(self, name: str, values: Any) -> list[Any]:
        """A short array of numbers as a list, and anything else as an empty one."""
        # As an id, a float32 is not the same as the float64 of equal value.
        kinds = "iu" if name in self.columns.id_names else "iuf"
        is_short = type(values) is np.ndarray and values.ndim and len(values) <= _FEW_ROWS
        return values.tolist() if is_short and values.dtype.kind in kinds else []

    def _read_with_arrow(self, rows: Any, context: Row, limited: bool = False) -> Request:
        most_ids = _MOST_IDS if limited else None
        count = None
        if isinstance(rows, list | tuple):
            if not (count := len(rows)):
                return self.encode([], {})
            rows = respelt(rows, self.columns, " of the input")
            rows = {name: [row.get(name) for row in rows] for name in set().union(*rows)}
        names = arrow.column_names(rows, "the input")
        lacking = lacking_columns({*names, *context}, self.columns, "the input")
        if not context and not lacking:
            read = self._reader.from_columns(rows, most_ids)
            return Request(read, len(read), frozenset())
        spelling = self._spelling({*names, *context, *lacking}, "the input")
        context = {spelling[name]: value for name, value in context.items() if name in spelling}
        columns = {spelling.get(name, name): rows[name] for name in names}
        for name in sorted(context.keys() & columns.keys()):
            raise _given_twice("the input", name)
        if count is None:
            count = max((len(values) for values in columns.values() if hasattr(values, "__len__")), default=0)
        shared = frozenset(context)
        try:
            first = (
                [self._reader.from_columns({name: [context.get(name)] for name in self._names})]
                if shared
                else []
            )
        except UserError as error:
            raise UserError(f"context: {str(error).partition(': ')[2]}") from None
        columns |= dict.fromkeys(shared | lacking, pa.nulls(count))
        columns |= {name: [value] * count for name, value in self._crossed(context, count, limited).items()}
        read = Rows.concat([*first, self._reader.from_columns(columns, most_ids)])
        return Request(read, count, shared, lacking=lacking)


def _given_twice(place: str, name: str) -> UserError:
    return UserError(f'{place}: column "{name}" is in the context too; give it in one of the two places')
