"""From settings to a prepared data set: the name of its entry in the cache, and who makes it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from recsys.data.cache import cache_dir, digest_of, is_whole, noted
from recsys.data.encoder.encoder import Encoder
from recsys.data.loading.dataset import FORMAT, Dataset
from recsys.data.preparation.executor import Executor, LocalExecutor
from recsys.data.preparation.origin import Origin
from recsys.data.preparation.pinning import PinnedOf
from recsys.data.preparation.pipeline import Preparation
from recsys.data.preparation.ray_executor import RayExecutor
from recsys.data.progress import reporting
from recsys.data.settings import TIME_SPLITS, DataSettings, PrepareSettings
from recsys.errors import UserError, require

# Raised whenever the same files and settings would give other rows, to leave old caches unused.
_REVISION = 6


def prepare(
    settings: DataSettings,
    *,
    previous: Encoder | None = None,
    drop_after: int | None = None,
    progress: bool = True,
    where: PrepareSettings | None = None,
) -> Path:
    """The folder of the prepared data set, made unless the cache holds it. One process calls.

    With `previous`, that encoder's ids, guesses and transforms are kept and new ids are added.
    So are its users, items, events, side-table rows and counts. Ids that `drop_after` runs in a
    row have not seen are dropped, with all that is known of them.
    """
    measured = previous and replace(previous, refit_of=None)
    return prepare_pinned(settings, measured, drop_after, None, progress, where)


def prepare_pinned(
    settings: DataSettings,
    previous: Encoder | None,
    drop_after: int | None,
    pinned_of: PinnedOf | None,
    progress: bool = True,
    where: PrepareSettings | None = None,
) -> Path:
    """`prepare`, for tables that may have pretrained vectors. See `HeldOutRowsRefitted` too."""
    problem = f"data.split=auto is {settings.chosen_split} here. For a seed, set data.split=random"
    seeded = settings.chosen_split not in TIME_SPLITS
    require(seeded or not settings.split_seed, "split_seed", settings.split_seed, problem)
    usable = drop_after is None or (previous is not None and drop_after >= 1)
    require(usable, "drop_after", drop_after, "must be at least 1, and needs an earlier run")
    require(not settings.stream, "stream", True, "a stream is never prepared. Just train on it")
    with _executor(where, progress) as executor:
        origin = Origin.of(settings, executor)
        identity = dict(origin.identity)
        if previous is not None:
            identity["init_from"] = parentage(previous, drop_after)
        job = Preparation(origin, identity, executor, previous)
        kind = [type(settings).__name__, settings.split == "auto" and previous is not None]
        name = digest_of([FORMAT.version, _REVISION, kind, identity])
        if previous is not None and job.has_no_rows():
            return job.write_nothing(name, replace(previous, fingerprint=name))
        pinned = {}
        if pinned_of is not None:
            # The entry's name depends on the tables, which it takes a pass over the log to know.
            tables = noted(["tables", name], job.vocabulary_tables)
            pinned = {table: its for table in tables if (its := pinned_of(table))}
        if pinned:
            name = digest_of([name, {t: [c.digest() for c in its] for t, its in pinned.items()}])
        return job.run(name, partial(job.fit_and_write, name, drop_after, pinned))


def prepare_again(
    origin: Origin, identity: dict[str, str], encoder: Encoder, where: PrepareSettings | None = None
) -> Path:
    """The data set that `encoder` was fitted to. Nothing is guessed or fitted a second time."""
    with _executor(where) as executor:
        if is_whole(first := cache_dir() / "prepared" / encoder.fingerprint):
            return first
        # Under a name of its own, since it lacks what a new warm start needs.
        job = Preparation(origin, identity, executor, encoder)
        name = digest_of([encoder.fingerprint, "again"])
        if job.has_no_rows():
            return job.write_nothing(name, encoder)
        return job.run(name, partial(job.write_with, encoder))


def prepare_refit(settings: DataSettings, measured: Dataset, where: PrepareSettings) -> Path:
    """The rows that `measured` holds out, as a training split.

    Its encoder is that of a run on all rows, with the features and transforms of `measured`.
    """
    with _executor(where) as executor:
        origin, encoder = Origin.of(settings, executor), measured.encoder
        if not origin.matches(measured.identity):
            raise UserError("The data changed while it was being read. Start again.")
        identity = measured.identity | {"data.refit": "true"}
        name = digest_of([FORMAT.version, _REVISION, encoder.fingerprint, identity])
        job = Preparation(origin, identity, executor, encoder)
        return job.run(name, partial(job.refit, name, encoder))


def parentage(previous: Encoder, drop_after: int | None) -> str:
    """How a warm start's identity names the run that it starts from."""
    return f"data {previous.fingerprint}, drop_after={drop_after}"


@contextmanager
def one_message() -> Iterator[None]:
    """Report a failure of the disk or the store as a mistake that the user can mend."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"The data could not be prepared in {cache_dir()}: {error}. "
            "RECSYS_CACHE_DIR chooses that folder."
        ) from None


@contextmanager
def _executor(where: PrepareSettings | None, progress: bool = True) -> Iterator[Executor]:
    """It starts nothing until it has jobs."""
    where = where or PrepareSettings()
    with one_message(), reporting(progress) as report:
        executor: Executor = LocalExecutor(report, where.workers)
        if where.engine == "ray":
            executor = RayExecutor(report, where.address, where.workers)
        with closing(executor):
            yield executor
