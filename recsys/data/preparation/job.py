"""From settings to a prepared data set in the cache."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.cache import build_once, cache_dir, digest_of, is_whole, noted
from recsys.data.cells.chunk import Malformed, Notation
from recsys.data.encode.encoder import Encoder
from recsys.data.encode.parsing import Side
from recsys.data.encode.transforms import Transforms
from recsys.data.encode.vocabulary import Carried
from recsys.data.infer.leaks import refuse_guessed
from recsys.data.infer.resolve import Resolved, resolve
from recsys.data.infer.sources import Sources
from recsys.data.infer.survey import Survey
from recsys.data.load.dataset import FORMAT, TOO_SHORT, Dataset
from recsys.data.preparation.description import describe, remembered_notes
from recsys.data.preparation.engines.engine import Engine
from recsys.data.preparation.engines.local import LocalEngine
from recsys.data.preparation.engines.on_ray import RayEngine
from recsys.data.preparation.fitting import fit
from recsys.data.preparation.leaving_out import notes_on_held_out
from recsys.data.preparation.origin import Origin
from recsys.data.preparation.overlap import Overlap
from recsys.data.preparation.pieces.cutting import LogPiece, cut, is_large
from recsys.data.preparation.pieces.shelf import Shelf
from recsys.data.preparation.pieces.surveying import survey_in_pieces
from recsys.data.preparation.pieces.workshop import Workshop
from recsys.data.preparation.pinning import IdColumn, PinnedOf
from recsys.data.preparation.sides import read_sides
from recsys.data.preparation.staging import Staged
from recsys.data.preparation.writing import RowSummary, write_rows
from recsys.data.progress import Report, reporting, tell
from recsys.data.read.source import EmptyFileError
from recsys.data.schema import Schema
from recsys.data.settings import PARTS, TIME_SPLITS, DataSettings, PrepareSettings
from recsys.errors import SettingError, UserError, require

# Raised whenever the same files and settings would give other rows, to leave old caches unused.
_REVISION = 6
_MOST_BYTES_WITHOUT_ROWS = 2**20
_UNMEASURED = {TOO_SHORT: True}


class HeldOutRowsRefitted(Exception):
    """The earlier run's refit has trained on rows that this data set holds out."""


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
    with one_message(), reporting(progress) as report, _engine(where) as engine:
        report("checking the files", 0)
        origin = Origin.of(settings)
        identity = dict(origin.identity)
        if previous is not None:
            identity["init_from"] = parentage(previous, drop_after)
        job = _Job(origin, identity, report, engine, previous)
        name = digest_of([FORMAT.version, _REVISION, type(settings).__name__, identity])
        if previous is not None and job.has_no_rows():
            return job.write_nothing(name, replace(previous, fingerprint=name))
        pinned = {}
        if pinned_of is not None:
            # The entry's name depends on the tables, which it takes a pass over the log to know.
            tables = noted(["tables", name], job.vocabulary_tables)
            pinned = {table: its for table in tables if (its := pinned_of(table, tables[table]))}
        if pinned:
            name = digest_of([name, {t: [c.digest() for c in its] for t, its in pinned.items()}])
        return job.run(name, name, partial(job.fit_and_write, name, drop_after, pinned))


def prepare_again(
    origin: Origin, identity: dict[str, str], encoder: Encoder, where: PrepareSettings | None = None
) -> Path:
    """The data set that `encoder` was fitted to. Nothing is guessed or fitted a second time."""
    name = encoder.fingerprint
    if encoder.released:
        name = digest_of([1, 2, type(origin.settings).__name__, identity])
    with one_message(), reporting(True) as report, _engine(where) as engine:
        if is_whole(first := cache_dir() / "prepared" / name):
            return first
        # Under a name of its own, since it lacks what a new warm start needs.
        job = _Job(origin, identity, report, engine)
        name = digest_of([name, "again"])
        if job.has_no_rows():
            return job.write_nothing(name, encoder)
        return job.run(name, encoder.fingerprint, partial(job.write_with, name, encoder))


