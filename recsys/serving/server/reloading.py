"""Following an export's folder, however it is replaced.

A model's files stay mapped, and `cp` over a mapped file changes or removes its pages. So the model
is opened from a private copy. An export too large for that is opened in place, and answers
nothing once one of its mapped files has been written to.
"""

import logging
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from recsys.errors import UserError
from recsys.serving.export import Stamps, copy_export, file_stamps
from recsys.serving.served import Served
from recsys.serving.server.blend import blend_of
from recsys.serving.server.events import EventFolder
from recsys.serving.server.metrics import ServerMetrics
from recsys.serving.server.options import ServerOptions
from recsys.storage import Address
from recsys.storage.stores import StoreError
from recsys.storage.versions import current

_RETRY_SECONDS = 60
"""A rejected folder is tried again though it is unchanged, since a full disk may have been why."""
_FIRST_TRIES = 60
_SETTLING_SECONDS = 1.0
"""A folder that can't be opened, and stays the same for so long, is not being published."""

log = logging.getLogger(__name__)


class Watched:
    """Follows the folder of `model` or `ranker`: `served` is the newest whole export it has held.

    With `link`, that symbolic link always leads to the files of `served`, for workers to watch.
    """

    def __init__(
        self,
        role: str,
        folder: Path,
        options: ServerOptions,
        metrics: ServerMetrics,
        link: Path | None = None,
        events: EventFolder | None = None,
    ) -> None:
        self.role, self.folder = role, folder
        self.served: Served
        self._options, self._metrics, self._link, self._events = options, metrics, link, events
        self._kept = ExitStack()
        self._problem, self._retry_at = "", 0.0
        self._load_first()

    def notes(self) -> list[str]:
        in_place = (
            f"{self.folder} is over --max-copy-mb, so it is used in place. Replace it by a rename, "
            "a link or `recsys export --replace`, and never write over its files."
        )
        return self.served.notes + [in_place] * self._is_in_place

    def poll(self) -> None:
        """Look at the folder once, and tell the log and the metrics of any news."""
        before = self.served.identity
        try:
            rejects = self._rejects_anew()
        except StoreError as error:
            rejects, self._problem, self._retry_at = not self._problem, str(error), 0.0
        if rejects:
            self._log_problem()
            self._metrics.reloads.labels(self.role, "rejected").inc()
        elif self.served.identity != before:
            news = f"Switched to {self.role} {self.served.identity} from {self.folder}."
            log.info("%s", " ".join([news, *self.notes()]))
            self._metrics.reloads.labels(self.role, "switched").inc()
        self._metrics.stale.labels(self.role).set(bool(self._problem))

    def follow(self) -> None:
        """As `poll`, behind a link whose owner has already counted the news."""
        if self._rejects_anew():
            self._log_problem()

    def close(self) -> None:
        self._kept.close()

    def _load_first(self) -> None:
        """There is no older model to go on with, so a publication under way is waited for."""
        for attempt in range(1, _FIRST_TRIES + 1):
            self._seen, self._seen_deltas = before = self._look()
            try:
                return self._load(self._seen, verify_all=attempt > 1)
            except UserError:
                time.sleep(_SETTLING_SECONDS)
                if self._look() == before or attempt == _FIRST_TRIES:
                    raise

    def _look(self) -> tuple[Stamps, Stamps]:
        return file_stamps(self.folder), file_stamps(self.folder, of_deltas=True)

    def _log_problem(self) -> None:
        state = "Cannot use the overwritten" if self.served.export.watch.written() else "Kept"
        log.warning("%s %s %s: %a", state, self.role, self.served.identity, self._problem)

    def _rejects_anew(self) -> bool:
        """Take up what the folder holds, if that has changed and is whole."""
        stamps, deltas = self._look()
        changed = (stamps, deltas) != (self._seen, self._seen_deltas)
        if not changed and not (self._problem and time.monotonic() > self._retry_at):
            return False
        problem = ""
        try:
            if stamps == self._loaded and self.served.export.index:
                self._take_deltas()
            else:
                self._load(stamps, verify_all=True)
        except Exception as error:  # Whatever is wrong with the new model, the old one goes on.
            if file_stamps(self.folder) != stamps:
                return False  # It is being written, and the next look will find it changed.
            problem = str(error) if isinstance(error, UserError) else repr(error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        is_news = stamps != self._seen or problem != self._problem
        self._seen, self._seen_deltas, self._problem = stamps, deltas, problem
        return bool(problem) and is_news

    def _take_deltas(self) -> None:
        served = self.served.with_deltas(files := current(self.folder))
        if self._link and not self._is_in_place and (index := served.export.index):
            index.copy(files, self._link)
        if served is not self.served:
            self._use(served)

    def _use(self, served: Served) -> None:
        if self._events:
            self._events.follow(self.role, served)
        self.served = served

    def _load(self, stamps: Stamps, verify_all: bool) -> None:
        fits = sum(size for size, *_ in stamps.values()) <= self._options.max_copy_mb * 1e6
        in_place = not (stamps and (fits or isinstance(self.folder, Address)))
        with ExitStack() as stack:
            source = self.folder
            if not in_place:
                source = self._private_copy(stack)
                self._require_unchanged(stamps)
            try:
                served = self._open(source, verify_all)
            except UserError as error:
                raise UserError(str(error).replace(str(source), str(self.folder))) from None
            served.notes = [note.replace(str(source), str(self.folder)) for note in served.notes]
            if in_place:
                self._require_unchanged(stamps)
            if self._link:
                staging = self._link.with_suffix(".new")
                staging.symlink_to(source.absolute())
                staging.replace(self._link)
            # A mapped file needs no name, and one that has none is not left behind by a kill.
            kept = stack.pop_all() if self._link else ExitStack()
        self._metrics.expect(self.role, served.counted)
        self._use(served)
        self._is_in_place, self._loaded = in_place, stamps
        self._kept.close()
        self._kept = kept

    def _open(self, folder: Path, verify_all: bool) -> Served:
        """Open the export or its copy, and refuse one that doesn't suit its role."""
        options, ranks = self._options, self.role == "ranker"
        cls = options.ranker_class if ranks else options.model_class
        served = Served.open(folder, cls, verify_all=verify_all)
        if options.ranker and not ranks and not served.retrieves:
            raise UserError(f"--ranker needs candidates, and {folder} is not a retrieval model.")
        if ranks and served.retrieves:
            raise UserError(f"--ranker {folder}: it is a retrieval model, and not a ranking one.")
        if ranks and "item" not in served.encoder.transforms.schema.roles:
            raise UserError(f"--ranker {folder}: it has no items. Train it with data.item set.")
        if ranks:
            blend_of(served, options.blend, "--blend")
        return served

    def _private_copy(self, stack: ExitStack) -> Path:
        parent = self._link.parent if self._link else None
        try:
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory("", "recsys-", parent)))
            copy_export(self.folder, copy)
        except OSError as error:
            raise UserError(
                f"Could not make a private copy of {self.folder}: {error.strerror}. If the "
                "temporary folder is at fault, set TMPDIR, or pass --max-copy-mb 0."
            ) from None
        return copy

    def _require_unchanged(self, stamps: Stamps) -> None:
        if file_stamps(self.folder) != stamps:
            raise UserError(f"{self.folder} changed while it was read.")
