import pytest

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.launch.channel import Termination
from ps_trainer.launch.supervision.coordinator import Coordinator
from ps_trainer.launch.supervision.protocol import (
    ContactLost,
    Halt,
    Ready,
    RoleDied,
    Signalled,
    Start,
    Stop,
    StoreOpen,
)

KEEP_SERVERS, REPLACE_ALL = Halt(servers=False), Halt(servers=True)


def died(generation, server=False):
    return RoleDied(generation=generation, cause="a death", was_server=server)


def store_open(generation):
    return StoreOpen(generation=generation, host="a", port=1)


def running(survives_worker_loss=True, **settings):
    coordinator = Coordinator(ClusterSettings(**settings), 1, survives_worker_loss)
    coordinator.hear(Ready(rank=0), 0)
    assert coordinator.tick(0).generation == 1
    return coordinator


@pytest.mark.parametrize("survives_worker_loss", [False, True])
@pytest.mark.parametrize("server", [False, True])
@pytest.mark.parametrize("joining", [False, True])
def test_servers_are_kept_only_if_they_can_survive_and_just_a_worker_died(
    survives_worker_loss, server, joining
):
    coordinator = running(survives_worker_loss)
    if joining:
        assert coordinator.hear(store_open(1), 1) == store_open(1)
    kept = (survives_worker_loss, server, joining) == (True, False, False)
    assert coordinator.hear(died(1, server), 2) == (KEEP_SERVERS if kept else REPLACE_ALL)


def test_the_first_restart_is_immediate_and_later_ones_back_off_until_the_budget_is_spent():
    coordinator, delays = running(max_restarts=2000), []
    for generation in range(1, 2001):
        coordinator.hear(died(generation), 0)
        delays.append(coordinator.next_deadline)
    assert delays == [0, 0.5, 1, 2, 4] + [8] * 1995
    ending = coordinator.hear(died(2001), 0)
    assert ending.status == 1 and ending.error.startswith("a death; 2000 restarts without a commit")


def test_nothing_starts_before_every_rank_is_ready():
    coordinator = Coordinator(ClusterSettings(), 2, True)
    coordinator.hear(Ready(rank=1), 0)
    assert coordinator.tick(100) is None
    coordinator.hear(Ready(rank=0), 100)
    assert coordinator.tick(100) == Start(generation=1, cause=None, stopping=False)


def test_a_death_is_named_in_place_of_the_transport_error_that_came_first():
    coordinator = running()
    assert coordinator.hear(ContactLost(generation=1, cause="a symptom"), 1) is None
    assert coordinator.tick(1.1) is None
    assert coordinator.hear(died(1, server=True), 1.1) == REPLACE_ALL
    assert coordinator.tick(1.1).cause == "a death"
    assert coordinator.tick(10) is None


def test_news_from_a_past_generation_starts_no_other():
    coordinator = running(survives_worker_loss=False)
    coordinator.hear(died(1), 1)
    coordinator.tick(1)
    for report in (died(1), died(1, server=True), ContactLost(generation=1, cause="late")):
        assert coordinator.hear(report, 2) is None
    assert coordinator.tick(20) is None


@pytest.mark.parametrize("report", [died(1, server=True), store_open(1)], ids=["died", "joins the past"])
def test_a_kept_server_that_proves_useless_is_replaced_at_no_further_cost(report):
    coordinator = running(max_restarts=2)
    assert coordinator.hear(died(1), 1) == KEEP_SERVERS
    coordinator.tick(1)
    assert coordinator.hear(report, 1) == REPLACE_ALL
    assert coordinator.hear(died(coordinator.tick(1).generation), 2) == KEEP_SERVERS


def test_a_join_that_never_ends_restarts_everything():
    coordinator = running(timeout_seconds=20)
    coordinator.hear(store_open(1), 1)
    assert coordinator.tick(40) is None
    assert coordinator.tick(41) == REPLACE_ALL
    assert "did not all join within 40 seconds" in coordinator.tick(41).cause


def test_a_stop_outlasts_the_replacement_of_a_worker_but_not_that_of_the_servers():
    coordinator = running()
    assert coordinator.hear(Signalled(number=15, again=False), 1) == Stop()
    assert coordinator.hear(died(1), 2) == KEEP_SERVERS
    assert coordinator.tick(2).stopping
    assert coordinator.hear(died(2, server=True), 3) == Termination(status=143)


def test_a_signal_while_no_server_runs_ends_the_job_at_once():
    coordinator = running(survives_worker_loss=False)
    coordinator.hear(died(1), 1)
    assert coordinator.hear(Signalled(number=2, again=False), 1) == Termination(status=130)
