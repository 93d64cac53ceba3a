"""`trainer.profile=true`: a torch profiler trace of a few steps, and where their time goes."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerAction, ProfilerActivity, profile, record_function

from recsys import distributed
from recsys.distributed import say
from recsys.storage import atomic_write, writing
from recsys.training.step import Phase

_PREFIX = "step: "
_SKIPPED = 10
_TRACED = 20
_OPERATORS = 10


@contextmanager
def profiling(
    folder: Path, device: torch.device, steps: int
) -> Iterator[tuple[Phase, Callable[[], object]]]:
    """Trace some of the `steps` to come, if any. Yields what marks a phase, and a step's end."""
    if steps <= 0:
        yield nullcontext, lambda: None
        return
    path, on_cuda = folder / "profile" / f"rank-{distributed.rank()}.json", device.type == "cuda"
    first = min(_SKIPPED, steps // 2)  # The first steps compile kernels and allocate buffers.
    actions = dict.fromkeys(range(first, first + _TRACED), ProfilerAction.RECORD)
    actions[max(actions)] = ProfilerAction.RECORD_AND_SAVE

    def report(trace: profile) -> None:
        if (traced := trace.step_num - first) > 0:
            with atomic_write(path) as draft, writing(path):
                trace.export_chrome_trace(str(draft))
            say(_breakdown(trace, traced, on_cuda))
            say(f"Each rank's trace is in {path.parent}. Open it in Perfetto or chrome://tracing.")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or every rank prints two lines.
    with profile(
        activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * on_cuda,
        schedule=lambda step: actions.get(step, ProfilerAction.NONE),
        on_trace_ready=report,
        acc_events=True,
    ) as trace:
        yield lambda name: record_function(_PREFIX + name), trace.step


def _breakdown(trace: profile, steps: int, on_cuda: bool) -> str:
    events = [e for e in trace.events() or () if e.device_type == torch.autograd.DeviceType.CPU]
    spans = [event.time_range for event in events if event.name.startswith(_PREFIX)]
    phases: Counter[str] = Counter()
    operators: Counter[str] = Counter()
    for event in events:
        if event.name.startswith(_PREFIX):
            phases[event.name.removeprefix(_PREFIX)] += event.cpu_time_total
        # By time, not by parent: backward and collectives run on other threads.
        elif any(span.start <= event.time_range.start < span.end for span in spans):
            own = event.self_device_time_total if on_cuda else event.self_cpu_time_total
            operators[event.name] += own
    total = phases.total()

    def rows(times: list[tuple[str, int]]) -> str:
        return "\n".join(
            f"  {micros / steps / 1000:9.2f} ms {micros / total:6.1%}  {name[:70]}"
            for name, micros in times
        )

    return (
        f"A step takes {total / steps / 1000:.2f} ms on rank 0 "
        f"(the mean of {steps}, under the profiler):\n{rows(list(phases.items()))}\n"
        f"Operators with the most {'GPU' if on_cuda else 'CPU'} time of their own:\n"
        f"{rows(operators.most_common(_OPERATORS))}"
    )
