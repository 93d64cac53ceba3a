"""Noticing a column that gives the label away."""

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import BadCells, Chunk
from recsys.data.encode.fields import convert, floats
from recsys.data.infer.survey import Survey
from recsys.data.schema import Field, Schema, fields_of
from recsys.data.shuffle import random_bits

_SUSPICIOUS = 0.99
_ENOUGH_ROWS = 10


def leak_warnings(schema: Schema, survey: Survey) -> list[str]:
    whole = Chunk(pa.table(survey.sample), str, survey.notation)
    fields = (field for spec in schema.features.values() for field in fields_of(spec))
    usable = [f for f in dict.fromkeys(fields) if f.column in survey.sample]
    found = {}
    for task in schema.label_fields():
        try:
            labels = floats(convert(task, whole))
        except BadCells:
            continue
        chunk, labels = whole.without(np.isnan(labels)), labels[~np.isnan(labels)]
        if len(labels) < 2 * _ENOUGH_ROWS:
            continue
        binary = task.label is not None and task.label.kind == "binary"
        positive = labels > (0.5 if binary else np.median(labels))
        if min(positive.sum(), (~positive).sum()) < _ENOUGH_ROWS:
            continue
        for field in usable:
            if (auc := _auc_alone(field, chunk, positive)) >= _SUSPICIOUS:
                found[field.column] = (
                    f"column {field.column!r} alone gives the label {task.column!r} away "
                    f"(AUC {auc:.3f}). Unless it is known when scoring, add it to data.ignore."
                )
    return list(found.values())


def _auc_alone(field: Field, chunk: Chunk, positive: np.ndarray) -> float:
    try:
        values = convert(field, chunk)
    except BadCells:
        return 0.5
    if field.kind == "id":
        # Each half of the rows is scored by the rate that its ids have in the other half. The
        # halves are drawn, since labels may follow any pattern of places.
        codes = values.indices.to_numpy()
        half = (random_bits(1, np.arange(len(chunk))) % np.uint64(2)).astype(np.int64)
        size = 2 * len(values.dictionary)
        hits = np.bincount(2 * codes + half, positive, size) + positive.mean()
        rates = hits / (np.bincount(2 * codes + half, minlength=size) + 1)
        return auc_of(rates[2 * codes + 1 - half], positive)
    if field.kind == "number":
        scores = np.nan_to_num(floats(values), nan=-np.inf)
    else:
        scores = np.asarray(chunk.column(field.column).is_valid(), float)
    return 0.5 + abs(auc_of(scores, positive) - 0.5)


def auc_of(scores: np.ndarray, positive: np.ndarray) -> float:
    _, level = np.unique(scores, return_inverse=True)
    hits, misses = np.bincount(level, positive), np.bincount(level, ~positive)
    return float((hits * (np.cumsum(misses) - misses / 2)).sum() / (hits.sum() * misses.sum()))
