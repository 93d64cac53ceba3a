"""Two real launchers on loopback, as two machines, through a rank's death and a SIGTERM."""

import re
import socket

from tests.support.launches import Launch, last_step
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, lines_of, run, steps_saved, write_log


def test_two_launchers_carry_on_by_themselves_with_no_run_dir(tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), "sharding=row_wise", "trainer.log_every=1"]
    settings += ["trainer.eval_every=1000000", "checkpoint.every=10"]
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]

    def launch(node):
        options = ["--nnodes=2", f"--node-rank={node}", "--nproc-per-node=1", "--max-restarts=1"]
        options += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        return Launch(tmp_path, options, [*settings, "trainer.max_steps=1000000"], f"{node}.log")

    with launch(0) as first, launch(1) as second:
        first.wait_until(lambda: list(tmp_path.glob("runs/*/checkpoints/step-*")))
        (folder,) = (tmp_path / "runs").iterdir()
        second.kill(*second.ranks())
        first.wait_until(lambda: "Continuing" in first.log.read_text())
        so_far = last_step(folder)
        first.wait_until(lambda: last_step(folder) > so_far + 2)
        for job in (first, second):
            job.launcher.terminate()
        assert first.status() and second.status()

    said = first.log.read_text()
    assert "Rank 0 is stopping: rank 1 died" in said
    step = int(re.search(r"Stopped by SIGTERM and saved at step (\d+)", said).group(1))
    assert steps_saved(folder)[-1] == step and list((tmp_path / "runs").iterdir()) == [folder]
    run_ranks(2, run, settings, tmp_path / "straight", f"trainer.max_steps={step}")
    assert_same_end(folder, tmp_path / "straight")
    assert lines_of(folder) == lines_of(tmp_path / "straight")[:step]
