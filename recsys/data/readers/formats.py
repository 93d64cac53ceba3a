"""Telling a file's format by its content, since names mislead."""

from collections.abc import Collection
from pathlib import Path

from recsys.data.readers.csv import DelimitedReader
from recsys.data.readers.jsonl import JsonLinesReader, is_json_lines
from recsys.data.readers.libfm import LibfmReader, is_libfm, unsupported_format
from recsys.data.readers.lines import TextFile
from recsys.data.readers.reader import Reader
from recsys.data.readers.sequences import SequencesReader, is_table
from recsys.data.readers.typed import ParquetReader
from recsys.data.settings import Reading
from recsys.errors import UserError

_SNIFFED_LINES = 20


def names_its_columns(path: Path, reading: Reading) -> bool:
    """For a model that was trained on sequences: whether a file to score is a table instead."""
    if _is_parquet(path):
        return True
    head = TextFile(path, reading.encoding, code_page=reading.code_page).head()
    return is_json_lines(head.lstrip()) or is_table(head)


def _is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(4) == b"PAR1"
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from None


def open_file(
    path: Path,
    reading: Reading,
    known: Collection[str],
    optional: Collection[str],
    length: int | None = None,
) -> Reader | None:
    """None for an empty file. For `known` and `optional`, see `detect_layout`."""
    if _is_parquet(path):
        return ParquetReader(path)
    file = TextFile(path, reading.encoding, length=length, code_page=reading.code_page)
    head = file.head()
    start = head.lstrip()
    if not start:
        return None
    if reading.format == "sequences" and not is_json_lines(start):
        return SequencesReader(file, head, reading)
    if reading.delimiter is None:
        if is_json_lines(start):
            return JsonLinesReader(file)
        if start.startswith("[") and start[1:].lstrip().startswith("{"):
            raise UserError(f"{path} is a JSON array. Save it as JSON Lines: one object a line.")
        lines = start.split("\n", _SNIFFED_LINES)[:_SNIFFED_LINES]
        lines = [line for line in lines if line and line[0] != "#"]
        if is_libfm(lines):
            return LibfmReader(file)
        if not reading.columns and (name := unsupported_format(lines)):
            raise UserError(
                f"{path} is in the format of {name}, which is not read. Save it as libFM "
                "(`label index:value ...`), or as a table with a column for each field. If it is "
                "a table already, set data.delimiter."
            )
    return DelimitedReader(file, head, reading, known, optional)
