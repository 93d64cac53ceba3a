"""Lines of a user and items, and the split that holds out each user's last ones."""

import gzip

import pytest

from recsys.data import DataSettings, Feature, Join
from recsys.errors import UserError
from tests.support.logs import contents, encoded, prepared, write

pytestmark = pytest.mark.quick
HISTORY = {"before": Feature("history")}
PLAIN = "1 10 11 12\n2 11\n3 12 10\n"
EVENTS = [("1", "10"), ("1", "11"), ("1", "12"), ("2", "11"), ("3", "12"), ("3", "10")]


def sequences(path, content, **settings):
    return prepared(write(path, content), label=None, format="sequences", **settings)


def events(dataset, part="train"):
    found = contents(dataset, part)
    return list(zip(found["user"], found["item"], strict=True))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace(" ", "\t").replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(PLAIN.strip().encode(), mtime=0),
        " 1   10\t11 12 \n\n2 11\n3 12 10\n",
        "# users, then items\n" + PLAIN,
        "My export\n\n" + PLAIN,
        "user items\n1 10 11 12\nuser items\n2 11\n3 12 10\n",
        "User ID;Item 1;Item 2;Item 3\n1;10;11;12\n2;11;;\n;;;\n3;12;10;\n",
        '"1", "10", "11", "12"\n2, 11, NA, NA\n3, 12.0, 10.0, NaN\n',
        "1\t10,11,12\n2\t11\n3\t12,10\n",
        "1 10,11,12\n2 11\n3 12,10\n",
        "1,10 11 12\n2,11\n3,12 10\n",
        "1|10,11,12\n2|11\n3|12,10\n",
        "1: 10 11 12\n2: 11\n3: 12 10\n",
        "1:10 11 12\n2:11\n3:12 10\n",
        "1 [10, 11, 12]\n2 [11]\n3 [12, 10]\n",
        ",user_id,items\n0,1,\"['10', '11', '12']\"\n1,2,[11]\n2,3,[12 10]\n",
        "user,item\n1,10\n1,11\n1,12\n2,11\n3,12\n3,10\n",
    ],
)
def test_every_spelling_gives_the_same_rows(content, tmp_path):
    dataset = sequences(tmp_path / "log.txt", content, features=HISTORY)
    assert events(dataset) == EVENTS
    assert contents(dataset)["before"] == [[], ["10"], ["10", "11"], [], [], ["12"]]
    assert [feature.name for feature in dataset.features.ids] == ["user", "item", "before"]


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("Ann Lee,Toy Story,Up\nBo,Up\n", {}),
        ("Ann Lee\tToy Story|Up\nBo\tUp\n", {}),
        ("Ann Lee\tToy Story\nAnn Lee\tUp\nBo\tUp\n", {}),
        ('"Ann Lee" "Toy Story" Up\nBo Up\n', {}),
        ("who/what\nAnn Lee/Toy Story/Up\nBo/Up\n", {"delimiter": "/", "header": True}),
    ],
)
def test_ids_may_hold_spaces(content, settings, tmp_path):
    wanted = [("Ann Lee", "Toy Story"), ("Ann Lee", "Up"), ("Bo", "Up")]
    assert events(sequences(tmp_path / "log.txt", content, **settings)) == wanted


def test_a_users_lines_continue_one_another_over_files_and_parts(tmp_path):
    (folder := tmp_path / "log").mkdir()
    write(folder / "1.txt", "7 a b\n8 a\n7.0 c\n")
    write(folder / "2.txt", "7 d\n8 e f\n")
    valid, test = write(tmp_path / "v.txt", "7 e\n"), write(tmp_path / "t.txt", "7 f a\n")
    paths = {"valid_path": valid, "test_path": test}
    dataset = prepared(folder, label=None, format="sequences", features=HISTORY, **paths)
    assert contents(dataset)["before"][3:5] == [["a", "b"], ["a", "b", "c"]]
    assert contents(dataset, "valid")["before"] == [list("abcd")]
    assert contents(dataset, "test")["before"] == [list("abcde"), list("abcdef")]
    assert encoded(dataset.encoder, test) == contents(dataset, "test")
    for table in ("item,user,note\nb,8,x y\n", '{"user": 8, "item": "b"}\n', "user,item\n8,b\n"):
        found = encoded(dataset.encoder, write(tmp_path / "table", table))
        assert found == {"user": ["8"], "item": ["b"], "before": [list("aef")]}


