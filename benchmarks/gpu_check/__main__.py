"""Test and time recsys on this machine's GPU, in parts that each end within 8 minutes.

python -m benchmarks.gpu_check [PART ...] [--report gpu-check.md] [--rehearse]

The parts, the most telling first:
  runs      recsys doctor, and train.py on one and two ranks beside the CPU
  kernels   each backend and rule beside the float64 formulas
  ranks     the sharded suite and whole lives; too few GPUs are shared
  limits    runs that repeat bit for bit, a table past 2^31 values, compute-sanitizer
  speed     the kernels beside a rival and the bandwidth's floor, and other tile sizes
  step      a step with each choice for speed changed, and beside stock TorchRec
  compile   a step with trainer.compile

It needs no install of recsys, and no CUDA build of FBGEMM.
"""

import argparse
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.gpu_check import runs, speed
from benchmarks.gpu_check.processes import Section, python, run_tests, run_together
from recsys import versions
from recsys.distributed.init import SHARE_GPUS
from recsys.fbgemm_compat import library

SECONDS_A_PART = 450
KERNEL_TESTS = [
    "tests/embedding",
    "tests/kernels/test_triton_layers.py",
    "tests/fbgemm_compat/test_operators.py",
]
RANK_TESTS = [
    "tests/sharding/test_sharded_training.py",
    "tests/life_cycle/test_on_a_gpu.py",
    "tests/training/test_trainer.py",
]
LIMIT_TESTS = ["tests/training/test_gpu_limits.py"]
_SANITIZED = ["tests/embedding/test_triton.py", "-k", "hot_id or tiles or rounded"]


def _runs(rehearse: bool, end: float) -> Iterator[Section]:
    ((status, said),) = run_together([python("-m", "recsys", "doctor")], end - 330)
    lines = [f"    {line}" for line in said.splitlines()[-20:]]
    yield Section(status == 0, ["**recsys doctor:**", "", *lines])
    yield runs.whole_runs(rehearse, end)


def _kernels(rehearse: bool, end: float) -> Iterator[Section]:
    yield run_tests("Kernel tests", ["-m", "gpu", *KERNEL_TESTS], _workers(), end)


def _ranks(rehearse: bool, end: float) -> Iterator[Section]:
    gpus = torch.cuda.device_count()
    sharing = os.environ.get(SHARE_GPUS) or "gloo" * (gpus < 3)
    title = f"Several ranks on {gpus} GPU(s), over {sharing or 'nccl'}"
    launcher = ["env", f"{SHARE_GPUS}={sharing}"]
    try_nccl = gpus == 1 and sharing == "gloo"
    yield run_tests(title, ["-m", "gpu", *RANK_TESTS], _workers(), end - 50 * try_nccl, launcher)
    if try_nccl:
        yield runs.nccl_on_one_gpu(min(end, time.monotonic() + 90))


def _limits(rehearse: bool, end: float) -> Iterator[Section]:
    yield run_tests("Limits", ["-m", "gpu", *LIMIT_TESTS], _workers(), end - 200)
    if not shutil.which("compute-sanitizer"):
        yield Section(True, ["**compute-sanitizer** is not on the path, so it didn't run."])
        return
    # torch's pool of memory would hide a read past a tensor's end.
    launcher = [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "compute-sanitizer",
        "--error-exitcode",
        "1",
    ]
    yield run_tests(
        "Under compute-sanitizer", ["-m", "gpu", *_SANITIZED], _workers(), end, launcher
    )


def _speed(rehearse: bool, end: float) -> Iterator[Section]:
    with_fbgemm = not rehearse and not library.obstacle("cuda")
    yield speed.time_kernels(with_fbgemm, rehearse, end - 200)
    yield speed.time_tiles(rehearse, end)


def _step(rehearse: bool, end: float) -> Iterator[Section]:
    with_fbgemm = not rehearse and not library.obstacle("cuda")
    yield speed.time_choices("no", rehearse, end - 100 * with_fbgemm)
    if with_fbgemm:
        yield speed.time_training(end)


def _compile(rehearse: bool, end: float) -> Iterator[Section]:
    yield speed.time_choices("only", rehearse, end)


PARTS: dict[str, Callable[[bool, float], Iterator[Section]]] = {
    "runs": _runs,
    "kernels": _kernels,
    "ranks": _ranks,
    "limits": _limits,
    "speed": _speed,
    "step": _step,
    "compile": _compile,
}


def _workers() -> int:
    return min(8, len(os.sched_getaffinity(0)))


def _machine(rehearse: bool) -> Section:
    gpus = Counter(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    facts = [f"{count} x {name}" for name, count in gpus.items()] or ["No GPU"]
    facts += [f"CUDA {torch.version.cuda}"]
    wanted = ("torch", "triton", "numba", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu")
    facts += [f"{name} {found}" for name in wanted if (found := versions.installed(name))]
    title = "# GPU check, rehearsed in Triton's interpreter" if rehearse else "# GPU check"
    return Section(True, [title, "", ", ".join(facts) + "."])


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("parts", nargs="*", metavar="PART", help="all of them by default")
    flags.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="is added to")
    flags.add_argument(
        "--rehearse",
        action="store_true",
        help="with no GPU: short runs in Triton's interpreter, and the tests only imported",
    )
    given = flags.parse_args()
    if unknown := [part for part in given.parts if part not in PARTS]:
        flags.error(f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}")
    if given.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        sys.exit(
            "torch sees no GPU. `make gpu-check PARTS=--rehearse` tries this environment without "
            "one, and `make test-cuda` checks the CUDA paths."
        )
    passed = []

    def note(section: Section) -> None:
        passed.append(section.passed)
        print(*section.lines, "", sep="\n", flush=True)
        with given.report.open("a", encoding="utf-8") as report:
            print(*section.lines, "", sep="\n", file=report)

    note(_machine(given.rehearse))
    for part in given.parts or PARTS:
        start = time.monotonic()
        for section in PARTS[part](given.rehearse, start + SECONDS_A_PART):
            note(section)
        note(Section(True, [f"The part `{part}` took {time.monotonic() - start:.0f} s."]))
    print(f"Added to {given.report}.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
