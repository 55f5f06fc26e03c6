"""Finds the files that have landed in a partition after its pass, so that a later pass trains them."""

from collections.abc import Iterator
from typing import NamedTuple

from passes.inputs.too_late import LateWarnings
from passes.inputs.trained import TrainedPartition, TrainedPartitions, due_for_listing
from passes.inputs.vetting import Vetting
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.arrival.lookups import kind_of, list_if_there, ready_path
from ps_trainer.data.arrival.template import Template
from ps_trainer.data.files import DataFile
from ps_trainer.storage import is_url, redact

# How often partitions are listed again, as `due_for_listing` takes it. A store's listings cost more, and so
# do those of short passes, since these are many. The first pass after a restore catches up.
MANY_LOOKS, FEW_LOOKS, FIRST_LOOKS = 12, 2, 36


class LateFiles(NamedTuple):
    template: Template
    partition: TrainedPartition
    files: list[DataFile]

    @property
    def path(self) -> str:
        return self.template.name(self.partition.start)


class LateSearch:
    def __init__(self, config: Config, templates: list[Template], warnings: LateWarnings) -> None:
        self._config, self._data, self._templates, self._warnings = config, config.data, templates, warnings
        self._vetting = Vetting(config.dataset)

    def take_over(self, trained: TrainedPartitions) -> TrainedPartitions:
        """Begins to watch a checkpoint's partitions, and returns them under the paths that they have now.

        One that is nowhere in the config's paths any more is forgotten.
        """
        kept: TrainedPartitions = {}
        for shown, partition in trained.items():
            if template := self._template_of(shown, partition) or self._moved_to(partition, trained | kept):
                kept[redact(path := template.name(partition.start))] = partition
                self._warnings.watch(path, partition)
        return kept

    def find(
        self, trained: TrainedPartitions, pass_: Pass | None, is_first: bool = False
    ) -> Iterator[LateFiles]:
        """Lists the partitions that are due in this pass. Without a pass, all that still take late files."""
        hours = self._data.late_hours
        if pass_:
            is_cheap = pass_.minutes >= 60 and not any(map(is_url, self._config.at(pass_).awaited.path))
            looks = FIRST_LOOKS if is_first else MANY_LOOKS if is_cheap else FEW_LOOKS
            minute, due = pass_.start, due_for_listing(trained, pass_, hours, looks)
        else:
            minute, due = max((each.end for each in trained.values()), default=0), list(trained)
        for shown in due:
            if not (partition := trained[shown]).takes_late_files(minute, hours):
                continue
            if (template := self._template_of(shown, partition)) and (
                files := self._new_files(template.name(partition.start), partition)
            ):
                yield LateFiles(template, partition, files)

    def has_all(self, trained: TrainedPartitions) -> bool:
        """Whether these partitions are ready, and hold their trained files unchanged."""
        for shown, partition in trained.items():
            if not (template := self._template_of(shown, partition)):
                return False
            path = template.name(partition.start)
            is_ready = self._data.on_missing == "skip" or kind_of(ready_path(path, self._data), self._data)
            if not is_ready or partition.was_rewritten(path, list_if_there(path, self._data)):
                return False
        return True

    def _new_files(self, path: str, partition: TrainedPartition) -> list[DataFile]:
        files = list_if_there(path, self._data)
        if partition.was_rewritten(path, files):
            self._warnings.warn(path, files)
            return []
        late = partition.unknown(path, files)
        # A partition that was skipped as overdue is not read until it has its marker.
        if not late or not (partition.sizes or kind_of(ready_path(path, self._data), self._data)):
            return []
        trained, sound = sorted(set(files).difference(late)), []
        for file in late:
            if text := self._vetting.objection(file, trained):
                self._warnings.leave_out(file, text)
            else:
                sound.append(file)
        return sound

    def _template_of(self, shown: str, partition: TrainedPartition) -> Template | None:
        return next((each for each in self._templates if redact(each.name(partition.start)) == shown), None)

    def _moved_to(self, partition: TrainedPartition, known: TrainedPartitions) -> Template | None:
        """The template of a new place that holds all the files that were trained."""
        for template in map(Template, self._config.at(partition.pass_).awaited.path):
            path = template.name(partition.start)
            if redact(path) in known:
                continue
            files = list_if_there(path, self._data)
            # Among several places, one with files could be taken for another that was empty.
            is_certain = partition.sizes or not files or len(self._config.awaited.path) == 1
            if is_certain and not partition.was_rewritten(path, files):
                return template
        return None
