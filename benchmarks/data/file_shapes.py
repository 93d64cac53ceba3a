"""Preparation of logs in awkward shapes: many small files, and JSON Lines with sparse keys.

    python -m benchmarks.data.file_shapes [--files 5000 50000] [--keys 300 3000] [--lines 20000]
        [--json]

Every measurement runs in a fresh process. Times are CPU seconds of all its threads.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path

from benchmarks.data.preparation import in_fresh_process
from recsys.data import Dataset, DataSettings, prepare
from recsys.data.cells.chunk import Malformed
from recsys.data.readers.files import find_files
from recsys.data.readers.source import Source
from recsys.data.settings import Reading

ROWS_IN_A_FILE = 20
KEYS_IN_A_LINE = 10


def _click(draw: random.Random) -> dict[str, object]:
    return {
        "user": f"u{draw.randrange(1000)}",
        "item": f"i{draw.randrange(300)}",
        "price": round(draw.uniform(1, 99), 2),
        "clicked": draw.randrange(2),
    }


def small_files(folder: Path, files: int) -> int:
    """Write CSV files, a hundred to a folder. Returns the number of rows."""
    draw = random.Random(0)
    for i in range(files):
        clicks = [_click(draw) for _ in range(ROWS_IN_A_FILE)]
        rows: list[Iterable[object]] = [clicks[0], *(click.values() for click in clicks)]
        file = folder / f"day{i // 100}" / f"part{i}.csv"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return files * ROWS_IN_A_FILE


def sparse_keys(folder: Path, keys: int, lines: int) -> int:
    """Write JSON Lines that hold a few of the keys each. Returns the number of rows."""
    draw = random.Random(0)
    folder.mkdir()
    with (folder / "log.jsonl").open("w") as stream:
        for _ in range(lines):
            present = draw.sample(range(keys), KEYS_IN_A_LINE)
            row = _click(draw) | {f"key{key}": draw.choice("abc") for key in present}
            stream.write(json.dumps(row) + "\n")
    return lines


def read_log(folder: Path) -> tuple[int, float]:
    start = time.process_time()
    source = Source.of_files(find_files(str(folder), "path"), Reading())
    rows = sum(map(len, source.chunks(source.names, Malformed())))
    return rows, time.process_time() - start


def prepare_log(folder: Path) -> tuple[int, float]:
    start = time.process_time()
    dataset = Dataset(prepare(DataSettings(str(folder), label="clicked"), progress=False))
    return sum(map(dataset.rows, ("train", "valid", "test"))), time.process_time() - start


def measure(name: str, write: Callable[..., int], *sizes: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RECSYS_CACHE_DIR"] = str(Path(scratch, "cache"))
        folder = Path(scratch, "log")
        rows = write(folder, *sizes)
        (read, reading), _, read_peak = in_fresh_process(read_log, folder)
        (prepared, preparing), _, peak = in_fresh_process(prepare_log, folder)
    assert read == prepared == rows
    print(
        f"{name:>28}  {reading:6.1f}  {read_peak:7.2f}  {preparing:9.1f}  {peak:7.2f}", flush=True
    )
    return {
        "log": name,
        "read_seconds": reading,
        "read_peak_gb": read_peak,
        "prepare_seconds": preparing,
        "peak_gb": peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, nargs="*", default=[5_000, 50_000])
    parser.add_argument("--keys", type=int, nargs="*", default=[300, 3_000])
    parser.add_argument("--lines", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()
    print(f"{'log':>28}  read s  peak GB  prepare s  peak GB")
    results = [measure(f"{files:,} files", small_files, files) for files in arguments.files]
    results += [
        measure(f"{keys:,} keys in {lines:,} lines", sparse_keys, keys, lines)
        for keys, lines in product(arguments.keys, arguments.lines)
    ]
    if arguments.json:
        print(json.dumps({"sizes": results}))


if __name__ == "__main__":
    main()
