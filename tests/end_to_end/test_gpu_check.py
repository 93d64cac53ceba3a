"""`make gpu-check`'s parts, with no GPU."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import processes, speed
from benchmarks.kernels import lookup
from benchmarks.training import choices
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.servers import until

_TESTS = """
import time, pytest

@pytest.mark.parametrize("word", ["a b", "PASSED"])
def test_good(word):
    assert word

def test_bad():
    raise ValueError("the reason")

def test_left_out():
    pytest.skip("no")

def test_endless():
    time.sleep(600)
"""


@pytest.mark.simulated
def test_failed_and_unfinished_tests_are_named_and_fail_the_check(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_some.py").write_text(_TESTS)
    monkeypatch.setattr(processes, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    good = processes.run_tests("Some", ["-k", "good or left"], 2, time.monotonic() + 100)
    assert good.passed and "2 passed, 1 skipped" in good.lines[0]
    every = processes.run_tests("Some", [], 2, time.monotonic() + 10)
    assert not every.passed and "2 passed, 1 failed, 1 skipped, 1 unfinished" in every.lines[0]
    assert every.lines[1:3] == [f"- `tests/test_some.py::test_{n}`" for n in ("bad", "endless")]
    assert "ValueError: the reason" in every.lines[4]
    assert not processes.run_tests("None", ["-k", "absent"], 2, time.monotonic() + 100).passed


def _benchmark(rule):
    flags = "--device cuda --backend triton --quick --rounds 1 --widths 8 --threads 1 --json"
    sys.argv, lookup.TABLES = ["lookup", "--rule", rule, *flags.split()], 2
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        lookup.main()
    return json.loads(printed.getvalue().splitlines()[-1])


@pytest.mark.simulated
def test_the_benchmark_runs_triton_on_the_pretend_gpu_and_is_reported():
    (result,) = run_on_pretend_gpus(1, _benchmark, "rowwise_adagrad")
    lines = speed.describe_speed(result, "rowwise_adagrad")
    assert "as fast as FBGEMM" in lines[0] and lines[-1].startswith("| 8 | 20 | uniform |")


def _choices():
    flags = "--device cuda --quick --rounds 1 --shapes small --compile no --json"
    sys.argv = ["choices", *flags.split()]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        choices.main()
    return json.loads(printed.getvalue().splitlines()[-1])["cases"]


@pytest.mark.simulated
def test_each_choice_for_speed_is_timed_on_the_pretend_gpu():
    (cases,) = run_on_pretend_gpus(1, _choices)
    assert [it["choice"] for it in cases if it["ms"] > 0] == list(choices.CHOICES)[:-1]


@pytest.mark.simulated
def test_a_rehearsal_trains_in_the_interpreter_and_times_the_kernels(tmp_path):
    report = tmp_path / "report.md"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--report", report]
    said = subprocess.run([*command, "runs", "speed"], cwd=processes.ROOT, capture_output=True)
    assert said.returncode == 0, said.stdout + said.stderr
    text = report.read_text()
    assert text.count(" | ok |") == 6 and "| triton on 2 ranks | 8 |" in text
    assert "as fast as EmbeddingBag" in text and "| width | VALUES_PER_TILE |" in text


@pytest.mark.simulated
def test_its_parts_hold_every_gpu_test_and_need_only_what_offline_wheels_brings():
    def collected(paths, absent=""):
        code = f"""
import sys, torch, pytest
sys.modules.update(dict.fromkeys({absent.split()}))
sys.exit(pytest.main(["-p", "pytest_timeout", "--collect-only", "-q", "-m", "gpu", *{paths}]))
"""
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        said = subprocess.run(
            [sys.executable, "-c", code], cwd=processes.ROOT, env=environment, capture_output=True
        )
        assert said.returncode == 0, said.stdout + said.stderr
        return {line for line in said.stdout.splitlines() if b"::" in line}

    paths = [*gpu_check.KERNEL_TESTS, *gpu_check.RANK_TESTS, *gpu_check.LIMIT_TESTS]
    absent = "sklearn pandas polars faiss tritonclient s3fs ray mlflow nbclient flask"
    assert collected(paths, absent) == collected(["tests"])


def test_a_command_past_its_deadline_is_ended_with_its_children():
    child = "import subprocess as s; p = s.Popen(['sleep', '600'], start_new_session=True)"
    command = processes.python("-c", f"{child}; print(p.pid); p.wait()")
    ((status, said),) = processes.run_together([command], time.monotonic() + 3)
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(said.split()[0]))
        until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert status is None


def test_with_no_gpu_it_says_what_to_run_instead(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="make test-cuda"):
        gpu_check.main()
