"""Lines of a label and sparse features: the reader of libFM, and similar formats by name."""

import re
from typing import Any

import pyarrow as pa

from recsys.data.cells.chunk import shorten
from recsys.data.readers.lines import TextFile
from recsys.data.readers.reader import LineReader

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_LIBFM_LINE = re.compile(rf"\s*({_NUMBER})((?:[ \t]+\d+:{_NUMBER})*+)\s*(?:#.*)?")
# Leading zeros would make it a time of day.
_TRIPLE = rf"(?:0|[1-9]\d*+):(?:0|[1-9]\d*+):(?!0\d){_NUMBER}"
_VW_LABEL = r"(?:[-+.\d][-+.:\deE]*+(?:,\d[-.:\d]*+)*+ ++|shared )"
# The form of every line, and what some line must show so that a plain table isn't taken for it.
_UNSUPPORTED = {
    "libFFM (`label field:index:value ...`)": (
        rf"(?:{_NUMBER}|{_TRIPLE})(?:[ \t]+{_TRIPLE})*+",
        rf"{_TRIPLE}[ \t]+{_TRIPLE}",
    ),
    "SVMlight with queries (`label qid:query index:value ...`)": (
        rf"{_NUMBER}[ \t]+qid:\S+(?:[ \t]+\d+:{_NUMBER})*+\s*(?:#.*)?",
        r"\s\d+:",
    ),
    "Vowpal Wabbit (`label |namespace feature ...`)": (
        rf"(?:{_VW_LABEL}{{1,3}}[^\s|]*+ *+|'[^\s|]*+ *+)?\|[^\t]*",
        r"(?:^| |'\w+)\|[^\s|]+ [^|]+(?: \||$)|\|[^\s|]* [^|]*[^\s|\d]:[-.\d]|\| \d+:[.\d]+ \d+:"
        r"|^-?[01] \| [^\s|]+ [^|]+$",
    ),
}


def is_libfm(lines: list[str]) -> bool:
    """Whether most lines have the form `label index:value ...`."""
    found = [match for line in lines if (match := _LIBFM_LINE.fullmatch(line))]
    return len(found) >= len(lines) / 2 and any(match[2] for match in found)


def unsupported_format(lines: list[str]) -> str | None:
    """The name of a format that isn't read, and would pass for text split by spaces or bars."""
    for name, (form, sign) in _UNSUPPORTED.items():
        if all(re.fullmatch(form, line.strip()) for line in lines) and any(
            re.search(sign, line.strip()[:1000]) for line in lines
        ):
            return name
    return None


class LibfmReader(LineReader):
    """Reads libFM's lines as a label, a list of ids and their weights."""

    description = "libFM"

    def __init__(self, file: TextFile) -> None:
        super().__init__(file)
        self.names = ["label", "features", "values"]

    def parse(self, text: str) -> dict[str, Any] | None:
        if text.startswith("#"):
            return None
        match = _LIBFM_LINE.match(text)
        end = match.end() if match else 0
        if not match or end < len(text):
            found = shorten(text[end:])
            raise ValueError(
                f"column {end + 1}: {found} is not of the form `label index:value ...`"
            )
        pairs = match[2].replace(":", " ").split()
        return {"label": match[1], "features": pairs[0::2], "values": pairs[1::2]}

    def table(self, rows: list[Any], names: list[str]) -> pa.Table:
        ids = pa.list_(pa.string())
        schema = pa.schema({"label": pa.string(), "features": ids, "values": ids})
        return pa.Table.from_pylist(rows, schema).select(names)
