"""Files of any format, or a data frame, as one stream of chunks."""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from recsys.data.cells.chunk import CHUNK_ROWS, Chunk, Malformed, check_names, find_column
from recsys.data.readers.csv import DelimitedReader
from recsys.data.readers.file_range import FileRange
from recsys.data.readers.files import Listing
from recsys.data.readers.formats import open_file
from recsys.data.readers.merging import merged
from recsys.data.readers.reader import Reader, ReadWarnings, folded
from recsys.data.readers.sequences import FIRST_POSITIONS, SequencesReader
from recsys.data.readers.typed import FrameReader
from recsys.data.settings import Reading
from recsys.errors import UserError, suggest

_Partitions = Mapping[Path, Mapping[str, str]]


class EmptyFileError(UserError):
    """A file holds no rows and no header."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} is empty."


class Source:
    """The first file and the folder names give the columns; other files hold them in any order."""

    def __init__(
        self, readers: dict[Path, Reader], reading: Reading, partitions: _Partitions
    ) -> None:
        self.readers = readers
        self._partitions = {
            path: {folded(name): value for name, value in partitions.get(path, {}).items()}
            for path in readers
        }
        self.reading = reading
        self.path, self.first = next(iter(readers.items()))
        guessed = sorted({it for reader in readers.values() if (it := reader.guessed_encoding())})
        encodings = f", decoded as {' and '.join(guessed)}" if guessed else ""
        self.description = self.first.description + encodings
        self.code_page = next((it for it in guessed if not it.startswith("utf")), None)
        self.has_delimited_text = any(isinstance(r, DelimitedReader) for r in readers.values())
        self.index_columns = {name for r in readers.values() for name in r.index_columns()}
        """The columns that the files mark as a mere numbering of their rows."""
        self.is_sparse = all(reader.is_sparse for reader in readers.values())
        stored = list(self._stored_names()) if self.is_sparse else self.first.names
        in_folders = {folded(n): n for values in partitions.values() for n in values}
        self._in_folders, taken = set(in_folders), set(map(folded, stored))
        unstored = [name for key, name in in_folders.items() if key not in taken]
        self.names = check_names([*stored, *unstored], self.path)
        self.sparse_columns = set(self.names)
        """Those that are missing, and no fault, in a sparse file that never names them."""
        self.warnings: list[str] = []
        """What the last pass over the rows has to tell the user."""
        self.most_rows = sys.maxsize
        """A pass ends after so many."""
        self._is_stretch = False

    @classmethod
    def of_files(
        cls,
        listing: Listing,
        reading: Reading,
        known: Collection[str] = (),
        optional: Collection[str] = (),
        part: str = "train",
    ) -> "Source":
        """`known` columns help to find headers. A file with none may lack the `optional` ones.

        Sequences come after those of the splits before `part`.
        """
        readers: dict[Path, Reader] = {}
        for path in listing.files:
            if reader := open_file(path, reading, known, optional, listing.lengths.get(path)):
                known = known if readers else (*known, *reader.names)
                readers[path] = reader
                if isinstance(reader, SequencesReader):
                    reader.first_position = FIRST_POSITIONS[part]
                elif reading.format:
                    raise UserError(
                        f"{path} is {reader.description}, but data.format=sequences reads lines of "
                        "text. For a table with a row for each event, leave data.format out."
                    )
        if not readers:
            raise EmptyFileError(listing.files[0])
        return cls(readers, reading, listing.partitions)

    @classmethod
    def of_frame(cls, frame: Any, reading: Reading) -> "Source":
        return cls({Path("The data frame"): FrameReader(frame)}, reading, {})

    def only(self, paths: Sequence[Path], stretch: FileRange | None = None) -> "Source":
        """Some of the files, or a stretch of one, for `read`."""
        some = copy.copy(self)
        readers = {path: self.readers[path] for path in paths}
        some.readers = {path: it.within(stretch) if stretch else it for path, it in readers.items()}
        some.path, some.first = next(iter(some.readers.items()))
        some._partitions = {path: self._partitions[path] for path in paths}
        some._is_stretch = stretch is not None
        return some

    def interpretation(self) -> list[Any]:
        """All that `read` depends on beside its arguments and the files' bytes, for JSON."""
        files = [
            [str(path), reader.interpretation(), self._partitions[path]]
            for path, reader in self.readers.items()
        ]
        return [files, repr(self.reading)]

    def all_names(self) -> dict[str, Path]:
        """Every column of any file, with the first file that has it. Later indexes don't count."""
        names = dict.fromkeys(self.names, self.path)
        known = set(map(folded, [*self.names, *self.first.names, *self.index_columns]))
        return names | {
            n: path for n, path in self._stored_names().items() if folded(n) not in known
        }

    def fields_of(self, name: str) -> set[str] | None:
        """The columns that come of a struct or JSON object, or None where no file has one."""
        found = [
            reader.structs[struct]
            for reader in self.readers.values()
            if (struct := find_column(name, list(reader.structs)))
        ]
        return set(self.names) & set().union(*found) if found else None

    def declared_as_text(self) -> set[str]:
        """The columns that some file stores with a type that says so."""
        declared = {folded(n) for reader in self.readers.values() for n in reader.text_columns}
        return {name for name in self.names if folded(name) in declared}

    def is_one_partition(self, name: str) -> bool:
        """Whether a column comes from folder names alone, and they all give it the same value."""
        values = {it.get(folded(name)) for it in self._partitions.values()}
        is_stored = any(reader.find(name) for reader in self.readers.values())
        return len(values) == 1 and None not in values and not is_stored

    def chunks(
        self,
        names: Sequence[str],
        malformed: Malformed,
        advance: Callable[[float], None] | None = None,
        optional: Collection[str] = (),
        sparse: Collection[str] = (),
    ) -> Iterator[Chunk]:
        """The columns `names`, under those names. `advance` hears the share read so far.

        Those that are `optional` are null in a file that lacks them, and so are the `sparse` ones,
        with a warning. Small files share a chunk.
        """
        remarks = self.begin(names, optional, sparse)
        yield from self.read(names, malformed, remarks, advance)
        self.end(remarks)

    def begin(
        self, names: Sequence[str], optional: Collection[str] = (), sparse: Collection[str] = ()
    ) -> ReadWarnings:
        """The first step of `chunks`, which refuses files that lack a column."""
        remarks, warnings = ReadWarnings(), dict[str, str]()
        for path, reader in self.readers.items():
            lacking = []
            for name in names:
                if stored := reader.find(name):
                    if stored in reader.column_warnings:
                        warnings.setdefault(name, reader.column_warnings[stored])
                elif not (name in optional or self._needs_no_column(path, name)):
                    if name not in sparse and not self._may_lack(reader, name):
                        hint = suggest(name, reader.names)
                        raise UserError(f"{path} has no column {name!r}. {hint}")
                    lacking.append(name)
            if lacking:
                more = f" or {len(lacking) - 1:,} other columns" if lacking[1:] else ""
                sentence = f"{path} has no {lacking[0]!r}{more}, so its rows get missing values."
                remarks.add("files that lack a column", sentence)
        for sentence in warnings.values():
            remarks.add("columns like this", sentence)
        return remarks

    def read(
        self,
        names: Sequence[str],
        malformed: Malformed,
        remarks: ReadWarnings,
        advance: Callable[[float], None] | None = None,
    ) -> Iterator[Chunk]:
        """The second step of `chunks`."""
        left = self.most_rows
        for chunk in merged(self._read(list(names), malformed, remarks, advance), CHUNK_ROWS):
            for start in range(0, min(len(chunk), left), CHUNK_ROWS):
                yield from chunk.slice(start, min(CHUNK_ROWS, left - start)).small_slices()
            if (left := left - len(chunk)) <= 0:
                break

    def end(self, remarks: ReadWarnings) -> None:
        """The last step of `chunks`."""
        self.warnings = remarks.lines()

    def _read(
        self,
        names: list[str],
        malformed: Malformed,
        remarks: ReadWarnings,
        advance: Callable[[float], None] | None,
    ) -> Iterator[Chunk]:
        counts: Counter[str] = Counter()
        for done, (path, reader) in enumerate(self.readers.items()):
            if isinstance(reader, SequencesReader):
                reader.counts = counts
            rows, perhaps_all = 0, None
            for chunk in self._chunks_of(path, names, malformed, remarks):
                rows += len(chunk)
                share = reader.share_read(rows)
                if advance:
                    advance((done + share) / len(self.readers))
                if perhaps_all is not None:
                    yield perhaps_all
                perhaps_all = chunk if share >= 1 and rows == len(chunk) else None
                if perhaps_all is None:
                    yield chunk
            if (encoding := reader.guessed_encoding()) and not encoding.startswith("utf"):
                way = "If its letters look wrong, set data.encoding."
                remarks.add("such files", f"{path} isn't UTF-8, and was read as {encoding}. {way}")
            if perhaps_all is not None:
                yield replace(perhaps_all, files=() if self._is_stretch else (0,))

    def _chunks_of(
        self, path: Path, names: list[str], malformed: Malformed, remarks: ReadWarnings
    ) -> Iterator[Chunk]:
        """One file's chunks under the given names. What it lacks is its partition's, or null."""
        reader, partition = self.readers[path], self._partitions[path]
        own = {name: stored for name in names if (stored := reader.find(name))}
        bare = {name: kind for name, it in own.items() if (kind := reader.bare_numbers(it))}
        orders = {name: order for name, it in own.items() if (order := reader.date_orders.get(it))}
        constants = {name: partition.get(folded(name)) or None for name in names if name not in own}
        # Some column has to be read, to count the rows.
        read = list(dict.fromkeys(own.values())) or reader.names[:1]
        for chunk in filter(len, reader.chunks(read, malformed, remarks)):
            table = chunk.table
            if read != names:
                scalars = {it: pa.scalar(it, pa.string()) for it in set(constants.values())}
                filled = {value: pa.repeat(it, len(table)) for value, it in scalars.items()}
                columns = [table[own[it]] if it in own else filled[constants[it]] for it in names]
                table = pa.table(columns, names=names)
            yield Chunk(table, chunk.locate, self.reading, reader.decimal_hint, bare, (), orders)

    def _needs_no_column(self, path: Path, name: str) -> bool:
        return name in self.index_columns or folded(name) in self._partitions[path]

    def _may_lack(self, reader: Reader, name: str) -> bool:
        """Whether leaving a column out is how this format has it missing."""
        if (reader.is_sparse and name in self.sparse_columns) or folded(name) in self._in_folders:
            return True
        outer = (name[:i] for i, mark in enumerate(name) if mark == ".")
        return any(find_column(it, list(reader.structs)) for it in outer)

    def _stored_names(self) -> dict[str, Path]:
        names: dict[str, Path] = {}
        known: set[str] = set()
        for path, reader in self.readers.items():
            new = [name for name in reader.names if folded(name) not in known]
            names |= dict.fromkeys(new, path)
            known.update(map(folded, new))
        return names
