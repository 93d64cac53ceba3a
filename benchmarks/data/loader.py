"""The loader beside a plain gather of the same ids.

    python -m benchmarks.data.loader [--json]

A shuffled batch of 8,192 from a million rows in memory, with 13 numbers and 26 keys. The plain
gather is NumPy's `take` of the rows' ids, widened to int64. It is given the shuffled positions, and
leaves the ids row by row, with no lengths, numbers or labels.
"""

from typing import Any

import numpy as np

from benchmarks import harness
from recsys.data.arrays import offsets_of
from recsys.data.encoder.rows import RowFormat, Rows
from recsys.data.loading.loader import Loader
from recsys.sharding.noise import quietly

STEPS = 20
MLPERF = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
SHAPES = {"single ids": [1] * 26, "MLPerf's bags": MLPERF}


def rows_of(ids: np.ndarray, lengths: np.ndarray) -> Rows:
    is_bag, starts = lengths > 1, offsets_of(lengths)[:-1]
    keys = [f"c{it}" for it in range(len(lengths))]
    form = RowFormat(keys, is_bag.tolist(), 13, 1, False, False, False, False)
    records = np.zeros(len(ids), form.dtype)
    records["ids"], records["lengths"] = ids[:, starts[~is_bag]], lengths[is_bag]
    records["starts"] = np.arange(len(ids))[:, None] * ids.shape[1] + starts[is_bag]
    return Rows(form, records, ids.ravel().copy(), np.zeros(0, np.float32))


def compare(name: str, arguments: Any) -> dict[str, Any]:
    count, size = (1000, 32) if arguments.quick else (10**6, 8192)
    random, lengths = np.random.default_rng(0), np.array(SHAPES[name])
    ids = random.integers(10**7, size=(count, lengths.sum()), dtype=np.int32)
    loader = Loader(rows_of(ids, lengths), size, shuffle=True)
    positions = np.split(random.permutation(count)[: STEPS * size], STEPS)
    sides = {
        "loader": lambda: sum(loader.batch(step).total_rows for step in range(STEPS)),
        "plain": lambda: sum(len(ids.take(it, axis=0).astype(np.int64)) for it in positions),
    }
    with quietly():
        seconds = harness.take_turns(sides, arguments.rounds)
    row: dict[str, Any] = {"ids": name}
    row |= {f"{side}_ms": harness.milliseconds(seconds[side], STEPS) for side in sides}
    return row | {"loader/plain": harness.ratio(seconds["loader"], seconds["plain"])}


def main() -> None:
    arguments = harness.parser(__doc__, rounds=9).parse_args()
    cases = [compare(name, arguments) for name in SHAPES]
    harness.print_table("A batch, on one thread", cases)
    if arguments.json:
        harness.print_json(
            {"worst": max(it["loader/plain"].median for it in cases), "cases": cases}
        )


if __name__ == "__main__":
    main()
