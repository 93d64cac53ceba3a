"""What is guessed of columns that no setting mentions, and what `inspect` says of them."""

import numpy as np
import pytest

from recsys.config import compose
from recsys.data import DataSettings
from recsys.data.readers import source
from recsys.data.schema_inference import survey
from recsys.data.schema_inference.inspection import inspect_file
from recsys.errors import UserError
from tests.support.logs import contents, encoded, prepared, write

pytestmark = pytest.mark.quick
ROWS = 2000


@pytest.fixture(scope="module")
def columns():
    random = np.random.default_rng(0)

    def pick(values):
        return random.choice(values, ROWS).tolist()

    def lists(separator, names):
        return [separator.join(random.choice(names, random.integers(1, 5))) for _ in range(ROWS)]

    return {
        "": (range(ROWS), []),
        "request": ([f"r{i * 7919 % 100003}" for i in range(ROWS)], []),
        "impression_id": (random.permutation(ROWS).tolist(), []),
        "same": (["x"] * ROWS, []),
        "nothing": ([None] * ROWS, []),
        "user_id": (pick(300), ["id"]),
        "movieId": (pick(np.arange(300.0)), ["id"]),
        "zip": (pick([10001, 94110, 60601]), ["id"]),
        "c1": (pick(["007", "12", "345"]), ["id"]),
        "c2": (pick(np.arange(1, 400)), ["id"]),
        "c3": (pick([2**62 + i for i in range(50)]), ["id"]),
        "c4": (pick(["28808903"] * 30 + ["3580aa21", "12716184"]), ["id"]),
        "c5": (pick(5), ["id"]),
        "InvoiceNo": ((536365 + random.geometric(0.002, ROWS)).tolist(), ["id"]),
        "c6": (pick([*range(536365, 537000), *(f"C{n}" for n in range(30))]), ["id"]),
        "town": (pick(["New York", "Old Town Road", "Paris"]), ["id"]),
        "flag": (pick(["x", None]), ["id"]),
        "age": (pick(np.arange(18, 30)), ["number"]),
        "user_age": (pick(np.arange(18, 80)), ["number"]),
        "clicks_per_item": (pick(5), ["number"]),
        "n1": (random.geometric(0.02, ROWS).tolist(), ["number"]),
        "n2": (random.normal(size=ROWS).tolist(), ["number"]),
        "n3": (pick(["$1.50", "$2", None]), ["number"]),
        "n4": (pick([0] * 900 + list(range(100))), ["number", "buckets"]),
        "genres": (lists("|", ["Drama", "Sci Fi", "War"]), ["list"]),
        "seen": (lists(" ", [f"i{i}" for i in range(500)]), ["list"]),
        "timestamp": (pick(np.arange(17 * 10**8, 17 * 10**8 + 10**6)), ["hour", "weekday"]),
        "when": (pick(["2024-01-01 10:00", "2024-01-02 11:30"]), ["hour", "weekday"]),
        "born": (pick(["1990-01-01", "1985-06-30"]), ["weekday"]),
        "y": (pick(2), None),
    }


def cells(columns):
    return {name: list(values) for name, (values, _) in columns.items()}


def test_guesses_are_right_and_the_same_for_csv_and_parquet(tmp_path, columns):
    data = prepared(write(tmp_path / "log.csv", cells(columns)))
    guessed = data.encoder.transforms.schema.inferred
    kinds = {
        name: [spec.kind for spec in found.features.values()] for name, found in guessed.items()
    }
    assert kinds == {name or "column1": kind for name, (_, kind) in columns.items() if name != "y"}
    assert "a row number" in data.describe()
    assert "data.ignore=" in data.describe()
    assert "Warning" not in data.describe()
    backwards = {name or "column1": values for name, values in reversed(cells(columns).items())}
    assert contents(prepared(write(tmp_path / "log.parquet", backwards))) == contents(data)


