"""Vocabularies, transforms, joins, splits and histories, against hand-worked values."""

import hashlib
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from recsys.data import DataSettings, Feature, Join, Label
from recsys.data.encoder import id_index
from recsys.data.kinds import vector
from recsys.data.readers import source
from recsys.errors import SettingError, UserError
from tests.support.logs import bags, contents, encoded, prepared, write

pytestmark = pytest.mark.quick


def log(tmp_path, name="log.csv", **columns):
    rows = len(next(iter(columns.values())))
    return write(tmp_path / name, {"y": [i % 2 for i in range(rows)], **columns})


def test_a_vocabulary_holds_the_common_ids_of_the_training_part(tmp_path):
    train = log(tmp_path, a=list("xxxyyzwwww"))
    test = log(tmp_path, "test.csv", a=list("zzzqx"))
    data = prepared(train, test_path=test, ids=("a",), min_count=2)
    assert data.encoder.vocabulary("a").ids.to_pylist() == ["w", "x", "y"]
    assert contents(data)["a"] == [*"xxxyy", None, *"wwww"]
    assert contents(data, "test")["a"] == [None] * 4 + ["x"]
    capped = prepared(train, ids=("a",), max_ids=2)
    assert capped.encoder.vocabulary("a").ids.to_pylist() == ["w", "x"]
    assert capped.features.tables[0].rows == 3


def test_counts_add_up_over_chunks_and_large_vocabularies_are_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_ROWS", 64)
    monkeypatch.setattr(id_index, "_FEW_IDS", 10)
    ids = [f"id{i}" for i in np.random.default_rng(0).integers(0, 300, 600)]
    lists = [ids[i : i + i % 3] for i in range(600)]
    path = log(tmp_path, a=ids, b=["|".join(bag) for bag in lists])
    found = contents(prepared(path, features={"a": Feature(min_count=2), "b": Feature("list")}))
    counts = Counter(ids)
    assert found["a"] == [id_ if counts[id_] > 1 else None for id_ in ids]
    assert found["b"] == lists


def test_a_hash_is_md5_so_that_it_never_changes(tmp_path):
    data = prepared(log(tmp_path, a=["7.0", "é"]), features={"a": Feature(hash_rows=1000)})
    digests = (hashlib.md5(id_.encode()).digest() for id_ in ("7", "é"))
    assert contents(data)["a"] == [int.from_bytes(d[8:], "little") % 1000 for d in digests]
    with pytest.raises(UserError, match="no vocabulary"):
        data.encoder.vocabulary("a")


def test_lists_with_weights_limits_and_a_shared_table(tmp_path):
    path = log(tmp_path, a=["p", "q", "p"], b=["p;;r;s", "", "q"], w=["1;2;3;4", "", "0.5"])
    listed = Feature("list", weights="w", max_length=2, table="a")
    data = prepared(path, ids=("a",), features={"b": listed})
    assert [(table.name, table.pooling) for table in data.features.tables] == [("a", "sum")]
    assert contents(data)["b"] == [["p", "r"], [], ["q"]]
    weights = data.loader("train", 3, shuffle=False).batch(0).ids.weights()
    assert weights.tolist() == [1, 1, 1, 1, 3, 0.5]
    assert (data.features.ids[1].mean_length, data.features.ids[1].max_length) == (1, 2)
    with pytest.raises(UserError, match=r"line 3, column 'w'.*one weight for each id of 'b'"):
        prepared(
            log(tmp_path, b=["p", "q|r"], w=[1, 2]), features={"b": Feature("list", weights="w")}
        )


