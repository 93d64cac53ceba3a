import json
import re
import subprocess
import sys
from pathlib import Path

from tests.support.jobs import SMALL, SMALL_DATA

TRAIN_SCRIPT = Path(__file__).parents[2] / "train.py"


def torchrun(folder, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    return subprocess.run(
        [*launcher, *arguments], cwd=folder, capture_output=True, text=True, timeout=300
    )


def test_two_ranks_train_into_one_folder_and_speak_with_one_voice(tmp_path):
    rule = ["optimizer=ensemble_rowwise_adagrad", "optimizer.step_mode=nesterov"]
    result = torchrun(tmp_path, TRAIN_SCRIPT, *SMALL, *SMALL_DATA, *rule, "trainer.epochs=1")
    assert result.returncode == 0, result.stderr
    assert "synthetic" in result.stdout.lower()
    assert len(re.findall(r"^test ", result.stdout, re.MULTILINE)) == 1
    assert len((result.stdout + result.stderr).splitlines()) < 70
    [run] = (tmp_path / "runs").iterdir()
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    for name in ("config.yaml", "plan.txt", "metrics.jsonl", "checkpoints", "report.html"):
        assert (run / name).exists()
    assert list(run.rglob("events.out.tfevents.*"))
    summary = json.loads((run / "summary.json").read_text())
    assert summary["world_size"] == 2
    assert {"auc", "logloss", "rows"} <= summary["test"].keys() & summary["valid"].keys()


def test_a_mistake_ends_both_ranks_with_status_2_and_one_message(tmp_path):
    result = torchrun(tmp_path, "-m", "recsys", "train", "+trainer.stepz=3")
    assert result.stderr.count("trainer.stepz is not a setting") == 1
    assert re.findall(r"exitcode +: (-?\d+)", result.stderr) == ["2", "2"]
    assert not re.search(r'File ".*/recsys/\w+/\w+\.py"', result.stderr)


def test_a_mistake_that_one_rank_sees_ends_the_other_too(tmp_path):
    (tmp_path / "0.yaml").write_text("seed: 1")
    (tmp_path / "mine.py").write_text(
        "import os, sys\nfrom recsys.cli import main, mistakes\n"
        "mistakes._PATIENCE_SECONDS = 10**4\n"
        "sys.exit(main(['train', f'experiment={os.environ[\"RANK\"]}.yaml']))"
    )
    result = torchrun(tmp_path, "mine.py")
    assert result.stderr.count("1.yaml': cannot be read") == 1
    assert re.findall(r"exitcode +: (-?\d+)", result.stderr) == ["2", "2"]


def test_each_mistake_of_a_program_that_runs_several_commands_is_printed_once(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from recsys.cli import main\nassert [main(['trian']), main(['plna'])] == [2, 2]"
    )
    result = torchrun(tmp_path, "mine.py")
    assert result.returncode == 0, result.stderr
    assert [result.stderr.count(word) for word in ("trian", "plna")] == [1, 1]
