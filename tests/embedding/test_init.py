import math
from unittest import mock

import numpy as np
import pytest
import torch

from recsys import embedding, seeding
from recsys.embedding import Constant, Pretrained
from recsys.embedding.init import policy as init_policy
from recsys.embedding.init.policy import Region
from recsys.errors import UserError
from recsys.kernels.random import uniform_block
from tests.support.oracle import group_classes
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.pretend_cuda.waits import counting_waits

pytestmark = pytest.mark.quick
POLICIES = {name: kind() for name, kind in group_classes("init").items() if name != "pretrained"}
SHAPE = (3000, 40)


def fill(policy, shape=SHAPE, rows=None, cols=None, table="t", seed=0, device="cpu"):
    policy.check(table, shape)
    region = Region(table, shape, rows or range(shape[0]), cols or range(shape[1]))
    out = torch.empty(len(region.rows), len(region.cols), device=device)
    policy.fill(out, region, seed)
    return out.cpu()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", POLICIES)
def test_a_shard_is_a_slice_of_the_whole_table(name, device):
    part = fill(POLICIES[name], rows=range(701, 2999), cols=range(7, 20), device=device)
    assert torch.equal(part, fill(POLICIES[name], device=device)[701:2999, 7:20])
    torch.testing.assert_close(part, fill(POLICIES[name])[701:2999, 7:20], rtol=2**-22, atol=0)


@pytest.mark.parametrize("cols", [None, range(3, 4), range(7, 20)])
def test_threads_change_no_weight(cols):
    alone = fill(embedding.Normal(), (20_000, 21), cols=cols)
    torch.set_num_threads(3)
    try:
        assert torch.equal(fill(embedding.Normal(), (20_000, 21), cols=cols), alone)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (embedding.Normal(), 1),
        (embedding.Normal(2, 0.5), 1),
        (embedding.TruncatedNormal(cutoff=2), math.erf(2**0.5)),
        (embedding.TruncatedNormal(cutoff=5), math.erf(12.5**0.5)),
    ],
)
def test_every_uniform_value_gives_its_gaussian_quantile(policy, kept):
    for steps in torch.arange(2**23).split(2**18):
        u = (steps + 0.5) * 2.0**-23
        exact = torch.special.ndtri((u.double() - 0.5) * kept + 0.5) * policy.std + policy.mean
        assert ((policy.transform(u, 1, 1) - exact).abs() <= exact.abs() * 2**-24 + 1e-13).all()


@pytest.mark.parametrize(
    "u",
    [
        *(torch.tensor([0.5, odd]) for odd in (0, 1, 1e-9, 1e-30, -1, 2, math.nan)),
        torch.tensor([[0.1, 0.2], [0.3, 0.4]])[:, 0],
        torch.tensor([0.1], dtype=torch.float64),
        torch.empty(0),
    ],
)
def test_a_subclass_may_hand_normal_any_values(u):
    expected = torch.special.ndtri(u.double()).float()
    torch.testing.assert_close(embedding.Normal(0, 1).transform(u, 1, 1), expected, equal_nan=True)


class ThroughNumpy(embedding.Normal):
    def transform(self, u, rows, width):
        return torch.from_numpy(np.abs(super().transform(u, rows, width).numpy()))


FAR_SHARD = (2**33, 40), range(2**32, 2**32 + 300), range(7, 20)


def _on_a_gpu():
    """For each policy: whether a shard has the CPU's values, and how often the host waited."""
    shape, rows, cols = FAR_SHARD
    results = {}
    with mock.patch.object(init_policy, "_VALUES_PER_GPU_BLOCK", 1000):
        for name, policy in (POLICIES | {"own": ThroughNumpy()}).items():
            out = torch.empty(len(rows), len(cols), device="cuda")
            with counting_waits() as waits:
                policy.fill(out, Region("t", shape, rows, cols), 0)
            results[name] = torch.equal(out.cpu(), fill(policy, shape, rows, cols)), waits.total()
    return results


