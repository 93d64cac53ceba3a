"""Our operators give what FBGEMM's CPU kernels give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recsys.fbgemm_compat.operators import OPERATORS
from tests.support.lookups import skip_without_fbgemm

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def _arguments(name, generator, features, batch, dtype, weighted):
    def below(limit, *shape):
        return torch.randint(limit, shape, generator=generator)

    def offsets(lengths):
        return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))

    lengths = below(4, features, batch).to(dtype)
    flat, count = lengths.flatten(), int(lengths.sum())
    weights = torch.rand(count, generator=generator) if weighted else None
    order = torch.randperm(features, generator=generator)
    if name == "asynchronous_complete_cumsum":
        return (flat,)
    if name == "invert_permute":
        return (order.int(),)
    if name == "expand_into_jagged_permute":
        sizes = lengths.sum(1)
        return order.int(), offsets(sizes).int(), offsets(sizes[order]).int(), count
    if name == "permute_2D_sparse_data":  # `KeyedJaggedTensor.permute` may repeat and drop keys.
        chosen = below(features, features + 1).int()
        total = int(lengths[chosen].sum()) if weighted else None
        return chosen, lengths, torch.rand(count, generator=generator), weights, total
    if name == "permute_1D_sparse_data":
        bags = torch.randperm(len(flat), generator=generator).int()
        return bags, flat, below(99, count), weights, count
    if name == "block_bucketize_sparse_features":
        blocks, ranks = 1 + below(9, features), 1 + int(below(4, 1))
        ids = below(2**30, count) % (blocks * ranks).repeat_interleave(lengths.sum(1))
        return flat, ids, False, bool(batch % 2), blocks, ranks, weights
    if name == "jagged_to_padded_dense":
        values = torch.rand(count, *[3] * weighted, generator=generator)
        return values.requires_grad_(), [offsets(flat)], [batch], -1.0
    assert name.startswith("permute_pooled_embs")
    widths = 1 + below(5, features)
    pooled = torch.rand(batch, int(widths.sum()), generator=generator).requires_grad_()
    return pooled, offsets(widths), order, offsets(widths[order]), order.argsort()


def _results(function, arguments):
    found = function(*arguments)
    if isinstance(found, torch.Tensor) and found.requires_grad:
        direction = torch.arange(found.numel(), device=found.device).view(found.shape).float()
        return found, *torch.autograd.grad(found, arguments[0], direction)
    return found


def _on(device, value):
    if isinstance(value, list):
        return [_on(device, each) for each in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPERATORS)
@given(
    seed=st.integers(0, 2**32),
    features=st.integers(1, 5),
    batch=st.integers(1, 6),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    weighted=st.booleans(),
)
def test_an_operator_equals_fbgemms(name, device, seed, features, batch, dtype, weighted):
    skip_without_fbgemm("cpu")
    generator = torch.Generator().manual_seed(seed)
    arguments = _arguments(name, generator, features, batch, dtype, weighted)
    ours = _results(OPERATORS[name].function, _on(device, list(arguments)))
    theirs = _results(getattr(torch.ops.fbgemm, name), arguments)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def test_an_id_out_of_range_stays_within_the_buckets():
    ids, lengths = torch.tensor([-7, 2**40, 3]), torch.tensor([3])
    bucketize = OPERATORS["block_bucketize_sparse_features"].function
    assert bucketize(lengths, ids, False, False, torch.tensor([2]), 2)[0].tolist() == [1, 2]
