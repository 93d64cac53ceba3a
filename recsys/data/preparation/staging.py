"""The parsed log on disk, with each row's part, so that files are parsed only once."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import Malformed
from recsys.data.encode.fields import Parsed
from recsys.data.encode.interactions import mapped
from recsys.data.encode.parsing import Parser, Side, parser_for
from recsys.data.infer.sources import PATH_KEYS, Sources
from recsys.data.prefetch import ahead
from recsys.data.preparation.hashing import hash_cells, hash_fields
from recsys.data.preparation.scratch import Spool
from recsys.data.preparation.splitting import (
    count_parts,
    deciding_columns,
    split_at_random,
    split_by_time,
    stable_parts,
)
from recsys.data.progress import Report
from recsys.data.schema import Field, Schema
from recsys.data.settings import PARTS, DataSettings
from recsys.errors import UserError

_STABLE, _HASHES = "stable-parts", "row-hashes"


class Staged:
    def __init__(
        self,
        sources: Sources,
        schema: Schema,
        sides: Sequence[Side],
        malformed: Malformed,
        scratch: Path,
        report: Report,
        released: bool = False,
    ) -> None:
        """For `released`, see `parser_for`."""
        self._sources, self._schema, self._sides = sources, schema, sides
        self._scratch, self._report = scratch, report
        fields = schema.fields(labels=True)
        self._spool = Spool([*fields, *map(schema.given_history, schema.built_histories)], scratch)
        self.unmatched = [0] * len(sides)
        """For each side table, the rows whose key it lacks."""
        self.met = [np.zeros(len(side.table), bool) for side in sides]
        """For each side table, which of its keys the log has."""
        self.notes: list[str] = []
        weight = schema.role("weight") if "weight" in schema.roles else None
        self.hashed = [f for f in fields if f.column not in schema.joined and f != weight]
        """The fields that `hashes` are made of."""
        sizes = dict.fromkeys(PARTS, 0)
        for part, source in sources.parts.items():
            parser = parser_for(source, schema, sides, True, set(sources.log.names), released)
            sizes[part] = self._read(part, parser, malformed)
        self.rows_of_path = sizes["train"]
        """They come before those of the held-out files."""
        self.hashes = mapped(scratch / _HASHES, np.dtype(np.uint64))
        """Each row's, equal where two rows are."""
        self.parts = np.memmap(scratch / "parts", np.int8, "w+", shape=sum(sizes.values()))
        """Each row's position in `PARTS`."""
        self.parts[sizes["train"] :] = 1
        self.parts[sizes["train"] + sizes["valid"] :] = 2
        if any(sources.settings.fractions()):
            self._split(sources.settings, schema, sizes["train"])
        self.rows = count_parts(self.parts, sources.settings, sizes["train"])

    def _read(self, part: str, parser: Parser, malformed: Malformed) -> int:
        schema, settings, source = self._schema, self._sources.settings, self._sources.parts[part]
        stable = part == "train" and settings.split == "stable"
        deciding = deciding_columns(source, schema) if stable else []
        optional = [name for name in deciding if name not in parser.columns]
        advance = partial(self._report, f"reading data.{PATH_KEYS[part]}")
        unreadable = self._sources.malformed()  # The reader's thread keeps its own tally.
        rows = 0
        columns = [*parser.columns, *optional]
        lackable = {*optional, *parser.optional}
        for chunk in ahead(source.chunks(columns, unreadable, advance, lackable, parser.convert)):
            parsed, chunk = parser.parse(chunk, malformed)
            if not len(chunk):
                continue
            if parser.counts_once:
                parsed[schema.role("weight")] = pa.array(np.ones(len(chunk)))
            if stable:
                self._append(_STABLE, stable_parts(hash_cells(chunk, deciding), settings))
            self._append(_HASHES, hash_fields(parsed, self.hashed))
            self._write(parsed)
            rows += len(chunk)
        malformed.count += unreadable.count
        malformed.example = malformed.example or unreadable.example
        if not rows:
            skipped = f" that can be read. {malformed.example}" if malformed.count else "."
            raise UserError(f"{source.path} holds no rows{skipped}")
        if parser.counts_once:
            weight = schema.roles["weight"]
            self.notes.append(
                f"data.{PATH_KEYS[part]} has no column {weight!r}, so each of its rows counts once."
            )
        return rows

    def _write(self, parsed: Parsed) -> None:
        for i, side in enumerate(self._sides):
            if (keys := parsed.get(Field("id", side.key))) is not None:
                rows = side.keys.find(keys)
                self.unmatched[i] += int((rows < 0).sum())
                self.met[i][rows[rows >= 0]] = True
        self._spool.append(parsed)

    def placed(self, stage: str, last_time: bool = False) -> Iterator[tuple[Parsed, slice]]:
        """See `Spool.chunks`."""
        for done, chunk in enumerate(self._spool.chunks(last_time)):
            self._report(stage, done / len(self._spool))
            yield chunk

    def chunks(self, stage: str, last_time: bool = False) -> Iterator[tuple[Parsed, np.ndarray]]:
        """Parsed rows and their parts, in order."""
        for parsed, place in self.placed(stage, last_time):
            yield parsed, np.asarray(self.parts[place])

    def _split(self, settings: DataSettings, schema: Schema, rows: int) -> None:
        parts = self.parts[:rows]
        if settings.split == "random":
            split_at_random(parts, settings)
        elif settings.split == "stable":
            parts[:] = mapped(self._scratch / _STABLE, np.dtype(np.int8))
        else:
            log = (parsed for parsed, _ in self.chunks("splitting"))
            self.notes += split_by_time(parts, settings, schema, log, self._scratch)

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self._scratch / name).open("ab") as file:
            file.write(values.data)
