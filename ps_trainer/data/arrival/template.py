"""A strftime template of partition names, with checks against templates that would repeat or lose rows."""

import re
from collections.abc import Sequence

from ps_trainer.clock import MINUTES_PER_DAY, to_datetime
from ps_trainer.config import Config
from ps_trainer.config.days import MinuteRange, parse_pass
from ps_trainer.errors import UserError
from ps_trainer.storage import redact

_DIRECTIVE = re.compile(r"%-?(.?)")
_MINUTES_OF = (
    dict.fromkeys("MRT", 1)
    | dict.fromkeys("HIkl", 60)
    | dict.fromkeys("p", 720)
    | dict.fromkeys("YyCmbBdejaAuwUWVGgFS%", MINUTES_PER_DAY)
)
_ADD_THE_DATE = "put the whole date (%Y, %m and %d) in the path, or shorten passes.days"
_ADD_THE_TIME = (
    "put the time (%H, %M) in the path, or raise data.partition_minutes and passes.minutes "
    "to what one partition holds (1440 for a day)"
)


class Template:
    def __init__(self, text: str, key: str = "data.path") -> None:
        self.text, self.key = text, key  # `key` is the setting that messages name
        directives = list(_DIRECTIVE.finditer(text))
        for directive in directives:
            if directive[1] not in _MINUTES_OF:
                raise UserError(
                    f'{key}: "{directive[0]}" in {self} is no part of a date; '
                    "use %Y, %m, %d, %H and %M, and write %% for a percent sign"
                )
        self.resolution = min((_MINUTES_OF[each[1]] for each in directives), default=MINUTES_PER_DAY)
        varying = next((each.start() for each in directives if each[1] != "%"), None)
        fixed = text if varying is None else text[: text.rfind("/", 0, varying) + 1]
        self.root = fixed.replace("%%", "%") or "."

    def __str__(self) -> str:
        return redact(self.text)

    def name(self, minute: int) -> str:
        return to_datetime(minute).strftime(self.text)

    def names_between(self, start: int, minutes: int) -> set[str]:
        """The names that shorter partitions within this one would have."""
        inner = range(start - start % self.resolution + self.resolution, start + minutes, self.resolution)
        return {self.name(minute) for minute in inner} - {self.name(start)}


def paths_with_spans(config: Config) -> list[tuple[tuple[str, ...], MinuteRange]]:
    """The paths of the job, its stages and its phases, each with the minutes for which they are read."""
    first, last = config.passes.span
    stages = [stage for stage in config.stages if stage.path]
    paths = [config.data.path, *(stage.path or () for stage in stages)]
    starts = [first, *(max(first, parse_pass(stage.start, config.passes.minutes)) for stage in stages)]
    ends = [*(start if last is None else min(start, last) for start in starts[1:]), last]
    own = [(phase.path, config.passes.span) for phase in config.train.phases if phase.path]
    return [
        (path, MinuteRange(start, end)) for path, start, end in zip(paths, starts, ends, strict=True)
    ] + own


def templates_of(config: Config) -> list[Template]:
    return [Template(path) for paths, _ in paths_with_spans(config) for path in paths]


def refuse_repeats(templates: Sequence[Template], span: MinuteRange, minutes: int) -> None:
    """Refuses a template that gives two partitions one name, since their rows would be trained twice."""
    seen: dict[str, tuple[Template, int]] = {}
    # Each partition of one day is tried, then one a day for a year. If any name repeats, one of these does.
    second_day, second_year = span.start + MINUTES_PER_DAY, span.start + 367 * MINUTES_PER_DAY
    end = second_year if span.end is None else min(span.end, second_year)
    for minute in (
        *range(span.start, min(second_day, end), minutes),
        *range(second_day, end, MINUTES_PER_DAY),
    ):
        for template in templates:
            name = template.name(minute)
            other, earlier = seen.setdefault(name, (template, minute))
            if other is not template:
                raise UserError(f"data.path: two of its paths lead to {redact(name)}; keep one of them")
            if earlier != minute:
                raise UserError(
                    f"data.path: {template} names the same place at {to_datetime(earlier):%Y-%m-%d %H:%M} "
                    f"and at {to_datetime(minute):%Y-%m-%d %H:%M}, so its rows would be trained twice; "
                    f"{_ADD_THE_DATE if minute - earlier >= MINUTES_PER_DAY else _ADD_THE_TIME}"
                )
