"""From settings to a prepared data set in the cache."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.cache import build_once, cache_dir, digest_of, is_whole, noted
from recsys.data.cells.chunk import Malformed, Notation
from recsys.data.encode.encoder import Encoder
from recsys.data.encode.parsing import Side
from recsys.data.encode.trained_on import TrainedOn
from recsys.data.encode.transforms import Transforms
from recsys.data.encode.vocabulary import Carried
from recsys.data.infer.resolve import Resolved, resolve
from recsys.data.infer.sources import Sources
from recsys.data.infer.survey import Survey
from recsys.data.load.dataset import FORMAT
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
from recsys.data.schema import Schema
from recsys.data.settings import DataSettings, PrepareSettings
from recsys.errors import SettingError, UserError, require

# Raised whenever the same files and settings would give other rows, to leave old caches unused.
_REVISION = 5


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
    return prepare_pinned(settings, previous, drop_after, None, progress, where)


def prepare_pinned(
    settings: DataSettings,
    previous: Encoder | None,
    drop_after: int | None,
    pinned_of: PinnedOf | None,
    progress: bool = True,
    where: PrepareSettings | None = None,
) -> Path:
    """`prepare`, for tables that may have pretrained vectors."""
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
        return job.run(name, encoder.fingerprint, partial(job.write_with, name, encoder))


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
        check_trainable(resolved.schema, self._sources)
        return resolved

    def _survey(self, workshop: Workshop, columns: list[str]) -> Survey:
        log, malformed = self._sources.log, self._sources.malformed()
        return survey_in_pieces(log, self._pieces["train"], columns, malformed, workshop)

    def _staged(
        self, name: str, schema: Schema, sides: list[Side], scratch: Path, released: bool = False
    ) -> Staged:
        shop = self._workshop and replace(self._workshop, scratch=scratch)
        reading = self._sources, schema, sides, self._malformed, scratch, self._report, released
        staged = Staged(*reading, shop, self._pieces, name)
        if shop:  # From here on, files are kept under `name`, which stands for the old content.
            self._origin.require_unchanged()
        return staged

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
        staged = self._staged(fingerprint, schema, sides, scratch)
        fitted = Transforms(schema, sides, sources.log.spellings)
        notation = Notation(schema.reading, elsewhere=fitted.spellings)
        ids = {
            table: pa.chunked_array([column.ids(notation) for column in columns]).unique()
            for table, columns in pinned.items()
        }
        found = fit(fitted, staged, scratch, self._previous, drop_after, ids)
        summary = write_rows(fitted, staged, folder)
        summary.check()
        overlap = Overlap(staged)
        warnings = [*self._resolved.warnings, *summary.warnings(), *overlap.of_copies()]
        if self._previous is not None:
            warnings += overlap.of_warm_start(self._previous, self._origin.located)
            staged.notes += remembered_notes(fitted, found, own_rows)
        rows = found.rows.counted(drop_after)
        trained_on = TrainedOn(overlap.sample(self._previous), rows, found.rows.fields, found.rare)
        encoder = Encoder(fitted, summary.features(), fingerprint, sources.log.names, trained_on)
        self._finish(folder, encoder, staged, summary, found.carried, warnings)

    def write_with(self, name: str, encoder: Encoder, folder: Path, scratch: Path) -> None:
        sources, fitted = self._sources, encoder.transforms
        sources.log.spellings.update(fitted.spellings)
        staged = self._staged(name, fitted.schema, fitted.sides, scratch, encoder.released)
        summary = write_rows(fitted, staged, folder)
        warnings = []
        if not summary.agrees_with(encoder.features):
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
        for place, table in enumerate(carried.values()):
            np.save(folder / f"carried-{place}.npy", table.new_rows)
        facts = self._origin.settings.facts(staged.parts)
        if skipped := self._malformed.count:
            facts["skipped_rows"] = skipped
            warnings.append(
                f"{skipped:,} malformed rows skipped, such as {self._malformed.example}"
            )
        notes, rate = summary.notes_on_labels(), self._origin.located.unknown_rate
        if self._origin.located.split == "leave_one_out":
            notes += notes_on_held_out(encoder.transforms)
        manifest = {
            "rows": {part: summary.rows[part] for part in staged.rows},
            "identity": self._identity,
            "facts": facts,
            "description": describe(
                self._sources, staged, encoder.transforms, facts, notes, warnings
            ),
            "unknown_keys": summary.starved_keys(rate),
            "unknown_rate": rate,
            "carried": {
                name: {"kept": table.kept, "added": table.added, "dropped": table.dropped}
                for name, table in carried.items()
            },
        }
        FORMAT.write(folder / "dataset.json", manifest, indent=1)


def check_trainable(schema: Schema, sources: Sources) -> None:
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
