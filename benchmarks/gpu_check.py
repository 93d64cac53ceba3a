"""The GPU tests that this machine allows, then the kernel benchmark, in one short report.

python -m benchmarks.gpu_check [--report gpu-check.md]

The kernels' tests and the benchmark need only torch, Triton, Numba and pytest, and are stopped
before 8 minutes have passed. The tests of whole runs also need the installed package.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
KERNEL_TESTS = "tests/embedding"
_SECONDS = {"kernel tests": 290, "benchmark": 150, "whole runs": 3600}
_OUTCOME = re.compile(r"(tests/.*::.*?) (PASSED|FAILED|ERROR|SKIPPED)")
_HAS_FBGEMM = """
import fbgemm_gpu, torch
torch.ops.fbgemm.asynchronous_complete_cumsum(torch.ones(1, dtype=torch.long, device="cuda")).cpu()
"""


@dataclass(frozen=True)
class Section:
    passed: bool
    lines: list[str]


def run_together(commands: Sequence[Sequence[str]], seconds: float) -> list[tuple[int | None, str]]:
    """Each Python's exit status, or None if it ran out of time, and what it printed."""
    deadline, results = time.monotonic() + seconds, []
    with contextlib.ExitStack() as stack:
        running = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(
                [sys.executable, "-u", *command], cwd=ROOT, stdout=log, stderr=log, process_group=0
            )
            stack.callback(_end, process)
            running.append((process, log))
        for process, log in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            status = process.returncode
            _end(process)
            log.seek(0)
            results.append((status, log.read()))
    return results


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_tests(title: str, selection: list[str], workers: int, seconds: float) -> Section:
    """Most of their time goes on compiling, so several processes share the GPU."""
    start, pytest = time.monotonic(), ["-m", "pytest", "-p", "no:cacheprovider"]
    ((status, said),) = run_together([[*pytest, "--collect-only", "-q", *selection]], seconds)
    names = [line for line in said.splitlines() if line.startswith("tests/") and "::" in line]
    if status != 0:
        return Section(False, [f"**{title}:** could not be collected.", *_quoted(said)])
    shares = [names[worker::workers] for worker in range(min(workers, len(names)))]
    commands = [[*pytest, "-v", "--tb=short", "--color=no", *share] for share in shares]
    results = run_together(commands, start + seconds - time.monotonic())
    printed = [line for _, said in results for line in said.splitlines()]
    outcomes = dict.fromkeys(names, "unfinished")
    for line in printed:
        if found := _OUTCOME.match(line):
            outcomes[found[1]] = found[2].lower()
    counts = Counter(outcomes.values())
    bad = [name for name, word in outcomes.items() if word not in ("passed", "skipped")]
    for status, said in results:
        if status != 0:
            print(said, file=sys.stderr)
    tally = ", ".join(f"{count} {word}" for word, count in counts.most_common())
    lines = [f"**{title}:** {tally}, in {time.monotonic() - start:.0f} s."]
    lines += [f"- `{name}`" for name in bad[:10]]
    return Section(not bad and all(status == 0 for status, _ in results), lines)


def run_benchmark(with_fbgemm: bool, seconds: float) -> Section:
    rule = "rowwise_adagrad" if with_fbgemm else "adam"
    flags = f"--device cuda --backend triton --rule {rule} --threads 1 --batch-size 16384 --json"
    ((status, said),) = run_together([["-m", "benchmarks.kernel", *flags.split()]], seconds)
    if status != 0:
        ending = "ran out of time" if status is None else "failed"
        return Section(False, [f"**Benchmark:** {ending}.", *_quoted(said)])
    (result,) = (json.loads(line) for line in said.splitlines() if line.startswith('{"'))
    return Section(True, describe_speed(result, rule))


def describe_speed(result: dict[str, Any], rule: str) -> list[str]:
    rival = "EmbeddingBag" if rule == "adam" else "FBGEMM"
    cases = result[rule]["cases"]
    floors = [case["ours_ms"] / case["floor_ms"] for case in cases]
    return [
        f"**Benchmark:** with `{rule}`, `triton` is {result['speedup']:.2f}x as fast as {rival}, "
        f"and takes {statistics.geometric_mean(floors):.2f}x the floor that "
        f"{result['bandwidth'] / 1e9:.0f} GB/s allow (geometric means). The goals are above 1x "
        "FBGEMM's speed and at most 1.5x the floor.",
        "",
        f"| Width | Bag | Ids | Triton, ms | {rival}, ms | Floor, ms |",
        "|---|---|---|---|---|---|",
        *(
            "| {width} | {bag} | {ids} | {ours_ms:.2f} | {theirs_ms:.2f} | {floor_ms:.2f} |".format(
                **case
            )
            for case in cases
        ),
    ]


def _quoted(said: str) -> list[str]:
    return ["", *(f"    {line}" for line in said.splitlines()[-12:])]


def _machine() -> Section:
    gpus = Counter(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    wanted = ("torch", "triton", "numba", "fbgemm-gpu", "torchrec")
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    facts = [f"{count} x {name}" for name, count in gpus.items()]
    facts += [f"CUDA {torch.version.cuda}"]
    facts += [f"{name} {installed[name]}" for name in wanted if name in installed]
    return Section(True, ["# GPU check", "", ", ".join(facts) + "."])


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    report = flags.parse_args().report
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. `make test-cuda` checks the CUDA paths without one.")
    sections: list[Section] = []

    def note(section: Section) -> None:
        sections.append(section)
        print(*section.lines, "", sep="\n", flush=True)
        report.write_text("\n".join("\n".join([*each.lines, ""]) for each in sections))

    note(_machine())
    probes = [["-c", _HAS_FBGEMM], ["-c", "import recsys.run, pytest_timeout"]]
    with_fbgemm, whole = (status == 0 for status, _ in run_together(probes, 35))
    selection = ["-m", "gpu", KERNEL_TESTS, *([] if with_fbgemm else ["-k", "not fbgemm-cuda"])]
    workers = min(8, len(os.sched_getaffinity(0)))
    note(run_tests("Kernel tests", selection, workers, _SECONDS["kernel tests"]))
    if with_fbgemm and whole:
        title = f"Whole runs on up to {torch.cuda.device_count()} GPU(s)"
        note(run_tests(title, ["-m", "gpu", "--ignore", KERNEL_TESTS], 1, _SECONDS["whole runs"]))
    else:
        why = "`make install` with FBGEMM's CUDA build"
        note(Section(True, [f"**Whole runs:** not tested; they need {why}."]))
    note(run_benchmark(with_fbgemm, _SECONDS["benchmark"]))
    print(f"Wrote {report}.")
    sys.exit(not all(section.passed for section in sections))


if __name__ == "__main__":
    main()
