"""Reads this process's rank and the job's size from the settings, or from a launcher's environment."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import UserError
from ps_trainer.wire.secret import Secret


class Placement(NamedTuple):
    launcher: Literal["explicit", "mpirun", "torchrun", "srun"]
    rank: int
    size: int
    host: str = ""  # rank 0's host, if the launcher names it
    port: int = 0  # where rank 0 listens; 0 if it takes a free port and tells the others through the launcher
    one_host: bool | None = None  # whether all ranks are on one host; None if the launcher does not say
    token: str = ""  # distinguishes this job's ranks from those of another job that uses the same port
    quiet: bool = False  # this rank shares its console with rank 0, so it need not repeat rank 0's errors
    join_seconds: float = 25  # how long the ranks wait for each other at the start
    secret: Secret | None = None  # each rank must prove that it knows this


def find_placement(settings: ClusterSettings, environment: Mapping[str, str]) -> Placement | None:
    """Returns None if neither the settings nor a launcher give a rank: the job is then a local cluster."""
    if settings.rank is not None and settings.world_size is not None:
        return Placement(
            "explicit", settings.rank, settings.world_size, join_seconds=settings.join_seconds or 120
        )
    found = _from_launcher(environment)
    return found and found._replace(join_seconds=settings.join_seconds or found.join_seconds)


def _from_launcher(environment: Mapping[str, str]) -> Placement | None:
    """Launchers can nest (torchrun under srun), and the innermost counts."""

    def number(name: str) -> int:
        text = environment.get(name, "")
        if not (text.isascii() and text.isdigit()):
            raise UserError(f'the launcher\'s variable {name} holds "{text}", which is not a whole number')
        return int(text)

    if all(name in environment for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        rank, size = number("RANK"), number("WORLD_SIZE")
        port_is_taken = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return Placement(
            "torchrun",
            rank,
            size,
            host=environment["MASTER_ADDR"],
            port=0 if port_is_taken else number("MASTER_PORT"),
            one_host=number("LOCAL_WORLD_SIZE") == size if "LOCAL_WORLD_SIZE" in environment else None,
            quiet=rank > 0 and environment.get("GROUP_RANK") == "0",
        )
    if "OMPI_COMM_WORLD_SIZE" in environment:
        rank = number("OMPI_COMM_WORLD_RANK")
        return Placement("mpirun", rank, number("OMPI_COMM_WORLD_SIZE"), quiet=rank > 0)
    in_step = "SLURM_STEP_NUM_TASKS" in environment
    # srun can set PMI_SIZE as well, but only MPICH's mpirun sets MPI_LOCALNRANKS.
    if "PMI_SIZE" in environment and ("MPI_LOCALNRANKS" in environment or not in_step):
        rank = number("PMI_RANK")
        return Placement("mpirun", rank, number("PMI_SIZE"), quiet=rank > 0)
    # A Slurm step of one task, such as an interactive shell, runs a local cluster.
    if in_step and number("SLURM_STEP_NUM_TASKS") > 1:
        rank, job, step = number("SLURM_PROCID"), number("SLURM_JOB_ID"), number("SLURM_STEP_ID")
        return Placement(
            "srun",
            rank,
            number("SLURM_STEP_NUM_TASKS"),
            host=first_host(environment.get("SLURM_STEP_NODELIST", "")),
            port=20000 + (job * 13 + step) % 10000,  # below the ports that the kernel hands out
            one_host=number("SLURM_STEP_NUM_NODES") == 1,
            token=f"{job}.{step}",
            quiet=rank > 0,
        )
    return None


def first_host(nodes: str) -> str:
    """The first name of a Slurm host list: `rack[1-2]n[07-09],gpu3` starts with `rack1n07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
