"""Running commands and tests side by side, and stopping them at a deadline."""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_GRACE_SECONDS = 5
_OUTCOME = re.compile(r"(tests/.*::.*?) (PASSED|FAILED|ERROR|SKIPPED)")


@dataclass(frozen=True)
class Section:
    passed: bool
    lines: list[str]


def python(*arguments: str, **environment: str) -> list[str]:
    """A command for `run_together`."""
    settings = [f"{name}={value}" for name, value in environment.items()]
    return ["env", *settings, sys.executable, "-u", *arguments]


def run_together(
    commands: Sequence[Sequence[str]], deadline: float
) -> list[tuple[int | None, str]]:
    """Each one's exit status, or None if `time.monotonic` passed `deadline`, and its output."""
    results = []
    with contextlib.ExitStack() as stack:
        running = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(_kill, process)
            running.append((process, log))
        statuses = [_wait(process, deadline) for process, _ in running]
        for process, _ in running:
            _interrupt(process, stack)
        grace = time.monotonic() + _GRACE_SECONDS
        for status, (process, log) in zip(statuses, running, strict=True):
            _wait(process, grace)
            log.seek(0)
            results.append((status, log.read()))
    return results


def _wait(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(0, deadline - time.monotonic()))
    return process.returncode


def _interrupt(process: subprocess.Popen[bytes], stack: contextlib.ExitStack) -> None:
    """pytest then prints its failures. torchrun's ranks could outlive it, and are killed later."""
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            stack.callback(_kill, child)
        process.send_signal(signal.SIGINT)


def _kill(process: psutil.Process | subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def run_tests(
    title: str, selection: list[str], workers: int, deadline: float, launcher: Sequence[str] = ()
) -> Section:
    """Most of their time goes on starting and compiling, so several processes share the GPU."""
    start, pytest = time.monotonic(), python("-m", "pytest", "-p", "no:cacheprovider")
    ((status, said),) = run_together([[*pytest, "--collect-only", "-q", *selection]], deadline)
    names = [line for line in said.splitlines() if line.startswith("tests/") and "::" in line]
    if status != 0:
        return Section(False, [f"**{title}:** could not be collected.", *quoted(said)])
    shares = [names[worker::workers] for worker in range(min(workers, len(names)))]
    commands = [[*launcher, *pytest, "-v", "--tb=short", "--color=no", *share] for share in shares]
    results = run_together(commands, deadline)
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
    if reasons := [*dict.fromkeys(it for it in printed if re.match(r"E +[\w.]*Error\b", it))]:
        lines += quoted("\n".join(reasons))
    return Section(not bad and all(status == 0 for status, _ in results), lines)


def quoted(said: str) -> list[str]:
    """The end of a command's output, as a Markdown block."""
    return ["", *(f"    {line}" for line in said.splitlines()[-12:]), ""]
