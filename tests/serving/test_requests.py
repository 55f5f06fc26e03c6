"""Lists of dicts and contexts: however rows are given, they score as they do in a file."""

import datetime
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ps_trainer import Predictor, UserError
from ps_trainer.config.data import DataSettings
from ps_trainer.data.reader import Reader
from ps_trainer.data.requests import RequestReader
from ps_trainer.spec import DataSpec, LabelSpec, SparseSpec
from ps_trainer.table.lookup import Lookup
from tests.serving.ranking import CANDIDATES, CONTEXT, ROWS, publish_ranker, scores_of_a_file


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    publish_ranker(folder := tmp_path_factory.mktemp("ranker"))
    return folder


@pytest.fixture(scope="module")
def predictor(folder):
    return Predictor(folder)


def as_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def as_frame(rows):
    return pd.DataFrame(rows, dtype=object)


def with_an_odd_value(rows):
    """It is not plain, so the rows go through Arrow."""
    return [row | {"day": datetime.date(2024, 1, 1)} for row in rows]


@pytest.mark.parametrize("form", [list, as_columns, as_frame, with_an_odd_value])
def test_any_columns_may_stand_in_the_context(folder, predictor, form):
    expected = scores_of_a_file(folder, ROWS)
    assert len(np.unique(expected)) == expected.size
    for count in range(len(CONTEXT) + 1):
        for shared in itertools.combinations(CONTEXT, count):
            rows = [{name: row[name] for name in row if name not in shared} for row in ROWS]
            found = predictor.predict(form(rows), context={name: CONTEXT[name] for name in shared})
            assert_allclose(found, expected, atol=1e-6)


def test_many_rows_score_as_few_do(folder, predictor):
    expected = np.tile(scores_of_a_file(folder, ROWS), (1100, 1))
    assert_allclose(predictor.predict(CANDIDATES * 1100, CONTEXT), expected, atol=1e-6)


def test_the_ids_of_a_context_are_read_and_looked_up_once(predictor, monkeypatch):
    index, counts = Lookup.index, []
    monkeypatch.setattr(
        Lookup, "index", lambda self, rows, **_: counts.append(len(rows.ids)) or index(self, rows)
    )
    for history in ([], list(range(500))):
        predictor.predict(CANDIDATES * 25, CONTEXT | {"history": history})
    assert counts[1] - counts[0] == 500


def test_requests_that_are_scored_together_get_their_own_scores(predictor):
    model, other = predictor._follower.model, CONTEXT | {"user": 1, "history": ["007"], "member": None}
    given = [(CANDIDATES, CONTEXT), (ROWS[:1], None), ([], CONTEXT), (as_frame(CANDIDATES), other)]
    given.append((CANDIDATES[::-1], other))
    together = model.score_requests([model.requests.read(*each) for each in given])
    assert_allclose(together, np.concatenate([predictor.predict(*each) for each in given]), atol=1e-6)


@pytest.mark.parametrize(("most_rows", "most_ids"), [(3, 1 << 18), (1000, 5)])
def test_large_requests_get_the_same_scores_in_parts(predictor, monkeypatch, most_rows, most_ids):
    model = predictor._follower.model
    given = [(CANDIDATES * 2, CONTEXT), (ROWS, None), ([], CONTEXT), (as_frame(CANDIDATES), CONTEXT)]
    requests = [model.requests.read(*each) for each in given]
    whole = model.score_requests(requests)
    monkeypatch.setattr(model, "_most_rows", most_rows)
    monkeypatch.setattr("ps_trainer.data.requests._PART_IDS", most_ids)
    assert len(list(model.requests.parts(requests, most_rows))) > 6
    assert_allclose(model.score_requests(requests), whole, atol=1e-6)


def test_a_key_that_some_rows_lack_is_a_missing_value_and_spelling_is_as_free_as_in_files(folder, predictor):
    rows = [{name.upper(): value for name, value in row.items() if value is not None} for row in CANDIDATES]
    context = {f" {name.title()}": value for name, value in CONTEXT.items()}
    for form in (list, with_an_odd_value):
        assert_allclose(predictor.predict(form(rows), context), scores_of_a_file(folder, ROWS), atol=1e-6)


