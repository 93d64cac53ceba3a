"""Rows that lack a label or a weight, and rows that bring a side table's columns."""

import numpy as np
import pytest

from recsys.data import Feature, Join, Label
from recsys.errors import UserError
from tests.support.logs import contents, encoded, prepared, write

pytestmark = pytest.mark.quick
TASKS = {"y": Label(), "z": Label()}


@pytest.mark.parametrize(
    ("label", "cells", "values"),
    [
        (Label(), ["yes", "no"], [1, 0]),
        (Label(positive="sold"), ["sold", "kept"], [1, 0]),
        (Label(at_least=4), [5, 1], [1, 0]),
        (Label(kind="regression"), [2.5, 1], [2.5, 1]),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_row_without_one_label_keeps_the_others(tmp_path, name, label, cells, values):
    path = write(
        tmp_path / name,
        {"a": list("ppqq"), "y": [1, 0, 1, 0], "z": [cells[0], None, cells[1], None]},
    )
    data = prepared(path, label=None, labels={"y": Label(), "z": label})
    found = contents(data)
    assert found["y"] == [1, 0, 1, 0]
    np.testing.assert_equal(found["z"], [values[0], np.nan, values[1], np.nan])
    assert data.features.tasks[1].label_mean == np.mean(values)
    assert "2 of the 4 training rows have a label for 'z'" in data.describe()


def test_a_row_needs_one_label_and_a_task_one_row(tmp_path):
    for settings in ({}, {"label_at_least": 1}, {"label_kind": "regression"}):
        with pytest.raises(
            UserError, match=r"line 3, column 'y': an empty cell is a missing label\."
        ):
            prepared(write(tmp_path / "a.csv", "a,y\np,1\nq,\np,0\n"), **settings)
    path = write(tmp_path / "a.csv", "a,y,z\np,1,0\nq,0,1\np,,\n")
    with pytest.raises(UserError, match=r"line 4, column 'y'.*missing label, and the row has none"):
        prepared(path, label=None, labels=TASKS)
    with pytest.raises(UserError, match=r"No row of the train part has a label in column 'z'"):
        prepared(
            write(tmp_path / "a.csv", "a,y,z\np,1,\nq,0,\n"), label=None, labels=TASKS, ids=("a",)
        )


def test_held_out_rows_without_weights_count_once(tmp_path, capsys):
    path = write(tmp_path / "a.csv", "a,w,y\np,2,1\nq,3,0\np,4,0\n")
    test = write(tmp_path / "test.csv", "a,y\np,1\nq,0\n")
    data = prepared(path, weight="w", test_path=test, ids=("a",))
    assert data.loader("test", 2).batch(0).weights.tolist() == [1, 1]
    assert "data.test_path has no column 'w'" in data.describe()
    (piece,) = data.encoder.read(test, labels=True)
    assert next(piece.batches(2)).weights.tolist() == [1, 1]
    assert "no column 'w', so each row counts once" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"test\.csv has no column 'w'"):
        prepared(path, weight="w", numbers=("w",), test_path=test)


def test_what_a_row_says_of_its_item_beats_the_side_table(tmp_path):
    items = write(tmp_path / "items.csv", "item,genre,price,tags\ni,g,1,s|t\nj,h,2,t\n")
    later = "item,Genre,price,tags,y\ni,,,,1\ni,h,5,t,0\nnew,g,7,t|s,1\nnew,,3,,0\n"
    features = {"price": Feature("number", transform="none"), "tags": Feature("list")}
    data = prepared(
        write(tmp_path / "a.csv", "item,y\ni,1\nj,0\n"),
        test_path=write(tmp_path / "test.csv", later),
        joins=(Join(items, "item"),),
        ids=("item", "genre"),
        features=features,
    )
    for found in (contents(data, "test"), encoded(data.encoder, tmp_path / "test.csv")):
        assert found["genre"] == ["g", "h", "g", None] and found["price"] == [1, 5, 7, 3]
        assert found["tags"] == [["s", "t"], ["t"], ["t", "s"], []]


def test_a_column_of_the_log_never_stands_for_its_namesake_in_a_side_table(tmp_path):
    items = write(tmp_path / "items.csv", "item,genre\ni,g\nj,h\n")
    path = write(tmp_path / "a.csv", "item,Genre,y\ni,h,1\nj,g,0\n")
    data = prepared(path, joins=(Join(items, "item"),), ids=("item", "genre"), ignore=("Genre",))
    assert contents(data)["genre"] == encoded(data.encoder, path)["genre"] == ["g", "h"]
