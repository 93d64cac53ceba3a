"""Later files are read as the training files were, in the formats that the schema stored."""

import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from recsys.data import Feature, Join
from recsys.data.encoder.encoder import Encoder
from tests.support.logs import contents, encoded, prepared, write

pytestmark = pytest.mark.quick
AS_IT_IS = {"x": Feature("number", transform="none")}
NOON = datetime(2024, 3, 2, 12)
SECONDS = int(NOON.replace(tzinfo=UTC).timestamp())


def trained(tmp_path, cells, spec):
    if isinstance(cells, pa.Array):
        path = write(tmp_path / "log.parquet", {"x": cells, "y": [0, 1]})
    else:
        path = write(tmp_path / "log.tsv", "x\ty\n{}\t0\n{}\t1\n".format(*cells))
    return prepared(path, features={"x": spec})


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        (["1,5", "2,25"], ["1.250"], [1250]),
        (["1,5", "2,25"], ["1,250"], [1.25]),
        (["1,5", "2,25"], ["1.250", "0.5"], [1.25, 0.5]),
        (["1,5", "2,25"], [1.125], [1.125]),
        (["1,5", "2,25"], [Decimal("1.125")], [1.125]),
        (["1.5", "2.25"], ["1,250"], [1250]),
        (["1.5", "2.25"], ["1,250", "0,5"], [1.25, 0.5]),
    ],
)
def test_the_decimal_mark(tmp_path, training, later, expected):
    encoder = trained(tmp_path, training, AS_IT_IS["x"]).encoder
    assert encoded(encoder, {"x": later})["x"] == expected


def test_another_column_speaks_for_a_file_unless_it_differed_in_training_too(tmp_path):
    later = write(tmp_path / "new.csv", "x;z\n1.250;0.5\n")
    for z, expected in (("0,5", 1.25), ("0.5", 1250)):
        path = write(tmp_path / "log.csv", f"x;z;y\n1,5;{z};0\n2,5;1;1\n")
        encoder = prepared(path, features=AS_IT_IS, numbers=("z",)).encoder
        assert encoded(encoder, later)["x"] == [expected]


HOUR, LIST = Feature("hour"), Feature("list")


@pytest.mark.parametrize(
    ("spec", "training", "arrivals"),
    [
        (
            Feature(),
            ["02134", "10001"],
            [[2134, 10001], [2134.0, 10001.0], [Decimal(2134), Decimal(10001)]],
        ),
        (Feature(), ["1.50", "2.25"], [[1.5, 2.25], [Decimal("1.500"), Decimal("2.250")]]),
        (Feature(), ["True", "False"], [[True, False], [1, 0], [1.0, 0.0], ["1", "0"]]),
        (Feature(), ["1", "0"], [[True, False], [Decimal("1.00000000"), Decimal("0E-8")]]),
        (Feature(), ["7", "8"], [pa.array([7, 8]).dictionary_encode(), pa.array([7, 8], "f2")]),
        (
            Feature(),
            ["2024-03-02", "2024-03-02T12:00:00Z"],
            [[datetime(2024, 3, 2), NOON], pa.array([SECONDS - 43200, SECONDS], pa.timestamp("s"))],
        ),
        (
            Feature(),
            pa.array([datetime(2024, 3, 2), datetime(2024, 3, 3)], pa.timestamp("ns", "UTC")),
            [[date(2024, 3, 2), date(2024, 3, 3)], ["2024-03-02", "2024-03-03 00:00:00+00:00"]],
        ),
        (Feature("buckets"), ["0.1", "0.7"], [pa.array([0.1, 0.7], "f4")]),
        (LIST, pa.array([[1, 2], [3]]), [["1,2", "3"], ["1 2", "3"], ["[1 2]", "{3}"]]),
        (LIST, pa.array([["a b", "c"], ["c"]]), [["a b, c", "c"], ["a b|c", "c"]]),
        (LIST, ["01;02", "03"], [[[1, 2], [3]], [["01", "02"], ["03"]], ["[01, 02]", "03"]]),
        (LIST, ["1 2 0 0", "3 0 0 0"], [[[0, 0, 1, 2], [3]], ["1 2", "3 0"]]),
        *(
            (
                HOUR,
                training,
                [
                    [NOON, NOON.replace(hour=13)],
                    ["2024-03-02 12:00", "2024-03-02T13:00:00Z"],
                    *([SECONDS * k, (SECONDS + 3600) * k] for k in (1, 1000, 10**9, 1.0)),
                    [Decimal(SECONDS), Decimal(SECONDS + 3600)],
                ],
            )
            for training in (
                [SECONDS, SECONDS + 3600],
                [SECONDS * 1000, (SECONDS + 3600) * 1000],
                [24030212, 24030213],
                ["2024-03-02 12:00", "2024-03-02 13:00"],
            )
        ),
    ],
)
def test_a_column_may_arrive_in_another_type(tmp_path, spec, training, arrivals):
    data = trained(tmp_path, training, spec)
    expected = contents(data)["x"]
    assert expected[0] != expected[1]
    for cells in arrivals:
        assert encoded(data.encoder, {"x": cells})["x"] == expected, cells


