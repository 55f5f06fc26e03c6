"""Gives up on a file with almost no good rows, since a small compressed file can take hours to read."""

from collections.abc import Callable

from ps_trainer.data.cells.block import Block
from ps_trainer.errors import UserError

MOST_LINES, MOST_BYTES = 2_000_000, 512 << 20  # a spreadsheet may end with a million blank rows


class Waste:
    """Counts the lines of one split that are bad or blank."""

    def __init__(self, place: str, max_bad_rows: float = 0) -> None:
        self._place, self._share = place, max(max_bad_rows, 0.9)
        self._lines = self._wasted = self._wasted_bytes = 0

    def add(self, block: Block, wasted: int, explain: Callable[[Block, int], str]) -> None:
        self._lines += len(block.rows)
        self._wasted += wasted
        self._wasted_bytes += block.size * wasted // len(block.rows)
        is_much = self._wasted > MOST_LINES or self._wasted_bytes > MOST_BYTES
        if wasted and is_much and self._wasted > self._share * self._lines:
            row = int(block.rows["fault"].argmax())
            raise UserError(
                f"{self._place}: {self._wasted:,} of {self._lines:,} lines cannot be read, so the rest was "
                f"not tried. Mend or remove the file. Line {block.line_of(row)}: {explain(block, row)}"
            )
