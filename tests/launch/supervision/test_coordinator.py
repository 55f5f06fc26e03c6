import pytest

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.launch.supervision.coordinator import Coordinator, plan_restart

KEEP_SERVERS = [{"kind": "halt", "servers": False}]
REPLACE_ALL = [{"kind": "halt", "servers": True}]


def died(generation, server=False):
    return {"kind": "died", "generation": generation, "server": server, "cause": "a death"}


def announce(generation):
    return {"kind": "announce", "generation": generation, "host": "a", "port": 1}


def signal(number, again=False):
    return {"kind": "signal", "number": number, "again": again}


def end(status):
    return [{"kind": "end", "status": status, "text": None}]


def running(strategy="async", **settings):
    coordinator = Coordinator(ClusterSettings(**settings), strategy, ranks=1)
    coordinator.hear({"kind": "ready"}, 0)
    assert coordinator.tick(0)[0]["generation"] == 1
    return coordinator


@pytest.mark.parametrize("strategy", ["async", "sync", "half_async", "geo"])
@pytest.mark.parametrize("server_failed", [False, True])
@pytest.mark.parametrize("joining", [False, True])
def test_servers_are_kept_only_under_async_when_just_a_worker_failed(strategy, server_failed, joining):
    plan = plan_restart(strategy=strategy, server_failed=server_failed, joining=joining, in_a_row=0, budget=1)
    assert plan.keep_servers == ((strategy, server_failed, joining) == ("async", False, False))


def test_the_first_restart_is_immediate_and_later_ones_back_off_until_the_budget_is_spent():
    def plan(in_a_row):
        return plan_restart(
            strategy="sync", server_failed=True, joining=False, in_a_row=in_a_row, budget=9999
        )

    assert [plan(count).delay for count in (0, 1, 2, 3, 4, 5, 6, 9998)] == [0, 0.5, 1, 2, 4, 8, 8, 8]
    assert plan(9999) is None


def test_nothing_starts_before_every_rank_is_ready():
    coordinator = Coordinator(ClusterSettings(), "async", ranks=2)
    coordinator.hear({"kind": "ready"}, 0)
    assert coordinator.tick(100) == []
    coordinator.hear({"kind": "ready"}, 100)
    assert coordinator.tick(100)[0]["kind"] == "start"


def test_a_death_is_named_in_place_of_the_transport_error_that_came_first():
    coordinator = running()
    assert coordinator.hear({"kind": "lost", "generation": 1, "cause": "a symptom"}, 1) == []
    assert coordinator.tick(1.1) == []
    assert coordinator.hear(died(1, server=True), 1.1) == REPLACE_ALL
    assert coordinator.tick(1.1)[0]["cause"] == "a death"
    assert coordinator.tick(10) == []


def test_news_from_a_past_generation_starts_no_other():
    coordinator = running("sync")
    coordinator.hear(died(1), 1)
    coordinator.tick(1)
    for report in (died(1), died(1, server=True), {"kind": "lost", "generation": 1, "cause": "late"}):
        assert coordinator.hear(report, 2) == []
    assert coordinator.tick(20) == []


@pytest.mark.parametrize("report", [died(1, server=True), announce(1)], ids=["died", "joins the past"])
def test_a_kept_server_that_proves_useless_is_replaced_at_no_further_cost(report):
    coordinator = running(max_restarts=1)
    assert coordinator.hear(died(1), 1) == KEEP_SERVERS
    coordinator.tick(1)
    assert coordinator.hear(report, 1) == REPLACE_ALL
    assert coordinator.tick(1)[0]["restarts"] == 1


def test_a_death_during_a_join_replaces_the_servers():
    coordinator = running()
    coordinator.hear(announce(1), 1)
    assert coordinator.hear(died(1), 2) == REPLACE_ALL


def test_a_join_that_never_ends_restarts_everything():
    coordinator = running(timeout_seconds=20)
    coordinator.hear(announce(1), 1)
    assert coordinator.tick(40) == []
    assert coordinator.tick(41) == REPLACE_ALL
    assert "did not all join within 40 seconds" in coordinator.tick(41)[0]["cause"]


def test_a_stop_outlasts_the_replacement_of_a_worker_but_not_that_of_the_servers():
    coordinator = running()
    assert coordinator.hear(signal(15), 1) == [{"kind": "stop"}]
    assert coordinator.hear(died(1), 2) == KEEP_SERVERS
    assert coordinator.tick(2)[0]["stopping"]
    assert coordinator.hear(died(2, server=True), 3) == end(143)


def test_a_signal_while_no_server_runs_ends_the_job_at_once():
    coordinator = running("sync")
    coordinator.hear(died(1), 1)
    assert coordinator.hear(signal(2), 1) == end(130)