def test_text_stays_exact(tmp_path):
    encoder = trained(tmp_path, ["007", "123"], Feature()).encoder
    assert encoded(encoder, {"x": ["7", "007"]})["x"] == [None, "007"]


def test_one_row_is_read_in_the_unit_and_order_of_training(tmp_path):
    encoder = trained(tmp_path, [3_600_000, 10**12], HOUR).encoder
    assert encoded(encoder, {"x": [7_200_000]})["x"] == [1 + 2]
    encoder = trained(tmp_path, ["01/02/2024", "01/13/2024"], Feature("weekday")).encoder
    assert encoded(encoder, {"x": ["01/03/2024"]})["x"] == [1 + date(2024, 1, 3).weekday()]


def test_a_join_matches_keys_that_lost_their_zeros(tmp_path):
    side = write(tmp_path / "side.parquet", {"code": [7, 123], "b": ["p", "q"]})
    path = write(tmp_path / "log.csv", {"item": ["007", "123"], "y": [0, 1]})
    assert contents(prepared(path, joins=(Join(side, "item", "code"),)))["b"] == ["p", "q"]


def test_a_warm_start_keeps_the_formats(tmp_path):
    monday = write(tmp_path / "a.csv", "x;z;y\n1,5;1|2|0|0;0\n2,5;3|0|0|0;1\n")
    tuesday = write(tmp_path / "b.csv", "x;z;y\n1.250;1|0;0\n2;2;1\n")
    previous = prepared(monday, features=AS_IT_IS).encoder
    found = contents(prepared(tuesday, previous, features=AS_IT_IS))
    assert (found["x"], found["z"]) == ([1250, 2], [["1"], ["2"]])


