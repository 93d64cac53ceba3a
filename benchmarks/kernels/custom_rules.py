"""Rules as a user would write them, beside the built-in ones of the same arithmetic.

python -m benchmarks.kernels.custom_rules [--widths 16 64 128] [--threads 2]
"""

import itertools
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.kernels.workload import check_same, make_batches, make_grad, make_lookup, stepping
from recsys import optim
from recsys.embedding import TableOptions
from recsys.training.device import keep_freed_memory

TABLES = 26


@dataclass(frozen=True)
class OwnRowwiseAdagrad(optim.Rule):
    states = {"total": "row"}  # noqa: RUF012

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        state["total"] += (g**2).mean(dim=1, keepdim=True)
        w -= lr * g / (torch.sqrt(state["total"]) + 1e-8)


@dataclass(frozen=True)
class OwnAdam(optim.Rule):
    states = {"m": "full", "v": "full"}  # noqa: RUF012

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        state["m"] = 0.9 * state["m"] + 0.1 * g
        state["v"] = 0.999 * state["v"] + 0.001 * g**2
        m, v = state["m"] / (1 - 0.9**step), state["v"] / (1 - 0.999**step)
        w -= lr * m / (v.sqrt() + 1e-8)


PAIRS = {
    "rowwise_adagrad": (OwnRowwiseAdagrad(), optim.RowwiseAdagrad(lr=0.01, eps=1e-8)),
    "adam": (OwnAdam(), optim.Adam(lr=0.01, eps=1e-8)),
}


def compare(name: str, width: int, arguments: Any) -> list[dict[str, Any]]:
    device, (rows, size) = arguments.device, (500, 16) if arguments.quick else (100_000, 4096)
    own, built_in = (
        make_lookup(TABLES, rows, width, TableOptions(rule), device) for rule in PAIRS[name]
    )
    grad, results = make_grad(TABLES * width, device, size), []
    for bag, skewed in itertools.product((1, 20), (True, False)):
        steps = 8 if bag == 1 else 2
        batches = make_batches(steps, TABLES, rows, bag, skewed, device, size)
        sides = {"own": stepping(own, batches, grad), "ours": stepping(built_in, batches, grad)}
        seconds = harness.take_turns(sides, arguments.rounds)
        results.append(
            {
                "rule": name,
                "width": width,
                "bag": bag,
                "ids": "zipf" if skewed else "uniform",
                "own_ms": harness.milliseconds(seconds["own"], steps),
                "built_in_ms": harness.milliseconds(seconds["ours"], steps),
                "speed": harness.ratio(seconds["ours"], seconds["own"]),
            }
        )
    check_same(own, [shard.arrays["weight"] for shard in built_in.shards])
    return results


def main() -> None:
    flags = harness.parser(__doc__, rounds=7)
    flags.add_argument("--threads", type=int, default=2)
    flags.add_argument("--widths", nargs="+", type=int, default=[16, 64, 128])
    arguments = flags.parse_args()
    keep_freed_memory()
    torch.set_num_threads(arguments.threads)
    cases = [
        case
        for name, width in itertools.product(PAIRS, arguments.widths)
        for case in compare(name, width, arguments)
    ]
    harness.print_table("A user's rule beside the built-in one", cases)
    speeds = [case["speed"].median for case in cases]
    mean = statistics.geometric_mean(speeds)
    print(f"Geometric mean {mean:.2f}x, worst {min(speeds):.2f}x")
    if arguments.json:
        harness.print_json({"speed": mean, "worst": min(speeds), "cases": cases})


if __name__ == "__main__":
    main()
