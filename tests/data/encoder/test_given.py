"""What a row gives beats what is stored."""

import pandas as pd
import pytest

from recsys.data import Feature, Join
from recsys.errors import UserError
from tests.support.logs import contents, encoded, prepared, write

pytestmark = pytest.mark.quick
LOG = {"user": [1, 1, 1, 2], "item": ["01", "02", "03", "02"], "t": [1, 2, 3, 4], "y": [0, 1, 0, 1]}
FEATURES = {"past": Feature("history", max_length=3), "tags": Feature("list", weights="shares")}
STORED = ["01", "02", "03"]


def shop(folder, **settings):
    items = write(folder / "items.csv", "item,tags,shares\n01,a|b,1|2\n02,b,3\n03,c,4\n")
    roles = {"user": "user", "item": "item", "time": "t", "features": FEATURES, "infer": False}
    return prepared(
        write(folder / "log.csv", LOG), joins=(Join(items, "item"),), **roles | settings
    )


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return shop(tmp_path_factory.mktemp("shop")).encoder


def rows(count, **columns):
    return {"user": [1] * count, "item": ["01"] * count, "t": [9] * count, **columns}


def test_a_history_replaces_the_stored_one_where_a_row_has_it(encoder, tmp_path):
    cells = ["03|01", None, "[]", "['02', 'zz']", "NA", "01|01|03|02"]
    lists = [["03", "01"], None, [], ["02", "zz"], None, ["01", "01", "03", "02"]]
    pd.DataFrame(rows(6, Past=cells)).to_csv(tmp_path / "new.csv", index=False)
    pd.DataFrame(rows(6, past=lists)).to_json(tmp_path / "new.jsonl", orient="records", lines=True)
    files = [tmp_path / "new.csv", tmp_path / "new.jsonl"]
    files.append(write(tmp_path / "new.parquet", rows(6, past=lists)))
    for source in (rows(6, past=cells), pd.DataFrame(rows(6, past=lists)), *files):
        wanted = [["03", "01"], STORED, [], ["02", None], STORED, ["01", "03", "02"]]
        assert encoded(encoder, source)["past"] == wanted
        assert next(encoder.read(source)).unseen["past"] == 1


def test_its_items_are_spelled_as_the_items_column_is(encoder):
    assert encoded(encoder, rows(1, past=[[3, 1]]))["past"] == [["03", "01"]]


def test_only_some_of_the_files_need_to_give_it(encoder, tmp_path):
    write(tmp_path / "1.csv", rows(1))
    write(tmp_path / "2.csv", rows(1, past=["02"]))
    lengths = [n for piece in encoder.read(tmp_path) for n in piece.rows.records["lengths"][:, 0]]
    assert lengths == [3, 1]


def test_an_empty_list_empties_a_side_tables_column_and_a_missing_one_does_not(encoder):
    for tags, shares in (
        ([[], None, ["c"]], [None, None, [5]]),
        (["[]", "", "c"], ["[]", "", "5"]),
    ):
        assert encoded(encoder, rows(3, tags=tags, shares=shares))["tags"] == [
            [],
            ["a", "b"],
            ["c"],
        ]
        (piece,) = encoder.read(rows(3, tags=tags, shares=shares))
        assert next(piece.batches(3)).ids["tags"].weights().tolist() == [1, 2, 5]


def test_a_row_with_no_time_has_all_that_is_stored(encoder, tmp_path, capsys):
    assert encoded(encoder, rows(2, t=[2, None]))["past"] == [["01"], STORED]
    timeless = write(tmp_path / "new.csv", {"user": [1, 2], "item": ["01", "01"], "y": [0, 1]})
    for labels in (False, True):
        assert encoded(encoder, timeless, labels=labels)["past"] == [STORED, ["02"]]
        assert "no column 't', so its rows' histories hold all" in capsys.readouterr().err


def test_a_time_that_a_feature_reads_is_still_needed(tmp_path):
    encoder = shop(tmp_path, features=FEATURES | {"hour": Feature("hour", "t")}).encoder
    with pytest.raises(UserError, match="no column 't'"):
        encoded(encoder, {"user": [1], "item": ["01"]})


def test_a_held_out_file_gives_histories_too_but_needs_its_times(tmp_path):
    test = write(tmp_path / "test.csv", rows(3, t=[5, 6, 7], past=["02", None, "[]"], y=[0, 1, 0]))
    found = contents(shop(tmp_path, test_path=test), "test")
    assert found["past"] == [["02"], ["02", "03", "01"], []]
    with pytest.raises(UserError, match="without its time"):
        shop(tmp_path, test_path=write(tmp_path / "test.csv", rows(2, t=[5, None], y=[0, 1])))
