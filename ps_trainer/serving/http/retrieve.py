"""`POST /retrieve`: the best items of the catalogue for one query."""

from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from ps_trainer.errors import UserError
from ps_trainer.serving.http.limits import MAX_ROWS, Rejection
from ps_trainer.serving.http.plain import decode_body
from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.retrieval.catalogue import identifying_feature
from ps_trainer.serving.retrieval.index import ItemIndex
from ps_trainer.serving.retrieval.towers import feature_reader, tower_reader, towers_of

MAX_RESULTS = 1000
_EXAMPLE = '{"context": {"user": 7}, "k": 10, "exclude": ["a1"]}'


class _RetrieveBody(msgspec.Struct, forbid_unknown_fields=True):
    context: dict[str, msgspec.Raw]
    k: Annotated[int, msgspec.Meta(ge=1, le=MAX_RESULTS)] = 10
    exclude: Annotated[list[str | int | float | None], msgspec.Meta(max_length=MAX_ROWS)] | None = None


class Retrieved(NamedTuple):
    reply: dict[str, Any]
    lacking: frozenset[str]  # the added columns that the context left out
    counts: np.ndarray  # of the context's features


class Retriever:
    """A dump, and the index that was built with it."""

    def __init__(self, model: ServedModel, index: ItemIndex) -> None:
        self._model, self._index, (self._tower, _) = model, index, towers_of(model)
        _, feature = identifying_feature(model)
        self._queries, self._item_column = tower_reader(model, self._tower), feature.column_name
        self._items = feature_reader(model.spec.data, (feature.name,)).requests

    def warm_up(self) -> None:
        context = dict.fromkeys(self._queries.requests.columns.names)
        self.answer(msgspec.json.encode({"context": context, "exclude": [None]}))

    def answer(self, body: bytes) -> Retrieved:
        given = decode_body(body, _RetrieveBody, _EXAMPLE)
        try:
            rows, lacking = self._queries.rows_of(self._queries.requests.encode([given.context], {}))
        except UserError as error:
            raise UserError(f"context: {str(error).partition(': ')[2]}") from None
        (query,) = self._model.embed(self._tower, rows, lacking)
        if not np.isfinite(query).all():
            raise Rejection(422, "context: the model gives it no finite vector; check its numbers")
        items, scores = self._index.search(query, given.k, self._ids_of(given.exclude or []))
        reply = {"items": items, "scores": scores.tolist(), "dump": self._model.name}
        return Retrieved(reply, lacking, self._model.count_features(rows))

    def _ids_of(self, items: list[Any]) -> np.ndarray:
        if not items:
            return np.empty(0, np.uint64)
        request = self._items.encode([{self._item_column: item} for item in items], {}, " of exclude")
        return self._items.join([request]).ids