def test_numbers_are_scaled_by_the_training_part(tmp_path):
    values = np.array([1.0, 5, -20, 300])
    train, test = log(tmp_path, x=[*values, None]), log(tmp_path, "test.csv", x=[2, 1e30])
    features = {
        name: Feature("number", "x", transform=name) for name in ("standard", "log", "none")
    }
    data = prepared(train, test_path=test, features=features)
    found, logs = contents(data), np.sign(values) * np.log1p(abs(values))
    for name, plain in (("standard", values), ("log", logs)):
        assert found[name] == pytest.approx([*(plain - plain.mean()) / plain.std(), 0], abs=1e-4)
    assert found["none"] == [*values, values.mean()]
    assert found["log:missing"] == [0, 0, 0, 0, 1]
    expected = [(2 - values.mean()) / values.std(), 10]
    assert contents(data, "test")["standard"] == pytest.approx(expected, abs=1e-4)


def test_only_skewed_numbers_take_a_log_by_default(tmp_path):
    normal = np.random.default_rng(0).normal(size=500)
    path = log(tmp_path, a=normal, b=np.exp(2 * normal), c=[0.1] * 500)
    data = prepared(path, numbers=("a", "b", "c"))
    scalers = data.encoder.transforms.scalers
    assert [scaler.transform for scaler in scalers.values()] == ["standard", "log", "standard"]
    assert set(contents(data)["c"]) == {0}


def test_buckets_are_even_and_a_common_value_takes_only_one(tmp_path):
    path = log(tmp_path, x=[None] + [0] * 900 + list(range(1, 91)))
    rows = contents(prepared(path, features={"x": Feature("buckets", buckets=4)}))["x"]
    assert Counter(rows) == {0: 1, 1: 900, 2: 30, 3: 30, 4: 30}
    assert rows == sorted(rows)


def test_hours_weekdays_and_crosses(tmp_path):
    times = ["2024-01-01 00:30", "2024-01-07 23:00", None]
    path = log(tmp_path, t=times, a=["1", "11", "1"], b=["11", "1", "11"])
    features = {kind: Feature(kind, "t") for kind in ("hour", "weekday")}
    found = contents(
        prepared(path, features=features | {"ab": Feature("cross", columns=("a", "b"))})
    )
    assert (found["hour"], found["weekday"]) == ([1, 24, 0], [1, 7, 0])
    assert found["ab"][0] == found["ab"][2] != found["ab"][1]


def test_labels_weights_and_groups(tmp_path):
    path = log(tmp_path, stars=[5, 2, 4], w=[0.5, 0, 2], g=["a", "b", "a"])
    tasks = {
        "y": Label(weight=2),
        "liked": Label("stars", at_least=4),
        "stars": Label(kind="regression"),
    }
    data = prepared(path, label=None, labels=tasks, weight="w", group="g")
    batch = data.loader("train", 4, shuffle=False).batch(0)
    assert batch.labels.tolist() == [[0, 1, 5], [1, 0, 2], [0, 1, 4], [0, 0, 0]]
    assert (batch.weights.tolist(), batch.total_weight) == ([0.5, 0, 2, 0], 2.5)
    assert batch.groups[0] == batch.groups[2] != batch.groups[1]
    assert [feature.name for feature in data.features.ids] == ["g"]
    y, _, stars = data.features.tasks
    assert (y.weight, stars.kind) == (2, "regression")
    assert (stars.label_mean, stars.label_std) == pytest.approx((11 / 3, np.std([5, 2, 4])))


def test_a_join_keeps_every_row_in_order(tmp_path):
    side = "id;tags;price;brand\n2.0;a|b;1,5;p\n1;c;2,5;q\n1;c;2,5;q\n"
    join = Join(write(tmp_path / "side.csv", side), "item", side_key="id")
    price = {"price": Feature("number", transform="none")}
    data = prepared(log(tmp_path, item=[1, 3, 2, None]), joins=(join,), features=price)
    found = contents(data)
    assert found["tags"] == [["c"], [], ["a", "b"], []]
    assert (found["brand"], found["price"]) == (["q", "", "p", ""], [2.5, 2, 1.5, 2])
    assert "2 rows have a 'item' that side.csv lacks" in data.describe()


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ("item,b\n1,p\n2,q\n1,r\n", "line 4, column 'item': 1 appears again"),
        ("item,b\n01,p\n02,q\n", "no row of the log has"),
        ("item,y\n1,p\n", "column 'y' is also in the log"),
        ("thing,b\n1,p\n", "has no such column"),
    ],
)
def test_bad_joins(tmp_path, side, message):
    with pytest.raises(UserError, match=message):
        prepared(log(tmp_path, item=[1, 2]), joins=(Join(write(tmp_path / "s.csv", side), "item"),))