def prepare_refit(settings: DataSettings, measured: Dataset, where: PrepareSettings) -> Path:
    """The rows that `measured` holds out, as a training part.

    Its encoder is that of a run on all these rows, with the features and transforms of `measured`.
    """
    encoder = measured.encoder
    with one_message(), reporting(True) as report, _engine(where) as engine:
        origin = Origin.of(settings, encoder.released)
        identity = measured.identity | {"data.refit": "true"}
        if origin.identity != {
            key: it for key, it in measured.identity.items() if key != "init_from"
        }:
            raise UserError("The data changed while it was being read. Start again.")
        name = digest_of([FORMAT.version, _REVISION, encoder.fingerprint, identity])
        job = _Job(origin, identity, report, engine, encoder)
        return job.run(name, encoder.fingerprint, partial(job.refit, name, encoder))


def parentage(previous: Encoder, drop_after: int | None) -> str:
    return f"data {previous.fingerprint}, drop_after={drop_after}"


@contextmanager
def one_message() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"The data could not be prepared in {cache_dir()}: {error}. "
            "RECSYS_CACHE_DIR chooses that folder."
        ) from None


def _engine(where: PrepareSettings | None) -> closing[Engine]:
    """It starts nothing until it has jobs."""
    where = where or PrepareSettings()
    on_ray = where.engine == "ray"
    return closing(
        RayEngine(where.address, where.workers) if on_ray else LocalEngine(where.workers)
    )


