"""A checkpoint of format 1 in the middle of a run, written on two ranks. See README.md."""

import json
import shutil
from pathlib import Path

import pyarrow.csv
import pytest

from recsys.app.scoring import predict
from recsys.checkpoint.store import best_checkpoint
from tests.support.ranks import run_ranks
from tests.support.runs import lines_of, run, tensors_of

pytestmark = pytest.mark.quick
STORED = Path(__file__).parent / "plain"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_its_tensors_are_read_as_they_were_written():
    checkpoint = best_checkpoint(STORED / "run")
    sums = {key: tensor.double().sum().item() for key, tensor in tensors_of(checkpoint).items()}
    assert checkpoint.step == 7 and sums == pytest.approx(EXPECTED["sums"], rel=1e-12)


def _score_and_continue(folder):
    predict(folder / "run", str(folder / "log.csv"), folder / "scores.csv", device="cpu")
    return run(EXPECTED["settings"], folder / "run", f"data.path={folder / 'log.csv'}")


def test_it_scores_and_continues_as_it_did(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "copy")
    (summary,) = run_ranks(1, _score_and_continue, folder)
    scores = pyarrow.csv.read_csv(folder / "scores.csv")["score"].to_pylist()
    assert scores[:10] == pytest.approx(EXPECTED["scores"], abs=1e-5)
    assert isinstance(summary, dict), summary
    losses = [line["train"]["loss"] for line in lines_of(folder / "run") if "train" in line]
    assert losses == pytest.approx(EXPECTED["losses"], abs=1e-5)
