"""Noticing a column that gives the label away."""

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import BadCells, Chunk
from recsys.data.encode.fields import convert, floats
from recsys.data.infer.survey import Survey
from recsys.data.schema import Field, Schema, fields_of

_SUSPICIOUS = 0.99
_ENOUGH_ROWS = 10


def leak_warnings(schema: Schema, survey: Survey) -> list[str]:
    chunk = Chunk(pa.table(survey.sample), str, survey.notation)
    fields = (field for spec in schema.features.values() for field in fields_of(spec))
    usable = [f for f in dict.fromkeys(fields) if f.column in survey.sample]
    found = {}
    for task in schema.label_fields():
        try:
            labels = floats(convert(task, chunk))
        except BadCells:
            continue
        binary = task.label is not None and task.label.kind == "binary"
        positive = labels > (0.5 if binary else np.median(labels))
        if min(positive.sum(), (~positive).sum()) < _ENOUGH_ROWS:
            continue
        for field in usable:
            if (
                auc := 0.5 + abs(auc_of(_scores(field, chunk, positive), positive) - 0.5)
            ) >= _SUSPICIOUS:
                found[field.column] = (
                    f"column {field.column!r} alone gives the label {task.column!r} away "
                    f"(AUC {auc:.3f}). Unless it is known when scoring, add it to data.ignore."
                )
    return list(found.values())


def _scores(field: Field, chunk: Chunk, positive: np.ndarray) -> np.ndarray:
    try:
        values = convert(field, chunk)
    except BadCells:
        return np.zeros(len(chunk))
    if field.kind == "number":
        return np.nan_to_num(floats(values), nan=-np.inf)
    if field.kind != "id":
        return np.asarray(chunk.column(field.column).is_valid(), float)
    # Each half of the rows is scored by the rate that its ids have in the other half.
    codes, half = values.indices.to_numpy(), np.arange(len(chunk)) % 2
    size = 2 * len(values.dictionary)
    hits = np.bincount(2 * codes + half, positive, size) + positive.mean()
    return (hits / (np.bincount(2 * codes + half, minlength=size) + 1))[2 * codes + 1 - half]


def auc_of(scores: np.ndarray, positive: np.ndarray) -> float:
    _, level = np.unique(scores, return_inverse=True)
    hits, misses = np.bincount(level, positive), np.bincount(level, ~positive)
    return float((hits * (np.cumsum(misses) - misses / 2)).sum() / (hits.sum() * misses.sum()))
