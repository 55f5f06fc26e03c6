from ps_trainer.progress import find_stall, waiting, working


def test_only_work_can_stall_and_each_mark_within_it_is_progress():
    assert find_stall(11, 10) is None
    with working():
        for mark in (working, waiting):
            assert find_stall(6, 10) is None
            with mark():
                pass
        with waiting():
            assert find_stall(100, 10) is None
        assert find_stall(6, 10) is None
        assert "test_only_work_can_stall" in find_stall(6, 10)
    assert find_stall(11, 10) is None
