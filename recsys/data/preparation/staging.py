"""The parsed log in the files of its pieces, with each row's part. Files are parsed only once."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from recsys.data.cache import digest_of
from recsys.data.cells.chunk import Malformed
from recsys.data.encode.fields import Parsed, floats
from recsys.data.encode.parsing import Parser, Side, parser_for
from recsys.data.infer.sources import PATH_KEYS, Sources
from recsys.data.preparation.pieces import cutting
from recsys.data.preparation.pieces.files import Facts, PieceWriter, reading_piece
from recsys.data.preparation.pieces.parsed import ParsedRows, Span, SpanRows
from recsys.data.preparation.pieces.parsing import (
    CELL_HASHES,
    ROW_HASHES,
    PieceParser,
    parse_pieces,
)
from recsys.data.preparation.pieces.workshop import Workshop
from recsys.data.preparation.scratch import array_on_disk, flags_on_disk, pieces
from recsys.data.preparation.splitting import (
    can_tell_rows_apart,
    count_parts,
    deciding_columns,
    is_too_short,
    require_rows_in_each,
    runs_backwards,
    split_at_random,
    split_by_time,
    stable_parts,
)
from recsys.data.progress import Report
from recsys.data.schema import Field, Schema
from recsys.data.settings import PARTS, TIME_SPLITS, DataSettings, Split
from recsys.errors import UserError

Result = TypeVar("Result")
_SPAN_ROWS = 2**20
_SPAN_BYTES = 2**28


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
        workshop: Workshop | None = None,
        cut: Mapping[str, list[cutting.LogPiece]] | None = None,
        name: str = "",
        newest_first: bool | None = None,
        may_be_short: bool = False,
    ) -> None:
        """For `released`, see `parser_for`. A large log comes `cut` into pieces, and
        with the `name` of all that later stages depend on.

        Unless `newest_first` is given, the times tell. Of a log that `may_be_short`, nothing is
        held out if it is.
        """
        self._sources, self._schema, self._scratch = sources, schema, scratch
        self.workshop = workshop or Workshop.within(scratch, report)
        self._parsed = ParsedRows(schema, sides)
        self._spans: list[Span] = []
        self._files: dict[str, list[Path]] = {}
        self.notes: list[str] = []
        self.context = {sources.column("context", it, False) for it in sources.settings.context}
        fields = schema.fields(labels=True)
        weight = schema.role("weight") if "weight" in schema.roles else None
        self.hashed = [f for f in fields if f.column not in schema.joined and f != weight]
        """The fields that `hashes` are made of."""
        self.most_ids = dict.fromkeys(self._parsed.layout.fields, 0)
        """By field, a bound on the sum over chunks of their distinct ids."""
        sizes = dict.fromkeys(PARTS, 0)
        for part, source in sources.parts.items():
            parser = parser_for(source, schema, sides, True, set(sources.log.names), released)
            own = cut[part] if cut else cutting.as_one_piece(source)
            sizes[part] = self._read(part, own, parser, malformed)
        self.name = digest_of([name, [(it.file.name, it.chunks) for it in self._spans]])
        self.rows_of_path = sizes["train"]
        """They come before those of the held-out files."""
        self.newest_first = self._runs_backwards() if newest_first is None else newest_first
        """If so, the rows of `data.path` are taken in reverse, which orders those of one time."""
        if self.newest_first:
            self._reverse()
        hashes = (it for part in self._files for it in self._hashes(part, ROW_HASHES))
        self.hashes = array_on_disk(hashes, np.uint64, scratch)
        """Each row's, equal where two rows are."""
        self.parts = np.memmap(scratch / "parts", np.int8, "w+", shape=sum(sizes.values()))
        """Each row's position in `PARTS`."""
        self.parts[sizes["train"] :] = 1
        self.parts[sizes["train"] + sizes["valid"] :] = 2
        settings = sources.settings
        self.split = self._split(settings) if any(settings.fractions()) else None
        """The one that held out rows of `data.path`."""
        self.is_short = may_be_short and self._is_short(settings)
        if self.is_short:
            self.parts[: self.rows_of_path], self.split = 0, None
            self.notes.append("The log is too short to measure on, so none of it is held out.")
        self.rows = count_parts(self.parts)
        if not self.is_short:
            require_rows_in_each(self.rows, settings, self.rows_of_path)
        self.written: np.ndarray | None = None
        """The rows to encode, where that isn't all."""
        self.unmatched = [0] * len(sides)
        """For each side table, the rows whose key it lacks."""
        self.met = [np.zeros(len(side.table), bool) for side in sides]
        """For each side table, which of its keys the log has."""
        self._join(sides)

    def _read(
        self, part: str, cut: list[cutting.LogPiece], parser: Parser, malformed: Malformed
    ) -> int:
        schema, settings, source = self._schema, self._sources.settings, self._sources.parts[part]
        stable = part == "train" and settings.chosen_split in ("stable", "auto")
        work = PieceParser(
            parser.without_sides(),
            self._parsed.layout,
            self.hashed,
            deciding_columns(source, schema) if stable else None,
            schema.role("weight") if parser.counts_once else None,
            self._sources.malformed(),
        )
        lackable = {*work.columns} - {*parser.columns} | parser.optional
        remarks, unreadable = source.begin(work.columns, lackable), Malformed()
        before, stage = self._total(), f"reading data.{PATH_KEYS[part]}"
        for file, facts in parse_pieces(source, cut, work, self.workshop, stage):
            self._files.setdefault(part, []).append(file)
            self._spans += _spans_of(file, facts["chunks"], self._total())
            for field, ids in zip(self.most_ids, facts["ids"], strict=False):
                self.most_ids[field] += ids
            malformed.add(*facts["malformed"])
            unreadable.add(*facts["unreadable"])
            remarks.extend(facts["remarks"])
        source.end(remarks)
        malformed.add(unreadable.count, unreadable.example)
        if self._total() == before:
            skipped = f" that can be read. {malformed.example}" if malformed.count else "."
            raise UserError(f"{source.path} holds no rows{skipped}")
        if parser.counts_once:
            weight = schema.roles["weight"]
            self.notes.append(
                f"data.{PATH_KEYS[part]} has no column {weight!r}, so each of its rows counts once."
            )
        return self._total() - before

    def _total(self) -> int:
        return int(self._spans[-1].place.stop) if self._spans else 0

    def _join(self, sides: Sequence[Side]) -> None:
        keyed = {i: it for i, it in enumerate(sides) if Field("id", it.key) in self.most_ids}
        for found in self.each("joining", partial(_meet, keyed)) if keyed else ():
            for i, (unmatched, met) in found.items():
                self.unmatched[i] += unmatched
                self.met[i][met] = True

    def placed(
        self, stage: str, fields: Collection[Field] | None = None
    ) -> Iterator[tuple[Parsed, slice]]:
        """A pass in this process. See `ParsedRows.read`."""
        for span in self._spans:
            for parsed, place in self._parsed.read(span, fields):
                self.workshop.report(stage, place.start / self._total())
                yield parsed, place

    def chunks(
        self, stage: str, fields: Collection[Field] | None = None
    ) -> Iterator[tuple[Parsed, np.ndarray]]:
        """Parsed rows and their parts, in order."""
        for parsed, place in self.placed(stage, fields):
            yield parsed, np.asarray(self.parts[place])

    def places(self) -> list[slice]:
        """Of the rows of each job."""
        return [span.place for span in self._spans]

    def each(
        self, stage: str, work: Callable[..., Result], given: Iterable[Any] | None = None
    ) -> Iterator[Result]:
        """A pass as jobs. `work` gets a `SpanRows`, and the job's own value of those `given`."""
        work = partial(_on_span, self._parsed, work)
        return self.workshop.each(stage, work, self._jobs(given), len(self._spans))

    def make(
        self,
        stage: str,
        work: Callable[[SpanRows, Any, PieceWriter], Facts],
        given: Iterable[Any] | None = None,
    ) -> Iterator[tuple[Path, Facts]]:
        """`each`, for jobs that fill a file, which outlasts a kill."""
        files = [self.workshop.shelf.place(self.name, stage, it.start) for it in self._spans]
        on_span = partial(_on_span, self._parsed, work)
        return zip(files, self.workshop.make(stage, on_span, self._jobs(given), files), strict=True)

    def _jobs(self, given: Iterable[Any] | None) -> Iterator[tuple[Span, np.ndarray, Any]]:
        for span, own in zip(self._spans, repeat(None) if given is None else given, strict=False):
            yield span, np.array(self.parts[span.place]), own

    def refit(self) -> None:
        """Make training rows of the held-out ones, which are then the only ones to encode."""
        self.written = flags_on_disk(len(self.parts), self._scratch)
        for piece in pieces(len(self.parts)):
            self.written[piece], self.parts[piece] = self.parts[piece] > 0, 0
        self.rows = count_parts(self.parts)

    def _runs_backwards(self) -> bool:
        schema = self._schema
        if "time" not in schema.roles or schema.streamed:
            return False
        roles = {role: schema.role(role) for role in ("time", "user") if role in schema.roles}
        parsed, _ = next(self._parsed.read(self._spans[0], roles.values()))
        users = parsed[roles["user"]].indices.to_numpy() if "user" in roles else None
        return runs_backwards(parsed[roles["time"]].to_numpy(), users)

    def _reverse(self) -> None:
        rows = self.rows_of_path
        own = [span for span in self._spans if span.start < rows]
        self._spans[: len(own)] = [
            Span(it.file, dict(reversed(it.chunks.items())), rows - it.place.stop, backwards=True)
            for it in reversed(own)
        ]
        self.notes.append("The newest rows come first, so those of one time are read upwards too.")

    def _hashes(self, part: str, section: str) -> Iterator[np.ndarray]:
        step = -1 if self.newest_first and part == "train" else 1
        for file in self._files[part][::step]:
            with reading_piece(file) as piece:
                yield from (it[::step] for it in [*piece.arrays(section, np.uint64)][::step])

    def _split(self, settings: DataSettings) -> Split:
        parts, schema, split = self.parts[: self.rows_of_path], self._schema, settings.chosen_split
        if split in TIME_SPLITS:
            roles = [*map(schema.role, schema.roles)]
            log = (parsed for parsed, _ in self.placed("splitting", roles))
            self.notes += split_by_time(parts, settings, schema, log, self._scratch)
            return split
        if split != "random":
            hashes = array_on_disk(self._hashes("train", CELL_HASHES), np.uint64, self._scratch)
            if split == "stable" or can_tell_rows_apart(hashes[:_SPAN_ROWS]):
                for piece in pieces(len(parts)):
                    parts[piece] = stable_parts(hashes[piece], settings)
                return "stable"
            self.notes.append("Too few rows differ for a split by their cells, so it is random.")
        split_at_random(parts, settings)
        return "random"

    def _is_short(self, settings: DataSettings) -> bool:
        """Fractions that were asked for are never given up."""
        if settings.valid_fraction or settings.test_fraction or len(self.parts) > _SPAN_ROWS:
            return False
        tasks = [it for it in self._schema.label_fields() if it.label and it.label.kind == "binary"]
        chunks = [parsed for parsed, _ in self.placed("splitting", tasks)]
        labels = (np.concatenate([floats(it[task]) for it in chunks]) for task in tasks)
        return is_too_short(np.asarray(self.parts), labels, settings)


