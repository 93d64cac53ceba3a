"""Sends each feature's ids to the ranks that hold its table.

The host must know how many ids arrive before it can ask for them. So the counts travel first, and
on a GPU they are copied to the host in the background: a step that announces the next batch before
it reads its loss finds them there, or about to arrive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec import KeyedJaggedTensor

from recsys.embedding.transfer import Readback
from recsys.sharding.torchrec_compat import InputDistLayout, regrouping


@dataclass(frozen=True)
class InputDistContext:
    """An exchange of ids in flight, with what is needed to return their vectors."""

    wait: Callable[[], KeyedJaggedTensor]
    batch_sizes: list[int]
    sent: list[int]
    received: list[int]
    """Rows, ids to and ids from each rank."""
    regrouping: Tensor | None = None
    """Turns what arrives rank by rank into feature by feature."""
    places: Tensor | None = None
    """Where each id went when they were bucketized."""


def keep(ids: KeyedJaggedTensor) -> Callable[[], InputDistContext]:
    """`InputDist.announce` for ids whose tables are all on this rank."""
    count = [len(ids.values())]
    return lambda: InputDistContext(lambda: ids, [ids.stride()], count, count)


class InputDist:
    """Rank r gets the next `layout.splits[r]` features, or (bucket, feature) pairs.

    `layout.nodes` above 1 orders the batches that arrive by local rank first, as the way back needs
    for tables that are split within a node. All ranks must call.
    """

    def __init__(
        self,
        group: Any,
        features: Sequence[str],
        layout: InputDistLayout,
        pooled: bool,
        device: torch.device,
    ) -> None:
        self._group, self._layout, self._pooled = group, layout, pooled
        self._splits = splits = list(layout.splits)
        self._spans = list(pairwise([0, *accumulate(splits)]))
        order = None if layout.order is None else layout.order.tolist()
        parts = range(*self._spans[group.rank()])
        self._keys = [features[(order[i] if order else i) % len(features)] for i in parts]
        # A rank hears its features' counts, and then the batch size, which lies past all counts.
        told = [i for span in self._spans for i in (*range(*span), sum(splits))]
        self._told = torch.tensor(told, device=device)
        self._regrouping_of = partial(
            regrouping, len(self._keys), len(splits), layout.nodes, device
        )
        self._even_regrouping = self._regrouping_of(None)

    def announce(self, ids: KeyedJaggedTensor) -> Callable[[], InputDistContext]:
        """Send the counts. The result waits for them, and then sends the ids."""
        size, ranks, heard_of_each = ids.stride(), len(self._splits), len(self._keys) + 1
        lengths, values, weights, places = self._deal(ids)
        counts = torch.nn.functional.pad(lengths.sum(1), (0, 1), value=size)
        heard = counts.new_empty(ranks * heard_of_each)
        work = self._start(
            heard, counts[self._told], [heard_of_each] * ranks, [n + 1 for n in self._splits]
        )
        readback = None
        if heard.is_cuda:
            work.wait()  # Holds up the stream, and not the host.
            readback = Readback(torch.cat([counts, heard]))

        def send() -> InputDistContext:
            if readback is None:
                work.wait()
            both = readback.result() if readback else torch.cat([counts, heard])
            mine, theirs = both[: len(counts)].tolist(), both[len(counts) :].view(ranks, -1)
            sent = [sum(mine[start:stop]) for start, stop in self._spans]
            return self._send(lengths, values, weights, places, sent, theirs)

        return send

    def _deal(self, ids: KeyedJaggedTensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """[features or pairs, batch] lengths, the ids and weights in that order, and `places`."""
        lengths, values, weights = ids.lengths(), ids.values(), ids.weights_or_none()
        shape, layout = (sum(self._splits), ids.stride()), self._layout
        if layout.block_sizes is None:
            return lengths.view(shape), values, weights, None
        lengths, values, weights, _, places = torch.ops.fbgemm.block_bucketize_sparse_features(
            lengths.view(-1),
            values,
            bucketize_pos=False,
            sequence=not self._pooled,
            block_sizes=layout.block_sizes.to(values.dtype),
            my_size=shape[0] // len(ids.keys()),
            weights=weights,
        )
        if layout.order is not None:
            lengths, values, weights = torch.ops.fbgemm.permute_2D_sparse_data(
                layout.order, lengths.view(shape), values, weights, len(values)
            )
        return lengths.view(shape), values, weights, places

    def _send(
        self,
        lengths: Tensor,
        values: Tensor,
        weights: Tensor | None,
        places: Tensor | None,
        sent: list[int],
        heard: Tensor,
    ) -> InputDistContext:
        """`heard` is on the host: [ranks, this rank's features and then the batch size]."""
        counts, sizes = heard[:, :-1], heard[:, -1].tolist()
        received, features = counts.sum(1).tolist(), len(self._keys)
        bags = [features * n for n in sizes], [n * lengths.shape[1] for n in self._splits]
        leaving = [(lengths.view(-1), *bags), (values, received, sent)]
        leaving += [] if weights is None else [(weights, received, sent)]
        arriving = [tensor.new_empty(sum(inward)) for tensor, inward, _ in leaving]
        works = [self._start(new, *each) for new, each in zip(arriving, leaving, strict=True)]
        even = len(set(sizes)) == 1
        order = self._even_regrouping if even else self._regrouping_of(sizes)

        def wait() -> KeyedJaggedTensor:
            for work in works:
                work.wait()
            lengths, values, weights = arriving[0], arriving[1], next(iter(arriving[2:]), None)
            if len(lengths):
                ops, grid = torch.ops.fbgemm, (-1, sizes[0]) if even else (-1,)
                permute = ops.permute_2D_sparse_data if even else ops.permute_1D_sparse_data
                lengths, values, weights = permute(
                    order, lengths.view(grid), values, weights, sum(received)
                )
            return KeyedJaggedTensor(
                self._keys,
                values,
                weights,
                lengths.view(-1),
                stride=sum(sizes),
                length_per_key=counts.sum(0).tolist(),
            )

        return InputDistContext(wait, sizes, sent, received, order, places)

    def _start(self, to: Tensor, tensor: Tensor, inward: list[int], outward: list[int]) -> Any:
        return dist.all_to_all_single(to, tensor, inward, outward, self._group, async_op=True)
