"""Single values: ids, lists, numbers, times and labels."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from recsys.data import Label
from recsys.data.cells.chunk import MAX_LIST_LENGTH, BadCells, Chunk
from recsys.data.encoder import hashing
from recsys.data.encoder.fields import convert
from recsys.data.engine import quick_hash
from recsys.data.field import Field
from recsys.data.settings import Reading

pytestmark = pytest.mark.quick


def read(kind, values, separator="|", label=None, hint=None, **reading):
    chunk = Chunk(pa.table({"x": values}), str, Reading(**reading), hint)
    return convert(Field(kind, "x", separator, label), chunk, {}).to_pylist()


def refused(message, row, *arguments, **options):
    with pytest.raises(BadCells, match=message) as error:
        read(*arguments, **options)
    assert error.value.bad.argmax() == row


@pytest.mark.parametrize(
    "seven",
    [[7], [7.0], ["7"], [" 7.0"], ["7.00"], ["7,0"], [Decimal("7.0")], [b"7"]]
    + [pa.array([7], kind) for kind in ("uint8", "float32")]
    + [pa.array(["7"]).dictionary_encode(), pa.array(["7"], pa.large_string())],
)
def test_seven_is_one_id_however_it_is_stored(seven):
    assert read("id", seven) == ["7"]


def test_ids_are_exact():
    distinct = ["007", "7", "7.5", "1e3", "1000", "18446744073709551615", "18446744073709551614"]
    assert read("id", distinct) == distinct
    assert read("id", pa.array([2**64 - 1], pa.uint64())) == [str(2**64 - 1)]
    assert read("id", [b"\xff\x00", None, b"a"]) == ["ff00", "", "a"]
    assert read("id", pa.array([UUID(int=7).bytes], pa.uuid())) == [str(UUID(int=7))]
    assert read("id", ["True", "FALSE"]) == read("id", [True, False])


def test_ids_that_have_lost_digits_are_refused():
    refused("rounded", 1, "id", ["12", "1.23457E+18"])
    refused("too large to be exact", 1, "id", [1.0, 2.0**53])
    refused("too large to be exact", 0, "id", pa.array([2.0**24], pa.float32()))


def test_missing_values_are_one_id_unless_told_otherwise():
    assert set(read("id", [None, "", " ", "NA", "null", "?", "\\N"])) == {""}
    assert read("id", [float("nan"), None, 1.0]) == ["", "", "1"]
    assert read("id", ["NA", "-"], missing=("-",)) == ["NA", ""]
    assert read("id", pa.nulls(2)) == ["", ""]


@pytest.mark.parametrize(
    "cells",
    [
        ["1|2", None, "3"],
        ["1 | 2.0", "", "3"],
        ["[1, 2]", "[]", "[3]"],
        ["['1', '2']", "NA", "3"],
        [[1, 2], None, [3]],
        [[1.0, 2.0], [], [3.0]],
        [["1", "2"], [], ["3"]],
    ],
)
def test_lists(cells):
    assert read("list", cells) == [["1", "2"], [], ["3"]]


def test_list_faults_name_their_row():
    refused("limit of 100,000", 1, "list", ["a", "|".join("a" * (MAX_LIST_LENGTH + 1))])
    refused("holds an item that is not a number", 2, "weights", ["1|2", "", "3|x"])
    refused("not a single value", 0, "id", [[1, 2]])


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-0.25", "7", None],
        [" 1,234.50", "\u22120.25", "+7", "N/A"],
        ["1234,5", "-0,25", "7", ""],
        ["1.234,5", "-,25", "7,0", "nan"],
        ["1 234,5", "-0,25", "7", "-"],
        ["1.2345e3", "-25E-2", "7.", "?"],
        [Decimal("1234.5"), Decimal("-0.25"), Decimal(7), None],
    ],
)
def test_numbers(cells):
    np.testing.assert_array_equal(
        np.array(read("number", cells), float), [1234.5, -0.25, 7, np.nan]
    )


def test_an_ambiguous_mark_is_settled_by_the_file_or_by_a_setting():
    refused("Set data.decimal", 1, "number", ["12", "1,234"])
    assert read("number", ["1,234"], decimal="comma") == [1.234]
    assert read("number", ["1,234"], hint="point") == [1234]
    assert read("number", ["1.234"], hint="comma") == [1234]
    assert read("number", ["1.234"]) == [1.234]


def test_bad_numbers():
    refused("is not a number", 1, "number", ["1", "12 kg"])
    refused("decimal point", 2, "number", ["1.5", "2.25", "3,5"])
    refused("infinite", 1, "number", ["1", "inf"])
    refused("too large", 0, "number", [1e300])
    assert read("number", ["-1.0", "inf", "2"], missing=("-1", "inf")) == [None, None, 2]


@given(st.lists(st.floats(-1e30, 1e30), min_size=1))
def test_round_trip_of_numbers(values):
    assert read("number", [repr(value) for value in values]) == values
    assert read("number", [repr(v).replace(".", ",") for v in values], decimal="comma") == values


MOMENT = datetime(2024, 3, 15, 14, 5, tzinfo=UTC)
SECONDS = int(MOMENT.timestamp())


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-03-15T14:05:00Z", "2024-03-15 14:05", "2024/3/15 14:05:00.000", "20240315140500"),
        *("2024-03-15T19:35:00+05:30", "2024-03-15 09:05:00-0500", "2024-03-15 14:05:00 UTC"),
        *("15/03/2024 14:05", "3/15/24 2:05 PM", "15.03.2024 14:05", "15-Mar-2024 14:05"),
        *("March 15, 2024 2:05 pm", "Fri, 15 Mar 2024 14:05:00 GMT"),
        *(SECONDS, SECONDS * 1000, str(SECONDS * 10**6), SECONDS * 10**9, f"{SECONDS}.0"),
        *(MOMENT, MOMENT.astimezone(timezone(timedelta(hours=2))), MOMENT.replace(tzinfo=None)),
    ],
)
def test_times(cell):
    assert read("time", [cell, None]) == [SECONDS * 10**6, None]


def test_dates():
    midnight = [(SECONDS - 14 * 3600 - 300) * 10**6]
    for cell in (date(2024, 3, 15), "2024-03-15", 20240315, "15 March 2024"):
        assert read("time", [cell]) == midnight
    assert read("time", [24031500], time_format="%y%m%d%H") == midnight


@pytest.mark.parametrize(
    ("pattern", "cell", "expected"),
    [
        ("%d.%m.%y", "5.3.68", "2068-03-05"),
        ("%d %b %Y %I:%M %p", "15 mar 2024 12:05 am", "2024-03-15T00:05"),
        ("%Y年%m月%d日 %S.%f", "2024年3月15日 07.5", "2024-03-15T00:00:07.5"),
        ("%d/%m/%Y %H%z", "15/03/2024 14+01:30", "2024-03-15T12:30"),
        ("%d/%m/%Y %H%z", "15/03/2024 14Z", "2024-03-15T14:00"),
        ("%d/%m/%Y %H%M", "15/03/2024 930", "2024-03-15T09:30"),
        ("%d/%m/%Y %I", "15/03/2024 12", "2024-03-15"),
        ("%c", "Fri Mar 15 14:05:00 2024", "2024-03-15T14:05"),
        ("%x", "03/15/24", "2024-03-15"),
        ("%G %V %a", "2024 11 Fri", "2024-03-15"),
    ],
)
def test_a_time_format_means_what_it_does_in_python(pattern, cell, expected):
    microseconds = np.datetime64(expected, "us").astype(np.int64)
    assert read("time", [cell, None], time_format=pattern) == [microseconds, None]


@pytest.mark.parametrize("cell", ["1.2.24", "30.2.2024", "epoch", "infinity"])
@pytest.mark.parametrize("pattern", ["%d.%m.%Y", "%Q", "%Y%"])
def test_a_cell_that_does_not_fit_the_format_is_refused(pattern, cell):
    refused("doesn't fit", 0, "time", [cell], time_format=pattern)


def test_the_order_of_day_and_month_is_never_guessed():
    refused("day or the month first", 1, "time", ["1/1/2024", "01/02/2024"])
    assert read("time", ["01/02/2024", "13/02/2024"])[0] == read("time", ["2024-02-01"])[0]
    assert read("time", ["01/02/2024", "02/13/2024"])[0] == read("time", ["2024-01-02"])[0]
    refused("not a real date", 0, "time", ["2023-02-29"])
    refused("not a real time", 0, "time", ["2023-02-01 25:00"])
    refused("not a date or time", 1, "time", ["2023-02-01", "soon"])
    refused("doesn't fit", 0, "time", ["2023"], time_format="%d/%m/%Y")


@given(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)), st.integers(-720, 720))
def test_round_trip_of_times(moment, minutes):
    moment = moment.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    expected = (moment - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)
    assert read("time", [moment.isoformat()]) == [expected]


@pytest.mark.parametrize(
    ("cells", "label"),
    [
        *((cells, Label()) for cells in ([1, 0], [1.0, 0.0], [True, False], ["+1", "-1"])),
        *((cells, Label()) for cells in (["TRUE", "false"], ["Yes", " no"], ["1.0", "0.0"])),
        ([">50K.", "<=50K."], Label(positive=">50k")),
        ([2, 1], Label(positive="2")),
        (["4,0", "3,5"], Label(at_least=4)),
    ],
)
def test_labels(cells, label):
    assert read("label", cells, label=label) == [1, 0]


def test_bad_labels():
    refused("label_at_least", 1, "label", [1, 5], label=Label())
    refused("three classes", 2, "label", [1, 0, -1], label=Label())


def test_accents_symbols_and_spreadsheet_days():
    assert read("id", ["cafe\u0301", "caf\u00e9", None]) == ["caf\u00e9", "caf\u00e9", ""]
    assert read("number", ["$1,234.50", "-$2", "3"]) == [1234.5, -2, 3]
    assert read("number", ["1,5 €", "2 €"]) == [1.5, 2]
    refused("is not a number", 0, "number", ["$1", "2 €"])
    expected = read("time", ["2024-03-15 12:00"] * 2)
    assert read("time", ["45366.5", "2024-03-15 12:00"], time_format="spreadsheet") == expected


def test_hashes_of_many_ids_are_the_library_s():
    random = np.random.default_rng(0)
    for lengths in ([8] * 300, [12] * 300, random.integers(20, size=20_000)):
        ids = [random.bytes(length) for length in lengths]
        assert quick_hash(pa.array(ids)[3:]).tolist() == list(map(xxh3_64_intdigest, ids[3:]))


@given(st.lists(st.text("019aef_", max_size=11) | st.sampled_from(["true", "null"]) | st.none()))
def test_the_short_way_to_a_stable_splits_hash_is_the_long_one(cells):
    chunk = Chunk(pa.table({"x": pa.array(cells, pa.string())}), str)
    quick = hashing._plainly_spelled(chunk, ["x"])["x"]
    assert (
        quick.to_pylist() == hashing._spelled(chunk.column("x"), chunk.format_of("x")).to_pylist()
    )
