import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

from recsys.errors import UserError
from recsys.serving.eager import STORED_TYPES, use_stored_tables
from recsys.serving.output import write_tables
from recsys.serving.weights import StoredTable, WeightWriter

pytestmark = pytest.mark.quick


def test_a_file_written_in_pieces_opens_with_safetensors(tmp_path):
    tensors = {
        "odd": torch.arange(15, dtype=torch.int8).view(5, 3),
        "wide": torch.randn(4, 2),
        "half": torch.randn(3).bfloat16(),
        "none": torch.zeros(0, 2),
    }
    file = WeightWriter(
        tmp_path / "t", {name: (t.shape, STORED_TYPES[t.dtype]) for name, t in tensors.items()}
    )
    for rows in (slice(2), slice(2, None)):
        for name, tensor in tensors.items():
            file.append(name, tensor[rows].flatten().view(torch.uint8).numpy())
    torch.testing.assert_close(load_file(tmp_path / "t"), tensors, rtol=0, atol=0)


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=20))
def test_int8_keeps_each_value_within_half_a_level(values):
    row = torch.tensor([values])
    back = torch.from_numpy(StoredTable.quantized(row.numpy()).rows([0]))
    rounding = 1e-6 * max(1, row.abs().max())
    assert (back - row).abs().max() <= (row.max() - row.min()) / 510 + rounding


@pytest.mark.parametrize(
    ("pooling", "weighted"),
    [(PoolingType.SUM, False), (PoolingType.SUM, True), (PoolingType.MEAN, False)],
)
def test_stored_tables_pool_as_torchrec_does(pooling, weighted):
    configs = [
        EmbeddingBagConfig(5, 3, "t", feature_names=["a", "b"], pooling=pooling),
        EmbeddingBagConfig(5, 1, "u", feature_names=["a"]),
    ]
    holder = torch.nn.Sequential(EmbeddingBagCollection(configs, weighted))
    values, lengths = torch.tensor([1, 1, 4, 0, 2]), torch.tensor([3, 0, 1, 1])
    ids = KeyedJaggedTensor(["a", "b"], values, torch.rand(5) if weighted else None, lengths)
    wanted = holder(ids)
    bags = holder[0].embedding_bags
    use_stored_tables(holder, {name: bag.weight.__getitem__ for name, bag in bags.items()})
    assert holder(ids).keys() == wanted.keys()
    torch.testing.assert_close(holder(ids).values(), wanted.values())


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("earlier")
    with pytest.raises(UserError, match=r"'tags'. Write \.parquet"):
        write_tables(path, [pa.table({"tags": [["a"]]})])
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("out.csv", "earlier")]