class _Job:
    def __init__(
        self,
        origin: Origin,
        identity: dict[str, str],
        report: Report,
        engine: Engine,
        previous: Encoder | None = None,
    ) -> None:
        self._origin, self._identity, self._report = origin, identity, report
        self._engine, self._previous = engine, previous
        self._earlier = previous.transforms if previous else None
        for listing in origin.files.values():
            for note in listing.notes:
                tell(note)

    @cached_property
    def _sources(self) -> Sources:
        earlier = self._earlier.schema if self._earlier else None
        return Sources(self._origin.located, self._origin.files, earlier)

    @cached_property
    def _malformed(self) -> Malformed:
        return self._sources.malformed()

    @cached_property
    def _workshop(self) -> Workshop | None:
        """For a large log."""
        if not is_large(self._sources.parts.values()):
            return None
        self._engine.start()
        return Workshop(self._engine, Shelf.of_log(str(self._origin.located.path)), self._report)

    @cached_property
    def _pieces(self) -> dict[str, list[LogPiece]]:
        shop, parts = self._workshop, self._sources.parts
        return {part: cut(source, shop) for part, source in parts.items()} if shop else {}

    @cached_property
    def _resolved(self) -> Resolved:
        earlier = self._earlier.schema if self._earlier else None
        survey = partial(self._survey, self._workshop) if self._workshop else None
        resolved = resolve(self._sources, self._report, earlier, survey_log=survey)
        check_trainable(resolved, self._sources)
        return resolved

    def _survey(self, workshop: Workshop, columns: list[str]) -> Survey:
        log, malformed = self._sources.log, self._sources.malformed()
        return survey_in_pieces(log, self._pieces["train"], columns, malformed, workshop)

    def _staged(
        self, name: str, schema: Schema, sides: list[Side], scratch: Path, as_for: Encoder | None
    ) -> Staged:
        """With `as_for`, the files are read just as they were for that encoder."""
        shop = self._workshop and replace(self._workshop, scratch=scratch)
        staged = Staged(
            *(self._sources, schema, sides, self._malformed, scratch, self._report),
            released=bool(as_for and as_for.released),
            workshop=shop,
            cut=self._pieces,
            name=name,
            newest_first=as_for.transforms.newest_first if as_for else None,
            may_be_short="init_from" in self._identity,
        )
        if shop:  # From here on, files are kept under `name`, which stands for the old content.
            self._origin.require_unchanged()
        return staged

    def has_no_rows(self) -> bool:
        """As in a quiet hour's file, which holds a header or nothing."""
        files, malformed = self._origin.files["path"], Malformed(skip=True)
        if sum(file.stat().st_size for file in files.files) > _MOST_BYTES_WITHOUT_ROWS:
            return False
        try:
            log = Sources(self._origin.located, self._origin.files).log
            return not any(map(len, log.chunks(log.names[:1], malformed))) and not malformed.count
        except UserError as error:
            return isinstance(error, EmptyFileError) and error.path in files.files

    def write_nothing(self, name: str, encoder: Encoder) -> Path:
        """A data set with no rows, by which a warm start hands the earlier run's model on."""

        def write(folder: Path) -> None:
            replace(encoder, refit_of=None, released=False).save(folder / "encoder")
            for array in (*PARTS, "values", "weights"):
                (folder / f"{array}.bin").touch()
            text = f"Data: {self._origin.located.path} has no rows, so the model stays as it was."
            self._describe(folder, dict.fromkeys(PARTS, 0), _UNMEASURED, text, [], {})

        return build_once(cache_dir() / "prepared" / name, write)

    def vocabulary_tables(self) -> dict[str, str]:
        """Each with its former name."""
        with self._on_unchanged_files(), self._holding_pieces():
            schema = self._resolved.schema
        names = (name for name, table in schema.tables.items() if table.kind == "vocabulary")
        return {name: schema.former_names.get(name, name) for name in names}

    def run(self, name: str, fingerprint: str, write: Callable[[Path, Path], None]) -> Path:
        def build(folder: Path) -> None:
            (scratch := folder / "scratch").mkdir()
            with self._on_unchanged_files(), self._holding_pieces():
                write(folder, scratch)
                if self._workshop:
                    self._engine.close()
                    self._workshop.shelf.tidy(fingerprint)
            shutil.rmtree(scratch)

        return build_once(cache_dir() / "prepared" / name, build)

    def _holding_pieces(self) -> AbstractContextManager[None]:
        return self._workshop.shelf.held() if self._workshop else nullcontext()

    @contextmanager
    def _on_unchanged_files(self) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError):
            self._origin.require_unchanged()  # That would be the cause.
            raise
        self._origin.require_unchanged()

    def fit_and_write(
        self,
        fingerprint: str,
        drop_after: int | None,
        pinned: Mapping[str, list[IdColumn]],
        folder: Path,
        scratch: Path,
    ) -> None:
        sources, schema = self._sources, self._resolved.schema
        sides, own_rows = read_sides(sources, schema, self._malformed, self._earlier)
        staged = self._staged(fingerprint, schema, sides, scratch, None)
        if (
            self._previous
            and self._previous.refit_of
            and _holds_out_rows_of(self._previous, staged)
        ):
            raise HeldOutRowsRefitted
        fitted = Transforms(schema, sides, sources.log.spellings, newest_first=staged.newest_first)
        notation = Notation(schema.reading, elsewhere=fitted.spellings)
        ids = {
            table: pa.chunked_array([column.ids(notation) for column in columns]).unique()
            for table, columns in pinned.items()
        }
        found = fit(fitted, staged, scratch, self._previous, drop_after, ids)
        summary = write_rows(fitted, staged, folder)
        features = summary.features()
        if staged.is_short and self._previous:
            features = replace(features, tasks=self._previous.features.tasks)
        else:
            summary.check()
        overlap = Overlap(staged)
        warnings = [*self._resolved.warnings, *summary.warnings(), *overlap.of_copies()]
        if self._previous is not None:
            warnings += overlap.of_warm_start(self._previous)
            staged.notes += remembered_notes(fitted, found, own_rows)
        trained_on = found.trained_on(overlap.sample(self._previous), drop_after)
        encoder = Encoder(fitted, features, fingerprint, sources.log.names, trained_on)
        self._finish(folder, encoder, staged, summary, found.carried, warnings)

    def refit(self, name: str, measured: Encoder, folder: Path, scratch: Path) -> None:
        then = measured.transforms
        self._sources.log.spellings.update(then.spellings)
        staged = self._staged(name, then.schema, then.sides, scratch, measured)
        staged.refit()
        fitted = Transforms(then.schema, then.sides, then.spellings, newest_first=then.newest_first)
        found = fit(fitted, staged, scratch, measured, None, {})
        summary = write_rows(fitted, staged, folder)
        # The weights stand for labels of the measured part's mean and spread.
        features = replace(summary.features(), tasks=measured.features.tasks)
        trained_on = found.trained_on(Overlap(staged).sample(measured), None)
        encoder = Encoder(fitted, features, name, measured.log_columns, trained_on)
        encoder = replace(encoder, refit_of=measured.fingerprint)
        encoder.save(folder / "encoder")
        rows = dict.fromkeys(PARTS, 0) | {"train": summary.rows["train"]}
        unknown = summary.starved_keys(self._origin.located.unknown_rate, staged.rows["train"])
        self._describe(folder, rows, {}, "", unknown, found.carried)

    def write_with(self, name: str, encoder: Encoder, folder: Path, scratch: Path) -> None:
        sources, fitted = self._sources, encoder.transforms
        sources.log.spellings.update(fitted.spellings)
        staged = self._staged(name, fitted.schema, fitted.sides, scratch, encoder)
        summary = write_rows(fitted, staged, folder)
        warnings = []
        if not staged.is_short and not summary.agrees_with(encoder.features):
            warnings.append(
                "This release reads other rows from the files than the run was trained on, so its "
                "parts are not quite what they were."
            )
        self._finish(folder, encoder, staged, summary, {}, warnings)

    def _finish(
        self,
        folder: Path,
        encoder: Encoder,
        staged: Staged,
        summary: RowSummary,
        carried: Mapping[str, Carried],
        warnings: list[str],
    ) -> None:
        encoder.save(folder / "encoder")
        facts = self._origin.settings.facts(staged.parts)
        facts |= _UNMEASURED if staged.is_short else {}
        if skipped := self._malformed.count:
            facts["skipped_rows"] = skipped
            warnings.append(
                f"{skipped:,} malformed rows skipped, such as {self._malformed.example}"
            )
        notes = summary.notes_on_labels()
        if staged.split == "leave_one_out":
            notes += notes_on_held_out(encoder.transforms)
        text = describe(self._sources, staged, encoder.transforms, facts, notes, warnings)
        unknown = summary.starved_keys(self._origin.located.unknown_rate, summary.rows["train"])
        self._describe(
            folder, {it: summary.rows[it] for it in PARTS}, facts, text, unknown, carried
        )

    def _describe(
        self,
        folder: Path,
        rows: dict[str, int],
        facts: dict[str, Any],
        description: str,
        unknown_keys: list[int],
        carried: Mapping[str, Carried],
    ) -> None:
        for place, table in enumerate(carried.values()):
            np.save(folder / f"carried-{place}.npy", table.new_rows)
        manifest = {
            "rows": rows,
            "identity": self._identity,
            "facts": facts,
            "description": description,
            "unknown_keys": unknown_keys,
            "unknown_rate": self._origin.located.unknown_rate,
            "carried": {
                name: {"kept": table.kept, "added": table.added, "dropped": table.dropped}
                for name, table in carried.items()
            },
        }
        FORMAT.write(folder / "dataset.json", manifest, indent=1)