def rows_by_part(path, **settings):
    data = prepared(path, features={"row": Feature("number", transform="none")}, **settings)
    return [list(map(int, contents(data, part)["row"])) for part in ("train", "valid", "test")]


def test_a_random_split_is_exact_and_follows_its_own_seed(tmp_path):
    path = log(tmp_path, row=range(1003))
    train, valid, test = rows_by_part(path, split="random")
    assert (len(train), len(valid), len(test)) == (802, 100, 101)
    assert sorted(train + valid + test) == list(range(1003))
    assert 400 < np.mean(test) < 600
    assert rows_by_part(path, split="random", split_seed=1)[2] != test


def test_a_time_split_is_a_stable_sort(tmp_path):
    times = np.random.default_rng(0).integers(0, 9, 200)
    order = np.argsort(times, kind="stable")
    parts = rows_by_part(log(tmp_path, row=range(200), t=times), split="time", time="t")
    assert parts == [sorted(piece) for piece in np.split(order, [160, 180])]


def test_each_users_latest_rows_are_held_out(tmp_path):
    random = np.random.default_rng(0)
    users, times = random.integers(0, 12, 200), random.integers(0, 50, 200)
    path = log(tmp_path, row=range(200), t=times, u=users)
    parts = rows_by_part(path, split="user_time", time="t", user="u", test_fraction=0.2)
    for user in range(12):
        own = [row for row in np.argsort(times, kind="stable") if users[row] == user]
        pieces = np.split(own, [len(own) * 7 // 10, len(own) * 8 // 10])
        assert all(set(piece) <= set(part) for piece, part in zip(pieces, parts, strict=True))


def test_parts_with_their_own_files(tmp_path):
    train, other = log(tmp_path, a=["p", "q"] * 50), log(tmp_path, "o.csv", a=["q", "p", "q"])

    def sizes(**paths):
        data = prepared(train, split="random", **paths)
        return [data.rows(part) for part in ("train", "valid", "test")]

    assert sizes(test_path=other) == [90, 10, 3]
    assert sizes(valid_path=other) == [100, 3, 0]
    assert sizes(valid_path=other, test_fraction=0.2) == [80, 3, 20]


@pytest.mark.parametrize("positives_only", [False, True])
def test_a_built_history_holds_only_earlier_rows(tmp_path, positives_only):
    random = np.random.default_rng(1)
    users = random.choice(["a", "b", "c", ""], 120)
    items, times = random.choice(list("pqrstu"), 120), random.integers(0, 40, 120)
    history = Feature("history", max_length=4, positives_only=positives_only)
    path = log(tmp_path, u=users, i=items, t=times)
    data = prepared(path, user="u", item="i", time="t", features={"past": history})
    order = [row for row in np.argsort(times, kind="stable") if row % 2 or not positives_only]
    expected = [
        [items[row] for row in order if user and users[row] == user and times[row] < time][-4:]
        for user, time in zip(users, times, strict=True)
    ]
    assert contents(data)["past"] == expected
    past = data.features.ids[-1]
    assert (past.table, past.history_of, past.describes) == ("i", "i", "user")


def test_a_given_history_keeps_its_latest_ids_in_order(tmp_path):
    path = log(tmp_path, "log.parquet", i=[1, 2], past=[[3, 1, 2], []])
    data = prepared(path, ids=("i",), features={"past": Feature("history", of="i", max_length=2)})
    assert contents(data)["past"] == [["1", "2"], []]
    batch = data.loader("train", 2, shuffle=False).batch(0)
    assert bags(batch, "past")[0] == [row for (row,) in bags(batch, "i")]
    assert data.encoder.vocabulary("i").rows_of(pa.array([2.0, 3.0])).tolist() == [2, -1]


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ("a,y\n", {}, "holds no rows"),
        ("a,y\np,1\nq,1\n", {}, "train part have a positive label"),
        ("a,y\np,u\nq,v\n", {"label_positive": "w"}, r"negative label .* \(positive is 'w'\)"),
        ("a,y\np,1\nq,0\np,1\n", {"split": "random"}, "valid part gets none of the 3 rows"),
        ("a,y\np,1\nq,0\n", {"label": "clik"}, "label='clik'.*no such column"),
        ("a,y\np,1\nq,0\n", {"label": None}, "name the column to predict, from: a, y"),
        ("a,y\np,1\nq,0\n", {"ids": ("y",)}, "is the label's column"),
        ("a,y\np,1\nq,0\n", {"ids": ("a",), "ignore": ("a",)}, "in data.ignore too"),
        ("a,y\np,1\nq,0\n", {"split": "time"}, "needs the column that orders the rows"),
        ("a,y\np,1\nq,0\n", {"features": {"h": Feature("history")}}, "data.user and data.item"),
        ("a,y\np,1\np,0\n", {}, r"No column .* gives a feature \(a: constant\)"),
        ("a b,a.b,y\np,q,1\nq,p,0\n", {}, "both be called 'a_b'"),
        ("a,y\n1,1\n\nx,0\n", {"numbers": ("a",)}, "line 4, column 'a': 'x' is not a number"),
        ("a,w,y\np,1,1\nq,-1,0\n", {"weight": "w"}, "line 3, column 'w'.*0 or more"),
        ("a,w,y\np,0,1\nq,0,0\n", {"weight": "w"}, "has weight 0"),
        ("a,t,y\np,1,1\nq,,0\n", {"time": "t"}, "line 3, column 't'.*without its time"),
    ],
)
def test_mistakes_in_the_data(tmp_path, columns, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(write(tmp_path / "log.csv", columns), **settings)


def test_skipped_rows_are_counted(tmp_path):
    path = write(tmp_path / "log.csv", "a,x,y\np,1,1\nq\nr,z,0\ns,2,maybe\nt,3,0\n")
    data = prepared(path, ids=("a",), numbers=("x",), skip_malformed=True)
    assert contents(data)["a"] == ["p", "t"]
    assert data.facts["skipped_rows"] == 3
    assert "3 malformed rows skipped" in data.describe()


@pytest.mark.parametrize(
    ("kind", "values", "key"),
    [
        (Feature, {"kind": "number", "min_count": 3}, "min_count"),
        (Feature, {"hash_rows": 10, "max_ids": 3}, "hash_rows"),
        (Feature, {"kind": "cross", "columns": ("a",)}, "columns"),
        (DataSettings, {"label_at_least": 3}, "label_at_least"),
        (
            DataSettings,
            {"label": "y", "label_at_least": 3, "label_positive": "a"},
            "label_at_least",
        ),
        (DataSettings, {"valid_fraction": 0.5, "test_fraction": 0.5}, "test_fraction"),
        (DataSettings, {"test_path": "t", "test_fraction": 0.1}, "test_fraction"),
        (DataSettings, {"split": "time", "split_seed": 1}, "split_seed"),
        (DataSettings, {"split": "time", "valid_path": "v"}, "split"),
        (DataSettings, {"min_count": 0}, "min_count"),
        (DataSettings, {"encoding": "rot13"}, "encoding"),
    ],
)
def test_settings_that_would_be_ignored_or_are_out_of_range(kind, values, key):
    with pytest.raises(SettingError) as error:
        kind(**values)
    assert error.value.key == key


def test_text_gives_its_words_whatever_their_case_and_form(tmp_path):
    cases = {
        "Toy Story (1995)": ["toy", "story", "1995"],
        "l'E\u0301TÉ_2 \uff21\uff22": ["l", "été", "2", "ab"],
        "Straße ❤\ufe0f नमस्ते": ["strasse", "नमस्ते"],
        "红色iPhone壳": ["红", "色", "iphone", "壳"],
        "None of it": ["none", "of", "it"],
        "None": [],
        "...": [],
        None: [],
    }
    path = log(tmp_path, "log.parquet", a=list(cases))
    assert contents(prepared(path, features={"a": Feature("text")}))["a"] == list(cases.values())


def test_two_texts_may_share_their_words(tmp_path):
    path = log(tmp_path, query=["red shoe", "hat"], title=["Shoe for rain", "A red hat"])
    features = {"query": Feature("text", table="words", max_length=1, min_count=2)}
    data = prepared(path, features=features | {"title": Feature("text", table="words")})
    assert [(table.name, table.pooling) for table in data.features.tables] == [("words", "mean")]
    assert contents(data)["query"] == [["red"], ["hat"]]
    assert contents(data)["title"] == [[None] * 3, [None, "red", "hat"]]


VECTOR = {"v": Feature("vector")}


@pytest.mark.parametrize(
    "form", ["[{}, {}]", "[ {}\n {}]", "{}|{}", "{} {}", "{},{}", "{{{},{}}}", "({}, {})", list]
)
def test_a_vector_is_centred_and_scaled_as_a_whole(tmp_path, form):
    pairs = [(0.5, 1.0), (6.5, 9.0), (0.5, 9.0), (6.5, 1.0)]
    cells = [list(pair) if form is list else form.format(*pair) for pair in pairs]
    data = prepared(log(tmp_path, "log.parquet", v=[*cells, None]), features=VECTOR)
    found = contents(data)
    assert found["v"] == [[-0.6, -0.8], [0.6, 0.8], [-0.6, 0.8], [0.6, -0.8], [0, 0]]
    assert found["v:missing"] == [0, 0, 0, 0, 1]
    later = [np.array([8.5, 5], np.float32), np.full(2, np.nan, np.float32)]
    assert encoded(data.encoder, {"v": later})["v"] == [[1, 0], [0, 0]]


def test_wide_vectors_of_a_side_table_describe_the_item(tmp_path, monkeypatch):
    monkeypatch.setattr(vector, "_VECTORS_AT_ONCE", 2)
    vectors = np.random.default_rng(0).normal(3, 2, (3, 700)).astype(np.float16)
    stored = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 700)
    items = write(tmp_path / "items.parquet", {"item": list("abc"), "v": stored})
    path = log(tmp_path, user=list("uuvvw"), item=list("abcab"))
    settings = {"user": "user", "item": "item", "joins": (Join(items, "item"),)}
    data = prepared(path, features=VECTOR, **settings)
    rows = vectors[[0, 1, 2, 0, 1]].astype(float)
    wanted = (rows - rows.mean(0)) / rows.var(0).sum() ** 0.5
    np.testing.assert_allclose(contents(data)["v"], wanted, atol=1e-4)
    assert data.features.item_numbers == tuple(range(700))
    as_it_is = prepared(path, features={"v": Feature("vector", transform="none")}, **settings)
    np.testing.assert_allclose(contents(as_it_is)["v"], rows, atol=1e-4)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            ["1|2|3", "1|2", "3|4"],
            "line 2, column 'v': '1|2|3' has a length of 3, and its vectors have 2",
        ),
        (["1|2", "1|NA"], "line 3, column 'v'.* is a vector with a missing number"),
        (["1|2", "1|inf"], "line 3, column 'v'.* is infinite"),
        (["1|2|3", "[1 ... 3]"], "line 3, column 'v'.* not a number"),
        ([None, None], "features.v.width.* no vector"),
    ],
)
def test_a_bad_vector_is_named(tmp_path, cells, message):
    with pytest.raises(UserError, match=message.replace("|", r"\|")):
        prepared(log(tmp_path, v=cells), features=VECTOR)
