"""What the rules that change idle rows cost, beside plain rowwise Adagrad.

    python -m benchmarks.kernels.idle_rows [--rows 10000000] [--width 64] [--json]

One table, and 4,096 bags of 1 or 20 ids a step. `average` is rowwise Adagrad under
`trainer.average`.
"""

import itertools
from typing import Any

import torch

from benchmarks import harness
from benchmarks.kernels.workload import make_batches, make_grad, make_lookup, stepping
from recsys import optim
from recsys.embedding.options import AveragedOptions, TableOptions

STEPS = {1: 200, 20: 20}
SIDES = {
    "rmsprop": TableOptions(optim.RowwiseRmsprop(weight_decay=0.001)),
    "half_life": TableOptions(optim.RowwiseAdagrad(half_life=5000)),
    "average": AveragedOptions(optim.RowwiseAdagrad(), average=0.999),
}


def compare(name: str, arguments: Any) -> list[dict[str, Any]]:
    device, width = arguments.device, arguments.width
    rows, size = (1000, 32) if arguments.quick else (arguments.rows, 4096)
    options = {"plain": TableOptions(optim.RowwiseAdagrad()), "lazy": SIDES[name]}
    lookups = {side: make_lookup(1, rows, width, it, device) for side, it in options.items()}
    grad, results = make_grad(width, device, size), []
    for bag, skewed in itertools.product(STEPS, (True, False)):
        batches = make_batches(STEPS[bag], 1, rows, bag, skewed, device, size)
        sides = {side: stepping(lookup, batches, grad) for side, lookup in lookups.items()}
        seconds = harness.take_turns(sides, arguments.rounds)
        results.append(
            {"rule": name, "bag": bag, "ids": "zipf" if skewed else "uniform"}
            | {f"{side}_ms": harness.milliseconds(seconds[side], len(batches)) for side in sides}
            | {"lazy/plain": harness.ratio(seconds["lazy"], seconds["plain"])}
        )
    return results


def main() -> None:
    flags = harness.parser(__doc__, rounds=5)
    flags.add_argument("--rows", type=int, default=10_000_000)
    flags.add_argument("--width", type=int, default=64)
    flags.add_argument("--rules", nargs="+", choices=SIDES, default=list(SIDES))
    arguments = flags.parse_args()
    cases = [case for name in arguments.rules for case in compare(name, arguments)]
    threads = torch.get_num_threads()
    harness.print_table(f"Idle rows at width {arguments.width}, on {threads} thread(s)", cases)
    if arguments.json:
        harness.print_json(
            {"worst": max(case["lazy/plain"].median for case in cases), "cases": cases}
        )


if __name__ == "__main__":
    main()
