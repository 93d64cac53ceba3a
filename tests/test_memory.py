import joblib
import pytest

from recsys import memory
from recsys.data.preparation.executor import LocalExecutor


@pytest.mark.parametrize(("own", "limited"), [("", ""), ("slurm/job_7/task_0", "slurm/job_7")])
def test_a_container_or_a_slurm_job_bounds_the_workers(tmp_path, monkeypatch, own, limited):
    (tmp_path / own).mkdir(parents=True, exist_ok=True)
    (tmp_path / own / "memory.max").write_text("max\n")
    (tmp_path / limited / "memory.max").write_text(f"{2**31}\n")
    (tmp_path / "membership").write_text(f"1:cpu:/\n0::/{own}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    assert memory.most_ram() == 2**31 and LocalExecutor(print, None)._workers == 1
