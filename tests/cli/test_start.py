import io
import os
import subprocess
import sys

import pytest

from recsys.cli import installation, main
from tests.run.jobs import commands

CPU_SET = {"torch": "2.13.0+cpu", "torchrec": "1.8.0", "fbgemm-gpu": "1.8.0+cpu"}


def recsys_without(module, error, folder, *arguments):
    """Run the command where importing `module` raises `error`."""
    (folder / f"{module}.py").write_text(f"raise {error}")
    return subprocess.run(
        [sys.executable, "-m", "recsys", *arguments],
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("arguments", ["", "--help", "train --help", "predict -h", "--version"])
def test_help_never_imports_torch(arguments, tmp_path):
    result = recsys_without("torch", "SystemExit('imported')", tmp_path, *arguments.split())
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout


@pytest.mark.parametrize(
    ("arguments", "named"),
    [("trian", "train"), ("seed=1", "recsys train seed=1"), ("predict run file", "--output")],
)
def test_a_bad_command_line_is_one_message(arguments, named, capsys):
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert named in line


@pytest.mark.parametrize(
    "arguments",
    [
        "train",
        "plan",
        "prepare",
        "evaluate r",
        "predict r f -o o",
        "recommend r -o o",
        "export r f",
    ],
)
def test_each_command_explains_an_fbgemm_that_cannot_load(arguments, tmp_path):
    error = "OSError('libcuda.so.1: cannot open shared object file')"
    result = recsys_without("fbgemm_gpu", error, tmp_path, *arguments.split())
    assert result.returncode == 2
    assert "libcuda.so.1" in result.stderr
    assert installation.fix() in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("changes", "gpu", "cause", "installs"),
    [
        ({"fbgemm-gpu": "1.8.0"}, False, "no NVIDIA GPU", "packaging/fbgemm-cpu"),
        ({"fbgemm-gpu": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}, False, "both installed", "fbgemm-cpu"),
        ({"torch": "2.14.1"}, False, "needs torch 2.13.0, and 2.14.1", "torch==2.13.0"),
        ({"fbgemm-gpu": "1.8.0"}, True, "does not match", "fbgemm-gpu==1.8.0"),
    ],
)
def test_the_cause_and_the_fix_follow_the_machine(changes, gpu, cause, installs, monkeypatch):
    monkeypatch.setattr(installation, "installed", (CPU_SET | changes).get)
    monkeypatch.setattr(installation, "has_nvidia_gpu", lambda: gpu)
    assert cause in installation.explain(OSError("no"))
    remove, install = installation.fix().split(" && ")
    assert "fbgemm-gpu fbgemm-gpu-cpu" in remove
    assert remove.endswith(" torch") == gpu
    assert installs in install


@pytest.mark.parametrize(("ranks", "collective"), [(1, "all-reduce"), (2, "over 2 ranks")])
def test_doctor_passes_here(ranks, collective):
    [(status, out, _)] = commands(ranks, ["doctor"])[0]
    assert status == 0, out
    assert collective in out


def test_doctor_fails_with_the_fix_and_still_runs_its_other_checks(tmp_path):
    result = recsys_without("fbgemm_gpu", "OSError('no driver')", tmp_path, "doctor")
    assert result.returncode == 1
    assert installation.fix() in result.stdout
    assert "ok      collective" in result.stdout


def test_accents_print_under_an_ascii_locale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("usuário,clicked\n" + "é,1\nü,0\n" * 20, encoding="utf-8")
    printed = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed, encoding="ascii"))
    assert main(["inspect", "log.csv"]) == 0
    assert rb"usu\xe1rio" in printed.getvalue()
