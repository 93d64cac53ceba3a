"""Raw cells as labels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import Notation, refuse
from recsys.data.cells.numbers import numbers
from recsys.data.cells.values import by_distinct, flags, spell_ids
from recsys.data.settings import Label

POSITIVE = ("1", "+1", "true", "t", "yes", "y")
NEGATIVE = ("0", "-1", "false", "f", "no", "n")


def label_words(cells: pa.Array, notation: Notation) -> pa.Array:
    """Labels without the case and final dot that vary between a data set's files."""
    return pc.utf8_rtrim(pc.utf8_lower(spell_ids(cells, notation)), ".")


def labels(cells: pa.Array, column: str, label: Label, notation: Notation) -> pa.Array:
    """float64: the number itself for regression, else 1 or 0. NaN where missing."""
    if label.kind == "regression" or label.at_least is not None:
        values = numbers(cells, column, notation).to_numpy(zero_copy_only=False)
        if label.at_least is not None:
            values = np.where(np.isnan(values), np.nan, values >= label.at_least)
        return pa.array(values)

    def classes(distinct: pa.Array) -> pa.Array:
        words = label_words(distinct, notation)
        missing = flags(pc.equal(words, ""))
        if label.positive is not None:
            positive = pc.is_in(words, label_words(pa.array([str(label.positive)]), notation))
            return pa.array(np.where(missing, np.nan, flags(positive)))
        words = pc.replace_substring(words, "\u2212", "-")
        problem = (
            "is not a binary label (0/1, -1/1, true/false or yes/no). For other values set "
            "data.label_positive, data.label_at_least or data.label_kind=regression."
        )
        refuse(~missing & ~flags(pc.is_in(words, pa.array(POSITIVE + NEGATIVE))), problem)
        for word in ("0", "-1"):
            here = flags(pc.equal(words, word))
            if here.any() and notation.learned.setdefault(f"negative of {column}", word) != word:
                problem = "makes three classes: -1, 0 and 1. Set data.label_at_least."
                refuse(here, problem, skippable=False)
        return pa.array(np.where(missing, np.nan, flags(pc.is_in(words, pa.array(POSITIVE)))))

    return by_distinct(cells, classes).dictionary_decode()
