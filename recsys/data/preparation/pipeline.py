"""The stages from files to a prepared data set: survey, parse, split, fit and encode."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.cache import build_once, cache_dir
from recsys.data.cells.chunk import Malformed
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.transforms import Transforms
from recsys.data.encoder.vocabulary import Carried
from recsys.data.loading.dataset import FORMAT, TOO_SHORT
from recsys.data.preparation.description import describe, remembered_notes
from recsys.data.preparation.executor import Executor
from recsys.data.preparation.fit import fit
from recsys.data.preparation.leaving_out import notes_on_held_out
from recsys.data.preparation.origin import Origin
from recsys.data.preparation.overlap import Overlap
from recsys.data.preparation.parse import InputSplit, cut, is_large, survey_splits
from recsys.data.preparation.parsed_log import ParsedLog, Resources
from recsys.data.preparation.pinning import IdColumn
from recsys.data.preparation.row_summary import RowSummary
from recsys.data.preparation.scratch import array_on_disk
from recsys.data.preparation.shards import ShardCache
from recsys.data.preparation.sides import read_sides
from recsys.data.preparation.split import (
    held_out_but_trained_on,
    is_newest_first,
    is_too_short,
    require_rows_in_each,
    split_log,
)
from recsys.data.preparation.write import write_rows
from recsys.data.progress import tell
from recsys.data.readers.source import EmptyFileError
from recsys.data.schema_inference.leaks import refuse_guessed
from recsys.data.schema_inference.resolve import Resolved, resolve
from recsys.data.schema_inference.sources import Sources, malformed_rows
from recsys.data.schema_inference.survey import Survey
from recsys.data.settings import SPLITS
from recsys.errors import SettingError, UserError, require

_MOST_BYTES_WITHOUT_ROWS = 2**20
_NO_ROWS = np.zeros(0, np.int64)


class _Written(NamedTuple):
    """What goes beside a data set's rows. `Dataset` says what each is."""

    encoder: Encoder
    rows: dict[str, int]
    unknown_keys: list[int]
    facts: Mapping[str, Any] = {}
    description: str = ""
    carried: Mapping[str, Carried] = {}


class HeldOutRowsRefitted(Exception):
    """The earlier run's refit has trained on rows that this data set holds out."""


