"""What a column is: by its declared type, by the label, and as lists and times."""

import gzip
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from recsys.data import DataSettings, Feature, Join, Label
from recsys.data.cells.chunk import Malformed
from recsys.data.readers import source
from recsys.data.schema_inference import survey
from recsys.data.schema_inference.evidence import Evidence, weigh
from recsys.data.schema_inference.resolve import resolve
from recsys.data.schema_inference.sources import Sources, input_files
from recsys.errors import UserError
from tests.support.logs import contents, prepared, write

pytestmark = pytest.mark.quick
ROWS = 4000


@pytest.fixture
def random():
    return np.random.default_rng(0)


def opened(path, **settings):
    settings = DataSettings(str(path), **settings)
    return Sources(settings, input_files(settings))


def kinds(sources):
    inferred = resolve(sources, lambda *_: None).schema.inferred
    return {name: [f.kind for f in found.features.values()] for name, found in inferred.items()}


def log(tmp_path, name="log.tsv", **columns):
    """With a label that alternates."""
    columns["y"] = [i % 2 for i in range(len(next(iter(columns.values()))))]
    if name.endswith(".parquet"):
        return write(tmp_path / name, columns)
    pd.DataFrame(columns).to_csv(tmp_path / name, sep="\t", index=False)
    return str(tmp_path / name)


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_the_label_tells_codes_from_amounts(tmp_path, random, kind):
    code, amount, both, idle = (np.minimum(random.geometric(0.02, ROWS), 299) for _ in range(4))
    flat, rare = random.integers(0, 300, ROWS), random.integers(0, 10**6, ROWS)
    effects = random.normal(size=300)
    y = 1.5 * effects[code] + np.log(amount) + effects[::-1][both] + np.log(both) + flat / 70
    y = y - y.mean() + random.logistic(size=ROWS)
    columns = {"a": code, "b": amount, "c": both, "d": idle, "e": flat, "f": rare}
    path = write(tmp_path / "log.csv", columns | {"y": y if kind == "regression" else y > 0})
    assert kinds(opened(path, label="y", label_kind=kind)) == {
        "a": ["id"],
        "b": ["number"],
        "c": ["number", "id"],
        "d": ["number", "id"],
        "e": ["number"],
        "f": ["number"],
    }


def test_any_task_counts_on_the_rows_that_have_its_label(tmp_path, random):
    code, clicked = np.minimum(random.geometric(0.02, ROWS), 299), random.integers(0, 2, ROWS)
    bought = random.logistic(size=ROWS) < 2 * random.normal(size=300)[code]
    bought = [int(it) if seen else None for it, seen in zip(bought, clicked, strict=True)]
    path = write(tmp_path / "log.csv", {"a": code, "clicked": clicked, "bought": bought})
    assert kinds(opened(path, labels={"clicked": Label(), "bought": Label()})) == {"a": ["id"]}
    assert kinds(opened(path, ignore=("clicked", "bought"))) == {"a": ["number", "id"]}


def test_a_side_table_is_judged_with_one_vote_for_each_key(tmp_path, random):
    code, amount = (np.minimum(random.geometric(0.05, 1000), 99) for _ in range(2))
    effects = 1.5 * random.normal(size=100)[code] + amount / 12 + random.normal(size=1000)
    item = random.integers(0, 1000, 10000)
    y = random.logistic(size=10000) < (effects - effects.mean())[item]
    side = write(tmp_path / "side.csv", {"item": range(1000), "a": code, "b": amount})
    path = write(tmp_path / "log.csv", {"item": item, "y": y})
    found = kinds(opened(path, label="y", joins=(Join(side, "item"),)))
    assert (found["a"], found["b"]) == (["id"], ["number"])


@pytest.mark.parametrize("rate", [0.005, 0.5])
@pytest.mark.parametrize("values", [30, 3000])
def test_noise_shows_nothing(random, rate, values):
    for _ in range(25):
        label = (random.random(ROWS) < rate) * 1.0
        assert weigh(random.integers(0, values, ROWS), [label]) == Evidence()


def test_typed_headers(tmp_path):
    columns = {
        "user_id:token": [1, 2, 1, 2],
        "price:token": [1.5, 2.5, 1.5, 2.5],
        "zip:float": [1, 3, 1, 3],
        "title:token_seq": ["Toy Story, The", "Heat", "Up", "Toy Story"],
        "scores:float_seq": ["1 2 3", "1", "2", "1 1"],
        "t:float": [1_700_000_000 + 3600 * i for i in range(4)],
    }
    side = write(tmp_path / "shop.user", "user_id:token\tage:token\n1\t20\n2\t30\n")
    path = log(tmp_path, **columns)
    data = prepared(path, user="user_id", time="t", joins=(Join(side, "user_id"),), counters="none")
    assert contents(data) == {
        "user_id": ["1", "2", "1", "2"],
        "age": ["20", "30", "20", "30"],
        "price": ["1.5", "2.5", "1.5", "2.5"],
        "t_hour": [23, 24, 1, 2],
        "t_weekday": [2, 2, 3, 3],
        "title": [["Toy", "Story,", "The"], ["Heat"], ["Up"], ["Toy", "Story"]],
        "zip": [-1, 1, -1, 1],
        "y": [0, 1, 0, 1],
    }
    assert "declared as float_seq" in data.describe()
    weighted = prepared(path, features={"title": Feature("list", weights="scores")}, infer=False)
    weights = weighted.loader("train", 4, shuffle=False).batch(0).ids.weights()
    assert weights.tolist() == [1, 2, 3, 1, 2, 1, 1]


