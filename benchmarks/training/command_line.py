"""Training as `torchrun train.py` runs it, beside stock TorchRec on batches ready in memory.

    python -m benchmarks.training.command_line [--models dlrm] [--ranks 1 2] [--widths 16 64]
        [--json]

The sides are launched in turn. Our speed is the one in the run's `metrics.jsonl`, after its first
line. The stock side first shows that it computes the same as ours.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.training.recsys_trainer import IDS, NUMBERS, Case, Size
from benchmarks.training.throughput import (
    both_sides,
    case_flags,
    mean_speedups,
    measure_cases,
    on_ranks,
)
from recsys.runs.record import read_metrics_log

_TRAIN = Path(__file__).parents[2] / "train.py"


def our_step(size: Size, case: Case, arguments: argparse.Namespace) -> float:
    """Seconds."""
    features = ",".join(f"{name}:{{hash_rows:{size.rows}}}" for name in IDS)
    settings = [
        *("data=file", f"data.path={arguments.log}", "data.label=label"),
        *(f"data.numbers=[{','.join(NUMBERS)}]", f"data.features={{{features}}}"),
        *("data.valid_fraction=0", "data.test_fraction=0", f"device={arguments.device}"),
        *(f"model={case.group}", f"embedding_dim={case.width}"),
        *(f"model.{key}={json.dumps(value)}" for key, value in case.arguments.items()),
        *(f"trainer.batch_size={size.batch}", f"trainer.precision={case.precision}"),
        *("optimizer.lr=0.05", "optimizer.eps=1e-8", "dense_optimizer.lr=1e-3"),
        *("trainer.epochs=1", f"trainer.log_every={-(-size.batches // 4)}"),
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    with tempfile.TemporaryDirectory() as run:
        command = [*launcher, f"--nproc-per-node={case.ranks}", _TRAIN, *settings, f"run_dir={run}"]
        ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if ended.returncode:
            raise SystemExit(ended.stderr)
        lines = read_metrics_log(Path(run))[1:]
    return size.batch / statistics.median(line["train"]["rows_per_second"] for line in lines)


def stock_step(data: Path, size: Size, case: Case, device: str) -> dict[str, Any]:
    _, stock = both_sides(data, size, case, device)
    steps = -(-size.batches // 8)
    turns = harness.take_turns({"stock": lambda: stock.train_steps(steps)}, 3)["stock"]
    return {"seconds": statistics.median(turns) / steps}


def speed(data: Path, size: Size, case: Case, arguments: argparse.Namespace) -> dict[str, Any]:
    ours, stock = [], []
    for _ in range(arguments.rounds):
        ours.append(our_step(size, case, arguments))
        found = on_ranks(case.ranks, stock_step, data, size, case, arguments.device)
        stock.append(found["seconds"])
    return {
        "ours_ms": harness.milliseconds(ours, 1),
        "stock_ms": harness.milliseconds(stock, 1),
        "speedup": harness.ratio(stock, ours),
    }


def main() -> None:
    arguments = case_flags(__doc__, rounds=3).parse_args()
    results = measure_cases(arguments, {"from the command line": speed})
    means = mean_speedups(*results.values())
    if arguments.json:
        harness.print_json({"speedup": means[arguments.models[0]], "by_model": means} | results)


if __name__ == "__main__":
    main()
