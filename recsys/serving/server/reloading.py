"""Following an export's folder, however it is replaced.

A model's files stay mapped, and `cp` over a mapped file changes or removes its pages. So the model
is opened from a private copy. An export too large for that is opened in place, and answers
nothing once one of its mapped files has been written to.
"""

import logging
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from recsys.errors import UserError
from recsys.serving.export import DELTAS, copy_export, is_export
from recsys.serving.served import Served
from recsys.serving.server.metrics import ServerMetrics
from recsys.storage import Address
from recsys.storage.stores import StoreError
from recsys.storage.versions import current

_RETRY_SECONDS = 60
"""A rejected folder is tried again though it is unchanged, since a full disk may have been why."""
_JOIN_SECONDS = 10
_FIRST_TRIES = 60
_SETTLING_SECONDS = 1.0
"""A folder that can't be opened, and stays the same for so long, is not being published."""

log = logging.getLogger(__name__)

Listing = dict[Path, tuple[int, int, int, int]]
"""Each file's size, inode and times of change."""


class Watched:
    """Follows an export's folder: `served` is the newest whole model that it has held.

    `open_served(folder, verify_all)` raises to reject one. With `link`, that symbolic link always
    leads to the files of `served`, for other processes to watch.
    """

    def __init__(
        self,
        role: str,
        folder: Path,
        open_served: Callable[[Path, bool], Served],
        most_copied_bytes: float,
        metrics: ServerMetrics,
        link: Path | None = None,
    ) -> None:
        self.role, self.folder = role, folder
        self.served: Served
        self._open_served, self._most_copied_bytes = open_served, most_copied_bytes
        if isinstance(folder, Address):
            self._most_copied_bytes = math.inf
        self._metrics, self._link = metrics, link
        self._kept = ExitStack()
        self._is_in_place = False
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

    def _look(self) -> tuple[Listing, Listing]:
        return _listing(self.folder), _listing_of_deltas(self.folder)

    def _log_problem(self) -> None:
        state = "Cannot use the overwritten" if self.served.export.watch.written() else "Kept"
        log.warning("%s %s %s: %a", state, self.role, self.served.identity, self._problem)

    def _rejects_anew(self) -> bool:
        """Take up what the folder holds, if that has changed and is whole."""
        listing, deltas = self._look()
        changed = (listing, deltas) != (self._seen, self._seen_deltas)
        if not changed and not (self._problem and time.monotonic() > self._retry_at):
            return False
        problem = ""
        try:
            if listing == self._loaded and self.served.export.index:
                self._take_deltas()
            else:
                self._load(listing, verify_all=True)
        except Exception as error:  # Whatever is wrong with the new model, the old one goes on.
            if _listing(self.folder) != listing:
                return False  # It is being written, and the next look will find it changed.
            problem = str(error) if isinstance(error, UserError) else repr(error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        is_news = listing != self._seen or problem != self._problem
        self._seen, self._seen_deltas, self._problem = listing, deltas, problem
        return bool(problem) and is_news

    def _take_deltas(self) -> None:
        served = self.served.with_deltas(files := current(self.folder))
        if self._link and not self._is_in_place and (index := served.export.index):
            index.copy(files, self._link)
        self.served = served

    def _load(self, listing: Listing, verify_all: bool) -> None:
        with ExitStack() as stack:
            if listing and sum(size for size, *_ in listing.values()) <= self._most_copied_bytes:
                source = stack.enter_context(self._private_copy())
                self._require_unchanged(listing)
            else:
                source = self.folder
            try:
                served = self._open_served(source, verify_all)
            except UserError as error:
                raise UserError(str(error).replace(str(source), str(self.folder))) from None
            served.notes = [note.replace(str(source), str(self.folder)) for note in served.notes]
            if source is self.folder:
                self._require_unchanged(listing)
            if self._link:
                draft = self._link.with_suffix(".new")
                draft.symlink_to(source.absolute())
                draft.replace(self._link)
            # A mapped file needs no name, and one that has none is not left behind by a kill.
            kept = stack.pop_all() if self._link else ExitStack()
        self._metrics.expect(self.role, served.counted)
        self.served, self._is_in_place, self._loaded = served, source is self.folder, listing
        self._kept.close()
        self._kept = kept

    @contextmanager
    def _private_copy(self) -> Iterator[Path]:
        with ExitStack() as stack:
            try:
                parent = self._link.parent if self._link else None
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory("", "recsys-", parent)))
                copy_export(self.folder, copy)
            except OSError as error:
                raise UserError(
                    f"Could not make a private copy of {self.folder}: {error.strerror}. If the "
                    "temporary folder is at fault, set TMPDIR, or pass --max-copy-mb 0."
                ) from None
            yield copy

    def _require_unchanged(self, listing: Listing) -> None:
        if _listing(self.folder) != listing:
            raise UserError(f"{self.folder} changed while it was read.")


@contextmanager
def polling(polls: Sequence[Callable[[], object]], seconds: float) -> Iterator[None]:
    """Call each of `polls` every so often, in a thread."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            for poll in polls:
                poll()

    thread = threading.Thread(target=repeat, name="watcher", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        # Long enough to remove a copy that is under way. Verifying a huge export is not awaited.
        thread.join(_JOIN_SECONDS)


def _listing(folder: Path) -> Listing:
    """Without deltas. Empty for what is vanishing, or is no export and may be a huge tree."""
    with suppress(OSError):
        if is_export(files := current(folder)):
            return _stamps(path for path in files.rglob("*") if path.parent != files / DELTAS)
    return {}


def _listing_of_deltas(folder: Path) -> Listing:
    with suppress(OSError):
        return _stamps((current(folder) / DELTAS).glob("[!.]*"))
    return {}


def _stamps(paths: Iterable[Path]) -> Listing:
    files = {path: path.stat() for path in paths if path.is_file()}
    return {p: (s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for p, s in files.items()}