def test_parquet_types(tmp_path, random):
    amounts = random.geometric(0.02, 500)
    frame = pd.DataFrame(
        {
            "age": pd.Categorical(amounts),
            "b": amounts.astype(str),
            "c": amounts > 30,
            "d": pd.to_datetime(amounts, unit="D", utc=True),
            "e": pd.to_datetime(amounts, unit="h"),
            "price": [Decimal(int(it)) / 4 for it in amounts],
            "y": random.integers(0, 2, 500),
        }
    )
    frame.to_parquet(tmp_path / "log.parquet")
    assert kinds(opened(tmp_path / "log.parquet", label="y")) == {
        "age": ["id"],
        "b": ["id"],
        "c": ["id"],
        "d": ["weekday"],
        "e": ["hour", "weekday"],
        "price": ["number"],
    }


def test_decimals_are_read_by_value(tmp_path):
    def decimals(*values):
        return pa.array([Decimal(it) for it in values], pa.decimal128(38, 10))

    columns = {"a_id": decimals("0", "100", "7.5", "1e-9"), "y": decimals(*"0101")}
    found = contents(prepared(write(tmp_path / "log.parquet", columns)))
    assert found == {"a_id": ["0", "100", "7.5", "0.000000001"], "y": [0, 1, 0, 1]}


def test_a_column_that_the_file_marks_as_its_index_is_left_out(tmp_path, random):
    sources = opened(log(tmp_path, a=random.integers(0, 50, 200), b=["p", "q"] * 100), label="y")
    sources.log.index_columns.add("a")
    assert kinds(sources) == {"a": [], "b": ["id"]}


@pytest.mark.parametrize("name", ["hour", "时间", "c7"])
@pytest.mark.parametrize("pattern", ["%y%m%d%H", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
def test_times_as_digits(tmp_path, name, pattern):
    moments = [datetime(2020, 3, 1) + timedelta(seconds=3671 * i) for i in range(200)]
    found = contents(prepared(log(tmp_path, **{name: [f"{m:{pattern}}" for m in moments]})))
    assert found[f"{name}_hour"] == [m.hour + 1 for m in moments]
    assert found[f"{name}_weekday"] == [m.weekday() + 1 for m in moments]


def test_nested_codes_are_not_times(tmp_path):
    codes = [f"1{a}0{b}0{c}0{d}" for a in "12" for b in "123" for c in "123" for d in "123"]
    assert "hour" not in kinds(opened(log(tmp_path, c=codes * 4), label="y"))["c"]


@pytest.mark.parametrize(
    "times",
    [
        19_700_101 + 1000 * np.arange(100),
        10**11 + 10**9 * np.arange(-50, 50),
        10**10 * np.arange(-30, 70),
        [f"{day:02}/{month:02}/2024" for month in (1, 2, 3, 4) for day in range(1, 26)],
    ],
)
def test_a_time_column_has_one_form(tmp_path, monkeypatch, times):
    monkeypatch.setattr(source, "CHUNK_ROWS", 10)
    row = {"row": Feature("number", transform="none")}
    path = log(tmp_path, t=times, row=range(100))
    data = prepared(path, time="t", split="time", features=row, infer=False)
    assert contents(data, "test")["row"] == list(range(90, 100))


def test_units_can_be_set_and_a_mixture_is_named(tmp_path):
    path = log(tmp_path, t=[0, 3_600_000, 7_200_000])
    assert contents(prepared(path, time="t", time_format="milliseconds"))["t_hour"] == [1, 2, 3]
    data = prepared(log(tmp_path, time=[1_700_000_000, 1_700_003_600_000]))
    assert contents(data)["time_hour"] == [23, 24]
    assert "mixes seconds and milliseconds" in data.describe()
    with pytest.raises(UserError, match=r"line 22, .*20240230.*doesn't fit %Y%m%d"):
        prepared(log(tmp_path, date=[*range(20240201, 20240221), 20240230]))


@pytest.mark.parametrize("separator", [",", " ", ";", "|"])
@pytest.mark.parametrize("lengths", [[1] * 6 + [2] * 6 + [3], [1, 2], [1] * 30 + [4], [3]])
def test_lists_of_whole_numbers(tmp_path, random, separator, lengths):
    lists = [list(map(str, random.integers(1, 400, random.choice(lengths)))) for _ in range(800)]
    assert contents(prepared(log(tmp_path, x=list(map(separator.join, lists)))))["x"] == lists


@pytest.mark.parametrize(
    ("low", "high", "spell"),
    [
        (0, 99, lambda x: f"{x:.2f}".replace(".", ",")),
        (1.1, 1.99, lambda x: f"{x:.2f}".replace(".", ",")),
        (0, 99, lambda x: str(round(x, 2)).replace(".", ",")),
        (0, 3e6, "{:,.0f}".format),
        (0, 9e4, lambda x: f"{x:,.0f}.00"),
        (0, 3e6, lambda x: f"{x:,.0f}".replace(",", " ")),
    ],
)
def test_numbers_with_commas_are_not_lists(tmp_path, random, low, high, spell):
    path = log(tmp_path, x=[spell(it) for it in random.uniform(low, high, 800)])
    assert kinds(opened(path, label="y"))["x"][0] == "number"


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("log.parquet", lambda items: [*items, *[0] * (9 - len(items))]),
        ("log.parquet", lambda items: [None, *map(float, items), float("nan")]),
        ("log.tsv", lambda items: " ".join(map(str, [*items, *[0] * (2000 - len(items))]))),
        ("log.tsv", lambda items: ",".join(map(str, [*[-1] * (5 - len(items)), *items]))),
        ("log.tsv", lambda items: " ".join(map(str, [*items, *["<pad>"] * (6 - len(items))]))),
        ("log.tsv", lambda items: str([*items, *[21] * (9 - len(items))])),
        ("log.tsv", lambda items: str([*items, None])),
        ("log.tsv", lambda items: "{" + ",".join(map(str, [*items, "NULL"])) + "}"),
    ],
)
def test_padding_and_nulls_are_not_items(tmp_path, random, name, spell):
    lists = [random.integers(1, 21, random.integers(1, 6)).tolist() for _ in range(100)]
    path = log(tmp_path, name, item=list(range(1, 21)) * 5, x=list(map(spell, lists)))
    expected = [list(map(str, items)) for items in lists]
    assert contents(prepared(path))["x"] == expected
    data = prepared(path, item="item", features={"x": Feature("history", max_length=3)})
    assert contents(data)["x"] == [items[-3:] for items in expected]


