"""The parsed log on disk, with each row's part, so that files are parsed only once."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import CHUNK_ROWS, Malformed
from recsys.data.encode.fields import Parsed, length_of
from recsys.data.encode.parsing import Parser, Side
from recsys.data.engine import SpilledTable
from recsys.data.infer.sources import PATH_KEYS, Sources
from recsys.data.prefetch import ahead
from recsys.data.progress import Report
from recsys.data.schema import Field, Schema
from recsys.data.settings import PARTS, DataSettings
from recsys.data.shuffle import permute
from recsys.errors import SettingError, UserError
from recsys.seeding import derive_key


class Staged:
    def __init__(
        self,
        sources: Sources,
        schema: Schema,
        sides: Sequence[Side],
        malformed: Malformed,
        scratch: Path,
        report: Report,
    ) -> None:
        self._scratch = scratch
        self._report = report
        self._fields = schema.fields(labels=True)
        self._files: list[Path] = []
        self.unmatched = [0] * len(sides)
        """For each side table, the rows whose key it lacks."""
        parser = Parser(schema, self._fields, sides)
        sizes = dict.fromkeys(PARTS, 0)
        for part, source in sources.parts.items():
            advance = partial(report, f"reading data.{PATH_KEYS[part]}")
            # The reader's thread keeps its own tally.
            unreadable = sources.malformed()
            for chunk in ahead(source.chunks(parser.columns, unreadable, advance)):
                parsed, chunk = parser.parse(chunk, malformed)
                if len(chunk):
                    self._write(parsed, sides)
                    sizes[part] += len(chunk)
            malformed.count += unreadable.count
            malformed.example = malformed.example or unreadable.example
            if not sizes[part]:
                skipped = f" that can be read. {malformed.example}" if malformed.count else "."
                raise UserError(f"{source.path} holds no rows{skipped}")
        self.parts = np.memmap(scratch / "parts", np.int8, "w+", shape=sum(sizes.values()))
        """Each row's position in `PARTS`."""
        self.parts[sizes["train"] :] = 1
        self.parts[sizes["train"] + sizes["valid"] :] = 2
        self._split(sources.settings, schema, sizes["train"])
        self.rows = self._count(sources.settings, sizes["train"])

    def _write(self, parsed: Parsed, sides: Sequence[Side]) -> None:
        for i, side in enumerate(sides):
            if (keys := parsed.get(Field("id", side.key))) is not None:
                self.unmatched[i] += int((side.keys.find(keys) < 0).sum())
        names = [str(place) for place in range(len(self._fields))]
        batch = pa.record_batch([parsed[field] for field in self._fields], names=names)
        self._files.append(self._scratch / f"chunk-{len(self._files)}.arrow")
        with (
            pa.OSFile(str(self._files[-1]), "wb") as sink,
            pa.ipc.new_stream(sink, batch.schema) as writer,
        ):
            writer.write_batch(batch)

    def chunks(self, stage: str, last_time: bool = False) -> Iterator[tuple[Parsed, np.ndarray]]:
        """Parsed rows and their parts, in order. The `last_time` frees the disk as it goes."""
        start = 0
        for done, file in enumerate(self._files):
            self._report(stage, done / len(self._files))
            with pa.OSFile(str(file)) as stream:
                batch = pa.ipc.open_stream(stream).read_next_batch()
            if last_time:
                file.unlink()
            parts = np.asarray(self.parts[start : start + len(batch)])
            yield dict(zip(self._fields, batch.columns, strict=True)), parts
            start += len(batch)

    def _split(self, settings: DataSettings, schema: Schema, rows: int) -> None:
        """Of n ordered rows, the first floor(n * (1 - valid - test)) train and the last test."""
        valid, test = (Fraction(share).limit_denominator(10**9) for share in settings.fractions())
        cuts = (1 - valid - test, 1 - test)
        if not valid + test:
            return
        if settings.split == "random":
            key = derive_key(settings.split_seed, "split")
            for start in range(0, rows, CHUNK_ROWS):
                stop = min(start + CHUNK_ROWS, rows)
                places = permute(key, np.arange(start, stop), rows)
                self.parts[start:stop] = np.digitize(places, [math.floor(c * rows) for c in cuts])
            return
        columns = pa.schema({"position": pa.int64(), "moment": pa.int64(), "owner": pa.string()})
        spilled = SpilledTable(self._scratch / "order.parquet", columns)
        by_user = settings.split == "user_time"
        start = 0
        for parsed, _ in self.chunks("splitting"):
            if start == rows:
                break
            size = length_of(parsed)
            owners = parsed[schema.role("user")] if by_user else pa.nulls(size)
            spilled.append(
                np.arange(start, start + size),
                parsed[schema.role("time")],
                owners.cast(pa.string()),
            )
            start += size
        each = "PARTITION BY owner" if by_user else ""
        sql = f"""
            SELECT position,
                (place >= n * $1 // $2)::TINYINT + (place >= n * $3 // $4)::TINYINT AS part
            FROM (
                SELECT position, row_number() OVER ({each} ORDER BY moment, position) - 1 AS place,
                    {f"count(*) OVER ({each})" if by_user else rows}::HUGEINT AS n
                FROM spilled
            ) WHERE part > 0
        """
        for batch in spilled.query(sql, *cuts[0].as_integer_ratio(), *cuts[1].as_integer_ratio()):
            self.parts[batch["position"].to_numpy()] = batch["part"].to_numpy()

    def _count(self, settings: DataSettings, rows: int) -> dict[str, int]:
        pieces = (self.parts[start : start + 2**22] for start in range(0, len(self.parts), 2**22))
        totals = np.sum([np.bincount(piece, minlength=3) for piece in pieces], axis=0)
        counts = dict(zip(PARTS, totals.tolist(), strict=True))
        valid, test = settings.fractions()
        for part, key, share in (
            ("train", "test", test),
            ("valid", "valid", valid),
            ("test", "test", test),
        ):
            if not counts[part] and (share or part == "train"):
                problem = (
                    f"with data.split={settings.split}, the {part} part gets none of the {rows:,} "
                    "rows. Give more data, or other fractions"
                )
                raise SettingError(f"{key}_fraction", share, problem)
        return counts
