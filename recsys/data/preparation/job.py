"""From settings to a prepared data set in the cache."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recsys.data.cache import build_once, cache_dir, content_digest, digest_of
from recsys.data.encode.encoder import Encoder
from recsys.data.encode.parsing import read_side
from recsys.data.encode.transforms import Transforms
from recsys.data.infer.describe import describe_columns, printable
from recsys.data.infer.resolve import resolve
from recsys.data.infer.sources import Sources, input_files
from recsys.data.load.dataset import FORMAT
from recsys.data.preparation.fitting import fit
from recsys.data.preparation.staging import Staged
from recsys.data.preparation.writing import write_rows
from recsys.data.progress import Report, reporting
from recsys.data.read.files import Listing
from recsys.data.schema import Schema
from recsys.data.settings import DataSettings
from recsys.errors import SettingError, UserError, require

# Raised whenever the same files and settings would give other rows, to leave old caches unused.
_REVISION = 2


def prepare(
    settings: DataSettings,
    *,
    previous: Encoder | None = None,
    drop_after: int | None = None,
    progress: bool = True,
) -> Path:
    """The folder of the prepared data set, made unless the cache holds it. One process calls.

    With `previous`, that encoder's ids, guesses and transforms are kept and new ids are added.
    Ids that `drop_after` runs in a row have not seen are dropped.
    """
    usable = drop_after is None or (previous is not None and drop_after >= 1)
    require(usable, "drop_after", drop_after, "must be at least 1, and needs an earlier run")
    try:
        with reporting(progress) as report:
            located = settings.located()
            files = input_files(located)
            report("checking the files", 0)
            identity = _identity(located, files)
            if previous is not None:
                identity["init_from"] = f"data {previous.fingerprint}, drop_after={drop_after}"
            earlier = previous.transforms if previous else None
            job = _Job(settings, located, files, identity, earlier, drop_after, report)
            name = digest_of([FORMAT.version, _REVISION, type(settings).__name__, identity])
            return build_once(cache_dir() / "prepared" / name, job.build)
    except OSError as error:
        raise UserError(
            f"The data could not be prepared in {cache_dir()}: {error}. "
            "RECSYS_CACHE_DIR chooses that folder."
        ) from None


def _identity(settings: DataSettings, files: dict[str, Listing]) -> dict[str, str]:
    """Files count by content, not name, and defaults not at all, so that new keys can come."""
    values, defaults = asdict(settings), asdict(DataSettings())
    for join in values["joins"]:
        del join["path"]
    changed = {key: json.dumps(values[key]) for key in defaults if values[key] != defaults[key]}
    changed |= {key: f"content {content_digest(found.files)}" for key, found in files.items()}
    return {f"data.{key}": value for key, value in changed.items()}


@dataclass(frozen=True)
class _Job:
    settings: DataSettings
    located: DataSettings
    files: dict[str, Listing]
    identity: dict[str, str]
    earlier: Transforms | None
    drop_after: int | None
    report: Report

    def build(self, folder: Path) -> None:
        scratch = folder / "scratch"
        scratch.mkdir()
        sources = Sources(self.located, self.files)
        resolved = resolve(sources, self.report, self.earlier.schema if self.earlier else None)
        schema = resolved.schema
        _check_trainable(schema, sources)
        malformed = sources.malformed()
        sides = [
            read_side(s.source, s.key, s.side_key, s.columns, schema, malformed)
            for s in sources.sides
        ]
        staged = Staged(sources, schema, sides, malformed, scratch, self.report)
        fitted = Transforms(schema, sides, sources.log.spellings)
        carried = fit(fitted, staged, scratch, self.earlier, self.drop_after)
        summary = write_rows(fitted, staged, folder)
        summary.check()
        Encoder(fitted, summary.features(), digest_of(self.identity)).save(folder / "encoder")
        for place, table in enumerate(carried.values()):
            np.save(folder / f"carried-{place}.npy", table.new_rows)

        facts = self.settings.facts(staged.parts)
        warnings = [*resolved.warnings, *_join_warnings(sources, staged)]
        if malformed.count:
            facts["skipped_rows"] = malformed.count
            warnings.append(
                f"{malformed.count:,} malformed rows skipped, such as {malformed.example}"
            )
        lines = [_heading(sources, staged, facts), *describe_columns(sources.names, fitted)]
        manifest = {
            "rows": staged.rows,
            "identity": self.identity,
            "facts": facts,
            "description": "\n".join(lines + [f"Warning: {printable(w)}" for w in warnings]),
            "unknown_keys": summary.starved_keys(self.located.unknown_rate),
            "unknown_rate": self.located.unknown_rate,
            "carried": {
                name: {"kept": table.kept, "added": table.added, "dropped": table.dropped}
                for name, table in carried.items()
            },
        }
        FORMAT.write(folder / "dataset.json", manifest, indent=1)
        shutil.rmtree(scratch)


def _check_trainable(schema: Schema, sources: Sources) -> None:
    if not schema.labels and not schema.has_catalogs:
        raise SettingError(
            "label",
            None,
            f"name the column to predict, from: {', '.join(sources.log.names[:50])}. For a log of "
            "interactions with no label, set data.user and data.item",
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


def _join_warnings(sources: Sources, staged: Staged) -> list[str]:
    warnings = []
    for i, (side, count) in enumerate(zip(sources.sides, staged.unmatched, strict=True)):
        problem = f"no row of the log has a {side.key!r} that {side.source.path.name} knows"
        require(count < len(staged.parts), f"joins.{i}.key", side.key, problem)
        if count:
            warnings.append(
                f"{count:,} rows have a {side.key!r} that {side.source.path.name} lacks; "
                "its columns are missing there."
            )
    return warnings


def _heading(sources: Sources, staged: Staged, facts: dict[str, Any]) -> str:
    sizes = ", ".join(f"{rows:,} {part}" for part, rows in staged.rows.items() if rows)
    split = f" ({sources.settings.split} split)" if any(sources.settings.fractions()) else ""
    if not facts.get("synthetic"):
        return f"Data: {sizes} rows{split}, from {sources.log.description}"
    best = ", ".join(f"{auc:.4f} on {part}" for part, auc in facts["best_auc"].items())
    return f"Data: SYNTHETIC clicks, {sizes} rows{split}. The best possible AUC is {best}"
