"""`trainer.profile=true`: a torch profiler trace of a few steps, and where their time goes."""

import os
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from recsys import distributed
from recsys.distributed import say
from recsys.storage import atomic_write, writing

_PREFIX = "step: "
_SKIPPED = 10
_TRACED = 20
_OPERATORS = 10


class StepProfiler:
    """Does nothing unless `steps`, the number that remain to be trained, is above 0."""

    def __init__(self, folder: Path, device: torch.device, steps: int) -> None:
        self._path = folder / "profile" / f"rank-{distributed.rank()}.json"
        self._on_cuda = device.type == "cuda"
        # The first steps compile kernels and allocate buffers.
        self._wait = min(_SKIPPED, steps // 2) if steps > 0 else -1
        self._traced = 0
        self._profile: profile | None = None

    def __enter__(self) -> "StepProfiler":
        self._start_if_due()
        return self

    def __exit__(self, *error: object) -> None:
        self._finish()

    def phase(self, name: str) -> AbstractContextManager[Any]:
        return record_function(_PREFIX + name) if self._profile else nullcontext()

    def step(self) -> None:
        if self._profile:
            self._traced += 1
            if self._traced == _TRACED:
                self._finish()
        elif self._wait > 0:
            self._wait -= 1
            self._start_if_due()

    def _start_if_due(self) -> None:
        if self._wait == 0:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or every rank prints two lines.
            activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * self._on_cuda
            self._profile = profile(activities=activities, acc_events=True)
            self._profile.start()

    def _finish(self) -> None:
        trace, self._profile = self._profile, None
        if trace is None:
            return
        trace.stop()
        if self._traced:
            with atomic_write(self._path) as draft, writing(self._path):
                trace.export_chrome_trace(str(draft))
            say(self._breakdown(trace))

    def _breakdown(self, trace: profile) -> str:
        events = [e for e in trace.events() or () if e.device_type == torch.autograd.DeviceType.CPU]
        spans = [event for event in events if event.name.startswith(_PREFIX)]
        phases: Counter[str] = Counter()
        operators: Counter[str] = Counter()
        for span in spans:
            phases[span.name.removeprefix(_PREFIX)] += span.cpu_time_total
        for event in events:
            # By time, not by parent: backward and collectives run on other threads.
            began = event.time_range.start
            if not event.name.startswith(_PREFIX) and any(
                span.time_range.start <= began < span.time_range.end for span in spans
            ):
                own = event.self_device_time_total if self._on_cuda else event.self_cpu_time_total
                operators[event.name] += own
        total = phases.total()

        def rows(times: list[tuple[str, int]]) -> list[str]:
            return [
                f"  {micros / self._traced / 1000:9.2f} ms {micros / total:6.1%}  {name[:70]}"
                for name, micros in times
            ]

        return "\n".join(
            [
                f"A step takes {total / self._traced / 1000:.2f} ms on rank 0 "
                f"(the mean of {self._traced}, under the profiler):",
                *rows(list(phases.items())),
                f"Operators with the most {'GPU' if self._on_cuda else 'CPU'} time of their own:",
                *rows(operators.most_common(_OPERATORS)),
                f"Each rank's trace is in {self._path.parent}. Open it in Perfetto or "
                "chrome://tracing.",
            ]
        )
