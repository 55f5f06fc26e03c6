"""What becomes of labels: lost classes, -1, late labels, grades, and no label at all."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from passes.execution.bad_rows import QuietPasses, refuse_bad_rows
from passes.execution.totals import TaskTotals
from ps_trainer.data.files import list_files
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import cut, cut_final
from ps_trainer.errors import UserError
from ps_trainer.metrics.scorecard import Scorecard
from tests.data.reading import read, read_splits, read_text, settings

GOOD_NEGATIVE, GOOD_POSITIVE = "0,1.5\n", "1,1.5\n"
LATE = {"name": "buy", "given": "click", "loss": "fake_negative"}


def totals_of(folder, text, **keys):
    (folder / "part").write_text("y,x\n" + text)
    data = settings(dense="x", **keys)
    totals, reader = TaskTotals(Scorecard(data)), Reader(data, batch_size=512)
    for split in cut(list_files(str(folder), data), data):
        for batch in reader.batches(split):
            totals.rows += len(batch.rows)
            totals.left_out.update(batch.left_out)
            totals.classes.update(batch.classes)
            totals.bad_samples += batch.bad_samples
    return totals, data, "pass 1"


@pytest.mark.parametrize(
    ("rows", "good", "bad"), [(20_000, 0, 140), (20_000, 90, 50), (1000, 0, 7), (400, 0, 3)]
)
@pytest.mark.parametrize("line", ["clicked,1.5\n", ",1.5\n", "1,$5\n", "1,1.5,extra\n"])
def test_bad_rows_that_take_much_of_a_class_fail_the_pass(tmp_path, line, rows, good, bad):
    text = line * bad + GOOD_POSITIVE * good + GOOD_NEGATIVE * rows
    with pytest.raises(UserError, match=rf"(?s)^pass 1: {bad} .*positive.*Mend the files.*part line 2: "):
        refuse_bad_rows(*totals_of(tmp_path, text))


def test_broken_lines_that_outnumber_the_positives_fail_the_pass(tmp_path):
    with pytest.raises(UserError, match="7 lines are broken, and only 0 rows"):
        refuse_bad_rows(*totals_of(tmp_path, "a,b,1\n" * 7 + GOOD_NEGATIVE * 1000))


def test_rare_negatives_are_watched_too(tmp_path):
    with pytest.raises(UserError, match='7 of the 7 negative rows of the label "y"'):
        refuse_bad_rows(*totals_of(tmp_path, "0,?\n" * 7 + GOOD_POSITIVE * 1000))


@pytest.mark.parametrize(
    ("bad", "positives", "negatives"),
    [
        ("1,?\n", 0, 50),
        ("clicked,1\n", 0, 50),
        ("garbage\n" * 2, 0, 50),
        ("1,?\n" * 2 + "0,?\n" * 6, 6, 30),
        ("1,?\n" * 2 + "0,?\n" * 150, 140, 20_000),
        ("garbage\n" * 100, 140, 20_000),
    ],
    ids=range(6),
)
def test_bad_rows_that_spare_the_classes_are_tolerated(tmp_path, bad, positives, negatives):
    totals, *rest = totals_of(tmp_path, GOOD_POSITIVE * positives + GOOD_NEGATIVE * negatives + bad)
    assert totals.left_out["bad"] == bad.count("\n")
    refuse_bad_rows(totals, *rest)


def test_passes_that_each_lose_their_only_positive_are_judged_together(tmp_path):
    passes = QuietPasses()
    for _ in range(5):
        passes.refuse_lost_classes(*totals_of(tmp_path, GOOD_NEGATIVE * 150 + "garbage\n"))
    lossy = totals_of(tmp_path, GOOD_NEGATIVE * 150 + "1,?\n")
    passes.refuse_lost_classes(*lossy)
    with pytest.raises(UserError, match="and the passes before it: 2 of the 2 positive rows"):
        passes.refuse_lost_classes(*lossy)


@pytest.mark.parametrize("split_mb", [8, 0.01])
def test_minus_one_beside_zero_is_refused_however_far_apart(tmp_path, split_mb):
    place = "part line 10002" if split_mb == 8 else "pass 1"
    with pytest.raises(UserError, match=f'{place}: the label "y" holds both.*missing_words.*optional: true'):
        refuse_bad_rows(*totals_of(tmp_path, "0,1\n" + "1,1\n" * 9999 + "-1,1\n", split_mb=split_mb))


def test_minus_one_without_zero_is_a_negative_and_a_number_stays_itself(tmp_path):
    assert_array_equal(read_text(tmp_path, "y,x\n-1,1\n1,1\n", dense="x").joined.labels[:, 0], [0, 1])
    label = {"name": "y", "loss": "squared"}
    assert_array_equal(
        read_text(tmp_path, "y,x\n-1,1\n0,1\n", dense="x", label=label).joined.labels, [[-1], [0]]
    )


@pytest.mark.parametrize("kind", ["int8", "float32", "str"])
@pytest.mark.parametrize("write", [pd.DataFrame.to_csv, pd.DataFrame.to_parquet])
def test_a_missing_word_makes_a_label_unknown_however_it_is_stored(tmp_path, write, kind):
    write(pd.DataFrame({"y": [-1, 0, 1], "x": 1}).astype(kind), tmp_path / "part")
    data = settings(dense="x", label={"name": "y", "optional": True}, missing_words=["-1"])
    assert_array_equal(read(tmp_path, data).joined.labels[:, 0], [nan, 0, 1])


def test_the_row_that_comes_again_for_a_late_label_counts_for_no_other(tmp_path):
    text = "click,buy,like,x\n0,0,0,1\n1,0,1,1\n1,1,1,1\n,1,,1\n,0,0,1\n"
    result = read_text(tmp_path, text, dense="x", label=["click", LATE, "like"])
    assert_array_equal(result.joined.labels, [[0, nan, 0], [1, 0, 1], [nan, 1, nan], [nan, 1, nan]])
    assert [bad.line for bad in result.bad] == [6]


def test_each_of_a_chain_of_late_labels_counts_once(tmp_path):
    labels = [{"name": "click", "loss": "fake_negative"}, LATE]
    result = read_text(tmp_path, "click,buy,x\n0,0,1\n1,0,1\n1,1,1\n", dense="x", label=labels)
    assert_array_equal(result.joined.labels, [[0, nan], [1, 0], [nan, 1]])


def test_rows_with_final_labels_repeat_nothing(tmp_path):
    (tmp_path / "part").write_text("click,buy,x\n1,1,1\n0,1,1\n")
    data = settings(dense="x", label=["click", LATE])
    result = read_splits(Reader(data, batch_size=9), cut_final(list_files(str(tmp_path), data), data))
    assert_array_equal(result.joined.labels, [[1, 1], [0, nan]])


@pytest.mark.parametrize(
    ("loss", "labels"), [("softmax", [0, 3, 0.5]), ("pairwise", [0, 3, 0.5]), (["softmax", "logloss"], [0])]
)
def test_a_loss_that_only_compares_rows_takes_grades(tmp_path, loss, labels):
    result = read_text(tmp_path, "y,x\n0,1\n3,1\n0.5,1\n-2,1\n", dense="x", label={"name": "y", "loss": loss})
    assert_array_equal(result.joined.labels[:, 0], labels)


def test_without_a_label_every_row_is_positive_unless_the_file_has_one(tmp_path):
    rows = read_text(tmp_path, "user,item\nu1,3\nu2,4\n", sparse=["user", "item"], label=[]).joined
    assert_array_equal(rows.labels, np.ones((2, 1)))
    for text in "user,item,Click\nu1,3,0\n", '{"user": 1, "item": 3, "Click": 0}\n':
        with pytest.raises(UserError, match=r'has the column "Click", but without data\.label'):
            read_text(tmp_path, text, sparse=["user", "item"], label=[])
