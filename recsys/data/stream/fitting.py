"""A stream's schema and number transforms, from the first rows of its first file."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from recsys.data.encode.encoder import Encoder
from recsys.data.encode.transforms import Transforms
from recsys.data.encode.vocabulary import Carried
from recsys.data.infer.describe import describe_columns
from recsys.data.infer.resolve import resolve
from recsys.data.infer.sources import Sources, other_files
from recsys.data.preparation.fitting import fit
from recsys.data.preparation.job import check_trainable
from recsys.data.preparation.sides import read_sides
from recsys.data.preparation.staging import Staged
from recsys.data.preparation.writing import write_rows
from recsys.data.progress import printable, reporting, tell
from recsys.data.read.source import EmptyFileError
from recsys.data.schema import Schema
from recsys.data.settings import DataSettings
from recsys.data.stream.arrivals import POLL_SECONDS
from recsys.data.stream.files import arrivals_of
from recsys.errors import SettingError, UserError, require

FIRST_ROWS = 2**17
_FEW_ROWS = 1000


def fit_to_first_rows(
    settings: DataSettings, fingerprint: str, previous: Encoder | None
) -> tuple[Encoder, dict[str, Carried], str]:
    """With what became of the tables of `previous` that have no ids, and words for the user.

    Later files have no say, so the result doesn't depend on how many of them are there yet.
    """
    earlier = previous.transforms if previous else None
    sources = _first_file(settings, earlier.schema if earlier else None)
    with reporting(False) as report, tempfile.TemporaryDirectory(prefix="recsys-") as folder:
        resolved = resolve(sources, report, earlier.schema if earlier else None)
        schema, malformed = replace(resolved.schema, streamed=True), sources.malformed()
        _check_streamable(schema)
        check_trainable(schema, sources)
        sides = read_sides(sources, schema, malformed, earlier)[0]
        staged = Staged(sources, schema, sides, malformed, Path(folder), report)
        fitted = Transforms(schema, sides, sources.log.spellings)
        carried = fit(fitted, staged, Path(folder), previous, None, {}).carried
        summary = write_rows(fitted, staged, Path(folder))
    origin = f"the first {staged.rows['train']:,} rows of {sources.log.path}"
    try:
        summary.check()
    except UserError as error:
        raise UserError(f"{error} A stream starts from {origin}.") from None
    for place, (side, count) in enumerate(zip(sources.sides, staged.unmatched, strict=True)):
        problem = f"none of {origin} has a {side.key!r} that {side.source.path.name} knows"
        require(count < staged.rows["train"], f"joins.{place}.key", side.key, problem)
    warnings = list(resolved.warnings)
    if staged.rows["train"] < _FEW_ROWS and (schema.inferred or fitted.scalers) and not previous:
        warnings.append("So few rows may give poor guesses and transforms, which then stay fixed.")
    lines = [printable(f"Data: a stream of {sources.log.description}, fitted to {origin}")]
    lines += describe_columns(sources.names, fitted)
    lines += [f"Warning: {printable(warning)}" for warning in warnings]
    encoder = Encoder(fitted, summary.features(), fingerprint, sources.log.names)
    return encoder, carried, "\n".join(lines)


def _first_file(settings: DataSettings, earlier: Schema | None) -> Sources:
    """The first that has a row."""
    arrivals, others, told = arrivals_of(settings, {}), other_files(settings), False
    sides = {key: files for key, files in others.items() if key.startswith("joins.")}
    while found := arrivals.next():
        if found is True:
            if not told and not arrivals.is_waiting_for_one:
                tell(f"Waiting for the first file of {settings.path}")
            told = True
            time.sleep(POLL_SECONDS)
            continue
        try:
            sources = Sources(settings, {"path": found.listing, **sides}, earlier)
        except EmptyFileError as error:
            if error.path != found.listing.files[0]:
                raise
            continue
        sources.log.most_rows = FIRST_ROWS
        if any(map(len, sources.log.chunks(sources.log.names[:1], sources.malformed()))):
            return sources
    raise SettingError("path", settings.path, "its files hold no rows")


def _check_streamable(schema: Schema) -> None:
    for name in schema.built_histories:
        problem = (
            "a history is built from the whole log, which a stream never has. Put it in a column "
            "of the files, or leave data.stream out"
        )
        raise SettingError(f"features.{name}.kind", "history", problem)
    problem = "name the column to predict. A stream can't train on interactions alone"
    require(
        bool(schema.labels) or not {"user", "item"} <= set(schema.roles), "label", None, problem
    )
