"""TorchRec's private names are used in one module, and each must be there."""

import ast
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from recsys import UserError
from recsys.sharding import torchrec_compat

pytestmark = pytest.mark.quick
PACKAGE = Path(torchrec_compat.__file__).parents[1]


def _private_names(file):
    """Those used on something other than `self`, imported, or looked up by a string."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield node.name
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def test_no_other_module_uses_a_private_name_of_torchrec():
    def defined_in(folder):
        text = "\n".join(file.read_text() for file in folder.rglob("*.py"))
        return {*re.findall(r"(?:def |self\.|register_buffer\(\s*\")(_[a-z]\w*)", text)}

    (folder,) = importlib.util.find_spec("torchrec").submodule_search_locations
    of_torch = {
        *dir(torch.nn.Module()),
        *dir(torch.distributed._shard.sharded_tensor.ShardedTensor),
    }
    theirs = defined_in(Path(folder)) | {"_optimizer_classes"}
    assert {"_dist", "_get_recat", "_sf_staggered_shuffle_tensor"} <= theirs
    for file in PACKAGE.rglob("*.py"):
        text = file.read_text()
        if "torchrec" in text and file.name != "torchrec_compat.py":
            own = {*re.findall(r"(?:def |self\.)(_\w+)(?=\(|:| =)", text)}
            assert ({*_private_names(file)} & theirs) - of_torch - own <= {"_replace"}, file


@pytest.mark.parametrize(
    "missing",
    ["_splits", "_stagger", "_feature_block_sizes_tensor", "_sf_staggered_shuffle_tensor"],
)
def test_a_renamed_part_of_the_id_exchange_is_an_error(missing):
    dist = SimpleNamespace(_splits=[1, 1], _stagger=2)
    stock = SimpleNamespace(
        _dist=dist, _feature_block_sizes_tensor=torch.ones(1), _sf_staggered_shuffle_tensor=[1, 0]
    )
    sharding = SimpleNamespace(create_input_dist=lambda: stock)
    assert torchrec_compat.input_dist_layout(sharding, "table_row_wise").order == [1, 0]
    delattr(dist if hasattr(dist, missing) else stock, missing)
    with pytest.raises(UserError, match=rf"TorchRec 1\.\S+ has no SimpleNamespace\.{missing},"):
        torchrec_compat.input_dist_layout(sharding, "table_row_wise")


def test_a_renamed_mark_of_an_optimizer_in_backward_is_an_error(monkeypatch):
    torchrec_compat._mark_of_optimizer_in_backward.cache_clear()
    monkeypatch.setattr(torchrec_compat, "apply_optimizer_in_backward", lambda *_: None)
    with pytest.raises(UserError, match="_optimizer_classes"):
        torchrec_compat.has_optimizer_in_backward(torch.nn.Parameter(torch.zeros(1)))
