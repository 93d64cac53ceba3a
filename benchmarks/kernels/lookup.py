"""Lookup, backward and update of 26 tables, beside FBGEMM and beside torch's SparseAdam.

python -m benchmarks.kernels.lookup [--rule rowwise_adagrad adam] [--threads 2 1] [--backend triton]
"""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch
from torch import Tensor, nn

from benchmarks import harness
from benchmarks.kernels.workload import check_same, make_batches, make_grad, make_lookup, stepping
from recsys import optim
from recsys.embedding import TableOptions
from recsys.embedding.bags import Bags
from recsys.embedding.options import BackendName
from recsys.training.device import keep_freed_memory

TABLES = 26
RULES = {"rowwise_adagrad": optim.RowwiseAdagrad(lr=0.01), "adam": optim.Adam(lr=0.01, eps=1e-12)}
TITLES = {
    "rowwise_adagrad": "Rowwise Adagrad, beside FBGEMM",
    "adam": "Adam, beside EmbeddingBag(sparse=True) with SparseAdam",
}

Rival = tuple[Callable[[Bags], Tensor], Callable[[], object], list[Tensor]]
"""Its lookup, what follows its backward, and its weights."""


def fbgemm_rival(rows: int, width: int, device: str) -> Rival:
    # A GPU machine may lack FBGEMM, and can still run the other comparison.
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    on_cpu = device == "cpu"
    where = fbgemm.EmbeddingLocation.HOST if on_cpu else fbgemm.EmbeddingLocation.DEVICE
    compute = fbgemm.ComputeDevice.CPU if on_cpu else fbgemm.ComputeDevice.CUDA
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, where, compute)] * TABLES,
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        eps=1e-8,
    )
    return (
        lambda bags: module(bags.ids, bags.offsets),
        lambda: None,
        module.split_embedding_weights(),
    )


def torch_rival(rows: int, width: int, device: str) -> Rival:
    tables = [
        nn.EmbeddingBag(
            rows, width, mode="sum", sparse=True, include_last_offset=True, device=device
        )
        for _ in range(TABLES)
    ]
    weights: list[Tensor] = [table.weight for table in tables]
    # The two Adams put eps in different places, which a tiny one hides.
    optimizer = torch.optim.SparseAdam(weights, lr=0.01, eps=1e-12)

    def forward(bags: Bags) -> Tensor:
        parts = [bags.features(f, f + 1) for f in range(TABLES)]
        return torch.cat(
            [table(p.ids, p.offsets) for table, p in zip(tables, parts, strict=True)], dim=1
        )

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return forward, update, weights


def bandwidth(device: str, size: int) -> float:
    """Bytes a second, read plus written, of changing an array far larger than the caches."""
    values = torch.ones(size, device=device)
    return 2 * values.nbytes / min(harness.take_turns({"add": lambda: values.add_(1)}, 5)["add"])


def bytes_to_move(batches: Sequence[Bags], width: int, rule: optim.Rule) -> float:
    """A step's least traffic, if the caches held a row from one use to the next within a pass."""
    bags = batches[0]
    distinct = sum(len(part.unique()) for part in bags.ids.chunk(TABLES))
    state = sum(width if kind == "full" else 1 for kind in rule.states.values())
    rows = 4 * distinct * (width + 2 * (width + state))
    return rows + 2 * (bags.ids.nbytes + 4 * bags.batch_size * TABLES * width)


def compare(
    name: str, width: int, arguments: Any, speeds: dict[int, float]
) -> list[dict[str, Any]]:
    device = arguments.device
    rows, size = (500, 16) if arguments.quick else (100_000, arguments.batch_size)
    options = TableOptions(RULES[name], backend=arguments.backend)
    ours = make_lookup(TABLES, rows, width, options, device)
    forward, after, weights = (torch_rival if name == "adam" else fbgemm_rival)(rows, width, device)
    for shard, theirs in zip(ours.shards, weights, strict=True):
        theirs.detach().copy_(shard.arrays["weight"])
    grad, results = make_grad(TABLES * width, device, size), []
    for bag, skewed in itertools.product((1, 20), (True, False)):
        # SparseAdam takes seconds a step. One batch touches more rows than the caches hold.
        steps = (8 if bag == 1 else 2) // (2 if name == "adam" else 1)
        batches = make_batches(steps, TABLES, rows, bag, skewed, device, size)
        sides = {
            "ours": stepping(ours, batches, grad),
            "theirs": stepping(forward, batches, grad, after),
        }
        harness.take_turns(sides, 0)
        check_same(ours, weights)
        for threads, speed in speeds.items():
            torch.set_num_threads(threads)
            seconds = harness.take_turns(
                sides, arguments.rounds if name != "adam" else min(3, arguments.rounds)
            )
            results.append(
                {
                    "threads": threads,
                    "width": width,
                    "bag": bag,
                    "ids": "zipf" if skewed else "uniform",
                    "ours_ms": harness.milliseconds(seconds["ours"], steps),
                    "theirs_ms": harness.milliseconds(seconds["theirs"], steps),
                    "floor_ms": 1000 * bytes_to_move(batches, width, RULES[name]) / speed,
                    "speedup": harness.ratio(seconds["theirs"], seconds["ours"]),
                }
            )
    return results


def main() -> None:
    flags = harness.parser(__doc__, rounds=5)
    flags.add_argument("--rule", nargs="+", choices=RULES, default=["rowwise_adagrad"])
    flags.add_argument("--threads", nargs="+", type=int, default=[2, 1])
    flags.add_argument("--widths", nargs="+", type=int, default=[16, 64, 128])
    flags.add_argument("--backend", choices=get_args(BackendName), default="auto")
    flags.add_argument("--batch-size", type=int, default=4096)
    arguments = flags.parse_args()
    keep_freed_memory()
    speeds, on_gpu = {}, arguments.device == "cuda"
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        speeds[threads] = bandwidth(
            arguments.device, 2**16 if arguments.quick else 2**28 if on_gpu else 2**27
        )
        print(f"Bandwidth on {threads} thread(s): {speeds[threads] / 1e9:.1f} GB/s")
    result: dict[str, Any] = {"bandwidth": speeds[arguments.threads[0]]}
    for name in arguments.rule:
        cases = [
            case for width in arguments.widths for case in compare(name, width, arguments, speeds)
        ]
        harness.print_table(TITLES[name], sorted(cases, key=lambda case: -case["threads"]))
        means = {}
        for threads in speeds:
            ratios = [case["speedup"].median for case in cases if case["threads"] == threads]
            means[threads] = statistics.geometric_mean(ratios)
            print(
                f"{threads} thread(s): geometric mean {means[threads]:.2f}x, "
                f"worst {min(ratios):.2f}x"
            )
        result.setdefault("speedup", means[arguments.threads[0]])
        result[name] = {"speedup_by_threads": means, "cases": cases}
    if arguments.json:
        harness.print_json(result)


if __name__ == "__main__":
    main()
