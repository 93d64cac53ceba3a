"""Any text file as blocks of whole UTF-8 lines, whatever its compression and encoding."""

import codecs
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa

from recsys.data.cells.chunk import MAX_LINE_BYTES
from recsys.errors import UserError

BLOCK_BYTES = 16 * 2**20

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh9": "bz2"}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip or zstd",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.bytes_read = 0
        """Of the file as stored, for showing progress."""
        self._encoding = encoding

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
        is_utf8 = None
        line = 1
        for block in _whole_lines(self._transcoded(size or BLOCK_BYTES)):
            if not 0 <= block.find(b"\n") <= MAX_LINE_BYTES:
                raise UserError(
                    f"{self.path}, line {line}: longer than the limit of "
                    f"{MAX_LINE_BYTES // 2**20} MiB for a line."
                )
            if not block.isascii():
                block, is_utf8 = self._as_utf8(block, line, is_utf8)
            yield line, block
            line += block.count(b"\n")

    def _as_utf8(self, block: bytes, line: int, is_utf8: bool | None) -> tuple[bytes, bool]:
        if is_utf8 is not False:
            try:
                block.decode()
                return block, True
            except UnicodeDecodeError as error:
                text = block.decode(errors="replace")
                broken = text.count("\ufffd")
                intact = len(text) - len(text.encode("ascii", errors="ignore")) - broken
                if is_utf8 or intact >= broken:
                    line += block.count(b"\n", 0, error.start)
                    raise UserError(
                        f"{self.path}, line {line}: byte {block[error.start]:#x} is not UTF-8, "
                        "as other lines are. Mend the file, or set data.encoding."
                    ) from None
        try:
            return block.decode("cp1252").encode(), False
        except UnicodeDecodeError:
            return block.decode("latin-1").encode(), False

    def _transcoded(self, size: int) -> Iterator[bytes]:
        """Pieces in an encoding that extends ASCII, with no byte-order mark."""
        pieces = self._decompressed(size)
        first = next(pieces, b"")
        for magic, what in _UNREADABLE.items():
            if first.startswith(magic):
                raise UserError(f"{self.path} is {what}.")
        encoding = _wide_encoding(first) or self._encoding
        if first.startswith(codecs.BOM_UTF8):
            first, encoding = first[3:], None
        if encoding is None:
            yield from chain([first], pieces)
            return
        try:
            for text in codecs.iterdecode(chain([first], pieces), encoding):
                yield text.encode()
        except UnicodeError as error:
            raise UserError(
                f"{self.path} is not valid {encoding} ({error}). Check data.encoding."
            ) from None

    def _decompressed(self, size: int) -> Iterator[bytes]:
        try:
            with pa.OSFile(str(self.path)) as stored:
                magic = stored.read(4)
                stored.seek(0)
                kind = next((v for k, v in _COMPRESSIONS.items() if magic.startswith(k)), None)
                stream = pa.CompressedInputStream(stored, kind) if kind else stored
                while piece := stream.read(size):
                    self.bytes_read = stored.tell()
                    yield piece
        except OSError as error:
            raise UserError(f"{self.path} can't be read: {error}") from None


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[0:200:2].count(0), start[1:200:2].count(0)
    if max(even, odd) > len(start[:200]) / 4 and min(even, odd) == 0:
        return "utf-16-be" if even else "utf-16-le"
    return None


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
