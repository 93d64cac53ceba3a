"""Scoring raw rows later, catalogs, and carrying vocabularies to a new log."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from recsys.data import Feature, Join
from recsys.data.encoder.encoder import Encoder
from recsys.errors import UserError
from tests.support.logs import contents, decoded, encoded, prepared, write

pytestmark = pytest.mark.quick
LOG = {
    "user": [1, 1, 2, 1, 2, 2, 1, 2],
    "item": ["p", "q", "p", "r", "q", "p", "p", "s"],
    "t": [1, 2, 3, 4, 5, 6, 7, 8],
    "x": [0.5, None, 2.0, 8.0, 1.0, 3.0, 4.0, 1.5],
    "y": [1, 0, 1, 0, 1, 0, 1, 0],
}
SETTINGS = {"user": "user", "item": "item", "time": "t", "split": "time", "valid_fraction": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    items = write(folder / "items.csv", "item,tags,price\np,a|b,1.5\nq,b,2.5\nr,,3.5\nnew,a,4.5\n")
    features = {"past": Feature("history"), "price": Feature("number", transform="none")}
    path = write(folder / "log.csv", LOG)
    found = prepared(
        path, joins=(Join(items, "item"),), features=features, test_fraction=0.25, **SETTINGS
    )
    shutil.rmtree(folder)
    return found


@pytest.fixture
def encoder(data, tmp_path):
    data.encoder.save(tmp_path / "encoder")
    return Encoder.load(tmp_path / "encoder")


def test_raw_rows_in_any_form_encode_as_they_did_for_training(data, encoder, tmp_path):
    train, test = contents(data), contents(data, "test")
    expected = {name: train[name] + test[name] for name in train}
    backwards = dict(reversed(LOG.items()))
    frame = pd.DataFrame(LOG).astype({"user": float, "item": "category"}).rename(columns=str.upper)
    mixed = {**LOG, "user": [1, "1", 2.0, 1, 2, 2, 1, 2]}
    files = [write(tmp_path / name, backwards) for name in ("new.csv", "new.parquet")]
    for source in (
        *files,
        tmp_path / "new.csv",
        frame,
        mixed,
        pa.table(LOG),
        frame.to_dict("records"),
    ):
        assert encoded(encoder, source, labels=True) == expected
    assert encoder.features == data.features


def test_scoring_needs_no_label_and_counts_unseen_ids(encoder):
    rows = {"user": [9, 1], "item": ["new", "p"], "t": [9, 9], "x": [1, 2], "note": ["007", None]}
    (piece,) = encoder.read(rows, keep=["note", "user"])
    assert piece.unseen == {"user": 1, "item": 1, "tags": 0}
    assert piece.kept.to_pydict() == {"note": ["007", None], "user": [9, 1]}
    found = encoded(encoder, rows)
    assert found["tags"] == [["a"], ["a", "b"]]
    assert found["past"] == [[], ["p", "q", "r", "p"]]


def test_scoring_never_skips_a_row_or_a_column(encoder, tmp_path):
    with pytest.raises(UserError, match="line 3, column 'x': 'oops'"):
        list(encoder.read(write(tmp_path / "a.csv", "user,item,t,x\n1,p,1,1\n1,p,1,oops\n")))
    with pytest.raises(UserError, match="no column 'x'"):
        list(encoder.read({"user": [1], "item": ["p"], "t": [1]}))
    assert list(encoder.read(write(tmp_path / "b.csv", "user,item,t,x\n"))) == []


@pytest.mark.parametrize("text", ["1;b;2\n", "b;2\n", "x,a\n2,b\n", "a\tx\tother\nb\t2\t0\n"])
def test_a_file_to_score_may_drop_the_label_or_gain_a_header(tmp_path, text):
    path = write(tmp_path / "log", "1;a;1\n0;b;3\n")
    data = prepared(path, columns=("y", "a", "x"), delimiter=";")
    assert encoded(data.encoder, write(tmp_path / "new", text)) == {"a": ["b"], "x": [0], "y": [0]}


def test_numbered_columns_do_not_shift_when_the_label_is_left_out(tmp_path):
    data = prepared(write(tmp_path / "log", "1,a,x\n0,b,x\n"), label="column1")
    assert encoded(data.encoder, write(tmp_path / "new", "b,x\n"))["column2"] == ["b"]


def test_text_stored_as_views(tmp_path):
    columns = {"a": pa.array(["p", "q"], pa.string_view()), "y": [0, 1]}
    columns["b"] = pa.array([["r"], ["r", "s"]], pa.list_(pa.string_view()))
    data = prepared(write(tmp_path / "log.parquet", columns))
    assert contents(data) == {"a": ["p", "q"], "b": [["r"], ["r", "s"]], "y": [0, 1]}
    assert encoded(data.encoder, pa.table(columns), labels=True) == contents(data)


def test_the_training_files_settle_an_ambiguous_date(tmp_path):
    data = prepared(write(tmp_path / "log", "day,y\n13/01/2024,1\n14/01/2024,0\n"))
    assert encoded(data.encoder, {"day": ["02/01/2024"]})["day_weekday"] == [2]


def test_catalogs_hold_everyone_with_their_own_features(data, encoder):
    items = encoder.catalog("item")
    names = items.ids.to_pylist()
    assert dict(zip(names, items.counts, strict=True)) == {"p": 3, "q": 2, "r": 1, "new": 0, "s": 0}
    assert items.index_of(pa.array(["s", "x"])).tolist() == [names.index("s"), -1]
    (batch,) = items.batches(8)
    found = decoded(encoder, batch)
    assert batch.items.tolist() == [0, 1, 2, 3, 4, -1, -1, -1]
    assert found["item"] == ["p", "q", "r", None, None]
    assert found["tags"] == [["a", "b"], ["b"], [], ["a"], []]
    assert (found["user"], found["past"]) == ([()] * 5, [[]] * 5)
    x = contents(data)["x"] + contents(data, "test")["x"]
    assert found["x"] == [x[5], x[4], x[3], 0, x[7]]
    assert found["price"][:4] == [1.5, 2.5, 3.5, 4.5]
    assert [encoder.features.numbers[i] for i in encoder.features.item_numbers] == ["price"]
    users = decoded(encoder, next(encoder.catalog("user").batches(2)))
    assert (users["user"], users["past"]) == (["1", "2"], [["p", "q", "r"], ["p", "q", "p"]])


def test_interactions_by_part(encoder):
    names = np.array(encoder.catalog("item").ids.to_pylist())

    def by_user(*parts):
        offsets, items = encoder.interactions(parts)
        return [sorted(names[piece]) for piece in np.split(items, offsets[1:-1])]

    assert by_user("train") == [["p", "q", "r"], ["p", "q"]]
    assert by_user("test") == [["p"], ["s"]]
    assert by_user("valid") == [[], []]


def test_a_log_with_no_label_never_hides_its_item(tmp_path):
    data = prepared(
        write(tmp_path / "log.csv", LOG),
        label=None,
        infer=False,
        user="user",
        item="item",
        unknown_rate=0.4,
    )
    batches = [data.loader("train", 8).batch(step) for step in range(10)]
    assert data.features.tasks == ()
    assert all(batch.ids["item"].values().all() for batch in batches)
    assert not all(batch.ids["user"].values().all() for batch in batches)


def test_damaged_and_newer_encoders_are_refused(data, tmp_path):
    data.encoder.save(tmp_path)
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".arrow", ".npy"}
    np.save(tmp_path / "events.npy", np.array([print], object))
    with pytest.raises(UserError, match="damaged"):
        Encoder.load(tmp_path)
    (tmp_path / "encoder.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(UserError, match=r"format 4.*Upgrade"):
        Encoder.load(tmp_path)


def day(tmp_path, ids, previous=None, scale=1, **settings):
    rows = range(len(ids))
    columns = {"a": list(ids), "x": [scale * (i + 0.5) for i in rows], "y": [i % 2 for i in rows]}
    return prepared(write(tmp_path / "day.csv", columns), previous and previous.encoder, **settings)


def test_ids_are_kept_added_and_dropped_from_run_to_run(tmp_path):
    first = day(tmp_path, "pppqqrr", min_count=2)
    second = day(tmp_path, "qsst", first, drop_after=2, min_count=2)
    third = day(tmp_path, "rsuu", second, drop_after=2, min_count=2)
    assert second.encoder.vocabulary("a").ids.to_pylist() == list("pqrs")
    assert third.encoder.vocabulary("a").ids.to_pylist() == list("qrsu")
    carried = third.carried["a"]
    assert (carried.kept, carried.added, carried.dropped) == (3, 1, 1)
    assert carried.new_rows.tolist() == [0, -1, 1, 2, 3]
    assert contents(third)["a"] == list("rsuu")
    assert first.carried == {}


def test_guesses_and_transforms_are_the_earlier_runs(tmp_path):
    features = {"b": Feature("buckets", "x"), "x": Feature("number")}
    first = day(tmp_path, "pqpq", features=features)
    second = day(tmp_path, "pppp", first, scale=3, features=features)
    assert second.features.tables == first.features.tables
    assert contents(second)["x"][0] == contents(first)["x"][1]
    assert second.carried["b"].new_rows.tolist() == list(range(5))


def test_a_cap_holds_across_runs(tmp_path):
    second = day(tmp_path, "rrrssp", day(tmp_path, "ppq"), max_ids=3)
    assert second.encoder.vocabulary("a").ids.to_pylist() == list("pqr")
