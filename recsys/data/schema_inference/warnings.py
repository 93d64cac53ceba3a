"""Warnings of cells that may not mean what they are taken for."""

import unicodedata

import numpy as np

from recsys.data.cells.numbers import NUMBER
from recsys.data.cells.times import (
    SINCE_1970,
    SPREADSHEET,
    UNITS,
    in_own_unit,
    is_modern,
    unit_by_size,
)
from recsys.data.cells.values import matches
from recsys.data.schema_inference.column_formats import plain_numbers
from recsys.data.schema_inference.column_types import FEW_VALUES, could_be_serial_dates
from recsys.data.schema_inference.name_hints import named_as_time
from recsys.data.schema_inference.survey import Survey


def cell_warnings(name: str, survey: Survey, time_form: str | None) -> list[str]:
    """Warnings about a guessed column. `time_form` is how its numbers are read as times."""
    distinct = survey.distinct(name)
    if not len(distinct):
        return []
    unset = not survey.chunk.reading.time_format
    is_read = time_form == SPREADSHEET
    if unset and not is_read and named_as_time(name) and could_be_serial_dates(distinct):
        return [
            f"if column {name!r} holds a spreadsheet's dates, set data.time_format=spreadsheet."
        ]
    if unset and (time_form or "").endswith(SINCE_1970):
        values = plain_numbers(distinct)
        values = values[np.abs(values) < 9e18]
        units = [
            [*UNITS][i] for i in np.unique(unit_by_size(values)[is_modern(in_own_unit(values))])
        ]
        if len(units) > 1:
            return [f"column {name!r} mixes {' and '.join(units)}; each time is told by its size."]
    if len(distinct) > FEW_VALUES and matches(distinct, rf"({NUMBER})\pZ\pL{{1,7}}").mean() > 0.9:
        return [
            f"column {name!r} holds amounts with units, such as {distinct[0].as_py()!r}. "
            "They are taken as text; remove the units to make numbers of them."
        ]
    spellings: dict[str, str] = {}
    for word in distinct.to_pylist() if len(distinct) <= 1000 else ():
        plain = unicodedata.normalize("NFKC", word).casefold().rstrip(".")
        other = spellings.setdefault(plain, word)
        composed = unicodedata.is_normalized("NFC", other + word)
        if other != word and composed and len(plain) > 1 and plain not in ("true", "false"):
            return [f"column {name!r} has both {other!r} and {word!r}, which are different ids."]
    return []
