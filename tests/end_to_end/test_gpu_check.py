"""`make gpu-check`'s parts, with no GPU."""

import contextlib
import io
import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check, kernel
from tests.pretend_cuda.launching import run_on_pretend_gpus

_TESTS = """
import time, pytest

@pytest.mark.parametrize("word", ["a b", "PASSED"])
def test_good(word):
    assert word

def test_bad():
    assert False

def test_left_out():
    pytest.skip("no")

def test_endless():
    time.sleep(600)
"""


@pytest.mark.simulated
def test_failed_and_unfinished_tests_are_named_and_fail_the_check(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_some.py").write_text(_TESTS)
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    good = gpu_check.run_tests("Some", ["-k", "good or left"], 2, 100)
    assert good.passed and "2 passed, 1 skipped" in good.lines[0]
    every = gpu_check.run_tests("Some", [], 2, 10)
    assert not every.passed and "2 passed, 1 failed, 1 skipped, 1 unfinished" in every.lines[0]
    assert every.lines[1:] == [f"- `tests/test_some.py::test_{n}`" for n in ("bad", "endless")]
    assert not gpu_check.run_tests("None", ["-k", "absent"], 2, 100).passed


def _benchmark(rule):
    flags = "--device cuda --backend triton --quick --rounds 1 --widths 8 --threads 1 --json"
    sys.argv, kernel.TABLES = ["kernel", "--rule", rule, *flags.split()], 2
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        kernel.main()
    return json.loads(printed.getvalue().splitlines()[-1])


@pytest.mark.simulated
def test_the_benchmark_runs_triton_on_the_pretend_gpu_and_is_reported():
    (result,) = run_on_pretend_gpus(1, _benchmark, "rowwise_adagrad")
    lines = gpu_check.describe_speed(result, "rowwise_adagrad")
    assert "as fast as FBGEMM" in lines[0] and lines[-1].startswith("| 8 | 20 | uniform |")


@pytest.mark.simulated
def test_the_kernel_part_imports_no_more_than_a_bare_gpu_machine_has():
    absent = "torchrec fbgemm_gpu hydra omegaconf torchmetrics pyarrow hypothesis yaml xxhash"
    code = f"""
import sys, torch
sys.modules.update(dict.fromkeys({absent.split()}))
import benchmarks.gpu_check, benchmarks.kernel, pytest
sys.exit(pytest.main(["--collect-only", "-q", "-m", "gpu", "{gpu_check.KERNEL_TESTS}"]))
"""
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    said = subprocess.run(
        [sys.executable, "-c", code], cwd=gpu_check.ROOT, env=environment, capture_output=True
    )
    assert said.returncode == 0 and b"triton-cuda" in said.stdout, said.stdout + said.stderr


def test_with_no_gpu_it_says_what_to_run_instead(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="make test-cuda"):
        gpu_check.main()
