"""Whole DLRM training, our loader included, beside stock TorchRec on batches ready in memory.

    python -m benchmarks.training [--ranks 1 2] [--widths 16 64] [--json]

It starts its own ranks. Peak memory is measured in ranks that hold our side alone.
"""

import argparse
import logging
import os
import resource
import socket
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchrec.datasets.utils import Batch as StockBatch

from benchmarks import harness
from benchmarks.dlrm import BOTTOM, IDS, TOP, OurTrainer, Size, prepare_log
from benchmarks.stock import StockTrainer
from recsys import comm

STEPS = 10
Measure = Callable[[Path, Size, int, argparse.Namespace], dict[str, Any]]


def same_start(ours: OurTrainer, stock: StockTrainer, width: int) -> None:
    """Give the stock model our first weights."""
    for name in IDS:
        whole = ours.tables.gather(name)
        for table in stock.local_table(name):
            table.copy_(whole)
    # We list the pairs of the interaction below the diagonal, and TorchRec above it.
    count = len(IDS) + 1
    low, high = torch.triu_indices(count, count, 1)
    order = torch.cat([torch.arange(width), width + high * (high - 1) // 2 + low])
    mine = [parameter for layer in ours.layers for parameter in layer.parameters()]
    for theirs, values in zip(stock.dense_parameters(), mine, strict=True):
        follows_interaction = values.shape[1:] == order.shape
        theirs.detach().copy_(values[:, order] if follows_interaction else values)


def check_same(ours: OurTrainer, stock: StockTrainer) -> None:
    name = IDS[comm.rank()]
    first = [ours.tables.gather(each) for each in IDS[: comm.world_size()]][comm.rank()]
    ours.train_steps(3)
    stock.train_steps(3)
    last = [ours.tables.gather(each) for each in IDS[: comm.world_size()]][comm.rank()]
    error = float((stock.local_table(name)[0].cpu() - last).norm() / (last - first).norm())
    if not error < 0.01:
        raise SystemExit(f"The two sides differ: their updates of {name} are {error:.1%} apart.")


def products_alone(ours: OurTrainer, rows: int, device: torch.device) -> Callable[[], None]:
    """The three matrix products that each layer needs in a step, by torch.mm."""
    products = []
    for layer in ours.layers:
        w = layer.weight.detach()
        x, y = (torch.randn(rows, n, device=device) for n in (w.shape[1], w.shape[0]))
        triples = [(x, w.T, y), (y.T, x, w), (y, w, x)][: 2 if layer is ours.layers[0] else 3]
        products += [(a, b, torch.empty_like(like)) for a, b, like in triples]

    def run() -> None:
        for a, b, out in products * STEPS:
            torch.mm(a, b, out=out)

    return run


def speed(data: Path, size: Size, width: int, arguments: argparse.Namespace) -> dict[str, Any]:
    # Both sides share the process, and so the allocator settings that our trainer makes.
    device = comm.start(arguments.device)
    ours = OurTrainer(data, size, width, device)
    batches = [StockBatch(b.numbers, b.ids, b.labels[:, 0]) for b in ours.loader]
    stock = StockTrainer(batches, size.rows, width, BOTTOM, TOP, device)
    same_start(ours, stock, width)
    check_same(ours, stock)
    sides = {
        "ours": lambda: ours.train_steps(STEPS),
        "stock": lambda: stock.train_steps(STEPS),
        "products": products_alone(ours, len(batches[0].labels), device),
    }
    seconds = harness.take_turns(sides, arguments.rounds, between=lambda: comm.gather_objects(None))
    times = {f"{name}_ms": harness.milliseconds(seconds[name], STEPS) for name in sides}
    rate = round(1000 * size.batch / times["ours_ms"])
    return times | {
        "rows_per_second": rate,
        "speedup": harness.ratio(seconds["stock"], seconds["ours"]),
    }


def memory(data: Path, size: Size, width: int, arguments: argparse.Namespace) -> dict[str, Any]:
    device = comm.start(arguments.device)
    ours = OurTrainer(data, size, width, device)
    ours.train_steps(size.batches)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    tables = sum(sum(shard.bytes.values()) for shard in ours.plan.shards) / 1e9
    total = sum(comm.gather_objects(peak)) / 1e9
    return {
        "tables_gb": tables,
        "peak_gb": total,
        "extra_gb_per_rank": (total - tables) / comm.world_size(),
    }


def _rank(rank: int, ranks: int, port: int, results: Any, measure: Measure, *args: Any) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    result = measure(*args)
    if rank == 0:
        results.put(result)
    comm.gather_objects(None)
    torch.distributed.destroy_process_group()


def on_ranks(ranks: int, measure: Measure, *args: Any) -> dict[str, Any]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_rank, (ranks, port, results, measure, *args), ranks)
    return results.get()


def main() -> None:
    flags = harness.parser(__doc__, rounds=7)
    flags.add_argument("--ranks", nargs="+", type=int, help="default: 1 and 2")
    flags.add_argument("--widths", nargs="+", type=int, default=[16, 64])
    flags.add_argument("--no-memory", action="store_true", help="measure speed alone")
    arguments = flags.parse_args()
    most = 2 if arguments.device == "cpu" else min(2, torch.cuda.device_count())
    cases = [
        (r, w) for r in arguments.ranks or range(1, max(1, most) + 1) for w in arguments.widths
    ]
    size = Size(500, 64, 5) if arguments.quick else Size()
    measures: dict[str, Measure] = {"speed": speed} | (
        {} if arguments.no_memory else {"memory": memory}
    )
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RECSYS_CACHE_DIR"] = folder
        data = prepare_log(size, Path(folder))
        for name, measure in measures.items():
            results[name] = [
                {"ranks": ranks, "width": width}
                | on_ranks(ranks, measure, data, size, width, arguments)
                for ranks, width in cases
            ]
            harness.print_table(f"DLRM training: {name}", results[name])
    speedup = statistics.geometric_mean(case["speedup"].median for case in results["speed"])
    print(f"Geometric mean of the speed-ups: {speedup:.2f}x")
    if arguments.json:
        harness.print_json({"speedup": speedup} | results)


if __name__ == "__main__":
    main()
