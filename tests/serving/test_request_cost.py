"""What a request costs grows in step with its body, on every route, whatever its shape.

Each shape is sent at two sizes. Memory is the peak of Python's, NumPy's and Arrow's allocations.
Work is the calls that Python makes, with the swaps of `unicodedata`'s insertion sort.
"""

import json
import random
import sys
import tracemalloc
import unicodedata
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pytest
from starlette.exceptions import HTTPException

from recsys.data.cells.chunk import normalized
from recsys.data.encoder.request_rows import RequestEncoder
from recsys.errors import UserError
from recsys.serving.served import Served
from recsys.serving.server import answers, protocol
from recsys.serving.server.bodies import RefusalError
from recsys.serving.server.metrics import ServerMetrics
from recsys.serving.server.service import LoadedModels
from tests.serving.shop import CONTEXT, RELEASED, ROWS, exported
from tests.support.servers import options_of

SMALL, GROWTH = 300, 4
BYTES_PER_BYTE, CALLS_PER_BYTE = 250, 40
ROW = CONTEXT | ROWS[0]
ROUTES = {
    "score": answers.score,
    "recommend": answers.recommend,
    "infer": partial(protocol.infer, None),
}
VALUES = {
    "numbers": lambda n, i: [*range(n)],
    "ids": lambda n, i: [f"i{k}" for k in range(n)],
    "empty objects": lambda n, i: [{}] * n,
    "objects that differ": lambda n, i: [{f"k{i}.{k}": 1} for k in range(n)],
    "an object": lambda n, i: {f"k{i}.{k}": 1 for k in range(n)},
    "lists": lambda n, i: [[1]] * n,
    "separated": lambda n, i: "a|" * n,
    "bracketed": lambda n, i: "['" + "a b" * n + "']",
    "words": lambda n, i: "é b " * n,
    "digits": lambda n, i: "10" * n,
    "accents": lambda n, i: "e" + "\u0301\u0316" * n,
}
"""From a size and a row's number to a JSON value."""
POOLS = []
"""A pool must outlive whatever was allocated from it."""


@pytest.fixture(scope="module")
def lineup(tmp_path_factory):
    models = (Served.open(exported(tmp_path_factory, name)) for name in ("towers", "ranking"))
    return LoadedModels(*models, options_of("any"), ServerMetrics(shared=False))


def respelled(name, number):
    """One of the endless names that find this column."""
    return name.upper() + "".join("_-"[int(bit)] for bit in f"{number:b}")


def tensors_of(rows, context):
    def tensor(name, cells):
        shape = [len(cells), *([len(cells[0])] if isinstance(cells[0], list) else [])]
        text = isinstance(cells[0], str) or name in ("tags", "recent")
        return {"name": name, "shape": shape, "datatype": ["FP64", "BYTES"][text], "data": cells}

    columns = {name: [row.get(name) for row in rows] for name in rows[0]}
    columns |= {name: [value] for name, value in context.items()}
    return [tensor(*column) for column in columns.items()]


def body_of(route, rows, context):
    if route == "recommend":
        return {"context": {k: v for k, v in (rows[0] | context).items() if k != "item"}}
    if route == "infer":
        return {"inputs": tensors_of(rows, context)}
    return {"rows": rows, "context": context}


def shapes_of(route, seed):
    """By name, functions from a size to a body."""
    draw = random.Random(f"{route} {seed}")
    valid = body_of(route, [ROW], {})
    for kind, value in VALUES.items():
        column = draw.choice([*ROW, "recent", "brand", "clicked"])
        name = draw.choice([column, respelled(column, 2)])
        others = {k: v for k, v in ROW.items() if k != column}
        field = draw.choice([*valid, "outputs", "parameters", "top_k"])

        def long_cell(n, value=value, name=name, others=others):
            return body_of(route, [others | {name: value(n, 0)}], {})

        def many_cells(n, value=value, name=name, others=others):
            return body_of(route, [others | {name: value(1, i)} for i in range(n)], {})

        def shared(n, value=value, name=name, others=others):
            rows = [others] * n
            return body_of(route, rows, {name: value(n, 0)})

        yield f"{kind} in {name}", long_cell
        yield f"{kind} in each {name}", many_cells
        yield f"{kind} in a shared {name}", shared
        yield f"{kind} as {field}", lambda n, f=field, value=value: valid | {f: value(n, 0)}
    yield "wrong rows", lambda n: {"rows" if route == "score" else "inputs": [1] * n}
    yield "unknown fields", lambda n: valid | dict.fromkeys(map(str, range(n)), 0)
    yield "a long field", lambda n: valid | {"ab" * n: 0}
    yield "unknown columns", lambda n: {"rows": [{f"c{i}": 0} for i in range(n)]}
    yield "spellings", lambda n: {"rows": [{respelled("clicked", i): 0} for i in range(n)]}
    empty = {"datatype": "BYTES", "data": []}
    yield (
        "no data",
        lambda n: {"inputs": [empty | {"name": f"c{i}", "shape": [n, 0]} for i in range(n)]},
    )


