"""Raw cells as labels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags
from recsys.data.cells.chunk import refuse
from recsys.data.cells.numbers import numbers
from recsys.data.cells.values import by_distinct, spell_ids
from recsys.data.column_format import ColumnFormat
from recsys.data.declarations import Label

POSITIVE = ("1", "+1", "true", "t", "yes", "y")
NEGATIVE = ("0", "-1", "false", "f", "no", "n")


def label_words(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    """Labels without the case and final dot that vary between a data set's files."""
    return pc.utf8_rtrim(pc.utf8_lower(spell_ids(cells, form)), ".")


def labels(cells: pa.Array, label: Label, form: ColumnFormat) -> pa.Array:
    """float64: the number itself for regression, else 1 or 0. NaN where missing."""
    if label.kind == "regression" or label.at_least is not None:
        values = numbers(cells, form).to_numpy(zero_copy_only=False)
        if label.at_least is not None:
            values = np.where(np.isnan(values), np.nan, values >= label.at_least)
        return pa.array(values)

    def classes(distinct: pa.Array) -> pa.Array:
        words = label_words(distinct, form)
        missing = flags(pc.equal(words, ""))
        if label.positive is not None:
            positive = pc.is_in(words, label_words(pa.array([str(label.positive)]), form))
            return pa.array(np.where(missing, np.nan, flags(positive)))
        words = pc.replace_substring(words, "\u2212", "-")
        problem = (
            "is not a binary label (0/1, -1/1, true/false or yes/no). For other values set "
            "data.label_positive, data.label_at_least or data.label_kind=regression."
        )
        refuse(~missing & ~flags(pc.is_in(words, pa.array(POSITIVE + NEGATIVE))), problem)
        zero, minus = (flags(pc.equal(words, word)) for word in ("0", "-1"))
        problem = "makes three classes: -1, 0 and 1. Set data.label_at_least."
        refuse(minus & zero.any(), problem, most_skipped=0)
        return pa.array(np.where(missing, np.nan, flags(pc.is_in(words, pa.array(POSITIVE)))))

    return by_distinct(cells, classes).dictionary_decode()
