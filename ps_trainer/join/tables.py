"""Side tables: finds the row of each that held at an impression's time."""

from pathlib import Path

from ps_trainer.data.features.columns import folder_columns
from ps_trainer.data.files import DataFile, list_named
from ps_trainer.errors import UserError
from ps_trainer.join.counts import Counts, table_key
from ps_trainer.join.inputs.staging import Delivery, Input, Stager
from ps_trainer.join.settings import JoinConfig
from ps_trainer.join.state import State


class TableLookup:
    def __init__(self, config: JoinConfig, state: State, counts: Counts, number: int) -> None:
        self._settings, self._number, self._key = config.tables[number], number, table_key(number)
        self._db, self._counts, self._data = state.db, counts, config.data.to_dataset()
        self._prefix = f"table_{number}_"
        source = Input(self._key, self._settings, {"key": self._settings.keys}, prefix=self._prefix)
        self._stager = Stager(config, state, counts, source)
        self._listed: list[DataFile] = []
        self._staged: list[Path] = []

    def look_up(self, impressions: str) -> tuple[str, list[str]]:
        """Gives a subquery for the `serial` of each impression that is found, and its other columns."""
        self._refresh()
        db, key = self._db, f"table_key_{self._number}"
        rows = db.view(self._staged, ["serial", "key"])
        found = db.table(f"""
            SELECT shown.serial, version FROM {impressions} shown ASOF JOIN (
                SELECT key, time, max(serial) AS version FROM {rows}
                WHERE key IN (SELECT {key} FROM {impressions}) GROUP BY ALL
            ) held ON shown.{key} = held.key AND shown.time >= held.time""")
        total, matched = db.one(
            f"SELECT (SELECT count(*) FROM {impressions}), (SELECT count(*) FROM {found})"
        )
        self._counts.of(self._key)["not found"] += total - matched
        self._counts.add_evidence(self._key, total, matched)
        columns = ", ".join(["found.serial", *self._columns(rows)])
        return (
            f"(SELECT {columns} FROM {found} found JOIN {rows} held ON version = held.serial)",
            self._columns(rows),
        )

    def _refresh(self) -> None:
        """Reads the table again if its files have changed."""
        path = self._settings.path
        if (listed := list_named(path, self._data)) == self._listed:
            return
        for file in self._staged:
            file.unlink()
        deliveries = [Delivery(file, folder_columns(file.path.removeprefix(path))) for file in listed]
        self._listed, self._staged = listed, self._stager.stage(deliveries, self._db.lasting_file)
        if not self._settings.time:
            self._refuse_versions()

    def _refuse_versions(self) -> None:
        """Without times, the newest version of a row would stand in the rows from before it."""
        rows = self._db.view(self._staged, ["key"])
        (count,) = self._db.one(f"""
            SELECT count(*) - count(DISTINCT key)
            FROM (SELECT DISTINCT {", ".join(["key", *self._columns(rows)])} FROM {rows})
            WHERE key IS NOT NULL""")
        if count:
            raise UserError(
                f"{self._key}: {count:,} rows have the same {', '.join(self._settings.keys)} as another, "
                f"and other values; set {self._key}.time to the column that says from when each holds, "
                "or add to its keys"
            )

    def _columns(self, view: str) -> list[str]:
        return [name for name in self._db.types(view) if name.startswith(self._prefix)]
