"""Keeps a catalogue's index in step with the served dump and with the catalogue's files."""

import logging
import time

from ps_trainer.data.files import DataFile, list_named
from ps_trainer.errors import Failure, UserError
from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.retrieval.catalogue import Catalogue, item_reader, read_catalogue
from ps_trainer.serving.retrieval.index import ItemIndex
from ps_trainer.table.rowmap import Memory

log = logging.getLogger("ps_trainer")


class CatalogueError(UserError):
    """The files hold no catalogue for the model, or the model retrieves nothing."""


class CatalogueFollower:
    def __init__(self, path: str, memory: Memory) -> None:
        self._path, self._memory = path, memory
        self._files: list[DataFile] = []  # as they were when they were last read
        self._catalogue: Catalogue | None = None
        self._indexed: tuple[ServedModel, ItemIndex] | None = None
        self.problem = ""
        """Why the files cannot be used, while the items that they last held are."""

    def index_for(self, model: ServedModel) -> ItemIndex:
        """The same index as before, unless the model or the files have changed.

        Broken files hold back no dump, which may be a rollback, unless the model reads other features now.
        """
        is_usable, files = False, list[DataFile]()
        try:
            is_usable = self._catalogue is not None and self._catalogue.data == item_reader(model).data
            if (files := list_named(self._path)) != self._files or not is_usable:
                self._index(model, read_catalogue(model, self._path))
                self._files, self.problem = files, ""
        except Failure as error:
            is_wrong = isinstance(error, UserError)  # otherwise the same files are worth another try
            if not is_usable:
                raise CatalogueError(f"--items: {error}") if is_wrong else error from None
            if str(error) != self.problem:
                log.warning("still serving the items that were read before: %s", error)
            self._files, self.problem = files if is_wrong else [], str(error)
        assert self._catalogue and self._indexed
        if self._indexed[0] is not model:
            self._index(model, self._catalogue)
        return self._indexed[1]

    def _index(self, model: ServedModel, catalogue: Catalogue) -> None:
        start = time.perf_counter()
        self._indexed, self._catalogue = (model, ItemIndex(model, catalogue, self._memory)), catalogue
        log.info("indexed %s items in %.1f s", f"{len(catalogue.ids):,}", time.perf_counter() - start)
