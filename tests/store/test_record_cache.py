from itertools import islice

from ps_trainer.clock import Pass
from ps_trainer.store.donefile.cache import FORGET_EVERY, RecordCache
from ps_trainer.store.record import Record, Ref, format_line


def line(sequence):
    pass_ = Pass(60 * sequence, 60 * sequence + 60, 60)
    checkpoint = Ref(f"checkpoints/{sequence}", "", pass_)
    return format_line(Record(sequence=sequence, day=pass_.day, checkpoint=checkpoint), "output")


def test_only_what_is_looked_at_stays_in_memory_and_the_rest_is_read_again():
    lines, rereads = [line(sequence) for sequence in range(1, 2001)], []
    cache = RecordCache([], lambda count: rereads.append(count) or lines[:count])
    for sequence, each in enumerate(lines, 1):
        cache.extend([each])
        seen = [record.sequence for record in islice(cache.newest_first(), 300)]
        assert seen == list(range(sequence, 0, -1))[:300]
        assert cache.find("checkpoints/1").pass_.start == 60
        assert len(cache.lines) <= 300 + 2 * FORGET_EVERY
    assert not rereads
    assert [record.sequence for record in cache.newest_first()] == list(range(2000, 0, -1))
    assert len(rereads) == 1
