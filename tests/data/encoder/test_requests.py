"""A request's short way through the encoder gives what a file's way gives, errors included."""

import os
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recsys.data import Feature, Join
from recsys.data.cells.chunk import BadCells, Chunk
from recsys.data.cells.plain import PlainCells
from recsys.data.column_format import ColumnFormat
from recsys.data.encoder import id_index, mapped_files
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.fields import convert
from recsys.data.encoder.id_index import IdIndex
from recsys.data.encoder.mapped_files import MappedFiles
from recsys.data.encoder.request_fields import MISSING, RequestParser
from recsys.data.encoder.request_rows import RequestEncoder
from recsys.data.field import LIST_FIELDS, Field
from recsys.data.settings import Reading
from recsys.errors import UserError
from recsys.serving.requests import request_of
from recsys.storage import Blocks, ChecksumManifest, DamagedFileError, checksums
from tests.support.logs import decoded, encoded, prepared, write

START = 1_700_000_000
EVENTS = ("events.npy", "event-offsets.npy")
WORDS = ["a", "7", "007", "7.0", "7,00", "1.5", " a", "a\t", "", "NA", "-1", "True", "true", "1"]
WORDS += ["0", "é", "e\u0301", "a\u00a0", "1.2E+18", "a|b", "a b", "[a]", "(a)", "set()", "a| b"]
WORDS += ["2024-01-05T00:00:00", "np.int64(7)"]
TIMES = ["2024-02-29", "2023-02-29", "2024-01-05 24:00", "2024-01-05T10:11:12.5+02:00", "NA"]
TIMES += ["1969-12-31 23:59:59Z", "2024-01-05T10:11:60", "01/13/2024", "2024-01-05T10:11-00:30"]
NUMBERS = st.integers(-2, 9) | st.sampled_from([0.5, float("nan"), float("inf"), 1e39, 2**53])
ALIKE = [st.sampled_from(WORDS) | st.text(max_size=3), st.integers(-2, 9), st.booleans()]


def column_of(*kinds):
    return st.one_of(*(st.lists(kind | st.none(), min_size=1, max_size=3) for kind in kinds))


CELLS = {
    "id": column_of(*ALIKE),
    "list": column_of(ALIKE[0], *(st.lists(kind | st.none(), max_size=3) for kind in ALIKE)),
    "text": column_of(ALIKE[0] | st.text("aB1 _-\t'", max_size=6), ALIKE[1]),
    "number": column_of(NUMBERS),
    "vector": column_of(st.lists(NUMBERS | st.just(0.1), min_size=1, max_size=3)),
    "time": column_of(
        st.sampled_from(TIMES), st.sampled_from([0, -1, START, 1000 * START, 20240131, 24013112])
    ),
}
FORMATS = st.builds(
    ColumnFormat,
    booleans=st.sampled_from([(), (), ("0", "1"), ("false", "true")]),
    digits=st.sampled_from([0, 0, 3]),
    iso_times=st.booleans(),
    enclosed=st.booleans(),
    separators=st.sampled_from([None, None, "", "| "]),
    padding=st.sampled_from([None, "0"]),
    time=st.sampled_from([None, "seconds", "seconds since 1970", "%y%m%d%H"]),
    reading=st.builds(
        Reading, missing=st.sampled_from([("NA",), ("-1", "0"), ()]), by_value=st.booleans()
    ),
)


@pytest.mark.parametrize("kind", CELLS)
@settings(max_examples=400)
@given(data=st.data(), form=FORMATS)
def test_what_is_taken_as_plain_is_what_the_general_reader_gives(kind, data, form):
    cells, plain = data.draw(CELLS[kind]), PlainCells(form)
    read = getattr(plain, "id_lists" if kind == "list" else f"{kind}s")
    found = read(cells, *{"list": ["|"], "vector": [2]}.get(kind, []))
    if found is not None:
        chunk = Chunk(pa.table({"c": pa.array(cells, from_pandas=True)}), str, form.reading)
        try:
            wanted = convert(Field(kind, "c", "|", width=2), chunk, {"c": form}).to_pylist()
        except BadCells as error:
            pytest.fail(f"{cells} {error}")
        found = [it or [] for it in found] if kind in LIST_FIELDS else found
        np.testing.assert_equal(found, [MISSING[kind] if it is None else it for it in wanted])


