"""Whole training, our loader included, beside stock TorchRec on batches ready in memory.

    python -m benchmarks.training.throughput [--models dlrm] [--ranks 1 2] [--precision bf16]
        [--json]

It starts its own ranks. Peak memory is measured in ranks that hold our side alone.
"""

import argparse
import itertools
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
from benchmarks.training.recsys_trainer import IDS, MODELS, Case, OurTrainer, Size, prepare_log
from benchmarks.training.torchrec_models import as_stock
from benchmarks.training.torchrec_trainer import StockTrainer
from recsys import distributed

STEPS = 10
Measure = Callable[[Path, Size, Case, argparse.Namespace], dict[str, Any]]


def same_start(ours: OurTrainer, stock: StockTrainer, case: Case) -> None:
    """Give the stock model our initial weights."""
    for name in IDS:
        whole = ours.tables.gather(name)
        for table in stock.local_table(name):
            table.copy_(whole)
    for theirs, values in zip(stock.dense_parameters(), as_stock(case, ours.layers), strict=True):
        theirs.detach().copy_(values)


def check_same(ours: OurTrainer, stock: StockTrainer, case: Case) -> None:
    name = IDS[distributed.rank()]
    first = [ours.tables.gather(each) for each in IDS[: distributed.world_size()]][
        distributed.rank()
    ]
    ours.train_steps(3)
    stock.train_steps(3)
    last = [ours.tables.gather(each) for each in IDS[: distributed.world_size()]][
        distributed.rank()
    ]
    error = float((stock.local_table(name)[0].cpu() - last).norm() / (last - first).norm())
    # Under bf16 the sides round in different places, and Adam's first steps magnify that.
    if not error < (0.01 if case.precision == "fp32" else 0.2):
        raise SystemExit(f"The two sides differ: their updates of {name} are {error:.1%} apart.")


def both_sides(data: Path, size: Size, case: Case, device: str) -> tuple[OurTrainer, StockTrainer]:
    """They share the process, and so the allocator settings that our trainer makes."""
    place = distributed.start(device)
    ours = OurTrainer(data, size, case, place)
    batches = [StockBatch(b.numbers, b.ids, b.labels[:, 0]) for b in ours.loader]
    stock = StockTrainer(batches, size.rows, case, place)
    same_start(ours, stock, case)
    check_same(ours, stock, case)
    return ours, stock


def speed(data: Path, size: Size, case: Case, arguments: argparse.Namespace) -> dict[str, Any]:
    ours, stock = both_sides(data, size, case, arguments.device)
    sides = {"ours": lambda: ours.train_steps(STEPS), "stock": lambda: stock.train_steps(STEPS)}
    seconds = harness.take_turns(
        sides, arguments.rounds, between=lambda: distributed.gather_objects(None)
    )
    times = {f"{name}_ms": harness.milliseconds(seconds[name], STEPS) for name in sides}
    rate = round(1000 * size.batch / times["ours_ms"])
    return times | {
        "rows_per_second": rate,
        "speedup": harness.ratio(seconds["stock"], seconds["ours"]),
    }


def memory(data: Path, size: Size, case: Case, arguments: argparse.Namespace) -> dict[str, Any]:
    device = distributed.start(arguments.device)
    ours = OurTrainer(data, size, case, device)
    ours.train_steps(size.batches)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    tables = sum(sum(shard.bytes.values()) for shard in ours.plan.shards) / 1e9
    total = sum(distributed.gather_objects(peak)) / 1e9
    return {
        "tables_gb": tables,
        "peak_gb": total,
        "extra_gb_per_rank": (total - tables) / distributed.world_size(),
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
    distributed.gather_objects(None)
    torch.distributed.destroy_process_group()
    os._exit(0)  # gloo's threads can abort a process whose interpreter shuts down under them.


def on_ranks(ranks: int, measure: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_rank, (ranks, port, results, measure, *args), ranks)
    return results.get()


def case_flags(description: str | None, rounds: int) -> argparse.ArgumentParser:
    flags = harness.parser(description, rounds)
    flags.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    flags.add_argument("--ranks", nargs="+", type=int, help="default: 1 and 2")
    flags.add_argument("--widths", nargs="+", type=int, default=[16, 64])
    flags.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    return flags


def measure_cases(
    arguments: argparse.Namespace, measures: dict[str, Callable[..., dict[str, Any]]]
) -> dict[str, list[dict[str, Any]]]:
    """Each of `measures` takes the prepared log, its size, a case, and the flags with `log`."""
    most = 2 if arguments.device == "cpu" else max(1, min(2, torch.cuda.device_count()))
    axes = arguments.models, arguments.ranks or range(1, most + 1), arguments.widths
    cases = [Case(*case) for case in itertools.product(*axes, [arguments.precision])]
    size, results = Size(500, 64, 5) if arguments.quick else Size(), {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RECSYS_CACHE_DIR"] = folder
        arguments.log = Path(folder) / "log.parquet"
        data = prepare_log(size, arguments.log)
        for name, measure in measures.items():
            results[name] = [vars(case) | measure(data, size, case, arguments) for case in cases]
            harness.print_table(f"Training: {name}", results[name])
    return results


def in_its_ranks(measure: Measure) -> Measure:
    return lambda data, size, case, flags: on_ranks(case.ranks, measure, data, size, case, flags)


def mean_speedups(rows: list[dict[str, Any]]) -> dict[str, float]:
    means = {}
    for model, cases in itertools.groupby(rows, lambda row: row["model"]):
        means[model] = statistics.geometric_mean(case["speedup"].median for case in cases)
        print(f"{model}: the geometric mean of the speed-ups is {means[model]:.2f}x")
    return means


def main() -> None:
    flags = case_flags(__doc__, rounds=7)
    flags.add_argument("--no-memory", action="store_true", help="measure speed alone")
    arguments = flags.parse_args()
    measures = {"speed": speed} | ({} if arguments.no_memory else {"memory": memory})
    results = measure_cases(arguments, {name: in_its_ranks(it) for name, it in measures.items()})
    means = mean_speedups(results["speed"])
    if arguments.json:
        harness.print_json({"speedup": means[arguments.models[0]], "by_model": means} | results)


if __name__ == "__main__":
    main()
