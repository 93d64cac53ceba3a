import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from recsys.app.scoring import predict
from recsys.cli import installation, main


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
def test_each_command_explains_a_torchrec_that_cannot_be_imported(arguments, tmp_path):
    error = "ImportError('cannot import name SplitState')"
    result = recsys_without("torchrec", error, tmp_path, *arguments.split())
    assert result.returncode == 2
    assert "SplitState" in result.stderr
    assert installation.fix() in result.stderr
    assert "Traceback" not in result.stderr


def test_doctor_fails_with_the_fix_and_still_runs_its_other_checks(tmp_path):
    result = recsys_without("torchrec", "OSError('no such symbol')", tmp_path, "doctor")
    assert result.returncode == 1
    assert result.stdout.count(installation.fix()) == 1
    assert "ok      collective" in result.stdout


def test_a_checkout_that_is_not_installed_knows_its_version(monkeypatch):
    version = installation.version()
    monkeypatch.setattr(installation, "installed", lambda name: None)
    assert installation.version() == version and version[0].isdigit()


def test_accents_print_under_an_ascii_locale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("usuário,clicked\n" + "é,1\nü,0\n" * 20, encoding="utf-8")
    printed = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed, encoding="ascii"))
    assert main(["inspect", "log.csv"]) == 0
    assert rb"usu\xe1rio" in printed.getvalue()


def test_inspect_and_predict_on_an_export_load_no_training_library(tmp_path):
    market = Path(__file__).parents[1] / "released/market"
    export, log = market / "ranker-fp32", market / "new.csv"
    code = """
import sys
from recsys.cli import main
export, log = sys.argv[1:]
assert main(["inspect", log]) == main(["predict", export, log, "--output", "scores.csv"]) == 0
sys.exit(" ".join({"torch", "torchrec", "fbgemm_gpu", "numba"} & set(sys.modules)) or 0)
"""
    subprocess.run([sys.executable, "-c", code, export, log], cwd=tmp_path, check=True)
    predict(export, log, tmp_path / "in_torch.csv", device="cpu")
    assert (tmp_path / "scores.csv").read_text() == (tmp_path / "in_torch.csv").read_text()
