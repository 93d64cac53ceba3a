"""`metrics.jsonl` and its mirror in TensorBoard events."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from recsys import comm
from recsys.runs.progress import Progress
from recsys.runs.record import JOURNAL, flatten, json_safe, read_journal
from recsys.storage import sync, write_whole, writing


class Journal:
    """Entering drops what a killed job wrote after its checkpoint. All ranks must call."""

    def __init__(self, run: Path, progress: Progress) -> None:
        self._path = run / JOURNAL
        self._events = run / "tensorboard"
        self._progress = progress
        self._writer: Any = None
        self._unmirrored: list[dict[str, Any]] = []

    def __enter__(self) -> "Journal":
        def cut() -> int:
            self._unmirrored = read_journal(self._path.parent)[: self._progress.journal_lines]
            write_whole(self._path, "".join(json.dumps(line) + "\n" for line in self._unmirrored))
            return len(self._unmirrored)

        self._progress.journal_lines = comm.on_rank_zero(cut)
        return self

    def __exit__(self, *error: object) -> None:
        if self._writer is not None:
            with suppress(OSError):
                self._writer.close()

    def write(self, line: dict[str, Any]) -> None:
        self._progress.journal_lines += 1
        if comm.rank() == 0:
            self._unmirrored.append(json_safe(line))
            with writing(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self._unmirrored[-1]) + "\n")
            self._mirror()

    def sync(self) -> None:
        if comm.rank() == 0:
            with writing(self._path):
                sync(self._path)

    def _mirror(self) -> None:
        with writing(self._events):
            if self._writer is None:
                # Imported here, so that it does not delay the first step.
                from torch.utils.tensorboard import SummaryWriter

                for old in self._events.glob("events.out.tfevents.*"):
                    old.unlink()
                self._writer = SummaryWriter(str(self._events), flush_secs=10)
            for line in self._unmirrored:
                for tag, value in flatten(line, "/"):
                    if tag not in ("step", "epoch") and value is not None:
                        self._writer.add_scalar(tag, value, line["step"])
        self._unmirrored.clear()