def test_everyday_values_are_plain():
    plain = PlainCells(ColumnFormat())
    assert plain.ids(["u1", "é", None]) == ["u1", "é", ""] and plain.ids([7]) == ["7"]
    assert plain.id_lists([["a"], [], None], "|") == [["a"], [], None]
    assert plain.id_lists(["a|b"], "|") == [["a", "b"]] and plain.numbers([1, 2.5]) == [1, 2.5]
    assert plain.texts(["It's 2 B", None]) == [["it", "s", "2", "b"], None]
    assert plain.vectors([[1, 0.5], None], 2) == [[1, 0.5], None]
    assert plain.times(["2023-11-14 22:13:20"]) == plain.times([START]) == [START * 10**6]


@given(st.sets(st.text(max_size=3)), st.lists(st.text(max_size=3)))
def test_an_index_finds_each_id_and_no_other(ids, others):
    ids = sorted(ids)
    wanted = [ids.index(it) if it in ids else -1 for it in ids + others]
    index = IdIndex(pa.array(["cut off", *ids], pa.string())[1:])
    assert index.positions(ids + others) == wanted and index.ids_at(range(len(ids))) == ids
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(id_index, "_FEW_IDS", -1)
        patch.setattr(id_index, "_IDS_IN_A_DICT", -1)
        assert index.positions(ids + others) == wanted
        assert index.find(pa.array(ids + others, pa.string())).tolist() == wanted


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder, random, rows = tmp_path_factory.mktemp("log"), np.random.default_rng(0), 60
    log = {
        "user": [f"u{n}" for n in random.integers(5, size=rows)],
        "item": [f"{n:03d}" for n in random.integers(8, size=rows)],
        "time": (START + 5000 * np.arange(rows)).tolist(),
        "device": [{"os": os} for os in random.choice(["ios", "web"], rows)],
        "tags": [["a", "b", "c"][:n] for n in range(4)] * 15,
        "strengths": [[0.5, 2.0, 3.0][:n] for n in range(4)] * 15,
        "x": [None, *random.lognormal(size=rows - 1)],
        "y": random.integers(2, size=rows).tolist(),
    }
    items = {"item": ["001", "002", "009"], "brand": ["p", "q", "q"], "price": [1, None, 9]}
    items["styles"] = [["s"], [], ["s", "t"]]
    items["title"] = ["Red shoe", None, "Blue shoe"]
    items["look"] = [[0.1, 0.7], [2.0, 0.3], None]
    features = {
        "look": Feature("vector"),
        "title": Feature("text", max_length=2),
        "tags": Feature("list", weights="strengths", max_length=2),
        "styles": Feature("list"),
        "hashed": Feature("id", "brand", hash_rows=11),
        "pair": Feature("cross", columns=("device.os", "brand")),
        "band": Feature("buckets", "x", buckets=4),
        "hour": Feature("hour", "time"),
        "day": Feature("weekday", "time"),
        "seen": Feature("history", max_length=3),
        "liked": Feature("history", max_length=2, positives_only=True),
    }
    return prepared(
        write(folder / "log.parquet", log),
        **{role: role for role in ("user", "item", "time")},
        joins=(Join(write(folder / "items.parquet", items), "item"),),
        features=features,
        numbers=("x", "price"),
        infer=False,
    ).encoder


def requested(encoder, rows, context=None):
    request = request_of(rows, context, bool)
    values = RequestParser(encoder).parse(request)
    found, unknown = RequestEncoder(encoder).encode(values, request.count)
    return decoded(encoder, next(found.in_order(len(found), 0, 1))), unknown


def some(*values):
    return st.sampled_from(values)


