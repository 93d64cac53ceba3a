"""How much slower a step is while another process keeps one core busy.

python -m benchmarks.training.cpu_contention [--models dlrm] [--ranks 1 2] [--widths 16 64] [--json]
"""

import argparse
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.training.recsys_trainer import Case, OurTrainer, Size
from benchmarks.training.throughput import case_flags, in_its_ranks, measure_cases
from recsys import distributed
from recsys.kernels.openmp import SPINNING


def slowdown(data: Path, size: Size, case: Case, arguments: argparse.Namespace) -> dict[str, Any]:
    ours, steps = OurTrainer(data, size, case, distributed.start("cpu")), -(-size.batches // 3)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:

        def train(busy: bool) -> Callable[[], None]:
            def run() -> None:
                other.send_signal(
                    signal.SIGCONT if busy and not distributed.rank() else signal.SIGSTOP
                )
                SPINNING.resume()
                ours.train_steps(steps)

            return run

        try:
            sides = {"alone": train(False), "shared": train(True)}
            seconds = harness.take_turns(sides, arguments.rounds)
        finally:
            other.kill()
    times = {f"{name}_ms": harness.milliseconds(seconds[name], steps) for name in sides}
    return times | {"slowdown": harness.ratio(seconds["shared"], seconds["alone"])}


def main() -> None:
    arguments = case_flags(__doc__, rounds=5).parse_args()
    (cases,) = measure_cases(arguments, {"beside a busy process": in_its_ranks(slowdown)}).values()
    if arguments.json:
        harness.print_json({"worst": max(it["slowdown"].median for it in cases), "cases": cases})


if __name__ == "__main__":
    main()