def _spans_of(file: Path, chunks: list[list[int]], start: int) -> list[Span]:
    spans: list[Span] = []
    rows = size = 0
    for chunk, (own_rows, own_size) in enumerate(chunks):
        if not spans or rows + own_rows > _SPAN_ROWS or size + own_size > _SPAN_BYTES:
            spans.append(Span(file, {}, start := start + rows))
            rows = size = 0
        spans[-1].chunks[chunk] = own_rows
        rows, size = rows + own_rows, size + own_size
    return spans


def _on_span(
    rows: ParsedRows, work: Callable[..., Result], job: tuple[Span, np.ndarray, Any], *more: Any
) -> Result:
    span, parts, own = job
    return work(SpanRows(rows, span, parts), own, *more)


def _meet(sides: dict[int, Side], rows: SpanRows, _: None) -> dict[int, tuple[int, np.ndarray]]:
    found: dict[int, list[np.ndarray]] = {i: [] for i in sides}
    for parsed, _parts in rows.chunks([Field("id", side.key) for side in sides.values()]):
        for i, side in sides.items():
            found[i].append(side.keys.find(parsed[Field("id", side.key)]))
    whole = {i: np.concatenate(some) for i, some in found.items()}
    return {i: (int((it < 0).sum()), np.unique(it[it >= 0])) for i, it in whole.items()}
