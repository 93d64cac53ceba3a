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
    """float64: the number itself for regression, else 1 or 0."""
    if label.kind == "regression" or label.at_least is not None:
        values = numbers(cells, column, notation).to_numpy(zero_copy_only=False)
        refuse(np.isnan(values), "is a missing label.")
        return pa.array(values if label.at_least is None else (values >= label.at_least) * 1.0)

    def classes(distinct: pa.Array) -> pa.Array:
        words = label_words(distinct, notation)
        refuse(flags(pc.equal(words, "")), "is a missing label.")
        if label.positive is not None:
            return pc.is_in(words, label_words(pa.array([str(label.positive)]), notation))
        words = pc.replace_substring(words, "\u2212", "-")
        problem = (
            "is not a binary label (0/1, -1/1, true/false or yes/no). For other values set "
            "data.label_positive, data.label_at_least or data.label_kind=regression."
        )
        refuse(~flags(pc.is_in(words, pa.array(POSITIVE + NEGATIVE))), problem)
        for word in ("0", "-1"):
            here = flags(pc.equal(words, word))
            if here.any() and notation.learned.setdefault(f"negative of {column}", word) != word:
                problem = "makes three classes: -1, 0 and 1. Set data.label_at_least."
                refuse(here, problem, skippable=False)
        return pc.is_in(words, pa.array(POSITIVE))

    return by_distinct(cells, classes).dictionary_decode().cast(pa.float64())
