"""`metrics.jsonl` and its mirror in TensorBoard events."""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from recsys import distributed
from recsys.checkpoint.progress import Progress
from recsys.runs.record import METRICS_LOG, json_safe, read_metrics_log
from recsys.storage import Address, AtomicWrite, discard_drafts_of, sync, write_whole, writing
from recsys.storage.formats import flatten
from recsys.storage.moving import upload_folder

_EVENTS = "tensorboard"
_UPLOAD_SECONDS = 30


class MetricsLog:
    """Entering drops what a killed job wrote after its checkpoint. All ranks must call.

    An object can't be added to, so a run in a store has both on rank 0's disk, and uploads them.
    """

    def __init__(self, run: Path, progress: Progress) -> None:
        self._run = self._folder = run
        self._progress = progress
        self._writer: Any = None
        self._unmirrored: list[dict[str, Any]] = []
        self._upload_at = 0.0

    def __enter__(self) -> "MetricsLog":
        def cut() -> int:
            if isinstance(self._run, Address):
                discard_drafts_of(self._run / METRICS_LOG)
                self._folder = AtomicWrite.of(self._run / METRICS_LOG).path
            self._unmirrored = read_metrics_log(self._run)[: self._progress.metrics_log_lines]
            text = "".join(json.dumps(line) + "\n" for line in self._unmirrored)
            write_whole(self._folder / METRICS_LOG, text)
            self._upload()
            return len(self._unmirrored)

        self._progress.metrics_log_lines = distributed.on_rank_zero(cut)
        return self

    def __exit__(self, *error: object) -> None:
        if self._writer is not None:
            with suppress(OSError):
                self._writer.close()
        if self._folder != self._run:
            shutil.rmtree(self._folder, ignore_errors=True)

    def write(self, line: dict[str, Any]) -> None:
        self._progress.metrics_log_lines += 1
        if distributed.rank() == 0:
            self._unmirrored.append(json_safe(line))
            with (
                writing(path := self._folder / METRICS_LOG),
                path.open("a", encoding="utf-8") as file,
            ):
                file.write(json.dumps(self._unmirrored[-1]) + "\n")
            self._mirror()
            if time.monotonic() > self._upload_at:
                self._upload()

    def sync(self) -> None:
        """Make all lines last."""
        if distributed.rank() == 0:
            with writing(self._folder / METRICS_LOG):
                sync(self._folder / METRICS_LOG)
            self._upload()

    def _upload(self) -> None:
        if isinstance(self._run, Address):
            began = time.monotonic()
            if self._writer is not None:
                self._writer.flush()
            upload_folder(self._folder, self._run)
            self._upload_at = began + max(_UPLOAD_SECONDS, 50 * (time.monotonic() - began))

    def _mirror(self) -> None:
        with writing(self._run / _EVENTS):
            if self._writer is None:
                # Imported here, so that it does not delay the first step.
                from torch.utils.tensorboard import SummaryWriter

                for old in (self._run / _EVENTS).glob("events.out.tfevents.*"):
                    old.unlink()
                self._writer = SummaryWriter(str(self._folder / _EVENTS), flush_secs=10)
            for line in self._unmirrored:
                for tag, value in flatten(line, "/"):
                    if tag not in ("step", "epoch") and isinstance(value, int | float):
                        self._writer.add_scalar(tag, value, line["step"])
        self._unmirrored.clear()
