"""Saving and loading a 2 GB model, beside a plain write and read of the same bytes.

    python -m benchmarks.training.checkpoint [--gigabytes 2] [--directory DIR] [--json]

Both sides write with fsync, and read into the live tensors. It also runs under torchrun.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from recsys import distributed
from recsys.checkpoint.progress import Progress
from recsys.checkpoint.save import SaveBuffer
from recsys.checkpoint.state import restore
from recsys.checkpoint.store import CheckpointStore
from recsys.distributed import say
from recsys.embedding import TableOptions
from recsys.sharding import ShardedTables
from recsys.sharding.parallel import shard
from recsys.training.checkpoint_manager import snapshot
from recsys.training.dense import DenseOptimizer

TABLES, WIDTH = 8, 128


class Sides:
    def __init__(self, gigabytes: float, folder: Path) -> None:
        rows = int(gigabytes * 1e9 / (TABLES * WIDTH * 4))
        configs = [
            EmbeddingBagConfig(rows, WIDTH, name=f"t{i}", feature_names=[f"t{i}"])
            for i in range(TABLES)
        ]
        collection = EmbeddingBagCollection(configs, device=torch.device("meta"))
        model = torch.nn.Sequential(collection, torch.nn.Linear(WIDTH, WIDTH))
        self.tables = ShardedTables(shard(model, TableOptions()))
        self.dense = DenseOptimizer(self.tables.dense_parameters(), torch.optim.Adam, None)
        self.tensors = [piece.tensor for piece in self.tables.pieces()]
        self.folder, self.store = folder, CheckpointStore(folder)
        self.plain = folder / f"plain-{distributed.rank()}.bin"

    def save(self) -> None:
        self.begin(SaveBuffer(0))()

    def begin(self, buffer: SaveBuffer) -> Callable[[], None]:
        return self.store.begin(
            *snapshot(self.tables, self.dense), Progress(step=1), {}, None, buffer
        )

    def pauses(self, repeats: int) -> list[float]:
        """For how long training would stand still, with room for a whole copy."""
        buffer, found = SaveBuffer(2**20), []
        for _ in range(1 + repeats):
            self.remove_files()
            finishes: list[Callable[[], None]] = []
            found.append(seconds(lambda: finishes.append(self.begin(buffer))))  # noqa: B023
            finishes[0]()
        return found

    def load(self) -> None:
        restore(self.store.open(1), self.tables)

    def write(self) -> None:
        with self.plain.open("wb") as file:
            for tensor in self.tensors:
                file.write(tensor.cpu().numpy().data)
            file.flush()
            os.fsync(file.fileno())

    def read(self) -> None:
        with self.plain.open("rb") as file:
            for tensor in self.tensors:
                host = tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
                file.readinto(host.numpy().data)
                if host is not tensor:
                    tensor.copy_(host)

    def remove_files(self) -> None:
        self.plain.unlink(missing_ok=True)
        distributed.on_rank_zero(lambda: shutil.rmtree(self.store.path, ignore_errors=True))
        os.sync()

    def drop_from_cache(self) -> None:
        for path in self.folder.rglob("*.bin"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def check(self) -> None:
        sums = [tensor.sum().item() for tensor in self.tensors]
        for back in (self.read, self.load):
            for tensor in self.tensors:
                tensor.fill_(1)
            back()
            assert [tensor.sum().item() for tensor in self.tensors] == sums, "the bytes differ"


def seconds(work: Callable[[], None]) -> float:
    distributed.gather_objects(None)
    began = time.perf_counter()
    work()
    return max(distributed.gather_objects(time.perf_counter() - began))


def extra_bytes(work: Callable[[], None]) -> int:
    """The rise of resident memory over all ranks, sampled every millisecond."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return sum(distributed.gather_objects(max(sizes) - sizes[0]))


def measure(sides: Sides, repeats: int) -> dict[str, dict[str, float]]:
    size = sum(distributed.gather_objects(sum(tensor.nbytes for tensor in sides.tensors)))
    saving, loading = extra_bytes(sides.save) / size, extra_bytes(sides.load) / size
    sides.write()
    sides.check()
    cases = {
        "save": (sides.remove_files, sides.save, sides.write, saving),
        "load, from the disk": (sides.drop_from_cache, sides.load, sides.read, loading),
        "load, from the page cache": (lambda: None, sides.load, sides.read, loading),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for repeat in range(repeats):
        for name, (prepare, ours, plain, _) in cases.items():
            prepare()
            taken = {side: seconds(side) for side in (ours, plain)[:: -1 if repeat % 2 else 1]}
            times[name].append((taken[ours], taken[plain]))
    results = {}
    for name, pairs in times.items():
        ratios = [ours / plain for ours, plain in pairs]
        results[name] = {
            "gigabytes": size / 1e9,
            "seconds": statistics.median(pair[0] for pair in pairs),
            "plain_seconds": statistics.median(pair[1] for pair in pairs),
            "ratio": statistics.median(ratios),
            "lowest_ratio": min(ratios),
            "highest_ratio": max(ratios),
            "extra_memory": cases[name][3],
        }
    first, *later = sides.pauses(repeats)
    results["save"] |= {"first_pause": first, "pause": statistics.median(later)}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--directory", type=Path, help="on the disk to measure; default: TMPDIR")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    distributed.start(arguments.device)
    folder = Path(distributed.on_rank_zero(lambda: tempfile.mkdtemp(dir=arguments.directory)))
    try:
        results = measure(Sides(arguments.gigabytes, folder), arguments.repeats)
    finally:
        if distributed.rank() == 0:
            shutil.rmtree(folder)
    size = f"{results['save']['gigabytes']:.2f} GB"
    say(f"{size:<26} {'ours':>8} {'plain':>8}  {'ratio (range)':<20} extra memory")
    for name, r in results.items():
        ratio = f"{r['ratio']:.2f} ({r['lowest_ratio']:.2f} to {r['highest_ratio']:.2f})"
        times = f"{r['seconds']:6.2f} s {r['plain_seconds']:6.2f} s"
        say(f"{name:<26} {times}  {ratio:<20} {r['extra_memory']:.1%}")
    pause, first = (results["save"][key] for key in ("pause", "first_pause"))
    say(f"With room for a copy, training pauses for {pause:.2f} s; the first time, {first:.2f} s")
    if arguments.json:
        say(json.dumps(results))


if __name__ == "__main__":
    main()
