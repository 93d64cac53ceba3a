"""A stream's schema and number transforms, from the first rows of a file."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from recsys.data.cells.times import SECOND
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.transforms import Transforms
from recsys.data.encoder.vocabulary import Carried
from recsys.data.kinds.number import NumberScaler
from recsys.data.moments import Moments
from recsys.data.preparation.fit import fit
from recsys.data.preparation.parsed_log import ParsedLog, Resources
from recsys.data.preparation.pipeline import check_trainable
from recsys.data.preparation.sides import read_sides
from recsys.data.preparation.write import write_rows
from recsys.data.progress import printable, reporting, tell
from recsys.data.readers.source import EmptyFileError
from recsys.data.schema import Schema
from recsys.data.schema_inference.describe import describe_columns
from recsys.data.schema_inference.resolve import Resolved, resolve
from recsys.data.schema_inference.sources import Sources, other_files
from recsys.data.settings import DataSettings
from recsys.data.stream.arrivals import POLL_SECONDS, Arrival
from recsys.data.stream.contents import Contents
from recsys.data.stream.events import first_state
from recsys.data.stream.files import arrivals_of
from recsys.errors import SettingError, UserError, require
from recsys.features import Features, Task

FIRST_ROWS = 2**17
_FEW_ROWS = 1000
_MOST_TRIED = 10
_WINDOW_ROWS, _WINDOW_BYTES = 2**20, 2**26
_HOUR, _DAY = 3600, 86400


class _LabelsAlikeError(UserError):
    """The rows are readable, and their labels give no base rate or scale to start from."""


def fit_to_first_rows(
    settings: DataSettings, fingerprint: str, previous: Encoder | None
) -> tuple[Encoder, dict[str, Carried], str]:
    """With what became of the tables of `previous` that have no ids, and words for the user.

    The first file with labels that differ decides. Later ones have no say, so the result
    doesn't depend on how many of them are there yet.
    """
    earlier, errors = previous.transforms.schema if previous else None, list[UserError]()
    for found in _arrivals(settings, errors):
        try:
            if sources := _opened(found, settings, earlier):
                with suppress(_LabelsAlikeError):
                    return _fitted(sources, fingerprint, previous)
                # The file may be sorted by its label, which shuffling undoes within a window.
                sources.log.most_rows = _WINDOW_ROWS
                return _fitted(sources, fingerprint, previous)
        except UserError as error:
            if isinstance(error, _LabelsAlikeError):
                tell(f"The labels of {found.name} are all alike, so the next file is looked at.")
            elif not settings.skip_malformed:
                raise
            errors.append(error)
        if len(errors) >= _MOST_TRIED:
            break
    # If no file will do, the fault is likely to be a setting's.
    raise errors[0] if errors else SettingError("path", settings.path, "its files hold no rows")


def _fitted(
    sources: Sources, fingerprint: str, previous: Encoder | None
) -> tuple[Encoder, dict[str, Carried], str]:
    earlier = previous.transforms if previous else None
    with reporting(False) as report, tempfile.TemporaryDirectory(prefix="recsys-") as folder:
        resolved = resolve(sources, report, earlier.schema if earlier else None)
        schema = replace(resolved.schema, streamed=True, cataloged="time" in resolved.schema.roles)
        malformed = sources.malformed()
        _check_streamable(schema)
        check_trainable(replace(resolved, schema=schema), sources, earlier is not None)
        sides = read_sides(sources, schema, malformed, earlier)[0]
        log = ParsedLog(sources, schema, sides, malformed, Resources.within(Path(folder)))
        fitted = Transforms(schema, sides)
        carried = fit(fitted, log, previous, None, {}).carried
        if schema.negatives:
            # The first rows may span too short a time to show how long items stay.
            period = max(fitted.live_period or _DAY * SECOND, _HOUR * SECOND)
            fitted = replace(fitted, live_period=period)
        for name, scaler in fitted.scalers.items():
            is_new = not earlier or scaler is not earlier.scalers.get(name)
            if is_new and isinstance(scaler, NumberScaler) and scaler.transform != "none":
                fitted.scalers[name] = replace(scaler, drifts=True)
        summary = write_rows(fitted, log, Path(folder))
        labels = np.fromfile(Path(folder, "train.bin"), fitted.row_format.dtype)["labels"]
    origin = f"the first {log.rows['train']:,} rows of {sources.log.path}"
    # A server's first file may hold one event, so a warm start keeps its labels' mean and scale.
    then = earlier and (earlier.schema.tasks, earlier.schema.negatives_kept)
    if previous and then == (schema.tasks, schema.negatives_kept):
        tasks = previous.features.tasks
    else:
        try:
            summary.check()
        except UserError as error:
            raise _LabelsAlikeError(f"{error} A stream starts from {origin}.") from None
        tasks = tuple(map(_without_outliers, summary.features().tasks, labels.T))
    for place, (side, count) in enumerate(zip(sources.sides, log.unmatched, strict=True)):
        problem = f"none of {origin} has a {side.key!r} that {side.source.path.name} knows"
        require(bool(earlier) or count < log.rows["train"], f"joins.{place}.key", side.key, problem)
    warnings = list(resolved.warnings)
    if log.rows["train"] < _FEW_ROWS and (schema.inferred or fitted.scalers) and not previous:
        warnings.append("So few rows may give poor guesses and transforms, which then stay fixed.")
    lines = [printable(f"Data: a stream of {sources.log.description}, fitted to {origin}")]
    lines += describe_columns(sources.names, fitted)
    lines += [f"Warning: {printable(warning)}" for warning in warnings]
    features = replace(summary.features(), tasks=tasks)
    fitted.schema = replace(schema, shuffle_rows=_window(resolved, features))
    fitted = replace(fitted, state=first_state(fitted, earlier), item_rows=None)
    fitted.popularity_window = _DAY if schema.replays else None  # Until training has chosen one.
    encoder = Encoder(fitted, features, fingerprint, sources.log.names)
    return encoder, carried, "\n".join(lines)


def _window(resolved: Resolved, features: Features) -> int:
    """Rows that have a time keep their order. Others may have been sorted by anything."""
    times = (it.column for it in resolved.schema.fields(labels=True) if it.kind == "time")
    if any(column not in resolved.surveys[column].constant for column in times):
        return 1
    row_bytes = 32 + 4 * len(features.numbers) + 8 * sum(it.mean_length for it in features.ids)
    return min(_WINDOW_ROWS, max(2, int(_WINDOW_BYTES / row_bytes)))


def _without_outliers(task: Task, labels: np.ndarray) -> Task:
    """One absurd label among the first rows must not set the scale of all others."""
    labels = labels[~np.isnan(labels)].astype(np.float64)
    gaps = np.abs(labels - np.median(labels))
    usual = labels[gaps <= 1e6 * np.median(gaps[gaps > 0])]
    if len(usual) == len(labels):
        return task
    moments = Moments.of(usual)
    return replace(task, label_mean=moments.mean, label_std=moments.std)


def _arrivals(settings: DataSettings, errors: list[UserError]) -> Iterator[Arrival]:
    """Once a file could not be read, only those that are there."""
    arrivals, told = arrivals_of(settings, Contents()), False
    while found := arrivals.next():
        if found is not True:
            yield found
            continue
        if not arrivals.is_waiting_for_one:
            if not all(isinstance(it, _LabelsAlikeError) for it in errors):
                return
            if not told:
                tell(f"Waiting for the first file of {settings.path}")
        told = True
        time.sleep(POLL_SECONDS)


def _opened(found: Arrival, settings: DataSettings, earlier: Schema | None) -> Sources | None:
    """None for a file with no row."""
    if found.problem:
        raise UserError(found.problem)
    sides = {key: files for key, files in other_files(settings).items() if key.startswith("joins.")}
    try:
        sources = Sources(settings, {"path": found.listing, **sides}, earlier)
    except EmptyFileError as error:
        if error.path != found.listing.files[0]:
            raise
        return None
    sources.log.most_rows = FIRST_ROWS
    chunks = sources.log.chunks(sources.log.names[:1], sources.malformed())
    return sources if any(map(len, chunks)) else None


def _check_streamable(schema: Schema) -> None:
    problem = "in a stream, this needs each row's time. Set data.time"
    require(schema.cataloged or not schema.negatives, "negatives", schema.negatives, problem)
    problem = "a stream of interactions with no label needs each row's time"
    is_plain = bool(schema.labels) or not {"user", "item"} <= set(schema.roles)
    require(schema.cataloged or is_plain, "time", None, problem)
