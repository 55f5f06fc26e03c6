"""The chaos run of `benchmarks/`, with a few faults."""

from pathlib import Path


def test_a_short_chaos_run_stays_exact(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import chaos

    job = chaos.Job(tmp_path, network=None)
    job.settings |= chaos.SETTINGS
    assert chaos.survive(job, 4, seed="0 local-async").total() == 4