ROW = st.fixed_dictionaries(
    {
        "user": some("u1", "u2", "new", None, " u3"),
        "item": some("001", "002", "009", "003", "new", None),
        "time": some(START, START + 100_000, 2 * START, "2023-11-16 10:00"),
        "device": some({"os": "ios"}, {"os": "tv"}, {"os": None}),
        "tags": some([], ["a"], ["c", "new", "b"], ["a", None]),
        "x": some(0.5, 3, None, "1.5"),
    },
    optional={
        "brand": some("p", "new", None),
        "price": some(2.5, None),
        "look": some([0.3, -4], [], None),
        "title": some("RED hat, blue", "Bleu é", "!", " ", "NA", None),
        "styles": some(["t"], [], None),
        "seen": some(["001", "new", "002", "003"], [], None),
        "liked": some("001|002", "[]", ""),
    },
).map(lambda row: row | {"strengths": [0.25 * n for n in range(len(row["tags"]))]})


@settings(max_examples=100)
@given(st.lists(ROW, min_size=1, max_size=4), st.sets(some("user", "time", "seen", "price")))
def test_a_request_is_encoded_as_a_frame_is_whatever_goes_in_the_context(encoder, rows, shared):
    context = {name: rows[0].get(name) for name in shared}
    rows = [row | context for row in rows]
    (piece,) = encoder.read(rows)
    columns, unknown = encoded(encoder, rows), {name: n for name, n in piece.unseen.items() if n}
    # One row's counters are summed in another precision, which may tip the last decimal.
    for name in encoder.transforms.schema.counters:
        columns[name] = [pytest.approx(it, abs=1.1e-4) for it in columns[name]]
    apart = [{name: it for name, it in row.items() if name not in shared} for row in rows]
    assert requested(encoder, rows) == (columns, unknown) == requested(encoder, apart, context)
    assert requested(encoder, pd.DataFrame(rows)) == (columns, unknown)


PLAIN = {"user": "u1", "item": "001", "time": 2 * START, "device.os": "ios", "x": 1.0}
PLAIN |= {"tags": ["a", "b"], "strengths": [0.5, 2]}


def test_what_a_request_gives_beats_what_is_stored(encoder):
    stored, _ = requested(encoder, [PLAIN])
    assert (len(stored["seen"][0]), stored["styles"]) == (3, [["s"]])
    given = {"seen": [1, 2, 99], "liked": [], "styles": ["t", "s"], "price": 9}
    found, unknown = requested(encoder, [PLAIN, PLAIN], given)
    assert found["seen"] == [["001", "002", None]] * 2 and found["liked"] == [[], []]
    assert found["styles"] == [[None, "s"]] * 2 and found["price"][0] > stored["price"][0]
    assert unknown == {"seen": 2, "styles": 2}


def test_weights_stay_with_their_ids(encoder):
    values = RequestParser(encoder).parse(request_of([PLAIN | {"tags": [None, "b"]}], None, bool))
    rows, _ = RequestEncoder(encoder).encode(values, 1)
    assert next(rows.in_order(1, 0, 1)).ids["tags"].weights().tolist() == [2]


@pytest.mark.parametrize(
    ("row", "context", "message"),
    [
        ({"x": "much"}, {}, "Row 1 .*column 'x': 'much' is not a number"),
        ({"x": 10**400}, {}, "column 'x'.*too large"),
        ({}, {"price": [1]}, "The context, column 'price'.*not a single value"),
        ({"look": [1, 2, 3]}, {}, "Row 1 .*'look'.* has a length of 3, and its vectors have 2"),
        ({"time": "soon"}, {}, "column 'time': 'soon' is not a date"),
        ({"user": "\ud800"}, {}, "'user' can't be read"),
        ({"strengths": [1]}, {}, "'strengths'.*one weight for each id of 'tags'"),
        ({}, {"user": "u1"}, "'user' is both in the context and in the rows"),
    ],
)
def test_a_bad_value_is_named(encoder, row, context, message):
    with pytest.raises(UserError, match=message):
        requested(encoder, [PLAIN, PLAIN | row], context)