class Preparation:
    """The stages from files to one data set. Those before parsing run when first needed."""

    def __init__(
        self, origin: Origin, identity: dict[str, str], executor: Executor, previous: Encoder | None
    ) -> None:
        """`previous` is the encoder of an earlier run, or the one that these very files gave."""
        self._origin, self._identity, self._executor = origin, identity, executor
        self._previous, self._earlier = previous, previous.transforms.schema if previous else None
        self._malformed = malformed_rows(origin.located)
        for note in (note for listing in origin.files.values() for note in listing.notes):
            tell(note)

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self._origin.located, self._origin.files, self._earlier)

    @cached_property
    def _cache(self) -> ShardCache | None:
        """For a large log."""
        if not is_large(self._sources.parts.values()):
            return None
        self._executor.start()
        return ShardCache.of_log(str(self._origin.located.path))

    @cached_property
    def _splits(self) -> dict[str, list[InputSplit]]:
        cache, parts = self._cache, self._sources.parts
        return {part: cut(it, self._executor, cache) for part, it in parts.items()} if cache else {}

    @cached_property
    def _resolved(self) -> Resolved:
        sources, executor = self._sources, self._executor

        def survey(cache: ShardCache, columns: list[str]) -> Survey:
            splits, malformed = self._splits["train"], sources.malformed()
            return survey_splits(sources.log, splits, malformed, executor, cache, columns)

        in_splits = partial(survey, self._cache) if self._cache else None
        resolved = resolve(sources, executor.report, self._earlier, survey_log=in_splits)
        check_trainable(resolved, sources, self._earlier is not None)
        return resolved

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Hold the shards. What was read from files that change meanwhile is not kept."""
        try:
            with self._cache.held() if self._cache else nullcontext():
                yield
        except (UserError, OSError):
            self._origin.require_unchanged()  # That would be the cause.
            raise
        self._origin.require_unchanged()

    def vocabulary_tables(self) -> list[str]:
        with self._reading():
            tables = self._resolved.schema.tables
        return [name for name, table in tables.items() if table.kind == "vocabulary"]

    def has_no_rows(self) -> bool:
        """Whether the log is like a quiet hour's file, which holds a header or nothing."""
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
            for array in (*SPLITS, "values", "weights"):
                (folder / f"{array}.bin").touch()
            text = f"Data: {self._origin.located.path} has no rows, so the model stays as it was."
            empty = _Written(replace(encoder, refit_of=None), dict.fromkeys(SPLITS, 0), [])
            self._describe(folder, empty._replace(facts={TOO_SHORT: True}, description=text))

        return build_once(cache_dir() / "prepared" / name, write)

    def run(self, name: str, write: Callable[[Path, Resources], _Written]) -> Path:
        """The cache's entry `name`, which `write` fills unless it is there."""

        def build(folder: Path) -> None:
            (scratch := folder / "scratch").mkdir()
            self._executor.scratch = scratch
            with self._reading():
                resources = Resources.within(scratch, Executor(self._executor.report))
                if self._cache:
                    resources = Resources(scratch, self._executor, self._cache, self._splits)
                self._describe(folder, written := write(folder, resources))
                if self._cache:
                    self._executor.close()
                    self._cache.tidy(written.encoder.refit_of or written.encoder.fingerprint)
            shutil.rmtree(scratch)

        return build_once(cache_dir() / "prepared" / name, build)

    def fit_and_write(
        self,
        fingerprint: str,
        drop_after: int | None,
        pinned: Mapping[str, list[IdColumn]],
        folder: Path,
        resources: Resources,
    ) -> _Written:
        """Parse, split, fit and encode a log for the first time."""
        sources, schema, previous = self._sources, self._resolved.schema, self._previous
        earlier = previous.transforms if previous else None
        sides, own_rows = read_sides(sources, schema, self._malformed, earlier)
        log = ParsedLog(sources, schema, sides, self._malformed, resources)
        fitted = Transforms(schema, sides, newest_first=is_newest_first(log))
        kept, is_short = self._split(log, fitted.newest_first, partial(self._to_keep, log))
        ids = {
            table: pa.chunked_array([column.ids(schema.reading) for column in columns]).unique()
            for table, columns in pinned.items()
        }
        found = fit(fitted, log, previous, drop_after, ids)
        summary, overlap = write_rows(fitted, log, folder), Overlap(log)
        features = summary.features()
        if is_short and previous:
            features = replace(features, tasks=previous.features.tasks)
        else:
            summary.check()
        warnings = [*self._resolved.warnings, *summary.warnings(), *overlap.of_copies()]
        if previous is not None:
            warnings += overlap.of_warm_start(previous)
            log.notes += remembered_notes(fitted, found, own_rows)
        trained_on = found.trained_on(overlap.sample(previous), drop_after, kept)
        encoder = Encoder(fitted, features, fingerprint, sources.log.names, trained_on)
        return self._written(encoder, log, summary, warnings, is_short)._replace(
            carried=found.carried
        )

    def write_with(self, encoder: Encoder, folder: Path, resources: Resources) -> _Written:
        """Encode the log again with the encoder that it gave."""
        log, is_short = self._as_before(encoder, resources)
        summary = write_rows(encoder.transforms, log, folder)
        doubt = "The files now give other rows than the run was trained on, so its splits differ."
        warnings = [] if is_short or summary.agrees_with(encoder.features) else [doubt]
        return self._written(encoder, log, summary, warnings, is_short)

    def refit(self, name: str, measured: Encoder, folder: Path, resources: Resources) -> _Written:
        """Fit to all rows, and encode those that were held out as the training split."""
        log, then = self._as_before(measured, resources)[0], measured.transforms
        held_out = array_on_disk(
            (log.parts[it.place] > 0 for it in log.shards), bool, resources.scratch
        )
        log.parts[:] = 0
        fitted = Transforms(then.schema, then.sides, newest_first=then.newest_first)
        found = fit(fitted, log, measured, None, {})
        summary = write_rows(fitted, log, folder, held_out)
        # The weights stand for labels of the measured part's mean and spread.
        features = replace(summary.features(), tasks=measured.features.tasks)
        trained_on = found.trained_on(Overlap(log).sample(measured), None, _NO_ROWS)
        encoder = Encoder(fitted, features, name, measured.log_columns, trained_on)
        unknown = summary.starved_keys(self._origin.located.unknown_rate, len(log))
        encoder = replace(encoder, refit_of=measured.fingerprint)
        return _Written(encoder, summary.rows, unknown, carried=found.carried)

    def _as_before(self, encoder: Encoder, resources: Resources) -> tuple[ParsedLog, bool]:
        fitted, kept = (
            encoder.transforms,
            encoder.trained_on.kept if encoder.trained_on else _NO_ROWS,
        )
        log = ParsedLog(self._sources, fitted.schema, fitted.sides, self._malformed, resources)
        return log, self._split(log, fitted.newest_first, lambda: kept)[1]

    def _split(
        self, log: ParsedLog, newest_first: bool, to_keep: Callable[[], np.ndarray]
    ) -> tuple[np.ndarray, bool]:
        """Returns the rows that were kept in training, and whether all were for lack of rows."""
        if newest_first:
            log.reverse()
            log.notes.append(
                "The newest rows come first, so those of one time are read upwards too."
            )
        split_log(log)
        if len(kept := to_keep()):
            log.parts[kept] = 0
            log.notes.append(
                f"{len(kept):,} rows stay in training, as the earlier run trained on them."
            )
        if is_short := "init_from" in self._identity and is_too_short(log):
            log.parts[: log.rows_of_path], log.split = 0, None
            log.notes.append("The log is too short to measure on, so none of it is held out.")
        else:
            require_rows_in_each(log)
        return kept, is_short

    def _to_keep(self, log: ParsedLog) -> np.ndarray:
        """The default split holds out no row that the earlier run trained on."""
        previous, is_default = self._previous, self._origin.located.split == "auto"
        if not (previous and previous.trained_on and (is_default or previous.refit_of)):
            return _NO_ROWS
        known = held_out_but_trained_on(log, previous.trained_on)
        if previous.refit_of and (known is None or len(known)):
            raise HeldOutRowsRefitted
        return _NO_ROWS if known is None else known[known < log.rows_of_path]

    def _written(
        self,
        encoder: Encoder,
        log: ParsedLog,
        summary: RowSummary,
        warnings: list[str],
        is_short: bool,
    ) -> _Written:
        facts = self._origin.settings.facts(log.parts) | ({TOO_SHORT: True} if is_short else {})
        if skipped := self._malformed.count:
            facts["skipped_rows"] = skipped
            warnings.append(
                f"{skipped:,} malformed rows skipped, such as {self._malformed.example}"
            )
        notes = summary.notes_on_labels()
        if log.split == "leave_one_out":
            notes += notes_on_held_out(encoder.transforms)
        text = describe(self._sources, log, encoder.transforms, facts, notes, warnings)
        unknown = summary.starved_keys(self._origin.located.unknown_rate, summary.rows["train"])
        return _Written(encoder, summary.rows, unknown, facts, text)

    def _describe(self, folder: Path, written: _Written) -> None:
        manifest: dict[str, Any] = written._asdict() | {
            "identity": self._identity,
            "facts": dict(written.facts),
        }
        manifest.pop("encoder").save(folder / "encoder")
        manifest |= {"unknown_rate": self._origin.located.unknown_rate, "carried": {}}
        for place, (name, table) in enumerate(written.carried.items()):
            np.save(folder / f"carried-{place}.npy", table.new_rows)
            manifest["carried"][name] = {
                it: getattr(table, it) for it in ("kept", "added", "dropped")
            }
        FORMAT.write(folder / "dataset.json", manifest, indent=1)


