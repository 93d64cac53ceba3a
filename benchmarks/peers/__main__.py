"""`experiment=auto` beside our other recipes, LightGBM and FuxiCTR, on the same encoded rows.

Set RECSYS_DATA_DIR to the folder that holds the data sets, and give the peers an environment:

    python -m venv ../peers
    ../peers/bin/pip install torch==2.13.0 fuxictr==2.3.10 lightgbm scikit-learn
    python -m benchmarks.peers ../peers/bin/python --results peers

A peer takes trials until they have used as much CPU time as `auto` did, and at least two. The best
on validation then runs on every seed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from benchmarks.harness import print_json, print_table
from benchmarks.peers.click_logs import LOGS, settings_of, write_arrays

_MOST_TRIALS = {"lightgbm": 100, "fuxictr": 18}
_TUNED_FOR = {
    "adult": ["adult"],
    "census_income": ["census_income"],
    "movietweetings_plain": ["movietweetings_linear", "movietweetings_no_history"],
}
"""Our recipes for one log."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")

Result = dict[str, Any]


def result_of(command: list[str], kept: Path) -> Result:
    """The last line that a side prints. It runs only if no earlier call has kept that line."""
    if not kept.exists():
        done = subprocess.run(
            command, env=os.environ | _ONE_THREAD, stdout=subprocess.PIPE, text=True, check=True
        )
        kept.write_text(done.stdout.splitlines()[-1])
    return json.loads(kept.read_text())


def run_peer(python: str, name: str, arrays: Path, seeds: range, budget: float) -> list[Result]:
    def one(trial: int, seed: int) -> Result:
        command = [python, Path(__file__).with_name(f"{name}_side.py"), arrays, trial, seed]
        return result_of(list(map(str, command)), arrays / f"{name}-{trial}-{seed}.json")

    tried = []
    for trial in count():
        tried.append(one(trial, 0))
        spent = sum(it["seconds"] for it in tried)
        if (spent >= budget and trial) or len(tried) == _MOST_TRIALS[name]:
            break
    chosen = max(range(len(tried)), key=lambda trial: tried[trial]["valid"])
    return [one(chosen, seed) | {"seconds": spent, "trials": len(tried)} for seed in seeds]


def run_ours(name: str, settings: list[str], folder: Path, seeds: range) -> list[Result]:
    command = [sys.executable, "-m", "benchmarks.peers.our_side", *settings, "device=cpu"]
    return [result_of([*command, f"seed={it}"], folder / f"{name}-{it}.json") for it in seeds]


def compare(log: str, python: str, folder: Path, seeds: range) -> dict[str, list[Result]]:
    settings = settings_of(log, folder)
    write_arrays(settings, folder)
    auto = run_ours("auto", ["experiment=auto", *settings], folder, seeds)
    sides = {"auto": auto, "its winner": run_ours("winner", auto[0]["again"], folder, range(1))}
    sides["defaults"] = run_ours("defaults", settings, folder, seeds)
    for name in ("small_log", *_TUNED_FOR.get(log, ())):
        # These name the same rows, with features of their own.
        given = [] if name.startswith("movietweetings") else settings
        sides[name] = run_ours(name, [f"experiment={name}", *given], folder, seeds)
    budget = mean(it["seconds"] for it in auto)
    return sides | {it: run_peer(python, it, folder, seeds, budget) for it in _MOST_TRIALS}


def row_of(side: str, results: list[Result]) -> dict[str, Any]:
    row: dict[str, Any] = {"side": side}
    for part in ("valid", "test"):
        values = [result[part] for result in results]
        row[f"{part} AUC"] = f"{mean(values):.4f}" + (
            f" ± {stdev(values):.4f}" if values[1:] else ""
        )
    row["seconds"] = " ".join(dict.fromkeys(f"{it['seconds']:.0f}" for it in results))
    return row | {"chose": " ".join(str(it.get("winner", it.get("trials", ""))) for it in results)}


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("python", help="the interpreter that has LightGBM and FuxiCTR")
    flags.add_argument("--logs", nargs="+", choices=LOGS, default=LOGS)
    flags.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
    flags.add_argument("--results", type=Path, help="keep results here, and reuse finished ones")
    flags.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = flags.parse_args()
    seeds, found = range(options.seeds), {}
    with tempfile.TemporaryDirectory() as scratch:
        for log in options.logs:
            folder = (options.results or Path(scratch)).resolve() / log
            folder.mkdir(parents=True, exist_ok=True)
            found[log] = compare(log, options.python, folder, seeds)
            title = f"{log}: means over {len(seeds)} seeds; seconds of CPU time on one thread"
            print_table(title, [row_of(*side) for side in found[log].items()])
            sys.stdout.flush()
    if options.json:
        print_json(found)


if __name__ == "__main__":
    main()
