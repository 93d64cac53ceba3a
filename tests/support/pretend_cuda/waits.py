"""Count how often the host waits for the GPU in a steady training step, by source line.

python -m tests.support.pretend_cuda.waits [--ranks N] [--logged] [key=value ...]
"""

import argparse
import contextlib
import io
import sys
import tempfile
import threading
import traceback
from collections import Counter
from pathlib import Path

from tests.support.pretend_cuda import device
from tests.support.pretend_cuda.launching import DEVICES, run_on_pretend_gpus

_PACKAGE = Path(__file__).parents[3] / "recsys"

UNSTEADY_STEPS = 3
"""The first step fills caches, and DDP lays out its buckets in the next two."""


@contextlib.contextmanager
def counting_waits():
    """In a rank on the pretend device: the block's waits, by source line and cause."""
    waits = Counter()
    device.on_sync.append(lambda cause: waits.update([f"{culprit()}: {cause}"]))
    try:
        yield waits
    finally:
        device.on_sync.pop()


def culprit():
    """The package's innermost line on the stack."""
    # Backward has a thread of its own, whose stack is empty unless it has called into Python.
    frames = sys._current_frames()
    for thread in (threading.current_thread(), threading.main_thread()):
        for frame, line in traceback.walk_stack(frames[thread.ident]):
            if (file := Path(frame.f_code.co_filename)).is_relative_to(_PACKAGE):
                return f"{file.relative_to(_PACKAGE.parent)}:{line} {frame.f_code.co_name}"
    return "outside the package"


def take_steps(step, count, done=0, logged=False, counting=counting_waits):
    """Each step's loss, and its waits. Every one of them fetches a batch ahead."""
    batches, losses, waits = step.batches(done, done + count + 2), [], []
    for _ in range(count):
        with counting() as counted:
            if logged:
                step.tables.measure_next_step()
            losses.append(step.take(*next(batches))[0])
            if logged:
                step.tables.statistics()
        waits.append(counted)
    return [loss.read() for loss in losses], waits


def worst_step(overrides, folder, logged=False, counting=counting_waits):
    from recsys.app.training import open_trainer
    from tests.support.runs import config_of

    small = ["data.rows=1000"] * (not any(each.startswith("data=") for each in overrides))
    config = config_of([*small, "trainer.batch_size=16", *overrides], folder, "device=cuda")
    with contextlib.redirect_stdout(io.StringIO()), open_trainer(config) as trainer:
        _, waits = take_steps(trainer.step, UNSTEADY_STEPS + 3, logged=logged, counting=counting)
        return max(waits[UNSTEADY_STEPS:], key=Counter.total)


def report(description, counting):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("overrides", nargs="*", help="as for `recsys train`")
    parser.add_argument("--ranks", type=int, default=1, choices=range(1, DEVICES + 1))
    parser.add_argument("--logged", action="store_true", help="a step that measures its tables")
    given = parser.parse_intermixed_args()
    if reason := device.obstacle():
        parser.error(reason)
    with tempfile.TemporaryDirectory() as folder:
        ranks = run_on_pretend_gpus(
            given.ranks, worst_step, given.overrides, f"{folder}/run", given.logged, counting
        )
    waits = max(ranks, key=Counter.total)  # A step takes as long as its slowest rank.
    for where, count in waits.most_common():
        print(f"{count:4}  {where}")
    print(f"{waits.total():4}  in a step")


if __name__ == "__main__":
    report(__doc__, counting_waits)