def check_trainable(resolved: Resolved, sources: Sources, is_warm: bool) -> None:
    """Refuse a schema that no honest model can be trained on."""
    schema = resolved.schema
    refuse_guessed(resolved.leaks, sources.settings.ignore, is_warm)
    if not schema.labels and not schema.has_catalogs:
        raise SettingError(
            "label",
            None,
            f"name the column to predict, from: {', '.join(sources.log.names[:50])}. For a log of "
            "interactions with no label, set data.user and data.item",
        )
    kept = schema.negatives_kept
    require(kept == 1 or bool(schema.labels), "negatives_kept", kept, "needs data.label")
    for name in schema.counters:
        problem = "a sampled log's counts differ from a server's. Use the whole log"
        require(kept == 1, f"features.{name}.kind", "counter", problem)
    require(len(schema.counters) < 256, "features", "...", "the limit is 255 counters")
    problem = "no counter or built history reads earlier rows, so it would change nothing"
    require(
        schema.reads_the_past or not schema.label_delay,
        "label_delay",
        sources.settings.label_delay,
        problem,
    )
    if not any(field.kind == "time" for field in schema.fields(labels=True)):
        pattern = schema.reading.time_format
        require(pattern is None, "time_format", pattern, "no column holds times that fit it")
    if not schema.features:
        reasons = "; ".join(f"{name}: {found.reason}" for name, found in schema.inferred.items())
        raise UserError(
            f"No column of {sources.log.path} gives a feature{f' ({reasons})' if reasons else ''}. "
            "List some in data.ids or data.numbers."
        )
