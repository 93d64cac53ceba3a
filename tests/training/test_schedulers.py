"""How schedulers and terminals end a job."""

import os
import pty
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tests.support.ranks import run_ranks
from tests.support.runs import run, steps_saved, write_log


def _signalled(settings, folder):
    saved_by_then = []
    signal.signal(signal.SIGUSR2, lambda *_: saved_by_then.extend(steps_saved(folder)))
    codes = [run(settings, folder, signal_at=2, number=signal.SIGUSR2).code]
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    kept_on = run(settings, folder, "trainer.max_steps=4", signal_at=3, number=signal.SIGHUP)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    (terminal, ours), kill = pty.openpty(), os.kill

    def hang_up(*arguments):
        os.dup2(ours, 1)
        os.close(terminal)
        kill(*arguments)

    with mock.patch("tests.support.runs.os", kill=hang_up, getpid=os.getpid):
        codes.append(run(settings, folder, signal_at=6, number=signal.SIGHUP).code)
    return codes, saved_by_then, kept_on["steps"], steps_saved(folder)[-1]


def test_sigusr2_saves_before_submitits_handler_and_sighup_unless_under_nohup(tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), "trainer.epochs=2"]
    assert run_ranks(1, _signalled, settings, tmp_path / "run") == [([140, 129], [2], 4, 6)]


_SLURM = {
    "scontrol": 'if [ "$1" = show ]; then echo node0; else echo "scontrol $*" >> calls; fi',
    "scancel": 'echo "scancel $*" >> calls; touch stop',
    "srun": 'echo "${@: -2}" >> calls; [ -z "$STATUS" ] || exit "$STATUS"; kill -USR1 $PPID\n'
    "until [ -e stop ]; do sleep 0.05; done; sleep 0.3; echo saved >> calls; exit 1",
}


@pytest.mark.parametrize("status", ["", "0", "2"])
def test_the_slurm_script_requeues_after_the_save_and_only_when_time_is_up(status, tmp_path):
    for name, text in _SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = {"JOB_ID": "7", "JOB_NAME": "shop", "NNODES": "2", "JOB_NODELIST": "node[0-1]"}
    environment = {f"SLURM_{key}": value for key, value in job.items()}
    environment |= {"PATH": f"{tmp_path}:{os.defpath}", "STATUS": status}
    command = ["bash", Path(__file__).parents[2] / "docker/slurm.sbatch", "seed=1"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, timeout=60)
    at_the_limit = ["scancel --signal=TERM 7", "saved", "scontrol requeue 7"] * (not status)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls == ["run_dir=/shared/runs/shop seed=1", *at_the_limit]
    assert not status or done.returncode == int(status)
