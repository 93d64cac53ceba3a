"""The run folder: its name, its lock and the files that describe the run."""

import itertools
import os
import re
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from recsys import distributed
from recsys.checkpoint.manifest import Checkpoint
from recsys.checkpoint.progress import REFIT
from recsys.checkpoint.store import CheckpointStore, best_checkpoint
from recsys.errors import UserError
from recsys.runs.record import FORMAT, IMPORTANCE, METRICS_LOG, RACE, SLICES, json_safe
from recsys.sharding import Plan
from recsys.storage import Address, discard_drafts_of, write_whole, writing
from recsys.storage.lease import Held, Lease
from recsys.storage.ownership import holds, require_ours, stored_json
from recsys.storage.paths import fences

_OWN_FILES = (
    *(".owner", "config.yaml", "data.json", "plan.txt", "plan.json"),
    *(METRICS_LOG, "curves.json", "summary.json", "report.html", "tracking.json"),
    *(SLICES, IMPORTANCE, RACE, "recommender.npz"),
)
_OWN_IN_FOLDERS = {
    "checkpoints": "step-*",
    "tensorboard": "events.out.tfevents.*",
    "profile": "rank-*.json",
}
_calls = itertools.count()


def new_run_dir(root: Path, label: str) -> Path:
    """A new folder `root/<time>-<label>`, or after a torchrun restart the same one as before.

    All ranks must call.
    """
    return Path(same_after_restart(lambda: str(_make_unique(root, label))))


def same_after_restart(choose: Callable[[], str]) -> str:
    """What rank 0 chooses, or chose before a torchrun restart. All ranks must call."""
    note = _note_for_restarts(next(_calls))
    remembered = distributed.gather_objects(note.read_text() if note and note.exists() else "")
    chosen = next(filter(None, remembered), None) or distributed.on_rank_zero(choose)
    if note and os.environ.get("LOCAL_RANK") == "0":
        write_whole(note, chosen)
    return chosen


def _note_for_restarts(call: int) -> Path | None:
    """A file in the launcher's own folder, which lasts exactly as long as the job."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if len(error_file.parents) < 3 or not error_file.parents[1].name.startswith("attempt_"):
        return None
    return error_file.parents[2] / f"recsys-run-{call}"


def _make_unique(root: Path, label: str) -> Path:
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}-{re.sub(r'[^A-Za-z0-9_.-]+', '_', label)[:80]}"
    path, number = root / name, 1
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                path.mkdir()
                return path
            except FileExistsError:
                number += 1
                path = root / f"{name}-{number}"


def is_run(folder: Path) -> bool:
    """Whether a job has claimed it, which makes the names of a run's files ours."""
    return bool(
        holds(folder / ".owner", rb"\Aprocess \d+ on .*\n[0-9a-f]{32}\n")
        or stored_json(folder / "plan.json", FORMAT, "world_size", "shards")
        or CheckpointStore(folder).newest()
    )


class RunFolder:
    """Held by one live job at a time. All ranks must enter, and all must call its methods."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = CheckpointStore(path, self.require_owner)
        self._lease = Lease(path / ".run")
        self._fenced: list[Address] = []

    def __enter__(self) -> "RunFolder":
        try:
            token = distributed.on_rank_zero(self._claim)
            distributed.together(lambda: self._check_shared(token))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        while self._fenced:
            fences.pop(self._fenced.pop(), None)
        self._lease.release()

    def fence(self, folder: Path) -> None:
        """In a store, rank 0 then changes what is in `folder` only while the run is this job's."""
        if isinstance(folder, Address) and distributed.rank() == 0:
            fences[folder] = self.require_owner
            self._fenced.append(folder)

    @property
    def is_lost(self) -> bool:
        """As rank 0 last saw it."""
        return self._lease.is_lost

    def require_owner(self) -> None:
        """Rank 0 alone calls."""
        if not self._lease.check():
            raise UserError(
                f"run_dir={self.path} has been taken over by another job, or removed, while this "
                "one stood still. This one stops, and writes nothing more."
            )

    def describe(self, config: str, plan: Plan) -> None:
        """Write `config.yaml`, `plan.txt` and, for the report, `plan.json`."""

        def write() -> None:
            write_whole(self.path / "config.yaml", config)
            write_whole(self.path / "plan.txt", plan.render().rstrip("\n") + "\n")

        distributed.on_rank_zero(write)
        shards = [asdict(shard) for shard in plan.shards]
        self.write_json("plan.json", {"world_size": distributed.world_size(), "shards": shards})

    def write_json(
        self, name: str, content: dict[str, Any], indent: int | None = None
    ) -> dict[str, Any]:
        """Write `content` with the format's version, and return what was written."""
        content = json_safe({"format": FORMAT.version, **content})
        distributed.on_rank_zero(lambda: FORMAT.write(self.path / name, content, indent))
        return content

    def remove(self, *names: str) -> None:
        def unlink() -> None:
            with writing(self.path):
                for name in names:
                    (self.path / name).unlink(missing_ok=True)

        distributed.on_rank_zero(unlink)

    def _claim(self) -> str:
        owner = self.path / ".owner"
        self._check_nothing_is_lost()
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lease.acquire()
            except Held as holder:
                raise UserError(
                    f"run_dir={self.path} is in use by another job ({holder}). "
                    "Wait for it, stop it, or choose another run_dir."
                ) from None
        self.fence(self.path)
        for name in _OWN_FILES:  # Another command may be writing its output here.
            discard_drafts_of(self.path / name)
        token = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n"
        write_whole(owner, token)
        return token

    def _check_nothing_is_lost(self) -> None:
        """With no checkpoint to continue from, a job starts over and replaces the run's files."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run_dir={self.path} is a file. Give a folder, new or of a run.")
        if not is_run(self.path):
            files = [self.path / name for name in _OWN_FILES]
            files += [
                it for n, glob in _OWN_IN_FOLDERS.items() for it in (self.path / n).glob(glob)
            ]
            harm = f"A new run in run_dir={self.path} would overwrite its "
            way = "give a new or an empty folder"
            require_ours(
                files, lambda _: False, lambda it: harm + str(it.relative_to(self.path)), way
            )
        elif not self.checkpoints.steps() and (self.path / "summary.json").exists():
            raise UserError(
                f"run_dir={self.path} has no checkpoint to continue from, and a new run would "
                "overwrite its summary.json. Give a new or an empty folder."
            )

    def _check_shared(self, token: str) -> None:
        with suppress(OSError):
            # Listing the folder makes a network file system drop what it has cached about it.
            list(self.path.iterdir())
            if (self.path / ".owner").read_text() == token:
                return
        raise UserError(
            f"Rank {distributed.rank()} on {socket.gethostname()} does not see the same run folder "
            f"{self.path} as rank 0. Put run_dir on storage that all machines share."
            " An object store will do."
        )


def final_checkpoint(run: Path) -> Checkpoint:
    """The refit's, where a finished run has one, and otherwise `best_checkpoint`."""
    summary = run / "summary.json"
    is_refitted = summary.is_file() and REFIT in FORMAT.read(summary)
    return best_checkpoint(run / REFIT if is_refitted else run)