@pytest.mark.parametrize("arrange", [sorted, list])
@pytest.mark.parametrize("lengths", [[2], [3], [1, 2, 5]])
def test_zero_can_be_a_real_id(tmp_path, random, arrange, lengths):
    lists = [arrange(random.permutation(6)[: random.choice(lengths)]) for _ in range(200)]
    found = contents(prepared(log(tmp_path, "log.parquet", x=lists)))
    assert found["x"] == [list(map(str, items)) for items in lists]


def test_padding_can_be_set_and_needs_no_weight(tmp_path):
    path = log(tmp_path, x=["1|2|0|0", "3|0|0|0"], w=["1|2||", "3|0|0|0"])
    assert contents(prepared(path, padding="none"))["x"] == [list("1200"), list("3000")]
    assert contents(prepared(path, padding="3"))["x"] == [list("1200"), list("000")]
    data = prepared(path, features={"x": Feature("list", weights="w")})
    assert data.loader("train", 2, shuffle=False).batch(0).ids.weights().tolist() == [1, 2, 3]
    assert "without its padding '0'" in data.describe()
    with pytest.raises(UserError, match=r"line 2, column 'w'.*missing weight"):
        prepared(path, padding="none", features={"x": Feature("list", weights="w")})
    with pytest.raises(UserError, match="no column is read as lists"):
        prepared(log(tmp_path, a=["p", "q"]), padding="0")


def test_the_sample_is_capped_in_bytes_and_long_cells_cost_few_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_ROWS", 50)
    monkeypatch.setattr(survey, "_SAMPLE_BYTES", 400_000)
    text = "a,b\n" + "".join(f"{i},{'x' * 20_000}{i}\n" for i in range(500))
    path = write(tmp_path / "log.csv.gz", gzip.compress(text.encode()))
    found = survey.survey(opened(path).log, ["a", "b"], Malformed())
    assert sum(cells.nbytes for cells in found.sample.values()) <= 400_000
    assert found.rows == 500 and len(found.positions) > 150 and found.positions[-1] > 450
    assert found.sample["a"].to_pylist() == list(map(str, found.positions))


def test_any_file_may_declare_text_but_no_folder_does(tmp_path, random):
    for price in range(30):
        (folder := tmp_path / "log" / f"price={price}").mkdir(parents=True)
        digits = random.integers(10000, 99999, 20).astype(str) if price else pa.nulls(20)
        shade = pa.array([f"c{price}", "c"] * 10).dictionary_encode()
        log(folder, "a.parquet", x=digits, shade=shade)
    assert kinds(opened(tmp_path / "log")) == {
        "price": ["number"],
        "shade": ["id"],
        "x": ["id"],
        "y": ["number"],
    }
