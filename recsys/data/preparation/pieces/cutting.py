"""Cutting files into pieces. A file's pieces depend on no later file, and on no engine."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from recsys.data.cache import content_digest
from recsys.data.preparation.pieces.files import Facts, PieceWriter
from recsys.data.preparation.pieces.workshop import Workshop
from recsys.data.read.source import Source
from recsys.data.read.stretch import Stretch
from recsys.errors import UserError

PIECE_BYTES = 32 * 2**20
"""Of text. Those of a very large file are up to eight times as large."""
_PIECES_OF_A_FILE = 256


@dataclass(frozen=True)
class LogPiece:
    """Some small files, one file, or a stretch of one."""

    files: list[Path]
    content: str | None = None
    """The files' digest, where the piece is to be kept."""
    stretch: Stretch | None = None

    @property
    def continues_a_file(self) -> bool:
        return self.stretch is not None and self.stretch.start > 0

    def of(self, source: Source) -> Source:
        return source.only(self.files, self.stretch)

    def require_unchanged(self) -> None:
        """What was read from a changing file must not be kept under its old content."""
        now = [file.absolute() for file in self.files]  # An address forgets what its listing said.
        if self.content is not None and content_digest(now) != self.content:
            raise UserError(f"{self.files[0]} changed while it was being read.")


def is_large(sources: Iterable[Source]) -> bool:
    """Whether it pays to start workers, and to keep pieces."""
    return sum(it.text_bytes() for each in sources for it in each.readers.values()) > PIECE_BYTES


def as_one_piece(source: Source) -> list[LogPiece]:
    return [LogPiece(list(source.readers))]


def cut(source: Source, workshop: Workshop) -> list[LogPiece]:
    sizes = {path: reader.text_bytes() for path, reader in source.readers.items()}
    if source.reading.format:  # A user's items are counted on from line to line.
        return [LogPiece(list(sizes), content_digest(list(sizes)))]
    pieces = [LogPiece(files, content_digest(files)) for files in _grouped(sizes)]
    large = [piece for piece in pieces if sizes[piece.files[0]] > PIECE_BYTES]
    jobs = [(it, it.of(source), _piece_bytes(sizes[it.files[0]])) for it in large]
    files = [
        workshop.shelf.place(
            "cuts", piece.content, repr(source.reading), its.first.interpretation(), size
        )
        for piece, its, size in jobs
    ]
    found = {}
    for piece, file, facts in zip(
        large, files, workshop.make("cutting the files", _cut, jobs, files), strict=True
    ):
        workshop.shelf.keep(file)
        found[piece.files[0]] = [replace(piece, stretch=Stretch(*it)) for it in facts["stretches"]]
    return [it for piece in pieces for it in found.get(piece.files[0]) or [piece]]


def _grouped(sizes: dict[Path, int]) -> Iterator[list[Path]]:
    """Only files too small to be worth a job each share one."""
    group: list[Path] = []
    total = 0
    for path, size in sizes.items():
        is_alone = size > PIECE_BYTES // 8
        if group and (is_alone or total + size > PIECE_BYTES):
            yield group
            group, total = [], 0
        group.append(path)
        total += PIECE_BYTES if is_alone else size
    yield group


def _piece_bytes(file_bytes: int) -> int:
    return PIECE_BYTES * min(max(file_bytes // (PIECE_BYTES * _PIECES_OF_A_FILE), 1), 8)


def _cut(job: tuple[LogPiece, Source, int], _: PieceWriter) -> Facts:
    piece, source, size = job
    stretches = source.first.stretches(size)
    piece.require_unchanged()
    return {"stretches": stretches}
