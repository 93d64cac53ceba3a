"""What a lookup backend is."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recsys.embedding.allocation import allocate
from recsys.embedding.backends.touched import Touched, find_touched
from recsys.embedding.backends.touched import out_of_range as out_of_range
from recsys.embedding.bags import Bags
from recsys.embedding.idle import IdleRows
from recsys.embedding.shard import Shard
from recsys.embedding.spec import ShardSpec


@dataclass(frozen=True)
class Site:
    """What all shards of a rank share."""

    device: torch.device
    seed: int = 0
    directory: Path = Path()
    """The default folder of the `disk` place."""
    blank: bool = False
    """Make no initial weights: the caller loads each shard, or calls its `initialise`."""
    agree: Callable[[bool], bool] = bool
    """Whether a kernel passed its trial on each rank that holds these shards, given our result."""

    def folder(self, spec: ShardSpec) -> Path:
        return Path(spec.options.placement.directory or self.directory).expanduser()


class Backend(ABC):
    """Several shards, looked up in one call. Each serves a run of consecutive features.

    Pooled, the output is [batch, all features' widths]: each bag's weighted sum. Unpooled, it is
    [ids, width].
    """

    sorts_ahead = False
    """Whether `update` takes `Bags.uses`."""

    def __init__(
        self, specs: Sequence[ShardSpec], feature_counts: Sequence[int], pooled: bool, site: Site
    ) -> None:
        self.pooled = pooled
        self.device = site.device
        self.first_features = [0, *accumulate(feature_counts)]
        self.shard_of_feature = [s for s, count in enumerate(feature_counts) for _ in range(count)]
        self.columns = [0, *accumulate(specs[s].shape[1] for s in self.shard_of_feature)]
        self.width = self.columns[-1] if pooled else specs[0].shape[1]
        self.shards = [
            Shard(spec, arrays, site.device, site.seed)
            for spec, arrays in zip(specs, self._allocate(specs, site), strict=True)
        ]
        self.can_halt = all(shard.rule is None for shard in self.shards)
        """Whether `update` obeys `halted`, with no wait for a GPU."""
        self.halted = torch.zeros((), device=site.device)
        """Once it isn't 0, updates change nothing."""
        reached = [0] * len(self.shard_of_feature)
        for feature, shard in zip(self.first_features, self.shards, strict=False):
            if shard.rule is not None and shard.rule.reach == "all":
                reached[feature] += shard.rows
        self.idle = IdleRows(reached, pooled)
        # A step has its own bags, and under `reach=all` those with the idle rows too.
        self._touched: deque[tuple[Bags, Touched]] = deque(maxlen=1 + any(reached))

    def prepare(self, bags: Bags, training: bool) -> bool:
        """Start sending the host what it needs to know. True if `forward` can't do without it."""
        return False

    def check(self, bags: Bags) -> None:  # noqa: B027
        """Raise if `forward` let an id that is out of range pass, so as not to wait for a GPU."""

    def number_rows_from(self, first: int) -> None:  # noqa: B027
        """Count `first` rows before these shards', so that several backends can share a sort."""

    def sort(self, bags: Bags, backends: Sequence["Backend"]) -> list[Any]:
        """The `uses` of each of `backends`, which all sort ahead, and between them serve `bags`."""
        raise NotImplementedError

    @abstractmethod
    def forward(self, bags: Bags, training: bool) -> Tensor:
        """The looked-up vectors, with no autograd history."""

    @abstractmethod
    def update(self, bags: Bags, grad: Tensor) -> None:
        """Apply each shard's rule once to every row in `bags`; `grad` is shaped like the output."""

    def _allocate(self, specs: Sequence[ShardSpec], site: Site) -> list[dict[str, Tensor]]:
        return [
            {
                name: allocate(array, site.device, site.folder(spec))
                for name, array in spec.arrays().items()
            }
            for spec in specs
        ]

    def note_written(self, bags: Bags) -> None:
        """Flag the rows of an update, in the shards that keep track."""
        for shard, (first, stop) in zip(self.shards, pairwise(self.first_features), strict=True):
            if shard.written is not None and shard.rule is not None:
                ids = bags.ids[bags.starts[first] : bags.starts[stop]]
                shard.written.index_fill_(0, ids.long(), True)

    def features_of(self, index: int) -> range:
        return range(self.first_features[index], self.first_features[index + 1])

    def touched(self, bags: Bags) -> Touched:
        """Kept for the latest bags, so that backward finds what forward began."""
        for seen, touched in self._touched:
            if seen is bags:
                return touched
        bounds = [bags.starts[f] for f in self.first_features]
        self._touched.append((bags, find_touched(self.shards, bags.ids, bounds, bags.checked)))
        return self._touched[-1][1]

    def summed_gradients(self, shards: range, bags: Bags, grad: Tensor) -> Tensor:
        """For the distinct rows of these equally wide shards in turn, the sum over all uses."""
        count, positions = self.touched(bags).positions(shards)
        first, stop = self.first_features[shards.start], self.first_features[shards.stop]
        ids, width = slice(bags.starts[first], bags.starts[stop]), self.shards[shards.start].cols
        if self.pooled:
            size, columns = bags.batch_size, grad[:, self.columns[first] : self.columns[stop]]
            by_bag = columns.unflatten(1, (stop - first, width)).transpose(0, 1).flatten(0, 1)
            lengths = bags.offsets[first * size : stop * size + 1].diff()
            each = by_bag.repeat_interleave(lengths, 0, output_size=len(positions))
            if bags.weights is not None:
                each *= bags.weights[ids, None]
        else:
            each = grad[ids]
        total = grad.new_zeros(count, width)
        # Each is the one with a fixed order of summing on its device; replicas depend on that.
        if total.is_cpu:
            return total.index_add_(0, positions, each)
        return total.index_put_((positions,), each, accumulate=True)

    def forward_with_tensors(self, bags: Bags, training: bool) -> Tensor:
        """`forward` from tensor operations alone. Only distinct rows cross to the device."""
        outputs, touched = [], self.touched(bags)
        for index, shard in enumerate(self.shards):
            rows, positions = touched.to_read(index)
            vectors = shard.present(rows, training=training)
            if not self.pooled:
                outputs.append(vectors[positions])
                continue
            for f, places in self._by_feature(index, bags, positions):
                one = bags.features(f, f + 1)
                outputs.append(
                    torch.nn.functional.embedding_bag(
                        places,
                        vectors,
                        one.offsets,
                        mode="sum",
                        per_sample_weights=one.weights,
                        include_last_offset=True,
                    )
                )
        if not training:
            touched.check()
        return torch.cat(outputs, dim=1 if self.pooled else 0)

    def prepare_to_read(self, bags: Bags) -> bool:
        """`prepare` for a `forward` that reads rows with tensor operations."""
        needed = any(shard.reads_from_host for shard in self.shards)
        if needed:
            self.touched(bags).start_search()
        return needed

    def _by_feature(self, index: int, bags: Bags, positions: Tensor) -> list[tuple[int, Tensor]]:
        features = self.features_of(index)
        sizes = [bags.starts[f + 1] - bags.starts[f] for f in features]
        return list(zip(features, positions.split(sizes), strict=True))