def test_settings_overrule_guesses(tmp_path, columns):
    path = write(tmp_path / "log.csv", cells(columns))
    features = prepared(path, ids=("age",), numbers=("c5",), ignore=("Town",)).features
    names = [feature.name for feature in features.ids]
    assert ("age" in names, "c5" in names, "town" in names) == (True, False, False)
    assert ("age" in features.numbers, "c5" in features.numbers) == (False, True)


def test_a_column_is_constant_only_if_every_row_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_ROWS", 100)
    monkeypatch.setattr(survey, "_SAMPLE_ROWS", 500)
    log = {"a": ["p"] * 2999 + ["q"], "row": range(3000), "y": [0, 1] * 1500}
    assert list(contents(prepared(write(tmp_path / "log.csv", log)))) == ["a", "y"]


def test_one_dirty_cell_is_reported_rather_than_making_ids_of_numbers(tmp_path):
    log = {"x": [i + 0.5 for i in range(39)] + ["about 3"], "y": [0, 1] * 20}
    with pytest.raises(UserError, match="line 41, column 'x': 'about 3' is not a number"):
        prepared(write(tmp_path / "log.csv", log))


def test_warnings(tmp_path):
    y = np.random.default_rng(0).integers(0, 2, 200)
    log = {
        "dwell": y * (1.5 + np.arange(200)),
        "outcome": np.where(y, "sold", "lost"),
        "paid_at": [f"2024-01-{i % 28 + 1:02}" if hit else None for i, hit in enumerate(y)],
        "country": ["US", "us", "DE", "DE"] * 50,
        "time": [45000 + i % 50 for i in range(200)],
        "load": [f"{i % 40}.5 kg" for i in range(200)],
        "y": y,
    }
    text = inspect_file(DataSettings(write(tmp_path / "log.csv", log), label="y"), False).text
    leaks = [name for name in log if f"{name!r} alone gives the label 'y' away" in text]
    assert leaks == ["dwell", "outcome", "paid_at"]
    assert "both 'US' and 'us'" in text
    assert "data.time_format=spreadsheet" in text
    assert "'load' holds amounts with units" in text


def test_libfm_needs_no_settings(tmp_path):
    data = prepared(write(tmp_path / "log", "1 3:1 10:0.5\n-1 3:2\n"), label=None)
    assert contents(data) == {"features": [["3", "10"], ["3"]], "label": [1, 0]}
    assert data.loader("train", 2, shuffle=False).batch(0).ids.weights().tolist() == [1, 0.5, 2]