def _holds_out_rows_of(encoder: Encoder, staged: Staged) -> bool:
    if (trained_on := encoder.trained_on) is None:
        return False
    found = [np.zeros(0, np.uint64)]
    for parsed, parts in staged.chunks("looking for rows that were trained on"):
        if parts.any() and (hashes := trained_on.hashes_of(parsed)) is not None:
            found.append(hashes[parts > 0])
    return any(map(len, found)) and bool(trained_on.holds(np.concatenate(found)).any())


def check_trainable(resolved: Resolved, sources: Sources) -> None:
    schema = resolved.schema
    refuse_guessed(resolved.leaks, sources.settings.ignore)
    if not schema.labels and not schema.has_catalogs:
        raise SettingError(
            "label",
            None,
            f"name the column to predict, from: {', '.join(sources.log.names[:50])}. For a log of "
            "interactions with no label, set data.user and data.item",
        )
    kept = schema.negatives_kept
    require(kept == 1 or bool(schema.labels), "negatives_kept", kept, "needs data.label")
    if not any(field.kind == "time" for field in schema.fields(labels=True)):
        pattern = schema.reading.time_format
        require(pattern is None, "time_format", pattern, "no column holds times that fit it")
    if not schema.features:
        reasons = "; ".join(f"{name}: {found.reason}" for name, found in schema.inferred.items())
        raise UserError(
            f"No column of {sources.log.path} gives a feature{f' ({reasons})' if reasons else ''}. "
            "List some in data.ids or data.numbers."
        )
