"""2 GB of weights with Adam's 4 GB of state on disk, beside the same run all in RAM.

    python -m benchmarks.kernels.disk_tables [--directory DIR] [--json]

Each side has a process of its own, so that its anonymous memory is its own. Needs Linux.
"""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.kernels.workload import make_batches, make_grad, make_lookup, stepping
from recsys import optim
from recsys.embedding import Placement, TableOptions
from recsys.embedding.options import Place

TABLES, WIDTH, STEPS = 8, 128, 20


def anonymous_gb() -> float:
    found = re.findall(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024 / 1e9


def measure(state: Place, arguments: Any, directory: Path) -> dict[str, Any]:
    rows, size = (1000, 32) if arguments.quick else (2 * 10**9 // (TABLES * WIDTH * 4), 4096)
    options = TableOptions(optim.Adam(), placement=Placement(state=state))
    lookup = make_lookup(TABLES, rows, WIDTH, options, arguments.device, directory)
    batches = make_batches(
        STEPS * (arguments.rounds + 1), TABLES, rows, 1, False, arguments.device, size
    )
    grad, seconds, peak = make_grad(TABLES * WIDTH, arguments.device, size), [], 0.0
    for start in range(0, len(batches), STEPS):
        seconds.append(harness.seconds_of(stepping(lookup, batches[start : start + STEPS], grad)))
        peak = max(peak, anonymous_gb())
    steady = [1000 * s / STEPS for s in seconds[len(seconds) // 2 :]]
    return {
        "state": state,
        "first_ms": 1000 * seconds[0] / STEPS,
        "step_ms": harness.Spread.of(steady),
        "mean_ms": 1000 * sum(seconds) / len(batches),
        "anonymous_gb": peak,
        "checksum": sum(float(shard.arrays["weight"].sum()) for shard in lookup.shards),
    }


def main() -> None:
    flags = harness.parser(__doc__, rounds=40)
    flags.add_argument("--directory", type=Path, help="on the disk to measure; default: TMPDIR")
    arguments = flags.parse_args()
    results = []
    places: list[Place] = ["device", "disk"]
    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        for place in places:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results.append(pool.submit(measure, place, arguments, Path(folder)).result())
    in_ram, on_disk = (result.pop("checksum") for result in results)
    if abs(in_ram - on_disk) > 1e-3 * abs(in_ram):
        raise SystemExit(f"The two sides differ: their weights add up to {in_ram} and {on_disk}.")
    harness.print_table("Adam on 8 tables of width 128, 4,096 uniform ids each a step", results)
    if arguments.json:
        harness.print_json({result["state"]: result for result in results})


if __name__ == "__main__":
    main()