def swaps_in(text):
    """At least those of putting each run of accents in order, in linear time."""
    swaps, above = 0, 0
    for rank in map(unicodedata.combining, text):
        above = 0 if rank == 0 else above + (rank == 230)
        swaps += above * (0 < rank < 230)
    return swaps


def cost_of(route, lineup, body, monkeypatch):
    """(bytes of the body, bytes allocated, calls)."""
    text = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    calls, sorted_texts, normalize = [0], [], unicodedata.normalize
    usual, pool = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool())
    POOLS.append(pool)

    def count(*_):
        calls[0] += 1

    def watched(form, text):
        sorted_texts.extend([text] * (len(text) > 256))
        return normalize(form, text)

    with monkeypatch.context() as patch:
        patch.setattr(unicodedata, "normalize", watched)
        pa.set_memory_pool(pool)
        tracemalloc.start()
        sys.setprofile(count)
        try:
            with suppress(UserError, RefusalError, HTTPException):
                ROUTES[route](lineup, text)
        finally:
            sys.setprofile(None)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            pa.set_memory_pool(usual)
    return len(text), peak + pool.max_memory(), calls[0] + sum(map(swaps_in, sorted_texts))


@pytest.mark.parametrize("route", ROUTES)
def test_memory_and_work_grow_in_step_with_the_body(route, lineup, monkeypatch):
    steep = {}
    for name, shape in shapes_of(route, seed=0):
        cost_of(route, lineup, shape(2), monkeypatch)  # Imports and caches.
        small, large = (
            cost_of(route, lineup, shape(n), monkeypatch) for n in (SMALL, SMALL * GROWTH)
        )
        size, memory, calls = (b - a for a, b in zip(small, large, strict=True))
        size = max(size, SMALL)  # Where the route takes only one of the rows, it doesn't grow.
        if memory > BYTES_PER_BYTE * size or calls > CALLS_PER_BYTE * size:
            steep[name] = memory // size, calls // size
    assert not steep


@pytest.mark.parametrize("column", ["tags", "recent"])
def test_a_shared_list_is_worked_on_once(column, lineup, monkeypatch):
    listed, sizes = RequestEncoder._listed, []

    def watched(self, name, ids, *others):
        sizes.append(len(ids))
        return listed(self, name, ids, *others)

    monkeypatch.setattr(RequestEncoder, "_listed", watched)
    context = {k: v for k, v in ROW.items() if k != "user"} | {column: ["a"] * 500}
    body = {"context": context, "rows": [{"user": f"{i:03}"} for i in range(20)]}
    assert answers.score(lineup, json.dumps(body).encode()).status_code == 200
    assert sizes.count(500) == 1


def test_long_cells_are_scored_a_few_rows_at_a_time(lineup, monkeypatch):
    rows = [ROW | {"tags": ["a", "b", "e"][: 1 + i % 3] * (1000 + i)} for i in range(40)]
    scores, peaks = [], []
    for most in (2**30, 2**30, 2**12):
        monkeypatch.setattr("recsys.serving.requests._LENGTH_AT_ONCE", most)
        tracemalloc.start()
        scores.append(lineup.score(rows, {}))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert scores[2][0] == pytest.approx(scores[1][0], abs=1e-5) and scores[2][1] == scores[1][1]
    assert peaks[2] < peaks[1] / 5


def test_torch_gets_a_shared_list_a_few_rows_at_a_time(monkeypatch):
    served, sizes = Served.open(RELEASED / "ranking-fp32"), []
    rows = {"item": [f"i{n}" for n in range(30)]}
    context = CONTEXT | {"price": 1, "tags": ["a", "b"] * 50}
    wanted = served.score(rows, context).scores
    monkeypatch.setattr("recsys.serving.eager._IDS_AT_ONCE", 1000)
    served.runner._model.register_forward_hook(lambda *call: sizes.append(len(call[2])))
    assert served.score(rows, context).scores == pytest.approx(wanted, abs=1e-6)
    assert sum(sizes) == 30 and max(sizes) <= 10


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
def test_long_text_is_normalized_as_python_does_it(form):
    draw = random.Random(0)
    marks = "\u0301\u0316\u0323\u0327\u0344\u0f73\u0f71\u0f72\uff9e"
    for letters in (0, 1, 9, 60):
        pool = marks * 20 + "eé\u1100\u1161\u11a8ｶﬁ\U0001f600" * letters
        for _ in range(10):
            text = "".join(draw.choices(pool, k=draw.randrange(200, 900)))
            assert normalized(form, text) == unicodedata.normalize(form, text)
