import pytest

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.launch.channel import Termination
from ps_trainer.launch.supervision.coordinator import Coordinator
from ps_trainer.launch.supervision.protocol import (
    ContactLost,
    Halt,
    Joined,
    RankLost,
    Ready,
    RendezvousOpen,
    RoleDied,
    Signalled,
    Stop,
)

KEEP_SERVERS, REPLACE_ALL = Halt(servers=False), Halt(servers=True)
ELASTIC = {"rank": 0, "world_size": 3, "address": "a:1"}


def died(generation, server=False):
    return RoleDied(generation=generation, cause="a death", was_server=server)


def rendezvous_open(generation):
    return RendezvousOpen(generation=generation, host="a", port=1)


def ready(rank):
    """Rank 0 is the one server."""
    return Ready(
        rank=rank, name=f"rank {rank}", servers=[] if rank else [0], workers=[rank - 1] if rank else []
    )


def lost(rank):
    return RankLost(rank=rank, cause=f"rank {rank} is gone")


def running(survives_worker_loss=True, **settings):
    coordinator = Coordinator(ClusterSettings(**settings), range(3), survives_worker_loss)
    for rank in range(3):
        coordinator.hear(ready(rank), 0)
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
        assert coordinator.hear(rendezvous_open(1), 1) == rendezvous_open(1)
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
    coordinator = Coordinator(ClusterSettings(), range(2), True)
    coordinator.hear(ready(1), 0)
    assert coordinator.tick(100) is None
    coordinator.hear(ready(0), 100)
    assert coordinator.tick(100).workers == [0]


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


@pytest.mark.parametrize("report", [died(1, server=True), rendezvous_open(1)], ids=["died", "joins the past"])
def test_a_kept_server_that_proves_useless_is_replaced_at_no_further_cost(report):
    coordinator = running(max_restarts=2)
    assert coordinator.hear(died(1), 1) == KEEP_SERVERS
    coordinator.tick(1)
    assert coordinator.hear(report, 1) == REPLACE_ALL
    assert coordinator.hear(died(coordinator.tick(1).generation), 2) == KEEP_SERVERS


def test_a_join_that_never_ends_restarts_everything():
    coordinator = running(timeout_seconds=20)
    coordinator.hear(rendezvous_open(1), 1)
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


@pytest.mark.parametrize(("survives_worker_loss", "halt"), [(True, KEEP_SERVERS), (False, REPLACE_ALL)])
def test_workers_come_and_go_without_spending_restarts(survives_worker_loss, halt):
    coordinator = running(survives_worker_loss, max_restarts=0, **ELASTIC)
    for report, workers in [(lost(1), [1]), (ready(7), [1, 6]), (ready(1), [0, 1, 6])]:
        assert coordinator.hear(report, 1) == halt
        assert (start := coordinator.tick(1)).workers == workers
        assert coordinator.hear(Joined(generation=start.generation), 1) is None


@pytest.mark.parametrize("rendezvous_is_open", [False, True])
def test_a_host_that_arrives_during_a_join_waits_for_its_end_so_that_the_servers_are_kept(rendezvous_is_open):
    coordinator = running(**ELASTIC)
    if rendezvous_is_open:
        coordinator.hear(rendezvous_open(1), 1)
    assert coordinator.hear(ready(7), 1) is None
    assert coordinator.hear(Joined(generation=1), 2) == KEEP_SERVERS
    start = coordinator.tick(2)
    assert (start.workers, start.cause) == ([0, 1, 6], "rank 7 has joined")
    assert coordinator.hear(Joined(generation=2), 3) is None


def test_a_rank_that_is_lost_while_it_loads_neither_holds_up_nor_restarts_the_others():
    coordinator = Coordinator(ClusterSettings(**ELASTIC), range(3), True)
    for report in (ready(0), ready(1), lost(2)):
        coordinator.hear(report, 0)
    assert coordinator.tick(0).workers == [0]
    assert coordinator.hear(lost(5), 1) is None


def test_too_few_workers_are_waited_for_until_the_outage_is_too_long():
    coordinator = running(min_workers=2, outage_minutes=1, **ELASTIC)
    coordinator.hear(lost(2), 0)
    assert coordinator.tick(0).missing == "workers: it has 1, and cluster.min_workers is 2"
    coordinator.hear(ready(2), 50)
    assert coordinator.tick(50).missing is None
    for rank, now in [(2, 100), (1, 150)]:  # the second loss does not begin the wait anew
        coordinator.hear(lost(rank), now)
        assert coordinator.tick(now).workers == []
    assert coordinator.tick(159) is None
    ending = coordinator.tick(160)
    assert ending.status == 1 and "cluster.outage_minutes" in ending.error


def test_a_signal_ends_a_wait_for_hosts_and_no_new_host_upsets_a_stop():
    waiting, stopping = running(min_workers=2, **ELASTIC), running(False, **ELASTIC)
    waiting.hear(lost(2), 1)
    waiting.tick(1)
    assert waiting.hear(Signalled(number=15, again=False), 2) == Termination(status=143)
    assert stopping.hear(Signalled(number=15, again=False), 2) == Stop()
    assert stopping.hear(ready(3), 2) is None
