"""Where FBGEMM's library can't be loaded, every command works and gives the same model."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from recsys import versions
from recsys.cli import installation
from recsys.fbgemm_compat import library
from tests.support.jobs import SMALL, SMALL_DATA, last_tensors, train

ROOT = Path(__file__).parents[2]
NOTE = "Running without FBGEMM's kernels, because FBGEMM's library can't be loaded ("


@pytest.fixture(scope="module", params=["none loads", "the last fails"])
def python(request, tmp_path_factory):
    """Runs Python beside a copy of FBGEMM whose libraries are damaged."""
    package = tmp_path_factory.mktemp("site") / "fbgemm_gpu"
    (source,) = importlib.util.find_spec("fbgemm_gpu").submodule_search_locations
    shutil.copytree(source, package)
    for file in package.glob("*.so" if request.param == "none loads" else "fbgemm_gpu_py.so"):
        file.write_bytes(b"")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": f"{package.parent}:{ROOT}"}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=ROOT)

    return run


_OWN_PROGRAM = """
import recsys, torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from recsys.cli import main
ids = KeyedJaggedTensor(["a", "b"], torch.arange(5), lengths=torch.tensor([2, 0, 1, 2]))
assert ids.permute([1, 0]).values().tolist() == [2, 3, 4, 0, 1]
assert ids["b"].to_padded_dense(2, 9).tolist() == [[2, 9], [3, 4]]
pooled = KeyedTensor(["a", "b"], [1, 2], torch.tensor([[0.0, 1, 2]]))
assert KeyedTensor.regroup([pooled], [["b", "a"]])[0].tolist() == [[1, 2, 0]]
assert main(["doctor"]) == 0
assert main(["plan", "backend=fbgemm", "data.rows=500"]) == 2
"""


def test_torchrec_imports_after_recsys_and_only_fbgemms_backend_is_refused(python):
    result = python("-c", _OWN_PROGRAM)
    assert result.returncode == 0, result.stderr
    assert "note    library     FBGEMM's library can't be loaded" in result.stdout
    assert installation.fix() in result.stdout
    (error,) = (line for line in result.stderr.splitlines() if "fbgemm" in line.lower())
    assert "backend=fbgemm can't be used: FBGEMM's library can't be loaded (" in error


@pytest.mark.parametrize("python", ["none loads"], indirect=True)
def test_two_ranks_train_the_same_model_bit_for_bit_and_the_plan_says_so_once(python, tmp_path):
    settings = ["model=din", "trainer.max_steps=5", "optimizer=adagrad"]
    settings += ["tables.user.sharding=column_wise", "tables.item.sharding=row_wise"]
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "train.py"]
    result = python(*launch, *SMALL, *SMALL_DATA, *settings, f"run_dir={tmp_path}/without")
    assert result.returncode == 0, result.stderr
    (line,) = (line for line in result.stdout.splitlines() if "FBGEMM" in line)
    assert line.startswith(NOTE) and line.endswith("backend=fbgemm works, with the same model.")
    assert "fbgemm" not in result.stderr.lower()
    (expected,) = train(2, [*settings, f"run_dir={tmp_path}/with"])
    summary = json.loads((tmp_path / "without" / "summary.json").read_text())
    torch.testing.assert_close(last_tensors(summary), last_tensors(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fbgemm", "refused"), [("1.6.0", True), ("1.9.0+cu126", True), ("2027.1.2", False)]
)
def test_a_library_built_for_another_torch_is_never_loaded(fbgemm, refused, monkeypatch):
    monkeypatch.setattr(versions, "installed_fbgemm", lambda: fbgemm)
    monkeypatch.setattr(torch, "__version__", "2.13.0+cpu")
    assert bool(library._version_mismatch()) == refused
