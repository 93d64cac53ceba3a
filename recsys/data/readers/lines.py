"""Any text file as blocks of whole UTF-8 lines, whatever its compression and encoding."""

import codecs
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from chardetng_py import EncodingDetector

from recsys.data.cells.chunk import MAX_LINE_BYTES
from recsys.data.readers.file_range import FileRange
from recsys.errors import UserError

BLOCK_BYTES = 16 * 2**20

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh9": "bz2"}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip or zstd",
}
_MARKS = {codecs.BOM_UTF8: "utf_8", codecs.BOM_UTF32_LE: "utf_32"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf_16", codecs.BOM_UTF16_BE: "utf_16"}
# Those in which a line can be decoded without the ones before it, by `codecs`' names.
_STATELESS = re.compile(r"utf-8|ascii|cp125\d|iso8859-\d+")
# As in browsers, these names stand for the larger sets that Windows writes.
_SUPERSETS = {"Shift_JIS": "cp932", "EUC-KR": "cp949"}
_SAMPLE_BYTES = 16 * 2**20


class UnreadableError(UserError):
    """A file can't be opened or decompressed."""


class TextFile:
    """A text file, or a stretch of one, that is read as UTF-8 lines."""

    def __init__(
        self,
        path: Path,
        encoding: str | None = None,
        stretch: FileRange | None = None,
        length: int | None = None,
        code_page: str | None = None,
    ) -> None:
        """It is taken to end after `length` bytes, counted once they are decompressed.

        With no `encoding`, text that isn't UTF-8 is in the `code_page`, or in one that is guessed.
        """
        self.path, self.stretch, self._length = path, stretch, length
        self.share_read = 0.0
        """Of the file as stored, for showing progress."""
        self.text_bytes = 0
        """About how many it holds, once it has been opened."""
        self._given, self._code_page = encoding, code_page
        self._line_end: int | None = None
        """Where in the stored file the last block ended, if reading could start there."""
        self._next_line, self._is_decoded = 1, False
        if stretch and stretch.encoding:
            self._encoding = stretch.encoding

    def within(self, stretch: FileRange) -> "TextFile":
        return TextFile(self.path, self._given, stretch, code_page=self._code_page)

    def stretches(self, size: int, ends_a_row: Callable[[int, bytes], bool]) -> list[FileRange]:
        """Of about `size` bytes, or none if the file can only be read from its start.

        `ends_a_row` hears all of `blocks`, and says whether the next line begins another row.
        """
        cuts, can_cut = [(0, 1)], 0
        step = min(size // 8, 2**20)
        with self._stored() as stored:
            if _compression_of(stored):
                return []
        for line, block in self.blocks(step):
            if self._is_decoded and not _STATELESS.fullmatch(codecs.lookup(self._encoding).name):
                return []
            if can_cut:
                cuts.append((can_cut, line))
            end = self._line_end if ends_a_row(line, block) else None
            can_cut = end if end and end > cuts[-1][0] + size - step // 2 else 0
        cuts.append((self.path.stat().st_size, self._next_line))
        encoding = self._encoding if self._is_decoded else None
        return [
            FileRange(start, stop, first, after - first, encoding)
            for (start, first), (stop, after) in pairwise(cuts)
        ]

    def head(self) -> str:
        """The first lines: enough of them to tell the layout."""
        blocks: list[bytes] = []
        for line, block in self.blocks(2**17):
            if line > 60 or sum(map(len, blocks)) > 2**22:
                break
            blocks.append(block)
        text = b"".join(blocks).decode()
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            raise UserError(
                f"{self.path}, line {line}: a NUL byte, so the file is damaged or not text. "
                "Use delimited text, Parquet, JSON Lines or libFM."
            )
        return text

    def blocks(self, size: int | None = None) -> Iterator[tuple[int, bytes]]:
        """The number of each block's first line, and its lines, which all end in LF."""
        line = self.stretch.first if self.stretch else 1
        try:
            for block in _whole_lines(self._transcoded(size or BLOCK_BYTES)):
                if not 0 <= block.find(b"\n") <= MAX_LINE_BYTES:
                    raise UserError(
                        f"{self.path}, line {line}: longer than the limit of "
                        f"{MAX_LINE_BYTES // 2**20} MiB for a line."
                    )
                yield line, block
                # Several times as fast as `bytes.count`.
                line += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                self._next_line = line
        except UnicodeError as error:
            what = "the text"
            if isinstance(error, UnicodeDecodeError):
                what = f"byte {error.object[error.start]:#x}"
            name = codecs.lookup(self._encoding).name.upper()
            raise UserError(
                f"{self.path}, line {line}: {what} is not {name}. "
                "Mend the file, or set data.encoding to the encoding that it was saved in."
            ) from None

    def _transcoded(self, size: int) -> Iterator[bytes]:
        """Pieces of UTF-8 with no byte-order mark, up to the first byte that can't be decoded."""
        pieces = self.decompressed(size, self.stretch)
        first = next(pieces, b"")
        if not (self.stretch and self.stretch.start):
            for magic, what in _UNREADABLE.items():
                if first.startswith(magic):
                    raise UserError(f"{self.path} is {what}.")
            first = first.removeprefix(codecs.BOM_UTF8)
        decoder = None
        for piece in chain([first], pieces):
            if decoder is None and self._given is None and _is_plain(piece):
                yield piece
                continue
            decoder = decoder or codecs.getincrementaldecoder(self._encoding)()
            self._is_decoded = True
            try:
                yield decoder.decode(piece).encode()
            except UnicodeDecodeError as error:
                # The lines before the fault are counted for the message.
                yield decoder.decode(piece[: error.start - len(error.object)]).encode()
                raise
        if decoder:
            yield decoder.decode(b"", final=True).encode()

    @cached_property
    def _encoding(self) -> str:
        """One for the whole file. A byte-order mark overrules the setting."""
        pieces = TextFile(self.path, length=self._length).decompressed(_SAMPLE_BYTES // 2)
        first = next(pieces, b"")
        marked = (name for mark, name in _MARKS.items() if first.startswith(mark))
        if declared := next(marked, self._given):
            return declared
        if b"\0" in first[:2]:
            return "utf_16_le" if first[0] else "utf_16_be"
        # ASCII tells nothing, however much of it comes first.
        telling = dropwhile(_is_plain, chain([first], pieces))
        sample = b"".join(islice(telling, 2))
        with suppress(UnicodeDecodeError):
            codecs.getincrementaldecoder("utf_8")().decode(sample)
            return "utf_8"
        return self._code_page or _guess_code_page(sample)

    @property
    def guessed_encoding(self) -> str | None:
        """What the text so far was taken to be in, unless that is UTF-8 or was given.

        Of a file's stretches, only the first tells.
        """
        stretch = self.stretch
        is_known = stretch.encoding and not stretch.start if stretch else self._is_decoded
        return self._encoding if is_known and self._encoding not in ("utf_8", self._given) else None

    def decompressed(self, size: int, stretch: FileRange | None = None) -> Iterator[bytes]:
        with self._stored() as stored:
            start, stop = stretch[:2] if stretch else (0, stored.seek(0, os.SEEK_END))
            kind = None if stretch else _compression_of(stored)
            self.text_bytes = (stop - start) * (4 if kind else 1)
            stored.seek(start)
            stream = pa.CompressedInputStream(stored, kind) if kind else stored
            # All that is asked for is set aside, which costs more than a small file does.
            size = min(size, max(2**16, (stop - start) * (32 if kind else 1)))
            if stretch:  # In even blocks, so that no few lines are left for one more.
                size = -(-(stop - start) // max(1, round((stop - start) / size)))
            left = stop - start if stretch else self._length or sys.maxsize
            while left and (piece := stream.read(min(size, left))):
                left -= len(piece)
                self.share_read = (stored.tell() - start) / max(stop - start, 1)
                end = piece.rfind(b"\n") + 1
                is_last = end and piece.find(b"\r", end) < 0
                self._line_end = stored.tell() - len(piece) + end if is_last else None
                yield piece

    @contextmanager
    def _stored(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as stored:
                yield stored
        except OSError as error:
            raise UnreadableError(f"{self.path} can't be read: {error.strerror or error}") from None


def _compression_of(stored: BinaryIO) -> str | None:
    stored.seek(0)
    magic = stored.read(4)
    return next((kind for start, kind in _COMPRESSIONS.items() if magic.startswith(start)), None)


def _is_plain(piece: bytes) -> bool:
    """UTF-16 may be ASCII too, but then shows a NUL in its first character."""
    return piece.isascii() and b"\0" not in piece[:2]


def _guess_code_page(sample: bytes) -> str:
    detector = EncodingDetector()
    detector.feed(sample, last=False)
    name = detector.guess(tld=None, allow_utf8=False)
    return codecs.lookup(_SUPERSETS.get(name, name)).name


def _whole_lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Blocks that end in LF; only a line over the limit comes out unfinished."""
    rest = b""
    after_return = False
    for piece in pieces:
        if after_return:
            piece = piece.removeprefix(b"\n")
        after_return = piece.endswith(b"\r")
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = piece.rfind(b"\n") + 1
        if end:
            yield rest + memoryview(piece)[:end]
            rest = b""
        rest += piece[end:]
        if len(rest) > MAX_LINE_BYTES:
            yield rest
    # DOS tools end a file with Ctrl-Z.
    if rest.rstrip(b"\x1a"):
        yield rest.rstrip(b"\x1a") + b"\n"
