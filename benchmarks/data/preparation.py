"""Preparation and loading of generated Criteo-shaped logs, beside DuckDB's copy to Parquet.

    python -m benchmarks.data.preparation [--rows 1000000 10000000] [--repeats 3] [--infer]
        [--parts] [--json]

Every measurement runs in a fresh process, so that its peak memory is its own. `--parts` also
times one worker on one core, two on two, and a log that has gained a file.
"""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
import psutil

from recsys.data import Dataset, DataSettings, PrepareSettings, prepare

MEMORY_CAP_GB = 3
NUMBERS = tuple(f"I{i}" for i in range(1, 14))
IDS = tuple(f"C{i}" for i in range(1, 27))
# The table sizes of MLPerf's DLRM, which come from Criteo's terabyte log.
CARDINALITIES = (
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
)


def generate(file: Path, rows: int, first: int = 0) -> None:
    """A label, 13 counts with a fifth missing, and 26 hexadecimal ids with Zipf frequencies."""

    def draw(stream: int) -> str:
        return f"(hash(range * 64 + {stream}) / 2**64)"

    cells = [f"({draw(0)} < 0.03)::INT"]
    cells += [
        f"if({draw(i)} < 0.2, NULL, floor(exp(9 * {draw(i)} - 1.8))::INT)" for i in range(1, 14)
    ]
    cells += [
        f"printf('%08x', hash(floor(({size} + 1) ** {draw(i)})::BIGINT * 64 + {i}) % 4294967296)"
        for i, size in enumerate(CARDINALITIES, 14)
    ]
    duckdb.execute("SET enable_progress_bar = false")
    relation = duckdb.table_function("range", [first, first + rows]).project(", ".join(cells))
    relation.write_csv(str(file), sep="\t", header=False)


def copy_to_parquet(file: Path) -> None:
    duckdb.execute("SET enable_progress_bar = false")
    relation = duckdb.read_csv(str(file), sep="\t", header=False)
    relation.write_parquet(str(file.with_suffix(".parquet")))


def prepare_log(file: Path, infer: bool, cores: int | None = None) -> Path:
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    declared: dict[str, Any] = {} if infer else {"ids": IDS, "numbers": NUMBERS}
    settings = DataSettings(str(file), label="label", columns=("label", *NUMBERS, *IDS), **declared)
    return prepare(settings, progress=False, where=PrepareSettings(workers=cores))


def cpu_seconds(file: Path, infer: bool) -> tuple[float, float]:
    """Of the process that hands out the jobs, and of its two workers."""
    before = time.process_time()
    prepare_log(file, infer, 2)
    return time.process_time() - before, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _measured(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    peaks, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            with suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children()]
                peaks.append(sum(process.memory_info().rss for process in family))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    result = work(*arguments)
    seconds = time.perf_counter() - start
    done.set()
    return (
        result,
        seconds,
        max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, *peaks) / 1e9,
    )


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """The result, the seconds, and the peak resident GB, with workers and mapped files."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, work, *arguments).result()


def measure(rows: int, repeats: int, infer: bool, scratch: Path) -> dict[str, float]:
    file, cache = scratch / "log.tsv", scratch / "cache"
    copies, preparations, peaks = [], [], []
    for _ in range(repeats):
        shutil.rmtree(cache, ignore_errors=True)
        copies.append(in_fresh_process(copy_to_parquet, file)[1])
        folder, seconds, peak = in_fresh_process(prepare_log, file, infer)
        preparations.append(seconds)
        peaks.append(peak)
    dataset = Dataset(folder)
    copied = duckdb.read_parquet(str(file.with_suffix(".parquet"))).shape[0]
    assert copied == rows == sum(dataset.rows(part) for part in ("train", "valid", "test"))
    ratios = [ours / theirs for ours, theirs in zip(preparations, copies, strict=True)]
    return {
        "rows": rows,
        "duckdb_seconds": statistics.median(copies),
        "prepare_seconds": statistics.median(preparations),
        "ratio": statistics.median(ratios),
        "ratio_spread": max(ratios) - min(ratios),
        "peak_gb": max(peaks),
    }


def measure_parts(rows: int, repeats: int, infer: bool, scratch: Path) -> dict[str, float]:
    file, cache = scratch / "log.tsv", scratch / "cache"

    def afresh(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
        shutil.rmtree(cache, ignore_errors=True)
        return in_fresh_process(work, *arguments)

    ones, twos = [], []
    for _ in range(repeats):
        ones.append(afresh(prepare_log, file, infer, 1)[1])
        twos.append(afresh(cpu_seconds, file, infer))
    days = scratch / "log*.tsv"
    afresh(prepare_log, days, infer)
    in_fresh_process(generate, scratch / "log_later.tsv", rows // 10, rows)
    return {
        "one_worker_seconds": statistics.median(ones),
        "two_workers_seconds": statistics.median(it[1] for it in twos),
        "speedup": statistics.median(one / two[1] for one, two in zip(ones, twos, strict=True)),
        "own_cpu_seconds": statistics.median(it[0][0] for it in twos),
        "workers_cpu_seconds": statistics.median(it[0][1] for it in twos),
        "a_tenth_more_seconds": in_fresh_process(prepare_log, days, infer)[1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--infer", action="store_true", help="declare no column but the label")
    parser.add_argument("--parts", action="store_true", help="also by workers, and a new file")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()
    print("      rows  DuckDB s  prepare s  s/M rows  ratio (spread)  peak GB")
    results = []
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["RECSYS_CACHE_DIR"] = str(Path(scratch, "cache"))
            in_fresh_process(generate, Path(scratch, "log.tsv"), rows)
            how = rows, arguments.repeats, arguments.infer, Path(scratch)
            found, parts = measure(*how), measure_parts(*how) if arguments.parts else {}
        results.append(found | parts)
        print(
            f"{rows:10,}  {found['duckdb_seconds']:8.1f}  {found['prepare_seconds']:9.1f}  "
            f"{found['prepare_seconds'] / rows * 1e6:8.1f}  "
            f"{found['ratio']:7.2f} ({found['ratio_spread']:4.2f})  {found['peak_gb']:7.2f}",
            flush=True,
        )
        for name, value in parts.items():
            print(f"{'':12}{name.replace('_', ' '):22}{value:7.2f}", flush=True)
    print(f"Targets: ratio 1.3 or less, speedup 1.7, peak under {MEMORY_CAP_GB} GB.")
    if arguments.json:
        print(json.dumps({"sizes": results}))


if __name__ == "__main__":
    main()
