"""When a partition gets its marker."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from ps_trainer.clock import to_minute
from ps_trainer.data.partition.folder import Layout
from ps_trainer.kafka.readiness import DELAY_MESSAGES, GRACE_SECONDS, Markers, Watermark

MIDNIGHT = to_minute(datetime(2024, 1, 1))
NOON, DAY = MIDNIGHT + 720, 1440
NOW = 60 * NOON + 30
MINUTELY = Layout(1)


def note(watermark, number, minutes, arrival=None):
    timestamps = [arrival or 60 * minute for minute in minutes[-DELAY_MESSAGES:]]
    watermark.note_messages(number, minutes, timestamps)


def passed(watermark):
    return watermark.time(watermark.delay)


def test_the_kafka_partition_that_is_furthest_behind_decides_and_an_idle_one_holds_nothing_up():
    watermark = Watermark("UTC", 0)
    note(watermark, 0, [NOON - 100] * 200)
    watermark.note_offsets(NOW, {0: 200, 1: 0, 2: 0}, {0: 999, 1: 999, 2: 0})
    assert passed(watermark) == 0  # nothing is known of the second
    note(watermark, 1, [NOON - 300] * 190 + [NOON] * 10)  # a few wrong times move nothing
    assert passed(watermark) == 60 * (NOON - 300)
    watermark.note_offsets(NOW + 1, {0: 999, 1: 999, 2: 0}, {0: 999, 1: 999, 2: 0})
    assert passed(watermark) == NOW + 1 - GRACE_SECONDS


def test_a_busy_kafka_partition_passes_a_moment_once_all_that_it_held_then_is_read():
    watermark = Watermark("UTC", 0)
    watermark.note_offsets(NOW, {0: 0}, {0: 10})
    watermark.note_offsets(NOW + 5, {0: 9}, {0: 20})
    assert passed(watermark) == 0
    watermark.note_offsets(NOW + 10, {0: 10}, {0: 30})
    assert passed(watermark) == NOW - GRACE_SECONDS


def test_markers_follow_a_slow_pipeline_and_not_the_clock_until_live_messages_come():
    watermark = Watermark("UTC", 0)
    note(watermark, 0, [NOON - 60] * 14 + [NOON], arrival=NOW)
    watermark.note_offsets(NOW, {0: 15}, {0: 15})
    assert passed(watermark) == 60 * (NOON - 59) - GRACE_SECONDS
    restarted = Watermark("UTC", watermark.delay)
    restarted.note_offsets(NOW, {0: 15}, {0: 15})
    assert passed(restarted) == passed(watermark)
    note(watermark, 0, [NOON], arrival=NOW + 20)
    assert passed(watermark) == NOW - GRACE_SECONDS


def test_a_straggler_in_a_quiet_topic_holds_nothing_up():
    watermark = Watermark("UTC", 0)
    note(watermark, 0, [NOON - 9, NOON - 5])
    note(watermark, 0, [NOON - 200], arrival=NOW)
    assert watermark.delay == 0


@pytest.mark.parametrize(
    ("markers", "starts", "minute", "spans"),
    [
        (Markers(), [], NOON, []),
        (Markers(), [NOON], NOON, [(MIDNIGHT, NOON)]),
        (Markers(), [NOON - 9, NOON + 5], NOON, [(MIDNIGHT, NOON - 8), (NOON - 8, NOON)]),
        (Markers(NOON, NOON - 9), [NOON - 50], NOON, []),
        (Markers(NOON, NOON - 9), [], NOON + 3, [(NOON, NOON + 3)]),
        (Markers(NOON, NOON - 1), [], NOON + 40 * DAY, []),
        (
            Markers(NOON, NOON - 1),
            [NOON + 40 * DAY],
            NOON + 40 * DAY,
            [(MIDNIGHT + 40 * DAY, NOON + 40 * DAY)],
        ),
    ],
)
def test_the_spans_that_get_markers(markers, starts, minute, spans):
    after, found = markers.advance(starts, 60 * minute + 59, MINUTELY)
    assert found == spans and after.ahead == tuple(start for start in starts if start >= minute)
    assert after.advance([], 60 * minute + 59, MINUTELY) == (after, [])


def test_an_hour_that_daylight_saving_repeats_is_marked_after_its_second_time():
    layout, two = Layout(15, "Europe/Berlin"), to_minute(datetime(2024, 10, 27, 2))
    moment = datetime(2024, 10, 27, 2, 40, tzinfo=ZoneInfo(layout.timezone))
    markers = Markers(two, two - 15)
    assert markers.advance([two], moment.timestamp(), layout)[1] == []
    assert markers.advance([two], moment.replace(fold=1).timestamp(), layout)[0].end == two + 30