def test_inspect_gives_counts_and_a_config_for_the_same_features(tmp_path, columns):
    awkward = {
        "${oc.env:HOME}: #x": ["a", "b\x1b[2J"] * (ROWS // 2),
        "no": ["a", "b"] * (ROWS // 2),
    }
    path = write(tmp_path / "my log.csv", cells(columns) | awkward)
    inspection = inspect_file(DataSettings(path), progress=False)
    lines = {line.split()[0]: line.split() for line in inspection.text.splitlines()}
    assert "2,000 rows" in inspection.text
    assert lines["zip"][-5:-3] == ["3", "0.0%"]
    assert lines["nothing"][-1] == "100.0%"
    assert "Likely: y." in inspection.text
    assert "\x1b" not in inspection.text
    config = write(tmp_path / "log.yaml", inspection.config)
    settings = compose([f"data={config}", "data.label=y"]).data
    from_config = prepared(path, features=settings.features, ignore=settings.ignore)
    assert contents(from_config) == contents(prepared(path))
    assert from_config.features == prepared(path).features


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("role", [{}, {"time": "created_at"}])
def test_a_spreadsheets_days_have_their_hour_and_weekday(tmp_path, suffix, role):
    log = {"created_at": [45292.5, 45293.25, 45298.999988426], "y": [1, 0, 1]}
    data = prepared(write(tmp_path / f"log{suffix}", log), **role)
    expected = {"created_at_hour": [13, 7, 24], "created_at_weekday": [1, 2, 7]}
    assert contents(data) == expected | {"y": [1, 0, 1]}
    assert "time_format" not in data.describe()
    for later in ([45292.5], ["2024-01-01 12:00"], [1704110400]):
        found = encoded(data.encoder, {"created_at": later})
        assert (found["created_at_hour"], found["created_at_weekday"]) == ([13], [1])


@pytest.mark.parametrize(
    ("name", "values", "form"),
    [
        ("date", [45292, 45293, 45300], "spreadsheet"),
        ("when", [45292.5, 45293, 45300], "spreadsheet"),
        ("time", [45292, 45293, 45300], "seconds"),
        ("tick", [45292.5, 45293, 45300], "seconds"),
        ("time", [0.5, 45293, 45300], "seconds"),
        ("time", [34200.017, 45293.2, 57599.9], "seconds"),
    ],
)
def test_ticks_are_not_taken_for_days(tmp_path, name, values, form):
    log = {name: values, "user": "aba", "y": [1, 0, 1]}
    data = prepared(write(tmp_path / "log.csv", log), time=name)
    assert data.encoder.transforms.schema.formats[name].time == form
    assert (f"{name}_weekday" in contents(data)) == (form == "spreadsheet")


def test_a_warm_start_reads_days_as_its_parent_did(tmp_path):
    log = {"time": [45292, 45293, 45300], "user": "aba", "y": [1, 0, 1]}
    first = prepared(write(tmp_path / "a.csv", log), time="time")
    log["time"] = [45301.5, 45302, 45303]
    second = prepared(write(tmp_path / "b.csv", log), first.encoder, time="time")
    assert second.encoder.transforms.schema.formats["time"].time == "seconds"


def baskets(join):
    items = [join([f"i{(n + k * 7) % 30}" for k in range(2 + n % 4)]) for n in range(60)]
    return {"user": [f"u{n % 9}" for n in range(60)], "item": items, "y": [0, 1] * 30}


@pytest.mark.parametrize(
    ("file", "join"),
    [
        ("a.parquet", list),
        ("a.csv", " ".join),
        ("a.csv", "|".join),
        ("a.csv", lambda ids: " ".join((ids * 2)[:4])),
    ],
)
def test_lists_are_refused_as_the_item(tmp_path, file, join):
    path = write(tmp_path / file, baskets(join))
    with pytest.raises(UserError, match="item='item': its cells hold lists"):
        prepared(path, user="user", item="item")
    if join is not list:
        data = prepared(path, user="user", item="item", ids=("item",))
        assert contents(data)["item"] == baskets(join)["item"]


def test_a_key_of_several_pieces_is_one_item(tmp_path):
    log = baskets(list) | {"item": [f"shop{n % 3}|shoes|{n % 20}" for n in range(60)]}
    data = prepared(write(tmp_path / "a.csv", log), user="user", item="item")
    assert contents(data)["item"] == log["item"]


@pytest.mark.parametrize(("word", "problem"), [("inf", "infinite"), ("#DIV/0!", "not a number")])
def test_a_frequent_word_does_not_make_ids_of_fractions(tmp_path, word, problem):
    log = {"ratio": [word if n % 4 == 0 else n / 7 for n in range(200)], "y": [0, 1] * 100}
    with pytest.raises(UserError, match=f"line 2, column 'ratio': '{word}' is {problem}"):
        prepared(path := write(tmp_path / "log.csv", log))
    assert (
        prepared(path, missing=(word,)).encoder.transforms.schema.features["ratio"].kind == "number"
    )


def test_inspect_tells_of_cells_that_would_stop_training(tmp_path):
    log = {"when": [f"07 {day}, 2014" for day in range(1, 21)], "y": [0, 1] * 10}
    given = {"path": write(tmp_path / "log.parquet", log), "label": "y", "time": "when"}
    text = inspect_file(DataSettings(**given), progress=False).text
    assert "training would stop at" in text and "set data.time_format" in text
    given["time_format"] = "%m %d, %Y"
    assert "Warning" not in inspect_file(DataSettings(**given), progress=False).text
    assert contents(prepared(**given))["when_weekday"][0] == 2
