import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from recsys import distributed
from recsys.features import Features, IdFeature, Table
from recsys.models import Inputs
from recsys.models.dlrm import DotInteraction
from recsys.models.fm import SecondOrder
from recsys.models.layers import BatchNorm, Dropout, Embeddings, Fields
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.quick


def dropped(layer, rows, width, offset=0, key=7):
    return layer(torch.ones(rows, width), SimpleNamespace(offset=offset, key=key))


@pytest.mark.parametrize("width", [1, 7, 64])
def test_dropout_depends_on_the_global_row_alone(width):
    layer = Dropout(0.3)
    slices = [dropped(layer, 10, width, offset) for offset in (0, 10, 20)]
    assert torch.equal(torch.cat(slices), dropped(layer, 30, width))


@pytest.mark.parametrize("shape", [(5, 7), (5, 3, 2), (5, 64)])
def test_dropouts_kernel_and_its_tensor_operations_drop_the_same(shape):
    layer, batch = Dropout(0.3), SimpleNamespace(offset=10, key=2**62 + 5)
    x = torch.randn(shape)
    torch.testing.assert_close(layer(x, batch), layer(x.double(), batch).float())


def test_dropout_has_its_rate_and_differs_between_steps_and_layers():
    torch.manual_seed(0)
    layer = Dropout(0.3)
    x = dropped(layer, 2000, 50)
    assert (x == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert x.mean() == pytest.approx(1, abs=0.01)
    for other in (dropped(layer, 2000, 50, key=8), dropped(Dropout(0.3), 2000, 50), x.roll(1, 1)):
        assert ((x == 0) & (other == 0)).float().mean() == pytest.approx(0.09, abs=0.005)
    assert dropped(layer.eval(), 5, 5).eq(1).all()


def normalised(x, upstream):
    each = 4 if distributed.world_size() == 3 else len(x)
    rows = torch.arange(each) + distributed.rank() * each
    mask = rows < len(x)
    mine = x[rows.clamp(max=len(x) - 1)].where(mask[:, None], 99.0).requires_grad_()
    layer = BatchNorm(3).double()
    y = layer(mine, SimpleNamespace(mask=mask, total_rows=len(x)))[mask]
    (y * upstream[rows[mask]]).sum().backward()
    return y.detach(), mine.grad[mask], layer.running_mean, layer.running_var


@pytest.mark.parametrize("world_size", [1, 3])
def test_batch_norm_equals_torch_on_the_real_rows(world_size):
    torch.manual_seed(0)
    x, upstream = 5 + torch.randn(2, 7, 3, dtype=torch.float64)
    y, grad, means, variances = zip(*run_ranks(world_size, normalised, x, upstream), strict=True)
    oracle, x = nn.BatchNorm1d(3).double(), x.clone().requires_grad_()
    wanted = oracle(x)
    (wanted * upstream).sum().backward()
    torch.testing.assert_close(torch.cat(y), wanted.detach())
    torch.testing.assert_close(torch.cat(grad), x.grad)
    for mean, variance in zip(means, variances, strict=True):
        torch.testing.assert_close((mean, variance), (oracle.running_mean, oracle.running_var))


def test_batch_norm_lets_a_lone_row_through_its_running_statistics():
    layer, batch = BatchNorm(2, eps=0), SimpleNamespace(mask=torch.tensor([True]), total_rows=1)
    assert layer(torch.tensor([[3.0, 4.0]]), batch).tolist() == [[3, 4]]
    assert layer.running_var.tolist() == [1, 1]


@pytest.mark.parametrize("has_dense", [False, True])
def test_the_interaction_holds_each_pair_once(has_dense):
    dense, fields = torch.randn(5, 4), torch.randn(5, 3, 4)
    layer = DotInteraction(3, 4, has_dense)
    vectors = [dense] * has_dense + list(fields.unbind(1))
    pairs = [(a * b).sum(1, keepdim=True) for i, a in enumerate(vectors) for b in vectors[:i]]
    wanted = torch.cat([dense] * has_dense + pairs, dim=1)
    torch.testing.assert_close(layer(dense if has_dense else None, fields), wanted)
    assert layer.out_width == wanted.shape[1]


def test_the_second_order_term_sums_all_pairs_with_numbers_too():
    names = ("a", "b", "c")
    features = Features(
        tuple(Table(n, 5) for n in names), tuple(IdFeature(n, n) for n in names), ("x", "y")
    )
    inputs = Inputs(features, embedding_dim=4)
    layer = SecondOrder(inputs, Embeddings(inputs))
    nn.init.normal_(layer.number_vectors)
    pooled, numbers = torch.randn(6, 12), torch.randn(6, 2)
    vectors = [*pooled.split(4, dim=1), *(numbers.T[:, :, None] * layer.number_vectors[:, None])]
    wanted = sum((a * b).sum(1, keepdim=True) for a, b in itertools.combinations(vectors, 2))
    torch.testing.assert_close(layer(pooled, numbers), wanted, atol=1e-4, rtol=1e-4)


def test_fields_copy_nothing_at_one_width_and_project_narrower_ones():
    pooled = torch.randn(3, 8)
    assert Fields([4, 4], 16)(pooled).data_ptr() == pooled.data_ptr()
    layer = Fields([2, 2, 4], 16)
    fields = layer(pooled)
    torch.testing.assert_close(fields[:, 1], pooled[:, 2:4] @ layer.projections["0"][1])
    assert torch.equal(fields[:, 2], pooled[:, 4:])