@pytest.mark.simulated
def test_built_in_policies_send_a_gpu_nothing_and_ones_own_get_cpu_tensors():
    (results,) = run_on_pretend_gpus(1, _on_a_gpu)
    assert results == dict.fromkeys(POLICIES, (True, 0)) | {"own": (True, 1)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", POLICIES)
def test_a_gpu_makes_the_weights_of_a_huge_table_with_no_wait(name, monkeypatch):
    monkeypatch.setattr(init_policy, "_VALUES_PER_GPU_BLOCK", 1000)
    shape, rows, cols = FAR_SHARD
    out = torch.empty(len(rows), len(cols), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        POLICIES[name].fill(out, Region("t", shape, rows, cols), 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(out.cpu(), fill(POLICIES[name], *FAR_SHARD), rtol=2**-22, atol=0)


@pytest.mark.parametrize(
    ("policy", "theirs"),
    [
        (embedding.Uniform(), lambda w: w.uniform_(-(3000**-0.5), 3000**-0.5)),
        (embedding.Uniform(1, 3), lambda w: w.uniform_(1, 3)),
        (embedding.Normal(2, 0.5), lambda w: w.normal_(2, 0.5)),
        (
            embedding.TruncatedNormal(1, 2, 1.5),
            lambda w: torch.nn.init.trunc_normal_(w, 1, 2, -2, 4),
        ),
        (embedding.XavierUniform(2), lambda w: torch.nn.init.xavier_uniform_(w, 2)),
        (embedding.XavierNormal(), torch.nn.init.xavier_normal_),
        (embedding.KaimingUniform(), torch.nn.init.kaiming_uniform_),
        (
            embedding.KaimingNormal(mode="fan_out"),
            lambda w: torch.nn.init.kaiming_normal_(w, mode="fan_out"),
        ),
        (Constant(0.25), lambda w: w.fill_(0.25)),
    ],
)
def test_the_distribution_is_torchs(policy, theirs):
    torch.manual_seed(0)
    expected = theirs(torch.empty(SHAPE))
    levels = torch.tensor([0.005, 0.1, 0.3, 0.5, 0.7, 0.9, 0.995])
    gap = fill(policy).quantile(levels) - expected.quantile(levels)
    assert gap.abs().max() <= 0.06 * expected.std()


def test_seeds_tables_rows_and_columns_are_independent():
    base = fill(embedding.Normal())
    others = [
        fill(embedding.Normal(), seed=1),
        fill(embedding.Normal(), table="u"),
        base.roll(1, 0),
        base.roll(1, 1),
    ]
    for other in others:
        assert torch.corrcoef(torch.stack([base.flatten(), other.flatten()]))[0, 1].abs() < 0.015


def test_the_compiled_generator_is_the_one_of_tensor_operations():
    positions = torch.arange(3)[:, None] * 2**33 + torch.arange(5, 12)
    key = seeding.derive_key(1)
    block = uniform_block(key, 5, 3, 7, 2**33, torch.device("cpu"))
    assert torch.equal(block, seeding.uniform(key, positions))


VECTORS = torch.arange(24.0).view(6, 4)


def write_parquet(path, **columns):
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pytest.importorskip("pyarrow").table(columns), path)
    return path


@pytest.mark.parametrize("suffix", ["npy", "safetensors", "parquet"])
def test_pretrained_by_row(suffix, tmp_path):
    path = tmp_path / f"vectors.{suffix}"
    if suffix == "npy":
        np.save(path, VECTORS.double().numpy())
    elif suffix == "safetensors":
        pytest.importorskip("safetensors.torch").save_file({"w": VECTORS.bfloat16()}, path)
    else:
        write_parquet(path, name=list("abcdef"), vector=VECTORS.tolist())
    assert torch.equal(fill(Pretrained(path), (6, 4), range(2, 5), range(1, 3)), VECTORS[2:5, 1:3])
    with pytest.raises(UserError, match=r"has 7 rows, but .* has 6"):
        fill(Pretrained(path), (7, 4))
    with pytest.raises(UserError, match=r"tables\.t\.dim=4"):
        fill(Pretrained(path), (6, 8))
    path.write_bytes(b"not what it claims to be")
    with pytest.raises(UserError, match="can't be read as vectors"):
        fill(Pretrained(path), (6, 4))


def test_pretrained_by_raw_id_falls_back_for_the_rest(tmp_path):
    path = write_parquet(
        tmp_path / "v.parquet", id=["b", "stranger", "a"], vector=[[1, 2], [3, 4], [5, 6]]
    )
    policy = Pretrained(path, id_column="id", fallback=Constant(-1))
    bound = policy.with_vocabulary(
        lambda ids: np.array([{"a": 1, "b": 3}.get(i, -1) for i in ids.to_pylist()])
    )
    assert fill(bound, (4, 2)).tolist() == [[-1, -1], [5, 6], [-1, -1], [1, 2]]
    assert fill(bound, (4, 2), range(2, 4), range(1, 2)).tolist() == [[-1], [2]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [1, 1], "v": [[1.0], [2.0]]}, "several vectors for row 1"),
        ({"id": [8, 9], "v": [[1.0], [2.0]]}, "No value of id"),
        ({"id": [0, 1], "v": [[1.0], [2.0, 3.0]]}, "row 1: the vector must have 1 values"),
        ({"id": [0, 1], "v": [[1.0], [None]]}, "row 1: the vector has a missing"),
        ({"ids": [0], "v": [[1.0]]}, "Did you mean 'ids'"),
        ({"id": [0], "v": [[1.0]], "w": [[1.0]]}, "init.key=None: must name the vectors"),
        ({"id": ["x"], "v": [[1.0]]}, "whole row numbers"),
    ],
)
def test_pretrained_refuses_a_bad_file(columns, message, tmp_path):
    with pytest.raises(UserError, match=message):
        fill(Pretrained(write_parquet(tmp_path / "v.parquet", **columns), id_column="id"), (3, 1))
