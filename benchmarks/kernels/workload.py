"""Tables, inputs and steps for the benchmarks of a single rank's lookup."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import draw_ids
from recsys.embedding import TableOptions
from recsys.embedding.backends.backend import Site
from recsys.embedding.bags import Bags
from recsys.embedding.init.policy import Region, blocks
from recsys.embedding.lookup import Lookup
from recsys.embedding.spec import ShardSpec

BATCH_SIZE = 4096


def make_lookup(
    tables: int, rows: int, width: int, options: TableOptions, device: str, directory: Path = Path()
) -> Lookup:
    regions = [Region(f"t{i}", (rows, width), range(rows), range(width)) for i in range(tables)]
    specs = [ShardSpec(region, options, device) for region in regions]
    return Lookup(specs, [1] * tables, Site(torch.device(device), directory=directory))


def make_batches(
    count: int, tables: int, rows: int, bag: int, skewed: bool, device: str, size: int = BATCH_SIZE
) -> list[Bags]:
    ids = draw_ids(count * tables * size * bag, rows, skewed, np.random.default_rng(0))
    lengths = torch.full((tables, size), bag, device=device)
    return [
        Bags.from_lengths(part, lengths) for part in torch.from_numpy(ids).to(device).chunk(count)
    ]


def make_grad(width: int, device: str, size: int = BATCH_SIZE) -> Tensor:
    return torch.randn(size, width, generator=torch.Generator().manual_seed(0)).to(device)


def stepping(
    forward: Callable[[Bags], Tensor],
    batches: Sequence[Bags],
    grad: Tensor,
    after: Callable[[], object] = lambda: None,
) -> Callable[[], None]:
    """A function that looks each batch up and runs backward."""

    def run() -> None:
        for bags in batches:
            forward(bags).backward(grad)
            after()

    return run


def check_same(lookup: Lookup, theirs: Sequence[Tensor]) -> None:
    for shard, weights in zip(lookup.shards, theirs, strict=True):
        apart = size = 0.0
        # In blocks, since catching a whole table up takes five times its memory.
        for start, stop in blocks(shard.rows, shard.cols, 2**20):
            ours = shard.read(start, stop)
            apart += float((ours - weights.detach()[start:stop]).square().sum())
            size += float(ours.square().sum())
        error = (apart / size) ** 0.5
        if not error < 1e-3:
            raise SystemExit(
                f"The two sides differ: {shard.table} has a relative error of {error:g}."
            )
