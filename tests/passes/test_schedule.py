"""The schedule, against plain references and against the mistakes of older trainers."""

import random
from datetime import UTC, datetime, timedelta
from itertools import groupby, islice
from zoneinfo import ZoneInfo

import pytest

from passes.schedule import due, ending, passes_from
from ps_trainer.clock import Pass, to_datetime, to_minute
from ps_trainer.config.passes import PassSettings

LENGTHS = [minutes for minutes in range(1, 1441) if 1440 % minutes == 0]


def names(days, minute=None, **settings):
    return [str(pass_) for pass_ in passes_from(PassSettings(days=days, **settings), minute)]


def test_one_day_is_24_hours_and_not_25():
    assert names("20240101+1") == [f"20240101/{number}" for number in range(1, 25)]


def test_the_last_day_of_a_range_is_whole():
    passes = names("20240228..20240301")
    assert (len(passes), passes[24], passes[-1]) == (72, "20240229/1", "20240301/24")


def test_pass_numbers_are_whole_and_keep_their_order_past_99():
    passes = list(passes_from(PassSettings(days="20240101+2", minutes=5), None))
    assert [repr(pass_.number) for pass_ in passes] == [str(number) for number in range(1, 289)] * 2
    assert sorted(set(passes)) == passes


@pytest.mark.parametrize("every", [24, 25, 1000])
def test_an_interval_of_a_whole_day_or_more_saves_each_day(every):
    settings = PassSettings(days="20240101+2", checkpoint_every=every, dump_every=every)
    saved = {
        str(pass_): due(settings, pass_) for pass_ in passes_from(settings, None) if any(due(settings, pass_))
    }
    assert saved == {"20240101/24": (True, True), "20240102/24": (True, True)}


def test_a_run_that_ends_within_a_day_saves_there():
    settings = PassSettings(days="202401011300+1", checkpoint_every=24, dump_every=24)
    *_, last = passes_from(settings, None)
    assert (str(last), due(settings, last)) == ("20240102/13", (True, True))


def test_resuming_at_midnight_skips_no_day():
    assert names("20240101+2", to_minute(datetime(2024, 1, 2))) == names("20240102+1")


def test_a_changed_pass_length_resumes_at_the_same_minute():
    five = to_minute(datetime(2024, 1, 1, 5))
    assert names("20240101+1", five, minutes=15)[0] == "20240101/21"
    longer = passes_from(PassSettings(days="20240101+1", minutes=240), five)
    assert list(islice(longer, 2)) == [Pass(five, five + 180, 240), Pass(five + 180, five + 420, 240)]


def test_a_finished_run_has_no_pass_left_until_its_days_grow():
    end = to_minute(datetime(2024, 1, 2))
    assert names("20240101+1", end) == []
    assert names("20240101+2", end)[0] == "20240102/1"


def test_an_open_end_never_ends():
    assert (
        str(next(islice(passes_from(PassSettings(days="20240101+"), None), 366 * 24, None))) == "20250101/1"
    )


@pytest.mark.parametrize("seed", range(40))
def test_passes_and_what_is_due_agree_with_grouping_every_minute(seed):
    rng = random.Random(seed)
    minutes, days, every = rng.choice(LENGTHS), rng.randint(1, 3), (rng.randint(1, 30), rng.randint(1, 30))
    start = datetime(2023, 12, 29) + timedelta(days=rng.choice([0, 1, 60]), minutes=rng.randrange(1440))
    resume = start + timedelta(minutes=rng.randint(-500, 1440 * days + 100))
    settings = PassSettings(
        days=f"{start:%Y%m%d%H%M}+{days}", minutes=minutes, checkpoint_every=every[0], dump_every=every[1]
    )

    left = [moment for step in range(1440 * days) if (moment := start + timedelta(minutes=step)) >= resume]
    expected = []
    for (day, number), group in groupby(left, lambda m: (m.date(), (m.hour * 60 + m.minute) // minutes + 1)):
        moments = list(group)
        closing = number == 1440 // minutes or moments[-1] == left[-1]
        saves = tuple(closing or number % interval == 0 for interval in every)
        expected.append((f"{day:%Y%m%d}", number, moments[0], len(moments), saves))

    passes = passes_from(settings, to_minute(resume))
    assert [
        (p.day, p.number, to_datetime(p.start), p.end - p.start, due(settings, p)) for p in passes
    ] == expected


@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("UTC", "2024-03-10"),
        ("America/New_York", "2024-03-10"),
        ("America/New_York", "2024-11-03"),
        ("Australia/Lord_Howe", "2024-04-07"),  # by half an hour
        ("Australia/Lord_Howe", "2024-10-06"),
        ("America/Santiago", "2024-04-06"),  # at midnight
        ("America/Santiago", "2024-09-08"),
        ("Pacific/Apia", "2011-12-30"),  # a whole day was skipped
    ],
)
def test_an_interval_ends_when_a_watched_clock_last_leaves_it(zone, day):
    midnight = to_minute(datetime.fromisoformat(day))
    shown_at = {}
    for minute in range(midnight - 1440, midnight + 2880):
        wall = datetime.fromtimestamp(minute * 60, UTC).astimezone(ZoneInfo(zone)).replace(tzinfo=None)
        shown_at.setdefault(to_minute(wall), []).append(minute * 60)

    for length in 5, 45, 60, 90, 120, 1440:
        for start in range(midnight, midnight + 1440, length):
            times = [time for minute in range(start, start + length) for time in shown_at.get(minute, [])]
            found = ending(start, start + length, ZoneInfo(zone))
            assert (found and found.time) == (max(times) + 60 if times else None)
