"""Sorting a batch's ids by shard and row, stably, so that each row's uses form a run.

One sort serves tables of any widths. It needs only the ids, so it can run a step ahead.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys.embedding.backends.triton.launching import launch, tile_for
from recsys.embedding.backends.triton.records import last_at_most
from recsys.embedding.bags import Bags
from recsys.embedding.transfer import upload

# A feature's record. Its gradient is column `COLUMN` of `COLUMNS`, or unpooled begins at `FIRST`.
START, FIRST, BASE, ROWS, COLUMN, COLUMNS, PITCH = map(tl.constexpr, range(7))


class Span(NamedTuple):
    """The consecutive features of one backend."""

    shards: np.ndarray
    """[features, 2]: the rows before each one's shard, and that shard's own."""
    rows: int
    width: int


class Uses(NamedTuple):
    """A backend's ids in sorted order."""

    keys: Tensor
    """The row of each, counted over all shards."""
    runs: Tensor
    """Where each run begins, and then the number of ids."""
    sources: Tensor
    """Each one's row of the gradient."""
    weights: Tensor | None


def sort_uses(
    bags: Bags, weights: Tensor | None, spans: Sequence[Span], pooled: bool
) -> list[Uses]:
    """For each of the `spans` into which the features of `bags` fall."""
    cuts = list(pairwise(accumulate((len(it.shards) for it in spans), initial=0)))
    table = np.empty((cuts[-1][1], PITCH.value), np.int64)
    table[:, START], table[:, [BASE.value, ROWS.value]] = (
        bags.starts[:-1],
        np.vstack([it.shards for it in spans]),
    )
    for first, stop in cuts:
        own = table[first:stop]
        own[:, FIRST], own[:, COLUMN], own[:, COLUMNS] = (
            bags.starts[first],
            range(len(own)),
            len(own),
        )
    ids, count = bags.ids.long().contiguous(), len(bags.ids)
    # Narrow keys halve the passes of the radix sort.
    keys = torch.empty_like(ids, dtype=torch.int32 if spans[-1].shards[-1].sum() < 2**31 else None)
    sources = torch.empty_like(ids, dtype=torch.int32)
    offsets = bags.offsets.long().contiguous() if pooled else None
    features = upload(torch.from_numpy(table), ids.device), len(table)
    launch(list_uses, count, None, *features, ids, offsets, keys, sources, count, bags.batch_size)
    keys, order = keys.sort(stable=True)
    in_order = torch.empty_like(sources), None if weights is None else torch.empty_like(weights)
    begins = torch.empty_like(ids, dtype=torch.int8)
    launch(follow_order, count, None, keys, order, sources, weights, *in_order, begins, count)
    (sources, weights), found = in_order, []
    for (first, stop), span in zip(cuts, spans, strict=True):
        its = slice(bags.starts[first], bags.starts[stop])  # Sorting moves no id out of its span.
        count = its.stop - its.start
        room = min(count, span.rows) + tile_for(span.width)
        runs = begins[its].nonzero_static(size=room, fill_value=count)
        found.append(Uses(keys[its], runs, sources[its], None if weights is None else weights[its]))
    return found


@triton.jit(do_not_specialize=["feature_count", "ids", "offsets", "count", "batch_size"])
def list_uses(
    features: tl.tensor,
    feature_count: int,
    ids: tl.tensor,
    offsets: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    count: int,
    batch_size: int,
    tile: tl.constexpr,
) -> None:
    """For each id: its row among those of all shards, and its row of the gradient."""
    at = tl.program_id(0) * tile + tl.arange(0, tile)
    live = at < count
    number = last_at_most(features + START, PITCH, feature_count, at)
    feature = features + number * PITCH
    # The lookup refuses bad ids. This keeps the others' memory safe whatever the caller did.
    row = tl.maximum(tl.minimum(tl.load(ids + at, live, 0), tl.load(feature + ROWS) - 1), 0)
    tl.store(keys + at, tl.load(feature + BASE) + row, live)
    if offsets is None:
        source = at - tl.load(feature + FIRST)
    else:
        bag = last_at_most(offsets + number * batch_size, 1, batch_size, at)
        source = bag * tl.load(feature + COLUMNS) + tl.load(feature + COLUMN)
    tl.store(sources + at, source, live)


@triton.jit(do_not_specialize=["weights", "count"])
def follow_order(
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    sorted_sources: tl.tensor,
    sorted_weights: tl.tensor,
    begins_run: tl.tensor,
    count: int,
    tile: tl.constexpr,
) -> None:
    """The kernel that puts sources and weights in sorted order, and marks each run's start."""
    at = tl.program_id(0) * tile + tl.arange(0, tile)
    live = at < count
    before = tl.load(keys + at - 1, live & (at > 0), -1)
    tl.store(begins_run + at, tl.load(keys + at, live, 0) != before, live)
    origin = tl.load(order + at, live, 0)
    tl.store(sorted_sources + at, tl.load(sources + origin), live)
    if weights is not None:
        tl.store(sorted_weights + at, tl.load(weights + origin), live)
