"""The install without torch. `make test-serving` makes one, and names it in RECSYS_SERVING_BIN."""

import os
import subprocess
import tomllib
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from recsys import Scorer
from tests.serving.shop import BODY, CONTEXT, RELEASED, exported, scores_of
from tests.support.servers import ROOT, serving, serving_in_thread


def project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]


@pytest.fixture
def scripts():
    if not os.environ.get("RECSYS_SERVING_BIN"):
        pytest.skip("`make test-serving` runs this")
    return Path(os.environ["RECSYS_SERVING_BIN"])


@pytest.fixture
def run(scripts, tmp_path):
    def run(program, *arguments):
        return subprocess.run(
            [scripts / program, *arguments],
            env=os.environ | {"PYTHONPATH": ""},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run


def test_it_asks_for_the_versions_that_the_full_install_does():
    full, light = project("."), project("packaging/serving")
    assert set(light["dependencies"]) < set(full["dependencies"])
    assert light["optional-dependencies"]["faiss"] == full["optional-dependencies"]["faiss"]
    assert light["requires-python"] == full["requires-python"]


def test_it_has_nothing_of_training(run):
    listed = run("python", "-m", "pip", "list", "--format=freeze", "--disable-pip-version-check")
    assert "recsys-serving==" in listed.stdout.replace("_", "-")
    assert not [it for it in ("torch", "fbgemm", "numba", "hydra", "pandas") if it in listed.stdout]
    assert run("recsys", "--version").stdout.strip() == project(".")["version"]


def test_it_answers_as_the_full_install_does(scripts, tmp_path, tmp_path_factory):
    towers, ranking = (exported(tmp_path_factory, name) for name in ("towers", "ranking"))
    flags = [towers, "--ranker", ranking, "--workers", 2]
    asked = {"context": CONTEXT | {"price": "9.50", "tags": "a|b"}}
    with serving(*flags, command=[scripts / "recsys"], cwd=tmp_path, PYTHONPATH="") as light:
        assert light.answer("/score", **BODY)["scores"] == pytest.approx(
            scores_of(ranking), abs=1e-5
        )
        found = light.answer("/recommend", **asked)
        bad = light.post(
            "/score",
            json={"context": CONTEXT | {"price": {}, "tags": 1.5}, "rows": [{"item": "i1"}]},
        )
        assert (bad.status_code, "price" in bad.text or "tags" in bad.text) == (400, True)
        assert light.get("/openapi.json").status_code == 200
        assert light.metric("recsys_rows_total") > 0
    with serving_in_thread(*flags[:3]) as full:
        wanted = full.answer("/recommend", **asked)
    assert found == wanted | {"scores": pytest.approx(wanted["scores"], abs=1e-5)}


def test_it_writes_vectors_and_scores_a_file(run, tmp_path, tmp_path_factory):
    towers = exported(tmp_path_factory, "towers")
    assert run("recsys", "vectors", towers, "item", "-o", "items.parquet").stderr == ""
    ids, _ = Scorer.load(towers).item_vectors()
    assert pq.read_table(tmp_path / "items.parquet")["id"].to_pylist() == list(ids)
    code = "import sys, recsys; print(recsys.Scorer.load(sys.argv[1]).score(sys.argv[2]).sum())"
    result = run("python", "-c", code, towers, RELEASED / "new.csv")
    assert result.stderr == ""
    assert float(result.stdout) == pytest.approx(
        Scorer.load(towers).score(RELEASED / "new.csv").sum()
    )


@pytest.mark.parametrize(
    "arguments",
    [
        *("train", "export r f", "predict r f -o o", "inspect f", "report r", "cache", "doctor"),
        "serve e --model-class my.Model",
        f"serve {RELEASED}/ranking-fp32 --port 0",
    ],
)
def test_what_needs_torch_says_so_in_one_message(arguments, run):
    result = run("recsys", *arguments.split())
    [line] = result.stderr.splitlines()
    assert (result.returncode, "full install" in line) == (2, True)
