import random
import re
from html.parser import HTMLParser

import pytest

from ps_trainer.clock import Pass
from ps_trainer.errors import UserError
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.monitor.reports.page import write_report
from ps_trainer.monitor.reports.plots import minutes_per_point
from ps_trainer.store.output import Output
from tests.monitor.jobs import METRICS, NO_METRICS, START, commit, configure, hour, summary

HOSTILE = '<script>alert("$x^$")</script> & <img src=x>'


class Page(HTMLParser):
    def __init__(self, output, tmp_path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        write_report(output, tmp_path / "report.html")
        self.source = (tmp_path / "report.html").read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_ten_thousand_passes_make_a_small_offline_page_with_their_incidents_marked(output, tmp_path):
    noise = random.Random(0)
    passes = [summary(hour(index), auc=noise.gauss(0.7, 0.05)) for index in range(10_000)]
    for each in passes[23::24]:
        each["day_metrics"] = METRICS
    for each in passes[4000:4500]:
        each["held"] = "AUC fell"
    commit(output, passes, through=hour(9999))
    monitor = Monitor(configure(output.url), output, "job")
    monitor.event("restart", "worker 0 died")
    monitor.event("rollback", "AUC fell", hour(7000))
    monitor.close("finished")
    page = Page(output, tmp_path)
    assert page.tags.count("svg") == 8
    assert len(page.source) < 500_000
    assert all(link.startswith("#") for link in page.links)
    assert "://" not in page.source
    assert set(re.findall(r'id="mark-(\w+)"', page.source)) == {"restart", "hold", "rollback"}
    assert "500 holds" in page.text
    assert "A point stands for 7 days" in page.text


def test_the_users_text_stays_text(tmp_path):
    output = Output(tmp_path / "<b>runs")
    commit(output, [summary(hour(0), **NO_METRICS, skipped=HOSTILE)], through=hour(0))
    monitor = Monitor(configure(output.url), output, "job")
    monitor.event("warning", HOSTILE)
    monitor.close("failed", HOSTILE)
    page = Page(output, tmp_path)
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count(HOSTILE) == 4  # the error, the warning, the skip, and the pass's row
    assert "<b>runs" in page.text


def test_a_job_without_a_pass_has_a_report(output, tmp_path):
    Monitor(configure(output.url), output, "job").close("failed", "no such data")
    assert "no such data" in Page(output, tmp_path).text


def test_a_place_that_cannot_be_written_is_the_users_mistake(output, tmp_path):
    Monitor(configure(output.url), output, "job").close("stopped")
    with pytest.raises(UserError, match="--out"):
        write_report(output, tmp_path)


@pytest.mark.parametrize(
    ("minutes", "passes", "rows", "expected"),
    [
        (60, 1, 37, 60),
        (60, 168, 9000, 60),
        (60, 168, 37, 360),
        (60, 28 * 24, 37, 1440),
        (5, 2000, 9000, 60),
        (9, 10_000, 9000, 1440),
        (1440, 30, 0, 1440),
    ],
)
def test_small_or_many_passes_are_gathered_into_round_intervals(minutes, passes, rows, expected):
    starts = range(START, START + passes * minutes, minutes)
    summaries = [summary(Pass(start, start + minutes, minutes), rows=rows) for start in starts]
    assert minutes_per_point(summaries) == expected
