"""Whole runs of `train.py` on the GPU, each beside the same run on the CPU."""

import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu_check.processes import Section, python, quoted, run_together
from recsys.distributed.init import SHARE_GPUS

_ENSEMBLE = ["optimizer=ensemble_rowwise_adagrad", "optimizer.step_mode=nesterov"]
_AUC_APART = 0.002
"""What rounding may move the test AUC by, through thousands of steps and early stopping."""


class _Launch(NamedTuple):
    name: str
    ranks: int
    settings: list[str]
    sharing: str = ""


def whole_runs(rehearse: bool, deadline: float) -> Section:
    """They run side by side, so their speeds are lower bounds."""
    device = "device=cpu" if rehearse else "device=cuda"
    triton = [device, "backend=triton"]
    shares = not rehearse and torch.cuda.device_count() < 2
    launches = [
        _Launch("the CPU", 1, ["device=cpu"]),
        _Launch("triton", 1, triton),
        _Launch("portable", 1, [device, "backend=portable"]),
        _Launch("auto", 1, [device]),
        _Launch("triton, tables on the host", 1, [*triton, "placement=host"]),
        _Launch("triton on 2 ranks", 2, triton, "gloo" * shares),
    ]
    common = [f"data={_data()}", *_ENSEMBLE, *["trainer.max_steps=8"] * rehearse]
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, str(number)) for number in range(len(launches))]
        commands = [_command(*each, common) for each in zip(launches, folders, strict=True)]
        results = run_together(commands, deadline)
        lines = [f"**Whole runs** of `{' '.join(common)}`:", ""]
        lines += ["| Run | Steps | Test AUC | Examples a second | |", "|---|---|---|---|---|"]
        failures, wanted = [], None
        for launch, folder, (status, said) in zip(launches, folders, results, strict=True):
            if status != 0 or not (folder / "report.html").is_file():
                lines.append(
                    f"| {launch.name} | | | | {'unfinished' if status is None else 'failed'} |"
                )
                failures += ["", f"{launch.name}:", *quoted(said)]
                continue
            summary = json.loads((folder / "summary.json").read_text())
            auc, speed = summary["test"]["auc"], summary["rows_per_second"] or 0
            wanted = auc if wanted is None else wanted
            # `auto` would hide a kernel's fault behind a slower backend.
            verdict = "a kernel failed its trial" if "failed its trial" in said else "ok"
            verdict = verdict if abs(auc - wanted) <= _AUC_APART else "another model"
            failures += [] if verdict == "ok" else ["", f"{launch.name}:", *quoted(said)]
            figures = f"{summary['steps']} | {auc:.4f} | {speed:,.0f}"
            lines.append(f"| {launch.name} | {figures} | {verdict} |")
    return Section(not failures, lines + failures)


def nccl_on_one_gpu(deadline: float) -> Section:
    """Whether ranks that share a GPU can have the real NCCL. It is no fault if they can't."""
    command = python(*_torchrun(2), "-m", "recsys", "doctor", **{SHARE_GPUS: "nccl"})
    ((status, said),) = run_together([command], deadline)
    if status != 0:
        ending = "didn't finish in time" if status is None else "doesn't work here"
        return Section(True, [f"**NCCL on a shared GPU** {ending}.", *quoted(said)])
    advice = f"`{SHARE_GPUS}=nccl make gpu-check PARTS=ranks` runs the tests on it."
    return Section(True, [f"**NCCL on a shared GPU** works. {advice}"])


def _command(launch: _Launch, folder: Path, common: list[str]) -> list[str]:
    launcher = _torchrun(launch.ranks) if launch.ranks > 1 else []
    settings = [*common, *launch.settings, f"run_dir={folder}"]
    # All of them at once would otherwise start a thread for each core, each.
    environment = {SHARE_GPUS: launch.sharing, "OMP_NUM_THREADS": "2"}
    return python(*launcher, "train.py", *settings, **environment)


def _torchrun(ranks: int) -> list[str]:
    # Not --standalone, which looks the machine's name up, and fails where there is no network.
    rendezvous = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous.split()]


def _data() -> str:
    folder = os.environ.get("RECSYS_DATA_DIR")
    return "movietweetings" if folder and Path(folder, "movietweetings").is_dir() else "synthetic"