def test_no_damaged_block_of_a_large_encoder_reaches_a_request(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 8)
    monkeypatch.setattr(id_index, "_IDS_IN_A_DICT", -1)
    replace(encoder, trained_on=None).save(tmp_path, indexed=True)
    names = [path.name for path in tmp_path.iterdir() if path.suffix != ".json"]
    ChecksumManifest.put_on(tmp_path, names)
    rows = [PLAIN, PLAIN | {"user": "u2", "item": "009"}]

    def answer(loaded):
        values = RequestParser(loaded).parse(request_of(rows, None, bool))
        requests = RequestEncoder(loaded)
        requests.add_latest(latest := {Field("id", "user"): ["u3"]}, "user", list(values))
        found, _ = requests.encode(values, len(rows))
        return found.records.tobytes(), found.values.tolist(), repr(latest)

    wanted, outcomes = answer(encoder), Counter()
    monkeypatch.setattr(mapped_files, "_HEADER_BYTES", 0)
    for name in ("users.arrow", "users-slots.npy", "side-0.arrow", "latest-users.arrow", *EVENTS):
        content = (tmp_path / name).read_bytes()
        for start in range(0, len(content), 8):
            loaded = Encoder.load(tmp_path, MappedFiles({tmp_path / name: Blocks(tmp_path / name)}))
            with (tmp_path / name).open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), bytes(b ^ 3 for b in content[start : start + 8]), start)
                try:
                    assert answer(loaded) == wanted, (name, start)
                    outcomes[name, "not needed"] += 1
                    with pytest.raises(DamagedFileError, match=name):
                        next(loaded.read(rows))
                except DamagedFileError:
                    outcomes[name, "refused"] += 1
                os.pwrite(file.fileno(), content, 0)
    assert len(outcomes) == 12


def test_a_row_that_gives_no_value_gets_the_latest_whatever_other_rows_give(encoder):
    parser, rows = RequestParser(encoder), RequestEncoder(encoder)

    def filled(*users):
        values = parser.parse(request_of(list(users), None, bool))
        rows.add_latest(values, "user", parser.fields)
        return {field.column: cells for field, cells in values.items()}

    given = {"x": 2.5, "time": START, "tags": [], "strengths": []}
    alone = filled({"user": "u1"})
    both = filled({"user": "u1", "strengths": []}, {"user": "u2", **given})
    assert alone["tags"][0] and alone["strengths"][0] and alone["x"][0] > 0
    for column, value in (given | {"time": START * 10**6}).items():
        assert both[column] == [alone[column][0], value]


def test_a_time_that_a_feature_reads_is_needed_as_in_a_file(encoder):
    row = {"user": "u1", "item": "001", "device": {"os": "web"}, "x": 1}
    row |= {"tags": [], "strengths": []}
    rows, parser = [row | {"time": START}, row | {"time": None}], RequestParser(encoder)
    with pytest.raises(UserError, match=r"row 1 .*without its time"):
        list(encoder.read(rows))
    for request, place in (
        (request_of(rows, None, parser.reads), "Row 1"),
        (request_of([row], {"time": ""}, parser.reads), "The context"),
    ):
        with pytest.raises(UserError, match=f"{place}.*'time'.*without its time"):
            parser.complete(parser.parse(request), request)


def test_a_dict_may_hold_anything_that_is_not_read(encoder):
    read = {"item": ["001", "002"], "device": [{"os": "web"}] * 2}
    others = {"trace": [7], "request": "r1", "y": None}
    request = request_of(others | read, None, RequestParser(encoder).reads)
    assert (request.rows, request.count) == (read, 2)


def test_a_misspelt_key_of_a_struct_is_named(encoder):
    parser = RequestParser(encoder)
    parser.require_known([{"Device": {"os": "web"}}, {"Device": None}], "A row")
    with pytest.raises(UserError, match=r"'device\.oss'.*Did you mean 'device\.os'"):
        parser.require_known([{"device": None}, {"device": {"oss": "web"}}], "A row")
