import pydantic
import pytest

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import UserError
from ps_trainer.launch.rendezvous.placement import find_placement, first_host

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "6"}
SRUN = BATCH_SCRIPT | {
    "SLURM_PROCID": "4",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "6",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "n[03-04]",
}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
PMI = {"PMI_RANK": "2", "PMI_SIZE": "5"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"RANK": "3"}, None),
        (BATCH_SCRIPT, None),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (SRUN, ("srun", 4, 6)),
        (SRUN | PMI, ("srun", 4, 6)),
        (SRUN | PMI | {"MPI_LOCALNRANKS": "5"}, ("mpirun", 2, 5)),
        (SRUN | {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}, ("mpirun", 1, 4)),
        (SRUN | TORCHRUN, ("torchrun", 1, 3)),
        (PMI, ("mpirun", 2, 5)),
    ],
)
def test_the_innermost_launcher_places_the_rank(environment, expected):
    found = find_placement(ClusterSettings(), environment)
    assert (found and (found.launcher, found.rank, found.size)) == expected


@pytest.mark.parametrize(("rank", "node", "quiet"), [("0", "0", False), ("1", "0", True), ("1", "1", False)])
def test_under_torchrun_only_the_ranks_beside_rank_0_leave_errors_to_it(rank, node, quiet):
    assert find_placement(ClusterSettings(), TORCHRUN | {"RANK": rank, "GROUP_RANK": node}).quiet == quiet


def test_settings_win_over_any_launcher():
    found = find_placement(ClusterSettings(rank=0, world_size=2, address="a:1"), SRUN | TORCHRUN)
    assert (found.launcher, found.rank, found.size) == ("explicit", 0, 2)


def test_a_garbled_variable_is_named():
    with pytest.raises(UserError, match='WORLD_SIZE holds "many"'):
        find_placement(ClusterSettings(), TORCHRUN | {"WORLD_SIZE": "many"})


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("n[03-04,9],m1", "n03"), ("r[1-2]n[07,09]", "r1n07"), ("x1,n[1-2]", "x1")],
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 0}, "together"),
        ({"address": "node1"}, "HOST:PORT"),
        ({"address": "node1:70000"}, "HOST:PORT"),
        ({"address": "::1:29400"}, "HOST:PORT"),
        ({"address": "[1.2]:29400"}, "HOST:PORT"),
    ],
)
def test_a_half_placed_rank_is_refused(settings, message):
    with pytest.raises(pydantic.ValidationError, match=message):
        ClusterSettings(**settings)
