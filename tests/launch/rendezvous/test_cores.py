import pytest

from ps_trainer.launch.rendezvous.cores import Cores, fair_share, own_cores


@pytest.mark.parametrize(
    ("machine", "threads"),
    [
        ([Cores(range(2))] * 3, 1),
        ([Cores(range(12))] * 3, 4),
        ([Cores(range(4)), Cores(range(4, 6))], 4),  # pinned apart, as by Slurm
        ([Cores(range(64), 6.0, cgroup=1)] * 3, 2),  # one container
        ([Cores(range(64), 6.0, cgroup=1), Cores(range(64), 6.0, cgroup=2)], 6),  # a container each
        ([Cores(range(64), 0.5, cgroup=1)], 1),
    ],
)
def test_a_role_gets_its_share_of_the_cores(machine, threads):
    assert fair_share(machine[0], machine) == threads


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b", {"a/b/cpu.max": "100000 100000", "a/cpu.max": "250000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/unseen",
            {"cpu,cpuacct/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_period_us": "50000"},
            3,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_cgroup_limit_counts(tmp_path, membership, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert own_cores(tmp_path).quota == quota