def test_an_encoder_of_format_1_reads_each_cell_alone(tmp_path):
    columns = {
        "x": [[1, 2, 0, 0], [3, 0, 0, 0]],
        "t": [3_600_000, 10**12],
        "d": pa.array([Decimal(0), Decimal(1)], pa.decimal128(38, 10)),
        "y": [0, 1],
    }
    path = write(tmp_path / "log.parquet", columns)
    features = {"x": LIST, "t": HOUR, "d": Feature(table="caf_")}
    prepared(path, features=features).encoder.save(tmp_path / "encoder")
    stored = json.loads((tmp_path / "encoder/encoder.json").read_text())
    for key in ("formats", "names", "side_numbers", "hides_held_out", "allows_guests"):
        del stored["schema"][key]
    stored["format"] = 1
    stored["spellings"], stored["schema"]["features"]["d"]["table"] = {}, "café"
    (tmp_path / "encoder/encoder.json").write_text(json.dumps(stored))
    old = Encoder.load(tmp_path / "encoder")
    found = encoded(old, path)
    assert found["x"] == [["1", "2", None, None], ["3", None, None, None]]
    assert (found["t"][0], found["d"]) == (1 + 3_600_000 // 3600 % 24, [None, "1"])
    warm = prepared(path, old, features=features | {"d": Feature(table="café")})
    assert [table.name for table in warm.features.tables] == ["x", "t", "caf_"]
    assert contents(warm)["x"] == [list("1200"), list("3000")]
    assert (contents(warm)["t"], contents(warm)["d"]) == (found["t"], ["0E-10", "1"])


def test_a_json_number_has_a_decimal_point(tmp_path):
    encoder = trained(tmp_path, ["1,5", "2,25"], AS_IT_IS["x"]).encoder
    assert encoded(encoder, write(tmp_path / "new.jsonl", '{"x": 1.125}\n'))["x"] == [1.125]


@pytest.mark.parametrize("rows", [1, 5000])
@pytest.mark.parametrize("decimal", [None, "comma"])
def test_unquoted_json_numbers_are_numbers(tmp_path, decimal, rows):
    path = write(tmp_path / "log.csv", "x;q;z;p;y\n1,5;1,5;02134;1.50;0\n2,5;2,5;10001;2.25;1\n")
    features = AS_IT_IS | {"q": AS_IT_IS["x"]}
    encoder = prepared(path, features=features, ids=("z", "p"), decimal=decimal).encoder
    last = {"x": 1.125, "q": "1,125", "z": 2134, "p": 1.5}
    given = [dict.fromkeys(last, "")] * rows + [last]
    later = write(tmp_path / "new.jsonl", "".join(json.dumps(row) + "\n" for row in given))
    for source in (later, given):
        found = encoded(encoder, source)
        assert [found[name][-1] for name in last] == [1.125, 1.125, "02134", "1.50"]


def test_a_json_side_table_beside_a_log_with_decimal_commas(tmp_path):
    side = write(tmp_path / "side.jsonl", '{"item": 7, "x": 1.125}\n{"item": 123, "x": 2.5}\n')
    path = write(tmp_path / "log.csv", "item;z;y\n007;0,5;0\n123;1,5;1\n")
    data = prepared(path, joins=(Join(side, "item"),), features=AS_IT_IS, decimal="comma")
    assert contents(data)["x"] == [1.125, 2.5]


@pytest.mark.parametrize(
    "later",
    ["x,z,y\n1.125,0.5,0\n2.375,1,1\n", '{"x": 1.125, "y": 0}\n{"x": 2.375, "y": 1}\n'],
)
def test_a_warm_start_reads_a_file_as_scoring_does(tmp_path, later):
    previous = trained(tmp_path, ["1,5", "2,5"], AS_IT_IS["x"]).encoder
    path = write(tmp_path / "later", later)
    data = prepared(path, previous, features=AS_IT_IS)
    assert contents(data)["x"] == encoded(previous, path)["x"] == [1.125, 2.375]
    assert data.encoder.transforms.schema.formats == previous.transforms.schema.formats


@pytest.mark.parametrize(
    ("cells", "items"),
    [
        (["[Sci Fi, War]", "[Sci Fi]"], [["Sci Fi", "War"], ["Sci Fi"]]),
        (["[a b]", "[b]"], [["a", "b"], ["b"]]),
        (["['Sci Fi' 'War']", "['War']"], [["Sci Fi", "War"], ["War"]]),
        ([json.dumps(["Zürich", 'a"b']), json.dumps(["東京"])], [["Zürich", 'a"b'], ["東京"]]),
        (["[np.int64(30), np.int64(7)]", "[np.str_('a')]"], [["30", "7"], ["a"]]),
        (["{'a', 'b'}", "set()"], [["a", "b"], []]),
    ],
)
def test_lists_as_other_tools_print_them(tmp_path, cells, items):
    data = trained(tmp_path, cells, LIST)
    assert contents(data)["x"] == encoded(data.encoder, {"x": items})["x"] == items
    assert encoded(trained(tmp_path, pa.array(items), LIST).encoder, {"x": cells})["x"] == items


def test_the_precision_of_a_type_makes_no_difference(tmp_path):
    spans, clocks = [timedelta(seconds=1.125), timedelta(hours=1)], [time(7), time(7, 0, 0, 500000)]
    data = trained(tmp_path, pa.array(spans, pa.duration("ns")), AS_IT_IS["x"])
    assert contents(data)["x"] == encoded(data.encoder, {"x": spans})["x"] == [1.125, 3600]
    encoder = trained(tmp_path, ["07:00:00", "07:00:00.5"], Feature()).encoder
    for kind in (pa.time32("ms"), pa.time64("ns")):
        assert encoded(encoder, {"x": pa.array(clocks, kind)})["x"] == ["07:00:00", "07:00:00.5"]