@pytest.mark.parametrize("later", ["u a b c d\n", "u c d\n", "u b c d\n"])
def test_a_warm_start_takes_whole_lines_or_their_continuations(later, tmp_path):
    first = sequences(tmp_path / "1.txt", "u a b\n", features=HISTORY)
    second = sequences(tmp_path / "2.txt", later, features=HISTORY, previous=first.encoder)
    assert contents(second)["before"][-2:] == [list("ab"), list("abc")]


def test_side_tables_are_tables(tmp_path):
    items = Join(write(tmp_path / "items.csv", "item,brand\n10,p\n11,q\n12,p\n"), "item")
    assert contents(sequences(tmp_path / "log.txt", PLAIN, joins=(items,)))["brand"] == [*"pqpqpp"]


def test_lines_that_give_no_row_are_named(tmp_path):
    said = sequences(tmp_path / "log.txt", f"My export\n{PLAIN}4\n").describe()
    assert "line 1: 'My export' is taken for a title" in said
    assert "line 5: user '4' has no item" in said


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item,rating\n1,10,5\n", "a line holds only a user and items"),
        ('{"user": 1, "item": [2]}\n', "is JSON Lines, but"),
        ("1,10,11\n2,10,,11\n", "line 2, column 'item'.*without its item"),
        ("1,10,11\n,10,11\n", "line 2, column 'user'.*without its user"),
        ('1,10,11\n2,"10,11\n', "line 2: a quote isn't closed"),
        ("1\n2\n", "holds no rows"),
    ],
)
def test_what_is_no_sequence_is_refused(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        sequences(tmp_path / "log.txt", content)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "csv"}, "use sequences"),
        ({"format": "sequences", "time": "when"}, "user, item and position"),
        ({"format": "sequences", "columns": ("a", "b")}, "user, item and position"),
        ({"split": "leave_one_out"}, "needs data.user"),
        ({"split": "leave_one_out", "user": "u", "test_fraction": 0.2}, "one row of each user"),
        ({"split": "leave_one_out", "user": "u", "split_seed": 1}, "has no seed"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        DataSettings("log.txt", **settings)


def test_leaving_one_out_drops_no_row_and_tells_the_odd_ones(tmp_path):
    content = "u a b c d\nv c a new\nw d b\nx a\ny a b a\n"
    dataset = sequences(tmp_path / "log.txt", content, split="leave_one_out", features=HISTORY)
    assert ["".join(it) for it in events(dataset)] == ["ua", "ub", "vc", "wd", "wb", "xa", "ya"]
    assert events(dataset, "valid") == [("u", "c"), ("v", "a"), ("y", "b")]
    assert events(dataset, "test") == [("u", "d"), ("v", None), ("y", "a")]
    assert contents(dataset, "test")["before"] == [list("abc"), list("ca"), list("ab")]
    said = dataset.describe()
    assert "2 users have fewer than 3 rows" in said
    assert "1 test rows have an item that no training row has" in said
    assert "1 test rows repeat an item" in said
    with pytest.raises(UserError, match="no user has the 3 rows"):
        sequences(tmp_path / "short.txt", "u a b\n", split="leave_one_out")


@pytest.mark.parametrize(
    ("settings", "valid", "test"),
    [({}, [2], [0]), ({"valid_fraction": 0}, [], [0, 4]), ({"test_fraction": 0}, [0, 4], [])],
)
def test_any_log_is_left_out_by_its_times_with_ties_in_file_order(settings, valid, test, tmp_path):
    log = {
        "user": [*"uuuvv", None, None, None],
        "t": [9, 5, 5, 1, 1, 1, 2, 3],
        "row": range(8),
        "y": [0.5 * n for n in range(8)],
    }
    roles = {"user": "user", "time": "t", "label_kind": "regression", "split": "leave_one_out"}
    dataset = prepared(write(tmp_path / "log.csv", log), **roles, **settings)
    for part, rows in (("valid", valid), ("test", test)):
        found = contents(dataset, part)["y"] if dataset.rows(part) else []
        assert found == [0.5 * row for row in rows]
    assert dataset.rows("train") == 6
