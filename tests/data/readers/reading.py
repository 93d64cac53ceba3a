"""A small clean log, and reading files back as rows or columns."""

import json

import pytest

from recsys.data.cells.chunk import Malformed
from recsys.data.readers.files import Listing, find_files
from recsys.data.readers.source import Source
from recsys.data.settings import Reading

NAMES = ["user", "title", "price", "y"]
ROWS = [["007", "café", "1.5", "1"], ["8", "tea", None, "0"], ["9", "jam", "-3", "1"]]
CLEAN = "user,title,price,y\n007,café,1.5,1\n8,tea,,0\n9,jam,-3,1\n"
MARKED = CLEAN.encode("utf-8-sig")
BODY = CLEAN.partition("\n")[2]
both_parsers = pytest.mark.usefixtures("either_parser")


def read(path, names=NAMES, malformed=None, known=("y",), trim=True, **reading):
    paths = path if isinstance(path, list) else [path]
    source = Source.of_files(Listing(paths), Reading(**reading), known)
    rows = []
    for chunk in source.chunks(names, malformed or Malformed()):
        rows += zip(*(chunk.column(name).to_pylist() for name in names), strict=True)
    return [[(c.strip() or None) if c and trim else c for c in row] for row in rows]


def opened(path, known=(), **reading):
    return Source.of_files(find_files(str(path), "path"), Reading(**reading), known)


def columns(source, names=None, **options):
    chunks = list(source.chunks(names or source.names, Malformed(), **options))
    return {
        name: [cell for chunk in chunks for cell in chunk.column(name).to_pylist()]
        for name in names or source.names
    }


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)
