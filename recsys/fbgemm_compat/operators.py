"""The FBGEMM operators that recsys and TorchRec's tensors call, as tensor operations.

Each has the arguments and results of FBGEMM's. Given the sizes that it can be told, none
makes the host wait for a GPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

Jagged = tuple[Tensor, Tensor, Tensor | None]
"""Lengths, values and weights."""


def complete_cumsum(t_in: Tensor) -> Tensor:
    """Offsets from lengths."""
    return pad(t_in.cumsum(-1, dtype=t_in.dtype), (1, 0))


def invert_permute(permute: Tensor) -> Tensor:
    """The permutation that undoes `permute`."""
    places = torch.arange(len(permute), dtype=permute.dtype, device=permute.device)
    return torch.empty_like(permute).scatter_(0, permute.long(), places)


def expand_into_jagged_permute(
    permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int
) -> Tensor:
    """A permutation of segments as one of their elements."""
    starts, sizes = input_offset.long()[permute], output_offset.long().diff()
    return _ranges(starts, sizes, output_size).to(input_offset.dtype)


def permute_features(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Jagged:
    """Take the features `permute` of [features, batch] lengths, with their values and weights."""
    sizes = lengths.sum(1)
    taken = sizes[permute]
    total = int(taken.sum()) if permuted_lengths_sum is None else permuted_lengths_sum
    source = _ranges((sizes.cumsum(0) - sizes)[permute], taken, total)
    if weights is not None:
        weights = weights.index_select(0, source)
    return lengths[permute], values.index_select(0, source), weights


def permute_bags(permute: Tensor, lengths: Tensor, *others: Any) -> Jagged:
    """`permute_features` for single bags."""
    lengths, values, weights = permute_features(permute, lengths.view(-1, 1), *others)
    return lengths.view(-1), values, weights


def block_bucketize(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    *others: Any,
) -> tuple[Tensor, Tensor, Tensor | None, None, Tensor | None]:
    """Deal each feature's ids into `my_size` blocks of rows, and count them from their block.

    With `sequence`, the last result says where each id went.
    """
    if bucketize_pos or others:
        raise NotImplementedError("These options need FBGEMM's compiled library.")
    bags, count = len(lengths), len(indices)
    bag = torch.repeat_interleave(lengths.long(), output_size=count)
    block = block_sizes[bag // max(1, bags // len(block_sizes))].clamp(min=1)
    # An id out of range is refused before it is sent. Until then it must only stay in the arrays.
    key = (indices // block).clamp(0, my_size - 1) * bags + bag
    order = key.argsort(stable=True)
    dealt = lengths.new_zeros(my_size * bags).index_add_(0, key, lengths.new_ones(count))
    places = invert_permute(order).to(indices.dtype) if sequence else None
    weights = None if weights is None else weights[order]
    return dealt, (indices % block)[order], weights, None, places


def permute_pooled_embs(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Reorder blocks of columns."""
    starts, widths = offset_dim_list[permute_list], inv_offset_dim_list.diff()
    return pooled_embs.index_select(1, _ranges(starts, widths, pooled_embs.shape[1]))


def jagged_to_padded_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    """[bags, length, ...]: each bag, cut or padded to the length."""
    if len(offsets) != 1:
        raise NotImplementedError("Several jagged dimensions need FBGEMM's compiled library.")
    places = offsets[0][:-1, None] + torch.arange(max_lengths[0], device=values.device)
    padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding_value)])
    return padded[places.where(places < offsets[0][1:, None], len(values))]


def _ranges(starts: Tensor, sizes: Tensor, total: int) -> Tensor:
    """Each `range(start, start + size)`, end to end."""
    shifts = (starts - (sizes.cumsum(0) - sizes)).repeat_interleave(sizes, output_size=total)
    return shifts.add_(torch.arange(total, device=sizes.device))


class Operator(NamedTuple):
    """One of FBGEMM's operators, as recsys supplies it."""

    function: Callable[..., Any]
    schema: str
    differentiable: bool = False


_OF_IDS = (
    "(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None,"
    " SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"
)
_OF_COLUMNS = (
    "(Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list,"
    " Tensor inv_offset_dim_list, Tensor inv_permute_list) -> Tensor"
)
OPERATORS = {
    "asynchronous_complete_cumsum": Operator(complete_cumsum, "(Tensor t_in) -> Tensor"),
    "invert_permute": Operator(invert_permute, "(Tensor permute) -> Tensor"),
    "expand_into_jagged_permute": Operator(
        expand_into_jagged_permute,
        "(Tensor permute, Tensor input_offset, Tensor output_offset, SymInt output_size) -> Tensor",
    ),
    "permute_2D_sparse_data": Operator(permute_features, _OF_IDS),
    "permute_1D_sparse_data": Operator(permute_bags, _OF_IDS),
    "block_bucketize_sparse_features": Operator(
        block_bucketize,
        "(Tensor lengths, Tensor indices, bool bucketize_pos, bool sequence, Tensor block_sizes,"
        " SymInt my_size, Tensor? weights=None) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    ),
    "permute_pooled_embs_auto_grad_split": Operator(permute_pooled_embs, _OF_COLUMNS, True),
    # A user's model reaches these through `KeyedTensor.regroup` and `to_padded_dense`.
    "permute_pooled_embs_auto_grad": Operator(permute_pooled_embs, _OF_COLUMNS, True),
    "jagged_to_padded_dense": Operator(
        jagged_to_padded_dense,
        "(Tensor values, Tensor[] offsets, SymInt[] max_lengths, float padding_value=0.) -> Tensor",
        True,
    ),
}