@pytest.mark.parametrize("form", [list, with_an_odd_value])
@pytest.mark.parametrize(
    ("change", "context", "message"),
    [
        ({"price": "n/a?"}, CONTEXT, r'^row 3 of the input: column "price" holds "n/a\?", which is not a'),
        ({"price": float("inf")}, CONTEXT, r'^row 3 of the input: column "price" holds'),
        ({}, CONTEXT | {"taste": [1]}, '^context: column "taste" does not hold exactly 3 numbers'),
        ({"user": 1}, CONTEXT, 'column "user" is in the context too'),
        ({}, {"usr": 1} | dict(list(CONTEXT.items())[1:]), 'there is no column "user"; did you mean "usr"'),
        ({}, [CONTEXT], "^context: got list"),
    ],
)
def test_a_wrong_request_names_the_place(predictor, form, change, context, message):
    with pytest.raises(UserError, match=message):
        predictor.predict(form([*CANDIDATES[:2], CANDIDATES[2] | change]), context)


@pytest.mark.parametrize("form", [list, with_an_odd_value, lambda rows: rows * 300])
def test_a_key_that_one_row_spells_otherwise_is_not_dropped(predictor, form):
    def renamed(name):
        return form([ROWS[0], {name if key == "user" else key: value for key, value in ROWS[1].items()}])

    with pytest.raises(UserError, match=r'^row 2 of the input: has "usr" where other rows have "user"'):
        predictor.predict(renamed("usr"))
    assert_array_equal(predictor.predict(renamed("User")), predictor.predict(renamed("user")))
    without = predictor.predict(form([ROWS[0], ROWS[1] | {"user": None}]))
    assert_array_equal(predictor.predict(renamed("note")), without)
    assert_array_equal(predictor.predict(form([ROWS[0] | {"users": 1}])[:1] + renamed("users")[1:]), without)


def test_what_is_no_list_of_dicts_is_refused(predictor):
    with pytest.raises(UserError, match="row 2 of the input: got int"):
        predictor.predict([ROWS[0], 5])
    with pytest.raises(UserError, match="context: files must hold all their columns"):
        predictor.predict("rows.csv", CONTEXT)


VALUES = [None, True, False, 0, -1, 7, 2**63, 2**64 - 1, 2**64, -(2**63), 7.0, -0.0, 0.1, 2.5e-9, 1e15, 1e17]
VALUES += [1e39, float("nan"), float("inf"), "", " 7 ", "007", "7.0", "1e3", "True", "NaN", "NULL", "a|b"]
VALUES += ["[3, 7]", "é\n\\", "\ud800", b"ab", datetime.datetime(2024, 1, 2, 3)]
VALUES += [np.float32(0.1), np.int8(3), np.float64(2), np.True_]
VALUES += [[], [1, 2], (1, None), ["a", ""], [True], [0.5], [[1], [2]], np.array([4, 5]), {"a": 1}]


@pytest.mark.parametrize(
    "feature",
    [
        {"sparse": ["x"]},
        {"sparse": [{"name": "x", "separator": "|"}]},
        {"dense": ["x"]},
    ],
)
def test_the_shortcut_for_few_rows_reads_every_value_as_arrow_does(feature):
    data = DataSettings(path="data", label="click", **feature).to_dataset()
    requests, reader = RequestReader(data), Reader(data, batch_size=1)

    def outcome(read):
        try:
            rows = read()
        except UserError:
            return "refused"
        return rows.ids.tolist(), rows.dense.tolist()

    arrays = [np.array([0.1], kind) for kind in ("f2", "f4", "f8")] + [np.array([[1, 2]]), pa.array([b"a"])]
    for column in [[value] for value in VALUES] + arrays:
        found = outcome(lambda given={"x": column}: requests.join([requests.read(given)]))
        assert found == outcome(lambda column=column: reader.from_columns({"x": column})), column
    assert isinstance(requests.read({"x": [7]}).content, bytes), "the shortcut was not taken"


@pytest.mark.parametrize("rows", [1, 1000])
def test_missing_words_match_texts_and_numbers_in_a_request_of_any_size(rows):
    data = DataSettings(path="data", label="click", sparse=["x"], missing_words=["NULL", "-1"])
    requests = RequestReader(data.to_dataset())
    for value, ids in ("NULL", []), ("-1", []), ("7", [7]), (-1, []), (-1.0, []), (-2, [2**64 - 2]):
        assert requests.join([requests.read({"x": [value] * rows})]).ids.tolist() == ids * rows


@pytest.mark.parametrize("rows", [1, 1000])
def test_a_model_that_learned_a_stored_number_as_an_id_still_gets_it(rows):
    requests = RequestReader(DataSpec((LabelSpec("y"),), sparse=(SparseSpec("x"),), missing_words=("7",)))
    assert requests.join([requests.read({"x": [7] * rows})]).ids.tolist() == [7] * rows


def test_no_rows_get_no_scores(predictor):
    assert_array_equal(predictor.predict([], CONTEXT), np.empty((0, 2)))
