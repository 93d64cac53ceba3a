import numpy as np
import pytest
import torch

from recsys import embedding, seeding
from recsys.embedding import Constant, Pretrained
from recsys.embedding.init.policy import Region
from recsys.errors import UserError
from recsys.kernels.random import uniform_block
from tests.oracle import group_classes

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
    assert torch.equal(part, fill(POLICIES[name])[701:2999, 7:20])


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
    assert torch.equal(uniform_block(key, 5, 3, 7, 2**33), seeding.uniform(key, positions))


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
