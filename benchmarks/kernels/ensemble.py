"""The ensemble's cost in each step mode, beside plain rowwise Adagrad and a whole-table sweep.

    python -m benchmarks.kernels.ensemble [--rows 1000000 10000000] [--width 64] [--json]

One table, 4,096 bags of 1 or 20 ids a step, and an event every 10 steps.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.kernels.workload import check_same, make_batches, make_grad, make_lookup, stepping
from recsys import optim
from recsys.embedding import TableOptions
from recsys.embedding.bags import Bags
from recsys.embedding.lookup import Lookup

PERIOD = 10
STEPS = {1: 4 * PERIOD, 20: 2 * PERIOD}


class Sweeping:
    """The ensemble as FBGEMM runs it: plain rowwise Adagrad, and a pass over all rows at events."""

    def __init__(self, rule: optim.EnsembleRowwiseAdagrad, plain: Lookup) -> None:
        self.rule, self.plain = rule, plain
        self.w = plain.shards[0].arrays["weight"]
        self.ema = self.w * rule.starts_from_weights

    def __call__(self, bags: Bags) -> Tensor:
        if (self.plain.shards[0].step + 1) % PERIOD == 0:
            c = self.rule.coefficient
            for w, ema in zip(self.w.split(2**14), self.ema.split(2**14), strict=True):
                if self.rule.step_mode == "scaling":
                    w.mul_(1 - c)
                elif self.rule.step_mode == "ema":
                    w.copy_(ema.lerp_(w, 1 - c))
                else:
                    before = w.clone()
                    w.lerp_(ema, c)
                    ema.copy_(before)
        return self.plain(bags)


def compare(rows: int, mode: Any, arguments: Any) -> list[dict[str, Any]]:
    device, width, size = arguments.device, arguments.width, 32 if arguments.quick else 4096
    rule = optim.EnsembleRowwiseAdagrad(step_mode=mode, step_ema=PERIOD, step_swap=PERIOD)
    lazy = make_lookup(1, rows, width, TableOptions(rule), device)
    plain, swept = (
        make_lookup(1, rows, width, TableOptions(optim.RowwiseAdagrad()), device) for _ in range(2)
    )
    sweeping, grad, results = Sweeping(rule, swept), make_grad(width, device, size), []
    for bag, skewed in itertools.product((1, 20), (True, False)):
        batches = make_batches(STEPS[bag], 1, rows, bag, skewed, device, size)
        forwards: dict[str, Any] = {"plain": plain, "lazy": lazy, "sweep": sweeping}
        sides = {name: stepping(forward, batches, grad) for name, forward in forwards.items()}
        harness.take_turns(sides, 0)
        check_same(lazy, [sweeping.w])
        seconds = harness.take_turns(sides, arguments.rounds)
        results.append(
            {"rows": rows, "mode": mode, "bag": bag, "ids": "zipf" if skewed else "uniform"}
            | {f"{name}_ms": harness.milliseconds(seconds[name], len(batches)) for name in sides}
            | {
                f"{name}/plain": harness.ratio(seconds[name], seconds["plain"])
                for name in ("lazy", "sweep")
            }
        )
    return results


def main() -> None:
    flags = harness.parser(__doc__, rounds=5)
    flags.add_argument("--rows", nargs="+", type=int, default=[1_000_000, 10_000_000])
    flags.add_argument("--width", type=int, default=64)
    arguments = flags.parse_args()
    sizes = [1000] if arguments.quick else arguments.rows
    pairs = itertools.product(sizes, ("scaling", "nesterov", "ema"))
    cases = [case for rows, mode in pairs for case in compare(rows, mode, arguments)]
    harness.print_table(
        f"The ensemble at width {arguments.width}, on {torch.get_num_threads()} thread(s)", cases
    )
    if arguments.json:
        harness.print_json(
            {"worst": max(case["lazy/plain"].median for case in cases), "cases": cases}
        )


if __name__ == "__main__":
    main()
